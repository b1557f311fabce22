//! One published table, as the source's catalog describes it.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::fingerprint::{
    ColumnFacts, ColumnVersion, Fingerprint, Membership, Partition, RowFilter, Storage, TypeVersion,
};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::model::types::{Type, Types};
use pgmi_wire::{Column, Relation};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::replica_identity::IS_IDENTITY_INDEX;
use crate::pg::Connection;

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct SourceColumn {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub type_name: String,
    generated: String,
    #[serde(skip)]
    pub is_key: bool,
}

impl SourceColumn {
    pub fn is_generated(&self) -> bool {
        !self.generated.is_empty()
    }
}

#[derive(Debug)]
pub struct SourceTable {
    pub name: TableName,
    pub is_partitioned: bool,
    /// The published columns. They may be out of date if nothing else about the table has changed.
    pub columns: Vec<SourceColumn>,
    /// Whether a column list leaves out a column that the target cannot generate.
    pub leaves_out_columns: bool,
    pub fingerprint: Fingerprint,
    pub column_facts: ColumnFacts,
    /// While one of its partitions is half detached, the statement that ends that.
    pub pending_detach: Option<String>,
    /// The rows of `pg_publication_rel` whose filters a row may pass. Empty if all rows are sent.
    pub(super) filter_rows: Vec<u32>,
    /// A publication sends it through its root only because of `enum_hash_via_root`.
    pub(super) needs_routing: bool,
    /// A generated column of its key that no publication has, and that only `pgmi_output` sends.
    pub(super) unpublished_key: Option<String>,
    /// It changes whenever the name or the fingerprint may have.
    pub digest: i64,
}

impl SourceTable {
    pub fn oid(&self) -> SourceOid {
        self.fingerprint.oid
    }

    /// The indexes, among the published columns, of the replica identity's, or else the primary key's.
    pub fn unique_key(&self, source: &mut Connection) -> Result<Option<Vec<usize>>> {
        let query = format!(
            "SELECT unnest(key) FROM (SELECT indkey[:indnkeyatts - 1] AS key FROM pg_index JOIN pg_class c ON c.oid = indrelid WHERE c.oid = $1 \
             AND ({IS_IDENTITY_INDEX} OR indisprimary) ORDER BY {IS_IDENTITY_INDEX} DESC LIMIT 1) AS i"
        );
        let query = source.spell(bind!(query, self.oid()));
        let numbers: Vec<i16> = source.column(query)?;
        let index = |number: &i16| self.columns.iter().position(|column| column.number == *number);
        Ok(numbers.iter().map(index).collect::<Option<Vec<usize>>>().filter(|key| !key.is_empty()))
    }

    /// The table as the stream would describe its inserts.
    pub fn relation(&self, types: &Types) -> Relation {
        let mut relation = Relation::default();
        relation.oid = self.oid().0;
        (relation.schema, relation.name) = (self.name.schema.clone(), self.name.name.clone());
        for source in &self.columns {
            let mut column = Column::default();
            (column.name, column.type_name) = (source.name.clone(), source.type_name.clone());
            column.type_shape =
                types.get(&source.type_oid).map(Type::binary_signature).unwrap_or_default();
            column.key = source.is_key;
            relation.text |= column.type_shape.is_empty();
            relation.columns.push(column);
        }
        relation
    }
}

/// One catalog row by which a publication covers a table or one of its ancestors.
#[derive(Deserialize)]
struct Coverage {
    publication: u32,
    #[serde(flatten)]
    membership: Membership,
    is_own: bool,
    is_whole: bool,
    via_root: bool,
    is_routing: bool,
    stored_generated: bool,
    filter: Option<Filter>,
    column_list: Option<Vec<i16>>,
}

#[derive(Deserialize)]
struct Filter {
    row: u32,
    digest: String,
}

/// A row of `describe_tables.sql`.
#[derive(Deserialize)]
pub(super) struct Described {
    oid: SourceOid,
    schema: String,
    name: String,
    digest: i64,
    is_partitioned: bool,
    filenode: u32,
    toast_table: Option<u32>,
    tablespace: u32,
    is_from_truncate: bool,
    sends_truncate: bool,
    /// The numbers of the replica identity's columns.
    key: Option<Vec<i16>>,
    coverage: Vec<Coverage>,
    partitions: Vec<Partition>,
    columns: Option<Vec<SourceColumn>>,
    old_rows_values: Option<FxHashMap<String, String>>,
    /// A partition that a publication names with a row filter or a column list of its own.
    filtered_partition: Option<String>,
    pending_detach: Option<String>,
}

impl Described {
    /// Combines the publications' terms, by the same rules as the plugin's.
    pub fn resolve(self, types: &Types) -> Result<SourceTable> {
        let name = TableName { schema: self.schema, name: self.name };
        let needs_routing = self.coverage.iter().any(|row| row.is_routing && !row.via_root);
        if let Some(partition) = self.filtered_partition.filter(|_| needs_routing) {
            return Err(Error::stop(
                format!(
                    "{name} is partitioned by the hash of an enum, so its rows must come through it, where the row filter or \
                     column list of {partition} would not apply"
                ),
                format!(
                    "on the source, give that filter or list to {name} itself, in a publication with publish_via_partition_root"
                ),
            ));
        }
        let mut columns = self.columns.unwrap_or_default();
        let key = self.key.unwrap_or_default();
        columns.sort_by_key(|column| column.number);
        columns.iter_mut().for_each(|column| column.is_key = key.contains(&column.number));
        let mut filters = Vec::new();
        let mut lists = Vec::new();
        let mut choices = Vec::new();
        let mut unpublished_key = None;
        for rows in self.coverage.chunk_by(|a, b| a.publication == b.publication) {
            if self.is_partitioned && !rows[0].via_root && !rows[0].is_routing {
                continue;
            }
            let mut own = rows.iter().filter(|row| row.is_own);
            let terms = own.clone().next().filter(|_| own.all(|row| !row.is_whole));
            let list = terms.and_then(|terms| terms.column_list.clone());
            let is_sent = |column: &&SourceColumn| match (&list, column.generated.as_str()) {
                (Some(list), _) => list.contains(&column.number),
                (None, "") => true,
                (None, generated) => {
                    generated == "s" && (rows[0].stored_generated || column.is_key)
                }
            };
            if list.is_none() && !rows[0].stored_generated {
                unpublished_key =
                    columns.iter().find(|column| column.is_key && column.is_generated());
            }
            choices.push(columns.iter().filter(is_sent).cloned().collect::<Vec<_>>());
            filters.push(terms.and_then(|terms| terms.filter.as_ref()));
            lists.push(list);
        }
        choices.dedup();
        if choices.len() > 1 {
            return Err(Error::stop(
                format!("the publications have different column lists for {name}"),
                "give them the same list, or name only one of them in --publication",
            ));
        }
        // One publication without a filter cancels the others' filters.
        let filters: Option<Vec<&Filter>> = filters.into_iter().collect();
        let filter_rows = filters.iter().flatten().map(|filter| filter.row).collect();
        let row_filter = match filters {
            Some(all) => RowFilter::Digest(sql::join(all.iter().map(|filter| &filter.digest), " ")),
            None => RowFilter::None,
        };
        let is_published = |action: &char| {
            self.coverage.iter().any(|row| row.membership.actions.contains(*action))
        };
        let members_of = |column: &SourceColumn| {
            Some((column.name.clone(), types.get(&column.type_oid)?.members.as_ref()?.concat()))
        };
        let column_facts = ColumnFacts {
            old_rows_values: self.old_rows_values.unwrap_or_default(),
            type_members: columns.iter().filter_map(members_of).collect(),
        };
        let version = |column: &SourceColumn| ColumnVersion {
            number: column.number,
            name: column.name.clone(),
            type_version: column_facts
                .type_members
                .get(&column.name)
                .and_then(|members| TypeVersion::of(members)),
        };
        // These two facts would excuse the new file of a TRUNCATE, which the target then has not had.
        let misses_truncates = !self.sends_truncate && is_published(&'t');
        let fingerprint = Fingerprint {
            oid: self.oid,
            memberships: self.coverage.iter().map(|row| row.membership.clone()).collect(),
            actions: "iudt".chars().filter(is_published).collect(),
            row_filter,
            column_list: lists.pop().flatten(),
            partitions: self.partitions,
            storage: Storage {
                filenode: self.filenode,
                toast_table: self.toast_table.filter(|_| !misses_truncates),
                tablespace: self.tablespace,
                is_from_truncate: self.is_from_truncate && !misses_truncates,
            },
            columns: Some(columns.iter().map(version).collect()),
            unlisted: None,
        };
        let sent = choices.pop().unwrap_or_default();
        Ok(SourceTable {
            name,
            leaves_out_columns: columns
                .iter()
                .any(|column| !column.is_generated() && !sent.contains(column)),
            is_partitioned: self.is_partitioned,
            columns: sent,
            fingerprint,
            column_facts,
            pending_detach: self.pending_detach,
            filter_rows,
            needs_routing,
            unpublished_key: unpublished_key.map(|column| column.name.clone()),
            digest: self.digest,
        })
    }
}
