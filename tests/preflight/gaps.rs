//! A gap is never hidden: each cause stops the client, and the way out that it names works.

use pgmi_harness::Role;

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (n int PRIMARY KEY)";

fn with_one_row(settings: &str) -> Pair {
    let pair = Pair::with(settings, TABLE);
    pair.publish();
    pair.run("").succeeded();
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.run("").succeeded();
    pair
}

#[track_caller]
fn refuses_then_heals(pair: &Pair, cause: &str) {
    let before = pair.target.rows("TABLE t");
    pair.source.sql("INSERT INTO t VALUES (3)");
    for command in ["run --publication pub", "check --publication pub", "verify"] {
        pair.pgmi(command).failed(&[cause, "resync is needed", "pgmi resync --all"]);
    }
    assert_eq!(pair.target.rows("TABLE t"), before);
    pair.pgmi("resync --all").succeeded();
    pair.source.sql("INSERT INTO t VALUES (4)");
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_recreated_slot_is_refused() {
    let pair = with_one_row("");
    pair.source.each("INSERT INTO t VALUES (2)\nSELECT pg_drop_replication_slot('s')");
    pair.run("").failed(&["no slot s any more"]);
    pair.create_slot();
    refuses_then_heals(&pair, "recreated");
}

#[test]
fn an_invalidated_slot_is_refused() {
    let pair = with_one_row("max_slot_wal_keep_size = 1MB");
    pair.source.each(
        &"INSERT INTO t SELECT min(n) - 1 FROM t; SELECT pg_switch_wal()\nCHECKPOINT\n".repeat(3),
    );
    pair.pgmi("status").failed(&["invalidated"]);
    refuses_then_heals(&pair, "invalidated");
}

#[test]
fn another_system_identifier_is_refused() {
    let mut pair = with_one_row("");
    let mut other = start_cluster(Role::Bare, "");
    other.stop().unwrap();
    pair.source_server.stop().unwrap();
    let (data, others) = (pair.source_server.data_dir(), other.data_dir());
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(others, data).unwrap();
    pair.source_server.resume().unwrap();
    pair.source.sql(TABLE);
    pair.publish();
    pair.create_slot();
    refuses_then_heals(&pair, "system identifier");
}

#[test]
fn a_target_restored_from_an_older_backup_is_refused() {
    let mut pair = with_one_row("");
    let backup = pair.target_server.base_backup(false).unwrap();
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.run("").succeeded();
    pair.target_server = backup;
    pair.target_server.resume().unwrap();
    pair.target = Db::on(&pair.target_server, "postgres");
    refuses_then_heals(&pair, "older backup");
}

#[test]
fn a_target_ahead_of_the_promoted_standby_is_refused() {
    let mut pair = with_one_row("");
    let standby = pair.source_server.base_backup(true).unwrap();
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.run("").succeeded();
    pair.source_server = standby;
    pair.source_server.resume().unwrap();
    pair.source = Db::on(&pair.source_server, "postgres");
    pair.source.sql("SELECT pg_promote()");
    pair.create_slot();
    refuses_then_heals(&pair, "ahead of the promoted source");
}

#[test]
fn from_17_on_the_client_carries_on_at_the_promoted_standby() {
    let mut pair = Pair::streaming(TABLE);
    if !pair.needs(17) {
        return;
    }
    pair.source.sql("SELECT pg_create_physical_replication_slot('standby', true)");
    let mut standby = pair.source_server.base_backup(true).unwrap();
    standby.configure("hot_standby_feedback = on\nprimary_slot_name = 'standby'").unwrap();
    standby.resume().unwrap();
    let promoted = Db::on(&standby, "postgres");
    pair.source
        .each("ALTER SYSTEM SET synchronized_standby_slots = 'standby'\nSELECT pg_reload_conf()");
    pair.source.for_pgmi = format!(
        "host=127.0.0.1,127.0.0.1 port={},{} user=postgres dbname=postgres target_session_attrs=primary",
        pair.source_server.port, standby.port
    );
    let client = pair.start("--no-copy");
    wait("the slot to reach the standby", || {
        pair.source.sql("INSERT INTO t SELECT count(*) FROM t; SELECT pg_log_standby_snapshot()");
        pair.settle();
        let _ = promoted
            .session()
            .try_rows("SET statement_timeout = '2s'; SELECT pg_sync_replication_slots()");
        promoted.count("pg_replication_slots WHERE synced AND NOT temporary") == 1
    });
    pair.source_server.crash().unwrap();
    promoted.each("SELECT pg_promote()\nINSERT INTO t VALUES (-1)");
    pair.source = promoted;
    pair.settle();
    pair.assert_equal();
    client.stop();
}
