//! Reading the target's catalog: its tables' names, their descriptions, and whether they are empty.

use std::borrow::Cow;
use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::captured::OLD_ROWS_VALUE;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::settings::{self, INDEX_SCANS_ONLY, Scope};
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::model::types::{self, Type};
use pgmi_core::sql::equality::{self, DefaultEquality, Equality};
use pgmi_core::sql::{TargetTable, UniqueExpressions};
use pgmi_core::tables::TargetNames;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;

use super::dialect::read_dialects;
use super::{code, description};
use crate::pg::Connection;

/// A statement names no more tables than this, since it locks each.
pub const TABLES_PER_STATEMENT: usize = 100;

/// The descriptions that have been read. Each is read when it is first needed.
pub struct Catalog {
    tables: FxHashMap<TargetOid, Arc<TargetTable>>,
    /// By type, and by operator class.
    default_equalities: FxHashMap<u32, Equality>,
    class_equalities: FxHashMap<u32, Equality>,
    /// A digest of the replica triggers and rules, from before the descriptions were read.
    triggers: Option<String>,
    source: Capabilities,
}

impl Catalog {
    pub fn new(source: Capabilities) -> Self {
        Self {
            tables: FxHashMap::default(),
            default_equalities: FxHashMap::default(),
            class_equalities: FxHashMap::default(),
            triggers: None,
            source,
        }
    }

    pub fn get(&self, oid: TargetOid) -> Option<&Arc<TargetTable>> {
        self.tables.get(&oid)
    }

    pub fn forget(&mut self, oid: TargetOid) {
        self.tables.remove(&oid);
    }

    pub fn forget_all(&mut self) {
        self.tables.clear();
    }

    /// Forgets the tables that have been renamed or dropped.
    pub fn keep_if_named(&mut self, names: &TargetNames) {
        self.tables.retain(|&oid, table| names.name_of(oid) == Some(&table.name));
    }

    /// Whether a replica trigger or rule has been added or dropped since the last call, or a partition's expression, a BRIN
    /// index or a mark for CLUSTER.
    pub fn have_triggers_changed(&mut self, target: &mut Connection) -> Result<bool> {
        let now = target.query(
            "SELECT concat((SELECT sum(oid::int8) FROM pg_trigger WHERE tgenabled IN ('R', 'A')), ' ', \
             (SELECT sum(oid::int8) FROM pg_rewrite WHERE ev_enabled IN ('R', 'A')), ' ', \
             (SELECT sum(indexrelid::int8) FROM pg_index WHERE indisclustered OR indclass[0] IN (SELECT oid FROM pg_opclass WHERE opcmethod = 3580)), ' ', \
             (SELECT sum(hashtext(tree)) FROM pg_inherits, (SELECT conrelid, conbin::text FROM pg_constraint WHERE conbin IS NOT NULL \
                 UNION ALL SELECT indrelid, concat(indexprs, indpred) FROM pg_index WHERE indexprs IS NOT NULL OR indpred IS NOT NULL) \
              AS own (id, tree) WHERE id = inhrelid))",
        )?;
        let before = self.triggers.replace(now.get(0)?);
        Ok(before.is_some() && before != self.triggers)
    }

    /// `None` if the table has been dropped.
    pub fn find(
        &mut self,
        target: &mut Connection,
        oid: TargetOid,
    ) -> Result<Option<Arc<TargetTable>>> {
        self.load(target, [oid])?;
        Ok(self.get(oid).cloned())
    }

    /// The tables that these names of the source stand for now.
    pub fn find_named<'a>(
        &mut self,
        target: &mut Connection,
        wanted: impl Iterator<Item = &'a TableName>,
        map: &NameMap,
    ) -> Result<FxHashMap<&'a TableName, Arc<TargetTable>>> {
        let wanted: Vec<(&TableName, Cow<TableName>)> =
            wanted.map(|name| (name, map.apply(name))).collect();
        let names = read_names(target, wanted.iter().map(|(_, mapped)| mapped.as_ref()), &[])?;
        let found = wanted.iter().filter_map(|(name, mapped)| Some((*name, names.named(mapped)?)));
        self.load(target, found.clone().map(|(_, oid)| oid))?;
        Ok(found.filter_map(|(name, oid)| Some((name, self.get(oid)?.clone()))).collect())
    }

    /// Reads those of these tables that are not yet known.
    pub fn load(
        &mut self,
        target: &mut Connection,
        oids: impl IntoIterator<Item = TargetOid>,
    ) -> Result<()> {
        let mut oids: Vec<TargetOid> =
            oids.into_iter().filter(|oid| !self.tables.contains_key(oid)).collect();
        oids.sort_unstable();
        oids.dedup();
        if oids.is_empty() {
            return Ok(());
        }
        if self.triggers.is_none() {
            self.have_triggers_changed(target)?;
        }
        let column_types = bind!(
            "SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0",
            oids
        );
        let [members, columns] = description::queries(&oids, target.capabilities());
        let replies = target.run_all([
            INDEX_SCANS_ONLY.into(),
            members,
            columns,
            types::query(column_types, target.capabilities()),
            code::query(&oids, false),
        ])?;
        let [_, members, columns, types, code] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        let types = types::by_oid(types.json()?);
        let tables = description::parse(members, columns)?;
        let classes = tables
            .iter()
            .flat_map(TargetTable::indexes)
            .flat_map(|index| index.keys.iter().flatten());
        let scalars = types.values().flat_map(|kind| kind.scalars.iter().copied());
        self.load_equalities(target, scalars.collect(), classes.map(|key| key.class).collect())?;
        let mut code = code::parse(code)?;
        let mut dialects = read_dialects(&oids, target)?;
        // Before 17, the binary form of an infinite interval reads as a finite one.
        let misreads_intervals =
            self.source.has_infinite_intervals && !target.capabilities().has_infinite_intervals;
        let share = |(oid, mut kind): (u32, Type)| {
            kind.is_portable &= !(misreads_intervals && kind.contains_any_of(&["interval"]));
            (oid, Arc::new(kind))
        };
        let types: FxHashMap<u32, Arc<Type>> = types.into_iter().map(share).collect();
        for mut table in tables {
            table.dialect = dialects.remove(&table.oid).unwrap_or_default();
            table.code = code.remove(&table.oid);
            for key in (table.unique_indexes.iter_mut().chain(&mut table.other_indexes))
                .flat_map(|index| index.keys.iter_mut().flatten())
            {
                let equality = self.class_equalities.get(&key.class).ok_or_else(|| {
                    Error::concurrent_ddl("an operator class was dropped".to_owned())
                })?;
                key.equality = equality.with_collation(key.collation.take());
            }
            for column in &mut table.columns {
                column.type_info = types.get(&column.type_oid).cloned().unwrap_or_default();
                column.equality = Equality::default_of(&column.type_info, &self.default_equalities);
            }
            self.tables.insert(table.oid, Arc::new(table));
        }
        Ok(())
    }

    /// Reads those that are not yet known. A type that had none may have got one since.
    fn load_equalities(
        &mut self,
        target: &mut Connection,
        types: FxHashSet<u32>,
        classes: FxHashSet<u32>,
    ) -> Result<()> {
        let types: Vec<u32> =
            types.into_iter().filter(|oid| !self.default_equalities.contains_key(oid)).collect();
        let classes: Vec<u32> =
            classes.into_iter().filter(|oid| !self.class_equalities.contains_key(oid)).collect();
        if types.is_empty() && classes.is_empty() {
            return Ok(());
        }
        let of_classes = format!(
            "SELECT json_build_array(id::int8, ({})) FROM unnest($1::oid[]) AS id",
            equality::of_class("id", "NULL")
        );
        let replies = target.run_all([
            bind!(equality::DEFAULTS_QUERY, types).rows_as_json(),
            bind!(of_classes, classes).column_as_json(),
        ])?;
        let [defaults, of_classes] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        let defaults = defaults.json::<DefaultEquality>()?;
        self.default_equalities
            .extend(defaults.into_iter().map(|found| (found.type_oid, found.equality)));
        self.class_equalities.extend(of_classes.json::<(u32, Equality)>()?);
        Ok(())
    }
}

/// The tables that have one of these names or one of these OIDs.
pub fn read_names<'a>(
    target: &mut Connection,
    names: impl Iterator<Item = &'a TableName>,
    oids: &[TargetOid],
) -> Result<TargetNames> {
    #[derive(Deserialize)]
    struct Row {
        oid: TargetOid,
        schema: String,
        name: String,
    }
    let (schemas, names): (Vec<&str>, Vec<&str>) =
        names.map(|table| (table.schema.as_str(), table.name.as_str())).unzip();
    let query = bind!(include_str!("names.sql"), schemas, names, oids);
    let rows: Vec<Row> =
        target.run_all([INDEX_SCANS_ONLY.into(), query])?.pop().unwrap_or_default().records()?;
    Ok(rows
        .into_iter()
        .map(|Row { oid, schema, name }| (oid, TableName { schema, name }))
        .collect())
}

/// Those of these tables that hold no rows.
pub fn find_empty(
    target: &mut Connection,
    tables: &[Arc<TargetTable>],
) -> Result<FxHashSet<TargetOid>> {
    let fix = format!(
        "on the target, grant SELECT, INSERT, UPDATE, DELETE, TRUNCATE on the table to {}",
        target.user()
    );
    let mut empty = FxHashSet::default();
    for some in tables.chunks(TABLES_PER_STATEMENT) {
        let probes = some.iter().map(|table| {
            format!(
                "SELECT {} WHERE NOT EXISTS (SELECT 1 FROM {} LIMIT 1)",
                table.oid,
                table.own_rows()
            )
        });
        // Planning can inline the function of an index.
        let user_path = bind!(format!("SELECT {}", settings::user_search_path(Scope::Transaction)));
        let replies =
            target.run_all([user_path, bind!(sql::join(probes, " UNION ALL ")).column_as_json()]);
        let mut replies =
            replies.map_err(|error| error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, &fix))?;
        empty.extend(replies.pop().unwrap_or_default().json::<TargetOid>()?);
    }
    Ok(empty)
}

/// For `TargetNames::old_rows_values`.
pub fn read_old_rows_values(
    target: &mut Connection,
    tables: &[TargetOid],
) -> Result<FxHashMap<(TargetOid, String), Option<String>>> {
    let query = format!(
        "SELECT json_build_array(attrelid::int8, attname, ({OLD_ROWS_VALUE})) FROM pg_attribute a \
         WHERE attrelid = ANY ($1) AND attnum > 0 AND NOT attisdropped"
    );
    let found: Vec<(TargetOid, String, Option<String>)> = target.column(bind!(query, tables))?;
    Ok(found.into_iter().map(|(table, column, value)| ((table, column), value)).collect())
}

/// It runs under the user's `search_path`, since planning can inline the function of an index.
pub fn count_rows(table: &TargetTable, target: &mut Connection) -> Result<u64> {
    let user_path = settings::user_search_path(Scope::Transaction);
    let count = format!("SELECT pg_catalog.count(*) FROM {}", table.own_rows());
    let replies =
        target.run(&format!("SELECT {user_path}; {count}; SET LOCAL search_path = ''"))?;
    replies.get(1).ok_or_else(|| Error::unexpected("too few results"))?.get(0)
}

/// Printing an expression locks its table, so this must run on the connection that writes.
pub fn read_unique_expressions(
    table: &TargetTable,
    writer: &mut Connection,
) -> Result<UniqueExpressions> {
    let query = format!(
        include_str!("unique_expressions.sql"),
        equality =
            equality::of_class("i.indclass[k]", "nullif(i.indcollation[k], 0)::regcollation")
    );
    writer
        .select_deparsed(bind!(query, table.oid))?
        .pop()
        .ok_or_else(|| Error::unexpected("no row"))
}
