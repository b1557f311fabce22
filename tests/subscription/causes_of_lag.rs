//! Each cause of lag is brought about, and read from `status` and from the metrics.

use std::process::Command;
use std::time::Duration;

use pgmi_harness::Role;
use serde_json::Value;

use crate::support::*;

const TABLE: &str = "CREATE EXTENSION pgcrypto; CREATE TABLE t (n int PRIMARY KEY, v bytea)";

/// Returns the status that names this kind.
#[track_caller]
fn wait_for_cause(pair: &Pair, client: &Process, kind: &str) -> Value {
    let mut status = Value::Null;
    wait(kind, || {
        status = pair.status();
        status["waiting_for"]["kind"] == kind
            && client
                .http("/metrics")
                .contains(&format!("pgmi_waiting_for{{slot=\"s\",kind=\"{kind}\"}} 1"))
    });
    status
}

#[track_caller]
fn assert_recovers(pair: &Pair) {
    pair.settle();
    pair.assert_equal();
    wait("the status to clear", || {
        let status = pair.status();
        status["waiting_for"].is_null() && status["seconds_to_catch_up"] == 0
    });
}

#[test]
fn a_lock_is_named_with_its_session_its_role_and_its_table() {
    let pair = Pair::streaming(&format!("{TABLE}; INSERT INTO t VALUES (1)"));
    pair.target.sql(r#"CREATE ROLE "Re""port" LOGIN SUPERUSER"#);
    let client = pair.start("--no-copy");
    let reporter =
        Db { conninfo: format!(r#"{} user=Re"port"#, pair.target.conninfo), ..pair.target.clone() };
    for (held, change) in [
        ("SELECT FROM t FOR UPDATE", "UPDATE t SET v = 'x'"),
        ("INSERT INTO t VALUES (2)", "INSERT INTO t VALUES (2)"),
        ("SELECT FROM t", "TRUNCATE t"),
    ] {
        let mut report = reporter.open(&format!("BEGIN; {held}"));
        let pid = report.value("SELECT pg_backend_pid()");
        pair.source.sql(change);
        let status = wait_for_cause(&pair, &client, "lock");
        let wait_for = &status["waiting_for"];
        assert_eq!(wait_for["holder"]["pid"].to_string(), pid);
        assert_eq!([&wait_for["holder"]["role"], &wait_for["table"]], [r#"Re"port"#, "public.t"]);
        pair.pgmi("status").says(&[&format!(
            r#"a lock on public.t on the target, behind process {pid} of role "Re""port""#
        )]);
        let labels = format!(
            r#"pgmi_blocked_by{{slot="s",pid="{pid}",role="Re\"port",table="public.t"}} 1"#
        );
        assert!(client.http("/metrics").contains(&labels), "{}", client.http("/metrics"));
        if change == "TRUNCATE t" {
            wait("the lag to show", || pair.status()["falling_behind"] == true);
            pair.pgmi("status --check --max-lag 1s")
                .failed(&["PROBLEM: the lag of", &format!("process {pid}")]);
            pair.pgmi("status --check --max-lag 1H").succeeded().says(&["ok: slot s"]);
        }
        drop(report);
        assert_recovers(&pair);
    }
}

/// A distant target gets the commit together with the rows.
#[test]
fn a_first_commit_that_is_sent_and_held_up_counts_as_lag() {
    let mut pair = Pair::streaming(&format!("{TABLE}; INSERT INTO t VALUES (1)"));
    let report = pair.target.open("BEGIN; SELECT FROM t FOR UPDATE");
    let _link =
        Pair::delayed_link(&pair.target_server, &mut pair.target, Duration::from_millis(10));
    pair.source.sql("UPDATE t SET v = 'x'");
    let client = pair.start("--no-copy");
    wait_for_cause(&pair, &client, "lock");
    wait("the lag to show", || {
        client.metric("lag_seconds") > 3.0 && client.metric("lag_bytes") > 0.0
    });
    pair.pgmi("status --check --max-lag 1s").failed(&["PROBLEM: the lag of"]);
    drop(report);
    assert_recovers(&pair);
}

#[test]
fn a_ddl_statement_is_named_without_its_text() {
    let pair = Pair::new(&format!(
        "{TABLE}; CREATE FUNCTION slow(text) RETURNS bool LANGUAGE plpgsql AS
         'BEGIN WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN true; END'"
    ));
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.publish();
    let client = pair.start("--ddl");
    let gate = pair.target.close_gate();
    pair.source.sql("ALTER TABLE t ADD CHECK (slow('secret'))");
    assert_eq!(
        wait_for_cause(&pair, &client, "ddl")["waiting_for"]["statement"],
        "ALTER TABLE on public.t"
    );
    drop(gate);
    assert_recovers(&pair);
}

#[test]
fn the_targets_disk_is_named() {
    let mut target = start_cluster(Role::Target, "shared_buffers = 1MB");
    target.prepare_slow_disk().unwrap();
    let rows = |count: u32| {
        format!("INSERT INTO t SELECT gen_random_uuid() FROM generate_series(1, {count})")
    };
    let pair = Pair::of(
        start_cluster(Role::Source, ""),
        target,
        "CREATE TABLE t (id uuid); CREATE INDEX ON t USING hash (id)",
    );
    pair.target.sql(&rows(200_000));
    pair.publish();
    pair.create_slot();
    pair.target_server.set_disk_slow(true).unwrap();
    pair.source.sql(&rows(300_000));
    wait_for_cause(&pair, &pair.start("--no-copy --prefetch-jobs 0"), "target_disk");
    pair.target_server.set_disk_slow(false).unwrap();
}

/// It has 6 MB that do not compress, in many transactions.
const BACKLOG: &str = "DO $$ BEGIN FOR i IN 0..299 LOOP
    INSERT INTO t SELECT 20 * i + g, gen_random_bytes(1000) FROM generate_series(1, 20) g; COMMIT; END LOOP; END $$";

#[test]
fn the_link_to_the_source_is_named_with_the_time_to_catch_up() {
    let mut pair = Pair::streaming(TABLE);
    let link = Pair::link(&pair.source_server, &mut pair.source);
    let client = pair.start("--no-copy");
    link.limit_each(Some(50_000));
    pair.source.sql(BACKLOG);
    wait_for_cause(&pair, &client, "source_link");
    // The rates are those of half a minute, in which the backlog may have been written.
    client.stop();
    let client = pair.start("");
    let mut status = Value::Null;
    wait("a forecast", || {
        status = pair.status();
        status["seconds_to_catch_up"].as_u64() > Some(0)
    });
    assert!(
        status["applied_bytes_per_second"].as_u64() > status["written_bytes_per_second"].as_u64(),
        "{status}"
    );
    assert_eq!(status["falling_behind"], false);
    assert!(client.metric("applied_bytes_per_second") > 0.0);
    link.limit_each(None);
    assert_recovers(&pair);
}

#[test]
fn the_link_to_the_target_is_named() {
    let mut pair = Pair::streaming(TABLE);
    let link = Pair::link(&pair.target_server, &mut pair.target);
    let client = pair.start("--no-copy");
    link.limit_each(Some(50_000));
    pair.source.sql(BACKLOG);
    wait_for_cause(&pair, &client, "target_link");
    link.limit_each(None);
    assert_recovers(&pair);
}

#[test]
fn the_sources_decoding_is_named() {
    let pair = Pair::new(TABLE);
    if !pair.needs(15) {
        return;
    }
    // Each row costs the walsender some milliseconds.
    pair.publish_as("FOR TABLE t WHERE (length(repeat(md5(int4send(n)), 300000)) > 0)");
    let client = pair.start("--no-copy");
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 50000)");
    wait_for_cause(&pair, &client, "source_decoding");
}

#[test]
fn the_slots_room_is_shown_with_the_transaction_that_holds_it() {
    let pair = Pair::streaming_with("max_slot_wal_keep_size = 96MB", TABLE);
    let client = pair.start("--no-copy");
    let mut old = pair.source.open("BEGIN; INSERT INTO t VALUES (0)");
    let pid = old.value("SELECT pg_backend_pid()");
    pair.pgmi("status --check").succeeded();
    let room = || pair.status()["safe_wal_bytes"].as_u64().unwrap();
    while room() > 20 << 20 {
        pair.source
            .each("SELECT pg_logical_emit_message(true, 'other', '')\nSELECT pg_switch_wal()");
    }
    wait("the holder to be named", || {
        pair.status()["slot_held_by"]["pid"].to_string().as_str() == pid
    });
    assert!(pair.status()["retained_wal_bytes"].as_u64() > Some(64 << 20));
    pair.pgmi("status").says(&[
        "the slot is lost after 1",
        &format!("an open transaction on the source: process {pid}"),
    ]);
    pair.pgmi("status --check")
        .failed(&["the slot is near its limit", &format!("process {pid} of role postgres")]);
    wait("the metrics", || {
        client.http("/metrics").contains(&format!("pgmi_slot_held_by{{slot=\"s\",pid=\"{pid}\""))
    });
    assert!(3.0 * client.metric("safe_wal_bytes") < client.metric("retained_wal_bytes"));

    old.sql("PREPARE TRANSACTION 'forgotten'");
    assert_eq!(pair.status()["slot_held_by"]["gid"], "forgotten");
}

#[test]
fn check_fails_with_no_client_and_for_a_table_that_needs_attention() {
    let pair = Pair::streaming(TABLE);
    pair.catch_up();
    pair.pgmi("status --check").failed(&["PROBLEM: no client is running"]);
    let _client = pair.start("--no-copy");
    pair.pgmi("status --check").succeeded();
    pair.target.sql("ALTER TABLE t RENAME TO other");
    let checked: Value =
        serde_json::from_str(&pair.pgmi("status --check --json").exited(1).stdout).unwrap();
    assert_eq!(
        checked["problems"][0],
        "public.t needs attention: its rows go to the target's public.other"
    );
    pair.pgmi("status --max-lag 5s").exited(2);
}

#[test]
fn watch_redraws_a_terminal_appends_elsewhere_and_outlasts_a_restart() {
    let mut pair = Pair::streaming(TABLE);
    pair.catch_up();
    let watch = pair.command("status --watch");
    // script gives its command a terminal.
    let mut in_terminal = Command::new("script");
    let command = format!(
        "stty rows 40 columns 100; exec '{}' status --watch",
        watch.get_program().display()
    );
    in_terminal.args(["--quiet", "--command", &command, "/dev/null"]).env("SHELL", "/bin/sh");
    in_terminal.envs(watch.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let terminal = Process::spawn(&mut in_terminal);
    wait("a second screen", || {
        terminal.output().matches("\x1b[2J").count() >= 2 && terminal.output().contains("public.t")
    });
    drop(terminal);

    let piped = Process::spawn(&mut pair.command("status --watch --json"));
    wait("a line", || piped.output().contains("lag_bytes"));
    pair.target_server.stop().unwrap();
    wait("the outage", || piped.output().contains(r#"{"error":"#));
    pair.target_server.resume().unwrap();
    wait("the recovery", || {
        piped.output().lines().last().is_some_and(|line| line.contains("lag_bytes"))
    });
    assert!(piped.stop().stdout.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}
