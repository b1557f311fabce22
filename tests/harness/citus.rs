//! A Citus cluster of throwaway servers.

use anyhow::Result;

use crate::{Cluster, Install, Role, connect};

const SETTINGS: &str = "shared_preload_libraries = citus\nmax_prepared_transactions = 200\ncitus.node_conninfo = 'sslmode=disable'";

/// A coordinator and two workers. `settings` are further lines for postgresql.conf.
pub fn start(install: &Install, settings: &str) -> Result<(Cluster, Vec<Cluster>)> {
    let start = || Cluster::start(install, Role::Bare, &format!("{SETTINGS}\n{settings}"));
    Ok((start()?, vec![start()?, start()?]))
}

/// Joins the nodes' databases of this name.
pub fn join(coordinator: &Cluster, workers: &[Cluster], database: &str) -> Result<()> {
    for node in workers.iter().chain([coordinator]) {
        connect(&node.conninfo(database))?.batch_execute("CREATE EXTENSION citus")?;
    }
    let mut client = connect(&coordinator.conninfo(database))?;
    client.batch_execute(&format!(
        "SELECT citus_set_coordinator_host('127.0.0.1', {})",
        coordinator.port
    ))?;
    for worker in workers {
        client.batch_execute(&format!("SELECT citus_add_node('127.0.0.1', {})", worker.port))?;
    }
    Ok(())
}
