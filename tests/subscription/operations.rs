//! Running pgmi day to day: status, metrics, signals, one applier at a time, and drop.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (n int PRIMARY KEY)";

#[test]
fn usage_errors_exit_2_and_help_has_examples() {
    let pair = Pair::new("");
    for arguments in [
        "",
        "run",
        "frobnicate",
        "run --publication p --until soon",
        "run --publication p --slot no-such",
        "resync",
        "skip --lsn 5",
    ] {
        pair.pgmi(arguments).exited(2);
    }
    for command in [
        "", "check", "run", "status", "verify", "cutover", "rollback", "resync", "skip", "drop",
        "inspect",
    ] {
        pair.pgmi(&format!("{command} --help")).succeeded().says(&["Example"]);
    }
    pair.pgmi("--version").succeeded().says(&[concat!("pgmi ", env!("CARGO_PKG_VERSION"))]);
    pair.pgmi("status").failed(&["no subscription for slot s"]);
}

#[test]
fn status_shows_lag_retained_wal_tables_and_the_last_error() {
    let mut pair = Pair::streaming(TABLE);
    pair.source.sql("INSERT INTO t VALUES (0)");
    pair.catch_up();
    pair.target.sql("INSERT INTO t VALUES (1)");
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 10000)");
    pair.run("").exited(1);
    let behind = pair.status();
    assert!(
        behind["lag_bytes"].as_u64() > Some(0) && behind["lag_seconds"].as_f64() > Some(0.0),
        "{behind}"
    );
    assert!(behind["retained_wal_bytes"].as_u64() > Some(500_000), "{behind}");
    assert!(behind["last_error"].as_str().unwrap().contains("23505"));
    assert_eq!(behind["running"], false);
    assert_eq!(
        behind["tables"],
        json!([{"schema": "public", "name": "t", "state": "streaming", "copy_lsn": null, "note": null}])
    );

    pair.target.sql("DELETE FROM t WHERE n = 1");
    let client = pair.start("");
    wait("the lag to end", || pair.status()["lag_bytes"] == 0);
    let current = pair.status();
    assert_eq!(
        [&current["running"], &current["streaming"], &current["last_error"]],
        [&json!(true), &json!(true), &json!(null)]
    );
    drop(client);
    pair.source_server.stop().unwrap();
    pair.pgmi("status").failed(&["cannot connect to the source", "public.t"]);
}

#[test]
fn metrics_count_the_work_and_nothing_listens_unless_asked() {
    let pair = Pair::streaming(TABLE);
    let mut quiet = Process::spawn(&mut pair.command("run --publication pub --no-copy"));
    quiet.wait_for_log("streaming from");
    let listens = |process: &Process| {
        let sockets = std::fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap();
        let sockets: Vec<_> =
            sockets.filter_map(|fd| std::fs::read_link(fd.unwrap().path()).ok()).collect();
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut listening = table
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .filter(|fields| fields[3] == "0A");
        listening.any(|fields| sockets.contains(&format!("socket:[{}]", fields[9]).into()))
    };
    assert!(!listens(&quiet));
    quiet.stop();

    let client = pair.start("");
    assert!(listens(&client));
    pair.source.each("INSERT INTO t VALUES (1), (2), (3)\nUPDATE t SET n = 4 WHERE n = 1; DELETE FROM t WHERE n < 4");
    pair.settle();
    let counts = ["inserted_rows", "updated_rows", "deleted_rows", "transactions"]
        .map(|name| client.metric(&format!("{name}_total")));
    assert_eq!(counts, [3.0, 1.0, 2.0, 2.0]);
    let _lock = pair.target.open("BEGIN; LOCK t");
    pair.source.sql("INSERT INTO t VALUES (5)");
    wait("lag to show", || client.metric("lag_bytes") > 0.0 && client.metric("lag_seconds") > 0.5);
    assert!(client.http("/health").contains("200 OK") && client.http("/other").contains("404"));
}

#[test]
fn signals_stop_a_blocked_client_cleanly_with_a_summary() {
    let pair = Pair::streaming(TABLE);
    for (round, signal) in [Signal::INT, Signal::TERM].into_iter().enumerate() {
        let client = pair.start("--no-copy");
        pair.source.sql(&format!("INSERT INTO t VALUES ({round})"));
        pair.target.wait_for(&format!("EXISTS (SELECT FROM t WHERE n = {round})"));
        let _lock = pair.target.open("BEGIN; LOCK t");
        pair.source.sql(&format!("INSERT INTO t VALUES (-1 - {round})"));
        pair.target.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
        client.signal(signal);
        let output = client.wait().succeeded();
        assert!(output.stdout.contains("saved") && !output.stderr.contains('\x1b'), "{output:?}");
        let stored = pair.target.value("SELECT lsn FROM pgmi.subscription");
        assert_eq!(
            pair.source.value("SELECT confirmed_flush_lsn, active FROM pg_replication_slots"),
            format!("{stored}|f")
        );
    }
    let mut unfinished = pair.spawn("--until FF/0");
    unfinished.wait_for_log("streaming from");
    unfinished.signal(Signal::INT);
    unfinished.wait().failed(&["before --until was reached"]);
}

#[test]
fn an_interrupt_while_the_slot_waits_leaves_no_slot() {
    let pair = Pair::new(TABLE);
    pair.publish();
    let _old = pair.source.open("BEGIN; SELECT txid_current()");
    let client = pair.spawn("");
    pair.source.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    client.stop();
    pair.source.wait_for("NOT EXISTS (SELECT FROM pg_replication_slots)");
}

#[test]
fn a_second_run_is_refused_but_not_one_right_after_a_kill() {
    let pair = Pair::streaming(TABLE);
    let mut first = pair.start("--no-copy");
    pair.pgmi("run --publication pub").failed(&["already running"]);
    pair.pgmi("drop").failed(&["still running"]);
    let mut lock = pair.target.open("BEGIN; LOCK t");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.target.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    assert!(first.is_running());
    drop(first);
    let second = pair.start("--until now");
    lock.sql("COMMIT");
    second.wait().succeeded();
    pair.assert_equal();
}

#[test]
fn a_client_that_hangs_is_replaced_and_cannot_apply_twice() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    let hung = pair.start("--no-copy");
    hung.signal(Signal::STOP);
    pair.source.each("INSERT INTO t VALUES (1)\nSELECT pg_sleep(0.2), pg_terminate_backend(active_pid) FROM pg_replication_slots");
    let _successor = pair.start("--no-copy");
    pair.settle();
    hung.signal(Signal::CONT);
    hung.wait().failed(&["already running"]);
    assert_eq!(pair.target.count("t"), 1);
}

#[test]
fn until_an_lsn_applies_nothing_after_it_and_now_sees_asynchronous_commits() {
    let pair = Pair::streaming_with("wal_writer_delay = 10s", TABLE);
    pair.source.sql("INSERT INTO t VALUES (1)");
    let between = pair.source.value("SELECT pg_current_wal_lsn()");
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.pgmi(&format!("run --publication pub --no-copy --until {between}")).succeeded();
    assert_eq!(pair.target.rows("TABLE t"), ["1"]);
    pair.source.sql("SET synchronous_commit = off; INSERT INTO t VALUES (3)");
    pair.catch_up();
    assert_eq!(pair.target.count("t"), 3);
}

#[test]
fn drop_removes_the_slot_and_the_state_and_keeps_the_rows() {
    let pair = Pair::streaming(TABLE);
    pair.source.sql("INSERT INTO t VALUES (1); ");
    pair.source.sql("SELECT pg_create_logical_replication_slot('foreign_one', 'pgoutput')");
    pair.catch_up();
    pair.pgmi("drop --slot foreign_one").failed(&["uses the plugin pgoutput"]);
    pair.pgmi("drop").succeeded();
    pair.pgmi("drop").failed(&["no slot or subscription s"]);
    assert_eq!(pair.source.rows("SELECT slot_name FROM pg_replication_slots"), ["foreign_one"]);
    assert_eq!(
        (pair.target.count("pg_namespace WHERE nspname = 'pgmi'"), pair.target.count("t")),
        (0, 1)
    );
}

#[test]
fn drop_removes_one_side_when_the_other_is_gone_and_a_plain_drop_says_how() {
    let mut pair = Pair::streaming(TABLE);
    let state = |pair: &Pair| pair.target.count("pg_namespace WHERE nspname = 'pgmi'");
    let client = pair.start("--no-copy");
    pair.pgmi("drop --target-only").failed(&["still running"]);
    pair.pgmi("drop --source-only").failed(&["stop the client"]);
    pair.pgmi("drop --source-only --target-only").exited(2);
    client.stop();

    pair.source_server.stop().unwrap();
    pair.pgmi("drop").failed(&["nothing was removed", "pgmi drop --target-only"]);
    assert_eq!(state(&pair), 1);
    Process::spawn(pair.command("drop --target-only").env_remove("PGMI_SOURCE")).wait().succeeded();
    assert_eq!(state(&pair), 0);

    pair.source_server.resume().unwrap();
    pair.target_server.stop().unwrap();
    pair.pgmi("drop").failed(&["pgmi drop --source-only"]);
    assert_eq!(pair.source.count("pg_replication_slots"), 1);
    Process::spawn(pair.command("drop --source-only").env_remove("PGMI_TARGET")).wait().succeeded();
    assert_eq!(pair.source.count("pg_replication_slots"), 0);
}
