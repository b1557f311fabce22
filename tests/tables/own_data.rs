//! pgmi destroys only what it wrote: not in a copy that nobody asked for, and not by replayed DDL.

use crate::ddl::replay::FLAGS;
use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n int)";
const USING: &str = "ALTER TABLE t ALTER n TYPE int USING n * 100";
const UNSEEN_DELETE: &str =
    "ALTER TABLE t SET UNLOGGED; DELETE FROM t WHERE id = 1; ALTER TABLE t SET LOGGED";

fn copied(schema: &str, on_target: &str) -> Pair {
    let pair = Pair::new(schema);
    pair.source.sql("INSERT INTO t SELECT g, g FROM generate_series(1, 10) g");
    pair.target.sql(on_target);
    pair.publish_as("FOR ALL TABLES");
    pair.run("").succeeded();
    pair
}

fn followed(schema: &str, publication: &str) -> Pair {
    let pair = Pair::new("");
    pair.source.sql(schema);
    pair.publish_as(publication);
    pair.run(FLAGS).succeeded();
    pair
}

#[test]
fn a_copy_that_nobody_asked_for_keeps_the_targets_own_columns_and_rows() {
    for (gap, sum) in [("VACUUM FULL t", "55"), ("CLUSTER t USING t_pkey", "55"), (USING, "5500")] {
        let pair = copied(TABLE, "ALTER TABLE t ADD review text");
        pair.target
            .sql("UPDATE t SET review = 'seen ' || id; INSERT INTO t VALUES (-1, 0, 'seen -1')");
        pair.source.each("INSERT INTO t VALUES (11, 0), (12, 0)\nDELETE FROM t WHERE id > 10");
        pair.source.sql(gap);
        pair.run("").succeeded();
        assert_eq!(
            pair.target.value("SELECT count(*), sum(n) FROM t WHERE review = 'seen ' || id"),
            format!("11|{sum}")
        );
    }
}

#[test]
fn a_row_that_the_source_deleted_unseen_goes_only_if_no_other_writer_has_rows_there() {
    let pair = copied(TABLE, "");
    pair.source.sql(UNSEEN_DELETE);
    pair.run("").succeeded();
    pair.assert_equal();

    for (answer, ids) in [("skip --table t", "{-1,1,2}"), ("resync t", "{2}")] {
        let pair = copied(TABLE, "");
        pair.target.sql("INSERT INTO t VALUES (-1, 0)");
        pair.source.sql(&format!("{UNSEEN_DELETE}; {USING}"));
        for _ in 0..2 {
            pair.run("").failed(&[
                "another writer's",
                "pgmi resync public.t",
                "skip --table public.t",
            ]);
            assert_eq!(pair.target.value("SELECT count(*), sum(n) FROM t"), "11|55");
        }
        pair.pgmi(answer).succeeded();
        pair.run("").succeeded();
        assert_eq!(pair.target.value("SELECT array_agg(id ORDER BY id) FROM t WHERE id < 3"), ids);
        assert_eq!(pair.target.value("SELECT sum(n) FROM t WHERE id > 1"), "5400");
    }
}

#[test]
fn readers_see_the_old_rows_until_the_new_ones_commit_and_status_says_so() {
    let pair = copied(TABLE, &format!("{GATE}; ALTER TABLE t ADD CHECK (gate())"));
    let gate = pair.target.close_gate();
    pair.source.sql(USING);
    let client = pair.start("");
    pair.target.wait_at_gate();
    pair.source.sql("INSERT INTO t VALUES (11, 0)");
    pair.settle_stream();
    let read = "SET lock_timeout = '5s'; SELECT count(*), sum(n) FROM t";
    assert_eq!(pair.target.value(read), "10|55");
    pair.pgmi("status").succeeded().says(&["copying", "public.t", "late"]);
    drop((client, gate));

    let mut command = pair.command_from("failpoints", "run --publication pub --until now");
    let crashed = Process::spawn(command.env("FAILPOINTS", "before-commit-in-place=return")).wait();
    assert_eq!(crashed.code, None, "{crashed:?}");
    assert_eq!(pair.target.value(read), "10|55");
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn changing_to_another_publication_keeps_the_tables_that_are_in_both() {
    let pair = copied(&format!("{TABLE}; CREATE TABLE noise (id int PRIMARY KEY)"), "");
    let versions = "SELECT xmin, ctid FROM t WHERE id <= 10 ORDER BY id";
    let before = pair.target.rows(versions);
    pair.source.each(
        "INSERT INTO t VALUES (11, 11)
         CREATE PUBLICATION few FOR TABLE t
         INSERT INTO t VALUES (12, 12)",
    );
    let run =
        || pair.pgmi("run --publication few --until now").succeeded().says(&["copied 0 rows"]);
    run();
    pair.source
        .each("DROP PUBLICATION pub\nINSERT INTO t VALUES (13, 13); INSERT INTO noise VALUES (1)");
    run();
    assert_eq!(pair.target.rows(versions), before);
    assert_eq!([pair.target.count("t"), pair.target.count("noise")], [13, 0]);
}

#[test]
fn ddl_stops_before_it_drops_what_only_the_target_has() {
    let schema = "CREATE SCHEMA app; CREATE TYPE tone AS ENUM ('lo'); CREATE TABLE app.t (id int PRIMARY KEY, n int);
                  CREATE VIEW shared AS SELECT n FROM app.t";
    for (own, statement, named, removal) in [
        (
            "CREATE TABLE app.notes AS SELECT 1",
            "DROP SCHEMA app CASCADE",
            "app.notes",
            "DROP TABLE app.notes",
        ),
        (
            "CREATE VIEW report AS TABLE app.t",
            "DROP TABLE app.t CASCADE",
            "public.report",
            "DROP VIEW report",
        ),
        (
            "CREATE VIEW report AS TABLE app.t",
            "ALTER TABLE app.t DROP n CASCADE",
            "public.report",
            "DROP VIEW report",
        ),
        (
            "ALTER TABLE app.t ADD mood tone",
            "DROP TYPE tone CASCADE",
            "app.t.mood",
            "ALTER TABLE app.t DROP mood",
        ),
        (
            "ALTER TABLE app.t ADD mood tone",
            "DROP TABLE app.t CASCADE",
            "app.t.mood",
            "ALTER TABLE app.t DROP mood",
        ),
        (
            "CREATE VIEW report AS SELECT 1 AS n",
            "CREATE OR REPLACE VIEW report AS SELECT 2 AS n",
            "report",
            "DROP VIEW report",
        ),
    ] {
        let pair = followed(schema, "FOR ALL TABLES");
        pair.target.sql(own);
        pair.source.sql(statement);
        pair.run("").failed(&[named, "fix: on the target"]);
        pair.target.sql(removal);
        pair.run("").succeeded();
        pair.pgmi("verify").succeeded().says(&["the schemas are equal"]);
    }
}

#[test]
fn ddl_stops_before_it_takes_the_targets_rows_in_a_table_that_is_not_published() {
    for statement in ["DROP TABLE aside", "ALTER TABLE aside DROP n"] {
        let pair = followed(&format!("{TABLE}; CREATE TABLE aside (id int, n int)"), "FOR TABLE t");
        pair.target.sql("INSERT INTO aside VALUES (1, 7)");
        pair.source.sql(statement);
        pair.run("").failed(&["1 row(s) of public.aside"]);
        assert_eq!(pair.target.rows("DELETE FROM aside RETURNING n"), ["7"]);
        pair.run("").succeeded();
    }
}

#[test]
fn ddl_never_puts_an_empty_stand_in_in_the_place_of_a_table_with_rows() {
    let fill = "CREATE TABLE shadow (LIKE t INCLUDING ALL); ALTER TABLE shadow ADD extra int; INSERT INTO shadow TABLE t";
    for swap in [
        "ALTER TABLE t RENAME TO retired; ALTER TABLE shadow RENAME TO t\nDROP TABLE retired",
        "DROP TABLE t; ALTER TABLE shadow RENAME TO t",
    ] {
        let pair =
            followed(&format!("{TABLE}; INSERT INTO t VALUES (1, 1), (2, 2)"), "FOR TABLE t");
        pair.source.each(&format!("{fill}\n{swap}"));
        let stop = pair.run("").failed(&["a table that is not published"]);
        assert_eq!(pair.target.count("t"), 2);
        pair.source.sql(&stop.fixes("source"));
        pair.run("").succeeded();
        pair.assert_equal();
    }
}
