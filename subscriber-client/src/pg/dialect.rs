//! What a connection to a Citus coordinator has to do for its workers.

use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::dialect::ServerDialect;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::query::Query;
use pgmi_core::model::sql::literal;
use serde::Deserialize;

use super::connection::Connection;
use super::interrupt::TICK;
use super::warnings::take_warnings;

/// A commit that is under way leaves its prepared transactions for less than this.
const COMMIT_TIME: Duration = Duration::from_millis(100);
const MAX_POLL: Duration = Duration::from_secs(1);

/// The statements that give the rest of a transaction these settings, here and on the workers. Send each
/// on its own, since Citus forwards the whole text that a SET came in.
pub fn set_everywhere<'a>(
    settings: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Vec<Query<'static>> {
    let forward = |mode: &str| {
        bind!("SELECT pg_catalog.set_config('citus.propagate_set_commands', $1, true)", mode)
    };
    let sets = settings
        .into_iter()
        .map(|(name, value)| bind!(format!("SET LOCAL {name} = {}", literal(value))));
    [forward("local")].into_iter().chain(sets).chain([forward("none")]).collect()
}

/// Whether this database has the extension.
pub fn has_citus(connection: &mut Connection) -> Result<bool> {
    Ok(connection.dialect() == ServerDialect::Citus
        && connection.holds(ServerDialect::HAS_EXTENSION)?)
}

/// A condition that the backend with this process id waits for a worker.
pub fn waits_for_worker(pid: &str, connection: &mut Connection) -> Result<String> {
    Ok(if has_citus(connection)? {
        ServerDialect::waits_for_worker(pid)
    } else {
        "false".to_owned()
    })
}

/// Citus reports only by a warning that a worker has missed the second phase of a commit.
pub fn commit_everywhere(connection: &mut Connection) -> Result<()> {
    take_warnings();
    connection.execute("COMMIT")?;
    if take_warnings().has_any { settle_workers(connection) } else { Ok(()) }
}

/// Waits until the workers show every transaction that the coordinator has committed. Until then, a change
/// would miss rows that the position says are there. No transaction may be open.
pub fn settle_workers(connection: &mut Connection) -> Result<()> {
    if !has_citus(connection)? {
        return Ok(());
    }
    let mut waiting = prepared_on_workers(connection)?;
    let began = Instant::now();
    let mut has_warned = false;
    while !waiting.is_empty() {
        connection.interrupt().sleep((began.elapsed() / 2).clamp(TICK / 10, MAX_POLL))?;
        if began.elapsed() > COMMIT_TIME {
            const RECOVER: &str = "pg_catalog.recover_prepared_transactions()";
            if connection
                .holds(bind!("pg_catalog.has_function_privilege($1, 'EXECUTE')", RECOVER))?
            {
                connection.execute(&format!("SELECT {RECOVER}"))?;
            } else if !std::mem::replace(&mut has_warned, true) {
                log::warn!(
                    "waiting for Citus to end the prepared transactions on its workers, which can take citus.recover_2pc_interval\n  \
                     fix: on the target, run: GRANT EXECUTE ON FUNCTION {RECOVER} TO {};",
                    connection.user()
                );
            }
        }
        let now = prepared_on_workers(connection)?;
        waiting.retain(|name| now.contains(name));
    }
    Ok(())
}

/// The names of those that the coordinator, which is group 0, has made.
fn prepared_on_workers(connection: &mut Connection) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Answer {
        nodename: String,
        nodeport: u16,
        success: bool,
        result: String,
    }
    let query = "SELECT string_agg(gid, ' ') FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, 'citus_0_')";
    let answers: Vec<Answer> =
        connection.select(bind!("SELECT * FROM pg_catalog.run_command_on_workers($1)", query))?;
    if let Some(Answer { nodename, nodeport, result, .. }) =
        answers.iter().find(|answer| !answer.success)
    {
        return Err(Error::transient(format!(
            "the target cannot reach its worker {nodename}:{nodeport}: {result}"
        )));
    }
    Ok(answers
        .iter()
        .flat_map(|answer| answer.result.split_whitespace())
        .map(str::to_owned)
        .collect())
}
