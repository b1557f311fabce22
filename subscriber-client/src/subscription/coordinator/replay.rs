//! Applies a transaction that has DDL, after seeing to all that it needs first.

use std::ops::ControlFlow;

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::StreamOption;
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::TableEvent;
use pgmi_wire::Lsn;

use super::Coordinator;
use crate::ddl::{DdlReplay, DdlSetup, DdlTransaction, Prerequisite, Replayed};
use crate::schema::execute;
use crate::store::{SubscriptionRow, deferred};
use crate::subscription::setup::Role;

impl Coordinator<'_> {
    /// Applies the next transaction, which has DDL. Returns the option that it needs of the stream, if any.
    pub(super) fn replay_ddl(&mut self, lsn: Lsn, log: SourceOid) -> Result<Option<StreamOption>> {
        let slot = self.slot();
        let setup = self.setup;
        let options = self.carryover.options().subscription.clone();
        let monitor = self.monitor.clone();
        // A migration that is still running may publish the table next.
        let find_unpublished = |name: &TableName| {
            let mut found = None;
            setup.wait_for_migration(|| {
                found = monitor.find_unpublished(name)?;
                Ok(found.is_none())
            })?;
            Ok(found)
        };
        self.applier.prepare_for_ddl();
        let skipped = SubscriptionRow::skipped_statements(&mut self.control, slot, lsn)?;
        let mut has_whole_schema =
            deferred::pending_named(&mut self.control, slot)?.is_empty() && self.syncs.is_idle();
        let mut stopped_copies = Vec::new();
        let mut unfit = Vec::new();
        loop {
            let known = DdlSetup {
                slot,
                options: &options,
                stopped_copies: &stopped_copies,
                has_whole_schema,
                may_empty: setup.role != Role::StandInForVerify,
                skipped: &skipped,
                unfit: &unfit,
                find_unpublished: &find_unpublished,
                observations: &setup.metrics.observations,
            };
            let mut replay = DdlReplay::new(&known, &self.registry, lsn);
            let outcome = self.applier.apply_alone(|transaction, relations, writer, reports| {
                DdlTransaction {
                    transaction,
                    log,
                    policy: options.on_conflict,
                    replay: &mut replay,
                    relations,
                    writer,
                    reports,
                }
                .write()
            })?;
            let replayed = replay.finish();
            match outcome {
                ControlFlow::Continue(()) => {
                    self.take_replayed(replayed);
                    return Ok(None);
                }
                ControlFlow::Break(Prerequisite::StreamOption(option)) => return Ok(Some(option)),
                ControlFlow::Break(Prerequisite::StoppedCopies(tables)) => {
                    self.syncs.stop(&tables)?;
                    tables.iter().try_for_each(|&table| self.give_up_copy_in_place(table))?;
                    stopped_copies.extend(tables);
                }
                ControlFlow::Break(Prerequisite::Copy(table)) => {
                    unfit.push(table);
                    if self
                        .tables()
                        .get(table)
                        .is_some_and(|record| record.state().possible_gap().is_none())
                    {
                        self.copy_again(table)?;
                    }
                }
                ControlFlow::Break(Prerequisite::WholeSchema) => {
                    execute::run_ahead(&mut self.session.connect()?, slot)?;
                    has_whole_schema = true;
                }
            }
        }
    }

    fn take_replayed(&mut self, Replayed { mut transition, xid, has_suspects }: Replayed) {
        if has_suspects {
            self.comparisons.cancel();
        }
        if let Some(xid) = xid {
            transition.then(TableEvent::ListingOutdated);
            self.tracking.note_replayed(xid);
            self.upkeep.note_ddl();
            self.deferred.reopen();
        }
        self.take_stored(transition);
    }
}
