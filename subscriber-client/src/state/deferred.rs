//! The parts of `--copy-schema` that wait for the data. Each runs exactly once.

use crate::error::{Result, Verdict};
use crate::pq::Connection;
use crate::sql::literal;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Indexes and keys, after the rows of the source table with this OID.
    TableCopied(u32),
    /// Triggers, policies and the like, after all copies.
    AllCopied,
    /// Foreign keys, once the stream has passed every table's copy point.
    CaughtUp,
}

impl Stage {
    fn columns(self) -> (&'static str, String) {
        match self {
            Self::TableCopied(oid) => ("table", oid.to_string()),
            Self::AllCopied => ("copies", "NULL".into()),
            Self::CaughtUp => ("catch_up", "NULL".into()),
        }
    }

    /// The scripts that are due at this stage.
    fn due(self) -> String {
        match self {
            Self::TableCopied(oid) => format!("source_oid = {oid}"),
            Self::AllCopied => "stage <> 'catch_up'".into(),
            Self::CaughtUp => "true".into(),
        }
    }
}

/// Replaces all that waits. Call it inside a transaction.
pub fn replace(target: &mut Connection, slot: &str, scripts: &[(Stage, String)]) -> Result<()> {
    let slot = literal(slot);
    target.execute(&format!("DELETE FROM pgmi.deferred_ddl WHERE slot = {slot}"))?;
    for (id, (stage, script)) in scripts.iter().enumerate() {
        let (stage, oid) = stage.columns();
        target.execute(&format!(
            "INSERT INTO pgmi.deferred_ddl (slot, id, stage, source_oid, script) \
             VALUES ({slot}, {id}, '{stage}', {oid}, {})",
            literal(script)
        ))?;
    }
    Ok(())
}

pub fn pending(target: &mut Connection, slot: &str, stage: Stage) -> Result<Vec<i64>> {
    let (slot, due) = (literal(slot), stage.due());
    target.column(&format!(
        "SELECT id FROM pgmi.deferred_ddl WHERE slot = {slot} AND {due} ORDER BY id"
    ))
}

/// Runs what is due, and returns whether all of it ran. A foreign key that the rows break stays
/// pending, since replication does not need it.
pub fn run(target: &mut Connection, slot: &str, stage: Stage) -> Result<bool> {
    let mut all_ran = true;
    for id in pending(target, slot, stage)? {
        let row = format!("slot = {} AND id = {id}", literal(slot));
        let claim = format!("BEGIN; DELETE FROM pgmi.deferred_ddl WHERE {row} RETURNING script");
        let script: String = target.query(&claim)?.get(0).unwrap_or_default();
        match target.execute(&script).and_then(|_| target.execute("COMMIT")) {
            Ok(_) => {}
            Err(error) if stage == Stage::CaughtUp && error.verdict() == Verdict::Stop => {
                log::warn!(
                    "a foreign key was not created; it waits in pgmi.deferred_ddl, row {id}: {error}"
                );
                target.execute("ROLLBACK")?;
                all_ran = false;
            }
            Err(error) => {
                return Err(error.while_doing(format!("cannot run row {id} of pgmi.deferred_ddl")));
            }
        }
    }
    Ok(all_ran)
}
