//! Cutovers and rollbacks that are killed, suspended and doubled at every phase, under writers on both servers.

use rand::prelude::*;
use rustix::process::Signal;

use crate::cutover::fence::PHASES;
use crate::support::*;

/// Ids are random, so that a row which one server has lost is not hidden by the other's.
const TABLE: &str = "CREATE TABLE t (id int8 PRIMARY KEY DEFAULT random() * 9e15, port text DEFAULT current_setting('port'),
    at timestamptz DEFAULT clock_timestamp())";
const INSERT: &str = "BEGIN READ WRITE; INSERT INTO t DEFAULT VALUES RETURNING id; COMMIT";

struct Move<'a> {
    pair: &'a Pair,
    random: StdRng,
    /// Attempts that have lost their lock. They wake at any later time.
    sleepers: Vec<Process>,
    faults: u64,
}

impl Move<'_> {
    /// Returns once the command has finished its subscription, whose state is in `to`.
    fn suffer(&mut self, command: &str, (from, to): (&Db, &Db), slot: &str) {
        let abort = format!("{} --abort", command.split(' ').next().unwrap());
        let command = format!("{command} --no-verify --max-pause 1m");
        let finished = format!("pgmi.subscription WHERE slot = '{slot}' AND cutover = 'finished'");
        let phases: Vec<&str> = PHASES
            .into_iter()
            .filter(|phase| *phase != "reverse-slot" || command.contains("--reverse"))
            .collect();
        while to.count(&finished) == 0 {
            let (phase, fault) =
                (*phases.choose(&mut self.random).unwrap(), self.random.random_range(0..5));
            eprintln!("{command}: fault {fault} at {phase}");
            self.faults += 1;
            let first = self.pair.suspended_at(phase, &command);
            match fault {
                0 => drop(first),
                // It keeps its connections, and so its lock.
                1 => {
                    let _ = self.pair.pgmi(&abort);
                    self.sleepers.push(first);
                }
                // It loses its connections to the target, as in a restart there.
                2 => {
                    to.sql(
                        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity \
                         WHERE datname = current_database() AND application_name = 'pgmi' AND backend_type = 'client backend'",
                    );
                    self.sleepers.push(first);
                }
                // A second attempt starts beside it, and one of the two gets Ctrl-C.
                _ => {
                    let second = Process::spawn(&mut self.pair.command(&command));
                    std::thread::sleep(std::time::Duration::from_millis(
                        self.random.random_range(20..300),
                    ));
                    [&first, &second][fault - 3].signal(Signal::INT);
                    first.signal(Signal::CONT);
                    drop((first.wait(), second.wait()));
                }
            }
            let output =
                self.pair.pgmi(if self.random.random_bool(0.8) { &abort } else { &command });
            let is_finished = to.count(&finished) == 1;
            assert!(
                output.code == Some(0) || is_finished && output.mentions("it has finished"),
                "{output:?}"
            );
            self.wake_some(0.5);
            if is_finished {
                assert!(from.session().error(INSERT).starts_with("25006"));
            }
            (if is_finished { to } else { from }).sql("INSERT INTO t DEFAULT VALUES");
        }
    }

    fn wake_some(&mut self, share: f64) {
        for sleeper in self.sleepers.extract_if(.., |_| self.random.random_bool(share)) {
            sleeper.signal(Signal::CONT);
            sleeper.wait();
        }
    }
}

/// Returns how many faults it had.
fn check_seed(pair: &mut Pair, seed: u64) -> u64 {
    let name = format!("seed{seed}");
    (pair.source, pair.target) =
        (Db::create(&pair.source_server, &name, ""), Db::create(&pair.target_server, &name, ""));
    pair.source.sql(TABLE);
    pair.publish();
    let (old, new) = (&pair.source, &pair.target);
    let forward =
        pair.start(if seed.is_multiple_of(2) { "--copy-schema" } else { "--copy-schema --ddl" });
    let mut moving =
        Move { pair, random: StdRng::seed_from_u64(seed), sleepers: Vec::new(), faults: 0 };
    // Neither writer ever gives up on its server.
    let on_old = Writer::start(old, INSERT);
    moving.suffer("cutover --fence --reverse", (old, new), "s");
    let on_new = Writer::start(new, INSERT);
    let mut back = pair.swapped("s_reverse", "run --publication s_reverse");
    back.wait_for_log("streaming from");
    moving.suffer("rollback", (new, old), "s_reverse");
    moving.wake_some(1.0);
    on_old.wait_for_more();
    assert!(new.session().error(INSERT).starts_with("25006"));
    on_old.assert_all_in(old, "t");
    on_new.assert_all_in(old, "t");
    let turns = old.rows("SELECT port FROM (SELECT *, lag(port) OVER (ORDER BY at) FROM t) AS t WHERE port IS DISTINCT FROM lag ORDER BY at");
    assert_eq!(
        turns,
        [&pair.source_server, &pair.target_server, &pair.source_server]
            .map(|server| server.port.to_string())
    );
    drop((forward.wait(), back.wait()));
    pair.pgmi("drop --with-reverse").succeeded();
    assert_eq!(old.count("pg_replication_slots") + new.count("pg_replication_slots"), 0);
    moving.faults
}

#[test]
fn no_write_is_lost_only_one_server_takes_writes_and_one_command_brings_a_primary_back() {
    let mut pair = Pair::new("");
    let faults: u64 = seeds(3).map(|seed| check_seed(&mut pair, seed)).sum();
    eprintln!("{faults} faults");
}
