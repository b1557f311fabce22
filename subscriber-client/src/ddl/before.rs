//! What a statement's tables are on the target, before it runs.

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::TableSet;

use super::columns::Columns;
use super::command::Command;
use super::outcome;
use crate::pg::Transaction;

/// A statement's tables on the target, before it runs.
#[derive(Default)]
pub(super) struct Before {
    /// Those whose rows it may read or change, with the published tables above them.
    pub concerned: Vec<TargetOid>,
    /// Those that it alters, and their columns.
    pub altered: Vec<TargetOid>,
    pub columns: Columns,
    pub partition: Option<TargetOid>,
    /// It names tables, and the subscription neither follows one of them nor has it.
    pub is_of_other_tables: bool,
}

/// Each table that the statement names and did not create. The flag says that it may read or change that table's rows.
pub(super) fn tables_named(
    command: &Command,
) -> impl Iterator<Item = (SourceOid, &TableName, bool)> {
    let reads_rows = command.tag == "CREATE INDEX" && command.kind.is_unique;
    let existing = command.facts.tables.iter().filter(|table| !table.is_created);
    let named = existing.map(move |table| (table.oid, &table.name, table.is_altered || reads_rows));
    let dropped = command
        .drops
        .objects
        .iter()
        .filter_map(|object| Some((object.oid, object.table.as_ref()?, true)));
    named
        .chain(dropped)
        .chain(command.rewrites.iter().map(|rewrite| (rewrite.oid, &rewrite.name, true)))
}

impl Before {
    pub fn read(command: &Command, tables: &TableSet, target: &mut Transaction) -> Result<Self> {
        let mut before =
            Self { partition: outcome::partition(command, target)?, ..Self::default() };
        let mut concerned = Vec::new();
        let mut knows_any = false;
        for (oid, name, is_concerned) in tables_named(command) {
            let record = tables.get(oid);
            let table = match record.and_then(|record| record.target) {
                None => outcome::find(name, target)?,
                recorded => recorded,
            };
            knows_any |= record.is_some() || table.is_some();
            concerned.extend(table.filter(|_| is_concerned));
            if command.facts.tables.iter().any(|altered| altered.oid == oid && altered.is_altered) {
                before.altered.extend(table);
            }
        }
        before.columns = Columns::read(&before.altered, target)?;
        before.is_of_other_tables = !knows_any && tables_named(command).next().is_some();
        let altered = if tables.awaits_copy() { &before.altered[..] } else { &[] };
        concerned.extend(outcome::users_of_types(command, altered, target)?);
        before.concerned = match before.partition {
            Some(partition) => outcome::family(&[partition], &concerned, target)?,
            None => outcome::family(&concerned, &[], target)?,
        };
        Ok(before)
    }
}
