//! Reading which of the target's tables Citus manages.

use std::collections::BTreeSet;

use pgmi_core::bind;
use pgmi_core::model::dialect::{Dialect, Distribution};
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::settings;
use rustc_hash::FxHashMap;

use crate::pg::{Connection, has_citus, set_everywhere};

/// The dialect of each of these tables that is no plain table of PostgreSQL.
pub fn read_dialects(
    oids: &[TargetOid],
    target: &mut Connection,
) -> Result<FxHashMap<TargetOid, Dialect>> {
    if !has_citus(target)? {
        return Ok(FxHashMap::default());
    }
    if !target.holds("(SELECT groupid = 0 FROM pg_dist_local_group)")? {
        return Err(Error::stop(
            "the target is a worker of a Citus cluster",
            "point --target at the coordinator",
        ));
    }
    let found: Vec<(TargetOid, Distribution)> =
        target.column(bind!(include_str!("distribution.sql"), oids))?;
    Ok(found
        .into_iter()
        .map(|(table, distribution)| (table, Dialect::Citus(distribution)))
        .collect())
}

/// A condition that the relation `object_id` is a shard, which Citus makes and drops together with its table.
pub fn is_shard_condition(target: &mut Connection) -> Result<&'static str> {
    Ok(if has_citus(target)? { "relation_is_a_known_shard(object_id)" } else { "false" })
}

/// Citus has no snapshot of a whole cluster. So this reads on each worker, whose transaction then keeps its own.
pub fn begin_on_workers(target: &mut Connection) -> Result<bool> {
    if !has_citus(target)? {
        return Ok(false);
    }

    target.run_all(set_everywhere(settings::for_workers().chain([("search_path", "")])))?;
    let tables: Vec<String> = target.column(
"SELECT DISTINCT ON (repmodel = 't', groupid) logicalrelid::text FROM pg_dist_partition JOIN pg_dist_shard USING (logicalrelid) \
         JOIN pg_dist_placement USING (shardid) WHERE logicalrelid IN (SELECT target FROM pgmi.table_state) \
         AND has_table_privilege(logicalrelid, 'SELECT') ORDER BY repmodel = 't', groupid, logicalrelid")?;
    for table in BTreeSet::from_iter(tables) {
        target.execute(&format!("SELECT 1 FROM {table} WHERE ctid = '(0,0)'"))?;
    }
    Ok(true)
}
