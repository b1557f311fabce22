//! Builds the descriptions of tables from the rows of `members.sql` and `columns.sql`.

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::dialect::Dialect;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::Query;
use pgmi_core::model::sql::TableName;
use pgmi_core::sql::{Index, IndexKey, Member, MemberKind, TargetColumn, TargetTable, Triggers};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::pg::Reply;

#[derive(Deserialize)]
struct MemberRow {
    root: TargetOid,
    oid: TargetOid,
    schema: String,
    name: String,
    kind: MemberKind,
    is_unlogged: bool,
    name_digest: Option<i64>,
    partition_root: Option<String>,
    triggers: Option<Triggers>,
    has_rules: bool,
    relies_on_row_order: bool,
    lock_share: f64,
    has_not_valid: bool,
    generated: Option<Vec<String>>,
    partition_key: Option<PartitionKey>,
}

#[derive(Default, Deserialize)]
struct PartitionKey {
    is_hash: bool,
    columns: Vec<Option<String>>,
}

/// The other columns of the same row.
#[derive(Deserialize)]
struct IndexRow {
    /// `None` if the member has no index.
    index_oid: Option<u32>,
    index_name: String,
    /// It belongs to an index of the partition's parent.
    is_inherited: bool,
    is_btree_or_hash: bool,
    is_unique: bool,
    is_exclusion: bool,
    is_immediate: bool,
    is_replica_identity: bool,
    is_primary: bool,
    is_valid: bool,
    nulls_collide: bool,
    key_count: Option<usize>,
    /// These two have spaces between their numbers. An expression is column 0.
    numbers: String,
    classes: String,
    collations: Option<Vec<String>>,
    /// The columns in its expressions and predicate, with 0 for the whole row.
    in_expressions: Option<Vec<i16>>,
    column_names: Option<FxHashMap<i16, String>>,
}

/// The statements whose replies `parse` takes.
pub(super) fn queries(oids: &[TargetOid], target: Capabilities) -> [Query<'static>; 2] {
    let nulls_collide = if target.has_nulls_not_distinct { "indnullsnotdistinct" } else { "false" };
    let members = format!(include_str!("members.sql"), nulls_collide = nulls_collide);
    [bind!(members, oids), bind!(include_str!("columns.sql"), oids)]
}

/// The tables lack their types and equalities.
pub(super) fn parse(members: &Reply, columns: &Reply) -> Result<Vec<TargetTable>> {
    let mut by_table: FxHashMap<TargetOid, Vec<TargetColumn>> = FxHashMap::default();
    for column in columns.records::<TargetColumn>()? {
        by_table.entry(column.table_oid).or_default().push(column);
    }
    let (members, mut indexes) = (members.records::<MemberRow>()?, members.records::<IndexRow>()?);
    let mut tables = FxHashMap::<TargetOid, TargetTable>::default();
    let mut first = 0;
    for rows in members.chunk_by(|a, b| (a.root, a.oid) == (b.root, b.oid)) {
        let row = &rows[0];
        let indexes = &mut indexes[first..first + rows.len()];
        first += rows.len();
        indexes.sort_by_key(|i| (!i.is_replica_identity, !i.is_primary, i.index_oid));
        let table = (tables.entry(row.root))
            .or_insert_with(|| new_table(row, by_table.remove(&row.root).unwrap_or_default()));
        add_member(table, row, indexes)?;
    }
    Ok(tables.into_values().collect())
}

fn new_table(row: &MemberRow, mut columns: Vec<TargetColumn>) -> TargetTable {
    columns.sort_by_key(|column| column.number);
    TargetTable {
        oid: row.oid,
        name: TableName { schema: row.schema.clone(), name: row.name.clone() },
        name_digest: row.name_digest.unwrap_or_default(),
        is_partitioned: row.kind == MemberKind::Partitioned,
        partition_root: row.partition_root.clone(),
        family: Vec::new(),
        columns,
        unique_indexes: Vec::new(),
        other_indexes: Vec::new(),
        triggers: None,
        has_rules: false,
        relies_on_row_order: false,
        lock_share: 0.0,
        dialect: Dialect::Postgres,
        code: None,
    }
}

fn add_member(table: &mut TargetTable, row: &MemberRow, indexes: &[IndexRow]) -> Result<()> {
    let is_root = row.oid == table.oid;
    table.lock_share += row.lock_share;
    let mut identity_key = None;
    for described in indexes.iter().filter(|index| index.index_oid.is_some()) {
        let index = described.index(table, is_root)?;
        if table.is_partitioned && index.is_identity && index.is_immediate {
            identity_key.get_or_insert_with(|| index.columns.iter().flatten().cloned().collect());
        }
        if is_root && index.is_unique {
            table.unique_indexes.push(index);
        } else if is_root || !described.is_inherited && !table.other_indexes.contains(&index) {
            table.other_indexes.push(index);
        }
    }
    let own_generated = table.columns.iter().filter(|column| is_root && column.is_generated);
    let own_generated = own_generated.map(|column| column.name.clone());
    let key = row.partition_key.as_ref();
    table.family.push(Member {
        name: TableName { schema: row.schema.clone(), name: row.name.clone() }.to_string(),
        kind: row.kind,
        is_unlogged: row.is_unlogged,
        has_not_valid: row.has_not_valid,
        generated: row.generated.iter().flatten().cloned().chain(own_generated).collect(),
        partition_key: key.map(|key| key.columns.clone()).unwrap_or_default(),
        is_hash_partitioned: key.is_some_and(|key| key.is_hash),
        identity_key,
    });
    if let Some(own) = row.triggers {
        let all = table.triggers.get_or_insert_default();
        all.before_row |= own.before_row;
        all.after_insert |= own.after_insert;
        all.deferrable |= own.deferrable;
    }
    table.has_rules |= row.has_rules;
    table.relies_on_row_order |= row.relies_on_row_order;
    Ok(())
}

impl IndexRow {
    fn index(&self, table: &TargetTable, is_of_root: bool) -> Result<Index> {
        // The columns were read a moment after the indexes, and may have been dropped in between.
        let name_of = |number: i16| {
            let name = match &self.column_names {
                Some(names) => names.get(&number),
                None => table.columns.iter().find(|c| c.number == number).map(|c| &c.name),
            };
            name.cloned().ok_or_else(|| table.changed())
        };
        let numbers = self.numbers.split(' ').take(self.key_count.unwrap_or(0));
        let numbers = numbers.map(|number| number.parse().map_err(Error::unexpected));
        let numbers: Vec<i16> = numbers.collect::<Result<_>>()?;
        let mut used: Vec<i16> = numbers.iter().copied().filter(|&number| number != 0).collect();
        used.extend(self.in_expressions.iter().flatten());
        used.sort_unstable();
        used.dedup();
        let columns = used.into_iter().map(|number| (number > 0).then(|| name_of(number)));
        let key = |(at, (&number, class)): (usize, (&i16, &str))| {
            let collation = self.collations.as_ref().and_then(|names| names.get(at));
            Ok(IndexKey {
                column: name_of(number)?,
                class: class.parse().map_err(Error::unexpected)?,
                collation: collation.filter(|name| *name != "-").cloned(),
                equality: Default::default(),
            })
        };
        let is_usable = self.is_valid && !self.is_exclusion;
        let has_keys = is_usable && self.is_btree_or_hash && self.in_expressions.is_none();
        let keys = numbers.iter().zip(self.classes.split(' ')).enumerate().map(key);
        Ok(Index {
            name: is_of_root.then(|| self.index_name.clone()),
            is_unique: self.is_unique || self.is_exclusion,
            is_immediate: self.is_immediate,
            is_identity: self.is_replica_identity || self.is_primary,
            can_be_searched: is_usable && !self.nulls_collide,
            columns: columns.map(Option::transpose).collect::<Result<_>>()?,
            keys: has_keys.then(|| keys.collect::<Result<_>>()).transpose()?,
        })
    }
}
