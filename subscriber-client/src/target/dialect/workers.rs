//! What a transaction on a Citus coordinator needs, so that its workers write as the coordinator does.

use pgmi_core::bind;
use pgmi_core::model::dialect::{Dialect, ServerDialect};
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::{Query, ToSql};
use pgmi_core::model::settings;
use pgmi_core::sql::TargetTable;
use rustc_hash::FxHashSet;

use crate::pg::set_everywhere;
use crate::target::pipeline::{Expect, Pipeline};

/// A table that has been distributed since it was described has this trigger.
const IS_DISTRIBUTED: &str = "SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = ANY ($1::oid[]) AND tgisinternal \
    AND pg_catalog.starts_with(tgname::text, 'truncate_trigger_')";

/// What a writer's open transaction has done about the workers. On plain PostgreSQL, it does nothing.
pub struct Workers {
    dialect: ServerDialect,
    are_set_up: bool,
    lock_timeout: &'static str,
    /// The tables that it has written to as ordinary ones.
    ordinary_tables: FxHashSet<TargetOid>,
}

impl Workers {
    pub fn new(dialect: ServerDialect) -> Self {
        Self {
            dialect,
            are_set_up: false,
            lock_timeout: "0",
            ordinary_tables: FxHashSet::default(),
        }
    }

    pub fn end_transaction(&mut self) {
        *self = Self::new(self.dialect);
    }

    /// A rollback to a savepoint may have undone their settings.
    pub fn forget_setup(&mut self) {
        self.are_set_up = false;
    }

    pub fn limit_lock_waits(&mut self, timeout: &'static str) {
        self.lock_timeout = timeout;
    }

    /// Citus tells by a warning that a worker has missed a commit, and nothing may be written until it has caught up.
    pub fn allow_pipelined_commit(&self) -> bool {
        self.dialect == ServerDialect::Postgres
    }

    pub fn bulk_load_setup(&self) -> Option<&'static str> {
        self.dialect.bulk_load_setup()
    }

    /// Comes before every write to the table. Returns whether it has given the transaction pgmi's own value settings.
    pub fn prepare_for(
        &mut self,
        table: &TargetTable,
        session: &[(&str, &str)],
        pipeline: &mut Pipeline,
    ) -> Result<bool> {
        if self.dialect == ServerDialect::Postgres {
            return Ok(false);
        }
        if table.dialect == Dialect::Postgres {
            self.ordinary_tables.insert(table.oid);
            return Ok(false);
        }
        table.dialect.check_supported(&table.name)?;
        if std::mem::replace(&mut self.are_set_up, true) {
            return Ok(false);
        }
        let all = session
            .iter()
            .copied()
            .chain(settings::for_workers())
            .chain([("lock_timeout", self.lock_timeout)]);
        for query in set_everywhere(all) {
            pipeline.queue_query(query, Expect::Anything)?;
        }
        // Citus commits a write to one shard in one phase, and so apart from the position. After a COPY it uses two.
        let connection = pipeline.connection()?;
        connection.execute(&format!("COPY {} FROM STDIN", table.name.quoted()))?;
        connection.end_copy(false).map(|_| true)
    }

    /// Fails the transaction if it took a distributed table for an ordinary one.
    pub fn queue_check(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let tables: Vec<TargetOid> = self.ordinary_tables.drain().collect();
        if tables.is_empty() {
            return Ok(());
        }
        pipeline.queue_fixed(IS_DISTRIBUTED, &[tables.to_sql()], Expect::Rows(0))
    }
}

/// The statements that give the rest of a transaction these settings wherever the table's rows are.
pub fn set_for(table: &TargetTable, settings: &[(&str, &str)]) -> Vec<Query<'static>> {
    match table.dialect {
        Dialect::Postgres => settings
            .iter()
            .map(|(name, value)| bind!(format!("SET LOCAL {name} = {value}")))
            .collect(),
        Dialect::Citus(_) => set_everywhere(settings.iter().copied()),
    }
}
