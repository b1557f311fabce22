//! A transaction that rolls back unless it is committed.

use std::ops::{Deref, DerefMut};

use pgmi_core::model::error::Result;
use pgmi_core::model::settings;
use pgmi_core::model::sql::{self, literal};

use super::connection::Connection;
use super::dialect::commit_everywhere;

/// A connection that writes rows has these off.
const PLANNER: [&str; 3] = ["enable_seqscan", "enable_mergejoin", "enable_hashjoin"];

pub struct Transaction<'a> {
    connection: &'a mut Connection,
    is_open: bool,
}

pub trait Begin {
    fn begin(&mut self) -> Result<Transaction<'_>>;
    /// Begins a transaction in which every statement sees the same snapshot.
    fn begin_read_only(&mut self) -> Result<Transaction<'_>>;
}

impl Begin for Connection {
    fn begin(&mut self) -> Result<Transaction<'_>> {
        Transaction::open(self, "BEGIN")
    }

    fn begin_read_only(&mut self) -> Result<Transaction<'_>> {
        Transaction::open(self, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    }
}

impl<'a> Transaction<'a> {
    fn open(connection: &'a mut Connection, statement: &str) -> Result<Self> {
        connection.execute(statement)?;
        Ok(Self { connection, is_open: true })
    }

    /// For a connection that writes rows and has begun a transaction. Runs `work` with the settings and the
    /// encoding that other connections have, and with `others` kept too. After an error, roll back.
    pub fn with_initial_settings<T>(
        connection: &mut Connection,
        others: &[&str],
        work: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        let names = settings::initial(connection.capabilities())
            .map(|(name, _)| name)
            .chain(PLANNER)
            .chain(["client_encoding"])
            .chain(others.iter().copied());
        let (save, restore) = settings::save_and_restore("pgmi.saved", names);
        connection.execute(&save)?;
        let needs_ascii = connection.replace_needs_ascii(false);
        let mut inside = Transaction { connection, is_open: false };
        let outcome = inside.fix_settings().and_then(|()| work(&mut inside));
        drop(inside);
        connection.replace_needs_ascii(needs_ascii);
        let value = outcome?;
        connection.execute(&restore).map(|_| value)
    }

    /// Gives the rest of the transaction the settings that a session starts with.
    pub fn fix_settings(&mut self) -> Result<()> {
        let encoding = self.default_client_encoding();
        let all = settings::initial(self.capabilities())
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
            Err(error) if error.is_undone_by_savepoint() => {
                self.execute("ROLLBACK TO script; RELEASE script").map(|_| Err(error))
            }
            Err(error) => Err(error),
        }
    }

    pub fn commit(mut self) -> Result<()> {
        self.is_open = false;
        commit_everywhere(self.connection)
    }

    /// Runs `work` with the others disabled too, where the role may. No other session sees that.
    /// It is for DDL after a cutover, which has given copied triggers the states that they have on the source.
    pub fn without_event_triggers<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (disable, enable): (String, String) = self
            .column::<(String, String)>(
                "SELECT json_build_array(format('ALTER EVENT TRIGGER %I DISABLE;', evtname), \
                     format('ALTER EVENT TRIGGER %I ENABLE %s;', evtname, CASE evtenabled WHEN 'A' THEN 'ALWAYS' ELSE 'REPLICA' END)) \
                 FROM pg_event_trigger WHERE evtenabled IN ('A', 'R') AND pg_has_role(evtowner, 'USAGE')",
            )?
            .into_iter()
            .unzip();
        if disable.is_empty() {
            return work(self);
        }
        self.execute(&disable)?;
        let value = work(self)?;
        self.execute(&enable).map(|_| value)
    }

    pub fn execute_without_event_triggers(&mut self, statements: &str) -> Result<()> {
        self.without_event_triggers(|own| own.execute(statements).map(drop))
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
