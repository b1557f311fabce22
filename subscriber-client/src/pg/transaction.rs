//! A transaction that rolls back unless it is committed.

use std::ops::{Deref, DerefMut};

use super::Connection;
use crate::model::error::Result;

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

    fn begin_with(&mut self, statement: &str) -> Result<Transaction<'_>> {
        self.execute(statement)?;
        Ok(Transaction { connection: self, is_open: true })
    }
}

impl Transaction<'_> {
    pub fn commit(mut self) -> Result<()> {
        self.is_open = false;
        self.connection.execute("COMMIT").map(drop)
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
