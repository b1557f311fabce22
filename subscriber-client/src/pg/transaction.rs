//! A transaction that rolls back unless it is committed.

use std::ops::{Deref, DerefMut};

use super::Connection;
use super::settings;
use crate::model::error::{Result, SqlState};
use crate::model::sql::{self, literal};

/// A connection that writes rows has these off.
const PLANNER: [&str; 3] = ["enable_seqscan", "enable_mergejoin", "enable_hashjoin"];

pub struct Transaction<'a> {
    connection: &'a mut Connection,
    is_open: bool,
}

impl Connection {
    pub fn begin(&mut self) -> Result<Transaction<'_>> {
        self.begin_with("BEGIN")
    }

    /// Begins a transaction in which every statement sees the same snapshot.
    pub fn begin_read_only(&mut self) -> Result<Transaction<'_>> {
        self.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    }

    /// For a connection that writes rows and has begun a transaction. Runs `work` with the settings and the
    /// encoding that other connections have, and with `others` kept too. After an error, roll back.
    pub fn with_initial_settings<T>(
        &mut self,
        others: &[&str],
        work: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        let names = settings::initial()
            .map(|(name, _)| name)
            .chain(PLANNER)
            .chain(["client_encoding"])
            .chain(others.iter().copied());
        let (save, restore) = settings::save_and_restore("pgmi.saved", names);
        self.execute(&save)?;
        let needs_ascii = std::mem::take(&mut self.needs_ascii);
        let mut inside = Transaction { connection: self, is_open: false };
        let outcome = inside.fix_settings().and_then(|()| work(&mut inside));
        drop(inside);
        self.needs_ascii = needs_ascii;
        let value = outcome?;
        self.execute(&restore).map(|_| value)
    }

    fn begin_with(&mut self, statement: &str) -> Result<Transaction<'_>> {
        self.execute(statement)?;
        Ok(Transaction { connection: self, is_open: true })
    }
}

impl Transaction<'_> {
    /// Gives the rest of the transaction the settings that a session starts with.
    pub fn fix_settings(&mut self) -> Result<()> {
        let encoding = self.default_client_encoding();
        let all = settings::initial()
            .chain(PLANNER.map(|name| (name, "on")))
            .chain([("client_encoding", encoding)]);
        let calls = all.map(|(name, value)| {
            format!("pg_catalog.set_config({}, {}, true)", literal(name), literal(value))
        });
        self.execute(&format!("SELECT {}", sql::list(calls))).map(drop)
    }

    /// Runs `work` so that a fatal error inside it undoes only its own changes, and is the inner error.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<Result<T>> {
        self.execute("SAVEPOINT script")?;
        match work(self) {
            Ok(value) => self.execute("RELEASE script").map(|_| Ok(value)),
            Err(error) if error.is_fatal() && error.sqlstate() != Some(SqlState::DISK_FULL) => {
                self.execute("ROLLBACK TO script; RELEASE script").map(|_| Err(error))
            }
            Err(error) => Err(error),
        }
    }

    pub fn commit(mut self) -> Result<()> {
        self.is_open = false;
        self.connection.commit_everywhere()
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.is_open {
            // If this fails, the connection is lost or interrupted, and closing it rolls back.
            let _ = self.connection.execute("ROLLBACK");
        }
    }
}

impl Deref for Transaction<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection
    }
}

impl DerefMut for Transaction<'_> {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection
    }
}
