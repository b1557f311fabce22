//! Finds the target table for each relation of the stream, and decides whether a change applies.

use std::sync::Arc;

use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};
use pgmi_wire::{Lsn, Relation};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::captured;
use crate::model::error::{Error, Result};
use crate::model::name_map::NameMap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::SubscriptionOptions;
use crate::model::options::{StreamOption, StreamOptions};
use crate::model::replacement::{Facts, may_replace};
use crate::model::sql::TableName;
use crate::model::table::{CopyMethod, TableRecord, TargetNames};
use crate::pg::{Connection, Server};
use crate::schema::mismatch;
use crate::target::{Catalog, OnMissing, RelationMapping, SchemaMismatch, TargetTable, read_names};

/// What must happen before a relation's changes can be applied.
pub enum Obstacle {
    /// It is not in the table list, which may be out of date.
    UnknownTable,
    NeedsOption(StreamOption),
}

/// Where the source's DDL is, under `--ddl`.
#[derive(Clone, Copy)]
pub struct Captured {
    pub log: SourceOid,
    /// The copied schema already shows all DDL before this.
    pub from: Lsn,
}

pub struct RelationMap {
    pub captured: Option<Captured>,
    /// The session's connection for names and state.
    pub control: Connection,
    pub catalog: Catalog,
    pub source: Server,
    /// As the running stream has them.
    options: StreamOptions,
    no_copy: bool,
    map: NameMap,
    records: FxHashMap<SourceOid, TableRecord>,
    /// The tables whose changes go to the queue.
    syncing: FxHashSet<SourceOid>,
    names: TargetNames,
    /// By the address of the relation, which the mapping keeps alive.
    mappings: FxHashMap<usize, Arc<RelationMapping>>,
    /// The tables that were reported as unknown since the list was last read.
    reported: FxHashMap<SourceOid, TableName>,
    /// Tables that a fresh table list did not have either. They have left the publications.
    unlisted: FxHashSet<SourceOid>,
    warned: FxHashSet<SourceOid>,
}

impl RelationMap {
    pub fn new(
        control: Connection,
        catalog: Catalog,
        source: &Server,
        options: &StreamOptions,
        subscription: &SubscriptionOptions,
    ) -> Self {
        Self {
            captured: None,
            control,
            catalog,
            source: source.clone(),
            options: options.clone(),
            no_copy: subscription.no_copy,
            map: subscription.map.clone(),
            records: FxHashMap::default(),
            syncing: FxHashSet::default(),
            names: TargetNames::default(),
            mappings: FxHashMap::default(),
            reported: FxHashMap::default(),
            unlisted: FxHashSet::default(),
            warned: FxHashSet::default(),
        }
    }

    /// Takes a new table list. Only the mappings of tables whose target has changed are dropped.
    pub fn set_tables(&mut self, records: &[TableRecord], names: &TargetNames) {
        self.records = records.iter().map(|record| (record.oid(), record.clone())).collect();
        self.syncing = records.iter().filter(|r| r.is_syncing()).map(TableRecord::oid).collect();
        self.names = names.clone();
        self.unlisted.extend(self.reported.drain().map(|(oid, _)| oid));
        self.catalog.keep_if_named(names);
        self.mappings.retain(|_, mapping| {
            let record = self.records.get(&SourceOid(mapping.relation.oid));
            let table = record.and_then(|record| self.catalog.get(record.target?));
            table.is_some_and(|table| Arc::ptr_eq(table, &mapping.table))
                && on_missing(record, &mapping.table, self.no_copy) == mapping.on_missing
        });
    }

    /// Has the target's tables looked up again.
    pub fn forget(&mut self) {
        self.catalog.forget_all();
        self.mappings.clear();
    }

    pub fn take_mappings(&mut self) -> Vec<Arc<RelationMapping>> {
        self.mappings.drain().map(|(_, mapping)| mapping).collect()
    }

    /// As `forget`, for one table.
    pub fn forget_target_of(&mut self, table: SourceOid) {
        let target = self.records.get(&table).and_then(|record| record.target);
        target.into_iter().for_each(|target| self.catalog.forget(target));
        self.mappings.retain(|_, mapping| mapping.relation.oid != table.0);
    }

    pub fn streaming_target(&self, table: SourceOid) -> Option<TargetOid> {
        self.records.get(&table).filter(|record| record.state.is_streaming())?.target
    }

    /// The tables of the last `Obstacle::UnknownTable`.
    pub fn unknown_tables(&self) -> Vec<(SourceOid, TableName)> {
        self.reported.clone().into_iter().collect()
    }

    /// The targets of these relations that the catalog has not described.
    pub fn unread_targets(&self, relations: &[Arc<Relation>]) -> Vec<TargetOid> {
        let targets = relations
            .iter()
            .filter_map(|relation| self.records.get(&SourceOid(relation.oid))?.target);
        targets.filter(|&target| self.catalog.get(target).is_none()).collect()
    }

    /// Whether the changes of a transaction that commits at `lsn`, or later, have DDL to replay.
    pub fn has_ddl<'a>(
        &self,
        mut relations: impl Iterator<Item = &'a Arc<Relation>>,
        lsn: Lsn,
    ) -> bool {
        self.captured.is_some_and(|Captured { log, from }| {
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
        self.records
            .get(&SourceOid(relation.oid))
            .is_some_and(|record| record.state.applies_at(lsn))
    }

    /// Call this before `find`. All unknown tables are reported at once, so that one reading of the
    /// table list settles them.
    pub fn obstacle<'a>(
        &mut self,
        relations: impl Iterator<Item = &'a Arc<Relation>>,
        lsn: Lsn,
    ) -> Result<Option<Obstacle>> {
        let unmapped: Vec<&Arc<Relation>> =
            relations.filter(|relation| !self.mappings.contains_key(&address(relation))).collect();
        self.reported = (unmapped.iter().filter(|relation| !captured::is_log(relation)))
            .map(|relation| (SourceOid(relation.oid), relation))
            .filter(|(oid, _)| !self.records.contains_key(oid) && !self.unlisted.contains(oid))
            .map(|(oid, relation)| (oid, TableName::of(relation)))
            .collect();
        if !self.reported.is_empty() {
            return Ok(Some(Obstacle::UnknownTable));
        }
        let mut needs = unmapped.into_iter().map(|relation| self.needed_option(relation, lsn));
        Ok(needs.find_map(Result::transpose).transpose()?.map(Obstacle::NeedsOption))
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
        let record = self.records.get(&SourceOid(relation.oid));
        let found = match record.filter(|record| record.is_syncing()).and_then(|r| r.target) {
            Some(target) => self.catalog.find(&mut self.control, target),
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
        let Some(record) = self.records.get(&SourceOid(relation.oid)) else {
            return self.find_unlisted(relation, lsn);
        };
        if !record.state.applies_at(lsn) {
            return Ok(None);
        }
        let table = record
            .target
            .map(|oid| self.catalog.find(&mut self.control, oid))
            .transpose()?
            .flatten();
        match table {
            // Which table the rows belong in is for `reconcile` to say.
            Some(table) if self.names.name_of(table.oid) != Some(&table.name) => {
                Err(table.changed())
            }
            Some(table) => Ok(Some(table)),
            // The table was dropped on both sides.
            None if !record.is_published && record.target.is_some() => Ok(None),
            None => {
                let mut present = relation.clone();
                (present.schema, present.name) =
                    (record.name.schema.clone(), record.name.name.clone());
                Err(mismatch::missing_table(&present, &self.map, &self.source, &mut self.control))
            }
        }
    }

    /// For a table that came and went between two readings of the table list.
    fn find_unlisted(&mut self, relation: &Relation, lsn: Lsn) -> Result<Option<Arc<TargetTable>>> {
        let (oid, name) = (SourceOid(relation.oid), TableName::of(relation));
        // An older plugin sends the state tables that it does not know, if the source has any.
        if name.schema == STATE_SCHEMA && STATE_TABLES.contains(&name.name.as_str()) {
            return Ok(None);
        }
        // The plugin sends a routed partition under its own name for as long as that has a row filter or a column list.
        let is_parent = |record: &&TableRecord| {
            record.is_published
                && record.state.applies_at(lsn)
                && record.source.partitions.iter().any(|own| own.oid == oid && own.began_empty)
        };
        if let Some(TableRecord { name: parent, target: Some(target), .. }) =
            self.records.values().find(is_parent)
            && !self.no_copy
            && let Some(table) = self.catalog.find(&mut self.control, *target)?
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
        if captured::is_log(relation) || self.captured.is_some() && !self.no_copy {
            return Ok(None);
        }
        let wanted = self.map.apply(&name);
        let named = read_names(&mut self.control, [&*wanted].into_iter(), &[])?.named(&wanted);
        let is_owner = |record: &&TableRecord| {
            record.is_published && record.target.is_some() && record.target == named
        };
        let target: Option<TargetOid> = match self.records.values().find(is_owner) {
            // A later table has replaced it, and takes over its rows unless a copy has.
            Some(owner) => named.filter(|_| owner.oid() > oid && owner.state.applies_at(lsn)),
            None if self.no_copy && named.is_none() => {
                return Err(mismatch::missing_table(
                    relation,
                    &self.map,
                    &self.source,
                    &mut self.control,
                ));
            }
            None => named.filter(|_| self.no_copy),
        };
        if let Some(target) = target {
            return self.catalog.find(&mut self.control, target);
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
        let on_missing =
            on_missing(self.records.get(&SourceOid(relation.oid)), &table, self.no_copy);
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
    let facts = Facts { alters_rows: table.alters_rows(), ..Facts::of(record, no_copy) };
    match record.state.possible_gap() {
        Some(gap) if may_replace(CopyMethod::InPlace(gap), &facts).is_ok() => OnMissing::CopyAgain,
        _ if facts.is_only_streamed || !record.source.actions.contains('i') => OnMissing::PassOver,
        _ => OnMissing::Restore,
    }
}

fn address(relation: &Arc<Relation>) -> usize {
    Arc::as_ptr(relation) as usize
}
