//! `--copy-schema`.

use crate::support::*;

const SCHEMA: &str = "
    CREATE EXTENSION citext; CREATE SCHEMA app AUTHORIZATION keeper; CREATE TYPE app.tone AS ENUM ('lo', 'hi');
    CREATE TABLE app.parent (id serial PRIMARY KEY, name citext UNIQUE, t app.tone DEFAULT 'lo');
    CREATE TABLE app.child (id int GENERATED ALWAYS AS IDENTITY, parent int REFERENCES app.parent, at date, PRIMARY KEY (id, at))
        PARTITION BY RANGE (at);
    CREATE TABLE app.child_rest PARTITION OF app.child DEFAULT; CREATE INDEX by_parent ON app.child (parent);
    COMMENT ON INDEX app.by_parent IS 'an index'; COMMENT ON TABLE app.parent IS E'two\\n\\\\restrict lines';
    CREATE VIEW app.names AS SELECT id, name FROM app.parent GROUP BY id;
    CREATE FUNCTION app.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;
    INSERT INTO app.parent (name) SELECT 'n' || g FROM generate_series(1, 2000) g;
    INSERT INTO app.child (parent, at) SELECT g, '2031-02-03' FROM generate_series(1, 2000) g;
    CREATE TRIGGER refuse BEFORE DELETE ON app.parent FOR EACH ROW EXECUTE PROCEDURE app.refuse();
    ALTER TABLE app.parent ADD CONSTRAINT recent CHECK (id > 5) NOT VALID, OWNER TO keeper,
        ENABLE ROW LEVEL SECURITY;
    GRANT SELECT ON app.parent TO reader; GRANT CREATE ON SCHEMA public TO keeper";

/// What the catalogs say of the user's objects, in words that do not depend on the version.
fn objects(database: &Db) -> Vec<String> {
    database.rows(
        "SELECT concat_ws(' ', oid::regclass, relkind, relrowsecurity, relowner::regrole, has_table_privilege('reader', oid, 'SELECT'),
            obj_description(oid, 'pg_class'), (SELECT indisvalid FROM pg_index WHERE indexrelid = c.oid))
         FROM pg_class c WHERE relnamespace = 'app'::regnamespace
         UNION ALL SELECT concat_ws(' ', conrelid::regclass, pg_get_constraintdef(oid)) FROM pg_constraint
            WHERE connamespace = 'app'::regnamespace AND contype <> 'n'
         UNION ALL SELECT tgname FROM pg_trigger WHERE NOT tgisinternal
         UNION ALL SELECT has_schema_privilege('keeper', 'public', 'CREATE')::text ORDER BY 1",
    )
}

fn with_schema() -> Pair {
    let pair = Pair::new("CREATE ROLE keeper; CREATE ROLE reader");
    pair.source.sql(SCHEMA);
    pair.publish_as("FOR ALL TABLES");
    pair
}

#[test]
fn the_schema_arrives_with_owners_and_grants_indexes_after_rows_and_foreign_keys_last() {
    let pair = with_schema();
    pair.target.each("ALTER SYSTEM SET log_statement = 'mod'\nSELECT pg_reload_conf()");
    pair.run("--copy-schema --copy-jobs 2").succeeded();
    assert_eq!(objects(&pair.target), objects(&pair.source));
    pair.assert_equal();
    assert_eq!(
        pair.target.count("pg_publication")
            + pair.target.count("pg_extension WHERE extname = 'pgmi_output'"),
        0
    );
    let log = pair.target_server.log();
    let order = [
        "COPY \"app\".\"parent\"",
        "ADD CONSTRAINT parent_pkey",
        "CREATE TRIGGER refuse",
        "FOREIGN KEY",
    ]
    .map(|step| log.rfind(step).expect(step));
    assert!(order.is_sorted(), "{order:?}");
}

#[test]
fn only_what_the_target_lacks_is_created_also_for_a_later_table() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE kept (id int PRIMARY KEY, v int); CREATE INDEX kept_v ON kept (v); INSERT INTO kept VALUES (1, 1)");
    pair.target.sql("CREATE TABLE kept (id int8 CONSTRAINT own_name PRIMARY KEY, v int)");
    pair.publish_as("FOR ALL TABLES");
    let mut client = pair.start("--copy-schema");
    pair.source.sql(
        "CREATE TABLE later (id int PRIMARY KEY REFERENCES kept); INSERT INTO later VALUES (1)",
    );
    client.wait_for_log("copied public.later");
    pair.target.wait_for("EXISTS (SELECT FROM pg_constraint WHERE contype = 'f')");
    pair.assert_equal();
    assert_eq!(
        pair.target.rows("SELECT indexname FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1"),
        ["kept_v", "later_pkey", "own_name"]
    );
}

#[test]
fn a_crash_before_the_indexes_does_not_lose_them() {
    let pair = with_schema();
    let mut crashing = pair.command_from("failpoints", "run --publication pub --copy-schema");
    assert_eq!(
        Process::spawn(crashing.env("FAILPOINTS", "after-copy-chunk=1*off->return")).wait().code,
        None
    );
    pair.source.sql("INSERT INTO app.parent (name) VALUES ('new'); INSERT INTO app.child (parent, at) VALUES (2001, '2031-02-03')");
    // A new table has the schema planned again, while some of the first plan still waits.
    pair.source.sql("CREATE TABLE app.later (id int PRIMARY KEY)");
    pair.run("--copy-schema").succeeded();
    assert_eq!(objects(&pair.target), objects(&pair.source));
    pair.assert_equal();
}

#[test]
fn a_missing_role_is_named_and_nothing_is_half_made() {
    let pair = with_schema();
    pair.target.sql("DROP ROLE reader");
    pair.run("--copy-schema").failed(&["the grants on TABLE parent", "\"reader\" does not exist"]);
    assert_eq!(pair.target.count("pg_namespace WHERE nspname = 'app'"), 0);
    pair.target.sql(
        &pair
            .pgmi("check --publication pub --copy-schema")
            .failed(&["CREATE ROLE reader"])
            .fixes("target"),
    );
    pair.run("--copy-schema").succeeded();
    pair.assert_equal();
}

#[test]
fn an_index_that_cannot_be_built_stops_every_run_until_it_can() {
    let define = |body: &str| {
        format!("CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE RETURN {body}")
    };
    let pair = Pair::new(&format!("CREATE TABLE t (n int); {}", define("n")));
    pair.source.sql("INSERT INTO t VALUES (0); CREATE INDEX by_n ON t (f(n))");
    pair.target.sql(&define("1 / n"));
    pair.publish();
    for _ in 0..2 {
        pair.run("--copy-schema").failed(&["division by zero", "pgmi.deferred_ddl"]);
    }
    pair.target.sql(&define("n"));
    pair.run("--copy-schema").succeeded();
    assert_eq!(pair.target.count("pg_indexes WHERE indexname = 'by_n'"), 1);
}

#[test]
fn a_table_that_pg_dump_may_not_read_is_a_stop_whatever_it_is_called() {
    let mut pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION pub FOR TABLE t; CREATE TABLE connection_snapshots (id int);
         CREATE ROLE mover LOGIN REPLICATION; GRANT SELECT ON t TO mover",
    );
    pair.target.sql("CREATE ROLE mover");
    pair.source.use_role("mover");
    let stop = pair
        .pgmi("run --publication pub --copy-schema")
        .failed(&["permission denied", "public.connection_snapshots"]);
    assert!(!stop.mentions("retrying"));
    pair.source.sql(stop.stderr.split_once("on the source, run: ").unwrap().1);
    pair.run("--copy-schema").succeeded();
}

#[test]
fn a_pg_dump_that_loses_its_connection_is_run_again() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE busy (id int); CREATE PUBLICATION pub FOR TABLE t");
    pair.create_slot();
    let mut holder = pair.source.open("BEGIN; LOCK busy");
    let client = Process::spawn(
        &mut pair.command("run --publication pub --copy-schema --no-copy --until now"),
    );
    let waiting =
        "FROM pg_stat_activity WHERE application_name = 'pg_dump' AND wait_event_type = 'Lock'";
    pair.source.wait_for(&format!("EXISTS (SELECT {waiting})"));
    pair.source.sql(&format!("SELECT pg_terminate_backend(pid) {waiting}"));
    holder.sql("COMMIT");
    client.wait().succeeded();
    assert_eq!(pair.target.count("busy"), 0);
}

/// A server that keeps no versions gets them by hand, so that its own pg_dump writes them.
#[test]
fn the_column_versions_that_an_earlier_minor_pg_dump_writes_are_left_out() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE t (a int PRIMARY KEY, b int); ALTER TABLE t ALTER b SET (n_distinct = 5); INSERT INTO t VALUES (1, 2);
         CREATE MATERIALIZED VIEW v AS SELECT a FROM t;
         UPDATE pg_attribute SET attoptions = attoptions || '{pg_attver=7}'
         WHERE attrelid IN ('t'::regclass, 'v'::regclass) AND attnum > 0 AND concat(attoptions) !~ 'pg_attver'",
    );
    pair.publish();
    pair.pgmi("check --publication pub --copy-schema").succeeded();
    pair.run("--copy-schema").succeeded();
    pair.pgmi("cutover --no-fence").succeeded().says(&["the schemas are equal"]);
    let options = "SELECT attname, option FROM pg_attribute, unnest(attoptions) AS option
        WHERE attrelid = 't'::regclass AND option !~ 'pg_attver'";
    assert_eq!(pair.target.rows(options), ["b|n_distinct=5"]);
}
