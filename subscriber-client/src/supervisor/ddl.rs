//! The supervisor's part under `--ddl`: making way for a transaction that has DDL, and using a reading of
//! the source's catalog only at the place in the stream that it shows.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use pgmi_wire::Lsn;

use super::session::Session;
use super::streaming::Streaming;
use super::streaming::{MIGRATION_POLL, MIGRATION_WAIT};
use super::{Role, Supervisor};
use crate::apply::{DdlOutcome, DdlSetup, DdlTables, Need};
use crate::model::ddl::Stage;
use crate::model::error::Result;
use crate::model::options::StreamOption;
use crate::model::sql::TableName;
use crate::schema::execute;
use crate::source::{Listing, capture};
use crate::store::{Subscription, deferred};

/// A commit can be in the stream before sessions see it, while it waits for a standby. So a listing has
/// to show this many of the last transactions with DDL.
const REMEMBERED_XIDS: usize = 256;

#[derive(Default)]
pub(super) struct Listings {
    /// One that the stream has not reached yet.
    pub pending: Option<Listing>,
    /// The transactions with DDL that this session has applied last.
    xids: VecDeque<u64>,
}

impl Supervisor {
    /// Installs the capture if the source lacks it, and tells the session its log table.
    pub(super) fn capture_ddl(
        &mut self,
        session: &mut Session,
        saved: Option<&Subscription>,
    ) -> Result<()> {
        if !self.options.subscription.ddl {
            return Ok(());
        }
        let mut source = session.source.begin()?;
        let was_in_use = saved.is_some_and(Subscription::relies_on_capture);
        let (log, is_new) = capture::install(&mut source, &self.endpoints.slot, was_in_use)?;
        source.commit()?;
        if is_new {
            log::info!(
                "installed the capture of DDL on the source, in schema pgmi_ddl; pgmi drop removes it"
            );
        }
        (session.log, session.is_capture_new) = (Some(log), is_new);
        Ok(())
    }

    /// Asks for a listing if the table list is out of date, and takes it in once the stream is there.
    pub(super) fn follow_listing(&mut self, streaming: &mut Streaming) -> Result<()> {
        loop {
            let is_current = streaming.tables.is_listed
                && Arc::ptr_eq(&streaming.monitor.tables(), &streaming.tables.published);
            let Some(listings) = &mut streaming.listings else { return Ok(()) };
            if listings.pending.is_none() && !is_current {
                listings.pending = Some(streaming.monitor.listing()?);
            }
            let applied_lsn = streaming.worker.applied_lsn();
            let Some(listing) = listings.pending.take_if(|listing| listing.lsn <= applied_lsn)
            else {
                return Ok(());
            };
            if listings.xids.iter().all(|&xid| listing.shows(xid)) {
                return self.take_listing(streaming, &listing);
            }
            streaming.tables.is_listed = false;
        }
    }

    /// Applies the worker's next transaction. Returns the option that it needs of the stream, if any.
    pub(super) fn replay_ddl(
        &mut self,
        streaming: &mut Streaming,
        lsn: Lsn,
    ) -> Result<Option<StreamOption>> {
        let slot = &self.endpoints.slot;
        streaming.worker.prepare_for_ddl();
        let control = &mut streaming.worker.relations.control;
        let skipped = Subscription::skipped_statements(control, slot, lsn)?;
        let mut has_whole_schema =
            deferred::pending_named(control, slot)?.is_empty() && streaming.syncs.is_idle();
        let (mut stopped_copies, mut unfit) = (Vec::new(), Vec::new());
        let monitor = streaming.monitor.clone();
        // A migration that is still running may publish the table next.
        let find_unpublished = |name: &TableName| {
            let began = Instant::now();
            loop {
                let found = monitor.find_unpublished(name)?;
                if found.is_none() || !self.keeps_running() || began.elapsed() > MIGRATION_WAIT {
                    return Ok(found);
                }
                self.endpoints.interrupt().sleep(MIGRATION_POLL)?;
            }
        };
        loop {
            let setup = DdlSetup {
                slot,
                options: &self.options.subscription,
                records: streaming.tables.records(),
                names: &streaming.tables.names,
                stopped_copies: &stopped_copies,
                has_whole_schema,
                may_empty: self.role != Role::StandInForVerify,
                skipped: &skipped,
                unfit: &unfit,
                find_unpublished: &find_unpublished,
            };
            let mut tables = DdlTables::new(&setup, lsn);
            match streaming.worker.apply_ddl(&setup, &mut tables)? {
                DdlOutcome::Applied => {
                    let DdlTables { records, names, notes, xid, has_suspects, .. } = tables;
                    if has_suspects {
                        streaming.comparisons.cancel();
                    }
                    notes.iter().for_each(|(level, note)| log::log!(*level, "{note}"));
                    if let Some(xid) = xid {
                        streaming.take_replayed(xid);
                        (streaming.tables.reconciled.records, streaming.tables.names) =
                            (records, names);
                    }
                    return Ok(None);
                }
                DdlOutcome::Needs(Need::StreamOption(option)) => return Ok(Some(option)),
                DdlOutcome::Needs(Need::StoppedCopies(oids)) => {
                    streaming
                        .syncs
                        .stop(&oids)
                        .inspect_err(|_| streaming.have_syncs_failed = true)?;
                    oids.iter().try_for_each(|&oid| self.give_up_copy_in_place(streaming, oid))?;
                    stopped_copies.extend(oids);
                }
                DdlOutcome::Needs(Need::Copy(oid)) => {
                    unfit.push(oid);
                    if streaming
                        .tables
                        .records()
                        .iter()
                        .any(|record| record.oid() == oid && record.state.possible_gap().is_none())
                    {
                        streaming.copy_again(oid)?;
                    }
                }
                DdlOutcome::Needs(Need::WholeSchema) => {
                    execute::run_ahead(&mut streaming.target_session.connect()?, slot)?;
                    has_whole_schema = true;
                }
            }
        }
    }
}

impl Streaming {
    fn take_replayed(&mut self, xid: u64) {
        self.tables.is_listed = false;
        self.deferred_stage = self.deferred_stage.min(Some(Stage::BeforeRows));
        if let Some(Listings { xids, .. }) = &mut self.listings {
            xids.push_front(xid);
            xids.truncate(REMEMBERED_XIDS);
        }
    }
}
