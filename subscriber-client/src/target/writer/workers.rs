//! What a transaction on a Citus coordinator needs, so that its workers write as the coordinator does.

use rustc_hash::FxHashSet;

use super::{FixedSettings, SETTINGS, SHORT_LOCK_TIMEOUT, Writer};
use crate::model::error::Result;
use crate::model::oid::TargetOid;
use crate::pg::{ToSql, citus, settings};
use crate::target::{Expect, TargetTable};

/// What the open transaction has done about the workers of Citus.
#[derive(Default)]
pub(super) struct Workers {
    pub are_set_up: bool,
    pub has_short_lock_timeout: bool,
    /// The tables that it has written to as ordinary ones.
    others: FxHashSet<TargetOid>,
}

impl Writer {
    /// Lets the open transaction's COPY use a connection for each shard. That repays only a bulk load, and Citus may
    /// then refuse a write to a reference table.
    pub fn load_shards_in_parallel(&mut self) -> Result<()> {
        if self.workers.is_some() { self.queue(citus::CONNECTION_PER_SHARD) } else { Ok(()) }
    }

    /// Comes before every write to the table.
    pub(super) fn prepare_workers(&mut self, table: &TargetTable) -> Result<()> {
        let Some(workers) = &mut self.workers else { return Ok(()) };
        if !table.is_of_citus() {
            workers.others.insert(table.oid);
            return Ok(());
        }
        table.check_distribution()?;
        if std::mem::replace(&mut workers.are_set_up, true) {
            return Ok(());
        }

        let lock_timeout = if workers.has_short_lock_timeout { SHORT_LOCK_TIMEOUT } else { "0" };
        for query in citus::set_everywhere(
            SETTINGS
                .into_iter()
                .chain(settings::for_workers())
                .chain([("lock_timeout", lock_timeout)]),
        ) {
            self.queue_query(query, Expect::Anything)?;
        }
        if !self.differing.is_empty() {
            self.fixed = FixedSettings::Unknown;
        }
        // Citus commits a write to one shard in one phase, and so apart from the position. After a COPY it uses two.
        let copy = format!("COPY {} FROM STDIN", table.name.quoted());
        self.execute(&copy)?;
        self.connection()?.end_copy(false).map(drop)
    }

    /// Fails the transaction if it took a distributed table for an ordinary one.
    pub(super) fn queue_distribution_check(&mut self) -> Result<()> {
        // A table that has been distributed since it was described has this trigger.
        const IS_DISTRIBUTED: &str = "SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = ANY ($1::oid[]) AND tgisinternal \
            AND pg_catalog.starts_with(tgname::text, 'truncate_trigger_')";
        let others: Vec<TargetOid> =
            self.workers.iter_mut().flat_map(|workers| workers.others.drain()).collect();
        if !others.is_empty() {
            self.queue_fixed(IS_DISTRIBUTED, &[others.to_sql()], Expect::Rows(0))?;
        }
        Ok(())
    }
}
