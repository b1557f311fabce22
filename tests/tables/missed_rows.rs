//! The stream omits some changes. Each such gap ends in a new copy or a stop.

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
fn a_table_that_is_only_streamed_keeps_its_rows_and_is_a_stop_until_a_resync() {
    for (schema, publication, gap) in GAPS {
        let pair = filled(schema, publication, "--no-copy");
        pair.source.sql(gap);
        for _ in 0..2 {
            pair.run("--no-copy").failed(&["pgmi resync public.t"]);
        }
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
    for (schema, rewrite, words) in [
        (PLAIN, "VACUUM FULL t", "public.t was only vacuumed"),
        (
            KEYLESS,
            "ALTER TABLE t ALTER n TYPE int USING n + 0",
            "public.t is equal on both servers",
        ),
    ] {
        let pair = filled(schema, "FOR ALL TABLES", "");
        let mut client = pair.start("");
        pair.source.each(&format!("{rewrite}\nINSERT INTO t VALUES (99, 99)"));
        client.wait_for_log(words);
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
        .failed(&["public.t", "not yet compared"]);
    assert_eq!(pair.target.count("t"), 10);
}

#[test]
fn a_role_that_may_not_read_a_table_that_needs_a_comparison_is_stopped() {
    let mut pair = filled(PLAIN, "FOR ALL TABLES", "");
    pair.source.sql(&format!("CREATE ROLE mover LOGIN REPLICATION; {USING}"));
    pair.source.use_role("mover");
    pair.run("").failed(&["public.t", "42501"]);
    assert_eq!(pair.target.count("t"), 10);
}

#[test]
fn a_change_to_a_publication_hides_no_gap_even_if_it_is_undone() {
    let pair = Pair::new("");
    let in_schema = if pair.major() >= 15 { "FOR TABLES IN SCHEMA public" } else { LEAVES };
    for (publication, steps) in [
        (LEAVES, "ALTER PUBLICATION pub SET (publish = 'insert')\nDELETE FROM t WHERE id < 6
                  ALTER PUBLICATION pub SET (publish = 'insert, update, delete, truncate')"),
        (in_schema, "CREATE SCHEMA staging; ALTER TABLE t SET SCHEMA staging\nINSERT INTO staging.t VALUES (50, 50)
                     ALTER TABLE staging.t SET SCHEMA public"),
        (LEAVES, "ALTER PUBLICATION pub RENAME TO other\nUPDATE t SET n = 0\nALTER PUBLICATION other RENAME TO pub"),
    ] {
        let pair = filled(PLAIN, publication, "");
        pair.source.each(&format!("{steps}\n{LATER}"));
        let output = pair.run("");
        // pgoutput itself fails at a change for which its publication did not exist.
        if output.mentions("resync --all") && pair.via != Via::Plugin {
            pair.pgmi("resync --all").succeeded();
        } else {
            output.succeeded();
        }
        pair.assert_equal();
    }
}

#[test]
fn a_publication_that_is_renamed_for_good_loses_no_row() {
    if !needs_plugin() {
        return;
    }
    let pair = filled(PLAIN, LEAVES, "");
    pair.source.each("INSERT INTO t VALUES (50, 50)\nALTER PUBLICATION pub RENAME TO shop\nINSERT INTO t VALUES (51, 51)");
    pair.pgmi("run --publication shop --until now").succeeded();
    pair.assert_equal();
}

#[test]
fn values_that_a_column_or_a_type_gets_with_no_rewrite_arrive() {
    let stamp = "ALTER TABLE t ADD seen timestamptz DEFAULT now()";
    let swap = "ALTER TYPE tone RENAME VALUE 'lo' TO 'x'; ALTER TYPE tone RENAME VALUE 'hi' TO 'lo'; ALTER TYPE tone RENAME VALUE 'x' TO 'hi'";
    for (on_source, on_target) in [
        ("ALTER TABLE t DROP n; ALTER TABLE t ADD n int", ""),
        ("ALTER TABLE t DROP n, ADD n int DEFAULT random() * 1e6", ""),
        (stamp, stamp),
        (swap, ""),
    ] {
        for flags in ["", "--ddl"] {
            let pair = filled(
                "CREATE TYPE tone AS ENUM ('lo', 'hi'); CREATE TABLE t (id int PRIMARY KEY, n int, tones tone[] DEFAULT '{lo}')",
                LEAVES,
                flags,
            );
            if flags.is_empty() {
                pair.target.sql(on_target);
            }
            pair.source.each(&format!("{on_source}\nINSERT INTO t (id) VALUES (99)"));
            pair.run(flags).succeeded();
            pair.assert_equal();
        }
    }
}

#[test]
fn a_parents_new_column_leaves_the_values_of_a_child_that_already_had_it() {
    let pair = filled(
        &format!("{PLAIN}; CREATE TABLE child (seen timestamptz) INHERITS (t)"),
        "FOR ALL TABLES",
        "--ddl",
    );
    pair.source.each("INSERT INTO child VALUES (50, 50, '2001-01-01')\nALTER TABLE t ADD seen timestamptz DEFAULT now()");
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_detach_that_was_left_unfinished_is_a_stop_with_its_fix() {
    let pair = filled(PARTITIONED, "FOR ALL TABLES WITH (publish_via_partition_root)", "");
    let reader = pair.source.open("BEGIN; SELECT FROM t");
    let detach = "ALTER TABLE mid DETACH PARTITION t0";
    pair.source.open("SET statement_timeout = '1s'").error(&format!("{detach} CONCURRENTLY"));
    drop(reader);
    pair.source.sql("INSERT INTO t0 VALUES (50, 50)");
    pair.source.sql(&pair.run("").failed(&["FINALIZE"]).fixes("source"));
    pair.target.sql(&pair.run("").exited(1).fixes("target"));
    pair.run("").succeeded();
    pair.assert_equal();
    assert_eq!(pair.target.count("t0"), 11);
}

#[test]
fn ddl_on_a_type_at_any_depth_during_a_copy_leaves_the_right_values() {
    let pair = Pair::new(&format!(
        "{GATE}; CREATE TYPE tone AS ENUM ('lo', 'hi'); CREATE DOMAIN mood AS tone; CREATE TYPE day AS (moods mood[]);
         CREATE TABLE t (id int PRIMARY KEY, days day[])"
    ));
    pair.source
        .sql("INSERT INTO t SELECT g, ARRAY[ROW('{lo}')::day] FROM generate_series(1, 100) g");
    pair.target.sql("ALTER TABLE t ADD CHECK (gate())");
    pair.publish();
    let gate = pair.target.close_gate();
    let mut client = pair.spawn("--ddl");
    pair.target.wait_at_gate();
    pair.source.each(
        "UPDATE t SET id = -id WHERE id < 10
         ALTER TYPE tone RENAME VALUE 'lo' TO 'x'; ALTER TYPE tone RENAME VALUE 'hi' TO 'lo'; ALTER TYPE tone RENAME VALUE 'x' TO 'hi'",
    );
    drop(gate);
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
}

#[test]
fn rows_from_before_a_table_was_unlogged_are_emptied_for_later_ddl_only_when_asked() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY, v int)");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.publish_as("FOR ALL TABLES");
    pair.run("--ddl").succeeded();
    pair.source.each(
        "ALTER TABLE t SET UNLOGGED\nUPDATE t SET v = 1\nALTER TABLE t SET LOGGED\nALTER TABLE t ALTER v SET NOT NULL",
    );
    pair.run("").failed(&["contains null values", "pgmi resync public.t"]);
    assert_eq!(pair.target.count("t"), 1);
    pair.pgmi("resync t").succeeded();
    pair.assert_equal();
}
