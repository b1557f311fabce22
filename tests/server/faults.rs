//! The move of a whole server and its rollback, with kills and crashes at random moments.

use std::sync::Arc;
use std::time::Duration;

use rand::prelude::*;

use super::rig::Servers;
use super::whole::{Application, DATABASES, three_databases};
use crate::support::*;

const MIGRATE: &str = "migrate --all-databases";
const CUTOVER_POINTS: [&str; 9] = [
    "preparing",
    "reverse-slot",
    "prepared",
    "fenced",
    "drained",
    "finishing",
    "committing",
    "decided",
    "finished",
];

struct Trial {
    servers: Servers,
    random: StdRng,
    client: Option<Process>,
}

impl Trial {
    fn pause(&mut self, most_milliseconds: u64) {
        std::thread::sleep(Duration::from_millis(self.random.random_range(10..most_milliseconds)));
    }

    fn crash(&mut self, side: usize) {
        eprintln!("  server {side} crashes");
        let pair = &mut self.servers.pair;
        let server = if side == 0 { &mut pair.source_server } else { &mut pair.target_server };
        server.crash().unwrap();
        server.resume().unwrap();
    }

    fn cause_fault(&mut self) {
        self.pause(1200);
        if let Some(client) = self.client.take_if(|client| !client.is_running()) {
            client.wait().succeeded();
        }
        match self.random.random_range(0..4) {
            side @ 0..2 => self.crash(side),
            _ => {
                eprintln!("  migrate is killed");
                self.client = None;
            }
        }
        self.client.get_or_insert_with(|| self.servers.spawn(MIGRATE));
    }

    /// Demands that no database has finished unless the move is decided, and that none takes writes on the former
    /// primary if it is. Returns whether it is.
    fn assert_one_side(&self, from: usize) -> bool {
        let to = Db::on(self.servers.both()[1 - from], "postgres");
        let slot = ["s", "s_reverse"][from];
        let is_decided = to
            .value(&format!("SELECT outcome IS NOT NULL FROM pgmi.move WHERE slot = '{slot}'"))
            == "t";
        let writable = &self.servers.takes_writes(&DATABASES)[from];
        assert!(
            !is_decided || writable == &[false; 3],
            "it is decided, and the former primary takes writes: {writable:?}"
        );
        let finished = DATABASES.map(|name| {
            Db::on(self.servers.both()[1 - from], name)
                .count("pgmi.subscription WHERE cutover = 'finished'")
        });
        let is_still_decided = to
            .value(&format!("SELECT outcome IS NOT NULL FROM pgmi.move WHERE slot = '{slot}'"))
            == "t";
        assert!(
            is_still_decided || finished == [0; 3],
            "it is not decided, and databases have finished: {finished:?}"
        );
        is_decided
    }

    /// Tries the command with a fault each time, and then until it succeeds.
    fn hand_over(&mut self, command: &str, from: usize, faults: u64) {
        let abort = format!("{} --abort", command.split(' ').next().unwrap());
        for _ in 0..faults {
            let kind = self.random.random_range(0..6);
            let point = CUTOVER_POINTS[self.random.random_range(0..CUTOVER_POINTS.len())];
            // Most attempts must stop short of the decision, or no faults would be left for the rest.
            let point = if ["decided", "finished"].contains(&point) && self.random.random_bool(0.6)
            {
                "committing"
            } else {
                point
            };
            eprintln!("  {command}: fault {kind} at {point}");
            let action = if kind < 2 { "return(stop)" } else { "return" };
            let mut attempt =
                self.servers.spawn_failing(&format!("cutover-{point}=1*{action}"), command);
            if kind == 5 {
                self.pause(2500);
            } else {
                let status = format!("/proc/{}/status", attempt.pid());
                wait("the attempt to reach its fault", || {
                    !attempt.is_running()
                        || std::fs::read_to_string(&status)
                            .is_ok_and(|text| text.contains("T (stopped)"))
                });
            }
            if kind < 2 && attempt.is_running() {
                self.crash(kind);
                attempt.signal(rustix::process::Signal::CONT);
                attempt.wait();
            } else {
                drop(attempt);
            }
            if !self.assert_one_side(from)
                && self.random.random_bool(0.5)
                && self.servers.pgmi(&abort).code == Some(0)
            {
                assert_eq!(self.servers.takes_writes(&DATABASES)[from], [true; 3]);
            }
        }
        // A table may still be copied again, or DDL be on its way.
        let failures: Vec<Output> = (0..4)
            .map(|_| self.servers.pgmi(command))
            .take_while(|output| output.code != Some(0))
            .collect();
        failures.iter().for_each(|output| eprintln!("  {command} has failed:\n{}", output.stderr));
        assert!(failures.len() < 4);
        assert!(self.assert_one_side(from));
    }
}

#[test]
fn a_move_and_its_rollback_end_equal_whatever_is_killed() {
    let faults = setting("PGMI_FAULTS", 12);
    for seed in seeds(1) {
        // Their own settings keep the servers from other tests.
        let servers = three_databases("work_mem = 5MB", "work_mem = 5MB");
        let client = Some(servers.spawn(MIGRATE));
        let mut trial = Trial { servers, random: StdRng::seed_from_u64(seed), client };
        let counter = Arc::default();
        let commands: &[&str] = match trial.servers.pair.major() {
            14.. => &["cutover --fence --reverse", "rollback"],
            _ => &["cutover --fence"],
        };
        for (from, command) in commands.iter().enumerate() {
            let application = Application::start(
                trial.servers.both()[from],
                &counter,
                Duration::from_millis(400),
            );
            (0..faults / 4).for_each(|_| trial.cause_fault());
            application.stop_migrations();
            wait("every database to stream", || {
                trial.servers.pgmi("status --check --max-lag 10s").code == Some(0)
            });
            trial.hand_over(command, from, faults / 4);
            application.assert_all_on(trial.servers.both()[1 - from]);
        }
        trial.client.take().unwrap().wait().succeeded();
        trial.servers.pgmi("drop").succeeded();
        trial.servers.assert_clean(Some(commands.len() - 1));
        trial.servers.assert_same_dumps();
    }
}
