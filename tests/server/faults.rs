//! Every feature together: the move of a whole server under writes and DDL, its cutover and its rollback, with kills,
//! crashes and cuts at random moments.
//!
//! `PGMI_FAULTS` sets how many faults there are, and `PGMI_FIRST_SEED` which. `PGMI_PG_CONFIGS` lists the servers
//! that versions are drawn from.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use pgmi_harness::Link;
use rand::prelude::*;

use super::draw::{Features, draw};
use super::rig::Servers;
use super::whole::{Application, DATABASES};
use crate::support::*;

const FAULTS_PER_SEED: u64 = 20;
const FAULTS_PER_CUTOVER: u64 = 3;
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
    /// It ends before the servers.
    client: Option<Process>,
    links: [Link; 2],
    servers: Servers,
    features: Features,
    random: StdRng,
    fast_paths: BTreeSet<&'static str>,
}

impl Trial {
    fn take_client(&mut self) -> Process {
        let client = self.client.take().unwrap();
        let log = client.log();
        assert!(!log.contains("panicked"), "{log}");
        // A database that has stopped is tried again, which could hide a stop that no fault explains.
        assert_eq!(
            log.split_once("The other databases go on").map(|(before, _)| &before
                [before.floor_char_boundary(before.len().saturating_sub(1500))..]),
            None
        );
        self.fast_paths.extend(FAST_PATHS.iter().filter(|words| log.contains(**words)));
        client
    }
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
        self.pause(1800);
        let mut client = self.take_client();
        assert!(client.is_running(), "{}", client.output());
        match self.random.random_range(0..7) {
            side @ 0..2 => self.crash(side),
            link @ 2..4 => {
                eprintln!("  the link to server {} is cut", link - 2);
                self.links[link - 2].cut();
            }
            _ => {
                eprintln!("  migrate is killed");
                drop(client);
                client = self.features.migrate(&self.servers);
            }
        }
        self.client = Some(client);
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

fn check_seed(seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let (features, servers, links) = draw(&mut random);
    let client = Some(features.migrate(&servers));
    let mut trial = Trial { client, links, servers, features, random, fast_paths: BTreeSet::new() };
    let counter = Arc::default();
    let commands: &[&str] = match trial.servers.pair.major() {
        14.. => &["cutover --fence --reverse", "rollback"],
        _ => &["cutover --fence"],
    };
    for (from, command) in commands.iter().enumerate() {
        let application =
            Application::start(trial.servers.both()[from], &counter, Duration::from_millis(400));
        let load = trial.features.start_load(&trial.servers, from);
        for number in 0..FAULTS_PER_SEED / commands.len() as u64 - FAULTS_PER_CUTOVER {
            if from == 0 {
                trial.features.alter_excludable(&trial.servers, number as u32);
            }
            trial.cause_fault();
        }
        application.stop_migrations();
        wait("every database to stream", || {
            trial.servers.pgmi("status --check --max-lag 10s").code == Some(0)
        });
        trial.hand_over(command, from, FAULTS_PER_CUTOVER);
        let primary = trial.servers.both()[1 - from];
        application.assert_all_on(primary);
        load.assert_all_in(&Db::on(primary, "shop"), "ledger");
    }
    trial.take_client().wait().succeeded();
    eprintln!("  the log shows {:?}", trial.fast_paths);
    let Trial { servers, features, fast_paths, .. } = &trial;
    assert!(!features.prefetches || fast_paths.contains(FAST_PATHS[0]));
    assert!(
        features.round_trip_to_target.is_zero()
            || features.apply_jobs > 1
            || fast_paths.contains(FAST_PATHS[2])
    );
    servers.pgmi("drop").succeeded();
    servers.assert_clean(Some(commands.len() - 1));
    if commands.len() == 1 {
        servers.pgmi("cutover --abort").succeeded();
    }
    features.assert_and_remove_excluded(servers);
    servers.assert_same_dumps();
    servers.pair.assert_no_crash();
}

#[test]
fn all_features_together_end_equal_whatever_is_killed() {
    let (faults, first) = (setting("PGMI_FAULTS", FAULTS_PER_SEED), setting("PGMI_FIRST_SEED", 0));
    let seeds = first..first + faults.div_ceil(FAULTS_PER_SEED);
    let has_failed = |&seed: &u64| {
        eprintln!("seed {seed}");
        std::panic::catch_unwind(|| check_seed(seed)).is_err()
    };
    assert_eq!(
        seeds.filter(has_failed).collect::<Vec<_>>(),
        [0; 0],
        "PGMI_FIRST_SEED draws such a seed again"
    );
}
