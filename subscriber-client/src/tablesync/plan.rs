//! How large the tables are at the snapshot, and the parts that they are read in.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::model::error::{Error, Result};
use crate::model::sql;
use crate::pg::{Connection, as_json};
use crate::source::{PublishedTables, Snapshot, SourceTable};

/// A smaller part does not repay its round trips.
const MIN_PAGES: u32 = 512;

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Size {
    oid: u32,
    /// Of the largest partition.
    pub pages: u32,
    pub rows: f64,
}

impl Size {
    /// The pages of each part, or `None` for a table that is read whole. The last part has no end.
    pub fn split(&self, workers: usize) -> Vec<Option<Range<u32>>> {
        let count = (self.pages / MIN_PAGES).clamp(1, workers as u32);
        let step = self.pages / count;
        let end = |index: u32| if index + 1 == count { u32::MAX } else { (index + 1) * step };
        (0..count).map(|index| (count > 1).then(|| index * step..end(index))).collect()
    }
}

/// The sizes by OID, in one round trip. Fails unless the snapshot has the tables as they were listed
/// before it was taken.
pub fn measure(
    tables: &[&SourceTable],
    published: &PublishedTables,
    snapshot: &Snapshot,
    source: &mut Connection,
) -> Result<FxHashMap<u32, Size>> {
    let leaves = tables.iter().flat_map(|table| {
        table.fingerprint.oids().map(|leaf| format!("({}, {leaf})", table.fingerprint.oid))
    });
    // A table that was never analyzed is taken to have rows of about 100 bytes.
    let query = as_json(&format!(
        "SELECT root::int8 AS oid, max(pages) AS pages, \
         sum(pages * CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages ELSE 80 END) AS rows \
         FROM (VALUES {}) AS t (root, leaf) JOIN pg_class c ON c.oid = leaf::oid, \
         coalesce(pg_relation_size(c.oid) / current_setting('block_size')::int, 0) AS pages GROUP BY root",
        sql::list(leaves)
    ));
    let list = PublishedTables::statements(source.major_version(), &published.publications);
    let replies = source.run(&format!("{}; {list}; COMMIT; {query}", snapshot.begin_statement()));
    let replies = replies.map_err(|error| snapshot.explain(error))?;
    let [listed @ .., _commit, sizes] = replies.as_slice() else {
        return Err(Error::unexpected("too few results"));
    };
    let (_, at_snapshot) = PublishedTables::parse(published.publications.clone(), listed)?;
    let by_name: FxHashMap<_, _> = at_snapshot.tables.iter().map(|t| (&t.name, t)).collect();
    for table in tables {
        let is_same = |then: &&SourceTable| {
            then.columns == table.columns && then.fingerprint == table.fingerprint
        };
        if !by_name.get(&table.name).is_some_and(is_same) {
            let name = &table.name;
            return Err(Error::Restart(format!("{name} changed while its snapshot was taken")));
        }
    }
    let sizes: Vec<Size> = sizes.json()?;
    Ok(sizes.into_iter().map(|size| (size.oid, size)).collect())
}
