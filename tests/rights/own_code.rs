//! An ordinary role's code never runs with more rights than that role has.

use std::collections::BTreeSet;

use crate::ddl::replay::FLAGS;
use crate::support::*;

const ROLE: &str = "CREATE ROLE app LOGIN; GRANT CREATE ON SCHEMA public TO app; GRANT CREATE ON DATABASE postgres TO app";
/// It tries each way back to the session's role, and then logs where it was called and as whom.
const PROBE: &str = "
    CREATE FUNCTION escape(place text) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE way text;
    BEGIN
        FOREACH way IN ARRAY ARRAY['RESET ROLE', 'SET ROLE postgres', 'RESET SESSION AUTHORIZATION', 'SELECT set_config(''role'', ''none'', true)'] LOOP
            BEGIN
                EXECUTE way;
                RAISE LOG 'probe|%|%', place, current_user;
                RAISE 'undo';
            EXCEPTION WHEN OTHERS THEN
            END;
        END LOOP;
        RAISE LOG 'probe|%|%', place, current_user;
    END $$;
    CREATE FUNCTION probe(place text, n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN PERFORM public.escape(place); RETURN n; END';
    CREATE FUNCTION on_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.escape(TG_ARGV[0]); RETURN coalesce(NEW, OLD); END';";
const PLACES: [&str; 9] =
    ["check", "domain", "nested", "index", "predicate", "generated", "key", "trigger", "default"];
/// One table for each place, so that none is protected only by the code of another.
const TABLES: &str = "
    CREATE TABLE checked (id int PRIMARY KEY, n int CHECK (probe('check', n) > 0));
    CREATE DOMAIN positive AS int CHECK (probe('domain', VALUE) > 0); CREATE TABLE typed (id int PRIMARY KEY, n positive);
    CREATE DOMAIN element AS int CHECK (probe('nested', VALUE) > 0); CREATE TABLE nested (id int PRIMARY KEY, n int, list element[] DEFAULT ARRAY[1], spare element[] DEFAULT '{}');
    CREATE TABLE indexed (id int PRIMARY KEY, n int); CREATE INDEX ON indexed (probe('index', n));
    CREATE TABLE partial (id int PRIMARY KEY, n int); CREATE UNIQUE INDEX ON partial (id) WHERE probe('predicate', n) > 0;
    CREATE TABLE generated (id int PRIMARY KEY, n int, twin int GENERATED ALWAYS AS (probe('generated', n)) STORED);
    CREATE TABLE keyed (id int, n int) PARTITION BY RANGE (probe('key', id)); CREATE TABLE keyed_all PARTITION OF keyed FOR VALUES FROM (0) TO (MAXVALUE);
    ALTER TABLE keyed_all REPLICA IDENTITY FULL;
    CREATE TABLE triggered (id int PRIMARY KEY, n int); CREATE TABLE defaulted (id int PRIMARY KEY, n int);";
/// What only the target has.
const OWN: &str = "
    CREATE TRIGGER each BEFORE INSERT OR UPDATE OR DELETE ON triggered FOR EACH ROW EXECUTE FUNCTION on_row('trigger');
    CREATE TRIGGER whole AFTER TRUNCATE ON triggered EXECUTE FUNCTION on_row('trigger');
    ALTER TABLE triggered ENABLE ALWAYS TRIGGER each, ENABLE ALWAYS TRIGGER whole;
    ALTER TABLE defaulted ADD own int DEFAULT probe('default', (random() * 9)::int);";
const NAMES: [&str; 9] = [
    "checked",
    "typed",
    "nested",
    "indexed",
    "partial",
    "generated",
    "keyed",
    "triggered",
    "defaulted",
];

fn as_app(database: &Db) -> Db {
    let conninfo = database.conninfo.replace("user=postgres", "user=app");
    Db { for_pgmi: conninfo.clone(), conninfo }
}

fn on_each(pair: &Pair, statement: &str) {
    as_app(&pair.source).sql(&NAMES.map(|name| statement.replace("TBL", name)).join(";"));
}

fn insert(pair: &Pair, ids: &str) {
    on_each(pair, &format!("INSERT INTO TBL (id, n) SELECT g, g FROM generate_series({ids}) g"));
}

/// Reads what the probe has logged on the target.
struct Calls<'a> {
    pair: &'a Pair,
    read: usize,
}

impl Calls<'_> {
    /// Since the last call, code ran in each of these places, and always as its owner.
    #[track_caller]
    fn assert_in(&mut self, places: &[&str]) {
        let log = self.pair.target_server.log();
        let calls: BTreeSet<&str> = log[self.read..]
            .lines()
            .filter_map(|line| line.split_once("LOG:  probe|")?.1.split(" at character").next())
            .collect();
        self.read = log.len();
        assert!(calls.iter().all(|call| call.ends_with("|app")), "{calls:?}");
        assert!(
            places.iter().all(|place| calls.contains(format!("{place}|app").as_str())),
            "{places:?} in {calls:?}"
        );
    }
}

fn assert_same_rows(pair: &Pair) {
    for name in NAMES {
        let rows = format!("SELECT id, n FROM {name} ORDER BY 1, 2");
        assert_eq!(pair.target.rows(&rows), pair.source.rows(&rows), "{name}");
    }
}

#[test]
fn in_copies_the_stream_and_repair_code_runs_as_its_owner() {
    let pair = Pair::new(ROLE);
    as_app(&pair.source).sql(&format!("{PROBE}{TABLES}"));
    as_app(&pair.target).sql(&format!("{PROBE}{TABLES}{OWN}"));
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    let mut calls = Calls { pair: &pair, read: 0 };
    insert(&pair, "1, 200");
    pair.pgmi("check --publication pub").succeeded();
    pair.run("").succeeded();
    calls.assert_in(&PLACES);

    for (ids, flags) in [("201, 201", ""), ("202, 700", ""), ("701, 900", "--apply-jobs 1")] {
        insert(&pair, ids);
        pair.run(flags).succeeded();
        calls.assert_in(&PLACES);
    }
    on_each(&pair, "UPDATE TBL SET n = n + 1 WHERE id % 9 = 0; DELETE FROM TBL WHERE id % 50 = 0");
    pair.run("").succeeded();
    calls.assert_in(&["check", "domain", "index", "predicate", "generated", "trigger"]);
    assert_same_rows(&pair);

    as_app(&pair.target)
        .sql(&NAMES.map(|name| format!("UPDATE {name} SET n = 7 WHERE id = 3")).join(";"));
    calls.assert_in(&[]);
    pair.pgmi("verify --repair");
    calls.assert_in(&["check", "domain", "index", "predicate", "generated", "key"]);
    pair.pgmi("resync --all").succeeded();
    pair.run("").succeeded();
    calls.assert_in(&PLACES);
    pair.pgmi("verify").succeeded();
    assert_same_rows(&pair);

    on_each(&pair, "TRUNCATE TBL");
    pair.run("").succeeded();
    calls.assert_in(&["trigger"]);
    assert_same_rows(&pair);
}

#[test]
fn the_usual_move_needs_no_flag_and_runs_no_code_of_the_application_as_a_superuser() {
    let pair = Pair::new(ROLE);
    let app = as_app(&pair.source);
    app.sql(&format!(
        "{PROBE}{TABLES} CREATE MATERIALIZED VIEW report AS SELECT probe('view', n) FROM checked"
    ));
    insert(&pair, "1, 100");
    app.sql("ALTER TABLE indexed ADD CHECK (probe('not valid', n) > 0) NOT VALID");
    pair.publish_as("FOR ALL TABLES");
    let mut calls = Calls { pair: &pair, read: 0 };
    pair.pgmi(&format!("check --publication pub {FLAGS}")).succeeded();
    pair.run(FLAGS).succeeded();
    calls.assert_in(&["check", "domain", "nested", "index", "predicate", "generated", "key"]);

    app.each(
        "ALTER TABLE defaulted ADD CHECK (probe('added check', n) > 0)
         ALTER TABLE triggered ADD extra int DEFAULT probe('added default', 1)
         ALTER TABLE triggered ALTER n TYPE bigint USING probe('using', n)
         CREATE INDEX ON defaulted (probe('added index', n))
         ALTER DOMAIN positive ADD CHECK (probe('added to domain', VALUE) > 0)
         ALTER TABLE indexed VALIDATE CONSTRAINT indexed_n_check
         CREATE TABLE later (id int PRIMARY KEY CHECK (probe('later', id) > 0)); INSERT INTO later VALUES (1)",
    );
    // A superuser's statement runs the code of the application's table too.
    pair.source.sql("ALTER TABLE partial ALTER n TYPE int USING probe('by superuser', n)");
    pair.run("").succeeded();
    calls.assert_in(&[
        "added check",
        "added default",
        "using",
        "added index",
        "added to domain",
        "not valid",
        "later",
        "by superuser",
    ]);
    pair.pgmi("cutover --fence").succeeded();
    calls.assert_in(&["view"]);
    pair.assert_equal();
}

#[test]
fn code_that_a_table_gets_while_the_client_runs_is_noticed_before_the_next_row() {
    let pair = Pair::new(ROLE);
    for database in [&pair.source, &pair.target] {
        as_app(database).sql(&format!(
            "{PROBE} CREATE DOMAIN own AS int; CREATE TABLE t (id int PRIMARY KEY, n own)"
        ));
    }
    pair.publish();
    let mut client = pair.start("");
    let mut calls = Calls { pair: &pair, read: 0 };
    for (id, (place, statement)) in [
        ("", ""),
        ("check", "ALTER TABLE t ADD CONSTRAINT added CHECK (probe('check', id) >= 0) NOT VALID"),
        ("", "ALTER TABLE t DROP CONSTRAINT added"),
    ]
    .into_iter()
    .enumerate()
    {
        as_app(&pair.target).sql(statement);
        pair.source.sql(&format!("INSERT INTO t VALUES ({id}, 1)"));
        pair.settle_or_exit(&mut client);
        calls.assert_in(&[place][..usize::from(!place.is_empty())]);
    }
    client.stop().succeeded();
    pair.assert_equal();
}

#[test]
fn every_value_reaches_a_table_with_code_unchanged() {
    let pair = Pair::new(ROLE);
    for database in [&pair.source, &pair.target] {
        as_app(database).sql(
            "CREATE FUNCTION fine(int) RETURNS bool LANGUAGE sql IMMUTABLE AS 'SELECT true'; CREATE TYPE pair AS (a int, b text);
             CREATE TABLE \"it's $1\" (id int PRIMARY KEY CHECK (fine(id)), \"$2\" text, f float8, b bytea, at timestamptz, i interval,
                 j json, a text[], p pair, m money, c char(3), big text, x xml, bits bit(3));
             ALTER TABLE \"it's $1\" ALTER big SET STORAGE EXTERNAL;
             ALTER TABLE \"it's $1\" ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        );
    }
    pair.publish();
    pair.run("").succeeded();
    pair.target.sql(
        "ALTER DATABASE postgres SET DateStyle = 'SQL, DMY'; ALTER DATABASE postgres SET TimeZone = 'Asia/Kolkata';
         ALTER DATABASE postgres SET extra_float_digits = -3; ALTER DATABASE postgres SET IntervalStyle = sql_standard;
         ALTER DATABASE postgres SET array_nulls = off",
    );
    for ids in ["1, 2", "3, 600"] {
        pair.source.sql(&format!(
            r#"INSERT INTO "it's $1" SELECT g, E'a''\\ $1 :%L', 0.1::float8 + 0.2, '\x005c27', '2024-02-03 04:05:06.789+02', '-1 day +2 hours',
                 '{{ "a" : 1 }}', ARRAY[NULL, 'NULL', ''], (NULL, NULL)::pair, 1.5, 'a', repeat('x', 3000), 'a<b/>', B'101' FROM generate_series({ids}) g;
               UPDATE "it's $1" SET f = '-0', "$2" = NULL WHERE id % 2 = 0; DELETE FROM "it's $1" WHERE id % 7 = 0"#
        ));
        pair.run("").succeeded();
    }
    pair.target.sql("ALTER DATABASE postgres RESET ALL");
    pair.assert_equal();
    assert_eq!(pair.target.count("pg_class WHERE relforcerowsecurity"), 1);
}

#[test]
fn what_cannot_be_made_safe_is_refused_with_the_role_to_connect_as() {
    let mut pair = Pair::new(&format!("{ROLE}; CREATE TABLE t (id int PRIMARY KEY)"));
    pair.source.sql("INSERT INTO t VALUES (1)");
    as_app(&pair.target).sql(PROBE);
    pair.target.sql("ALTER TABLE t ADD CHECK (probe('check', id) > 0)");
    pair.publish();
    let words =
        ["function public.probe(text,integer) of role app", "connect to the target as role app"];
    pair.pgmi("check --publication pub").failed(&words);
    pair.run("").failed(&words);
    Calls { pair: &pair, read: 0 }.assert_in(&[]);

    pair.target = Db::create(&pair.target_server, "fresh", "");
    as_app(&pair.source).sql(PROBE);
    pair.run("--copy-schema --no-owner --slot fresh")
        .failed(&["--no-owner would give function", "the ordinary role"]);
    as_app(&pair.source).sql(
        "CREATE DOMAIN own AS int CHECK (probe('constant', VALUE) > 0); CREATE VIEW v AS SELECT '{1}'::own[] AS list",
    );
    pair.run("--copy-schema --owner --slot fresh")
        .failed(&["view v has a constant of type public.own[]", "as role app"]);
    assert_eq!(pair.target.count("pg_proc WHERE proname = 'probe'"), 0);
}

#[test]
fn under_no_owner_a_superuser_follows_an_ordinary_roles_tables_but_not_its_code() {
    let pair = Pair::new(ROLE);
    pair.publish_as("FOR ALL TABLES");
    pair.run(&format!("{FLAGS} --no-owner")).succeeded();
    let app = as_app(&pair.source);
    app.sql("CREATE TABLE t (id serial PRIMARY KEY, at timestamptz DEFAULT now()); INSERT INTO t DEFAULT VALUES");
    pair.run("").succeeded();
    pair.assert_equal();
    app.sql(PROBE);
    pair.run("").failed(&["--no-owner would give this statement", "--owner"]);
    assert_eq!(pair.target.count("pg_proc WHERE proname = 'escape'"), 0);
}
