//! Tables are copied beside the stream, and one table's trouble is its own.

use crate::support::*;

/// `big` has 40,000 rows, and its copy stops three quarters through while the gate is closed.
pub fn gated(settings: &str) -> (Pair, Session) {
    let pair = Pair::with(
        settings,
        "CREATE TABLE hot (n int PRIMARY KEY); CREATE TABLE big (n int PRIMARY KEY, v text)",
    );
    pair.source
        .sql("INSERT INTO big SELECT g, repeat(md5(g::text), 5) FROM generate_series(1, 40000) g");
    pair.target.sql(&format!("{GATE}; ALTER TABLE big ADD CHECK (n <> 30000 OR public.gate())"));
    let gate = pair.target.close_gate();
    (pair, gate)
}

/// The client has copied `hot`, and waits at the gate.
fn at_gate(settings: &str, flags: &str) -> (Pair, Session, Process) {
    let (pair, gate) = gated(settings);
    pair.publish();
    let mut client = pair.spawn(flags);
    pair.target.wait_at_gate();
    client.wait_for_log("copied public.hot");
    (pair, gate, client)
}

fn assert_hot_streams(pair: &Pair) {
    let n = pair.source.value("INSERT INTO hot SELECT count(*) FROM hot RETURNING n");
    pair.target.wait_for(&format!("EXISTS (SELECT FROM hot WHERE n = {n})"));
}

const QUEUE_IS_FREED: &str =
    "pg_relation_size('pgmi.queue') = 0 AND pg_total_relation_size('pgmi.queue') < 50000";

#[test]
fn the_stream_and_the_slot_go_on_during_a_first_copy_an_added_table_and_a_resync() {
    for cause in ["first copy", "added", "resync"] {
        let (pair, mut gate) = gated(SMALL_BLOCKS);
        pair.publish_as(if cause == "added" { "FOR TABLE hot" } else { "FOR TABLE hot, big" });
        if cause == "resync" {
            gate.sql("SELECT pg_advisory_unlock(1)");
        }
        let mut client = if cause == "first copy" { pair.spawn("") } else { pair.start("") };
        let resync = (cause == "resync").then(|| {
            gate.sql("SELECT pg_advisory_lock(1)");
            Process::spawn(&mut pair.command("resync big"))
        });
        if cause == "added" {
            pair.source.sql("ALTER PUBLICATION pub ADD TABLE big");
        }
        pair.target.wait_at_gate();
        pair.source.each(
            "UPDATE big SET n = -n WHERE n % 7 = 0; DELETE FROM big WHERE n % 11 = 0
             BEGIN; INSERT INTO big SELECT generate_series(50001, 52000); INSERT INTO hot VALUES (-1); SAVEPOINT s; \
                UPDATE big SET v = 'rolled back' WHERE n > 39000; ROLLBACK TO s; UPDATE big SET v = 'kept' WHERE n > 51000; COMMIT
             UPDATE big SET v = 'last' WHERE n = 1",
        );
        let end = pair.source.value("SELECT pg_current_wal_lsn()");
        pair.source.wait_for(&format!("(SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = 's')"));
        client.wait_for_log("copied public.hot");
        assert_hot_streams(&pair);
        let queued: u64 =
            pair.target.value("SELECT sum(octet_length(frames)) FROM pgmi.queue").parse().unwrap();
        assert!((10_000..5714 * 160 / 2).contains(&queued), "{cause}: {queued} bytes");
        drop(gate);
        resync.map(|resync| resync.wait().succeeded());
        pair.settle();
        pair.assert_equal();
        pair.target.wait_for(QUEUE_IS_FREED);
        assert_eq!(
            pair.target.value("SELECT missing_rows, conflicts FROM pgmi.subscription"),
            "0|0"
        );
        assert_eq!(
            pair.target.count("pgmi.table_sync") + pair.target.count("pgmi.copied_range"),
            0
        );
        assert_eq!(client.stop().stderr.matches("streaming from").count(), 1, "{cause}");
    }
}

#[test]
fn a_transaction_in_another_database_delays_only_the_table_that_needs_a_snapshot() {
    let (pair, gate) = gated("");
    drop(gate);
    pair.publish_as("FOR TABLE hot");
    let _client = pair.start("");
    let mut other =
        Db::create(&pair.source_server, "other", "").open("BEGIN; SELECT txid_current()");
    pair.source.sql("ALTER PUBLICATION pub ADD TABLE big");
    pair.source
        .wait_for("EXISTS (SELECT FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted)");
    pair.source.sql("UPDATE big SET v = 'before the snapshot' WHERE n < 10");
    assert_hot_streams(&pair);
    pair.pgmi("status").succeeded().says(&["waiting     public.big (waiting for a snapshot"]);
    other.sql("COMMIT");
    pair.settle();
    pair.assert_equal();
}

#[test]
fn tables_that_are_added_neither_wait_for_a_running_copy_nor_disturb_it() {
    let (pair, gate, mut client) = at_gate("", "--copy-schema");
    // The second goes as text, which takes a new stream.
    pair.target.sql("CREATE TABLE wider (n int8 PRIMARY KEY)");
    for table in ["plain", "wider"] {
        pair.source.sql(&format!(
            "CREATE TABLE {table} (n int PRIMARY KEY); INSERT INTO {table} VALUES (1); ALTER PUBLICATION pub ADD TABLE {table}"
        ));
        client.wait_for_log(&format!("copied public.{table}"));
        pair.source.sql(&format!("INSERT INTO {table} VALUES (2)"));
        pair.target.wait_for(&format!("(SELECT count(*) = 2 FROM {table})"));
    }
    pair.source.sql(
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = 's'",
    );
    assert_hot_streams(&pair);
    drop(gate);
    pair.settle();
    pair.assert_equal();
    assert_eq!(client.metric("copied_rows_total"), 40002.0);
    assert_eq!(pair.target.count("pg_indexes WHERE schemaname = 'public'"), 4);
    assert!(!client.stop().says(&["goes as text"]).mentions("resumes"));
}

#[test]
fn a_table_that_is_truncated_during_its_copy_gets_its_rows_from_the_stream_and_restarts_no_other() {
    let (pair, gate) = gated("");
    pair.both("CREATE TABLE staging (n int PRIMARY KEY, v text)");
    let refill = |from: u32| {
        format!(
            "INSERT INTO staging SELECT g, repeat('x', 1000) FROM generate_series({from}, {from} + 30000) g"
        )
    };
    pair.source.sql(&refill(0));
    // As the largest table it is copied before `big`, and it stops long before the readers have asked for all of it.
    pair.target.sql("ALTER TABLE staging ADD CHECK (n <> 1000 OR public.gate())");
    pair.publish();
    let mut client = pair.spawn("");
    pair.target.wait_at_gate();
    let mut application = pair.source.session();
    std::thread::scope(|scope| {
        // It may have to wait for a request that is on its way.
        scope.spawn(|| {
            application
                .sql(&format!("DELETE FROM staging WHERE n < 9; TRUNCATE staging; {}", refill(5)))
        });
        pair.source.wait_for("EXISTS (SELECT FROM pg_locks WHERE relation = 'staging'::regclass AND mode = 'AccessExclusiveLock')");
        drop(gate);
    });
    client.wait_for_log("public.staging was truncated during its copy");
    pair.settle();
    pair.assert_equal();
    assert_eq!(pair.target.value("SELECT missing_rows FROM pgmi.subscription"), "0");
    assert_eq!(pair.target.count("pg_indexes WHERE tablename = 'staging'"), 1);
    assert!(!client.stop().mentions("cannot copy public.big"));
}

#[test]
fn a_table_that_is_locked_on_the_source_waits_while_the_others_are_copied() {
    let (pair, gate) = gated("");
    pair.both(
        "CREATE TABLE first (v text); CREATE TABLE locked (v text); CREATE TABLE last (v text)",
    );
    pair.target.sql("ALTER TABLE first ADD CHECK (public.gate())");
    for (table, rows) in [("first", 32_000), ("locked", 31_000), ("last", 30_000)] {
        pair.source.sql(&format!(
            "INSERT INTO {table} SELECT repeat('x', 1500) FROM generate_series(1, {rows})"
        ));
    }
    pair.publish();
    let mut client = pair.spawn("--until now");
    pair.target.wait_at_gate();
    let lock = pair.source.open("BEGIN; LOCK locked");
    drop(gate);
    client.wait_for_log("copied public.last");
    drop(lock);
    client
        .wait()
        .succeeded()
        .says(&["the copy of public.locked has to wait: it is locked", "copied 133,000 rows"]);
    pair.assert_equal();
}

#[test]
fn small_tables_share_requests() {
    let tables: String =
        (0..300).map(|n| format!("CREATE TABLE t{n} (n int PRIMARY KEY);")).collect();
    let pair = Pair::with("log_statement = all", &tables);
    pair.source
        .sql(&(0..300).map(|n| format!("INSERT INTO t{n} VALUES ({n});")).collect::<String>());
    pair.publish();
    let before = pair.source_server.log().len();
    pair.run("").succeeded().says(&["copied 300 rows"]);
    let requests = pair.source_server.log()[before..]
        .lines()
        .filter(|line| line.contains("TO STDOUT"))
        .count();
    assert!((3..15).contains(&requests), "{requests} requests");
    pair.assert_equal();
}

#[test]
fn a_first_copy_outlasts_several_times_the_wal_that_a_slot_may_keep() {
    let (pair, gate, client) = at_gate("max_slot_wal_keep_size = 48MB", "--until now");
    for round in 0..10 {
        let end = pair
            .source
            .value(&format!("UPDATE big SET v = '{round}' WHERE n < 100; SELECT pg_switch_wal()"));
        wait("the slot to free its WAL", || {
            pair.source.sql("CHECKPOINT");
            pair.source.count(&format!("pg_replication_slots WHERE restart_lsn >= '{end}'")) == 1
        });
    }
    drop(gate);
    assert!(!client.wait().succeeded().mentions("retrying"));
    pair.assert_equal();
}

#[test]
fn a_slot_that_is_lost_in_mid_copy_stops_the_run_with_its_fix_even_if_the_target_is_blocked() {
    for is_blocked in [false, true] {
        let (pair, gate, client) = at_gate("max_slot_wal_keep_size = 16MB", "");
        let lock = is_blocked.then(|| pair.target.open("BEGIN; LOCK hot"));
        pair.source.sql("INSERT INTO hot VALUES (1)");
        // An open transaction keeps the slot where it is.
        let open = pair.source.open("BEGIN; INSERT INTO hot VALUES (2)");
        pair.source.each(&"UPDATE big SET v = '' WHERE n = 1; SELECT pg_switch_wal()\n".repeat(4));
        pair.source.sql("CHECKPOINT");
        client.wait().failed(&["invalidated", "fix:", "pgmi resync --all"]);
        drop((gate, lock, open));
        pair.pgmi("resync --all").succeeded();
        pair.assert_equal();
        assert_eq!(pair.target.count("pg_indexes WHERE tablename = 'big'"), 1);
    }
}

#[test]
fn check_warns_of_the_settings_that_would_end_the_slot() {
    let pair = Pair::with("max_slot_wal_keep_size = 64MB", "CREATE TABLE t (n int PRIMARY KEY)");
    pair.publish();
    let mut warnings = vec!["max_slot_wal_keep_size is only 64MB"];
    if pair.major() >= 18 {
        pair.source
            .each("ALTER SYSTEM SET idle_replication_slot_timeout = '1h'\nSELECT pg_reload_conf()");
        warnings.push("idle_replication_slot_timeout is 1h");
    }
    for warning in warnings {
        let fix = pair.pgmi("check --publication pub").succeeded().fix_of(warning);
        pair.source.each(&fix.replace("; ", "\n"));
        assert!(!pair.pgmi("check --publication pub").succeeded().mentions(warning));
    }
}

#[test]
fn a_disk_that_the_queue_fills_is_a_clear_stop_that_loses_nothing() {
    let (pair, gate, client) = at_gate("", "");
    drop(client);
    let file = pair
        .target_server
        .data_dir()
        .join(pair.target.value("SELECT pg_relation_filepath('pgmi.queue')"));
    let kept = file.with_extension("kept");
    std::fs::rename(&file, &kept).unwrap();
    std::os::unix::fs::symlink("/dev/full", &file).unwrap();
    pair.source.sql("UPDATE big SET v = 'new' WHERE n = 1; INSERT INTO hot VALUES (1)");
    pair.pgmi("run --publication pub").failed(&[
        "53100",
        "free disk space on the target",
        "pgmi.queue",
    ]);
    assert_eq!(pair.target.count("hot"), 0);
    std::fs::rename(&kept, &file).unwrap();
    drop(gate);
    pair.run("").succeeded().says(&["resumes at"]);
    pair.assert_equal();
}

#[test]
fn a_table_that_needs_no_copy_any_more_leaves_no_queue_and_gets_its_indexes_back() {
    for how in ["unpublished", "drop"] {
        let (pair, gate, client) = at_gate("", "");
        pair.source.sql("UPDATE big SET v = md5(v)");
        pair.settle_stream();
        assert_eq!(pair.target.count("pg_indexes WHERE tablename = 'big'"), 0);
        if how == "drop" {
            // This one keeps pgmi's tables in place.
            pair.source.sql("CREATE PUBLICATION other");
            pair.pgmi("run --publication other --slot other --until now").succeeded();
            client.stop().says(&["partly copied"]);
            pair.pgmi("drop").succeeded();
        } else {
            pair.source.sql("ALTER PUBLICATION pub DROP TABLE big");
            pair.target.wait_for("EXISTS (SELECT FROM pgmi.table_state WHERE NOT is_published)");
            drop(gate);
            pair.target
                .wait_for(&format!("{QUEUE_IS_FREED} AND to_regclass('big_pkey') IS NOT NULL"));
            pair.source.sql("ALTER PUBLICATION pub ADD TABLE big");
            pair.pgmi("verify").succeeded();
            continue;
        }
        assert_eq!(
            pair.target.value(&format!("SELECT {QUEUE_IS_FREED}, to_regclass('big_pkey')")),
            "t|big_pkey"
        );
    }
}

#[test]
fn a_queued_change_that_the_target_refuses_stops_the_run_and_can_be_skipped_or_resolved() {
    for fix in ["skip", "--on-conflict overwrite"] {
        let (pair, gate, client) = at_gate("", "");
        pair.target.sql("INSERT INTO big VALUES (0, 'theirs')");
        pair.source.each("UPDATE big SET v = 'before' WHERE n = 1\nINSERT INTO big VALUES (0, 'ours')\nDELETE FROM big WHERE n = 2");
        pair.settle_stream();
        drop(gate);
        let stop = client.wait().failed(&["cannot copy public.big", "(n)=(0)", "23505"]);
        if fix == "skip" {
            pair.pgmi(&format!("skip --lsn {}", stop.commit_lsn())).succeeded();
        }
        pair.run(fix.strip_prefix("skip").unwrap_or(fix)).succeeded().says(&["copied 0 rows"]);
        let first = if fix == "skip" { "theirs" } else { "ours" };
        assert_eq!(pair.target.rows("SELECT v FROM big WHERE n < 3 ORDER BY n"), [first, "before"]);
        assert_eq!(
            pair.target.value("SELECT conflicts FROM pgmi.subscription"),
            u8::from(fix != "skip").to_string()
        );
    }
}

#[test]
fn a_gap_during_a_copy_is_found_and_a_resync_during_it_starts_it_again() {
    for (statements, words) in [
        (
            "ALTER PUBLICATION pub DROP TABLE big\nDELETE FROM big WHERE n < 9\nALTER PUBLICATION pub ADD TABLE big",
            "starts again",
        ),
        ("", "copying 1 table(s)"),
    ] {
        let (pair, gate, mut client) = at_gate("", "");
        pair.source.each(statements);
        let resync = statements.is_empty().then(|| Process::spawn(&mut pair.command("resync big")));
        pair.target.wait_for("NOT EXISTS (SELECT FROM pgmi.table_sync)");
        resync.iter().for_each(|_| pair.target.sql("INSERT INTO big VALUES (0)"));
        drop(gate);
        resync.map(|resync| resync.wait().succeeded());
        client.wait_for_log(words);
        pair.pgmi("verify").succeeded();
    }
}

#[test]
fn status_and_the_metrics_tell_how_far_a_copy_is_and_count_the_queue_as_lag() {
    let (pair, gate) = gated("");
    pair.both(r#"ALTER TABLE big RENAME TO "b""i\g""#);
    pair.publish();
    let mut client = pair.spawn("");
    pair.target.wait_at_gate();
    pair.source.sql(r#"DELETE FROM "b""i\g" WHERE n = 1"#);
    let status = || {
        serde_json::from_str::<serde_json::Value>(&pair.pgmi("status --json").succeeded().stdout)
            .unwrap()
    };
    client.wait_for_log("rows/s");
    client.wait_for_log("copying: 7");
    wait("the lag to grow", || {
        client.metric("lag_seconds") > 3.0 && client.metric("stream_lag_seconds") < 1.0
    });
    let (shown, metrics) = (status(), client.http("/metrics"));
    let sync = &shown["tables"][0]["sync"];
    let number = |name: &str| sync[name].as_f64().unwrap();
    assert_eq!(
        (&sync["phase"], &shown["tables"][1]["sync"]),
        (&"copying".into(), &serde_json::Value::Null)
    );
    assert!((26_000.0..36_000.0).contains(&number("rows")), "{sync}");
    assert!((39_000.0..41_000.0).contains(&number("estimated_rows")), "{sync}");
    assert!((0.65..0.9).contains(&(number("bytes") / number("estimated_bytes"))), "{sync}");
    assert!(
        number("rows_per_second") > 0.0
            && number("seconds_left") > 0.0
            && number("queue_bytes") > 0.0,
        "{sync}"
    );
    assert_eq!(shown["queue_bytes"], sync["queue_bytes"]);
    assert!(
        shown["lag_seconds"].as_f64() > Some(3.0) && shown["lag_bytes"].as_u64() > Some(0),
        "{shown}"
    );
    let labels = r#"slot="s",schema="public",table="b\"i\\g""#;
    for line in [
        format!("pgmi_sync_phase{{{labels},phase=\"copying\"}} 1\n"),
        format!("pgmi_sync_rows{{{labels}}} {}\n", sync["rows"]),
        format!("pgmi_sync_queue_bytes{{{labels}}} {}\n", sync["queue_bytes"]),
    ] {
        assert!(metrics.contains(&line), "no {line} in {metrics}");
    }

    // Building the index waits for a writer, and applying the queue for the lock on its row.
    let writer = pair.target.open(r#"BEGIN; LOCK "b""i\g" IN ROW EXCLUSIVE MODE"#);
    let queued = pair.target.open("BEGIN; SELECT FROM pgmi.queue FOR UPDATE");
    drop(gate);
    for (phase, obstacle) in [("building_indexes", writer), ("catching_up", queued)] {
        wait(phase, || status()["tables"][0]["sync"]["phase"] == phase);
        drop(obstacle);
    }
    pair.settle();
    wait("the lag to end", || client.metric("lag_seconds") < 1.0);
    assert!(!client.http("/metrics").contains("pgmi_sync_rows{"));
    assert_eq!(status()["queue_bytes"], 0);
}
