//! The thread that takes tables which have their rows: it builds their indexes, and applies their queue
//! until little is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use rustc_hash::FxHashMap;

use super::attempt::{Attempt, CaughtUp, Shared, SyncSetup};
use super::reset;
use crate::apply::{CatchUp, NeedsText, RelationMap};
use crate::model::ddl::Stage;
use crate::model::error::{Error, ErrorKind, Result, SqlState};
use crate::model::gap::NeedsCopy;
use crate::model::interrupt::TICK;
use crate::model::oid::SourceOid;
use crate::model::options::StreamOptions;
use crate::model::progress::SyncPhase;
use crate::model::sql;
use crate::model::table::{CopyMethod, TableRecord, TableState};
use crate::pg::Connection;
use crate::pg::settings::{self, Scope};
use crate::schema::execute;
use crate::source;
use crate::store::table_sync::{self, TableSync};
use crate::store::{Subscription, deferred, queue};
use crate::target::{Catalog, Writer, replacement};
use crate::telemetry::failpoint::crash_point;

/// The stream waits while the rest is applied, so the last pass here must be as short as this.
const SHORT_PASS: Duration = Duration::from_millis(200);
/// After this much has been applied, the queue is vacuumed.
const VACUUM_BYTES: usize = 8 << 20;
/// Tables up to this size share their round trips and transactions, this many at a time.
const SMALL_BYTES: u64 = 1 << 20;
const SMALL_TABLES_AT_ONCE: usize = 100;

struct Finisher<'a> {
    setup: &'a SyncSetup,
    relations: RelationMap,
    writer: Option<Writer>,
}

/// It fails only if its connections do. Any other error is the table's own.
pub fn run(
    setup: &SyncSetup,
    shared: &Shared,
    source_major: i32,
    attempts: &Receiver<Arc<Attempt>>,
) -> Result<()> {
    let (control, catalog) = (setup.target_session.connect()?, Catalog::new(source_major));
    let relations = RelationMap::new(
        control,
        catalog,
        &setup.source,
        &StreamOptions::default(),
        &setup.options.subscription,
    );
    let mut finisher = Finisher { setup, relations, writer: None };
    loop {
        setup.interrupt().check()?;
        let attempt = match attempts.recv_timeout(TICK) {
            Ok(attempt) => attempt,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        let mut taken = vec![attempt];
        while taken.len() < SMALL_TABLES_AT_ONCE && taken.last().is_some_and(|last| is_small(last))
        {
            let Ok(next) = attempts.try_recv() else { break };
            taken.push(next);
        }
        if setup.options.subscription.ddl {
            finisher.wait_for_ddl_on_types(&taken, shared)?;
        }
        // Whatever fails for the small tables together is met again by the one that it concerns.
        let mut finished = match finisher.finish_small(&taken) {
            Err(error) if finisher.recover().is_err() => return Err(error),
            outcome => outcome.unwrap_or_default(),
        };
        for attempt in taken {
            let outcome = match finished.remove(&attempt.oid()) {
                Some(sync) => Ok(caught_up(&attempt, sync)),
                None => finisher.finish(&attempt),
            };
            match outcome {
                Err(error) if finisher.recover().is_err() => return Err(error),
                outcome => attempt.end(outcome),
            }
        }
    }
}

fn is_small(attempt: &Attempt) -> bool {
    attempt.meter.progress().estimated_bytes <= SMALL_BYTES
}

fn caught_up(attempt: &Attempt, sync: TableSync) -> CaughtUp {
    let rows = attempt.meter.progress().rows;
    CaughtUp { snapshot_lsn: sync.snapshot_lsn, source: sync.source, rows }
}

/// ANALYZE computes the expressions of indexes.
fn analyze(tables: &[&Attempt], control: &mut Connection) -> Result<()> {
    let names = sql::list(tables.iter().map(|attempt| attempt.target_name.quoted()));
    control
        .execute(&format!("{}; ANALYZE {names}", settings::user_settings(Scope::Transaction)))
        .map(drop)
}

impl Finisher<'_> {
    /// The source sends a value by its type as that is now, and not as it was at the snapshot. So the stream has to pass
    /// the time of the reading while the table is still being copied, for DDL on the type to start the copy again.
    fn wait_for_ddl_on_types(&mut self, attempts: &[Arc<Attempt>], shared: &Shared) -> Result<()> {
        let is_concerned = |attempt: &Arc<Attempt>| {
            let columns = attempt.record.source.columns.iter().flatten();
            attempt.check().is_ok()
                && columns.into_iter().any(|column| column.type_version.is_some())
        };
        if !attempts.iter().any(is_concerned) {
            return Ok(());
        }
        let mark = source::mark(&mut self.setup.source.connect()?)?;
        shared.latest_snapshot.fetch_max(mark.0, SeqCst);
        // DDL that concerns one table waits until its attempt has ended.
        while Subscription::require(&mut self.relations.control, self.setup.slot())?.applied_lsn
            < mark
        {
            if attempts.iter().any(|attempt| attempt.check().is_err()) {
                Attempt::end_all(
                    attempts,
                    &Error::concurrent_ddl("DDL has come during its copy".into()),
                );
                attempts.iter().for_each(|attempt| attempt.is_cancelled.store(true, SeqCst));
                break;
            }
            self.setup.interrupt().sleep(TICK)?;
        }
        Ok(())
    }

    fn recover(&mut self) -> Result<()> {
        self.writer.iter_mut().try_for_each(Writer::roll_back)?;
        self.relations.control.execute("SELECT").map(drop)
    }

    /// Returns those of the small tables that have nothing in the queue, and so are finished.
    fn finish_small(
        &mut self,
        attempts: &[Arc<Attempt>],
    ) -> Result<FxHashMap<SourceOid, TableSync>> {
        let (slot, control) = (self.setup.slot(), &mut self.relations.control);
        let mut small: Vec<&Attempt> = attempts.iter().map(Arc::as_ref).collect();
        small.retain(|attempt| is_small(attempt) && attempt.check().is_ok());
        if small.len() < 2 {
            return Ok(FxHashMap::default());
        }
        let oids: Vec<SourceOid> = small.iter().map(|attempt| attempt.oid()).collect();
        let mut syncs = table_sync::load(control, slot, &oids)?;
        let oids: Vec<SourceOid> = syncs.keys().copied().collect();
        small.iter().for_each(|attempt| attempt.meter.set_phase(SyncPhase::BuildingIndexes));
        let scripts = deferred::pending_for_copied(control, slot, &oids)?;
        execute::run_these(control, slot, &scripts)?;
        analyze(&small, control)?;
        crash_point("after-build-indexes");
        queue::tables_in(control, slot, &oids)?.iter().for_each(|oid| drop(syncs.remove(oid)));
        Ok(syncs)
    }

    fn finish(&mut self, attempt: &Attempt) -> Result<CaughtUp> {
        let (slot, oid) = (self.setup.slot(), attempt.oid());
        attempt.check()?;
        // If it is gone, `resync` has asked for a new copy.
        let sync = table_sync::load(&mut self.relations.control, slot, &[oid])?.remove(&oid);
        let sync = sync.ok_or_else(Error::interrupted)?;
        attempt.meter.set_phase(SyncPhase::BuildingIndexes);
        self.build_indexes(attempt)?;
        crash_point("after-build-indexes");
        attempt.meter.set_phase(SyncPhase::CatchingUp);
        let control = &mut self.relations.control;
        if !queue::tables_in(control, slot, &[oid])?.is_empty() {
            let record = TableRecord {
                state: TableState::copied_at(sync.snapshot_lsn),
                ..attempt.record.clone()
            };
            let names = [(attempt.target, attempt.target_name.clone())].into_iter().collect();
            self.relations.forget();
            self.relations.set_tables(&[record], &names);
            self.catch_up(attempt)?;
        }
        Ok(caught_up(attempt, sync))
    }

    fn build_indexes(&mut self, attempt: &Attempt) -> Result<()> {
        let (slot, oid) = (self.setup.slot(), attempt.oid());
        let RelationMap { control, catalog, .. } = &mut self.relations;
        match execute::run(control, slot, Stage::DroppedIndex(oid)) {
            // Only an empty table can get the index back, which the user may then drop.
            Err(error) if error.sqlstate() == Some(SqlState::UNIQUE_VIOLATION) => {
                if let Some(table) = catalog.find(control, attempt.target)?
                    && attempt.method() == CopyMethod::Reload
                    && replacement::may_empty(&attempt.record, &table, slot, control)?
                {
                    table_sync::forget(control, slot, &[oid])?;
                    reset::empty(&[table], self.setup)?;
                    execute::run(control, slot, Stage::DroppedIndex(oid))?;
                }
                return Err(error.with_hint(
                    "correct the source's rows, or drop that index on the target, and run again",
                ));
            }
            outcome => outcome?,
        };
        execute::run(control, slot, Stage::TableCopied(oid))?;
        analyze(&[attempt], control)
    }

    fn catch_up(&mut self, attempt: &Attempt) -> Result<()> {
        let SyncSetup { target_session, encoding, options, spool_dir, metrics, .. } = self.setup;
        let (slot, oid) = (self.setup.slot(), attempt.oid());
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(Writer::connect(target_session, encoding)?),
        };
        let mut catch_up =
            CatchUp::new(slot, oid, options.subscription.on_conflict, spool_dir, metrics);
        let (mut last_bytes, mut unvacuumed_bytes) = (usize::MAX, 0);
        loop {
            attempt.check()?;
            let began = Instant::now();
            let pass = match catch_up.apply_next(&mut self.relations, writer) {
                Err(error)
                    if error.is_caused_by::<NeedsText>() || error.is_caused_by::<NeedsCopy>() =>
                {
                    table_sync::forget(&mut self.relations.control, slot, &[oid])?;
                    return Err(error.into_kind(ErrorKind::ConcurrentDdl));
                }
                pass => pass?,
            };
            unvacuumed_bytes += pass.bytes;
            let is_gaining = pass.bytes < std::mem::replace(&mut last_bytes, pass.bytes);
            if pass.may_have_more || is_gaining && began.elapsed() > SHORT_PASS {
                continue;
            }
            if std::mem::take(&mut unvacuumed_bytes) < VACUUM_BYTES {
                return Ok(());
            }
            queue::vacuum(&mut self.relations.control)?;
        }
    }
}
