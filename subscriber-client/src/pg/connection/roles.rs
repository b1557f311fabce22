//! What a session does to other sessions, or with the rights of another role.

use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::oid::RoleOid;
use pgmi_core::model::query::Query;

use super::Connection;
use crate::pg::interrupt::TICK;
use crate::pg::restricted;

impl Connection {
    /// Ends the backends whose process ids a query selects, and waits this long for each to go.
    /// One of another role cannot be ended, and is left. A NULL, as for a slot that nobody reads, is passed over.
    pub fn end_backends(
        &mut self,
        Query { text, parameters }: Query,
        wait: Duration,
    ) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Backend {
            pid: i32,
        }
        let awaits = self.capabilities.awaits_termination;
        let limit = if awaits { format!(", {}", wait.as_millis()) } else { String::new() };
        // In a WHERE clause, the call could run before the query's own conditions.
        let text = format!(
            "SELECT pid, pg_catalog.pg_terminate_backend(pid{limit}) FROM ({text}) AS q (pid) WHERE pid IS NOT NULL"
        );
        let ended: Vec<Backend> = match self.query(Query { text: text.into(), parameters }) {
            Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => {
                return Ok(());
            }
            ended => ended?.records()?,
        };
        let ended: Vec<i32> = ended.iter().map(|backend| backend.pid).collect();
        if awaits || ended.is_empty() {
            return Ok(());
        }
        // A backend keeps its slot for a moment longer than its locks.
        let have_gone = "NOT EXISTS (SELECT FROM pg_locks WHERE pid = ANY ($1) UNION ALL SELECT FROM pg_replication_slots WHERE active_pid = ANY ($1))";
        self.interrupt()
            .clone()
            .wait_for(TICK / 10, wait, || self.holds(bind!(have_gone, ended)))
            .map(drop)
    }

    /// Silences those in the default state, for the session. Only `pgmi drop` gets this far with a role
    /// that may not do so, and it must work all the same.
    pub fn silence_event_triggers(&mut self) -> Result<()> {
        match self.execute("SET session_replication_role = replica") {
            Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The role of this name, unless it can act as pgmi's role anyway or does not exist.
    pub fn find_untrusted(&mut self, role: &str) -> Result<Option<RoleOid>> {
        let query = "SELECT oid::int8 FROM pg_roles WHERE rolname = $1 AND NOT pg_has_role(oid, current_user, 'MEMBER')";
        Ok(self.column(bind!(query, role))?.pop())
    }

    /// Returns the last statement's count of rows.
    pub fn execute_restricted(&mut self, role: RoleOid, statements: &[String]) -> Result<u64> {
        self.run_all(restricted::queries(role, statements))?.pop().unwrap_or_default().get(0)
    }
}
