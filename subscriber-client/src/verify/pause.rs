//! Pausing apply at exactly the commits that a new snapshot of the source sees.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;
use pgmi_wire::Lsn;

use crate::pg::{Connection, Endpoints, Task};
use crate::source::slot::{self, Creation};
use crate::source::{ReplicationConnection, Snapshot, SourceInfo};
use crate::store::pause::{self, Pause};
use crate::store::{SubscriptionRow, prepared};

const SLOT_PREFIX: &str = "pgmi_verify";
/// The target ends the session that has asked for a pause, and so the pause, after this much silence.
const MAX_SILENCE: Duration = Duration::from_millis(1500);
/// Distant servers get longer, since this process has other things to ask them in between.
const ROUND_TRIPS_OF_SILENCE: u32 = 30;
/// How far apply stays behind the source while the snapshot may come at any moment.
const MARGIN: Duration = Duration::from_secs(1);

/// Someone who waits for apply to do something.
pub trait Waiter {
    fn wait_until(&mut self, what: &str, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()>;

    /// How long to wait for a transaction that is open on the source. `None` is for good.
    fn max_wait(&self) -> Option<Duration> {
        None
    }

    /// Called when apply has reached a point for a comparison, just before it may go on.
    fn before_release(&mut self) {}
}

/// The pause may end early, so whoever relies on it must ask `is_at` on their own connection.
pub struct PausedStream {
    pub snapshot: Snapshot,
    /// How long the pause lasts if this process falls silent.
    pub max_silence: Duration,
    control: Connection,
    exporter: ReplicationConnection,
    slot: String,
}

impl PausedStream {
    pub fn at_new_snapshot(
        endpoints: &Endpoints,
        source: &mut Connection,
        waiter: &mut dyn Waiter,
    ) -> Result<Self> {
        let name = &endpoints.slot;
        let info = SourceInfo::read(source, &endpoints.slot)?;
        let mut exporter = ReplicationConnection::open(&endpoints.source)?;
        let mut control = endpoints.target.connect()?;
        let max_silence = MAX_SILENCE.max(
            (control.measure_distance()? + source.measure_distance()?) * ROUND_TRIPS_OF_SILENCE,
        );
        control.execute(&format!(
            "SET synchronous_commit = off; SET idle_session_timeout = {}",
            max_silence.as_millis()
        ))?;
        pause::request(&mut control, name, Pause(info.wal_end))?;
        waiter.wait_until("pause", &mut || pause::is_seen(&mut control, name))?;

        // The slot waits for the source's open transactions, and apply follows the source meanwhile.
        let mut creation = Creation::of(&exporter, waiter.max_wait());
        let plugin = info.plugin();
        let creating = Task::spawn(endpoints.interrupt(), move |own| {
            exporter.interrupt_by(&own);
            Ok((slot::temporary_snapshot(&mut exporter, plugin, SLOT_PREFIX)?, exporter))
        });
        let mut limit = Limit { lsn: info.wal_end, samples: VecDeque::new() };
        while let Some(seen) = creation.watch(source, &creating)? {
            let lsn = limit.after(Instant::now(), seen.wal_end, seen.is_blocked);
            pause::request(&mut control, name, Pause(lsn))?;
        }
        let (snapshot, exporter) = creating.join()?;

        pause::request(&mut control, name, Pause(snapshot.lsn))?;
        waiter.wait_until("reach the snapshot", &mut || {
            let state = SubscriptionRow::require(&mut control, name)?;
            Ok(state.applied_lsn >= snapshot.lsn
                && prepared::are_settled(&mut control, &state.prepared)?)
        })?;
        Ok(Self { snapshot, max_silence, control, exporter, slot: name.clone() })
    }

    /// Whether this connection to the target sees no change that the snapshot does not.
    pub fn is_at(&self, target: &mut Connection) -> Result<bool> {
        Ok(SubscriptionRow::require(target, &self.slot)?.last_change_lsn <= Some(self.snapshot.lsn))
    }

    /// The snapshot can be imported for as long as the returned connection lasts.
    pub fn release(mut self) -> (Snapshot, ReplicationConnection) {
        // If this fails, the session has ended, and the pause with it.
        let _ = pause::release(&mut self.control, &self.slot);
        (self.snapshot, self.exporter)
    }
}

/// How far apply may go while the slot is being created.
struct Limit {
    lsn: Lsn,
    samples: VecDeque<(Instant, Lsn)>,
}

impl Limit {
    /// A slot that waits for a transaction gets its snapshot after the present end of the WAL. Otherwise that
    /// is only likely, so apply keeps a margin.
    fn after(&mut self, now: Instant, wal_end: Lsn, is_blocked: bool) -> Lsn {
        self.samples.push_back((now, wal_end));
        while let Some((_, lsn)) =
            self.samples.pop_front_if(|(then, _)| is_blocked || now - *then >= MARGIN)
        {
            self.lsn = self.lsn.max(lsn);
        }
        self.lsn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apply_follows_a_blocked_slot_at_once_and_another_at_a_distance() {
        let began = Instant::now();
        let mut limit = Limit { lsn: Lsn(1), samples: VecDeque::new() };
        for (millis, wal_end, is_blocked, expected) in [
            (0, 10, false, 1),
            (500, 20, false, 1),
            (1000, 30, false, 10),
            (1100, 40, true, 40),
            (1600, 50, false, 40),
            (2700, 60, false, 50),
        ] {
            let now = began + Duration::from_millis(millis);
            assert_eq!(limit.after(now, Lsn(wal_end), is_blocked), Lsn(expected), "at {millis}");
        }
    }
}
