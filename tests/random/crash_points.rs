//! The client dies at each step between receiving, preparing, committing and acknowledging.

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (n int)";
/// In the order in which a sync that is stopped at each reaches them.
pub const SYNC_POINTS: [&str; 10] = [
    "after-mark-copying",
    "after-begin-copy",
    "before-commit-chunk",
    "after-copy-chunk",
    "before-commit-repair",
    "after-repair",
    "after-build-indexes",
    "after-apply-queue",
    "before-take-over",
    "after-take-over",
];

fn crash_at(pair: &Pair, point: &str, flags: &str) {
    let mut command =
        pair.command_from("failpoints", &format!("run --publication pub --until now {flags}"));
    let output = Process::spawn(command.env("FAILPOINTS", format!("{point}=return"))).wait();
    assert_eq!(output.code, None, "{point} was not reached: {output:?}");
}

#[track_caller]
fn assert_clean(pair: &Pair) {
    pair.assert_equal();
    assert_eq!(pair.target.count("pg_prepared_xacts"), 0);
    pair.source.wait_for("(SELECT count(*) = 1 FROM pg_replication_slots)");
}

#[test]
fn a_crash_at_any_step_of_apply_neither_loses_nor_doubles_a_row() {
    let mut pair = Pair::streaming_with(SMALL_BLOCKS, TABLE);
    pair.catch_up();
    let serial = [
        "after-receive",
        "before-commit",
        "after-send-commit",
        "after-commit",
        "before-acknowledge",
    ];
    let parallel = serial.into_iter().chain(["after-prepare", "after-commit-prepared"]);
    let cases = (serial.into_iter().flat_map(|point| [(point, 1, 1), (point, 1, 5000)]))
        .chain(parallel.map(|point| (point, 3, 5000)));
    for (point, jobs, rows) in cases {
        for crashes_target in [false, true] {
            pair.source.sql(&format!("INSERT INTO t SELECT generate_series(1, {rows})"));
            crash_at(&pair, point, &format!("--apply-jobs {jobs}"));
            if crashes_target {
                pair.target_server.crash().unwrap();
                pair.target_server.resume().unwrap();
            }
            pair.catch_up();
            assert_clean(&pair);
        }
    }
}

#[test]
fn a_crash_at_any_step_of_the_first_copy_neither_loses_nor_doubles_a_row() {
    let pair = Pair::new(TABLE);
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 300000)");
    pair.publish();
    for point in ["after-create-slot", "after-copy-chunk", "after-copy-chunk"] {
        crash_at(&pair, point, "--copy-jobs 2");
        pair.source.sql("INSERT INTO t VALUES (0)");
    }
    pair.run("").succeeded();
    assert_clean(&pair);
}

#[test]
fn a_crash_at_any_step_of_a_sync_neither_loses_nor_doubles_a_row() {
    for crashes_target in [false, true] {
        let mut pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY, v int)");
        pair.source.sql("INSERT INTO t SELECT g, 0 FROM generate_series(1, 100000) g");
        pair.publish();
        for (step, point) in SYNC_POINTS.into_iter().enumerate() {
            crash_at(&pair, point, "");
            if crashes_target && step % 2 == 0 && point != "after-build-indexes" {
                pair.target_server.crash().unwrap();
                pair.target_server.resume().unwrap();
            }
            pair.source.sql(&format!(
                "UPDATE t SET v = v + 1 WHERE n % 97 = 0; UPDATE t SET n = -n WHERE n % 1000 = {step} + 1; DELETE FROM t WHERE n % 1000 = 500 + {step}"
            ));
        }
        pair.run("").succeeded().says(&["copied 0 rows"]);
        assert_clean(&pair);
        assert_eq!(pair.target.value("SELECT missing_rows FROM pgmi.subscription"), "0");
    }
}

#[test]
fn drop_settles_what_a_crash_left_prepared_and_no_other_transaction() {
    for (point, rows) in [("after-prepare", 0), ("after-commit-prepared", 5000)] {
        let pair = Pair::streaming_with(SMALL_BLOCKS, TABLE);
        pair.target.sql("BEGIN; PREPARE TRANSACTION 'pgmi:s2:theirs'");
        pair.source.sql("INSERT INTO t SELECT generate_series(1, 5000)");
        crash_at(&pair, point, "--no-copy --apply-jobs 3");
        pair.target.wait_for("(SELECT count(*) = 2 FROM pg_prepared_xacts)");
        pair.pgmi("drop").succeeded();
        assert_eq!(pair.target.rows("SELECT gid FROM pg_prepared_xacts"), ["pgmi:s2:theirs"]);
        assert_eq!(pair.target.count("t"), rows);
    }
}

#[test]
fn a_release_build_has_no_failure_points() {
    let pair = Pair::streaming(TABLE);
    pair.source.sql("INSERT INTO t VALUES (1)");
    let mut command = pair.command("run --publication pub --no-copy --until now");
    Process::spawn(command.env("FAILPOINTS", "before-commit=return;not even valid"))
        .wait()
        .succeeded();
}
