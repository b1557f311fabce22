//! The client keeps going, and lets the source go on too.

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (n int, h text)";

#[test]
fn quiet_tables_pin_no_wal_and_do_not_hold_up_a_shutdown() {
    let mut pair = Pair::streaming(TABLE);
    let elsewhere = Db::create(&pair.source_server, "elsewhere", "");
    let _client = pair.start("--no-copy");
    for database in [pair.source.clone(), elsewhere] {
        database
            .sql("CREATE TABLE noise AS SELECT repeat('n', 500) FROM generate_series(1, 50000)");
        wait("the slot to move", || {
            pair.source.sql("CHECKPOINT; SELECT pg_sleep(0.3)");
            pair.source.value("SELECT pg_current_wal_lsn() - least(restart_lsn, confirmed_flush_lsn) < 1e6 FROM pg_replication_slots") == "t"
        });
        pair.source_server.stop().unwrap();
        pair.source_server.resume().unwrap();
        pair.source.sql("INSERT INTO t VALUES (1)");
        pair.settle();
    }
    assert_eq!(pair.target.count("t"), 2);
}

#[test]
fn a_blocked_target_does_not_hold_up_the_sources_shutdown() {
    let mut pair = Pair::streaming_with("wal_sender_timeout = 0", TABLE);
    let _client = pair.start("--no-copy");
    let mut lock = pair.target.open("BEGIN; LOCK t");
    pair.source.each("INSERT INTO t VALUES (0)\nINSERT INTO t SELECT generate_series(1, 50000)");
    pair.target.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    pair.source_server.stop().unwrap();
    pair.source_server.resume().unwrap();
    lock.sql("COMMIT");
    pair.settle();
    pair.assert_equal();
}

fn check_blocked_target(rows: u64, seconds: u64) {
    let pair = Pair::streaming_with(
        "wal_sender_timeout = 3s",
        "CREATE EXTENSION pgcrypto; CREATE TABLE t (n int, h bytea)",
    );
    pair.source.sql("CREATE TABLE noise (n int)");
    let client = pair.start("--no-copy");
    let walsender = || pair.source.value("SELECT active_pid FROM pg_replication_slots");
    let (first, mut lock) = (walsender(), pair.target.open("BEGIN; LOCK t"));
    pair.source.each(&format!(
        "INSERT INTO t VALUES (0)
         INSERT INTO t SELECT g, gen_random_bytes(1000) FROM generate_series(1, {rows}) g
         SELECT pg_sleep({seconds})"
    ));
    lock.sql("COMMIT");
    pair.source.sql(&format!("INSERT INTO noise SELECT generate_series(1, 5 * {rows})"));
    pair.settle();
    pair.source.assert_same(&pair.target, &["public.t".into()]);
    assert_eq!((walsender(), client.metric("retries_total")), (first, 0.0));
}

#[test]
fn the_source_keeps_its_connection_while_the_target_blocks() {
    check_blocked_target(60_000, 7);
}

#[test]
#[ignore = "slow"]
fn the_source_keeps_its_connection_while_the_target_blocks_for_long() {
    check_blocked_target(500_000, 30);
}

#[test]
fn a_half_open_link_to_the_source_times_out_shows_as_unhealthy_and_reconnects() {
    let mut pair = Pair::streaming_with("wal_sender_timeout = 6s", TABLE);
    let link = Pair::link(&pair.source_server, &mut pair.source);
    let mut client = pair.start("--no-copy");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.settle();
    link.freeze();
    pair.source.sql("INSERT INTO t VALUES (2)");
    wait("an unhealthy status", || client.http("/health").contains("503"));
    client.wait_for_log("timed out");
    pair.settle();
    assert_eq!(pair.target.rows("SELECT n FROM t ORDER BY n"), ["1", "2"]);
}

#[test]
fn a_half_open_link_to_the_target_times_out_and_reconnects() {
    let mut pair = Pair::streaming(TABLE);
    let link = Pair::link(&pair.target_server, &mut pair.target);
    let mut client = pair.start("--no-copy");
    link.freeze();
    pair.source.sql("INSERT INTO t VALUES (1)");
    client.wait_for_log("the link to the target timed out");
    pair.settle();
    assert_eq!(pair.target.count("t"), 1);
}

#[test]
fn a_silent_target_is_probed_over_the_socket_that_a_list_of_hosts_led_to() {
    let mut pair = Pair::streaming_with("unix_socket_directories = '/tmp'", TABLE);
    pair.target.for_pgmi += " host=/tmp,localhost hostaddr=,127.0.0.1";
    let mut client = pair.start("--no-copy");
    let mut lock = pair.target.open("BEGIN; LOCK t");
    pair.source.sql("INSERT INTO t VALUES (1)");
    let holder = lock.value("SELECT pg_backend_pid()");
    client.wait_for_log(&format!("for the transaction of process {holder} to end"));
}

#[test]
fn a_half_open_link_during_start_up_times_out_and_reconnects() {
    let mut pair = Pair::new(TABLE);
    pair.publish();
    pair.source.sql("INSERT INTO t VALUES (1)");
    let link = Pair::link(&pair.source_server, &mut pair.source);
    let mut old = pair.source.open("BEGIN; SELECT txid_current()");
    let client = pair.spawn("--until now");
    pair.source.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    link.freeze();
    old.sql("COMMIT");
    client.wait().succeeded().says(&["the link to the source timed out"]);
    pair.assert_equal();
}

#[test]
fn a_slot_that_another_reader_holds_is_waited_for() {
    let pair = Pair::streaming(TABLE);
    let mut reader = pair.source_server.tool("pg_recvlogical");
    let reader = Process::spawn(reader.args([
        "-Ss",
        "--start",
        "-opublication_names=pub",
        if pair.via == Via::Plugin { "-oformat_version=1" } else { "-oproto_version=1" },
        "-f-",
        "-F0",
        "-s0",
        "-d",
        &pair.source.conninfo,
    ]));
    pair.source.wait_for("(SELECT active FROM pg_replication_slots)");
    let mut client = pair.spawn("--no-copy");
    client.wait_for_log("is active for process");
    drop(reader);
    client.wait_for_log("streaming from");
}
