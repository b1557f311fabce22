//! Watches the source over an ordinary connection while the stream runs.
//!
//! It notices changes to the publications, which the stream does not carry. It also notices a
//! shutdown while the target is blocked and the stream is not being read; hanging up then lets the
//! source stop.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pgmi_wire::Lsn;

use super::info::WAL_END;
use super::published_tables::{PublishedTables, schema_memberships};
use crate::model::error::{Error, Result};
use crate::model::interrupt::{Interrupt, Task};
use crate::pg::Connection;
use crate::telemetry::Metrics;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Seen {
    /// The end of the source's WAL, and the source's clock then.
    wal_end: Option<(Lsn, i64)>,
    /// The source's clock at a moment up to which the target has everything.
    complete_at: Option<i64>,
    trouble: Option<Error>,
}

/// What the watcher has seen, for the other threads.
#[derive(Clone, Default)]
pub struct PublicationMonitor(Arc<Mutex<Seen>>);

impl PublicationMonitor {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the stream must end.
    pub fn check(&self) -> Result<()> {
        self.seen().trouble.take().map_or(Ok(()), Err)
    }

    /// Notes that the target has reached `position`, with the time of the last commit before it.
    /// Returns the source's clock at a moment up to which the target now has everything.
    pub fn record_position(&self, position: Lsn, commit_time: Option<i64>) -> Option<i64> {
        let mut seen = self.seen();
        let passed = seen.wal_end.filter(|(lsn, _)| *lsn <= position).map(|(_, time)| time);
        seen.complete_at = seen.complete_at.max(commit_time).max(passed);
        seen.complete_at
    }
}

pub fn watch_source(
    mut source: Connection,
    published: &PublishedTables,
    metrics: &Metrics,
    interrupt: &Interrupt,
) -> (PublicationMonitor, Task<()>) {
    let monitor = PublicationMonitor::default();
    let (shared, published, metrics) = (monitor.clone(), published.clone(), metrics.clone());
    let task = Task::spawn(interrupt, move |interrupt| {
        source.interrupt_by(&interrupt);
        let trouble = watch(source, published, &shared, &metrics, &interrupt).err();
        shared.seen().trouble = trouble;
        Ok(())
    });
    (monitor, task)
}

fn watch(
    mut connection: Connection,
    mut published: PublishedTables,
    monitor: &PublicationMonitor,
    metrics: &Metrics,
    interrupt: &Interrupt,
) -> Result<()> {
    interrupt.sleep(INTERVAL)?;
    // A digest of all that a listing reads, but for columns, whose changes come with the stream.
    connection.execute(&format!(
        "PREPARE look AS SELECT {WAL_END}, \
         (extract(epoch FROM clock_timestamp() - '2000-01-01 00:00+00') * 1e6)::int8, \
         (SELECT sum(hashtextextended(fact, 0)) FROM ( \
            SELECT concat(oid, ' ', xmin) FROM pg_publication UNION ALL \
            SELECT oid::text FROM pg_publication_rel UNION ALL \
            SELECT oid::text FROM {} s UNION ALL \
            SELECT concat(oid, nspname) FROM pg_namespace UNION ALL \
            SELECT concat(inhrelid, ' ', xmin) FROM pg_inherits UNION ALL \
            SELECT concat(oid, ' ', xmin) FROM pg_class \
            WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p') AS facts (fact))",
        schema_memberships(connection.major_version())
    ))?;
    let mut digest = String::new();
    loop {
        let look = connection.query("EXECUTE look")?;
        let (wal_end, now): (Lsn, i64) = (look.get(0)?, look.get(1)?);
        let position = Lsn(metrics.position.get());
        monitor.record_position(position, None);
        monitor.seen().wal_end = Some((wal_end, now));
        let complete_at = monitor.record_position(position, None).unwrap_or(now);
        metrics.lag_bytes.set(wal_end.0.saturating_sub(position.0));
        metrics.lag_seconds.set(now.saturating_sub(complete_at).max(0) as f64 / 1e6);
        if std::mem::replace(&mut digest, look.get(2)?) != digest {
            let current = PublishedTables::read(&mut connection, &published.arguments())?;
            if current.outdates(&published) {
                return Err(Error::Restart("the published tables changed".into()));
            }
            published = current;
        }
        interrupt.sleep(INTERVAL)?;
    }
}
