//! Transfers, keyless inserts and bulk loads, while the client is killed, either server crashes and
//! the link is cut. Tables are added and copied again meanwhile, and the client dies at each step of that.
//! The client prefetches, sorts loads, pipelines commits to a distant target, and shares traffic among its jobs.
//! `PGMI_FAULTS` sets how many faults there are, and `PGMI_FIRST_SEED` which.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use pgmi_harness::connect;
use rand::prelude::*;

use crate::random::crash_points::SYNC_POINTS;
use crate::support::*;

/// Each round starts from an empty target, so that faults also hit the first copy.
const FAULTS_PER_ROUND: u64 = 20;

/// NULL until the stream has passed the copy points, and after a commit that jobs have shared, whose parts arrive one by one.
/// It is one statement, and so has one snapshot.
const TOTAL: &str = "SELECT CASE WHEN (SELECT bool_and(state = 'ready' AND copy_lsn <= lsn AND prepared = '{}') FROM pgmi.table_state, pgmi.subscription)
    THEN (SELECT sum(balance) FROM checking) + (SELECT sum(balance) FROM savings) END";

const IS_FAR_BEHIND: &str = "SELECT pg_current_wal_lsn() - confirmed_flush_lsn > 64e6 FROM pg_replication_slots WHERE slot_name = 's'";

/// Calls `work` again and again, over crashes, until the round ends.
fn keep_doing(
    database: &Db,
    is_over: &AtomicBool,
    pause: u64,
    mut work: impl FnMut(&mut Session) -> Result<(), postgres::Error>,
) {
    let mut session = None;
    while !is_over.load(Relaxed) {
        session = session.or_else(|| connect(&database.conninfo).ok().map(Session));
        session.take_if(|session| work(session).is_err());
        thread::sleep(Duration::from_millis(if session.is_some() { pause } else { 30 }));
    }
}

fn scattered_load(rows: u32) -> String {
    format!(
        "INSERT INTO scattered SELECT md5(random()::text)::uuid FROM generate_series(1, {rows})"
    )
}

struct EndsRound<'a>(&'a AtomicBool);

impl Drop for EndsRound<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Returns how often the balances were checked or a shard was moved, and how many faults hit a copy. Adds the clients' logs
/// to `logs`.
fn run_round(mut pair: Pair, seed: u64, faults: u64, logs: &mut String) -> (u64, u64) {
    let is_citus = pair.is_citus();
    pair.both("CREATE TABLE checking (id int PRIMARY KEY, balance int8); CREATE TABLE savings (LIKE checking INCLUDING ALL);
         CREATE TABLE log (n int); CREATE TABLE bulk (n int, h text); CREATE TABLE moving (id int PRIMARY KEY, h text);
         CREATE TABLE scattered (id uuid PRIMARY KEY)");
    if is_citus {
        pair.target.sql("SELECT create_distributed_table('checking', 'id'), create_reference_table('savings'),
             create_distributed_table('log', 'n', colocate_with => 'none'), create_distributed_table('bulk', 'n'),
             create_distributed_table('moving', 'id')");
    }
    pair.source.sql(
        "INSERT INTO checking SELECT g, 100 FROM generate_series(0, 499) g; INSERT INTO savings TABLE checking;
         INSERT INTO bulk SELECT g, md5(g::text) FROM generate_series(1, 50000) g;
         INSERT INTO moving SELECT g, md5(g::text) FROM generate_series(1, 150000) g",
    );
    pair.publish();
    let is_far = !is_citus && seed.is_multiple_of(2);
    let links = [
        Pair::link(&pair.source_server, &mut pair.source),
        Pair::delayed_link(
            &pair.target_server,
            &mut pair.target,
            Duration::from_millis(if is_far { 6 } else { 0 }),
        ),
    ];
    let (source, target) = (pair.source.clone(), pair.target.clone());
    let (is_over, checks, mut during_copy) = (AtomicBool::new(false), AtomicU64::new(0), 0);
    // While it is set, the transfers change no key, so no commit has to wait for the answer to one of its statements.
    let is_plain = AtomicBool::new(false);
    let [mut random, mut transfers, mut loads] =
        [0, 1, 2].map(|stream| StdRng::seed_from_u64(seed * 3 + stream));
    thread::scope(|scope| {
        let _ends_round = EndsRound(&is_over);
        scope.spawn(|| {
            keep_doing(&source, &is_over, 3, |session| {
                let [from, to, amount] = [0; 3].map(|_| transfers.random_range(0..500));
                let row = transfers.random_range(1..150_000);
                let mut statements = format!(
                    "UPDATE checking SET balance = balance - {amount} WHERE id = {from}; INSERT INTO log VALUES ({amount});
                     UPDATE savings SET balance = balance + {amount} WHERE id = {to};"
                );
                if !is_plain.load(Relaxed) {
                    statements += &format!(
                        "UPDATE moving SET id = -id, h = h || 'x' WHERE id IN ({row}, -{row});
                         DELETE FROM moving WHERE id = {row} + 1; INSERT INTO moving VALUES ({row} + 200000) ON CONFLICT DO NOTHING"
                    );
                }
                session.0.batch_execute(&statements)
            });
        });
        scope.spawn(|| {
            keep_doing(&source, &is_over, 100, |session| {
                // On a busy machine, the backlog would otherwise grow for good.
                if is_plain.load(Relaxed) || session.try_rows(IS_FAR_BEHIND)? == ["t"] {
                    return Ok(());
                }
                if loads.random_bool(0.1) {
                    session.0.batch_execute(&scattered_load(5000))?;
                }
                let load = format!(
                    "INSERT INTO bulk SELECT generate_series(1, {})",
                    loads.random_range(500..2000)
                );
                let end = ["COMMIT", "COMMIT", "ROLLBACK TO s; COMMIT", "ROLLBACK"]
                    .choose(&mut loads)
                    .unwrap();
                session.0.batch_execute(&format!(
                    "BEGIN; {load}; SAVEPOINT s; {load}; SELECT pg_sleep(0.08); {end}"
                ))
            });
        });
        scope.spawn(|| {
            keep_doing(&target, &is_over, if is_citus { 1500 } else { 10 }, |session| {
                // Citus has no snapshot of all nodes, so there the shards are moved instead.
                if is_citus {
                    let (table, mode) = [("moving", "block_writes"), ("log", "force_logical")]
                        [checks.load(Relaxed) as usize % 2];
                    session.try_rows(&Pair::shard_move(table, mode))?;
                    checks.fetch_add(1, Relaxed);
                    return Ok(());
                }
                let total = session.try_rows(TOTAL)?.concat();
                assert!(total == "NULL" || total == "100000", "the balances add up to {total}");
                checks.fetch_add(u64::from(total != "NULL"), Relaxed);
                Ok(())
            });
        });
        let run = |random: &mut StdRng| {
            format!(
                "run --publication pub --copy-jobs 2 --apply-jobs {}",
                random.random_range(1..=3)
            )
        };
        let mut client = pair.prefetching(&run(&mut random));
        let mut resyncs = Vec::new();
        for fault in 0..faults {
            // The first faults come quickly. The later ones wait for the stream, most of the time.
            if fault >= 4 && random.random_bool(0.7) {
                pair.settle();
            }
            match random.random_range(0..6) {
                0 => {
                    let table = format!("added{fault}");
                    pair.both(&format!("CREATE TABLE {table} (LIKE moving INCLUDING ALL)"));
                    let distribute = format!(
                        "SELECT create_distributed_table('{table}', 'id', colocate_with => 'none')"
                    );
                    wait("the table to be distributed", || {
                        !is_citus || target.session().try_rows(&distribute).is_ok()
                    });
                    pair.source.sql(&format!(
                        "INSERT INTO {table} SELECT * FROM moving LIMIT 30000; ALTER PUBLICATION pub ADD TABLE {table}"
                    ));
                    pair.source.sql(&format!("UPDATE {table} SET h = '' WHERE id % 100 = 0"));
                }
                1 | 2 => {
                    let table = ["moving", "moving", "savings", "log"].choose(&mut random).unwrap();
                    resyncs.push(Process::spawn(&mut pair.command(&format!("resync {table}"))));
                }
                _ => {}
            }
            thread::sleep(Duration::from_millis(random.random_range(20..450)));
            // Chance alone seldom puts a fault among commits that are under way.
            if is_far && fault % 8 == 7 {
                is_plain.store(true, Relaxed);
                pair.settle();
                let before = client.log().len();
                wait("a pipelined commit", || {
                    !client.is_running() || client.log()[before..].contains(FAST_PATHS[2])
                });
            }
            assert!(client.is_running());
            let is_copied =
                target.session().try_rows("SELECT bool_and(state = 'ready') FROM pgmi.table_state");
            during_copy += u64::from(!is_copied.is_ok_and(|rows| rows == ["t"]));
            match random.random_range(0..if is_citus { 12 } else { 8 }) {
                worker @ 8.. => {
                    let server = &mut pair.workers[worker % 2];
                    server.crash().unwrap();
                    server.resume().unwrap();
                }
                side @ (0 | 1) => links[side].cut(),
                side @ (2 | 3) => {
                    let server =
                        if side == 2 { &mut pair.source_server } else { &mut pair.target_server };
                    server.crash().unwrap();
                    server.resume().unwrap();
                }
                kind => {
                    *logs += &client.log();
                    drop(client);
                    if kind >= 6 {
                        let point = SYNC_POINTS.choose(&mut random).unwrap();
                        resyncs.push(Process::spawn(&mut pair.command("resync moving")));
                        let mut command =
                            pair.command_from("failpoints", "run --publication pub --until now");
                        let end =
                            Process::spawn(command.env("FAILPOINTS", format!("{point}=return")))
                                .wait();
                        assert!(matches!(end.code, None | Some(0)), "{end:?}");
                    }
                    client = pair.prefetching(&run(&mut random));
                }
            }
            is_plain.store(false, Relaxed);
        }
        pair.settle();
        // A fault may have cut short each of the round's few scattered loads.
        wait("a sorted load", || {
            let was_taken =
                is_citus || logs.contains(FAST_PATHS[1]) || client.log().contains(FAST_PATHS[1]);
            if !was_taken {
                pair.source.sql(&scattered_load(30_000));
                pair.settle();
            }
            was_taken
        });
        *logs += &client.log();
    });
    assert!(!pair.run("").succeeded().mentions("no row"));
    pair.assert_equal();
    assert_eq!(
        pair.target.value(
            "SELECT missing_rows, (SELECT count(*) FROM pg_prepared_xacts) FROM pgmi.subscription"
        ),
        "0|0"
    );
    pair.source.wait_for("(SELECT count(*) = 1 FROM pg_replication_slots)");
    (checks.into_inner(), during_copy)
}

fn run_rounds(new_pair: fn() -> Option<Pair>) {
    let (faults, first) = (setting("PGMI_FAULTS", FAULTS_PER_ROUND), setting("PGMI_FIRST_SEED", 0));
    let mut taken = [0; FAST_PATHS.len()];
    let mut is_citus = false;
    for seed in first..first + faults.div_ceil(FAULTS_PER_ROUND) {
        let Some(pair) = new_pair() else { return };
        is_citus = pair.is_citus();
        let mut logs = String::new();
        let (checks, during_copy) = run_round(pair, seed, FAULTS_PER_ROUND, &mut logs);
        taken
            .iter_mut()
            .zip(FAST_PATHS)
            .for_each(|(taken, words)| *taken += logs.matches(words).count());

        eprintln!(
            "seed {seed}: {FAULTS_PER_ROUND} faults, {during_copy} of them during a copy; {checks} balance checks or shard moves"
        );
        assert!(checks > 0);
    }
    eprintln!("{FAST_PATHS:?} were taken {taken:?} times");
    assert!(is_citus || !taken.contains(&0));
}

#[test]
fn no_fault_loses_or_doubles_a_row_or_shows_half_a_transfer() {
    run_rounds(|| Some(Pair::with(SMALL_BLOCKS, "")));
}

#[test]
fn no_crash_of_a_node_or_move_of_a_shard_loses_or_doubles_a_row_on_citus() {
    run_rounds(|| Pair::with_citus(SMALL_BLOCKS, ""));
}
