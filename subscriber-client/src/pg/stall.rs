//! Finding out why a server is silent, by asking it over a second connection.
//!
//! Long work and lock waits are both normal, so no timeout can tell them from a dead link. But a
//! backend that waits for us while we wait for it can only mean the link.
//!
//! A slow link looks the same while a large message crosses it, since a tunnel may have taken all of that from us at once.
//! So the second connection times an upload of its own, and the silent one gets the time that its bytes need at that speed.

use std::time::{Duration, Instant};

use pgmi_core::model::error::Side;
use pgmi_core::model::sql;
use serde::Deserialize;

const FIRST_PROBE: Duration = Duration::from_secs(2);
const BETWEEN_PROBES: Duration = Duration::from_secs(4);

const PROBES_TO_GIVE_UP: u32 = 3;

/// The buffers on the way to a server hold no more than this.
const MOST_IN_FLIGHT: usize = 16 << 20;
const TIMED_BYTES: usize = 256 << 10;
/// The link may have been faster for the timed upload than it is on average.
const PATIENCE_FACTOR: f64 = 4.0;

#[derive(Deserialize, PartialEq)]
pub(super) struct Backend {
    waits_for_client: bool,
    copied_bytes: Option<i64>,
    blockers: Vec<i32>,
}

/// One stretch of silence.
pub(super) struct Stall {
    next_probe: Instant,
    last_seen: Option<Backend>,
    unchanged_probes: u32,
    /// When the bytes that were on their way must have arrived, once the link has been timed.
    arrival: Option<Instant>,
}

impl Stall {
    pub fn new() -> Self {
        Self {
            next_probe: Instant::now() + FIRST_PROBE,
            last_seen: None,
            unchanged_probes: 0,
            arrival: None,
        }
    }

    pub const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

    /// The query for the `Backend` with the process id `$1`.
    pub fn probe(waits_for_worker: &str) -> String {
        format!(
            "SELECT coalesce(wait_event IN ('ClientRead', 'ClientWrite'), false) AND NOT {waits_for_worker} AS waits_for_client, \
             bytes_processed AS copied_bytes, pg_catalog.pg_blocking_pids(pid) AS blockers \
             FROM pg_catalog.pg_stat_activity LEFT JOIN pg_catalog.pg_stat_progress_copy USING (pid) WHERE pid = $1::int4"
        )
    }

    /// Whether `sent_bytes` could still be on their way to a backend that waits for us. `time_upload` sends some bytes.
    pub fn may_be_slow(
        &mut self,
        sent_bytes: usize,
        time_upload: impl FnOnce(usize) -> Duration,
    ) -> bool {
        if self.last_seen.is_none() || sent_bytes == 0 {
            return false;
        }
        let arrival = self.arrival.get_or_insert_with(|| {
            let began = Instant::now();
            let timed_bytes = sent_bytes.min(TIMED_BYTES);
            let factor = sent_bytes.min(MOST_IN_FLIGHT) as f64 / timed_bytes as f64;
            began + time_upload(timed_bytes).mul_f64(factor * PATIENCE_FACTOR)
        });
        Instant::now() < *arrival
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next_probe
    }

    pub fn wait_again(&mut self) {
        self.next_probe = Instant::now() + BETWEEN_PROBES;
    }

    /// Takes the answer to a probe, which is `None` if the backend is gone.
    pub fn is_cut_off(&mut self, backend: Option<Backend>, side: Side) -> bool {
        let has_changed = backend != self.last_seen;
        if let Some(Backend { blockers, .. }) = &backend
            && has_changed
            && !blockers.is_empty()
        {
            log::warn!(
                "waiting on the {} for the transaction of process {} to end",
                side,
                sql::list(blockers)
            );
        }
        let is_cut_off = backend.as_ref().is_none_or(|backend| backend.waits_for_client);
        self.unchanged_probes = if has_changed { 0 } else { self.unchanged_probes } + 1;
        self.last_seen = backend;
        self.arrival = self.arrival.filter(|_| !has_changed);
        is_cut_off && self.unchanged_probes >= PROBES_TO_GIVE_UP
    }
}
