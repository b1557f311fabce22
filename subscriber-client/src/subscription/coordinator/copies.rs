//! Begins the copies of tables, and hands each table to the stream once its copy has caught up.

use indicatif::HumanCount;
use pgmi_core::model::error::Result;
use pgmi_core::model::gap::Gap;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::tables::{CaughtUp, CopyMethod, TableEvent, TableRecord, TableState};

use super::Coordinator;
use crate::apply::CatchUp;
use crate::copy::SourceView;
use crate::pg::Begin;
use crate::preflight::{check_may_replace, refusal_to_replace};
use crate::source::DdlCounter;
use crate::store::{SubscriptionRow, queue, table_sync, tables};
use crate::subscription::setup::Setup;
use crate::telemetry::crash_point;

impl Coordinator<'_> {
    /// Returns whether another command, or a copy that has to start again, has asked for a new copy.
    pub(super) fn take_copy_requests(&mut self) -> Result<bool> {
        let requested = tables::stale(&mut self.control, &self.session.slot)?;
        if requested.is_empty() {
            return Ok(false);
        }
        let transition = self.registry.handle(TableEvent::RequestsFound(&requested));
        if transition.changed().is_empty() {
            return Ok(false);
        }
        self.registry.commit(transition);
        self.update_tables().map(|_| true)
    }

    /// For a table that a change does not fit. Returns false if pgmi may not replace its rows.
    pub(super) fn copy_again(&mut self, table: SourceOid) -> Result<bool> {
        let tables = self.tables().clone();
        let transition = self.registry.handle(TableEvent::RowMissing(table));
        let method = transition.tables().get(table).and_then(|record| record.state().copy_method());
        let (Some(record), Some(method @ CopyMethod::InPlace(_))) = (tables.get(table), method)
        else {
            return Ok(false);
        };
        if refusal_to_replace(
            record,
            method,
            tables.rules(),
            self.slot(),
            self.applier.catalog(),
            &mut self.control,
        )?
        .is_some()
        {
            return Ok(false);
        }
        self.store(transition).map(|()| true)
    }

    /// Starts and ends copies. It runs before each commit of the stream that follows a change to the tables.
    pub(super) fn sync_tables(&mut self) -> Result<()> {
        if self.syncs.collect()? {
            self.update_tables()?;
            // The source prints a value as its type is now, and the stream may not have brought that DDL yet.
            let counter = self.tracking.counter();
            if self.tracking.is_captured()
                && (counter.is_none() || self.monitor.with_source(DdlCounter::read)? != counter)
            {
                self.syncs.blame_ddl();
                self.note(TableEvent::ListingOutdated);
            }
        }
        loop {
            self.begin_copies()?;
            // Under --ddl, a copy reads the source as it is now, and waits until the stream is there.
            let published = if self.tables().is_listed() {
                self.published.clone()
            } else {
                self.monitor.tables()
            };
            let source = SourceView {
                info: self.info.clone(),
                capabilities: self.source_capabilities,
                published,
            };
            let caught_up = self.syncs.update(self.registry.tables(), &source, self.held.take())?;
            if caught_up.is_empty() {
                break;
            }
            self.take_over(caught_up)?;
        }
        if !self.syncs.is_idle() {
            self.may_have_queued = true;
        } else if self.may_have_queued {
            self.may_have_queued = !queue::truncate_if_empty(&mut self.control)?;
        }
        Ok(())
    }

    /// From here on, the changes to each table that awaits a copy go to the queue.
    fn begin_copies(&mut self) -> Result<()> {
        let waiting: Vec<TableRecord> = self.tables().copies_to_begin().cloned().collect();
        if waiting.is_empty() || !self.tables().is_listed() {
            return Ok(());
        }
        let slot = self.slot();
        self.setup.role.check_may_empty(&waiting)?;
        check_may_replace(self.registry.tables(), slot, self.applier.catalog(), &mut self.control)?;
        for record in &waiting {
            self.syncs.start_over(record.oid(), *record.state() == TableState::New);
        }
        let transition = self.registry.handle(TableEvent::CopiesBegin);
        let mut control = self.control.begin()?;
        tables::save(&mut control, slot, &transition)?;
        // The copies begin anew, whatever an earlier one had reached.
        table_sync::forget(&mut control, slot, transition.requests_taken())?;
        control.commit()?;
        crash_point("after-mark-copying");
        self.take_stored(transition);
        Ok(())
    }

    /// Applies all that the queue has for a table. Returns false if that does not fit its rows.
    fn drain_queue(&mut self, table: SourceOid) -> Result<bool> {
        let Setup { spool_dir, metrics, .. } = self.setup;
        self.applier.drain_queue(CatchUp::new(
            self.slot(),
            table,
            self.carryover.options(),
            spool_dir,
            metrics,
        ))
    }

    /// Applies the rest of each table's queue, and has it stream. No commit of the stream comes in between.
    fn take_over(&mut self, mut caught_up: Vec<CaughtUp>) -> Result<()> {
        let slot = self.slot();
        let oids = |copies: &[CaughtUp]| -> Vec<SourceOid> {
            copies.iter().map(|copy| copy.source.oid).collect()
        };
        self.applier
            .set_tables(self.registry.handle(TableEvent::CopiesCaughtUp(&caught_up)).tables());
        // Their indexes may be new.
        for table in oids(&caught_up) {
            self.applier.forget_target_of(table);
        }
        for table in queue::tables_in(&mut self.control, slot, &oids(&caught_up))? {
            // If the queue does not fit, the table's next attempt meets that too.
            if !self.drain_queue(table)? {
                caught_up.retain(|copy| copy.source.oid != table);
            }
        }
        let before = self.tables().clone();
        let transition = self.registry.handle(TableEvent::CopiesCaughtUp(&caught_up));
        let mut control = self.control.begin()?;
        tables::save(&mut control, slot, &transition)?;
        table_sync::forget(&mut control, slot, &oids(&caught_up))?;
        SubscriptionRow::make_durable(&mut control, slot, self.applier.applied_lsn())?;
        crash_point("before-take-over");
        control.commit()?;
        crash_point("after-take-over");
        self.take_stored(transition);
        // These tables have run their own DDL, but the rest has to wait for their snapshots.
        self.deferred.reopen();
        self.carryover.note_work();

        let mut copied: Vec<(&TableRecord, &CaughtUp)> = caught_up
            .iter()
            .filter_map(|copy| Some((before.get(copy.source.oid)?, copy)))
            .collect();
        copied.sort_by_key(|(record, _)| &record.name);
        for (record, copy) in &copied {
            self.setup.metrics.copied_tables.inc();
            log::info!("copied {}: {} rows", record.name, HumanCount(copy.rows));
        }
        // What has happened to a table since its snapshot is found as for any table that streams.
        if copied.iter().all(|(record, copy)| record.source == copy.source) {
            return Ok(());
        }
        if self.tracking.is_captured() {
            self.note(TableEvent::ListingOutdated);
        }
        self.update_tables().map(drop)
    }

    /// For a copy that was stopped because DDL is next. That DDL may rely on the changes in the queue, as SET NOT NULL
    /// does on an UPDATE. So they are applied to the table's old rows, which are then compared again.
    pub(super) fn give_up_copy_in_place(&mut self, table: SourceOid) -> Result<()> {
        let state = self.tables().get(table).map(TableRecord::state);
        let Some(&TableState::Copying {
            previous_copy: Some(previous_copy),
            method: CopyMethod::InPlace(gap),
        }) = state
        else {
            return Ok(());
        };
        if gap == Gap::CopyRestarted {
            return Ok(());
        }
        let sync =
            table_sync::load(&mut self.control, &self.session.slot, &[table])?.remove(&table);
        let copy_lsn = sync
            .filter(|sync| sync.blocks.is_empty())
            .map_or(previous_copy, |sync| sync.snapshot_lsn);
        let transition = self.registry.handle(TableEvent::CopyGivenUp { table, copy_lsn });
        self.applier.set_tables(transition.tables());
        if self.drain_queue(table)? {
            return self.store(transition);
        }
        self.applier.set_tables(self.registry.tables());
        Ok(())
    }
}
