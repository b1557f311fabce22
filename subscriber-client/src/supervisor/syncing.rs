//! The supervisor's part in syncing tables. Between two commits of the stream, it sends a table's
//! changes to the queue, and takes back a table that has caught up.

use indicatif::HumanCount;
use rustc_hash::FxHashMap;

use super::Supervisor;
use super::streaming::Streaming;
use crate::apply::{CatchUp, RelationMap};
use crate::model::ddl::Stage;
use crate::model::error::Result;
use crate::model::gap::Gap;
use crate::model::oid::SourceOid;
use crate::model::table::{CopyMethod, TableRecord, TableState};
use crate::pg::Connection;
use crate::store::{Subscription, TargetSession, queue, table_sync, tables};
use crate::tablesync::{CaughtUp, SourceView, SyncSetup, TableSyncs};
use crate::telemetry::failpoint::crash_point;

impl Supervisor {
    pub(super) fn new_syncs(
        &self,
        session: &TargetSession,
        encoding: &str,
        control: &mut Connection,
    ) -> Result<TableSyncs> {
        let setup = SyncSetup {
            source: self.endpoints.source.clone(),
            relay: self.relay.clone(),
            target_session: session.for_syncs(),
            options: self.options.clone(),
            encoding: encoding.to_owned(),
            spool_dir: self.spool_dir.clone(),
            metrics: self.metrics.clone(),
        };
        Ok(TableSyncs::new(setup, table_sync::tables(control, &session.slot)?))
    }

    /// Call it before each commit of the stream that follows a change to the table list.
    pub(super) fn sync_tables(&mut self, streaming: &mut Streaming) -> Result<()> {
        if streaming.syncs.collect().inspect_err(|_| streaming.have_syncs_failed = true)? {
            self.update_tables(streaming)?;
        }
        loop {
            self.mark_copying(streaming)?;
            let (records, names) = (streaming.tables.records(), &streaming.tables.names);
            // Under --ddl, a copy reads the source as it is now, and waits until the stream is there.
            let published = if streaming.tables.is_listed {
                streaming.tables.published.clone()
            } else {
                streaming.monitor.tables()
            };
            let source = SourceView {
                info: streaming.info.clone(),
                major: streaming.source_major,
                published,
            };
            let caught_up =
                streaming.syncs.update((records, names), &source, streaming.held.take());
            let caught_up = caught_up.inspect_err(|_| streaming.have_syncs_failed = true)?;
            if caught_up.is_empty() {
                break;
            }
            self.take_over(streaming, caught_up)?;
        }
        if !streaming.syncs.is_idle() {
            streaming.may_have_queued = true;
        } else if streaming.may_have_queued {
            streaming.may_have_queued =
                !queue::truncate_if_empty(&mut streaming.worker.relations.control)?;
        }
        Ok(())
    }

    /// From here on, the changes to each table that awaits a copy go to the queue.
    fn mark_copying(&mut self, streaming: &mut Streaming) -> Result<()> {
        let is_unmarked = |record: &TableRecord| record.awaits_copy() && !record.is_syncing();
        let unmarked: Vec<TableRecord> =
            streaming.tables.records().iter().filter(|r| is_unmarked(r)).cloned().collect();
        if unmarked.is_empty() || !streaming.tables.is_listed {
            return Ok(());
        }
        self.role.check_may_empty(&unmarked)?;
        let RelationMap { catalog, control, .. } = &mut streaming.worker.relations;
        streaming.tables.check_may_replace(&self.endpoints.slot, catalog, control)?;
        for record in &unmarked {
            streaming.syncs.start_over(record.oid(), record.state == TableState::New);
        }
        let mut control = streaming.worker.relations.control.begin()?;
        tables::mark_copying(
            &mut control,
            &self.endpoints.slot,
            &unmarked.iter().map(TableRecord::oid).collect::<Vec<_>>(),
        )?;
        control.commit()?;
        crash_point("after-mark-copying");
        for record in
            streaming.tables.reconciled.records.iter_mut().filter(|record| is_unmarked(record))
        {
            let method = record.state.copy_method().unwrap_or(CopyMethod::Reload);
            record.state = TableState::Copying { previous_copy: record.state.copy_lsn(), method };
        }
        streaming.worker.set_tables(streaming.tables.records(), &streaming.tables.names);
        Ok(())
    }

    /// For a copy that was stopped because DDL is next. That DDL may rely on the changes in the queue, as SET NOT NULL
    /// does on an UPDATE. So they are applied to the table's old rows, which are then compared again.
    pub(super) fn give_up_copy_in_place(
        &self,
        streaming: &mut Streaming,
        oid: SourceOid,
    ) -> Result<()> {
        let (slot, worker, list) =
            (&self.endpoints.slot, &mut streaming.worker, &mut streaming.tables);
        let saved = list.records().to_vec();
        let Some(record) = list.reconciled.records.iter_mut().find(|record| record.oid() == oid)
        else {
            return Ok(());
        };
        let TableState::Copying {
            previous_copy: Some(previous_copy),
            method: CopyMethod::InPlace(gap),
        } = record.state
        else {
            return Ok(());
        };
        if gap == Gap::CopyRestarted {
            return Ok(());
        }
        let sync = table_sync::load(&mut worker.relations.control, slot, &[oid])?.remove(&oid);
        let copy_lsn = sync
            .filter(|sync| sync.blocks.is_empty())
            .map_or(previous_copy, |sync| sync.snapshot_lsn);
        record.state = TableState::copied_at(copy_lsn).to_compare(gap);
        worker.set_tables(list.records(), &list.names);
        let catch_up = CatchUp::new(
            slot,
            oid,
            self.options.subscription.on_conflict,
            &self.spool_dir,
            &self.metrics,
        );
        match worker.drain_queue(catch_up)? {
            Ok(()) => list.commit(&mut worker.relations.control, slot, &saved)?,
            Err(error) => {
                log::debug!("the queue does not fit the table's old rows: {error}");
                list.reconciled.records = saved;
            }
        }
        worker.set_tables(list.records(), &list.names);
        Ok(())
    }

    /// Applies the rest of each table's queue, and marks it as streaming. No commit comes in between.
    fn take_over(&mut self, streaming: &mut Streaming, caught_up: Vec<CaughtUp>) -> Result<()> {
        let (slot, worker, list) =
            (&self.endpoints.slot, &mut streaming.worker, &mut streaming.tables);
        let mut done: FxHashMap<SourceOid, CaughtUp> =
            caught_up.into_iter().map(|done| (done.source.oid, done)).collect();
        let saved = list.records().to_vec();
        let after = |done: &FxHashMap<SourceOid, CaughtUp>| -> Vec<TableRecord> {
            let streams = |record: &TableRecord| match done.get(&record.oid()) {
                Some(CaughtUp { snapshot_lsn, source, .. }) => TableRecord {
                    state: TableState::copied_at(*snapshot_lsn),
                    source: source.clone(),
                    ..record.clone()
                },
                None => record.clone(),
            };
            saved.iter().map(streams).collect()
        };
        let oids: Vec<SourceOid> = done.keys().copied().collect();
        worker.set_tables(&after(&done), &list.names);
        // Their indexes may be new.
        oids.iter().for_each(|&oid| worker.relations.forget_target_of(oid));
        for oid in queue::tables_in(&mut worker.relations.control, slot, &oids)? {
            let policy = self.options.subscription.on_conflict;
            if let Err(error) = worker.drain_queue(CatchUp::new(
                slot,
                oid,
                policy,
                &self.spool_dir,
                &self.metrics,
            ))? {
                log::debug!("the table's next attempt will meet this too: {error}");
                done.remove(&oid);
            }
        }
        list.reconciled.records = after(&done);
        worker.set_tables(list.records(), &list.names);
        let applied_lsn = worker.applied_lsn();
        let mut control = worker.relations.control.begin()?;
        list.save(&mut control, slot, &saved)?;
        table_sync::forget(&mut control, slot, &done.keys().copied().collect::<Vec<_>>())?;
        Subscription::make_durable(&mut control, slot, applied_lsn)?;
        crash_point("before-take-over");
        control.commit()?;
        crash_point("after-take-over");
        // These tables have run their own DDL, but the rest has to wait for their snapshots.
        streaming.deferred_stage = streaming.deferred_stage.min(Some(Stage::BeforeRows));
        self.progress.has_done_work = true;
        let mut has_changed = false;
        for (record, done) in
            saved.iter().filter_map(|record| Some((record, done.get(&record.oid())?)))
        {
            self.metrics.copied_tables.inc();
            log::info!("copied {}: {} rows", record.name, HumanCount(done.rows));
            has_changed |= record.source != done.source;
        }
        // What happened to a table since its snapshot is found as for any table that streams.
        if has_changed && streaming.listings.is_some() {
            streaming.tables.is_listed = false;
        }
        if has_changed { self.update_tables(streaming).map(drop) } else { Ok(()) }
    }
}
