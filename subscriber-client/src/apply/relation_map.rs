//! Finds the target table for each relation of the stream, and decides whether a change applies.

use std::sync::Arc;

use pgmi_wire::{Lsn, Relation};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::error::Result;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::{StreamOption, StreamOptions};
use crate::model::sql::TableName;
use crate::model::table::{TableRecord, TargetNames};
use crate::pg::{Connection, Server};
use crate::schema::mismatch;
use crate::target::{Catalog, RelationMapping, SchemaMismatch, TargetTable, read_names};

/// What must happen before a relation's changes can be applied.
pub enum Obstacle {
    /// It is not in the table list, which may be out of date.
    UnknownTable,
    NeedsOption(StreamOption),
}

pub struct RelationMap {
    /// The session's connection for names and state.
    pub control: Connection,
    pub catalog: Catalog,
    pub source: Server,
    /// As the running stream has them.
    options: StreamOptions,
    no_copy: bool,
    records: FxHashMap<SourceOid, TableRecord>,
    names: TargetNames,
    /// By the address of the relation, which the mapping keeps alive.
    mappings: FxHashMap<usize, Arc<RelationMapping>>,
    /// The tables that were reported as unknown since the list was last read.
    reported: Vec<SourceOid>,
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
        no_copy: bool,
    ) -> Self {
        Self {
            control,
            catalog,
            source: source.clone(),
            options: options.clone(),
            no_copy,
            records: FxHashMap::default(),
            names: TargetNames::default(),
            mappings: FxHashMap::default(),
            reported: Vec::new(),
            unlisted: FxHashSet::default(),
            warned: FxHashSet::default(),
        }
    }

    /// Takes a new table list. Only the mappings of tables whose target has changed are dropped.
    pub fn set_tables(&mut self, records: &[TableRecord], names: &TargetNames) {
        self.records = records.iter().map(|record| (record.oid(), record.clone())).collect();
        self.names = names.clone();
        self.unlisted.extend(self.reported.drain(..));
        self.catalog.keep_if_named(names);
        self.mappings.retain(|_, mapping| {
            let target =
                self.records.get(&SourceOid(mapping.relation.oid)).and_then(|record| record.target);
            target
                .and_then(|oid| self.catalog.get(oid))
                .is_some_and(|table| Arc::ptr_eq(table, &mapping.table))
        });
    }

    /// Has the target's tables looked up again.
    pub fn forget(&mut self) {
        self.catalog.forget_all();
        self.mappings.clear();
    }

    pub fn target_of(&self, table: SourceOid) -> Option<TargetOid> {
        self.records.get(&table)?.target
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
        self.reported = (unmapped.iter().map(|relation| SourceOid(relation.oid)))
            .filter(|oid| !self.records.contains_key(oid) && !self.unlisted.contains(oid))
            .collect();
        if !self.reported.is_empty() {
            return Ok(Some(Obstacle::UnknownTable));
        }
        let mut needs = unmapped.into_iter().map(|relation| self.needed_option(relation, lsn));
        Ok(needs.find_map(Result::transpose).transpose()?.map(Obstacle::NeedsOption))
    }

    /// A table that does not match is no obstacle here, because its rows may have been rolled back.
    /// That is reported when a row needs it.
    fn needed_option(
        &mut self,
        relation: &Arc<Relation>,
        lsn: Lsn,
    ) -> Result<Option<StreamOption>> {
        let table = match self.find_table(relation, lsn) {
            Ok(Some(table)) => table,
            Err(error) if !error.is_of_this_transaction() => return Err(error),
            _ => return Ok(None),
        };
        let name = TableName::of(relation);
        if table.observes_order() && !self.options.ordered_relations.contains(&name) {
            return Ok(Some(StreamOption::Ordered(name)));
        }
        if let Err(SchemaMismatch::NeedsText) = self.map(relation, table) {
            return Ok(Some(StreamOption::Text(name)));
        }
        Ok(None)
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
            Err(SchemaMismatch::MissingColumn(column)) => {
                Err(mismatch::missing_column_in_stream(relation, &table, &column, &self.source))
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
                Err(mismatch::missing_table(&present, &mut self.control))
            }
        }
    }

    /// For a table that came and went between two readings of the table list.
    fn find_unlisted(&mut self, relation: &Relation, lsn: Lsn) -> Result<Option<Arc<TargetTable>>> {
        let (oid, name) = (SourceOid(relation.oid), TableName::of(relation));
        let named = read_names(&mut self.control, [&name].into_iter(), &[])?.named(&name);
        let is_owner = |record: &&TableRecord| {
            record.is_published && record.target.is_some() && record.target == named
        };
        let target: Option<TargetOid> = match self.records.values().find(is_owner) {
            // A later table has replaced it, and takes over its rows unless a copy has.
            Some(owner) => named.filter(|_| owner.oid() > oid && owner.state.applies_at(lsn)),
            None if self.no_copy && named.is_none() => {
                return Err(mismatch::missing_table(relation, &mut self.control));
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
        let mapping = Arc::new(RelationMapping::new(relation.clone(), table)?);
        self.mappings.insert(address(relation), mapping.clone());
        Ok(mapping)
    }
}

fn address(relation: &Arc<Relation>) -> usize {
    Arc::as_ptr(relation) as usize
}
