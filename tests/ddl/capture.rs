//! `--ddl`: what is installed on the source, whom it trusts, and the stops.

use crate::ddl::replay::FLAGS;
use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";
const INSTALLED: &str = "(SELECT FROM pg_event_trigger UNION ALL SELECT FROM pg_namespace WHERE nspname = 'pgmi_ddl' \
                         UNION ALL SELECT FROM pg_publication WHERE pubname LIKE 'pgmi_ddl%') AS parts";

pub fn following(setup: &str) -> Pair {
    let pair = Pair::new(setup);
    pair.source.sql(TABLE);
    pair.publish_as("FOR ALL TABLES");
    pair.run(FLAGS).succeeded();
    pair
}

/// The arguments of the command that a stop prints.
pub fn skip_of(stop: &Output) -> &str {
    stop.stderr.rsplit_once("by hand: pgmi ").unwrap().1.trim()
}

#[test]
fn only_run_installs_the_capture_and_the_last_drop_removes_it() {
    let mut pair = Pair::new(TABLE);
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi("check --publication pub --ddl").succeeded();
    pair.run("").succeeded();
    assert_eq!(pair.source.count(INSTALLED), 0);
    pair.run("--ddl").succeeded();
    let first = pair.target.clone();
    let [second, plain] = ["second", "plain"].map(|name| Db::create(&pair.target_server, name, ""));
    pair.target = second.clone();
    pair.run(&format!("{FLAGS} --slot second")).succeeded();
    pair.target = plain.clone();
    pair.run("--copy-schema --slot plain").succeeded();
    pair.target = first;
    pair.pgmi("drop").succeeded();
    pair.source.sql("COMMENT ON TABLE t IS 'new'; INSERT INTO t VALUES (1)");
    // A subscription without --ddl sees nothing of it.
    pair.target = plain;
    assert!(!pair.run("--copy-schema --slot plain").succeeded().mentions("pgmi_ddl"));
    assert_eq!(
        pair.target.value("SELECT obj_description('t'::regclass), count(*) FROM t")
            + &pair.target.count(INSTALLED).to_string(),
        "NULL|10"
    );
    pair.target = second;
    assert!(
        !pair
            .pgmi("cutover --no-fence --slot second")
            .succeeded()
            .says(&["the schemas are equal"])
            .mentions("pgmi_ddl")
    );
    pair.pgmi("drop --slot second").succeeded();
    assert_eq!(pair.source.count(INSTALLED), 0);
}

#[test]
fn a_role_that_is_no_superuser_uses_a_capture_that_one_has_installed() {
    let mut pair =
        Pair::new("CREATE ROLE mover LOGIN REPLICATION; GRANT pg_read_all_data TO mover");
    pair.source.sql(&format!("{TABLE}; CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app"));
    pair.publish_as("FOR ALL TABLES");
    pair.source.use_role("mover");
    pair.pgmi("check --publication pub --copy-schema --ddl").failed(&["pgmi capture-sql --slot s"]);
    pair.run(FLAGS).failed(&["pgmi capture-sql --slot s"]);
    assert_eq!(pair.source.count("pg_replication_slots"), 0);
    pair.source.sql(&pair.pgmi("capture-sql").succeeded().stdout);
    let flags = format!("{FLAGS} --no-owner --no-acl");
    pair.run(&flags).succeeded();
    pair.source.sql("ALTER TABLE t OWNER TO app; SET ROLE app; CREATE TABLE u AS SELECT 1 AS n; GRANT ALL ON u TO app");
    pair.run(&flags).succeeded();
    pair.source.assert_same(&pair.target, &["public.u".into()]);
    pair.source.sql(&pair.pgmi("drop").succeeded().fixes("source"));
    assert_eq!(pair.source.count(INSTALLED), 0);
}

#[test]
fn an_ordinary_role_can_neither_write_the_log_nor_pass_for_another() {
    let pair = Pair::new(
        "CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app; GRANT pg_write_all_data TO app",
    );
    pair.source.sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app; ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO app");
    pair.publish_as("FOR ALL TABLES");
    pair.run(FLAGS).succeeded();
    let mut app = pair.source.open("SET ROLE app");
    for attempt in [
        "INSERT INTO pgmi_ddl.log VALUES (1, 0, '')",
        "SELECT pgmi_ddl.write('{}')",
        "TRUNCATE pgmi_ddl.log",
        "CREATE TABLE pgmi_ddl.x ()",
    ] {
        let error = app.error(attempt);
        assert!(error.starts_with("42501") || error.contains("is_written_by_pgmi"), "{error}");
    }
    app.sql(
        r#"SET pgmi_ddl.session = '{"role": "postgres", "path": [], "settings": {}}'; SET pgmi_ddl.in_extension = on;
           CREATE FUNCTION current_schemas(bool) RETURNS name[] LANGUAGE sql AS 'SELECT ARRAY[(1 / 0)::text::name]'"#,
    );
    app.sql("SET search_path = public, pg_catalog; CREATE TABLE own ()");
    pair.run(FLAGS).succeeded();
    assert_eq!(
        pair.target.value("SELECT relowner::regrole FROM pg_class WHERE relname = 'own'"),
        "app"
    );
}

#[test]
fn the_application_sees_the_same_results() {
    let pair = following("");
    let mut session =
        pair.source.open("CREATE SEQUENCE s START 41; SELECT nextval('s'); SET DateStyle = German");
    assert_eq!(
        session.value("ALTER TABLE t ADD n int; SELECT lastval(), date '2030-02-01'"),
        "41|01.02.2030"
    );
    // Reading the log would make these two depend on each other.
    let mut sessions = ["a", "b"].map(|name| {
        pair.source.open(&format!("BEGIN ISOLATION LEVEL SERIALIZABLE; CREATE TABLE {name} ()"))
    });
    sessions
        .iter_mut()
        .zip(["a", "b"])
        .for_each(|(session, name)| session.sql(&format!("ALTER TABLE {name} ADD n int")));
    sessions.iter_mut().for_each(|session| session.sql("COMMIT"));
    let before = pair.source.value("SELECT last_value FROM pgmi_ddl.last_change");
    pair.source.sql("CREATE TEMP TABLE scratch (n int); CREATE INDEX ON scratch (n); ALTER TABLE scratch ALTER n TYPE text; DROP TABLE scratch");
    assert_eq!(pair.source.value("SELECT last_value FROM pgmi_ddl.last_change"), before);
    assert_eq!(pair.source.count("pgmi_ddl.log"), 0);
}

#[test]
fn a_stop_names_only_its_statement_and_that_alone_can_be_skipped() {
    let pair = following("");
    pair.target.sql("ALTER TABLE t ADD n int");
    pair.source.sql("INSERT INTO t VALUES (1); CREATE ROLE r PASSWORD 'secret'; CREATE TABLE u (); ALTER TABLE t ADD n int; INSERT INTO t VALUES (2, 2)");
    let stop = pair.run(FLAGS).failed(&[
        "statement 2, ALTER TABLE on public.t",
        "already exists",
        "ALTER TABLE t ADD n int",
    ]);
    assert!(!stop.mentions("secret") && !pair.pgmi("status").mentions("secret"));
    assert_eq!(pair.target.count("t") + pair.target.count("pg_class WHERE relname = 'u'"), 0);
    pair.pgmi(skip_of(&stop)).succeeded();
    pair.run(FLAGS).succeeded().says(&["skipped DDL statement 2"]);
    pair.assert_equal();
}

#[test]
fn a_statement_whose_text_is_in_doubt_is_a_stop() {
    let pair = following("");
    pair.source.sql(
        "CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'CREATE TABLE made (n int)';
         CREATE FUNCTION f(int) RETURNS void LANGUAGE sql AS 'CREATE TABLE other (n int)'",
    );
    pair.source.sql("SELECT f(); INSERT INTO made VALUES (1)");
    let stop =
        pair.run(FLAGS).failed(&["CREATE TABLE on public.made", "cannot tell which statement"]);
    pair.target.sql("CREATE TABLE made (n int)");
    pair.pgmi(skip_of(&stop)).succeeded();
    pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows("TABLE made"), ["1"]);
}

#[test]
fn a_role_that_the_target_lacks_is_a_stop_with_its_fix() {
    let pair = following("");
    pair.source.sql("CREATE ROLE app SUPERUSER; SET ROLE app; ALTER TABLE t ADD n int");
    pair.run(FLAGS).failed(&["role \"app\" does not exist", "CREATE ROLE app SUPERUSER;"]);
    pair.target.sql("CREATE ROLE app");
    pair.run(FLAGS).failed(&["must be owner"]);
    pair.target.sql("ALTER ROLE app SUPERUSER");
    pair.run(FLAGS).succeeded();
    pair.source.sql("ALTER EVENT TRIGGER \"!pgmi_ddl_drop\" DISABLE");
    pair.run(FLAGS).failed(&["DDL may have been missed"]);
}

#[test]
fn a_capture_of_version_1_goes_on_and_is_upgraded_by_a_role_that_may() {
    for (role, version) in [("postgres", "upgraded"), ("mover", "kept")] {
        let mut pair =
            Pair::new("CREATE ROLE mover LOGIN REPLICATION; GRANT pg_read_all_data TO mover");
        pair.source.sql(TABLE);
        pair.publish_as("FOR ALL TABLES");
        pair.source.sql(include_str!("../golden/capture-v1.sql"));
        pair.source.use_role(role);
        pair.run(FLAGS).succeeded();
        pair.source.each(
            "ALTER TABLE t ADD n int DEFAULT 7\nINSERT INTO t VALUES (1); CREATE VIEW v AS TABLE t",
        );
        pair.run("").succeeded();
        pair.assert_equal();

        // Only version 2 records that the source dropped the view too.
        if version == "kept" {
            pair.source.sql("DROP TABLE t CASCADE");
            pair.run("").failed(&["public.v"]);
            pair.target.sql("DROP VIEW v");
            pair.source.sql(&pair.pgmi("capture-sql").succeeded().stdout);
            pair.source.sql(&format!("{TABLE}; CREATE VIEW v AS TABLE t"));
        }
        pair.source.sql("DROP TABLE t CASCADE");
        pair.run("").succeeded();
        assert_eq!(pair.target.count("pg_class WHERE relname IN ('t', 'v')"), 0);
    }
}
