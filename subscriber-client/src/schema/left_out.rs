//! Keeping excluded objects out of a dump.

use pgmi_core::model::ddl::Address;
use pgmi_core::model::error::Result;
use pgmi_core::model::exclusions::Exclusions;
use rustc_hash::FxHashSet;

use super::archive::ArchiveEntry;
use crate::pg::Connection;

/// pg_dump locks each table that it dumps. These arguments keep it off the excluded ones that the role may not read.
pub fn arguments(exclusions: &Exclusions, source: &mut Connection) -> Result<Vec<String>> {
    if exclusions.is_empty() {
        return Ok(Vec::new());
    }
    source.column(&format!(
        "SELECT format('--exclude-table=\"%s\".\"%s\"', replace(nspname, '\"', '\"\"'), replace(relname, '\"', '\"\"')) \
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p') AND {} \
             AND NOT (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'))",
        exclusions.has_relation("c.oid")
    ))
}

/// Removes the entries of the objects that are left out, and those such as grants and comments that belong to them.
pub fn remove(
    entries: &mut Vec<ArchiveEntry>,
    exclusions: &Exclusions,
    source: &mut Connection,
) -> Result<()> {
    if exclusions.is_empty() {
        return Ok(());
    }
    let query = format!(
        "SELECT json_build_array(catalog::int8, oid::int8) FROM ({}) AS o",
        exclusions.objects()
    );
    let left_out: FxHashSet<Address> = source.column(&query)?.into_iter().collect();
    let mut removed: FxHashSet<u32> = FxHashSet::default();
    entries.retain(|entry| {
        let is_out = entry.address.is_some_and(|address| left_out.contains(&address))
            || entry.schema.as_deref().is_some_and(|schema| exclusions.has_schema(schema))
            || (entry.address.is_none() || entry.kind == "ROW SECURITY")
                && entry.dependencies.iter().any(|id| removed.contains(id));
        removed.extend(is_out.then_some(entry.id));
        !is_out
    });
    Ok(())
}
