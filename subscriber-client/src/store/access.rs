//! Who may read pgmi's state. Its queue and its errors hold the tables' values, so it is closed to other roles.
//!
//! But pg_dump fails at a table that it may not read. So the database's owner may read the state for as long as it may
//! read every row of every other table, which is when its pg_dump would work without pgmi.

use pgmi_core::bind;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::sql;
use pgmi_wire::internal::STATE_TABLES;

use crate::pg::{Begin, Connection};

fn tables() -> String {
    sql::list(STATE_TABLES.map(|table| format!("pgmi.{table}")))
}

/// Call it when the database's tables or its owner may have changed. It does nothing unless the role owns the state.
pub fn adjust(target: &mut Connection) -> Result<()> {
    let statements: Vec<String> = target.column(bind!(include_str!("access.sql"), tables()))?;
    if statements.is_empty() {
        return Ok(());
    }
    let mut target = target.begin()?;
    let all = format!(
        "SET LOCAL lock_timeout = '1s'; SET LOCAL session_replication_role = replica; {}",
        statements.concat()
    );
    match target.execute_without_event_triggers(&all) {
        // The next call sees to it.
        Err(error)
            if error
                .is_any_of(&[SqlState::LOCK_NOT_AVAILABLE, SqlState::INSUFFICIENT_PRIVILEGE]) =>
        {
            Ok(())
        }
        outcome => outcome.and_then(|()| target.commit()),
    }
}
