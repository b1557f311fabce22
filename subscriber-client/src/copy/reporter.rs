//! The thread that measures the queue, and stores each table's progress for `pgmi status`.

use std::time::{Duration, Instant};

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::progress::SyncProgress;
use rustc_hash::FxHashMap;

use super::attempt::SyncSetup;
use crate::store::{queue, table_sync};
use crate::telemetry::Moment;

const INTERVAL: Duration = Duration::from_millis(500);
/// A long queue takes time to measure, so this many times as long pass before the next time.
const REST_FACTOR: u32 = 20;

/// Ends only with an error.
pub fn run(setup: &SyncSetup) -> Result<()> {
    setup.interrupt().sleep(INTERVAL)?;
    let mut control = setup.target_session.connect()?;
    let meters = &setup.metrics.syncs;
    let mut stored: FxHashMap<SourceOid, SyncProgress> = FxHashMap::default();
    let mut next_measurement = Instant::now();
    loop {
        let began = Instant::now();
        if began >= next_measurement {
            let backlogs = queue::backlogs(&mut control, setup.slot())?;
            let oldest = backlogs
                .values()
                .map(|backlog| Moment { lsn: backlog.lsn, time: backlog.time })
                .min();
            meters
                .set_queue(oldest, |table| backlogs.get(&table).map_or(0, |backlog| backlog.bytes));
            next_measurement = began + began.elapsed() * REST_FACTOR;
        }
        let now = meters.each().into_iter().map(|(table, _, progress)| (table, progress));
        let changed: Vec<(SourceOid, SyncProgress)> =
            now.filter(|(table, progress)| stored.get(table) != Some(progress)).collect();
        if !changed.is_empty() {
            let written = table_sync::store_progress(&mut control, setup.slot(), &changed)?;
            stored.extend(
                changed.into_iter().filter(|(table, _)| written.binary_search(table).is_ok()),
            );
        }
        setup.interrupt().sleep(INTERVAL)?;
    }
}
