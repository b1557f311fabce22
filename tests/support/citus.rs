//! A target that is a Citus coordinator with two workers.

use pgmi_harness::{Cluster, Install, Role, citus};

use super::{Db, Pair, skip, start_cluster};

const SETTINGS: &str =
    "fsync = off\nshared_buffers = 32MB\nautovacuum = off\ncitus.shard_count = 4";

impl Pair {
    /// As `with`. Without `CITUS_PG_CONFIG`, the test counts as skipped.
    pub fn with_citus(settings: &str, schema: &str) -> Option<Self> {
        let Some(install) = Install::with_citus().unwrap() else {
            skip("CITUS_PG_CONFIG names no server with Citus");
            return None;
        };
        let (coordinator, workers) = citus::start(&install, SETTINGS).unwrap();
        citus::join(&coordinator, &workers, "postgres").unwrap();
        let pair =
            Self { workers, ..Self::of(start_cluster(Role::Source, settings), coordinator, "") };
        pair.both(schema);
        Some(pair)
    }

    pub fn is_citus(&self) -> bool {
        !self.workers.is_empty()
    }

    pub fn target_nodes(&self) -> impl Iterator<Item = &Cluster> {
        [&self.target_server].into_iter().chain(&self.workers)
    }

    /// A new database on the target, and on its workers if it has any.
    pub fn create_target(&self, name: &str) -> Db {
        self.target_nodes().for_each(|node| drop(Db::create(node, name, "")));
        if self.is_citus() {
            citus::join(&self.target_server, &self.workers, name).unwrap();
        }
        Db::on(&self.target_server, name)
    }

    pub fn drop_target(&self, name: &str) {
        for node in self.target_nodes() {
            Db::on(node, "postgres").sql(&format!("DROP DATABASE {name} WITH (FORCE)"));
        }
    }

    /// The statement that moves one of the table's shards to the other worker.
    pub fn shard_move(table: &str, mode: &str) -> String {
        format!(
            "SELECT citus_move_shard_placement(shardid, nodename, own.nodeport, host, other.nodeport::int, '{mode}')
             FROM (SELECT * FROM pg_dist_shard JOIN pg_dist_shard_placement USING (shardid)
                   WHERE logicalrelid = '{table}'::regclass ORDER BY placementid LIMIT 1) AS own, citus_get_active_worker_nodes() AS other (host, nodeport)
             WHERE other.nodeport <> own.nodeport"
        )
    }
}
