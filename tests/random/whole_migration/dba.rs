//! What a DBA does during a migration.

use postgres::error::SqlState;
use rand::prelude::*;

use super::Migration;
use crate::support::*;

const TABLES: [&str; 6] = ["accounts", "counters", "log", "ledger", "bulk", "documents"];

/// Runs the statements again after a deadlock, or until their table has been created.
#[track_caller]
pub fn insist(database: &Db, statements: &str) {
    wait(statements, || match database.session().try_rows(statements) {
        Err(error)
            if [SqlState::T_R_DEADLOCK_DETECTED, SqlState::UNDEFINED_TABLE]
                .iter()
                .any(|code| error.code() == Some(code)) =>
        {
            false
        }
        outcome => {
            outcome.map(|_| true).unwrap_or_else(|error| panic!("{error:?} in {statements}"))
        }
    });
}

impl Migration {
    pub(super) fn work_as_dba(&mut self) {
        self.counter += 1;
        let (table, n) = (*TABLES.choose(&mut self.random).unwrap(), self.counter);
        let primary = self.databases()[0].clone();
        // Schema changes pause while there is a way back.
        let action = self.random.random_range(0..if self.is_reversed { 4 } else { 11 });
        eprintln!("  DBA's action {action} on {table}");
        match action {
            0 if self.long_transaction.is_some() => self.end_long_transaction(),
            0 => self.long_transaction = Some(primary.open("BEGIN; INSERT INTO log SELECT 1000, md5(g::text) FROM generate_series(1, 1500) g")),
            1 => self.commands.push(self.spawn("verify", None)),
            2 => self.with_lock(&format!("VACUUM FULL {table}")),
            3 => self.with_lock("TRUNCATE counters"),
            4 => self.commands.push(self.spawn(&format!("resync {table}"), None)),
            5 => self.migrate(&format!("ALTER TABLE {table} ADD c{n} int DEFAULT {n}")),
            6 if self.has_ddl => self.with_lock(&format!("ALTER TABLE {table} ADD c{n} float8 DEFAULT random(); CREATE INDEX ON {table} (c{n})")),
            6 | 7 => {
                let publish = if self.lists_tables { format!("ALTER PUBLICATION pub ADD TABLE added{n}") } else { String::new() };
                self.with_lock(&format!("CREATE TABLE added{n} (id serial PRIMARY KEY); INSERT INTO added{n} SELECT FROM generate_series(1, 3000); {publish}"));
            }
            8 | 9 => {
                self.with_lock(&format!("CREATE TABLE events_{n} PARTITION OF events FOR VALUES IN ({n}); INSERT INTO events (day) SELECT {n} FROM generate_series(1, 500)"));
                self.partitions.push(n);
            }
            _ => self.drop_partition(),
        }
    }

    /// Without `--ddl`, the target gets it first.
    fn migrate(&mut self, statement: &str) {
        if !self.has_ddl {
            self.end_long_transaction();
            insist(&self.pair.target, statement);
        }
        self.with_lock(statement);
    }

    fn with_lock(&mut self, statements: &str) {
        if statements.contains(" log") {
            self.end_long_transaction();
        }
        insist(self.databases()[0], statements);
    }

    fn drop_partition(&mut self) {
        let Some(n) = self.partitions.pop() else { return };
        let statement = format!("DROP TABLE events_{n}");
        if self.has_ddl {
            return self.with_lock(&statement);
        }
        // In between, the tables do differ.
        self.settle();
        self.pair.target.wait_for(&format!(
            "EXISTS (TABLE events_{n}) AND NOT EXISTS (TABLE pgmi.deferred_ddl)"
        ));
        self.stop_commands();
        self.with_lock(&statement);
        insist(&self.pair.target, &statement);
    }

    /// A way back is refused for a filtered table, and a foreign key needs all rows.
    pub(super) fn publish_all_rows(&mut self) {
        if self.lists_tables {
            self.with_lock(
                "ALTER PUBLICATION pub DROP TABLE ledger; ALTER PUBLICATION pub ADD TABLE ledger",
            );
        }
    }

    /// A crash may have ended it already.
    pub(super) fn end_long_transaction(&mut self) {
        let end = if self.random.random_bool(0.8) { "COMMIT" } else { "ROLLBACK" };
        self.long_transaction.take().map(|mut session| session.try_rows(end));
    }

    /// Faults may have made them fail, but none may have found a difference.
    pub(super) fn stop_commands(&mut self) {
        for mut command in std::mem::take(&mut self.commands) {
            if command.is_running() {
                command.signal(rustix::process::Signal::KILL);
            }
            let output = command.wait();
            assert!(!output.mentions("DIFFERENT") && !output.mentions("panicked"), "{output:?}");
        }
    }
}
