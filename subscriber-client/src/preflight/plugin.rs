//! The checks of how the source is read: its plugin, and the relay. Each ability is probed by using it,
//! since managed services grant them in ways that a role's attributes do not show.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::options::Plugin;
use pgmi_core::model::sql::{self, pretty};
use pgmi_core::model::types::share_binary_form;
use pgmi_core::sql::RelationMapping;
use pgmi_wire::internal::{Compression, MARKER_PREFIX};

use super::findings::Findings;
use crate::pg::{Begin, Connection, Endpoints};
use crate::relay::{RelayCommand, RelayedRows};
use crate::source::slot::{self, PluginTrial};
use crate::source::{PublishedTables, ReplicationConnection, SourceInfo, pgoutput_limits};
use crate::telemetry::Metrics;

const ALL_AS_TEXT: &str = "so pgoutput has to send all tables as text, which is slower";

/// Returns the plugin that `run` would use. `replication` is `None` if no slot can be made now.
pub(super) fn check_loads(
    replication: Option<&mut ReplicationConnection>,
    info: &SourceInfo,
    (chosen, endpoints): (Option<Plugin>, &Endpoints),
    findings: &mut Findings,
) -> Plugin {
    let fixed = info.slot.as_ref().and_then(|slot| slot.known_plugin()).or(chosen);
    let Some(replication) = replication else { return fixed.unwrap_or(Plugin::PgmiOutput) };
    let PluginTrial { plugin, outcome, refusal } =
        slot::with_best_plugin(fixed, replication.capabilities(), |plugin| {
            slot::try_plugin(replication, plugin)
        });
    if let Some(refusal) = &refusal {
        let fix = refusal.context_and_hint().1.unwrap_or("install the plugin on the source's host");
        let fix = format!("{fix}\n  or, where that is not allowed, give --plugin pgoutput");
        findings.warn(&slot::cost_of_pgoutput(refusal, endpoints.relay.is_some()), &fix);
    }
    findings.record_as(&format!("the source loads {}", plugin.name()), outcome);
    plugin
}

pub(super) fn check_relay(
    endpoints: &Endpoints,
    source: &Connection,
    info: &SourceInfo,
    findings: &mut Findings,
) {
    let Some(text) = &endpoints.relay else { return };
    let command = RelayCommand::new(text, &Metrics::default());
    command.connect_as(source);
    let job = (&source.database_encoding()[..], Compression::default(), "");
    findings.record_as(
        "the relay starts, and reaches the source",
        RelayedRows::open(&command, Some(info), job, endpoints.interrupt()),
    );
}

pub(super) fn check_pgoutput(
    published: &PublishedTables,
    source: &mut Connection,
    findings: &mut Findings,
) -> Result<()> {
    pgoutput_limits::find(published, source)?.iter().for_each(|error| findings.fail(error));
    // Such a source sends whole transactions, and all values as text.
    if !source.capabilities().has_pgoutput_options {
        return Ok(());
    }
    if let Err(error) = source.execute("SELECT pg_xact_status('2')") {
        let error =
            error.context("a large transaction with savepoints would have to be read twice");
        findings.warn_of(needs_function(error, "pg_xact_status", source));
    }
    for table in &published.tables {
        for column in table
            .relation(&published.types)
            .columns
            .iter()
            .filter(|column| column.type_shape.is_empty())
        {
            findings.warn(
                &format!("{}.{} is {}, which has no binary form that another server can read, {ALL_AS_TEXT}", table.name, pretty(&column.name), column.type_name),
                "if speed matters, replicate that table with a publication and a --slot of its own",
            );
        }
    }
    Ok(())
}

/// Only if the source has a binary form of the value; `check_pgoutput` names the others.
pub(super) fn warn_of_other_type(mapping: &RelationMapping, findings: &mut Findings) {
    let columns = mapping
        .relation
        .columns
        .iter()
        .enumerate()
        .filter(|(_, column)| !column.type_shape.is_empty());
    for (at, column) in columns {
        if !share_binary_form(&column.type_shape, &mapping.column(at).type_info.binary_signature())
        {
            findings.warn(
                &format!("{}.{} has another binary form on the target, {ALL_AS_TEXT}", mapping.table.name, pretty(&column.name)),
                "if speed matters, give it the source's type, or replicate that table with a publication and a --slot of its own",
            );
        }
    }
}

/// `--until now`, `verify` and `cutover` find their place in the stream by such a message.
pub(super) fn check_marker(source: &mut Connection) -> Result<()> {
    let emitted = source
        .begin()?
        .execute(bind!("SELECT pg_logical_emit_message(true, $1, ''::text)", MARKER_PREFIX));
    emitted.map(drop).map_err(|error| needs_function(error, "pg_logical_emit_message", source))
}

/// Adds the fix to an error from calling one of PostgreSQL's own functions.
fn needs_function(error: Error, name: &str, source: &mut Connection) -> Error {
    let found = source.column::<String>(bind!(
        "SELECT oid::regprocedure FROM pg_proc WHERE proname = $1 AND oid < 16384",
        name
    ));
    let fix = format!(
        "on the source, run: GRANT EXECUTE ON FUNCTION {} TO {};",
        sql::list(found.unwrap_or_default()),
        source.user()
    );
    error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix)
}
