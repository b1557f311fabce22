//! The client's memory has a bound that does not depend on the traffic.

use crate::support::*;

const BOUND_KB: u64 = 256 << 10;
const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n int, payload text); ALTER TABLE t ALTER payload SET STORAGE EXTERNAL";

fn assert_bounded(pair: &Pair, client: &Process) {
    pair.settle();
    let peak = client.memory("VmHWM");
    assert!(peak < BOUND_KB, "{peak} kB");
}

#[test]
fn updates_that_leave_a_large_value_unchanged_do_not_multiply_it() {
    let pair = Pair::streaming(TABLE);
    pair.source.sql(
        "DO $$ BEGIN INSERT INTO t VALUES (1, 0, repeat('x', 1000000));
         FOR i IN 1..1000 LOOP UPDATE t SET n = i; END LOOP; END $$",
    );
    assert_bounded(&pair, &pair.start("--no-copy"));
    pair.assert_equal();
}

#[test]
fn large_rows_do_not_pile_up_before_a_target_that_is_blocked() {
    // A new value in an exclusion constraint has each update go as a statement of its own.
    let pair = Pair::streaming(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, n int, payload text, EXCLUDE (n WITH =)); INSERT INTO t VALUES (1); {GATE}"
    ));
    pair.target.sql("ALTER TABLE t ADD CHECK (gate())");
    pair.source.sql("DO $$ BEGIN FOR i IN 1..400 LOOP UPDATE t SET n = i, payload = repeat('x', 1000000) || i; END LOOP; END $$");
    let gate = pair.target.close_gate();
    let mut client = pair.start("--no-copy");
    client.wait_for_log("waiting on the target");
    drop(gate);
    assert_bounded(&pair, &client);
    pair.assert_equal();
}

#[test]
fn a_new_stream_frees_what_the_old_one_knew_of_dropped_tables() {
    let pair = Pair::new(TABLE);
    pair.publish_as("FOR ALL TABLES");
    let mut client = pair.start("--ddl");
    let walsender =
        || pair.source.value("SELECT active_pid FROM pg_replication_slots WHERE slot_name = 's'");
    let first = walsender();
    let columns: String = (0..1500).map(|at| format!(", c{at} int")).collect();
    for round in 0..8 {
        pair.source.each(&format!(
            "CREATE TABLE job (id int PRIMARY KEY {columns}); INSERT INTO job VALUES (1); INSERT INTO t VALUES ({round})\nDROP TABLE job"
        ));
    }
    client.wait_for_log("are gone or altered; starting a new stream");
    pair.source.sql("INSERT INTO t VALUES (-1)");
    pair.settle();
    pair.assert_equal();
    assert_ne!(walsender(), first);
    assert_eq!(client.metric("retries_total"), 0.0);
}
