//! The sessions and transactions that a fence has to wait for or end.

use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use serde::Deserialize;

use crate::pg::{Connection, SESSION_LOCK};

const POLL: Duration = Duration::from_millis(2);
const DATABASE_OID: &str = "(SELECT oid FROM pg_database WHERE datname = current_database())";

/// The database's sessions at one moment, but for pgmi's own and walsenders.
pub struct OtherSessions(pub Vec<OtherSession>);

#[derive(Deserialize)]
pub struct OtherSession {
    pub pid: i32,
    pub role: String,
    pub may_end: bool,
}

impl OtherSessions {
    pub fn read(server: &mut Connection) -> Result<Self> {
        // Without the privilege to read all statistics, the type of another role's backend is hidden.
        let query = format!(
            "SELECT pid, usesysid::regrole AS role, current_setting('is_superuser')::bool OR NOT rolsuper \
                 AND (pg_has_role(usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE')) AS may_end \
             FROM pg_stat_activity JOIN pg_roles r ON r.oid = usesysid \
             WHERE datid = {DATABASE_OID} AND coalesce(backend_type = 'client backend', true) AND pid NOT IN ( \
                 SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {SESSION_LOCK} AND pid IS NOT NULL \
                 UNION ALL SELECT pid FROM pg_stat_replication) ORDER BY pid"
        );
        server.select(&query).map(Self)
    }

    /// As `read`, and sure to have each session that has read the database's settings by now.
    pub fn read_with_starting(server: &mut Connection) -> Result<Self> {
        let starting = Self::starting(server)?;
        server.interrupt().clone().wait_until(POLL, || {
            Ok(starting.is_empty()
                || Self::starting(server)?.iter().all(|pid| !starting.contains(pid)))
        })?;
        Self::read(server)
    }

    /// The sessions that are starting. They may have read the database's settings, and are not listed yet.
    fn starting(server: &mut Connection) -> Result<Vec<i32>> {
        server.column(&format!(
            "SELECT pid FROM pg_locks WHERE locktype = 'object' AND classid = 'pg_database'::regclass \
             AND objid = {DATABASE_OID} AND mode = 'RowExclusiveLock' AND pid IS NOT NULL"
        ))
    }

    fn to_end(&self) -> Vec<i32> {
        self.0.iter().filter(|other| other.may_end).map(|other| other.pid).collect()
    }

    /// Ends those that the role may end.
    pub fn end(&self, server: &mut Connection) -> Result<()> {
        let statement =
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = ANY ($1)";
        server.execute(bind!(statement, self.to_end())).map(drop)
    }

    pub fn have_ended(&self, server: &mut Connection) -> Result<bool> {
        server.holds(bind!(
            "NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = ANY ($1))",
            self.to_end()
        ))
    }

    /// The roles of those that cannot be ended.
    pub fn lasting_roles(&self) -> Vec<&str> {
        let mut roles: Vec<&str> =
            self.0.iter().filter(|other| !other.may_end).map(|other| other.role.as_str()).collect();
        roles.sort_unstable();
        roles.dedup();
        roles
    }
}

/// The transactions that had begun to write to some tables, or to a large object, at one moment.
pub struct Writers(Vec<OpenWriter>);

#[derive(Deserialize)]
struct OpenWriter {
    id: String,
    /// `None` if it is prepared.
    pid: Option<i32>,
    gid: Option<String>,
}

impl Writers {
    pub fn read(server: &mut Connection, tables: &[SourceOid]) -> Result<Self> {
        let query = format!(
            "WITH locks AS (TABLE pg_locks) \
             SELECT id, pid, (SELECT quote_literal(gid) FROM pg_prepared_xacts JOIN locks ON transactionid = transaction \
                 WHERE virtualtransaction = id AND granted LIMIT 1) AS gid \
             FROM (SELECT DISTINCT virtualtransaction AS id, pid FROM locks WHERE database = {DATABASE_OID} \
                 AND (relation IN (SELECT unnest($1::oid[])) OR 'pg_largeobject'::regclass IN (relation, classid)) \
                 AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')) AS writers"
        );
        server.select(bind!(query, tables)).map(Self)
    }

    pub fn only_prepared(mut self) -> Self {
        self.0.retain(|writer| writer.pid.is_none());
        self
    }

    /// Forgets those that have ended or been prepared since. Returns one of the rest, for a message.
    pub fn any_left(&mut self, server: &mut Connection) -> Result<Option<String>> {
        if !self.0.is_empty() {
            let ids: Vec<&String> = self.0.iter().map(|writer| &writer.id).collect();
            let left: Vec<String> = server.column(bind!(
                "SELECT DISTINCT virtualtransaction FROM pg_locks WHERE virtualtransaction = ANY ($1)",
                ids
            ))?;
            self.0.retain(|writer| left.contains(&writer.id));
        }
        Ok(self.0.first().map(|writer| match writer.pid {
            Some(pid) => format!("the open transaction of process {pid}"),
            None => format!("prepared transaction {}", writer.gid.as_deref().unwrap_or(&writer.id)),
        }))
    }
}
