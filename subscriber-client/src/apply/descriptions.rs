//! How much a stream remembers of tables that are gone, or that have had other columns.
//!
//! A description holds for the rest of its stream, in the walsender and in the client. So only a new stream frees it.

use pgmi_core::model::oid::SourceOid;
use pgmi_core::tables::{TableRecord, TableSet};
use pgmi_wire::Relation;
use rustc_hash::FxHashMap;

/// All sizes are in columns. A relation costs about this many beside its own.
const SIZE_OF_RELATION: usize = 10;
/// This takes a megabyte or two.
const MIN_OUTDATED: usize = 10_000;

#[derive(Default)]
pub struct Descriptions {
    /// The size of each table's latest description.
    latest: FxHashMap<SourceOid, usize>,
    total: usize,
    /// The total when it was last found to be mostly current.
    judged: usize,
}

impl Descriptions {
    pub fn add(&mut self, relation: &Relation) {
        let size = SIZE_OF_RELATION + relation.columns.len();
        self.latest.insert(SourceOid(relation.oid), size);
        self.total += size;
    }

    /// Whether a new stream would need much less memory.
    pub fn is_mostly_outdated(&mut self, tables: &TableSet) -> bool {
        if self.total < MIN_OUTDATED.max(self.judged + MIN_OUTDATED / 10) {
            return false;
        }
        self.judged = self.total;
        let current: usize =
            tables.published().map(TableRecord::oid).filter_map(|oid| self.latest.get(&oid)).sum();
        self.total - current >= MIN_OUTDATED.max(current)
    }
}
