//! Where Citus keeps a table's rows.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::model::error::{Error, Result};
use crate::model::oid::TargetOid;
use crate::pg::{Connection, bind};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Distribution {
    /// Each row is in one shard, by the hash of this column.
    ByColumn(String),
    /// A table of a distributed schema.
    OneShard,
    /// Each node has all rows, in places of its own.
    Reference,
    /// On the coordinator. Citus takes over a local table that has a foreign key to a reference table.
    Local,
    /// By range or append, or with several copies of a shard, all of which Citus has deprecated.
    Unsupported,
}

impl Distribution {
    /// Those of these tables that Citus manages.
    pub fn read(oids: &[TargetOid], target: &mut Connection) -> Result<FxHashMap<TargetOid, Self>> {
        if !target.has_citus()? {
            return Ok(FxHashMap::default());
        }
        if !target.holds("(SELECT groupid = 0 FROM pg_dist_local_group)")? {
            return Err(Error::stop(
                "the target is a worker of a Citus cluster",
                "point --target at the coordinator",
            ));
        }
        let found: Vec<(TargetOid, Self)> =
            target.column(bind!(include_str!("distribution.sql"), oids))?;
        Ok(found.into_iter().collect())
    }

    /// Whether a `ctid` that was read can be used to write. A local table can become a reference table in place.
    pub fn has_one_copy(&self) -> bool {
        matches!(self, Self::ByColumn(_) | Self::OneShard)
    }
}
