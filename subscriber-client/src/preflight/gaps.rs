//! Asking `may_replace` about tables with a gap, before their rows are compared.

use pgmi_core::model::error::Result;
use pgmi_core::tables::{
    CopyMethod, Refusal, RowFacts, Rules, TableRecord, TableSet, TableState, may_replace,
};

use crate::pg::Connection;
use crate::store::tables;
use crate::target::Catalog;

/// Fails if a table has a gap, and pgmi may not replace its rows.
pub fn check_may_replace(
    tables: &TableSet,
    slot: &str,
    catalog: &mut Catalog,
    target: &mut Connection,
) -> Result<()> {
    let mut first = None;
    let mut names = Vec::new();
    for record in tables.published() {
        let TableState::Stale { method: method @ CopyMethod::InPlace(_), .. } = *record.state()
        else {
            continue;
        };
        let Some(refusal) =
            refusal_to_replace(record, method, tables.rules(), slot, catalog, target)?
        else {
            continue;
        };
        if *first.get_or_insert((refusal, method)) == (refusal, method) {
            names.push(&record.name);
        }
    }
    first.map_or(Ok(()), |(refusal, method)| Err(refusal.stop(method, &names)))
}

pub fn refusal_to_replace(
    record: &TableRecord,
    method: CopyMethod,
    rules: Rules,
    slot: &str,
    catalog: &mut Catalog,
    target: &mut Connection,
) -> Result<Option<Refusal>> {
    let mut facts = RowFacts::of(record, rules.no_copy);
    if let Some(oid) = record.target {
        catalog.forget(oid);
        facts.alters_rows = catalog.find(target, oid)?.is_some_and(|table| table.alters_rows());
        facts.is_shared = !tables::shared(target, slot, &[oid])?.is_empty();
    }
    Ok(may_replace(method, &facts).err())
}
