//! `pgmi verify`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::*;

#[test]
fn a_difference_names_the_table_and_exits_1_and_no_rows_cross_the_link() {
    let mut pair =
        Pair::new("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE twins (n numeric)");
    pair.source.sql("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, 50000) g; INSERT INTO twins VALUES (1), (1), (2.5)");
    pair.publish();
    pair.run("").succeeded();
    let link = Pair::link(&pair.source_server, &mut pair.source);
    pair.pgmi("verify").succeeded().says(&["public.t: 50,000 rows"]);
    assert!(link.bytes() < 200_000, "{}", link.bytes());
    pair.target.sql("UPDATE t SET v = 'changed' WHERE id = 500");
    pair.pgmi("verify").failed(&["DIFFERENT       public.t:", "equal           public.twins"]);
    pair.target.sql("UPDATE t SET v = md5('500') WHERE id = 500");
    for (damage, repair) in [
        ("SET n = 3 WHERE n = 1", "SET n = 1 WHERE n = 3"),
        ("SET n = 2.50 WHERE n = 2.5", "SET n = 2.5 WHERE n = 2.5"),
    ] {
        pair.target.sql(&format!("UPDATE twins {damage}"));
        pair.pgmi("verify").failed(&["DIFFERENT       public.twins"]);
        pair.target.sql(&format!("UPDATE twins {repair}"));
    }
    pair.pgmi("verify").succeeded();
}

#[test]
fn verify_is_exact_under_writes_with_a_client_and_without() {
    let pair = Pair::streaming("CREATE TABLE t (id serial PRIMARY KEY, n int)");
    pair.catch_up();
    let is_done = AtomicBool::new(false);
    let outputs = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = pair.source.session();
            let began = std::time::Instant::now();
            while !is_done.load(Relaxed) && began.elapsed() < *TIMEOUT {
                writer.sql("INSERT INTO t (n) VALUES (0); UPDATE t SET n = n + 1 WHERE id = 1");
            }
        });
        let alone = pair.pgmi("verify");
        let client = pair.start("");
        let beside = [pair.pgmi("verify"), pair.pgmi("verify")];
        is_done.store(true, Relaxed);
        (alone, beside, client)
    });
    let (alone, beside, _client) = outputs;
    alone.succeeded().says(&["no client is running"]);
    for output in beside {
        assert!(!output.succeeded().mentions("no client is running"));
    }
    pair.settle();
    pair.assert_equal();
    assert_eq!(pair.source.count("pg_replication_slots"), 1);
}

#[test]
fn a_verify_that_is_killed_does_not_leave_the_client_paused() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    let _client = pair.start("--no-copy");
    let mut old = pair.source.open("BEGIN; INSERT INTO t VALUES (1)");
    let verify = Process::spawn(&mut pair.command("verify"));
    pair.target.wait_for("EXISTS (SELECT FROM pgmi.hold WHERE is_seen)");
    drop(verify);
    old.sql("COMMIT");
    pair.target.wait_for("EXISTS (SELECT FROM t)");
    pair.source.wait_for("(SELECT count(*) = 1 FROM pg_replication_slots)");
}

#[test]
fn verify_waits_for_a_client_that_is_about_to_retry() {
    let mut pair = Pair::streaming("CREATE TABLE t (n int)");
    let mut client = pair.start("--no-copy");
    pair.target_server.stop().unwrap();
    client.wait_for_log("retrying in 3.2 s");
    pair.target_server.resume().unwrap();
    pair.source.sql("INSERT INTO t VALUES (1)");
    assert!(!pair.pgmi("verify").succeeded().mentions("no client is running"));
    client.stop();
    assert!(!pair.pgmi("verify").succeeded().mentions("waiting to reconnect"));
}

#[test]
fn a_client_takes_over_from_a_verify_that_stands_in() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    pair.catch_up();
    let mut old = pair.source.open("BEGIN; INSERT INTO t VALUES (1)");
    let mut verify = Process::spawn(&mut pair.command("verify"));
    verify.wait_for_log("streaming from");
    let mut client = pair.start("--no-copy");
    old.sql("COMMIT");
    verify.wait().succeeded().says(&["a client has started"]);
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.settle();
    assert!(client.is_running());
    pair.assert_equal();
}

#[test]
fn verify_never_empties_a_table() {
    let pair = Pair::new("CREATE TABLE t (n int)");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.publish();
    pair.run("").succeeded();
    pair.source.each(
        "ALTER PUBLICATION pub DROP TABLE t\nUPDATE t SET n = 2\nALTER PUBLICATION pub ADD TABLE t",
    );
    pair.pgmi("verify").failed(&["public.t needs a new copy", "pgmi run"]);
    assert_eq!(pair.target.rows("TABLE t"), ["1"]);
    pair.run("").succeeded();
    pair.pgmi("verify").succeeded();
}
