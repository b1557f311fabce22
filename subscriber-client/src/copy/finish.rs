//! The thread that takes tables which have their rows: it builds their indexes, and applies their queue
//! until little is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, ErrorKind, Remedy, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::progress::SyncPhase;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql;
use pgmi_core::tables::{CaughtUp, CopyMethod, TableEvent, TableRegistry};
use rustc_hash::FxHashMap;

use super::attempt::{Attempt, Shared, SyncSetup};
use super::reset;
use crate::apply::{CatchUp, PassOutcome, RelationMap};
use crate::pg::{Connection, TICK};
use crate::schema::execute;
use crate::source;
use crate::store::table_sync::{self, TableSync};
use crate::store::{deferred, queue};
use crate::target::{Catalog, Writer, replacement};
use crate::telemetry::crash_point;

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
    source: Capabilities,
    attempts: &Receiver<Arc<Attempt>>,
) -> Result<()> {
    let control = setup.target_session.connect()?;
    let catalog = Catalog::new(source);
    let relations = RelationMap::new(control, catalog, &setup.source);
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
        let is_any_cancelled = || attempts.iter().any(|attempt| attempt.check().is_err());
        if !self.setup.wait_for_stream(mark, self.relations.connection(), is_any_cancelled)? {
            Attempt::end_all(
                attempts,
                &Error::concurrent_ddl("DDL has come during its copy".into()),
            );
            attempts.iter().for_each(|attempt| attempt.cancel());
        }
        Ok(())
    }

    fn recover(&mut self) -> Result<()> {
        self.writer.iter_mut().try_for_each(Writer::roll_back)?;
        self.relations.connection().execute("SELECT").map(drop)
    }

    /// Returns those of the small tables that have nothing in the queue, and so are finished.
    fn finish_small(
        &mut self,
        attempts: &[Arc<Attempt>],
    ) -> Result<FxHashMap<SourceOid, TableSync>> {
        let slot = self.setup.slot();
        let control = self.relations.connection();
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
        let slot = self.setup.slot();
        let oid = attempt.oid();
        attempt.check()?;
        // If it is gone, `resync` has asked for a new copy.
        let sync = table_sync::load(self.relations.connection(), slot, &[oid])?.remove(&oid);
        let sync = sync.ok_or_else(Error::interrupted)?;
        attempt.meter.set_phase(SyncPhase::BuildingIndexes);
        self.build_indexes(attempt)?;
        crash_point("after-build-indexes");
        attempt.meter.set_phase(SyncPhase::CatchingUp);
        let done = caught_up(attempt, sync);
        let control = self.relations.connection();
        if !queue::tables_in(control, slot, &[oid])?.is_empty() {
            // The queue is applied as the stream would be, if the table had been streaming since its snapshot.
            let registry = TableRegistry::restore(
                vec![attempt.record.clone()],
                &self.setup.options.subscription,
            );
            let names = [(attempt.target, attempt.target_name.clone())].into_iter().collect();
            let mut as_streaming = registry.handle(TableEvent::TargetNamesRead(names));
            as_streaming.then(TableEvent::CopiesCaughtUp(std::slice::from_ref(&done)));
            self.relations.forget();
            self.relations.set_tables(as_streaming.tables());
            self.catch_up(attempt)?;
        }
        Ok(done)
    }

    fn build_indexes(&mut self, attempt: &Attempt) -> Result<()> {
        let slot = self.setup.slot();
        let oid = attempt.oid();
        match execute::run(self.relations.connection(), slot, Stage::DroppedIndex(oid)) {
            // Only an empty table can get the index back, which the user may then drop.
            Err(error) if error.sqlstate() == Some(SqlState::UNIQUE_VIOLATION) => {
                let table = self.relations.describe(attempt.target)?;
                let control = self.relations.connection();
                if let Some(table) = table
                    && attempt.method() == CopyMethod::Reload
                    && replacement::may_empty(&attempt.record, &table, slot, control)?
                {
                    table_sync::forget(control, slot, &[oid])?;
                    reset::empty(&[table], self.setup)?;
                    execute::run(control, slot, Stage::DroppedIndex(oid))?;
                }
                return Err(error.with_hint(
                    "correct the source's rows, or change that index on the target so that it allows them, and run again",
                ));
            }
            outcome => outcome?,
        };
        let control = self.relations.connection();
        execute::run(control, slot, Stage::TableCopied(oid))?;
        analyze(&[attempt], control)
    }

    /// Fails in such a way that the table's next attempt is a new copy.
    fn start_again(&mut self, table: SourceOid, cause: Error) -> Result<()> {
        table_sync::forget(self.relations.connection(), self.setup.slot(), &[table])?;
        Err(cause.into_kind(ErrorKind::ConcurrentDdl))
    }

    fn catch_up(&mut self, attempt: &Attempt) -> Result<()> {
        let SyncSetup { target_session, encoding, options, spool_dir, metrics, .. } = self.setup;
        let slot = self.setup.slot();
        let oid = attempt.oid();
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none
                .insert(self.setup.prefetcher.serve(Writer::connect(target_session, encoding)?)?),
        };
        let mut catch_up = CatchUp::new(slot, oid, options, spool_dir, metrics);
        let mut last_bytes = usize::MAX;
        let mut unvacuumed_bytes = 0;
        loop {
            attempt.check()?;
            let began = Instant::now();
            let pass = match catch_up.apply_next(&mut self.relations, writer) {
                Ok(PassOutcome::Applied(pass)) => pass,
                Ok(PassOutcome::NeedsText) => {
                    let cause =
                        "its types on the target changed, and the queued values do not fit them";
                    return self.start_again(oid, Error::fatal(cause));
                }
                Err(error) if matches!(error.remedy(), Some(Remedy::CopyAgain(_))) => {
                    return self.start_again(oid, error);
                }
                Err(error) => return Err(error),
            };
            unvacuumed_bytes += pass.bytes;
            let is_gaining = pass.bytes < std::mem::replace(&mut last_bytes, pass.bytes);
            if pass.may_have_more || is_gaining && began.elapsed() > SHORT_PASS {
                continue;
            }
            if std::mem::take(&mut unvacuumed_bytes) < VACUUM_BYTES {
                return Ok(());
            }
            queue::vacuum(self.relations.connection())?;
        }
    }
}
