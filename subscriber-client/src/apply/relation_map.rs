//! Finds the target table for each relation of the stream, and decides whether a change applies.

use std::sync::Arc;

use pgmi_core::model::captured;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::options::{StreamOption, StreamOptions};
use pgmi_core::model::sql::TableName;
use pgmi_core::sql::{OnMissing, RelationMapping, SchemaMismatch, TargetTable};
use pgmi_core::tables::{CopyMethod, RowFacts, TableRecord, TableSet, may_replace};
use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};
use pgmi_wire::{Lsn, Relation};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::pg::{Connection, Server};
use crate::schema::mismatch;
use crate::target::{Catalog, read_names};

/// What must happen before a relation's changes can be applied.
pub enum Unready {
    /// It is not in the table list, which may be out of date.
    UnknownTable,
    NeedsOption(StreamOption),
}

/// Where the source's DDL is, under `--ddl`.
#[derive(Clone, Copy)]
pub struct DdlLog {
    pub log: SourceOid,
    /// The copied schema already shows all DDL before this.
    pub from: Lsn,
}

pub struct RelationMap {
    ddl_log: Option<DdlLog>,
    /// It reads the target's catalog and state beside the writer's transaction.
    connection: Connection,
    catalog: Catalog,
    source: Server,
    /// These are the options that the running stream has.
    options: StreamOptions,
    exclusions: Exclusions,
    tables: Arc<TableSet>,
    /// The tables whose changes go to the queue.
    syncing: FxHashSet<SourceOid>,
    /// By the address of the relation, which the mapping keeps alive.
    mappings: FxHashMap<usize, Arc<RelationMapping>>,
    /// The tables that were reported as unknown since the list was last read.
    reported: FxHashMap<SourceOid, TableName>,
    /// Tables that a fresh table list did not have either. They have left the publications.
    unlisted: FxHashSet<SourceOid>,
    warned: FxHashSet<SourceOid>,
}

impl RelationMap {
    /// It knows no table until `set_tables`.
    pub fn new(connection: Connection, catalog: Catalog, source: &Server) -> Self {
        Self {
            ddl_log: None,
            connection,
            catalog,
            source: source.clone(),
            options: StreamOptions::default(),
            exclusions: Exclusions::default(),
            tables: Arc::default(),
            syncing: FxHashSet::default(),
            mappings: FxHashMap::default(),
            reported: FxHashMap::default(),
            unlisted: FxHashSet::default(),
            warned: FxHashSet::default(),
        }
    }

    /// For the changes of a running stream, and not those of the queue.
    pub fn for_stream(
        self,
        options: &StreamOptions,
        ddl_log: Option<DdlLog>,
        exclusions: &Exclusions,
    ) -> Self {
        Self { options: options.clone(), ddl_log, exclusions: exclusions.clone(), ..self }
    }

    /// The publications may still send such a table. One that had another name at the last listing is followed until the next.
    fn is_excluded(&self, relation: &Relation) -> bool {
        !self.exclusions.is_empty()
            && self.tables.get(SourceOid(relation.oid)).is_none_or(|record| !record.is_published)
            && self.exclusions.has_table(&TableName::of(relation))
    }

    pub fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    /// The descriptions of the target's tables. Whoever else reads them shares this cache.
    pub fn catalog(&mut self) -> &mut Catalog {
        &mut self.catalog
    }

    pub fn describe(&mut self, table: TargetOid) -> Result<Option<Arc<TargetTable>>> {
        self.catalog.find(&mut self.connection, table)
    }

    pub fn have_triggers_changed(&mut self) -> Result<bool> {
        self.catalog.have_triggers_changed(&mut self.connection)
    }

    pub fn source(&self) -> &Server {
        &self.source
    }

    pub fn tables(&self) -> &Arc<TableSet> {
        &self.tables
    }

    /// Only the mappings of tables whose target has changed are dropped.
    pub fn set_tables(&mut self, tables: &Arc<TableSet>) {
        self.tables = tables.clone();
        self.syncing = tables
            .records()
            .iter()
            .filter(|record| record.is_syncing())
            .map(TableRecord::oid)
            .collect();
        self.unlisted.extend(self.reported.drain().map(|(oid, _)| oid));
        self.catalog.keep_if_named(tables.names());
        self.mappings.retain(|_, mapping| {
            let record = self.tables.get(SourceOid(mapping.relation.oid));
            let table = record.and_then(|record| self.catalog.get(record.target?));
            table.is_some_and(|table| Arc::ptr_eq(table, &mapping.table))
                && on_missing(record, &mapping.table, self.tables.rules().no_copy)
                    == mapping.on_missing
        });
    }

    /// Has the target's tables looked up again.
    pub fn forget(&mut self) {
        self.catalog.forget_all();
        self.mappings.clear();
    }

    /// As `forget`, for one table.
    pub fn forget_target_of(&mut self, table: SourceOid) {
        let target = self.tables.get(table).and_then(|record| record.target);
        target.into_iter().for_each(|target| self.catalog.forget(target));
        self.mappings.retain(|_, mapping| mapping.relation.oid != table.0);
    }

    pub fn streaming_target(&self, table: SourceOid) -> Option<TargetOid> {
        self.tables.get(table).filter(|record| record.state().is_streaming())?.target
    }

    /// The tables of the last `Unready::UnknownTable`.
    pub fn unknown_tables(&self) -> Vec<(SourceOid, TableName)> {
        self.reported.clone().into_iter().collect()
    }

    /// The targets of these relations that the catalog has not described.
    pub fn unread_targets(&self, relations: &[Arc<Relation>]) -> Vec<TargetOid> {
        let targets = relations
            .iter()
            .filter_map(|relation| self.tables.get(SourceOid(relation.oid))?.target);
        targets.filter(|&target| self.catalog.get(target).is_none()).collect()
    }

    /// Whether the changes of a transaction that commits at `lsn`, or later, have DDL to replay.
    pub fn has_ddl<'a>(
        &self,
        mut relations: impl Iterator<Item = &'a Arc<Relation>>,
        lsn: Lsn,
    ) -> bool {
        self.ddl_log.is_some_and(|DdlLog { log, from }| {
            lsn >= from && relations.any(|relation| relation.oid == log.0)
        })
    }

    pub fn has_syncing(&self) -> bool {
        !self.syncing.is_empty()
    }

    pub fn is_syncing(&self, relation: &Relation) -> bool {
        self.syncing.contains(&SourceOid(relation.oid))
    }

    /// Whether the table is known, and its changes apply from `lsn` on.
    pub fn is_streaming(&self, relation: &Relation, lsn: Lsn) -> bool {
        self.tables
            .get(SourceOid(relation.oid))
            .is_some_and(|record| record.state().applies_at(lsn))
            && !self.is_excluded(relation)
    }

    /// Call this before `find`. All unknown tables are reported at once, so that one reading of the
    /// table list settles them.
    pub fn unready<'a>(
        &mut self,
        relations: impl Iterator<Item = &'a Arc<Relation>>,
        lsn: Lsn,
    ) -> Result<Option<Unready>> {
        let unmapped: Vec<&Arc<Relation>> =
            relations.filter(|relation| !self.mappings.contains_key(&address(relation))).collect();
        self.reported = (unmapped
            .iter()
            .filter(|relation| !captured::is_log(relation) && !self.is_excluded(relation)))
        .map(|relation| (SourceOid(relation.oid), relation))
        .filter(|(oid, _)| self.tables.get(*oid).is_none() && !self.unlisted.contains(oid))
        .map(|(oid, relation)| (oid, TableName::of(relation)))
        .collect();
        if !self.reported.is_empty() {
            return Ok(Some(Unready::UnknownTable));
        }
        let mut needs = unmapped.into_iter().map(|relation| self.needed_option(relation, lsn));
        Ok(needs.find_map(Result::transpose).transpose()?.map(Unready::NeedsOption))
    }

    fn needed_option(
        &mut self,
        relation: &Arc<Relation>,
        lsn: Lsn,
    ) -> Result<Option<StreamOption>> {
        let Some(table) = self.table_for_options(relation, lsn)? else { return Ok(None) };
        let name = TableName::of(relation);
        if table.observes_order() && !self.options.ordered_relations.contains(&name) {
            return Ok(Some(StreamOption::Ordered(name)));
        }
        Ok(self.needs_text(relation, lsn)?.then_some(StreamOption::Text(name)))
    }

    /// Whether the relation has its values in binary form, and the target's table cannot take that.
    pub fn needs_text(&mut self, relation: &Arc<Relation>, lsn: Lsn) -> Result<bool> {
        let table = self.table_for_options(relation, lsn)?;
        Ok(table.is_some_and(|t| matches!(self.map(relation, t), Err(SchemaMismatch::NeedsText))))
    }

    /// A table that does not match is left out, because its rows may have been rolled back. That is
    /// reported when a row needs it.
    fn table_for_options(
        &mut self,
        relation: &Relation,
        lsn: Lsn,
    ) -> Result<Option<Arc<TargetTable>>> {
        let record = self.tables.get(SourceOid(relation.oid));
        let found = match record.filter(|record| record.is_syncing()).and_then(|r| r.target) {
            Some(target) => self.catalog.find(&mut self.connection, target),
            None => self.find_table(relation, lsn),
        };
        match found {
            Err(error) if error.is_of_this_transaction() => Ok(None),
            found => found,
        }
    }

    /// The mapping for a change that commits at `lsn`, or `None` if the change does not apply.
    pub fn find(
        &mut self,
        relation: &Arc<Relation>,
        lsn: Lsn,
    ) -> Result<Option<Arc<RelationMapping>>> {
        if self.is_streaming(relation, lsn)
            && let Some(mapping) = self.mappings.get(&address(relation))
        {
            return Ok(Some(mapping.clone()));
        }
        let Some(table) = self.find_table(relation, lsn)? else { return Ok(None) };
        match self.map(relation, table.clone()) {
            Ok(mapping) => Ok(Some(mapping)),
            Err(SchemaMismatch::NeedsText) => Err(table.changed()),
            Err(SchemaMismatch::MissingColumn) => {
                Err(mismatch::missing_columns(relation, &table, &self.source))
            }
        }
    }

    /// As `find`, for a change that has no columns.
    pub fn find_table(
        &mut self,
        relation: &Relation,
        lsn: Lsn,
    ) -> Result<Option<Arc<TargetTable>>> {
        if self.is_excluded(relation) {
            return Ok(None);
        }
        let Some(record) = self.tables.get(SourceOid(relation.oid)) else {
            return self.find_unlisted(relation, lsn);
        };
        if !record.state().applies_at(lsn) {
            return Ok(None);
        }
        let table = record
            .target
            .map(|oid| self.catalog.find(&mut self.connection, oid))
            .transpose()?
            .flatten();
        match table {
            // Which table the rows belong in is for `reconcile` to say.
            Some(table) if self.tables.names().name_of(table.oid) != Some(&table.name) => {
                Err(table.changed())
            }
            Some(table) => Ok(Some(table)),
            // The table was dropped on both sides.
            None if !record.is_published && record.target.is_some() => Ok(None),
            None => {
                let mut present = relation.clone();
                (present.schema, present.name) =
                    (record.name.schema.clone(), record.name.name.clone());
                Err(mismatch::missing_table(
                    &present,
                    self.tables.map(),
                    &self.source,
                    &mut self.connection,
                ))
            }
        }
    }

    /// For a table that came and went between two readings of the table list.
    fn find_unlisted(&mut self, relation: &Relation, lsn: Lsn) -> Result<Option<Arc<TargetTable>>> {
        let oid = SourceOid(relation.oid);
        let name = TableName::of(relation);
        // pgoutput sends pgmi's own state, if the source is another subscription's target and publishes all tables.
        if name.schema == STATE_SCHEMA && STATE_TABLES.contains(&name.name.as_str()) {
            return Ok(None);
        }
        // The list leaves out the tables that pg_repack works with.
        let is_numbered = |prefix: &str| {
            name.name.strip_prefix(prefix).is_some_and(|rest| rest.parse::<u32>().is_ok())
        };
        if name.schema == "repack" && ["log_", "table_"].into_iter().any(is_numbered) {
            return Ok(None);
        }
        // The plugin sends a routed partition under its own name for as long as that has a row filter or a column list.
        let is_parent = |record: &&TableRecord| {
            record.is_published
                && record.state().applies_at(lsn)
                && record.source.partitions.iter().any(|own| own.oid == oid && own.began_empty)
        };
        if let Some(record) = self.tables.records().iter().find(is_parent)
            && let (parent, Some(target)) = (&record.name, &record.target)
            && !self.tables.rules().no_copy
            && let Some(table) = self.catalog.find(&mut self.connection, *target)?
            && table.family.iter().any(|member| member.is_hash_partitioned)
        {
            return Err(Error::stop(
                format!(
                    "for a while, {name} was published on other terms than its parent {parent}, which may lack rows now"
                ),
                format!("copy it again: pgmi resync {parent}"),
            ));
        }
        // Under --ddl, the table's copy has these changes, once the stream reaches a listing with it.
        if captured::is_log(relation) || self.ddl_log.is_some() && !self.tables.rules().no_copy {
            return Ok(None);
        }
        let wanted = self.tables.map().apply(&name);
        let named = read_names(&mut self.connection, [&*wanted].into_iter(), &[])?.named(&wanted);
        let is_owner = |record: &&TableRecord| {
            record.is_published && record.target.is_some() && record.target == named
        };
        let target: Option<TargetOid> = match self.tables.records().iter().find(is_owner) {
            // A later table has replaced it, and takes over its rows unless a copy has.
            Some(owner) => named.filter(|_| owner.oid() > oid && owner.state().applies_at(lsn)),
            None if self.tables.rules().no_copy && named.is_none() => {
                return Err(mismatch::missing_table(
                    relation,
                    self.tables.map(),
                    &self.source,
                    &mut self.connection,
                ));
            }
            None => named.filter(|_| self.tables.rules().no_copy),
        };
        if let Some(target) = target {
            return self.catalog.find(&mut self.connection, target);
        }
        // Safe to skip: a table that is published again gets a full copy.
        if self.warned.insert(oid) {
            log::warn!(
                "{name} left the publication before it was copied, so its changes are passed over"
            );
        }
        Ok(None)
    }

    fn map(
        &mut self,
        relation: &Arc<Relation>,
        table: Arc<TargetTable>,
    ) -> std::result::Result<Arc<RelationMapping>, SchemaMismatch> {
        if let Some(mapping) = self.mappings.get(&address(relation))
            && Arc::ptr_eq(&mapping.table, &table)
        {
            return Ok(mapping.clone());
        }
        let on_missing = on_missing(
            self.tables.get(SourceOid(relation.oid)),
            &table,
            self.tables.rules().no_copy,
        );
        let mapping =
            Arc::new(RelationMapping::new(relation.clone(), table)?.with_on_missing(on_missing));
        self.mappings.insert(address(relation), mapping.clone());
        Ok(mapping)
    }
}

fn on_missing(record: Option<&TableRecord>, table: &TargetTable, no_copy: bool) -> OnMissing {
    let Some(record) = record.filter(|record| record.is_published) else {
        return OnMissing::PassOver;
    };
    let facts = RowFacts { alters_rows: table.alters_rows(), ..RowFacts::of(record, no_copy) };
    match record.state().possible_gap() {
        Some(gap) if may_replace(CopyMethod::InPlace(gap), &facts).is_ok() => OnMissing::CopyAgain,
        _ if facts.is_only_streamed || !record.source.actions.contains('i') => OnMissing::PassOver,
        _ => OnMissing::Restore,
    }
}

fn address(relation: &Arc<Relation>) -> usize {
    Arc::as_ptr(relation) as usize
}
