//! `pgmi verify`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::Signal;
use serde_json::{Value, json};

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

/// It is under way, and waits for the returned transaction.
fn verify_behind_open_transaction(pair: &Pair) -> (Process, Session) {
    let old = pair.source.open("BEGIN; INSERT INTO t VALUES (1)");
    let verify = Process::spawn(&mut pair.command("verify"));
    pair.source
        .wait_for("EXISTS (SELECT FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted)");
    (verify, old)
}

#[test]
fn a_verify_that_is_killed_does_not_leave_the_client_paused() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    let _client = pair.start("--no-copy");
    let (verify, mut old) = verify_behind_open_transaction(&pair);
    drop(verify);
    old.sql("COMMIT");
    pair.target.wait_for("EXISTS (SELECT FROM t)");
    pair.source.wait_for("(SELECT count(*) = 1 FROM pg_replication_slots)");
}

#[test]
fn the_stream_goes_on_while_verify_waits_for_a_transaction_or_is_suspended() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    let _client = pair.start("--no-copy");
    let (mut verify, mut old) = verify_behind_open_transaction(&pair);
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.target.wait_for("EXISTS (SELECT FROM t WHERE n = 2)");
    verify.wait_for_log(&format!(
        "open on the source: process {}",
        old.value("SELECT pg_backend_pid()")
    ));
    verify.signal(Signal::STOP);
    pair.source.sql("INSERT INTO t VALUES (3)");
    pair.target.wait_for("EXISTS (SELECT FROM t WHERE n = 3)");
    old.sql("COMMIT");
    verify.signal(Signal::CONT);
    verify.wait().succeeded().says(&["equal           public.t: 3 rows"]);
}

#[test]
fn a_truncate_after_the_point_is_no_difference_and_a_reader_gives_way() {
    let pair = Pair::new(
        "CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE TABLE c (n int) PARTITION BY LIST (n);
         CREATE TABLE c1 PARTITION OF c FOR VALUES IN (1); CREATE TABLE c2 PARTITION OF c FOR VALUES IN (2)",
    );
    pair.source.sql("INSERT INTO b VALUES (1), (2); INSERT INTO c VALUES (1), (2)");
    pair.publish_as("FOR TABLE a, b, c WITH (publish_via_partition_root)");
    let _client = pair.start("");
    let is_waiting = |table: &str| {
        format!(
            "EXISTS (SELECT FROM pg_locks WHERE relation = '{table}'::regclass AND NOT granted)"
        )
    };
    let gate = pair.target.open("BEGIN; LOCK a");
    let mut verify = Process::spawn(&mut pair.command("verify"));
    pair.target.wait_for(&is_waiting("a"));
    verify.wait_for_log("compared 0 of 3 table(s)");
    pair.source.sql("TRUNCATE b, c; INSERT INTO b VALUES (3); INSERT INTO c VALUES (1)");
    pair.settle();
    drop(gate);
    verify.wait().succeeded().says(&[
        "public.b: 1 rows",
        "public.c: 1 rows",
        "public.b was truncated",
    ]);

    // The reader has the root's lock, and waits for a partition's.
    let gate = pair.target.open("BEGIN; LOCK c2");
    let verify = Process::spawn(&mut pair.command("verify c"));
    pair.target.wait_for(&is_waiting("c2"));
    pair.target.sql("BEGIN; LOCK ONLY c; COMMIT");
    drop(gate);
    verify.wait().succeeded().says(&["compared again"]);
}

#[test]
fn equal_values_are_equal_across_encodings_and_others_are_not() {
    let mut pair = Pair::new("");
    pair.source = Db::create(&pair.source_server, "db", "TEMPLATE template0 ENCODING 'WIN1252'");
    pair.target = Db::create(&pair.target_server, "db", "TEMPLATE template0 ENCODING 'UTF8'");
    pair.both(
        "CREATE EXTENSION hstore; CREATE TYPE noted AS (n int, j jsonb);
         CREATE TABLE t (key text PRIMARY KEY, node jsonb, path jsonb[], c noted, h hstore, v tsvector, b \"char\")",
    );
    pair.source.sql(
        r#"INSERT INTO t SELECT 'é', j, ARRAY[j], (1, j)::noted, 'größe=>1, farben=>2', '€:1 é:2', 'a'
           FROM CAST('{"größe": [1, {"öö": 1, "abc": 2}], "farben": 2}' AS jsonb) AS j"#,
    );
    pair.publish();
    pair.run("").succeeded();
    assert_ne!(pair.source.rows("SELECT node FROM t"), pair.target.rows("SELECT node FROM t"));
    pair.pgmi("verify").succeeded();
    for damage in [
        r#"node = '{"größe": [1, {"öö": 2, "abc": 1}], "farben": 2}'"#,
        "h = 'größe=>2, farben=>1'",
        "v = '€:2 é:1'",
    ] {
        pair.target.sql(&format!("UPDATE t SET {damage}"));
        pair.pgmi("verify --repair").succeeded().says(&["different  (key)=(é)"]);
    }
}

#[test]
fn many_tables_share_requests_and_locks_and_jobs_find_the_same() {
    let tables: String =
        (0..700).map(|n| format!("CREATE TABLE t{n} (n int PRIMARY KEY); COMMIT;")).collect();
    let few_locks = "max_locks_per_transaction = 10\nmax_connections = 20\nlog_statement = all";
    let pair = Pair::with(few_locks, &format!("DO $$ BEGIN {tables} END $$"));
    pair.publish_as("FOR ALL TABLES");
    pair.create_slot();
    pair.catch_up();
    pair.target.sql("INSERT INTO t650 VALUES (7)");
    for flags in ["", "--jobs 3"] {
        let before = pair.source_server.log().len();
        pair.pgmi(&format!("verify {flags}"))
            .failed(&["699 table(s) equal, 1 different", "extra      (n)=(7)"]);
        let requests = pair.source_server.log()[before..]
            .lines()
            .filter(|line| line.contains("md5(ROW("))
            .count();
        assert!((7..12).contains(&requests), "{requests} requests");
    }
}

#[test]
fn named_tables_are_compared_alone_and_json_has_the_keys() {
    let pair = Pair::new(
        "CREATE TABLE t (a int, \"B c\" text, v int, PRIMARY KEY (a, \"B c\")); CREATE TABLE other (n int)",
    );
    pair.source.sql("INSERT INTO t SELECT g, E'it''s\\n', 0 FROM generate_series(1, 100) g");
    pair.publish();
    pair.run("").succeeded();
    pair.target.sql("DELETE FROM t WHERE a > 70; UPDATE t SET v = 1 WHERE a = 5");
    assert!(!pair.pgmi("verify other").succeeded().mentions("public.t"));
    pair.pgmi("verify nothing").failed(&["no table nothing"]);
    pair.pgmi("verify")
        .failed(&["30 missing, 0 extra, 1 different; up to 20", "pgmi verify --repair public.t"]);
    let report: Value = serde_json::from_str(&pair.pgmi("verify --json").exited(1).stdout).unwrap();
    assert_eq!(
        [&report["equal"], &report["tables"][0]["status"]],
        [&json!(false), &json!("equal")]
    );
    let table = &report["tables"][1];
    for (field, value) in [
        ("name", json!("t")),
        ("status", json!("different")),
        ("missing", json!(30)),
        ("target_rows", json!(70)),
    ] {
        assert_eq!(table[field], value);
    }
    assert_eq!(table["keys"].as_array().unwrap().len(), 21);
    assert_eq!(table["keys"][20], json!({"kind": "different", "key": {"a": "5", "B c": "it's\n"}}));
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
    // That resync is killed while its snapshot waits for this transaction.
    let writer = pair.source.open("BEGIN; SELECT txid_current()");
    let resync = Process::spawn(&mut pair.command("resync t"));
    pair.source.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    drop((resync, writer));
    pair.pgmi("verify").failed(&["public.t needs a new copy", "pgmi run"]);
    assert_eq!(pair.target.rows("TABLE t"), ["1"]);
    pair.run("").succeeded();
    pair.pgmi("verify").succeeded();
}
