//! Kills, crashes and cuts.

use std::time::Duration;

use rand::prelude::*;

use super::Migration;
use crate::random::crash_points::SYNC_POINTS;

const APPLY_POINTS: [&str; 8] = [
    "after-receive",
    "before-commit",
    "after-commit",
    "before-acknowledge",
    "after-prepare",
    "after-commit-prepared",
    "after-ddl",
    "after-replay-ddl",
];
const CUTOVER_POINTS: [&str; 7] = [
    "cutover-preparing",
    "cutover-reverse-slot",
    "cutover-prepared",
    "cutover-fenced",
    "cutover-drained",
    "cutover-finishing",
    "cutover-finished",
];

impl Migration {
    pub(super) fn pause(&mut self, most_milliseconds: u64) {
        std::thread::sleep(Duration::from_millis(self.random.random_range(20..most_milliseconds)));
    }

    pub(super) fn cause_fault(&mut self) {
        if self.counter > 4 && self.long_transaction.is_none() && self.random.random_bool(0.4) {
            self.settle();
        }
        self.pause(600);
        assert!(self.client.as_mut().unwrap().is_running());
        match self.random.random_range(0..7) {
            fault @ 0..4 => self.fail_server(fault),
            fault => {
                eprintln!("  the client is killed");
                self.client = None;
                if fault > 4 {
                    let point = [&APPLY_POINTS[..], &SYNC_POINTS]
                        .concat()
                        .choose(&mut self.random)
                        .copied();
                    let arguments = self.run_arguments();
                    let mut doomed = self.spawn(&arguments, point);
                    self.pause(1200);
                    if !doomed.is_running() {
                        assert_eq!(doomed.wait().code, None);
                    }
                }
                self.start_client();
            }
        }
    }

    fn fail_server(&mut self, fault: usize) {
        eprintln!(
            "  the {} server {}",
            ["old", "new"][fault % 2],
            ["is cut off", "crashes"][fault / 2]
        );
        if fault < 2 {
            return self.links[fault].cut();
        }
        let server =
            if fault == 2 { &mut self.pair.source_server } else { &mut self.pair.target_server };
        server.crash().unwrap();
        server.resume().unwrap();
    }

    /// The cutover may finish all the same. If not, it is sometimes undone.
    pub(super) fn disturb_cutover(&mut self, arguments: &str) {
        let point = CUTOVER_POINTS
            .choose(&mut self.random)
            .copied()
            .filter(|_| self.random.random_bool(0.6));
        eprintln!("  a cutover dies at {point:?}");
        let cutover = self.spawn(arguments, point);
        if point.is_none() {
            self.pause(2000);
            let fault = self.random.random_range(0..4);
            self.fail_server(fault);
        }
        let output = cutover.wait();
        assert!(
            !output.mentions("DIFFERENT") && matches!(output.code, None | Some(0 | 1)),
            "{output:?}"
        );
        if self.random.random_bool(0.3) {
            let output = self.spawn("cutover --abort", None).wait();
            assert!(output.code == Some(0) || output.mentions("has finished"), "{output:?}");
        }
    }
}
