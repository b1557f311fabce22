//! The first copy, new tables and resync: no gap and no overlap with the stream.

use pgmi_harness::Role;

use crate::support::*;

/// `early` is small, so it goes first. `t` does not compress, so it outlasts every buffer.
fn gated_copy() -> (Pair, Session) {
    let pair = Pair::new(
        "CREATE EXTENSION pgcrypto; CREATE TABLE early (n int, h text); CREATE TABLE t (n int, h bytea)",
    );
    pair.source.sql(
        "INSERT INTO early SELECT g, 'x' FROM generate_series(1, 3000) g;
         INSERT INTO t SELECT g, gen_random_bytes(1000) FROM generate_series(1, 30000) g",
    );
    pair.target.sql(&format!("{GATE}; ALTER TABLE t ADD CHECK (n <> 1000 OR public.gate())"));
    pair.publish();
    let gate = pair.target.close_gate();
    (pair, gate)
}

fn wait_at_gate(pair: &Pair) {
    pair.target.wait_at_gate();
    wait("the first table", || pair.pgmi("status").mentions("streaming   public.early"));
    pair.pgmi("status").succeeded().says(&["copying     public.t"]);
}

/// A run that waits at the gate, and has yet to copy the table `late`, which is not quite as large as `t`.
fn stopped_before_late() -> (Pair, Session, Process) {
    let (pair, gate) = gated_copy();
    pair.both("CREATE TABLE late (n int, h text)");
    pair.source.sql("INSERT INTO late SELECT 1, repeat('x', 1900) FROM generate_series(1, 14000); ALTER PUBLICATION pub ADD TABLE late");
    let client = pair.spawn("--until now");
    wait_at_gate(&pair);
    (pair, gate, client)
}

#[test]
fn an_interrupted_copy_goes_on_and_finished_tables_stay_finished() {
    for fault in ["source backend", "target restart", "client"] {
        let (mut pair, gate) = gated_copy();
        let mut client = pair.spawn("");
        wait_at_gate(&pair);
        match fault {
            "source backend" => {
                let end_readers = "SELECT bool_and(pg_terminate_backend(pid)) FROM pg_stat_activity \
                                   WHERE query ~ 'pgmi_export\\(|TO STDOUT' AND pid <> pg_backend_pid()";
                assert_eq!(pair.source.rows(end_readers), ["t"]);
            }
            "target restart" => {
                pair.target_server.stop().unwrap();
                pair.target_server.resume().unwrap();
            }
            _ => {
                drop(client);
                client = pair.spawn("");
            }
        }
        drop(gate);
        client.wait_for_log("streaming from");
        pair.assert_equal();
        assert_eq!(
            client.log().matches("copied public.early").count(),
            usize::from(fault != "client"),
            "{fault}"
        );
        assert_eq!(pair.source.count("pg_replication_slots"), 1);
    }
}

#[test]
fn a_snapshot_that_is_lost_with_its_connection_is_taken_again() {
    let (pair, gate, client) = stopped_before_late();
    pair.source.sql("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE state = 'idle in transaction'");
    drop(gate);
    client.wait().succeeded().says(&["held the snapshot"]);
    pair.assert_equal();
}

#[test]
fn a_copy_and_its_keys_are_durable_when_the_run_exits() {
    for flags in ["", "--copy-schema"] {
        let target = start_cluster(Role::Target, "wal_writer_delay = 10s\nbgwriter_delay = 10s");
        let mut pair =
            Pair::of(start_cluster(Role::Source, ""), target, "CREATE TABLE t (n int PRIMARY KEY)");
        pair.source.sql("INSERT INTO t VALUES (1); ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t");
        pair.publish();
        pair.run(flags).succeeded();
        pair.target_server.crash().unwrap();
        pair.target_server.resume().unwrap();
        assert_eq!(pair.target.value("SELECT n, state FROM t, pgmi.table_state"), "1|ready");
        assert_eq!(
            pair.target.count("pg_constraint WHERE contype = 'f'"),
            u64::from(!flags.is_empty())
        );
    }
}

#[test]
fn writes_during_the_copy_arrive_once() {
    let (pair, gate) = gated_copy();
    let _client = pair.spawn("");
    wait_at_gate(&pair);
    pair.source.sql("INSERT INTO t VALUES (-1); INSERT INTO early VALUES (-1)");
    drop(gate);
    pair.settle();
    pair.assert_equal();
}

#[test]
fn a_table_that_is_rewritten_after_the_snapshot_is_not_copied_as_empty() {
    let (pair, gate, client) = stopped_before_late();
    pair.source.sql("ALTER TABLE late ALTER n TYPE int USING n + 1");
    drop(gate);
    client.wait().succeeded().says(&["rewritten or renamed after"]);
    assert_eq!(pair.target.rows("SELECT DISTINCT n FROM late"), ["2"]);
}

#[test]
fn jobs_copy_the_parts_of_a_large_table_side_by_side_and_it_is_analyzed() {
    let pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY, h text)");
    pair.source.sql("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, 200000) g");
    pair.publish();
    pair.target.sql("ALTER TABLE t ADD loader int DEFAULT pg_backend_pid()");
    pair.run("--copy-jobs 3").succeeded().says(&["copied 200,000 rows", "saved"]);
    pair.assert_equal();
    assert_ne!(pair.target.value("SELECT count(DISTINCT loader) FROM t"), "1");
    assert_eq!(pair.target.count("pg_stats WHERE tablename = 't'"), 3);
}

#[test]
fn the_small_tables_are_copied_first_and_then_the_largest() {
    let sizes = [("a", 20_000), ("b", 10), ("c", 60_000), ("d", 40_000)];
    let pair = Pair::new(&sizes.map(|(name, _)| format!("CREATE TABLE {name} (n int);")).concat());
    for (name, rows) in sizes {
        pair.source.sql(&format!("INSERT INTO {name} SELECT generate_series(1, {rows})"));
    }
    pair.publish();
    pair.run("--copy-jobs 1").succeeded();
    pair.assert_equal();
    let written = sizes.map(|(name, _)| format!("SELECT '{name}', max(age(xmin)) FROM {name}"));
    let order = format!(
        "SELECT string_agg(name, ' ' ORDER BY age DESC) FROM ({}) AS written (name, age)",
        written.join(" UNION ALL ")
    );
    assert_eq!(pair.target.value(&order), "b c d a");
}

#[test]
fn the_extension_compresses_the_copy_and_its_absence_is_said() {
    if !needs_plugin() {
        return;
    }
    let mut pair = Pair::new("CREATE TABLE t (n int8, v text)");
    pair.source.sql("INSERT INTO t SELECT g, 'item ' || g FROM generate_series(1, 100000) g");
    pair.publish();
    let link = Pair::link(&pair.source_server, &mut pair.source);
    assert!(!pair.run("").succeeded().mentions("plain binary COPY"));
    assert!(link.bytes() < 100_000, "{}", link.bytes());
    pair.source.sql("DROP EXTENSION IF EXISTS pgmi_output");
    pair.pgmi("resync t").succeeded().says(&["plain binary COPY", "CREATE EXTENSION pgmi_output"]);
    assert!(link.bytes() > 2_000_000);
    pair.assert_equal();
}

#[test]
fn the_extension_copies_before_and_after_its_update_which_stays_on_the_source() {
    if !needs_plugin() {
        return;
    }
    const VERSION: &str =
        "SELECT coalesce(max(extversion), 'none') FROM pg_extension WHERE extname = 'pgmi_output'";
    let pair = Pair::new("CREATE TABLE t (n int)");
    pair.source.sql("CREATE EXTENSION pgmi_output VERSION '0.1.0'; INSERT INTO t SELECT generate_series(1, 1000)");
    pair.publish();
    assert!(!pair.run("--ddl").succeeded().mentions("plain binary COPY"));
    pair.source.sql("ALTER EXTENSION pgmi_output UPDATE");
    pair.run("").succeeded();
    assert!(!pair.pgmi("resync t").succeeded().mentions("plain binary COPY"));
    pair.assert_equal();
    assert_eq!(pair.source.value(VERSION), env!("CARGO_PKG_VERSION"));
    assert_eq!(pair.target.value(VERSION), "none");
}

#[test]
fn a_table_with_rows_of_its_own_is_refused_before_anything_is_made() {
    let pair = Pair::new("CREATE TABLE empty (n int); CREATE TABLE used (n int)");
    pair.target.sql("INSERT INTO used VALUES (1)");
    pair.publish();
    assert!(!pair.run("").failed(&["public.used", "did not put there"]).mentions("public.empty"));
    assert_eq!((pair.source.count("pg_replication_slots"), pair.target.count("used")), (0, 1));
}

#[test]
fn row_security_fails_the_copy_loudly() {
    let mut pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY)");
    pair.source.sql(
        "INSERT INTO t SELECT generate_series(1, 100); ALTER TABLE t ENABLE ROW LEVEL SECURITY;
         CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON t TO reader",
    );
    pair.publish();
    pair.source.use_role("reader");
    pair.run("").failed(&["public.t", "42501", "BYPASSRLS"]);
    pair.source.sql("ALTER ROLE reader BYPASSRLS");
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_table_that_is_published_while_a_transaction_is_open_gets_each_row_once() {
    let pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY)");
    pair.publish_as("");
    let mut client = pair.start("");
    let mut writer = pair.source.open("BEGIN; INSERT INTO t VALUES (10)");
    pair.source.sql("ALTER PUBLICATION pub ADD TABLE t");
    pair.source.wait_for("EXISTS (SELECT FROM pg_replication_slots WHERE temporary)");
    writer.sql("INSERT INTO t VALUES (20); COMMIT");
    client.wait_for_log("copied public.t");
    writer.sql("INSERT INTO t VALUES (30)");
    pair.settle();
    assert_eq!(pair.target.rows("SELECT n FROM t ORDER BY n"), ["10", "20", "30"]);
}

#[test]
fn a_new_tables_snapshot_and_the_stream_do_not_overlap() {
    let pair = Pair::new(
        "CREATE TABLE t (n int, v int); ALTER TABLE t REPLICA IDENTITY FULL; CREATE INDEX ON t (n)",
    );
    pair.source.sql("INSERT INTO t SELECT g, 0 FROM generate_series(1, 100000) g");
    pair.publish_as("");
    let mut client = pair.start("");
    let mut writer = pair.source.session();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            writer.sql(
                "DO $$ BEGIN FOR i IN 1..3000 LOOP INSERT INTO t VALUES (-i, 0); UPDATE t SET v = v + 1 WHERE n = i;
                 COMMIT; PERFORM pg_sleep(0.002); END LOOP; END $$",
            );
        });
        pair.source.wait_for("EXISTS (SELECT FROM t WHERE n = -100)");
        pair.source.sql("ALTER PUBLICATION pub ADD TABLE t");
        client.wait_for_log("copied public.t");
        drop(client);
        pair.run("").succeeded();
    });
    pair.run("").succeeded();
    assert_eq!(pair.target.value("SELECT missing_rows FROM pgmi.subscription"), "0");
    assert_eq!(
        pair.target.value("SELECT count(*), count(DISTINCT n), sum(v) FROM t"),
        "103000|103000|3000"
    );
}

#[test]
fn a_table_that_left_and_came_back_is_copied_again_or_stops_the_run() {
    for flags in ["", "--no-copy"] {
        let pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY)");
        pair.publish();
        pair.run(flags).succeeded();
        pair.source.each(
            "INSERT INTO t VALUES (1)\nALTER PUBLICATION pub DROP TABLE t\nINSERT INTO t VALUES (2)
             ALTER PUBLICATION pub ADD TABLE t\nINSERT INTO t VALUES (3)",
        );
        if !flags.is_empty() {
            pair.run(flags).failed(&["out of the publications", "pgmi resync public.t"]);
            pair.pgmi("resync t").succeeded();
        }
        pair.run(flags).succeeded();
        pair.assert_equal();
    }
}

#[test]
fn the_last_rows_of_a_replaced_table_reach_a_target_that_keeps_history() {
    let pair = Pair::new("CREATE TABLE t (n int)");
    pair.publish_as("FOR ALL TABLES WITH (publish = 'insert')");
    pair.run("").succeeded();
    pair.source.each(
        "INSERT INTO t VALUES (1)\nDROP TABLE t; CREATE TABLE t (n int)\nINSERT INTO t VALUES (2)",
    );
    pair.run("").failed(&["was replaced", "pgmi skip --table public.t"]);
    pair.pgmi("skip --table t").succeeded();
    pair.run("").succeeded();
    assert_eq!(pair.target.rows("TABLE t"), ["1", "2"]);
}

#[test]
fn a_new_filter_or_an_attached_partition_is_copied_again_and_an_empty_partition_is_not() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (n int PRIMARY KEY) PARTITION BY LIST (n); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1)");
    pair.target.sql("CREATE TABLE t (n int PRIMARY KEY)");
    pair.publish_as("FOR TABLE t WITH (publish_via_partition_root)");
    pair.run("").succeeded();
    pair.source.each("CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2)\nINSERT INTO t VALUES (2)");
    pair.run("").succeeded().says(&["copied 0 rows"]);
    pair.source.sql("CREATE TABLE t3 (n int NOT NULL); INSERT INTO t3 VALUES (3); ALTER TABLE t ATTACH PARTITION t3 FOR VALUES IN (3)");
    pair.run("").succeeded().says(&["copied 3 rows"]);
    pair.assert_equal();
    if pair.major() >= 15 {
        pair.source.sql("ALTER PUBLICATION pub SET TABLE t WHERE (n > 1)");
        pair.run("").succeeded();
        assert_eq!(pair.target.rows("SELECT n FROM t ORDER BY n"), ["2", "3"]);
    }
}

#[test]
fn resync_works_beside_a_running_client_on_a_table_that_is_referenced() {
    let pair = Pair::new(
        "CREATE TABLE parent (n int PRIMARY KEY); CREATE TABLE child (n int REFERENCES parent)",
    );
    pair.source.sql("INSERT INTO parent VALUES (1), (2); INSERT INTO child VALUES (1)");
    pair.publish();
    let mut client = pair.start("");
    pair.target.sql("UPDATE parent SET n = 9 WHERE n = 2");
    pair.pgmi("resync nothing").failed(&["follows no table nothing"]);
    assert!(!pair.pgmi("resync parent").succeeded().mentions("no client is running"));
    pair.assert_equal();
    assert!(client.is_running());
}

#[test]
fn timeouts_of_the_role_do_not_end_the_work_and_an_old_transaction_is_named() {
    let mut pair = Pair::new("CREATE TABLE t (n int); CREATE ROLE repl LOGIN SUPERUSER");
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 1000)");
    pair.target.sql("ALTER TABLE t ADD CHECK (n <> 1 OR pg_sleep(1.5) IS NOT NULL)");
    pair.publish();
    for timeout in
        ["statement", "lock", "idle_in_transaction_session", "idle_session", "transaction"]
    {
        for database in [&pair.source, &pair.target]
            .into_iter()
            .filter(|db| db.count(&format!("pg_settings WHERE name = '{timeout}_timeout'")) == 1)
        {
            database.sql(&format!("ALTER ROLE repl SET {timeout}_timeout = '1s'"));
        }
    }
    pair.source.use_role("repl");
    pair.target.use_role("repl");
    let mut old = pair.source.open("BEGIN; SELECT txid_current()");
    let mut client = pair.spawn("--until now");
    client.wait_for_log(&format!("process {}", old.value("SELECT pg_backend_pid()")));
    old.sql("COMMIT");
    assert!(!client.wait().succeeded().mentions("retrying"));
    pair.assert_equal();
}
