//! Rows that the target refuses, or does not have.

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text)";

#[test]
fn a_target_error_commits_and_acknowledges_nothing_and_the_run_resumes() {
    let mut pair = Pair::streaming("CREATE TABLE t (n int PRIMARY KEY)");
    pair.target.sql("CREATE ROLE plain LOGIN; GRANT ALL ON t TO plain; ALTER TABLE t ADD CONSTRAINT not700 CHECK (n <> 700)");
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 1000)");
    pair.target.use_role("plain");
    pair.run("--no-copy").failed(&["session_replication_role"]);
    pair.target.use_role("postgres");
    let stop = pair.run("--no-copy").failed(&["public.t", "key (n)=(700)", "23514"]);
    assert_eq!(pair.target.count("t"), 0);
    assert_eq!(
        pair.source.value(&format!(
            "SELECT confirmed_flush_lsn <= '{}' FROM pg_replication_slots",
            stop.commit_lsn()
        )),
        "t"
    );
    pair.target.sql("ALTER TABLE t DROP CONSTRAINT not700");
    pair.catch_up();
    pair.assert_equal();
}

#[test]
fn a_conflict_stops_at_the_right_transaction_and_skip_passes_over_exactly_that_one() {
    let pair = Pair::streaming(TABLE);
    pair.target.sql("INSERT INTO t VALUES (3, 'local'), (6, 'local')");
    pair.source.each("INSERT INTO t VALUES (1)\nINSERT INTO t VALUES (2), (3)\nINSERT INTO t VALUES (4)\nINSERT INTO t VALUES (5), (6)");
    let stop = pair.run("--no-copy").failed(&[
        "INSERT on public.t with key (id)=(3)",
        "23505",
        "--on-conflict",
    ]);
    assert_eq!(pair.target.rows("SELECT id FROM t ORDER BY id"), ["1", "3", "6"]);
    pair.pgmi("status").succeeded().says(&["23505"]);
    pair.pgmi("skip --lsn 0/1").failed(&["already past"]);
    pair.pgmi(&format!("skip --lsn {}", stop.commit_lsn())).succeeded();
    pair.run("--no-copy").failed(&["skipped the transaction", "key (id)=(6)"]);
    assert_eq!(pair.target.rows("SELECT id FROM t ORDER BY id"), ["1", "3", "4", "6"]);
}

#[test]
fn skip_and_overwrite_resolve_and_count_while_the_rest_loads_in_batches() {
    for (policy, kept) in [("skip", "local"), ("overwrite", "source")] {
        let pair = Pair::streaming(TABLE);
        pair.target.each(
            "ALTER TABLE t ADD extra text; INSERT INTO t VALUES (7, 'local', 'mine'), (15000, 'local', 'mine')
             ALTER SYSTEM SET log_statement = 'mod'\nSELECT pg_reload_conf()",
        );
        pair.source.sql("INSERT INTO t SELECT g, 'source' FROM generate_series(1, 20000) g");
        pair.run(&format!("--no-copy --on-conflict {policy}"))
            .succeeded()
            .says(&["2 conflicts resolved", "key (id)=(15000)"]);
        assert_eq!(pair.target.rows("SELECT v FROM t WHERE extra = 'mine'"), [kept; 2]);
        assert_eq!(pair.target.count("t"), 20_000);
        assert!(pair.target_server.log().matches(r#"INSERT INTO "public"."t""#).count() < 100);
        pair.pgmi("status --json").succeeded().says(&["\"conflicts\": 2"]);
    }
}

#[test]
fn a_value_that_a_skipped_change_leaves_behind_is_in_the_way_of_an_equal_one() {
    for (column, index, [value, equal]) in
        [("text", "lower(v)", ["x", "X"]), ("numeric", "v", ["0.5", "0.50"])]
    {
        let pair = Pair::streaming(&format!(
            "CREATE TABLE t (id int PRIMARY KEY, v {column}); CREATE UNIQUE INDEX ON t ({index})"
        ));
        pair.target.sql("INSERT INTO t VALUES (0, '-1')");
        pair.source.sql(&format!(
            "INSERT INTO t SELECT g, g FROM generate_series(1, 100) g;
             UPDATE t SET v = '{value}' WHERE id = 1; UPDATE t SET v = '-1' WHERE id = 1;
             UPDATE t SET v = '{equal}' WHERE id = 2; UPDATE t SET v = '-2' WHERE id = 2"
        ));
        pair.run("--no-copy --on-conflict skip").succeeded().says(&["key (id)=(2) hit a conflict"]);
        assert_eq!(
            pair.target.rows("SELECT v FROM t WHERE id < 3 ORDER BY id"),
            ["-1", value, "-2"]
        );
        assert_eq!(pair.target.value("SELECT conflicts FROM pgmi.subscription"), "2");
    }
}

#[test]
fn conflicts_on_other_unique_indexes_are_resolved_for_inserts_and_updates() {
    for (policy, expected) in
        [("skip", ["1|a", "8|X", "9|Y"].as_slice()), ("overwrite", &["1|y", "2|x"])]
    {
        let pair =
            Pair::streaming(&format!("{TABLE}; CREATE UNIQUE INDEX ON t (lower(v)) WHERE id > 0"));
        pair.target.sql("INSERT INTO t VALUES (8, 'X'), (9, 'Y')");
        pair.source
            .each("INSERT INTO t VALUES (1, 'a'), (2, 'x')\nUPDATE t SET v = 'y' WHERE id = 1");
        pair.run(&format!("--no-copy --on-conflict {policy}"))
            .succeeded()
            .says(&["2 conflicts resolved"]);
        assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), expected);
    }
}

#[test]
fn an_update_or_delete_that_finds_no_row_is_reported() {
    for (policy, expected) in [("stop", ["3|new"].as_slice()), ("overwrite", &["1|new", "3|new"])] {
        let pair = Pair::streaming(TABLE);
        pair.source.sql("INSERT INTO t VALUES (1), (2), (3)");
        pair.catch_up();
        pair.target.sql("DELETE FROM t WHERE id < 3");
        pair.source.each("UPDATE t SET v = 'new' WHERE id <> 2\nDELETE FROM t WHERE id = 2");
        pair.run(&format!("--no-copy --on-conflict {policy}")).succeeded().says(&[
            "UPDATE on public.t with key (id)=(1) found no row",
            "DELETE on public.t with key (id)=(2) found no row",
            "2 updates or deletes found no row",
        ]);
        assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), expected);
    }
}
