//! Transactions that are sent while they are still in progress.

use pgmi_wire::Message;

use crate::support::*;

const TABLES: &str = "CREATE TABLE t (n int, doc text); ALTER TABLE t ALTER doc SET STORAGE EXTERNAL; CREATE TABLE mark (n int)";

/// Commits a row and waits for it, so that the client has seen all that came before.
fn mark(pair: &Pair) {
    let n = pair.source.value("INSERT INTO mark SELECT count(*) + 1 FROM mark RETURNING n");
    pair.target.wait_for(&format!("EXISTS (SELECT FROM mark WHERE n = {n})"));
}

#[test]
fn transactions_apply_in_the_order_of_their_commits() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, "CREATE TABLE t (id int PRIMARY KEY, v text)");
    let mut first =
        pair.source.open("BEGIN; INSERT INTO t SELECT g, 'first' FROM generate_series(1, 3000) g");
    let mut second = pair
        .source
        .open("BEGIN; INSERT INTO t SELECT -g, 'second' FROM generate_series(1, 3000) g");
    let _client = pair.start("--no-copy");
    second.sql("COMMIT");
    pair.settle();
    assert_eq!(pair.target.rows("SELECT v, count(*) FROM t GROUP BY v"), ["second|3000"]);
    first.sql("UPDATE t SET v = 'last' WHERE id = -1; COMMIT");
    pair.settle();
    pair.assert_equal();
}

#[test]
fn an_aborted_streamed_transaction_leaves_nothing() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, TABLES);
    let _client = pair.start("--no-copy");
    let mut doomed = pair.source.open("BEGIN; INSERT INTO t SELECT generate_series(1, 5000)");
    mark(&pair);
    pair.target.wait_for("pg_relation_size('t') > 0");
    doomed.sql("ROLLBACK; INSERT INTO t VALUES (0)");
    pair.settle();
    assert_eq!(pair.target.rows("SELECT n FROM t"), ["0"]);
}

#[test]
fn rolled_back_savepoints_drop_only_their_own_changes() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, TABLES);
    let _client = pair.start("--no-copy");
    let mut session = pair.source.open(
        "BEGIN; INSERT INTO t SELECT generate_series(1, 2000);
         SAVEPOINT kept; INSERT INTO t SELECT generate_series(2001, 4000);
         SAVEPOINT lost; TRUNCATE t; INSERT INTO t SELECT generate_series(-2000, -1);
         SAVEPOINT inner_one; INSERT INTO t SELECT generate_series(-2000, -1); RELEASE inner_one",
    );
    mark(&pair);
    session.sql("ROLLBACK TO lost; INSERT INTO t VALUES (4001); COMMIT");
    pair.settle();
    assert_eq!(pair.target.value("SELECT count(*), min(n), max(n) FROM t"), "4001|1|4001");
}

#[test]
fn a_savepoint_for_each_row_still_gives_full_batches() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming_with("logical_decoding_work_mem = 256kB", TABLES);
    pair.source.sql(
        "DO $$ BEGIN FOR i IN 1..6000 LOOP BEGIN
            INSERT INTO t VALUES (i); IF i % 1000 = 0 THEN RAISE EXCEPTION 'undo'; END IF;
         EXCEPTION WHEN raise_exception THEN END; END LOOP; END $$",
    );
    let stream = pair.peek("");
    assert!(messages(&stream).iter().any(|message| matches!(message, Message::StreamStart { .. })));
    assert!(batches(&stream).len() < 20);
    pair.catch_up();
    assert_eq!(pair.target.count("t"), 5994);
    pair.assert_equal();
}

#[test]
fn a_subtransaction_that_was_spilled_on_restart_gets_no_abort_and_is_still_dropped() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, TABLES);
    let client = pair.start("--no-copy");
    let mut session =
        pair.source.open("BEGIN; INSERT INTO t VALUES (0); SAVEPOINT a; INSERT INTO t SELECT generate_series(1, 5000)");
    mark(&pair);
    client.stop();
    let _client = pair.start("--no-copy");
    session.sql("INSERT INTO t VALUES (5001)");
    mark(&pair);
    session.sql("ROLLBACK TO a; INSERT INTO t VALUES (-1); COMMIT");
    pair.settle();
    assert_eq!(pair.target.rows("SELECT n FROM t ORDER BY n"), ["-1", "0"]);
}

#[test]
fn a_subtransaction_that_was_spilled_with_its_toast_gets_no_abort_and_is_still_dropped() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, TABLES);
    let _client = pair.start("--no-copy");
    let mut session =
        pair.source.open("BEGIN; INSERT INTO t VALUES (0); SAVEPOINT a; INSERT INTO t VALUES (1, repeat('x', 10000000))");
    mark(&pair);
    session.sql("ROLLBACK TO a; INSERT INTO t VALUES (-1); COMMIT");
    pair.settle();
    assert_eq!(pair.target.rows("SELECT n FROM t ORDER BY n"), ["-1", "0"]);
}

#[test]
fn a_concurrent_abort_in_the_middle_of_a_row_keeps_the_parents_rows() {
    // The enum's send function reads the catalog, which raises the abort after `n` was buffered.
    let labels: Vec<String> = (0..40).map(|label| format!("'l{label}'")).collect();
    let schema =
        format!("CREATE TYPE tone AS ENUM ({}); CREATE TABLE t (n int, v tone)", labels.join(", "));
    let pair = Pair::streaming_with(SMALL_BLOCKS, &schema);
    let mut session = pair.source.open("BEGIN");
    for label in &labels {
        session.sql(&format!(
            "INSERT INTO t SELECT g, 'l0' FROM generate_series(1, 50) g;
             SAVEPOINT a; INSERT INTO t SELECT -g, {label} FROM generate_series(1, 1000) g; ROLLBACK TO a; RELEASE a"
        ));
    }
    session.sql("COMMIT");
    pair.catch_up();
    assert_eq!(pair.target.value("SELECT count(*), min(n) FROM t"), "2000|1");
}

#[test]
fn killing_the_client_during_a_keyless_load_neither_loses_nor_doubles_rows() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    let client = pair.start("--no-copy");
    let mut load = pair.source.open("BEGIN; COPY t FROM PROGRAM 'seq 1 400000'");
    pair.target.wait_for("pg_relation_size('t') > 1000000");
    drop(client);
    load.sql("COMMIT");
    let client = pair.spawn("--no-copy");
    pair.target.wait_for("EXISTS (SELECT FROM t)");
    drop(client);
    pair.catch_up();
    assert_eq!(pair.target.value("SELECT count(*), count(DISTINCT n) FROM t"), "400000|400000");
}

#[test]
fn prepared_transactions_apply_at_their_commit() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, TABLES);
    for (name, rows) in [("small", 1), ("large", 3000), ("undone", 3000)] {
        pair.source.sql(&format!(
            "BEGIN; INSERT INTO t SELECT generate_series(1, {rows}); PREPARE TRANSACTION '{name}'"
        ));
    }
    pair.catch_up();
    assert_eq!(pair.target.count("t"), 0);
    pair.source
        .each("COMMIT PREPARED 'large'\nROLLBACK PREPARED 'undone'\nCOMMIT PREPARED 'small'");
    pair.catch_up();
    assert_eq!(pair.target.count("t"), 3001);
}
