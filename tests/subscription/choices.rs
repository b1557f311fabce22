//! A subscription remembers what it is, and a slot whose it is.

use crate::ddl::replay::FLAGS;
use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";

#[test]
fn each_choice_about_the_schema_holds_until_a_run_switches_it_off() {
    let pair = Pair::new("CREATE ROLE app SUPERUSER; CREATE ROLE reader");
    pair.publish_as("FOR ALL TABLES");
    pair.run(&format!("{FLAGS} --no-owner --no-acl")).succeeded();
    for (at, (flags, expected)) in [
        ("", "postgres|f"),
        ("--owner", "app|f"),
        ("", "app|f"),
        ("--acl", "app|t"),
        ("--no-owner", "postgres|t"),
    ]
    .into_iter()
    .enumerate()
    {
        pair.source.sql(&format!(
            "SET ROLE app; CREATE TABLE t{at} (id int); GRANT SELECT ON t{at} TO reader"
        ));
        pair.run(flags).succeeded();
        let facts = format!(
            "SELECT relowner::regrole, has_table_privilege('reader', oid, 'SELECT') FROM pg_class WHERE relname = 't{at}'"
        );
        assert_eq!(pair.target.value(&facts), expected, "{flags}");
    }

    pair.run("--no-ddl").succeeded();
    pair.source.sql(&format!("CREATE INDEX later ON t0 (id); {TABLE}"));
    pair.run("--no-copy-schema").failed(&["no table public.t"]);
    assert_eq!(pair.target.count("pg_class WHERE relname = 'later'"), 0);
    pair.run("--ddl --no-ddl").exited(2);
}

/// A source, the target that follows it, and another with the same table.
fn two_targets(role: &str) -> (Pair, Db) {
    let mut pair = Pair::new(TABLE);
    pair.source.sql("CREATE ROLE mover LOGIN REPLICATION; GRANT SELECT ON t TO mover");
    pair.source.use_role(role);
    pair.publish();
    pair.run("").succeeded();
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.run("").succeeded();
    pair.source.sql("INSERT INTO t VALUES (2)");
    let other = Db::create(&pair.target_server, "other", "");
    other.sql(TABLE);
    (pair, other)
}

#[test]
fn another_target_can_neither_read_nor_drop_a_slot() {
    // The second role cannot note the slot's owner on the source.
    for (role, words) in
        [("postgres", "belongs to another subscription"), ("mover", "already been read")]
    {
        let (mut pair, mut other) = two_targets(role);
        std::mem::swap(&mut pair.target, &mut other);
        for command in [
            "check --publication pub",
            "run --publication pub --until now",
            "run --publication pub --until now --no-copy",
            "drop",
        ] {
            pair.pgmi(command).failed(&[words]);
        }
        pair.target = other;
        pair.run("").succeeded().says(&["copied 0 rows"]);
        pair.assert_equal();
        pair.pgmi("drop").succeeded();
        assert_eq!(pair.source.rows("SELECT pubname FROM pg_publication"), ["pub"]);
    }
}

#[test]
fn a_slot_that_was_taken_over_on_purpose_is_refused_to_its_first_target() {
    let (mut pair, mut other) = two_targets("postgres");
    std::mem::swap(&mut pair.target, &mut other);
    pair.run("--adopt-slot").succeeded();
    pair.assert_equal();
    pair.target = other;
    pair.run("").failed(&["belongs to another subscription", "other"]);
    pair.pgmi("drop").exited(1);
    assert_eq!(pair.source.count("pg_replication_slots"), 1);
}

#[test]
fn only_one_subscription_replays_ddl_into_a_database() {
    let pair = Pair::new(&format!("{TABLE}; CREATE TABLE u (id int PRIMARY KEY)"));
    pair.publish_as("FOR TABLE t; CREATE PUBLICATION second FOR TABLE u");
    pair.run("--ddl").succeeded();
    let second = "--slot second --publication second --ddl";
    pair.pgmi(&format!("check {second}")).failed(&["--no-ddl"]);
    pair.pgmi(&format!("run {second} --until now")).failed(&["--no-ddl"]);
    assert_eq!(pair.source.count("pg_replication_slots"), 1);
    pair.run("--no-ddl").succeeded();
    pair.pgmi(&format!("run {second} --until now")).succeeded();
}

#[test]
fn status_names_the_tables_that_a_skip_took_changes_from_until_they_are_repaired() {
    let pair = Pair::new(&format!(
        "{TABLE}; CREATE TABLE u (id int PRIMARY KEY); CREATE TABLE untouched (id int)"
    ));
    pair.publish();
    pair.run("").succeeded();
    pair.target.sql("INSERT INTO t VALUES (1)");
    pair.source.sql("INSERT INTO u VALUES (1); INSERT INTO t VALUES (1), (2)");
    pair.pgmi(&format!("skip --lsn {}", pair.run("").exited(1).commit_lsn())).succeeded();
    let noted = || {
        pair.run("").succeeded();
        let status = pair.pgmi("status --json").succeeded().stdout;
        let status: serde_json::Value = serde_json::from_str(&status).unwrap();
        let tables = status["tables"].as_array().unwrap().iter();
        let noted =
            tables.filter(|table| table["note"].as_str().is_some_and(|note| note.contains("skip")));
        noted.map(|table| table["name"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(noted(), ["t", "u"]);
    pair.pgmi("verify").exited(1);
    assert_eq!(noted(), ["t", "u"]);
    pair.pgmi("verify t --repair").succeeded();
    assert_eq!(noted(), ["u"]);
    pair.pgmi("resync u").succeeded();
    assert_eq!(noted(), [""; 0]);
    pair.assert_equal();
}
