//! How large the tables are at the snapshot, and the chunks that they are read in.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::model::error::{Error, Result};
use crate::model::oid::SourceOid;
use crate::pg::{Connection, bind};
use crate::source::{PublishedTables, Snapshot, SourceTable};

/// A smaller chunk does not repay its round trips.
const MIN_PAGES: u32 = 512;

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Size {
    /// Of the largest partition.
    pub pages: u32,
    pub rows: f64,
}

impl Size {
    /// The pages of each chunk, or `None` for a table that is read whole. The last chunk has no end.
    pub fn split(&self, workers: usize) -> Vec<Option<Range<u32>>> {
        let count = (self.pages / MIN_PAGES).clamp(1, workers as u32);
        let step = self.pages / count;
        let end = |index: u32| if index + 1 == count { u32::MAX } else { (index + 1) * step };
        (0..count).map(|index| (count > 1).then(|| index * step..end(index))).collect()
    }
}

/// The sizes, in one round trip. Fails unless the snapshot has the tables as they were described
/// before it was taken.
pub fn measure(
    tables: &[&SourceTable],
    published: &PublishedTables,
    snapshot: &Snapshot,
    source: &mut Connection,
) -> Result<FxHashMap<SourceOid, Size>> {
    let (roots, members): (Vec<SourceOid>, Vec<SourceOid>) = tables
        .iter()
        .flat_map(|table| table.fingerprint.oids().map(|member| (table.oid(), member)))
        .unzip();
    // A table that was never analyzed is taken to have rows of about 100 bytes.
    let sizes = bind!(
        "SELECT json_build_array(root::int8, json_build_object('pages', max(pages), 'rows', \
             sum(pages * CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages ELSE 80 END))) \
         FROM unnest($1::oid[], $2::oid[]) AS t (root, member) JOIN pg_class c ON c.oid = member, \
         coalesce(pg_relation_size(c.oid) / current_setting('block_size')::int, 0) AS pages GROUP BY root",
        roots,
        members
    );
    let oids: Vec<SourceOid> = tables.iter().map(|table| table.oid()).collect();
    let begin = snapshot.begin_statements().map(|statement| bind!(statement));
    let describe = published.request_some(source.major_version(), &oids);
    let replies = source.run_all(
        begin.into_iter().chain(describe).chain(["COMMIT".into(), sizes.column_as_json()]),
    );
    let replies = replies.map_err(|error| snapshot.explain(error))?;
    let [described @ .., _commit, sizes] = replies.as_slice() else {
        return Err(Error::unexpected("too few results"));
    };
    let at_snapshot = published.parse_some(described)?;
    let at_snapshot = at_snapshot.by_oid();
    for table in tables {
        let is_same = |then: &&SourceTable| {
            then.name == table.name
                && then.columns == table.columns
                && then.fingerprint.is_unchanged_since(&table.fingerprint)
        };
        if !at_snapshot.get(&table.oid()).is_some_and(is_same) {
            return Err(Error::concurrent_ddl(format!(
                "{} changed while its snapshot was taken",
                table.name
            )));
        }
    }
    Ok(sizes.json::<(SourceOid, Size)>()?.into_iter().collect())
}
