//! Finding a table by the name that the user has typed.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::{self, TableName};
use pgmi_wire::internal::parse_qualified_names;

/// A name as in SQL, or exactly as it is stored. The schema may be left out if that is unambiguous.
pub fn find_table(argument: &str, followed: &[TableName]) -> Result<TableName> {
    let parsed = parse_qualified_names(argument).unwrap_or_default();
    let as_in_sql = |table: &&TableName| matches!(parsed.as_slice(), [(schema, name)] if *name == table.name && schema.as_ref().is_none_or(|s| *s == table.schema));
    let as_stored = |table: &&TableName| {
        argument == table.name || argument == format!("{}.{}", table.schema, table.name)
    };
    let mut found: Vec<&TableName> = followed.iter().filter(as_in_sql).collect();
    if found.is_empty() {
        found.extend(followed.iter().filter(as_stored));
    }
    match found.as_slice() {
        [table] => Ok((*table).clone()),
        [] => Err(Error::stop(
            format!("the subscription follows no table {argument}"),
            "pgmi status lists its tables",
        )),
        _ => Err(Error::stop(
            format!("{argument} could be any of {}", sql::list(found)),
            "name its schema too",
        )),
    }
}
