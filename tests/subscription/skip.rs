//! Looking at a transaction before passing over it.

use crate::support::*;

#[test]
fn a_dry_run_counts_by_table_and_action_and_only_a_commit_can_be_skipped() {
    let pair = Pair::streaming_with(
        SMALL_BLOCKS,
        "CREATE TABLE t (n int PRIMARY KEY, v text); CREATE TABLE log (n int); INSERT INTO t VALUES (1), (2), (3)",
    );
    pair.target.sql("INSERT INTO t VALUES (10)");
    pair.source.each(
        "INSERT INTO log VALUES (1)
         BEGIN; INSERT INTO t SELECT generate_series(10, 5009); UPDATE t SET v = 'new' WHERE n < 3; SAVEPOINT s; DELETE FROM t; ROLLBACK TO s; DELETE FROM t WHERE n = 3; TRUNCATE log; INSERT INTO log VALUES (2); COMMIT
         INSERT INTO log VALUES (3)",
    );
    let lsn: pgmi_wire::Lsn = pair.run("--no-copy").exited(1).commit_lsn().parse().unwrap();
    let state = || {
        let is_kept = format!(
            "SELECT confirmed_flush_lsn <= '{lsn}' FROM pg_replication_slots WHERE slot_name = 's'"
        );
        pair.target.value("SELECT skip_lsn, skipped_lsns FROM pgmi.subscription")
            + &pair.source.value(&is_kept)
    };
    let before = state();
    let show = || {
        pair.pgmi(&format!("skip --lsn {lsn} --dry-run")).succeeded().says(&[
            "public.log: truncated, 1 inserted\n",
            "public.t: 5,000 inserted, 2 updated, 1 deleted\n",
        ])
    };
    show();
    let near = |offset: i64| pgmi_wire::Lsn(lsn.0.wrapping_add_signed(offset));
    pair.pgmi(&format!("skip --lsn {}", near(-8)))
        .failed(&["no transaction", &format!("the next one does at {lsn}")]);
    pair.pgmi(&format!("skip --lsn {} --dry-run", near(1))).failed(&["no transaction"]);
    pair.source.sql("CREATE TABLE unpublished (n int)");
    let idle = pair.source.value("SELECT pg_current_wal_flush_lsn() - 8");
    pair.pgmi(&format!("skip --lsn {idle}")).failed(&["no transaction"]);
    pair.pgmi("skip --lsn FF/0").failed(&["the source's WAL ends at"]);
    pair.pgmi("skip --lsn 0/1 --dry-run").failed(&["already past"]);

    // A client that is blocked holds the slot.
    let mut lock = pair.target.open("BEGIN; LOCK t");
    let client = pair.start("--no-copy");
    show();
    client.stop();
    lock.sql("COMMIT");
    assert_eq!(state(), before);
    assert!(before.ends_with('t'), "{before}");

    pair.pgmi(&format!("skip --lsn {lsn}")).succeeded();
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT n FROM log ORDER BY n"), ["1", "3"]);
}

#[test]
fn a_dry_run_shows_what_the_queue_has_of_a_transaction() {
    let (pair, gate) = crate::copy::sync::gated("");
    pair.publish();
    let _client = pair.spawn("");
    pair.target.wait_at_gate();
    pair.source.each("UPDATE big SET v = '' WHERE n < 4\nDELETE FROM big WHERE n = 9");
    pair.settle_stream();
    let lsn = pair.target.value("SELECT min(lsn) FROM pgmi.queue");
    pair.pgmi(&format!("skip --lsn {lsn} --dry-run"))
        .succeeded()
        .says(&["what the queue has", "public.big: 3 updated\n"]);
    let between = pair.target.value("SELECT min(lsn) + 1 FROM pgmi.queue");
    pair.pgmi(&format!("skip --lsn {between}")).exited(1);
    drop(gate);
    pair.settle();
    pair.assert_equal();
}
