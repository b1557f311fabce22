//! Early apply, merging, sets and parallel apply: that each is taken, and that each falls back.

use crate::support::*;

const TABLES: &str =
    "CREATE TABLE t (id int PRIMARY KEY, v int); CREATE TABLE other (id int PRIMARY KEY)";

/// A client, and a source transaction whose rows it has begun to load.
fn with_early_load(flags: &str) -> (Pair, Process, Session) {
    let pair = Pair::streaming_with(SMALL_BLOCKS, TABLES);
    let client = pair.start(&format!("--no-copy {flags}"));
    let session =
        pair.source.open("BEGIN; SAVEPOINT s; INSERT INTO t SELECT generate_series(1, 20000)");
    pair.source.sql("INSERT INTO other VALUES (0)");
    pair.target.wait_for("pg_relation_size('t') > 600000 AND EXISTS (SELECT FROM other)");
    assert_eq!(pair.target.count("t"), 0);
    (pair, client, session)
}

/// The early loads that were committed, and those that were rolled back.
#[track_caller]
fn finish(pair: &Pair, client: &Process) -> [f64; 2] {
    pair.settle();
    pair.assert_equal();
    assert_eq!(client.metric("retries_total"), 0.0);
    [client.metric("early_applies_total"), client.metric("early_rollbacks_total")]
}

#[test]
fn a_streamed_insert_is_loaded_before_its_commit_and_the_rest_follows_on_the_same_connection() {
    let (pair, client, mut session) = with_early_load("");
    session.sql(
        "UPDATE t SET v = 1 WHERE id < 5000; TRUNCATE other; DELETE FROM t WHERE id < 9; COMMIT",
    );
    assert_eq!(finish(&pair, &client), [1.0, 0.0]);
}

#[test]
fn an_early_load_is_lost_to_a_rolled_back_savepoint() {
    let (pair, client, mut session) = with_early_load("");
    session.sql("ROLLBACK TO s; INSERT INTO t VALUES (1, 1); COMMIT");
    assert_eq!(finish(&pair, &client), [0.0, 1.0]);
}

#[test]
fn an_early_load_gives_way_to_a_session_that_waits_for_it() {
    let (pair, client, mut session) = with_early_load("");
    pair.target.sql("CREATE INDEX ON t (v)");
    session.sql("COMMIT");
    assert_eq!(finish(&pair, &client), [0.0, 1.0]);
}

#[test]
fn an_early_load_gives_way_to_an_earlier_commit_that_waits_for_it() {
    let (pair, client, mut session) = with_early_load("");
    // Only on the target do these two transactions want the same lock.
    pair.target.sql(
        "CREATE FUNCTION grab() RETURNS bool LANGUAGE plpgsql AS $$ BEGIN LOCK public.t IN SHARE MODE; RETURN true; END $$;
         ALTER TABLE other ADD CHECK (public.grab()) NOT VALID",
    );
    pair.source.sql("INSERT INTO other VALUES (1)");
    pair.target.wait_for("(SELECT count(*) = 2 FROM other)");
    session.sql("COMMIT");
    assert_eq!(finish(&pair, &client), [0.0, 1.0]);
}

#[test]
fn an_early_update_that_is_rolled_back_does_not_hold_up_a_later_one_of_the_same_row() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, TABLES);
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 5000)");
    pair.catch_up();
    let (client, size) =
        (pair.start("--no-copy"), pair.target.value("SELECT pg_relation_size('t')"));
    let mut session = pair.source.open("BEGIN; SAVEPOINT s; UPDATE t SET v = 1");
    pair.settle();
    pair.target.wait_for(&format!("pg_relation_size('t') > {size}"));
    session.sql("ROLLBACK TO s");
    pair.source.sql("UPDATE t SET v = 2 WHERE id = 1");
    session.sql("UPDATE t SET v = v + 1 WHERE id < 3; COMMIT");
    assert_eq!(finish(&pair, &client), [0.0, 1.0]);
}

#[test]
fn an_early_load_never_resolves_a_conflict() {
    let (pair, client, mut session) = with_early_load("--on-conflict overwrite");
    pair.target.sql("INSERT INTO t VALUES (25000, -1)");
    session.sql("INSERT INTO t SELECT generate_series(20001, 30000); COMMIT");
    assert_eq!(finish(&pair, &client), [0.0, 1.0]);
    assert_eq!(client.metric("conflicts_total"), 1.0);
}

#[test]
fn parallel_apply_loads_over_several_connections_and_commits_them_all() {
    let (pair, client, mut session) = with_early_load("--apply-jobs 3");
    session.sql("INSERT INTO t SELECT generate_series(20001, 60000); COMMIT");
    pair.target.wait_for("(SELECT count(*) = 60000 FROM t)");
    assert_eq!(finish(&pair, &client), [1.0, 0.0]);
    assert_ne!(pair.target.value("SELECT count(DISTINCT xmin::text) FROM t"), "1");
    assert_eq!(pair.target.count("pg_prepared_xacts"), 0);
}

#[test]
fn parallel_apply_falls_back_for_an_update_of_rows_that_were_spread() {
    let (pair, client, mut session) = with_early_load("--apply-jobs 2");
    session.sql("UPDATE t SET v = 1; COMMIT");
    assert_eq!(finish(&pair, &client), [0.0, 1.0]);
    drop(client);
    pair.run("--apply-jobs 20").succeeded().says(&["room for 8, so fewer jobs write"]);
}

#[test]
fn parallel_apply_splits_updates_and_deletes_by_key_where_rows_are_independent() {
    let pair = Pair::streaming_with(
        SMALL_BLOCKS,
        &format!("{TABLES}; CREATE TABLE two (id int PRIMARY KEY, v int UNIQUE)"),
    );
    let client = pair.start("--no-copy --apply-jobs 2");
    pair.source
        .sql("INSERT INTO t SELECT g, g FROM generate_series(1, 20000) g; INSERT INTO two TABLE t");
    pair.source.sql(
        "UPDATE t SET v = -v; UPDATE two SET v = -v; DELETE FROM t WHERE id % 3 = 0;
         INSERT INTO t SELECT g, 0 FROM generate_series(3, 20000, 6) g; UPDATE t SET v = v - 1",
    );
    pair.target.wait_for("(SELECT max(v) < 0 FROM t)");
    assert_eq!(finish(&pair, &client), [2.0, 0.0]);
    let writers =
        |table: &str| pair.target.value(&format!("SELECT count(DISTINCT xmin::text) FROM {table}"));
    assert_eq!([writers("t"), writers("two")], ["2", "1"]);
    // A new key may belong to another connection.
    pair.source.sql("UPDATE t SET v = 0; UPDATE t SET id = -id");
    assert_eq!(finish(&pair, &client), [2.0, 1.0]);
}

#[test]
fn a_backlog_of_small_transactions_is_merged_and_collapsed() {
    let pair = Pair::streaming(TABLES);
    pair.source.each(
        "INSERT INTO t VALUES (0, 0)
         DO $$ BEGIN FOR i IN 1..3000 LOOP UPDATE t SET v = i WHERE id = 0; INSERT INTO other VALUES (i); COMMIT; END LOOP; END $$",
    );
    let mut lock = pair.target.open("BEGIN; LOCK t");
    let client = pair.start("--no-copy");
    pair.source.wait_for("(SELECT sent_lsn = pg_current_wal_flush_lsn() FROM pg_stat_replication)");
    lock.sql("COMMIT");
    finish(&pair, &client);
    assert_eq!(
        (client.metric("transactions_total"), client.metric("replays_total")),
        (3001.0, 0.0)
    );
    // Three thousand versions of the row would take more than this one page.
    assert_eq!(
        pair.target
            .value("SELECT count(DISTINCT xmin::text) < 100, pg_relation_size('t') FROM other"),
        "t|8192"
    );
}

#[test]
fn a_commit_group_that_fails_is_retried_serially_up_to_the_transaction_at_fault() {
    let pair = Pair::streaming(TABLES);
    pair.target.sql("ALTER TABLE t ADD CHECK (id <> 700)");
    pair.source.sql("DO $$ BEGIN FOR i IN 1..1000 LOOP INSERT INTO other VALUES (i); INSERT INTO t VALUES (i); COMMIT; END LOOP; END $$");
    pair.run("--no-copy").failed(&["key (id)=(700)", "23514"]);
    assert_eq!((pair.target.count("t"), pair.target.count("other")), (699, 699));
}

#[test]
fn a_set_that_went_ahead_of_its_merge_is_rolled_back_with_it() {
    let pair = Pair::streaming(TABLES);
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 9000), 0");
    pair.catch_up();
    pair.target.sql("ALTER TABLE other ADD CHECK (id <> 5)");
    pair.source.sql(
        "DO $$ BEGIN FOR i IN 1..9 LOOP UPDATE t SET v = v + 1 WHERE id <= i * 1000; INSERT INTO other VALUES (i);
         COMMIT; END LOOP; END $$",
    );
    pair.run("--no-copy").failed(&["key (id)=(5)", "23514"]);
    assert_eq!(pair.target.value("SELECT sum(v), max(v) FROM t"), "10000|4");
}

#[test]
fn updates_and_deletes_go_as_sets_and_a_set_that_misses_a_row_is_written_again() {
    let pair = Pair::streaming(TABLES);
    pair.target.each("ALTER SYSTEM SET log_statement = 'mod'\nALTER SYSTEM SET log_parameter_max_length = 0\nSELECT pg_reload_conf()");
    let client = pair.start("--no-copy");
    // Each is applied before the next, or they would collapse.
    for change in [
        "INSERT INTO t SELECT generate_series(1, 5000)",
        "UPDATE t SET v = id",
        "DELETE FROM t WHERE id > 4000",
    ] {
        pair.source.sql(change);
        finish(&pair, &client);
    }
    let log = pair.target_server.log();
    let statements = |verb: &str| {
        log.lines()
            .filter(|line| line.contains(verb))
            .map(|line| line.contains("unnest"))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [statements("UPDATE ONLY"), statements("DELETE FROM ONLY")],
        [vec![true; 2], vec![true]]
    );

    for change in [
        "INSERT INTO t SELECT -g FROM generate_series(1, 300) g",
        "UPDATE t SET v = 0 WHERE id < 200",
    ] {
        pair.source.sql(change);
        pair.settle();
    }
    pair.source.sql("DELETE FROM t WHERE id < 0; UPDATE t SET v = 1 WHERE id % 10 = 0");
    finish(&pair, &client);
    let log = pair.target_server.log();
    let last_update = log.lines().rfind(|line| line.contains("UPDATE ONLY")).unwrap();
    assert!(
        log.contains(">=) '-300'::int8 AND t.\"id\" OPERATOR(pg_catalog.<=) '199'::int8")
            && !last_update.contains(">=")
    );

    pair.target.sql("DELETE FROM t WHERE id = 77");
    pair.source.sql("UPDATE t SET v = -id");
    pair.settle();
    assert_eq!((client.metric("replays_total"), client.metric("missing_rows_total")), (0.0, 1.0));
    assert_eq!(pair.target.count("t WHERE v = -id"), 3999);
}

#[test]
fn only_a_bulk_load_wakes_the_targets_wal_writer() {
    let pair = Pair::streaming(TABLES);
    pair.target.each("ALTER SYSTEM SET log_statement = 'all'\nSELECT pg_reload_conf()");
    let client = pair.start("--no-copy");
    let last_beat_is_idle = || {
        let log = pair.target_server.log();
        log.rfind("pgmi is alive") > log.rfind("pgmi is loading")
    };
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 1000)");
    pair.settle();
    wait("a beat", last_beat_is_idle);
    assert!(!pair.target_server.log().contains("pg_current_xact_id"));

    pair.source.sql("INSERT INTO t SELECT generate_series(1001, 100000)");
    wait("a wake-up", || pair.target_server.log().contains("pg_current_xact_id"));
    wait("the wake-ups to end", last_beat_is_idle);
    finish(&pair, &client);
}
