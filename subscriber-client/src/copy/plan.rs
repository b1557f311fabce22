//! How the tables are at the snapshot, and in which relations their blocks are read.

use std::sync::Arc;

use pgmi_core::bind;
use pgmi_core::model::blocks::BlockRange;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::TableName;
use pgmi_core::model::types::Types;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::pg::Connection;
use crate::source::{PublishedTables, RowFilters, SourceTable};
use crate::telemetry::Amount;

/// A row of `sizes.sql`.
#[derive(Deserialize)]
struct Size {
    oid: SourceOid,
    is_locked: bool,
    blocks: u32,
    bytes: u64,
    rows: u64,
    has_statistics: bool,
    is_heap: bool,
    is_readable: bool,
}

/// The table, or one of its partitions.
pub struct MeasuredRelation {
    pub oid: SourceOid,
    pub name: TableName,
    /// Every row that the snapshot sees is in these. It is at least 1, so that each table is read.
    pub blocks: u32,
    /// With a share of the TOAST table.
    pub bytes_per_block: u64,
}

pub struct TablePlan {
    pub table: Arc<SourceTable>,
    /// The condition for its published rows.
    pub filter: String,
    /// In the order of their OIDs.
    pub relations: Vec<MeasuredRelation>,
    /// False if its rows cannot be told apart by their blocks.
    pub can_be_split: bool,
    has_range_scans: bool,
    pub estimated_rows: u64,
    /// Whether that estimate is from ANALYZE.
    pub has_statistics: bool,
}

impl TablePlan {
    /// Whether a range of blocks can be read on its own. If not, asking for any blocks takes a scan of all.
    pub fn reads_ranges(&self) -> bool {
        self.can_be_split && self.has_range_scans
    }
    pub fn blocks(&self) -> Vec<BlockRange> {
        let all = |r: &MeasuredRelation| BlockRange { relation: r.oid, first: 0, end: r.blocks };
        self.relations.iter().map(all).collect()
    }

    pub fn relation(&self, oid: SourceOid) -> Option<&MeasuredRelation> {
        self.relations.get(self.relations.binary_search_by_key(&oid, |r| r.oid).ok()?)
    }

    pub fn bytes_in(&self, range: BlockRange) -> u64 {
        self.relation(range.relation).map_or(0, |r| r.bytes_per_block * u64::from(range.count()))
    }

    pub fn total(&self) -> Amount {
        let bytes = self.blocks().into_iter().map(|range| self.bytes_in(range)).sum();
        Amount { rows: self.estimated_rows, bytes }
    }

    /// Makes it one relation that is read through the table's own name.
    pub fn read_through_root(&mut self) {
        let blocks = self.relations.iter().map(|relation| relation.blocks).max().unwrap_or(1);
        let bytes_per_block = self.total().bytes.div_ceil(blocks.into()).max(1);
        // One scan goes through the same blocks of each partition in turn.
        self.can_be_split &= self.has_range_scans || !self.table.is_partitioned;
        let oid = self.table.oid();
        let name = self.table.name.clone();
        self.relations = vec![MeasuredRelation { oid, name, blocks, bytes_per_block }];
    }
}

/// The tables as a snapshot sees them.
pub struct Measured {
    tables: FxHashMap<SourceOid, Arc<SourceTable>>,
    pub types: Types,
    sizes: FxHashMap<SourceOid, Size>,
    filters: RowFilters,
    has_range_scans: bool,
}

impl Measured {
    /// `source` is inside the snapshot's transaction. It is left with no lock.
    pub fn read(
        oids: &[SourceOid],
        published: &PublishedTables,
        source: &mut Connection,
    ) -> Result<Self> {
        let sizes = source.spell(bind!(include_str!("sizes.sql"), oids));
        let replies = source.run_all(
            (["SAVEPOINT measure".into()].into_iter())
                .chain(published.request_some(source.capabilities(), oids))
                .chain([sizes.rows_as_json(), "ROLLBACK TO measure".into()]),
        )?;
        let [described @ .., sizes, _rollback] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        let PublishedTables { tables, types, .. } = published.parse_some(described)?;
        let sizes: FxHashMap<SourceOid, Size> =
            sizes.json::<Size>()?.into_iter().map(|size| (size.oid, size)).collect();
        // Printing a filter would wait for its table's lock.
        let is_locked = |oid: SourceOid| sizes.get(&oid).is_some_and(|size| size.is_locked);
        let unlocked = tables.iter().filter(|table| !table.fingerprint.oids().any(is_locked));
        let filters = RowFilters::read(&unlocked.map(Arc::as_ref).collect::<Vec<_>>(), source)?;
        let tables = tables.into_iter().map(|table| (table.oid(), table)).collect();
        Ok(Self {
            tables,
            types,
            sizes,
            filters,
            has_range_scans: source.capabilities().has_tid_range_scans,
        })
    }

    /// `listed` is the table as it was described before the snapshot was taken. Only if it was already
    /// published then does the stream have all changes of the transactions that commit after it.
    pub fn plan(&self, listed: &SourceTable) -> Result<TablePlan> {
        let is_same =
            |table: &&Arc<SourceTable>| table.fingerprint.is_published_as(&listed.fingerprint);
        let table = self.tables.get(&listed.oid()).filter(is_same).ok_or_else(|| {
            Error::concurrent_ddl("its publications changed while its snapshot was taken".into())
        })?;
        let partitions = table.fingerprint.partitions.iter();
        let members = (partitions.filter_map(|member| Some((member.oid, member.name.as_ref()?))))
            .chain([(table.oid(), &table.name)]);
        let leaves: Vec<(&Size, &TableName)> =
            members.filter_map(|(oid, name)| Some((self.sizes.get(&oid)?, name))).collect();
        if leaves.iter().any(|(size, _)| size.is_locked) {
            return Err(Error::concurrent_ddl("it is locked on the source".into()));
        }
        let relation = |&(size, name): &(&Size, &TableName)| {
            let blocks = size.blocks.max(1);
            let bytes_per_block = size.bytes.div_ceil(blocks.into()).max(1);
            MeasuredRelation { oid: size.oid, name: name.clone(), blocks, bytes_per_block }
        };
        let mut plan = TablePlan {
            table: table.clone(),
            filter: self.filters.condition(table)?,
            relations: leaves.iter().map(relation).collect(),
            can_be_split: leaves.iter().all(|(size, _)| size.is_heap),
            has_range_scans: self.has_range_scans,
            estimated_rows: leaves.iter().map(|(size, _)| size.rows).sum(),
            has_statistics: leaves.iter().all(|(size, _)| size.has_statistics),
        };
        plan.relations.sort_by_key(|relation| relation.oid);
        // One partition at a time is faster, but the role may have privileges only on the root.
        if leaves.is_empty() || leaves.iter().any(|(size, _)| !size.is_readable) {
            plan.read_through_root();
        }
        Ok(plan)
    }
}
