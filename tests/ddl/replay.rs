//! `--ddl`: each kind of migration arrives, with the client running and as a backlog.

use crate::schema::schema_objects::assert_same_dumps;
use crate::support::*;

pub const FLAGS: &str = "--copy-schema --ddl";

/// Each script is one query string, in a session of its own.
#[track_caller]
pub fn assert_arrive(publication: &str, scripts: &[&str]) -> Vec<Output> {
    let check = |is_live: bool| {
        let pair = Pair::with(SMALL_BLOCKS, "CREATE ROLE app; CREATE ROLE reader");
        pair.source.sql(scripts[0]);
        pair.publish_as(publication);
        pair.run(FLAGS).succeeded();
        let mut client = is_live.then(|| pair.start(FLAGS));
        for script in &scripts[1..] {
            pair.source.sql(script);
            if let Some(client) = &mut client {
                pair.settle_or_exit(client);
            }
        }
        let live = client.map(Process::stop);
        let last = pair.run(FLAGS).succeeded();
        pair.assert_equal();
        pair.pgmi("drop").succeeded();
        pair.assert_equal();
        assert_same_dumps(&pair);
        live.unwrap_or(last)
    };
    vec![check(true), check(false)]
}

pub const ALL: &str = "FOR ALL TABLES";
pub const USERS: &str = "CREATE TABLE users (id serial PRIMARY KEY, name text UNIQUE); INSERT INTO users (name) SELECT 'u' || generate_series(1, 2000)";

#[test]
fn statements_run_among_the_rows_wherever_they_stood() {
    let outputs = assert_arrive(ALL, &[
        USERS,
        "INSERT INTO users (name) VALUES ('a;'); ALTER TABLE users ADD n int DEFAULT 1; CREATE ROLE passing; DROP ROLE passing;
         UPDATE users SET n = 2 WHERE id < 9; ALTER TABLE users RENAME n TO m; INSERT INTO users (m) VALUES (3)",
        "BEGIN; ALTER TABLE users ADD gone int; INSERT INTO users (m) SELECT generate_series(1, 9000); ROLLBACK;
         BEGIN; SAVEPOINT s; ALTER TABLE users ADD lost int; INSERT INTO users (m) SELECT generate_series(1, 9000); ROLLBACK TO s;
         ALTER TABLE users ADD kept int; INSERT INTO users (kept) SELECT generate_series(1, 9000); COMMIT",
        "CREATE PROCEDURE grow() LANGUAGE plpgsql AS $$ BEGIN FOR n IN 1..3 LOOP
            EXECUTE format('CREATE TABLE t%s (id int PRIMARY KEY); INSERT INTO t%1$s VALUES (1); ALTER TABLE t%1$s ADD \"v\" int', n); COMMIT;
         END LOOP; END $$",
        "CALL grow()",
        "DO $$ BEGIN BEGIN DROP TABLE t1; RAISE 'no'; EXCEPTION WHEN raise_exception THEN DROP TABLE t2; END; END $$",
        "BEGIN; ALTER TABLE t3 RENAME TO t2; INSERT INTO t2 VALUES (2, 2); PREPARE TRANSACTION 'p'",
        "COMMIT PREPARED 'p'",
        "ALTER TABLE t1 RENAME TO t0; CREATE TABLE t1 (LIKE t0 INCLUDING ALL); INSERT INTO t1 VALUES (5); INSERT INTO t0 VALUES (6)",
        "ALTER TABLE users ALTER id TYPE int8, DROP CONSTRAINT users_name_key, DROP m; INSERT INTO users (name) VALUES ('a;')",
        "SET session_replication_role = replica; CREATE SCHEMA s; ALTER TABLE t0 SET SCHEMA s; ALTER SCHEMA s RENAME TO z; DELETE FROM z.t0",
    ]);
    assert!(
        outputs
            .iter()
            .all(|output| !output.mentions("copied public") && !output.mentions("warning")),
        "{outputs:?}"
    );
}

#[test]
fn values_that_ddl_computes_are_the_sources() {
    assert_arrive(
        ALL,
        &[
            &format!(
                "{USERS}; CREATE TABLE posts (author int REFERENCES users, id int PRIMARY KEY); INSERT INTO posts VALUES (1, 1)"
            ),
            "ALTER TABLE users ADD at timestamptz NOT NULL DEFAULT now(), ADD tags text[] DEFAULT ARRAY[now()::text]",
            "ALTER TABLE users ADD token uuid UNIQUE DEFAULT gen_random_uuid(); UPDATE users SET name = token WHERE id < 5",
            "ALTER TABLE posts ADD FOREIGN KEY (id) REFERENCES users",
            "ALTER TABLE posts DROP CONSTRAINT posts_pkey, ADD key int GENERATED ALWAYS AS IDENTITY (START 7) PRIMARY KEY",
            "ALTER TABLE users ALTER id TYPE int8, ALTER name TYPE text USING name || random(); DELETE FROM users WHERE id > 1990",
            "ALTER TABLE posts ALTER author TYPE int8, ADD seen timestamptz DEFAULT now()",
            "ALTER TABLE posts SET UNLOGGED; INSERT INTO posts (id) VALUES (2)",
            "ALTER TABLE posts SET LOGGED",
        ],
    );
}

#[test]
fn objects_of_other_kinds_arrive_with_their_owners_and_settings_and_temporary_ones_do_not() {
    assert_arrive(ALL, &[
        USERS,
        "GRANT CREATE ON SCHEMA public TO app; SET ROLE app; CREATE TABLE own (id int PRIMARY KEY); GRANT SELECT ON own TO reader",
        "CREATE FUNCTION make() RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS 'BEGIN CREATE SEQUENCE made; END';
         ALTER FUNCTION make OWNER TO app; SET ROLE reader; SELECT make()",
        "CREATE SCHEMA logs; SET search_path = logs; SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'ISO, DMY';
         CREATE TABLE t (at timestamptz DEFAULT '01/02/2030')",
        "CREATE TYPE tone AS ENUM ('lo'); ALTER TABLE own ADD tone tone; CREATE DOMAIN word AS text CHECK (VALUE <> '')",
        "ALTER TYPE tone ADD VALUE 'hi'",
        "INSERT INTO own VALUES (1, 'hi'); ALTER TYPE tone RENAME TO pitch; ALTER TYPE pitch RENAME VALUE 'lo' TO 'low'; INSERT INTO own VALUES (2, 'low')",
        "CREATE INDEX CONCURRENTLY ON users (lower(name))",
        "CREATE INDEX CONCURRENTLY spare ON own (tone)",
        "DROP INDEX CONCURRENTLY spare",
        "REINDEX TABLE own; CREATE MATERIALIZED VIEW m AS SELECT u.id FROM users u JOIN own o USING (id); REFRESH MATERIALIZED VIEW m;
         COMMENT ON MATERIALIZED VIEW m IS 'a;b'",
        "CREATE TEMP TABLE scratch AS SELECT generate_series(1, 5000) AS n; CREATE POLICY p ON scratch USING (true); GRANT ALL ON scratch TO app;
         CREATE TABLE sample WITH (fillfactor = 80) AS SELECT n, random()::text COLLATE \"C\" AS r FROM scratch;
         SELECT now() INTO moment; CREATE TABLE doomed (); DROP TABLE scratch, doomed",
        "CREATE EXTENSION earthdistance CASCADE; CREATE TABLE places (c cube); INSERT INTO places VALUES ('(1,2)'); CREATE EXTENSION IF NOT EXISTS cube",
        "CREATE EXTENSION citext VERSION '1.5'; ALTER EXTENSION citext UPDATE; DROP EXTENSION earthdistance",
        "CREATE TABLE audit (n int); CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit VALUES (1); RETURN NEW; END';
         CREATE TRIGGER note AFTER INSERT ON own FOR EACH ROW EXECUTE PROCEDURE note(); ALTER TABLE own ENABLE ALWAYS TRIGGER note; INSERT INTO own VALUES (3)",
        "ALTER TABLE own RENAME TO mine; ALTER TRIGGER note ON mine RENAME TO tell; INSERT INTO mine VALUES (4)",
    ]);
}

#[test]
fn partitions_are_created_attached_detached_and_dropped() {
    for publication in [ALL, "FOR ALL TABLES WITH (publish_via_partition_root)"] {
        assert_arrive(publication, &[
            "CREATE TABLE ev (at timestamptz PRIMARY KEY) PARTITION BY RANGE (at);
             CREATE TABLE ev_9 PARTITION OF ev FOR VALUES FROM ('2040-01-01') TO (MAXVALUE); INSERT INTO ev VALUES ('2041-01-01')",
            "SET TimeZone = 'Asia/Tokyo'; DO $$ BEGIN FOR d IN 1..3 LOOP EXECUTE format(
                'CREATE TABLE ev_%s PARTITION OF ev FOR VALUES FROM (%L) TO (%L)', d, date '2030-01-01' + d, date '2030-01-02' + d);
             END LOOP; END $$; INSERT INTO ev SELECT generate_series(timestamptz '2030-01-02', '2030-01-04 23:00', '1 hour')",
            "ALTER TABLE ev ADD seen timestamptz DEFAULT now()",
            "CREATE TABLE old (LIKE ev INCLUDING ALL); INSERT INTO old VALUES ('2020-01-01');
             ALTER TABLE ev ATTACH PARTITION old FOR VALUES FROM (MINVALUE) TO ('2029-01-01')",
            "ALTER TABLE ev DETACH PARTITION ev_1 CONCURRENTLY",
            "UPDATE ev_1 SET seen = NULL; DROP TABLE ev_2; UPDATE ev SET seen = at",
            "ALTER TABLE ev DETACH PARTITION ev_9; DROP TABLE ev; CREATE TABLE ev AS SELECT 1 AS n",
        ]);
    }
}

#[test]
fn a_name_keeps_its_meaning_when_an_earlier_commit_shadows_it() {
    let pair = Pair::new("");
    let names = ["dropped", "altered", "moved", "viewed", "indexed"];
    let create = |schema: &str| {
        names
            .map(|name| format!("CREATE TABLE {schema}.{name} AS SELECT '{schema}' AS v;"))
            .concat()
    };
    pair.source.sql(&format!("CREATE SCHEMA late; CREATE SCHEMA far; {}", create("late")));
    pair.publish_as(ALL);
    pair.run(FLAGS).succeeded();
    let mut slow = pair.source.open(
        "SET search_path = public, late; BEGIN; DROP TABLE dropped; ALTER TABLE altered RENAME v TO w;
         ALTER TABLE moved SET SCHEMA far; CREATE VIEW seen AS TABLE viewed; CREATE INDEX ON indexed (v)",
    );
    pair.source.sql(&create("public"));
    slow.sql("COMMIT");
    pair.run(FLAGS).succeeded();
    pair.assert_equal();
    assert_eq!(pair.target.rows("TABLE seen"), ["late"]);
    pair.pgmi("drop").succeeded();
    assert_same_dumps(&pair);
}

#[test]
fn set_unlogged_on_a_partitioned_table_is_left_out_where_the_target_refuses_it() {
    let pair = Pair::new("");
    if pair.major() >= 18 {
        return skip("from 18 on, the source refuses the statement too");
    }
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE t_1 PARTITION OF t DEFAULT");
    pair.publish_as(ALL);
    pair.run(FLAGS).succeeded();
    pair.source
        .each("ALTER TABLE t SET UNLOGGED\nINSERT INTO t VALUES (1)\nALTER TABLE t SET LOGGED");
    let output = pair.run(FLAGS).succeeded();
    assert_eq!(output.mentions("left out"), pair.target_server.install.major >= 18, "{output:?}");
    assert_eq!(pair.target.count("t"), 1);
}

#[test]
fn a_new_table_is_attached_to_a_root_that_has_not_been_copied_yet() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE ev (id int PRIMARY KEY) PARTITION BY LIST (id);
         CREATE TABLE ev_1 PARTITION OF ev FOR VALUES IN (1); INSERT INTO ev VALUES (1)",
    );
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    let mut command = pair.command_from("failpoints", &format!("run --publication pub {FLAGS}"));
    let killed = Process::spawn(command.env("FAILPOINTS", "after-ddl=return")).wait();
    assert_eq!(killed.code, None);
    pair.source.sql(
        "CREATE TABLE ev_2 (LIKE ev INCLUDING ALL); INSERT INTO ev_2 VALUES (2);
         ALTER TABLE ev ATTACH PARTITION ev_2 FOR VALUES IN (2)",
    );
    pair.run(FLAGS).succeeded();
    pair.assert_equal();
}

#[test]
fn with_some_tables_published_the_others_get_their_ddl_and_no_rows() {
    let pair = Pair::new("");
    pair.source.sql(&format!(
        "{USERS}; CREATE TABLE teams (id int PRIMARY KEY); INSERT INTO teams SELECT id FROM users"
    ));
    let filter = if pair.major() >= 15 { "WHERE (id <= 10)" } else { "" };
    pair.publish_as(&format!("FOR TABLE users {filter}"));
    pair.run(FLAGS).succeeded();
    pair.source.each(
        "ALTER TABLE teams ADD name text\nALTER TABLE users ADD CONSTRAINT team FOREIGN KEY (id) REFERENCES teams\n\
         ALTER TABLE users ADD r float8 DEFAULT random()\nCREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)\n\
         ALTER PUBLICATION pub ADD TABLE late; INSERT INTO late VALUES (2)\nCREATE TABLE private AS SELECT 1 AS n",
    );
    pair.run(FLAGS).succeeded().says(&["foreign key team is NOT VALID"]);
    pair.source.assert_same(&pair.target, &["public.late".into()]);
    let first = "SELECT * FROM users WHERE id <= 10 ORDER BY id";
    assert_eq!(pair.target.rows(first), pair.source.rows(first));
    assert_eq!(pair.target.count("teams WHERE name IS NULL") + pair.target.count("private"), 0);
    assert!(!pair.pgmi("status").succeeded().mentions("private"));
}

#[test]
fn a_target_that_was_made_by_hand_gets_the_ddl_of_its_own_tables_and_is_never_emptied() {
    let pair = Pair::streaming(USERS);
    pair.source.sql("CREATE TABLE other (n int)");
    pair.run("--no-copy --ddl").succeeded();
    pair.source.each("ALTER TABLE other ADD m int\nALTER TABLE users ADD n int DEFAULT 3; INSERT INTO users (name) VALUES ('new')");
    pair.run("--no-copy --ddl").succeeded().says(&["a table that is not published"]);
    pair.source.assert_same(&pair.target, &["public.users".into()]);
    pair.source.sql("ALTER TABLE users ADD r float8 DEFAULT random()");
    pair.run("--no-copy --ddl").failed(&["pgmi resync public.users"]);
    assert_eq!(pair.target.count("users"), 2001);
    pair.pgmi("resync users").succeeded();
    pair.source.assert_same(&pair.target, &["public.users".into()]);
}

#[test]
fn ddl_during_a_copy_restarts_only_its_own_table_and_finds_the_whole_schema() {
    let pair = Pair::new(GATE);
    pair.source.sql(
        "CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1);
         CREATE TABLE big (id int PRIMARY KEY, v text); INSERT INTO big SELECT g, repeat('x', 200) FROM generate_series(1, 30000) g;
         ALTER TABLE small ADD FOREIGN KEY (id) REFERENCES big; CREATE INDEX by_v ON big (v)",
    );
    // The target has this table already, and holds its copy up.
    pair.target.sql(
        "CREATE TABLE big (id int NOT NULL CONSTRAINT gate CHECK (id < 20000 OR gate()), v text)",
    );
    pair.publish_as(ALL);
    let gate = pair.target.close_gate();
    let mut client = pair.spawn(FLAGS);
    pair.target.wait_at_gate();
    pair.source.sql("CREATE TABLE new (id int PRIMARY KEY); INSERT INTO new VALUES (1); UPDATE big SET v = 'y' WHERE id < 99");
    pair.target.wait_for("EXISTS (SELECT FROM new)");
    pair.source.each("ALTER TABLE small RENAME TO little\nALTER INDEX by_v RENAME TO v_index\nALTER TABLE big RENAME v TO w; DELETE FROM big WHERE id > 29000");
    drop(gate);
    client.wait_for_log("streaming from");
    pair.settle_or_exit(&mut client);
    assert_eq!(client.metric("ddl_statements_total"), 4.0);
    assert_eq!(client.stop().stderr.matches("copied public.small").count(), 1);
    pair.target.sql("ALTER TABLE big DROP CONSTRAINT gate");
    pair.pgmi("cutover --no-fence").succeeded();
    pair.pgmi("status").succeeded().says(&["4 statement(s) applied"]);
    pair.pgmi("drop").succeeded();
    pair.assert_equal();
    assert_same_dumps(&pair);
}

#[test]
fn a_kill_inside_or_after_a_transaction_with_ddl_neither_loses_nor_repeats_it() {
    let pair = Pair::new("");
    pair.source.sql(USERS);
    pair.publish_as(ALL);
    pair.run(FLAGS).succeeded();
    for (n, point) in
        ["after-replay-ddl", "after-commit", "after-mark-copying", "before-commit-in-place"]
            .into_iter()
            .enumerate()
    {
        pair.source.sql(&format!(
            "ALTER TABLE users ADD r{n} float8 DEFAULT random(); CREATE TABLE t{n} AS TABLE users"
        ));
        let mut command =
            pair.command_from("failpoints", &format!("run --publication pub --until now {FLAGS}"));
        assert_eq!(
            Process::spawn(command.env("FAILPOINTS", format!("{point}=return"))).wait().code,
            None,
            "{point}"
        );
    }
    pair.run(FLAGS).succeeded();
    pair.assert_equal();
    assert_eq!(pair.target.value("SELECT ddl_statements FROM pgmi.subscription"), "8");
}

#[test]
fn names_in_another_encoding_arrive() {
    let mut pair = Pair::new("");
    pair.source =
        Db::create(&pair.source_server, "old", "TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'");
    pair.publish_as(ALL);
    pair.run(FLAGS).succeeded();
    pair.source.sql("CREATE TABLE café (crème text PRIMARY KEY DEFAULT 'é'); INSERT INTO café VALUES ('à'); ALTER TABLE café ADD thé text DEFAULT 'è'");
    pair.source.sql("UPDATE café SET crème = 'ç'");
    pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows("TABLE café"), ["ç|è"]);
}

#[test]
fn the_owner_of_the_database_creates_a_table_during_the_first_copy() {
    let pair = Pair::new("CREATE ROLE app");
    if !pair.needs(15) {
        return;
    }
    pair.source.sql("ALTER DATABASE postgres OWNER TO app; CREATE TABLE big AS SELECT generate_series(1, 100) AS n");
    pair.publish_as("FOR ALL TABLES");
    let arguments = format!("run --publication pub {FLAGS}");
    assert_eq!(pair.failing("before-commit-chunk=return", &arguments).wait().code, None);
    // Only as the database's owner may it create anything in the schema public.
    pair.source.sql("SET ROLE app; CREATE TABLE made AS SELECT 1 AS n");
    pair.run(FLAGS).succeeded();
    pair.assert_equal();
}
