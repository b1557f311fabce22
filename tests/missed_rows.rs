//! The stream omits some changes. Each such gap ends in a new copy, a stop, or a note in `status`.

use crate::support::*;

const PLAIN: &str = "CREATE TABLE t (id int PRIMARY KEY, n int)";
const WITH_TOAST: &str = "CREATE TABLE t (id int PRIMARY KEY, n int, v text)";
const KEYLESS: &str = "CREATE TABLE t (id int, n int)";
const PARTITIONED: &str = "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE mid PARTITION OF t FOR VALUES FROM (0) TO (5000) PARTITION BY RANGE (id);
    CREATE TABLE t0 PARTITION OF mid FOR VALUES FROM (0) TO (5000)";
const LEAVES: &str = "FOR TABLE t";
const ROOT: &str = "FOR TABLE t WITH (publish_via_partition_root)";

const UNLOGGED: &str =
    "ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (50, 50); ALTER TABLE t SET LOGGED";
const USING: &str = "ALTER TABLE t ALTER n TYPE int USING n * 100";
const DETACHED: &str = "ALTER TABLE mid DETACH PARTITION t0; INSERT INTO t0 VALUES (50, 50); \
                        ALTER TABLE mid ATTACH PARTITION t0 FOR VALUES FROM (0) TO (5000)";

/// A schema, a publication, and statements after which the stream lacks rows.
const GAPS: [(&str, &str, &str); 11] = [
    (PLAIN, "FOR ALL TABLES", UNLOGGED),
    (WITH_TOAST, "FOR ALL TABLES", UNLOGGED),
    (KEYLESS, "FOR ALL TABLES", UNLOGGED),
    (PLAIN, LEAVES, USING),
    (WITH_TOAST, LEAVES, USING),
    (PARTITIONED, LEAVES, USING),
    (PARTITIONED, ROOT, USING),
    (PARTITIONED, LEAVES, DETACHED),
    (PARTITIONED, ROOT, DETACHED),
    (
        PARTITIONED,
        LEAVES,
        "ALTER TABLE t DETACH PARTITION mid; DELETE FROM mid WHERE id = 1; ALTER TABLE t ATTACH PARTITION mid FOR VALUES FROM (0) TO (5000)",
    ),
    (PARTITIONED, ROOT, "TRUNCATE t0"),
];
const LATER: &str = "GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC\nVACUUM FULL t\nINSERT INTO t VALUES (99, 99)";

fn filled(schema: &str, publication: &str, flags: &str) -> Pair {
    let pair = Pair::new(schema);
    pair.publish_as(publication);
    pair.run(flags).succeeded();
    pair.source.sql("INSERT INTO t SELECT g, g FROM generate_series(1, 10) g");
    pair.run(flags).succeeded();
    pair
}

#[track_caller]
fn assert_no_note(pair: &Pair) {
    let status = pair.pgmi("status").succeeded();
    assert!(!status.mentions("resync"), "{status:?}");
}

#[test]
fn a_gap_made_while_the_client_was_stopped_is_copied_whatever_followed_it() {
    for (schema, publication, gap) in GAPS {
        let pair = filled(schema, publication, "");
        pair.source.each(&format!("{gap}\n{LATER}"));
        pair.run("").succeeded().says(&["copied again"]);
        pair.assert_equal();
        assert_no_note(&pair);
    }
}

#[test]
fn a_gap_made_while_the_client_runs_is_copied() {
    for (schema, publication, gap) in GAPS {
        let pair = filled(schema, publication, "");
        let mut client = pair.start("");
        pair.source.sql(gap);
        client.wait_for_log("copied public.t");
        pair.assert_equal();
    }
}

#[test]
fn a_table_that_may_not_be_emptied_keeps_its_rows_and_its_note_until_a_resync() {
    for (schema, publication, gap) in GAPS {
        let pair = filled(schema, publication, "--no-copy");
        pair.source.sql(gap);
        pair.run("--no-copy").says(&["pgmi resync public.t"]);
        pair.run("--no-copy");
        assert_eq!(pair.target.value("SELECT sum(n) FROM t"), "55");
        pair.pgmi("status").succeeded().says(&["pgmi resync public.t"]);
        pair.pgmi("resync --all").succeeded();
        pair.assert_equal();
        pair.run("--no-copy").succeeded();
        assert_no_note(&pair);
    }
}

#[test]
fn a_rewrite_that_changes_no_row_sends_none_again_and_keeps_the_stream() {
    for schema in [PLAIN, KEYLESS] {
        let pair = filled(schema, "FOR ALL TABLES", "");
        let mut client = pair.start("");
        pair.source.each("VACUUM FULL t\nINSERT INTO t VALUES (99, 99)");
        client.wait_for_log("public.t is equal on both servers");
        assert_no_note(&pair);
        let output = client.stop().says(&["copied 0 rows"]);
        assert!(
            !output.mentions("warning") && output.stderr.matches("streaming from").count() == 1,
            "{output:?}"
        );
    }
}

#[test]
fn maintenance_that_the_catalog_tells_from_a_gap_needs_no_comparison() {
    for (schema, statement) in [
        (WITH_TOAST, "VACUUM FULL t"),
        (WITH_TOAST, "CLUSTER t USING t_pkey"),
        (WITH_TOAST, "TRUNCATE t"),
        (PLAIN, "TRUNCATE t"),
    ] {
        let pair = filled(schema, "FOR ALL TABLES", "");
        pair.source.sql(statement);
        let output = pair.run("").succeeded();
        assert!(!output.mentions("compared"), "{statement}: {output:?}");
        pair.assert_equal();
    }
}

#[test]
fn a_comparison_that_waits_for_a_long_transaction_holds_up_no_commit_and_survives_a_kill() {
    let pair = filled(PLAIN, "FOR ALL TABLES", "");
    pair.source.sql(USING);
    let long = pair.source.open("BEGIN; SELECT txid_current()");
    let client = pair.start("");
    pair.source.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    pair.source.sql("INSERT INTO t VALUES (99, 99)");
    pair.target.wait_for("EXISTS (SELECT FROM t WHERE id = 99)");
    drop((client, long));
    pair.pgmi("status").succeeded().says(&["not yet compared"]);
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn until_an_lsn_applies_nothing_later_and_says_what_is_not_compared() {
    let pair = filled(PLAIN, "FOR ALL TABLES", "");
    pair.source.sql(USING);
    let lsn = pair.source.value("SELECT pg_current_wal_lsn()");
    pair.source.sql("INSERT INTO t VALUES (99, 99)");
    pair.pgmi(&format!("run --publication pub --until {lsn}"))
        .succeeded()
        .says(&["warning: public.t is not yet compared"]);
    assert_eq!(pair.target.count("t"), 10);
}

#[test]
fn a_role_that_may_not_read_the_table_gets_a_warning() {
    let mut pair = filled(PLAIN, "FOR ALL TABLES", "");
    pair.source.sql(&format!("CREATE ROLE mover LOGIN REPLICATION; {USING}"));
    pair.source.use_role("mover");
    pair.run("").succeeded().says(&["cannot compare public.t", "42501", "pgmi resync public.t"]);
    assert_eq!(pair.target.count("t"), 10);
}
