//! The checks of a target that is a Citus coordinator.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::{self, TableName, literal, pretty};
use pgmi_core::sql::RelationMapping;
use serde::Deserialize;

use super::findings::Findings;
use crate::pg::{Connection, has_citus, settle_workers};

/// The first release for PostgreSQL 16. It has the MERGE that large sets need.
const OLDEST: [u32; 2] = [12, 1];

pub(super) fn check_cluster(target: &mut Connection, findings: &mut Findings) -> Result<()> {
    #[derive(Deserialize)]
    struct Cluster {
        version: String,
        workers: u32,
        may_recover: bool,
    }
    if !has_citus(target)? {
        return Ok(());
    }
    let cluster: Option<Cluster> = target.select_one(
        "SELECT current_setting('citus.version') AS version, (SELECT count(*) FROM citus_get_active_worker_nodes()) AS workers, \
         has_function_privilege('recover_prepared_transactions()', 'EXECUTE') AS may_recover",
    )?;
    let Cluster { version, workers, may_recover } =
        cluster.ok_or_else(|| Error::unexpected("no row"))?;
    if version.split('.').map_while(|part| part.parse::<u32>().ok()).lt(OLDEST) {
        findings.fail(&Error::stop(
            format!("the target runs Citus {version}"),
            "upgrade it to 12.1 or later",
        ));
    }
    let user = target.user();
    let reached = settle_workers(target);
    if findings
        .record_as(
            &format!("the target runs Citus {version}, and reaches its {workers} worker(s)"),
            reached,
        )
        .is_none()
    {
        return Ok(());
    }
    let refusing: Vec<String> = target.column(bind!(
        "SELECT nodename || ':' || nodeport FROM run_command_on_workers($1) WHERE NOT success",
        "SELECT set_config('session_replication_role', 'replica', true)"
    ))?;
    if !refusing.is_empty() {
        let grant = literal(format!("GRANT SET ON PARAMETER session_replication_role TO {user}"));
        findings.fail(&Error::stop(
            format!("role {user} may not apply changes as a replica on {}", sql::list(refusing)),
            format!("on the target, run: SELECT run_command_on_workers({grant});"),
        ));
    }
    if !may_recover {
        findings.warn(
            "after a crash of a node, pgmi has to wait for Citus to end its prepared transactions",
            &format!("on the target, run: GRANT EXECUTE ON FUNCTION recover_prepared_transactions() TO {user};"),
        );
    }
    Ok(())
}

pub(super) fn check_table(
    mapping: &RelationMapping,
    source: &mut Connection,
    findings: &mut Findings,
) -> Result<()> {
    let table = &mapping.table;
    let sent = &mapping.relation;

    let Some(column) = table.distribution_column() else { return Ok(()) };
    let name = &table.name;
    let shown = pretty(&column.name);
    let is_sent = sent.columns.iter().any(|own| own.name == column.name);
    let keys = sql::list(sent.key_columns().map(|key| pretty(&key.name)));
    if keys.is_empty() {
        if !is_sent
            && source.holds(bind!(
                "(SELECT relreplident = 'f' FROM pg_class WHERE oid = $1)",
                sent.oid
            ))?
        {
            findings.fail(&Error::stop(
                format!("the target's {name} has no key, and is distributed by {shown}, which the source does not send, so its rows cannot be found"),
                "distribute it by a column that the source sends, or give the source's table a key",
            ));
        }
    } else if mapping.distribution_key().is_none() {
        let own = TableName::of(sent);
        let fix = match is_sent {
            true => format!(
                "on the source, create a unique index on {own} ({shown}, {keys}), and name it in ALTER TABLE {own} REPLICA IDENTITY USING INDEX"
            ),
            false => "distribute it by a column of the source's key".to_owned(),
        };
        findings.warn(&format!("the target's {name} is distributed by {shown}, which is not in the source's key, so each UPDATE and DELETE searches every shard"), &fix);
    }
    Ok(())
}

/// Whether the rows of one of these tables are in shards, whose changes the coordinator cannot publish.
pub(super) fn has_sharded_tables(names: &[String], target: &mut Connection) -> Result<bool> {
    let is_sharded = "EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid IN (SELECT to_regclass(name) FROM unnest($1::text[]) AS name))";
    Ok(has_citus(target)? && target.holds(bind!(is_sharded, names))?)
}
