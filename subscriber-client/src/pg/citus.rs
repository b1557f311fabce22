//! What a connection to a Citus coordinator has to do for its workers.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{Connection, Query, bind, take_warning};
use crate::model::error::{Error, Result, SqlState};
use crate::model::interrupt::TICK;
use crate::model::sql::literal;

/// A commit that is under way leaves its prepared transactions for less than this.
const COMMIT_TIME: Duration = Duration::from_millis(100);
const MAX_POLL: Duration = Duration::from_secs(1);

/// One connection to each worker. With several, Citus refuses a write to a reference table after one to a
/// table that refers to it, and a transaction has no single snapshot of a worker. A COPY then takes the shards
/// in turn, and the workers load side by side only if it turns often.
pub(super) const ONE_CONNECTION_PER_WORKER: &str = "SELECT pg_catalog.set_config('citus.multi_shard_modify_mode', 'sequential', false), \
     pg_catalog.set_config('citus.copy_switchover_threshold', '262144', false)";

pub const CONNECTION_PER_SHARD: &str =
    "SELECT pg_catalog.set_config('citus.multi_shard_modify_mode', 'parallel', true)";

/// Citus reaches the shards for TRUNCATE and DROP by triggers, which a replica's session does not fire.
pub const FIRE_TRIGGERS: &str =
    "SELECT pg_catalog.set_config('session_replication_role', 'origin', true)";
pub const SILENCE_TRIGGERS: &str =
    "SELECT pg_catalog.set_config('session_replication_role', 'replica', true)";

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

/// Whether an error of the coordinator is about its connection to a worker. `file` is the source file that has
/// raised it, since Citus gives some of those no SQLSTATE of their own.
pub(super) fn means_lost_worker(sqlstate: SqlState, file: Option<&str>) -> bool {
    match sqlstate {
        SqlState::INTERNAL_ERROR => {
            matches!(
                file,
                Some("remote_commands.c" | "remote_transaction.c" | "placement_connection.c")
            )
        }
        SqlState::IO_ERROR => file == Some("multi_copy.c"),
        _ => sqlstate.is_in_class("08") || sqlstate.is_in_class("57P"),
    }
}

impl Connection {
    /// Whether this database has the extension.
    pub fn has_citus(&mut self) -> Result<bool> {
        Ok(self.loads_citus
            && self.holds("pg_catalog.to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL")?)
    }

    /// Citus reports only by a warning that a worker has missed the second phase of a commit.
    pub fn commit_everywhere(&mut self) -> Result<()> {
        take_warning();
        self.execute("COMMIT")?;
        if take_warning().is_some() { self.settle_workers() } else { Ok(()) }
    }

    /// Waits until the workers show every transaction that the coordinator has committed. Until then, a change
    /// would miss rows that the position says are there. No transaction may be open.
    pub fn settle_workers(&mut self) -> Result<()> {
        if !self.has_citus()? {
            return Ok(());
        }
        let (mut waiting, began, mut has_warned) =
            (self.prepared_on_workers()?, Instant::now(), false);
        while !waiting.is_empty() {
            self.interrupt().sleep((began.elapsed() / 2).clamp(TICK / 10, MAX_POLL))?;
            if began.elapsed() > COMMIT_TIME {
                const RECOVER: &str = "pg_catalog.recover_prepared_transactions()";
                if self.holds(bind!("pg_catalog.has_function_privilege($1, 'EXECUTE')", RECOVER))? {
                    self.execute(&format!("SELECT {RECOVER}"))?;
                } else if !std::mem::replace(&mut has_warned, true) {
                    log::warn!(
                        "waiting for Citus to end the prepared transactions on its workers, which can take citus.recover_2pc_interval\n  \
                         fix: on the target, run: GRANT EXECUTE ON FUNCTION {RECOVER} TO {};",
                        self.user()
                    );
                }
            }
            let now = self.prepared_on_workers()?;
            waiting.retain(|name| now.contains(name));
        }
        Ok(())
    }

    /// The names of those that the coordinator, which is group 0, has made.
    fn prepared_on_workers(&mut self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Answer {
            nodename: String,
            nodeport: u16,
            success: bool,
            result: String,
        }
        let query = "SELECT string_agg(gid, ' ') FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, 'citus_0_')";
        let answers: Vec<Answer> =
            self.select(bind!("SELECT * FROM pg_catalog.run_command_on_workers($1)", query))?;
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
}
