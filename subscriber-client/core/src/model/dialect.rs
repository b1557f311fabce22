//! Where a Citus cluster differs from one PostgreSQL server. This file has the decisions. The files named `dialect` in
//! `pg`, `target` and `preflight` carry out those that need a connection, and no other file asks which of the two it has.

use serde::Deserialize;

use super::error::{Error, Result};
use super::sql::{self, TableName, ident, literal};

/// Citus reaches the shards for TRUNCATE and DROP by triggers, which a replica's session does not fire.
const FIRE_TRIGGERS: &str =
    "SELECT pg_catalog.set_config('session_replication_role', 'origin', true)";
const SILENCE_TRIGGERS: &str =
    "SELECT pg_catalog.set_config('session_replication_role', 'replica', true)";

/// The dialect of a server. One that loads the library can create the extension at any time, so it counts as Citus.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum ServerDialect {
    #[default]
    Postgres,
    Citus,
}

impl ServerDialect {
    /// An expression whose value `detected` takes.
    pub const DETECTION: &str = "(current_setting('citus.version', true) IS NOT NULL)::text";

    /// A condition that this database has the extension.
    pub const HAS_EXTENSION: &str =
        "pg_catalog.to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL";

    pub fn detected(answer: bool) -> Self {
        if answer { Self::Citus } else { Self::Postgres }
    }

    /// The statement that every new session runs.
    ///
    /// It gives the session one connection to each worker. With several, Citus refuses a write to a reference table after
    /// one to a table that refers to it, and a transaction has no single snapshot of a worker. A COPY then takes the
    /// shards in turn, and the workers load side by side only if it turns often.
    pub fn session_setup(self) -> Option<&'static str> {
        (self == Self::Citus).then_some(
            "SELECT pg_catalog.set_config('citus.multi_shard_modify_mode', 'sequential', false), \
             pg_catalog.set_config('citus.copy_switchover_threshold', '262144', false)",
        )
    }

    /// The statement that gives the open transaction's COPY a connection for each shard. That repays only a bulk load,
    /// and Citus may then refuse a write to a reference table.
    pub fn bulk_load_setup(self) -> Option<&'static str> {
        (self == Self::Citus).then_some(
            "SELECT pg_catalog.set_config('citus.multi_shard_modify_mode', 'parallel', true)",
        )
    }

    /// The statements that come before and after a DROP.
    pub fn around_drop(self) -> Option<[&'static str; 2]> {
        (self == Self::Citus).then_some([FIRE_TRIGGERS, SILENCE_TRIGGERS])
    }

    /// Citus has its workers commit next, so a commit that a crash undid would leave rows without their position.
    pub fn may_commit_asynchronously(self) -> bool {
        self == Self::Postgres
    }

    /// Citus sends its workers the whole text that a statement came in.
    pub fn takes_several_statements(self) -> bool {
        self == Self::Postgres
    }

    /// For a database that has the extension: a condition that the backend with this process id waits for one of its
    /// workers. The coordinator shows that as a wait for its client.
    pub fn waits_for_worker(pid: &str) -> String {
        format!(
            "EXISTS (SELECT FROM pg_catalog.citus_stat_activity WHERE is_worker_query AND state = 'active' \
             AND wait_event IS DISTINCT FROM 'ClientRead' AND global_pid = pg_catalog.citus_calculate_gpid( \
                 pg_catalog.citus_nodeid_for_gpid(pg_catalog.citus_backend_gpid()), {pid}))"
        )
    }
}

/// Where Citus keeps a table's rows.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Distribution {
    /// Each row is in one shard, by the hash of this column.
    ByColumn(String),
    /// The table is in a distributed schema.
    OneShard,
    /// Each node has all rows, with a `ctid` of its own for each.
    Reference,
    /// The rows are on the coordinator. Citus takes over a local table that has a foreign key to a reference table.
    Local,
    /// It is distributed by range or append, or has several copies of a shard. Citus has deprecated all of these.
    Unsupported,
}

/// What TRUNCATE does with the sequences of a table's columns.
#[derive(Clone, Copy, PartialEq)]
pub enum IdentityColumns {
    Continue,
    Restart,
}

/// The dialect of a table. It is chosen when the table is described.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Dialect {
    #[default]
    Postgres,
    Citus(Distribution),
}

impl Dialect {
    fn is_postgres(&self) -> bool {
        *self == Self::Postgres
    }

    /// Whether a statement runs by the plan that pgmi has arranged for. Otherwise each shard plans it anew, and the order
    /// of a set's rows, a hash join and tuple routing gain nothing.
    pub fn keeps_plans(&self) -> bool {
        self.is_postgres()
    }

    /// Whether the relation that pgmi names has the rows itself, so that its size and its locks are theirs.
    pub fn stores_rows_in_relation(&self) -> bool {
        self.is_postgres()
    }

    /// Citus allows only immutable functions in the condition of a write, which rules out a value's text form.
    pub fn compares_text_in_writes(&self) -> bool {
        self.is_postgres()
    }

    /// Citus refuses a join on `ctid`, and garbles the comparison of a row with a subquery in a write.
    pub fn joins_on_row_versions(&self) -> bool {
        self.is_postgres()
    }

    /// Whether a `ctid` that was read can be used to write. A local table can become a reference table in place.
    pub fn has_one_copy_of_each_row(&self) -> bool {
        matches!(
            self,
            Self::Postgres | Self::Citus(Distribution::ByColumn(_) | Distribution::OneShard)
        )
    }

    /// Whether one statement can delete a row and insert it again, or move it by its key.
    pub fn replaces_rows_in_one_statement(&self) -> bool {
        self.is_postgres()
    }

    /// Citus passes values to its workers as text.
    pub fn keeps_binary_values(&self) -> bool {
        self.is_postgres()
    }

    /// The workers of Citus already have the empty `search_path`, and refuse a condition that sets it.
    pub fn can_set_path_in_query(&self) -> bool {
        self.is_postgres()
    }

    /// Returns a clause that keeps the planner from making a lateral subquery a join. Citus refuses any such clause.
    pub fn planner_fence(&self, clause: &'static str) -> &'static str {
        if self.is_postgres() { clause } else { "" }
    }

    pub fn distribution_column(&self) -> Option<&str> {
        if let Self::Citus(Distribution::ByColumn(name)) = self { Some(name) } else { None }
    }

    /// The expression that names one version of the row `t`, if the usual one does not. Shards on two workers can have
    /// the same OID, so the hash that picks the shard is added.
    pub fn row_version_id(&self) -> Option<String> {
        let shard = self.distribution_column().map(|name| {
            format!(" || ' '::text || pg_catalog.hash_array(ARRAY[t.{}])::text", ident(name))
        });
        (!self.is_postgres()).then(|| {
            format!(
                "(t.tableoid::text || ' '::text || t.ctid::text || ' '::text || t.xmin::text{})",
                shard.unwrap_or_default()
            )
        })
    }

    /// A condition that no shard has moved since the snapshot. One that has is read in its new place, where the snapshot
    /// does not know it.
    pub fn has_same_shards(&self, oid: u32) -> String {
        match self {
            Self::Postgres => "true".to_owned(),
            Self::Citus(_) => format!(
                "NOT EXISTS (SELECT FROM pg_dist_shard JOIN pg_dist_placement p USING (shardid) WHERE logicalrelid = {oid} \
                 AND age(p.xmax) <= age(pg_snapshot_xmin(pg_current_snapshot())::xid))"
            ),
        }
    }

    pub fn check_supported(&self, table: &TableName) -> Result<()> {
        if *self != Self::Citus(Distribution::Unsupported) {
            return Ok(());
        }
        Err(Error::stop(
            format!(
                "the target's {table} is distributed by range or append, or has several copies of each shard"
            ),
            format!(
                "on the target, run undistribute_table({}), and distribute it by hash, with citus.shard_replication_factor = 1",
                literal(table)
            ),
        ))
    }

    /// Fails unless code of the table's owner can be kept from the rights of pgmi's role.
    pub fn check_can_restrict(&self, table: &TableName, owner: &str) -> Result<()> {
        if self.is_postgres() {
            return Ok(());
        }
        Err(Error::stop(
            format!(
                "writing to {table} runs code of role {owner}, and the workers of Citus would run it as pgmi's role"
            ),
            format!("connect to the target as role {owner}"),
        ))
    }

    /// Says why a transaction that writes to the table cannot be prepared, if that is so.
    pub fn obstacle_to_prepare(&self, table: &TableName) -> Option<String> {
        (!self.is_postgres()).then(|| format!("{table} is a table of Citus, and a transaction that writes to one cannot be prepared"))
    }

    /// The statements that truncate these tables, each named as in SQL, or `None` if they need DELETE.
    pub fn truncate(tables: &[(String, &Self)], identity: IdentityColumns) -> Option<Vec<String>> {
        // The shard of a local table is on the coordinator, where its own triggers would fire too.
        if tables.iter().any(|(_, dialect)| **dialect == Self::Citus(Distribution::Local)) {
            return None;
        }
        let restart = if identity == IdentityColumns::Restart { "RESTART IDENTITY" } else { "" };
        let truncate = |is_postgres: bool| {
            let names = sql::list(
                tables
                    .iter()
                    .filter(|(_, dialect)| dialect.is_postgres() == is_postgres)
                    .map(|(name, _)| name),
            );
            (!names.is_empty()).then(|| format!("TRUNCATE {names} {restart}"))
        };
        let of_citus = truncate(false).into_iter().flat_map(|statement| {
            [FIRE_TRIGGERS.to_owned(), statement, SILENCE_TRIGGERS.to_owned()]
        });
        Some(of_citus.chain(truncate(true)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_are_truncated_with_triggers_on_and_a_local_table_never_is() {
        let sharded = Dialect::Citus(Distribution::OneShard);
        let local = Dialect::Citus(Distribution::Local);
        let truncate = |dialects: &[&Dialect]| {
            let tables: Vec<(String, &Dialect)> = dialects
                .iter()
                .enumerate()
                .map(|(at, &dialect)| (format!("t{at}"), dialect))
                .collect();
            Dialect::truncate(&tables, IdentityColumns::Restart)
        };
        assert_eq!(
            truncate(&[&Dialect::Postgres, &Dialect::Postgres]).unwrap(),
            ["TRUNCATE t0, t1 RESTART IDENTITY"]
        );
        assert_eq!(
            truncate(&[&Dialect::Postgres, &sharded]).unwrap(),
            [
                FIRE_TRIGGERS,
                "TRUNCATE t1 RESTART IDENTITY",
                SILENCE_TRIGGERS,
                "TRUNCATE t0 RESTART IDENTITY"
            ]
        );
        assert_eq!(truncate(&[&sharded, &local]), None);
    }
}
