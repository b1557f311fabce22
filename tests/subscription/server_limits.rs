//! The client stays within the limits that a server has by default.

use pgmi_harness::Role;
use rustix::process::Signal;

use crate::support::*;

#[test]
fn changes_apply_to_a_table_whose_partitions_do_not_fit_the_lock_table() {
    let table =
        "CREATE TABLE t (id int PRIMARY KEY, a int, b int, c int, d int, e int, f int, g int)";
    // These limits give 300 partitions the share of the lock table that 1,200 have by default.
    let target =
        start_cluster(Role::Target, "max_locks_per_transaction = 10\nmax_connections = 40");
    let pair = Pair::of(start_cluster(Role::Source, ""), target, "");
    pair.source.sql(table);
    pair.target.each(&format!(
        "{table} PARTITION BY HASH (id); {}
         DO $$ BEGIN FOR i IN 0..299 LOOP EXECUTE format('CREATE TABLE t_%s PARTITION OF t FOR VALUES WITH (MODULUS 300, REMAINDER %1$s)', i); COMMIT; END LOOP; END $$",
        "abcdefg".chars().map(|column| format!("CREATE INDEX ON t ({column});")).collect::<String>()
    ));
    assert!(pair.target.session().error("SELECT count(*) FROM t").starts_with("53200"));
    pair.publish();
    pair.create_slot();
    let each = |statement: &str| {
        format!("DO $$ BEGIN FOR i IN 1..600 LOOP {statement}; COMMIT; END LOOP; END $$")
    };
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 600)");
    pair.catch_up();
    let logged = pair.target_server.log().len();
    pair.source.each(
        &[each("UPDATE t SET a = i WHERE id = i"), each("DELETE FROM t WHERE id = 3 * i")]
            .join("\n"),
    );
    pair.catch_up();
    assert!(!pair.target_server.log()[logged..].contains("out of shared memory"));
    let rows = |db: &Db| {
        db.rows(
            &(1..=600)
                .map(|id| format!("BEGIN; SELECT * FROM t WHERE id = {id}; COMMIT;"))
                .collect::<String>(),
        )
    };
    assert_eq!(rows(&pair.target), rows(&pair.source));

    // One transaction on the target cannot have them all.
    pair.source.each("INSERT INTO t SELECT generate_series(601, 3000)\nUPDATE t SET b = 1");
    pair.run("--no-copy").failed(&["raise max_locks_per_transaction on the target"]);
}

fn with_two_prepared_transactions() -> Pair {
    let target = start_cluster(Role::Target, "max_prepared_transactions = 2");
    let pair = Pair::of(
        start_cluster(Role::Source, SMALL_BLOCKS),
        target,
        "CREATE TABLE t (id int PRIMARY KEY)",
    );
    pair.publish();
    pair.create_slot();
    pair
}

#[test]
fn apply_jobs_make_do_with_the_prepared_transactions_that_are_free() {
    let pair = with_two_prepared_transactions();
    let load = || {
        pair.source.sql("INSERT INTO t SELECT (SELECT count(*) FROM t) + generate_series(1, 30000)")
    };
    pair.target.sql("BEGIN; PREPARE TRANSACTION 'first'");
    pair.pgmi("check --publication pub --no-copy --apply-jobs 3")
        .succeeded()
        .says(&["room for 1, so fewer jobs"]);
    load();
    pair.run("--no-copy --apply-jobs 3").succeeded();
    pair.assert_equal();

    // Another application takes one of the two after the client has counted them.
    pair.target.sql("ROLLBACK PREPARED 'first'");
    load();
    let client = pair.failing(
        "after-prepare=1*return(stop)",
        "run --publication pub --until now --apply-jobs 3",
    );
    pair.target.wait_for("EXISTS (SELECT FROM pg_prepared_xacts)");
    client.wait_until_suspended();
    pair.target.sql("BEGIN; PREPARE TRANSACTION 'second'");
    client.signal(Signal::CONT);
    client.wait().succeeded();
    pair.assert_equal();
    assert_eq!(pair.target.rows("SELECT gid FROM pg_prepared_xacts"), ["second"]);
}

#[test]
fn a_signal_between_the_phases_of_a_commit_leaves_no_prepared_transaction() {
    let pair = with_two_prepared_transactions();
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 30000)");
    let client = pair
        .failing("after-prepare=1*return(stop)", "run --publication pub --no-copy --apply-jobs 3");
    pair.target.wait_for("EXISTS (SELECT FROM pg_prepared_xacts)");
    client.wait_until_suspended();
    client.signal(Signal::TERM);
    client.signal(Signal::CONT);
    client.wait().succeeded();
    assert_eq!(pair.target.count("pg_prepared_xacts"), 0);
    pair.catch_up();
    pair.assert_equal();
}

#[test]
fn tables_of_1600_columns_are_streamed_compared_and_repaired() {
    let columns: String = (2..=1600).map(|at| format!(", c{at} int2 DEFAULT {at}")).collect();
    let pair = Pair::new("");
    pair.source.sql(&format!(
        "CREATE TABLE keyed (id int PRIMARY KEY {columns}); CREATE TABLE whole (id int {columns}); ALTER TABLE whole REPLICA IDENTITY FULL"
    ));
    let on_each = |db: &Db, statements: &str| {
        ["keyed", "whole"].map(|name| db.sql(&statements.replace("TBL", name)))
    };
    on_each(&pair.source, "INSERT INTO TBL SELECT generate_series(1, 20)");
    pair.publish();
    pair.run("--copy-schema").succeeded();
    on_each(&pair.source, "UPDATE TBL SET c1600 = id; DELETE FROM TBL WHERE id > 15");
    pair.run("").succeeded();
    pair.assert_equal();
    on_each(
        &pair.target,
        "UPDATE TBL SET c800 = 0 WHERE id = 1; DELETE FROM TBL WHERE id = 2; INSERT INTO TBL VALUES (99)",
    );
    pair.pgmi("verify").failed(&["public.keyed", "public.whole"]);
    pair.pgmi("verify --repair").succeeded();
    pair.assert_equal();
}

#[test]
fn a_damaged_queue_has_a_fix_that_loses_nothing() {
    let (mut pair, gate) = crate::copy::sync::gated("");
    pair.publish();
    let client = pair.spawn("");
    pair.target.wait_at_gate();
    pair.source.sql("UPDATE big SET v = 'new' WHERE n IN (1, 40000)");
    pair.target.wait_for("EXISTS (SELECT FROM pgmi.queue)");
    drop((client, gate));
    let file = pair
        .target_server
        .data_dir()
        .join(pair.target.value("SELECT pg_relation_filepath('pgmi.queue')"));
    pair.target_server.stop().unwrap();
    std::fs::write(file, [0xa5; 8192]).unwrap();
    pair.target_server.resume().unwrap();

    for command in ["status", "resync --all"] {
        pair.pgmi(command).failed(&["pgmi.queue is damaged", "TRUNCATE pgmi.queue"]);
    }
    let stop = pair.run("").failed(&["pgmi.queue is damaged"]);
    pair.target
        .sql(stop.stderr.split_once("on the target, run: ").unwrap().1.lines().next().unwrap());
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_two_phase_slot_of_pgoutput_is_refused_before_it_is_adopted() {
    let pair = Pair::via(Via::Pgoutput, "", "CREATE TABLE t (n int)");
    pair.publish();
    pair.source.sql("SELECT pg_create_logical_replication_slot('s', 'pgoutput', false, true)");
    pair.pgmi("check --publication pub").failed(&["two-phase"]);
    let stop = pair.run("").failed(&["two-phase", "--slot"]);
    assert_eq!(pair.target.count("pg_namespace WHERE nspname = 'pgmi'"), 0);
    pair.source.sql(stop.stderr.split_once("on the source, run: ").unwrap().1);
    pair.run("").succeeded();
    pair.source
        .each("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'one'\nCOMMIT PREPARED 'one'");
    pair.run("").succeeded();
    pair.assert_equal();
}
