//! Keeping the target's event triggers from firing on pgmi's own DDL.

use super::{Connection, Transaction};
use crate::model::error::{Result, SqlState};

impl Connection {
    /// Silences those in the default state, for the session. Only `pgmi drop` gets this far with a role
    /// that may not do so, and it must work all the same.
    pub fn silence_event_triggers(&mut self) -> Result<()> {
        match self.execute("SET session_replication_role = replica") {
            Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}

impl Transaction<'_> {
    /// Runs `work` with the others disabled too, where the role may. No other session sees that.
    /// It is for DDL after a cutover, which has given copied triggers their true state.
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
