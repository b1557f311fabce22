//! CPU time and peak memory of the servers and the client, from /proc.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// /proc counts time in hundredths of a second on every Linux.
const TICKS_PER_SECOND: f64 = 100.0;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(25);

/// The fields of a process's stat file, from its state on.
fn stat(pid: &str) -> Vec<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let fields = text.rsplit_once(") ").map_or("", |(_, fields)| fields);
    fields.split(' ').map(|field| field.parse().unwrap_or(0)).collect()
}

fn children(parent: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: Vec<String> = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    if !lists.is_empty() || parent == 0 {
        return lists.join(" ").split_whitespace().map(str::to_owned).collect();
    }
    let all = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = all.map(|entry| entry.file_name().to_string_lossy().into_owned());
    pids.filter(|pid| pid.starts_with(char::is_numeric) && stat(pid).get(1) == Some(&parent.into()))
        .collect()
}

fn seconds(pid: &str, fields: std::ops::Range<usize>) -> f64 {
    stat(pid).get(fields).map_or(0, |ticks| ticks.iter().sum::<u64>()) as f64 / TICKS_PER_SECOND
}

/// CPU seconds of a server: its postmaster, its live children and those that have ended.
pub fn server_seconds(postmaster: u32) -> f64 {
    children(postmaster)
        .iter()
        .chain([&postmaster.to_string()])
        .map(|pid| seconds(pid, 11..15))
        .sum()
}

/// CPU seconds of the clients that this process has waited for.
pub fn ended_client_seconds() -> f64 {
    seconds("self", 13..15)
}

fn megabytes(pid: &str, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default();
    line.split_whitespace().next().and_then(|kb| kb.parse::<f64>().ok()).unwrap_or(0.0) * 1024.0
        / 1e6
}

/// Samples the largest private memory of any one backend on each server, and the peak of the client or
/// of a relay that it has started.
pub struct MemoryWatch {
    client: Arc<AtomicU32>,
    is_done: Arc<AtomicBool>,
    thread: JoinHandle<[f64; 3]>,
}

impl MemoryWatch {
    pub fn start(postmasters: [Option<u32>; 2]) -> Self {
        let (client, is_done) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicBool::new(false)));
        let (pid, stop) = (client.clone(), is_done.clone());
        let thread = thread::spawn(move || {
            let mut peaks = [0.0f64; 3];
            while !stop.load(Relaxed) {
                for (peak, postmaster) in peaks.iter_mut().zip(postmasters) {
                    let backends = postmaster.map(children).unwrap_or_default();
                    *peak =
                        backends.iter().map(|pid| megabytes(pid, "RssAnon:")).fold(*peak, f64::max);
                }
                let client = pid.load(Relaxed);
                for process in children(client).into_iter().chain([client.to_string()]) {
                    peaks[2] = peaks[2].max(megabytes(&process, "VmHWM:"));
                }
                thread::sleep(SAMPLE_INTERVAL);
            }
            peaks
        });
        Self { client, is_done, thread }
    }

    pub fn add_client(&self, pid: u32) {
        self.client.store(pid, Relaxed);
    }

    /// Megabytes of the source, the target and the client; `None` for one that was never seen.
    pub fn finish(self) -> [Option<f64>; 3] {
        self.is_done.store(true, Relaxed);
        self.thread.join().unwrap_or_default().map(|peak| (peak > 0.0).then_some(peak))
    }
}
