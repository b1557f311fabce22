//! Finds the target table for each relation of the stream, and decides whether a change applies.

use std::collections::BTreeSet;
use std::sync::Arc;

use pgmi_wire::{Column, Lsn, Relation};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::error::{Error, Result};
use crate::model::sql::{TableName, literal};
use crate::pg::{Connection, Server};
use crate::store::tables::{State, TableState};
use crate::target::{Catalog, RelationMapping, SchemaMismatch, TargetTable};

/// What sessions learn, and the next ones ask the plugin for.
#[derive(Default)]
pub struct StreamOptions {
    pub ordered: bool,
    pub text_relations: BTreeSet<TableName>,
    /// Source tables that the stream showed and the state did not know.
    unknown_tables: FxHashSet<u32>,
}

pub struct RelationMap<'a> {
    /// The session's connection for names and state.
    pub control: &'a mut Connection,
    pub options: &'a mut StreamOptions,
    catalog: Catalog,
    pub source: Server,
    no_copy: bool,
    tables: Vec<TableState>,
    by_oid: FxHashMap<u32, usize>,
    by_name: FxHashMap<TableName, usize>,
    /// By the address of the relation, which the route keeps alive.
    relations: FxHashMap<usize, Arc<RelationMapping>>,
    ignored: FxHashSet<u32>,
}

impl<'a> RelationMap<'a> {
    pub fn new(
        control: &'a mut Connection,
        options: &'a mut StreamOptions,
        catalog: Catalog,
        source: &Server,
        tables: Vec<TableState>,
        no_copy: bool,
    ) -> Self {
        let places = || tables.iter().enumerate();
        Self {
            control,
            options,
            catalog,
            source: source.clone(),
            no_copy,
            by_oid: places().map(|(at, table)| (table.source.oid, at)).collect(),
            by_name: places().map(|(at, table)| (table.name.clone(), at)).collect(),
            tables,
            relations: FxHashMap::default(),
            ignored: FxHashSet::default(),
        }
    }

    /// Has the target's tables looked up again.
    pub fn forget(&mut self) {
        self.catalog.forget();
        self.relations.clear();
    }

    /// The route for a change that commits at `lsn`, or `None` if the change does not apply.
    pub fn find(
        &mut self,
        relation: &Arc<Relation>,
        lsn: Lsn,
    ) -> Result<Option<Arc<RelationMapping>>> {
        if !self.applies(relation, lsn)? {
            return Ok(None);
        }
        let address = Arc::as_ptr(relation) as usize;
        if let Some(mapping) = self.relations.get(&address) {
            return Ok(Some(mapping.clone()));
        }
        let table = self.table(relation)?;
        match RelationMapping::new(relation.clone(), table.clone()) {
            Ok(mapping) => {
                Ok(Some(self.relations.entry(address).or_insert(Arc::new(mapping)).clone()))
            }
            Err(SchemaMismatch::NeedsText) => {
                self.options.text_relations.insert(TableName::of(relation));
                Err(Error::Restart(format!(
                    "{} has other types on the target, so it goes as text",
                    table.name
                )))
            }
            Err(SchemaMismatch::MissingColumn(column)) => {
                Err(self.missing_column(relation, &table, &column))
            }
        }
    }

    /// As `find`, for a change that has no columns.
    pub fn find_table(
        &mut self,
        relation: &Relation,
        lsn: Lsn,
    ) -> Result<Option<Arc<TargetTable>>> {
        self.applies(relation, lsn)?.then(|| self.table(relation)).transpose()
    }

    /// Whether the table's changes apply from `lsn` on, with nothing to be found out first.
    pub fn is_settled(&self, relation: &Relation, lsn: Lsn) -> bool {
        self.by_oid.get(&relation.oid).map_or(self.no_copy, |&at| is_live(&self.tables[at], lsn))
    }

    fn applies(&mut self, relation: &Relation, lsn: Lsn) -> Result<bool> {
        if let Some(&at) = self.by_oid.get(&relation.oid) {
            return Ok(is_live(&self.tables[at], lsn));
        }
        let name = TableName::of(relation);
        let same_name = self.by_name.get(&name).map(|&at| is_live(&self.tables[at], lsn));
        if same_name == Some(false) {
            return Ok(false);
        }
        if self.no_copy {
            return Ok(true);
        }
        if self.options.unknown_tables.insert(relation.oid) {
            return Err(Error::Restart(format!("table {name} is new in the stream")));
        }
        if same_name.is_some() {
            return Ok(true);
        }
        // Were it published again, its copy would hold these changes.
        if self.ignored.insert(relation.oid) {
            log::warn!(
                "{name} left the publication before it was copied, so its changes are passed over"
            );
        }
        Ok(false)
    }

    /// A renamed table is looked for under its name at the time of the change, then its present one.
    fn table(&mut self, relation: &Relation) -> Result<Arc<TargetTable>> {
        let present = self.by_oid.get(&relation.oid).map(|&at| self.tables[at].name.clone());
        for name in [Some(TableName::of(relation)), present].into_iter().flatten() {
            let Some(table) = self.catalog.find(self.control, &name)? else { continue };
            if table.observes_order() && !std::mem::replace(&mut self.options.ordered, true) {
                return Err(Error::Restart(format!(
                    "{name} has a replica trigger or rule, so order is kept"
                )));
            }
            return Ok(table);
        }
        Err(SchemaMismatch::missing_table(relation, self.control))
    }

    /// Asks the source how its existing rows got the new column, since the stream does not show that.
    fn missing_column(&self, relation: &Relation, table: &TargetTable, column: &Column) -> Error {
        #[derive(serde::Deserialize, Default)]
        struct Existing {
            value: Option<String>,
            is_computed: bool,
        }
        let query = format!(
            "SELECT (attmissingval::text::text[])[1] AS value, \
             (atthasdef OR attidentity <> '') AND NOT atthasmissing AS is_computed \
             FROM pg_attribute WHERE attrelid = {} AND attname = {}",
            relation.oid,
            literal(&column.name)
        );
        let found =
            self.source.connect().and_then(|mut source| source.select_one::<Existing>(&query));
        let existing = found.ok().flatten().unwrap_or_default();
        let default = existing.value.map(|value| format!(" DEFAULT {}", literal(value)));
        let error =
            SchemaMismatch::missing_column(relation, table, column, &default.unwrap_or_default());
        if !existing.is_computed {
            return error;
        }
        Error::Stop(format!(
            "{error}\n  The source computed the column for its existing rows, and the stream does not carry \
             those values, so only a new copy can help with them: then run {}",
            table.name.resync_command()
        ))
    }
}

fn is_live(table: &TableState, lsn: Lsn) -> bool {
    table.state == State::Ready && table.copy_lsn.is_none_or(|copied| lsn >= copied)
}
