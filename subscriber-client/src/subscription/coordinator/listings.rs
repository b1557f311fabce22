//! Lists the published tables again, and gives new ones their schema and their checks.

use std::sync::Arc;
use std::time::Instant;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::Plugin;
use pgmi_core::tables::{DdlEvent, TableEvent, Transition};

use super::{Coordinator, TargetChange};
use crate::preflight::{ListedTables, check_no_loop, listing};
use crate::schema::check_empty;
use crate::source::{PublishedTables, old_tables};
use crate::store::access;
use crate::subscription::schema_copy::{self, DeferredSchema, SchemaMoment};
use crate::subscription::table_checks;
use crate::subscription::tracking::Reached;
use crate::target::read_names;

impl Coordinator<'_> {
    /// Lists the tables again. If only one server seems to have had a migration, it waits for the other.
    pub(super) fn update_tables(&mut self) -> Result<TargetChange> {
        if self.tracking.is_captured() {
            // `follow_snapshots` lists them, at the right place in the stream.
            self.applier.set_tables(self.registry.tables());
            return Ok(TargetChange::SameTargets);
        }
        let mut last = Err(Error::interrupted());
        self.setup.wait_for_migration(|| {
            let published = self.monitor.refresh()?;
            let transition = self.list(&published)?;
            let listed = ListedTables { published: &published, set: transition.tables() };
            let checked =
                self.check_names(listed).and_then(|()| listed.check_detached(&mut self.control));
            let lacks_table = !listed.set.rules().copy_schema
                && listed
                    .iter()
                    .any(|(_, record)| record.awaits_copy() && listed.set.lacks_target(record));
            let is_settled = checked.is_ok() && !lacks_table && listed.set.new_targets().is_empty();
            last = checked.map(|()| (published, transition));
            Ok(is_settled)
        })?;
        let (published, transition) = last?;
        self.take_listing(published, transition, SchemaMoment::Now)
    }

    fn list(&mut self, published: &PublishedTables) -> Result<Transition> {
        let mut transition = self.registry.begin();
        listing::read(&mut transition, published, self.applier.catalog(), &mut self.control)
            .map(|()| transition)
    }

    fn check_names(&self, listed: ListedTables) -> Result<()> {
        listed.check_names(self.setup.until.is_some(), &self.setup.endpoints.source)
    }

    /// Under `--ddl`, asks for a snapshot of the catalog if the tables are out of date, and lists them once the stream is there.
    pub(super) fn follow_snapshots(&mut self) -> Result<()> {
        let snapshot = loop {
            let is_current =
                self.tables().is_listed() && Arc::ptr_eq(&self.monitor.tables(), &self.published);
            match self.tracking.advance(&self.monitor, is_current, self.applier.applied_lsn())? {
                Reached::Nothing => return Ok(()),
                Reached::OutdatedSnapshot => self.note(TableEvent::ListingOutdated),
                Reached::Snapshot(snapshot) => break snapshot,
            }
        };
        let began = Instant::now();
        let transition = self.list(&snapshot.tables)?;
        if self.setup.keeps_running() {
            self.tracking.rest_after_listing(began.elapsed());
        }
        self.check_names(ListedTables { published: &snapshot.tables, set: transition.tables() })?;
        if transition.tables().needs_schema() && snapshot.ddl_counter.is_none() {
            return Err(Error::concurrent_ddl(
                "the target lacks a table, and DDL is running on the source".into(),
            ));
        }

        let moment = snapshot.ddl_counter.map_or(SchemaMoment::Now, SchemaMoment::WithoutDdlSince);
        self.take_listing(snapshot.tables, transition, moment).map(drop)
    }

    /// Gives new tables their schema, checks them, and stores the listing.
    fn take_listing(
        &mut self,
        published: Arc<PublishedTables>,
        mut transition: Transition,
        moment: SchemaMoment,
    ) -> Result<TargetChange> {
        let endpoints = &self.setup.endpoints;
        if self.info.plugin() == Plugin::Pgoutput {
            published.check_need_no_routing()?;
            let errors =
                self.monitor.with_source(|source| old_tables::find(&published.oids(), source))?;
            errors.into_iter().next().map_or(Ok(()), Err)?;
        }
        let needs_schema = transition.tables().needs_schema();
        if needs_schema {
            self.applier.prepare_for_ddl();
            let schema_lsn = schema_copy::run(
                self.setup,
                self.carryover.options(),
                &published,
                transition.tables(),
                &self.session,
                moment,
            )?;
            self.deferred = DeferredSchema::new(schema_lsn);
            self.upkeep.note_schema_copy();
            transition = self.list(&published)?;
        }
        let tables = transition.tables().clone();
        let listed = ListedTables { published: &published, set: &tables };
        if let Some((table, _)) =
            listed.iter().find(|(_, record)| record.awaits_copy() && tables.lacks_target(record))
        {
            return Err(listed.missing_target(table, &endpoints.source, &mut self.control));
        }
        let new_targets = listed.new_targets(self.applier.catalog(), &mut self.control)?;
        check_empty(&mut self.control, &new_targets)?;
        let mut source = self
            .inspection
            .has_new_pairs(listed)
            .then(|| endpoints.source.connect())
            .transpose()?;
        if let Some(source) = &mut source {
            check_no_loop(tables.records(), source, &mut self.control)?;
        }

        let has_new_targets = needs_schema
            || tables.copies_to_begin().next().is_some()
            || tables.names() != self.tables().names();
        self.store(transition)?;
        if let Some(source) = &mut source {
            let catalog = self.applier.catalog();
            table_checks::run(endpoints, self.carryover, |findings| {
                self.inspection.check(
                    &published,
                    &tables,
                    catalog,
                    source,
                    &mut self.control,
                    findings,
                )
            })?;
            self.carryover.learn_from(&mut self.inspection);
            access::adjust(&mut self.control)?;
        }
        if let Some(warning) = listed.rename_warning() {
            self.carryover.warn_once(warning);
        }
        self.published = published;
        Ok(if has_new_targets { TargetChange::NewTargets } else { TargetChange::SameTargets })
    }

    /// Under `--ddl`, for tables that are published and not listed yet. With `--no-copy` their changes go to the tables of
    /// their names, and otherwise their copies will have them.
    pub(super) fn take_unlisted(&mut self) -> Result<()> {
        let mut unknown = self.applier.unknown_tables();
        unknown.retain(|_| self.tables().rules().no_copy);
        let names = read_names(&mut self.control, unknown.iter().map(|(_, name)| name), &[])?;
        let mut transition = self.registry.begin();
        for (table, name) in &unknown {
            if let Some(target) = names.named(name) {
                transition.then(TableEvent::Ddl(DdlEvent::TableSeen {
                    table: *table,
                    name,
                    target,
                    created_at: None,
                }));
            }
        }
        if !transition.changed().is_empty() {
            transition.then(TableEvent::ListingOutdated);
        }
        self.store(transition)
    }
}
