//! The refusals that keep a copy of the schema from running an ordinary role's code as pgmi's role.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::sql::refusal_of_no_owner;
use pgmi_core::tables::TableRecord;

use super::archive::ArchiveEntry;
use crate::pg::Connection;
use crate::target::code::{IS_HARMLESS, read_code};

/// Building an index or a constraint already runs its code, so the source's tables are looked at first.
pub fn check_tables(
    records: &[TableRecord],
    options: SchemaOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let published = || records.iter().filter(|record| record.is_published);
    let oids: Vec<TargetOid> = published().map(|record| TargetOid(record.oid().0)).collect();
    let found = read_code(&oids, true, source)?;
    let mut tables = published()
        .filter_map(|record| Some((&record.name, found.get(&TargetOid(record.oid().0))?)));
    if !options.no_owner {
        return tables.try_for_each(|(name, code)| code.check_authors(&name.to_string(), |_| true));
    }
    if !target.holds("current_setting('is_superuser')::bool")? {
        return Ok(());
    }
    let objects: Vec<String> = source.column(
        "SELECT pg_describe_object(own.classid, own.objid, 0) FROM ( \
             SELECT tableoid, oid, proowner FROM pg_proc WHERE oid >= 16384 AND prolang <> 12 \
             UNION ALL SELECT tableoid, oid, relowner FROM pg_class WHERE relkind IN ('v', 'm') AND relpersistence <> 't' \
         ) AS own (classid, objid, owner) JOIN pg_roles r ON r.oid = owner WHERE NOT rolsuper \
         AND NOT EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, deptype) = (own.classid, own.objid, 'e')) LIMIT 1",
    )?;
    let table =
        tables.find(|(_, code)| code.always_runs()).map(|(name, _)| format!("table {name}"));
    objects
        .into_iter()
        .chain(table)
        .next()
        .map_or(Ok(()), |what| Err(refusal_of_no_owner(&what, &target.user())))
}

/// The server reads a constant while it parses a statement. For an array, a row or a range of a domain, that runs the
/// domain's CHECK as whoever creates the object.
pub fn check_constants(
    entries: &[ArchiveEntry],
    source: &mut Connection,
    target: &mut Connection,
) -> Result<()> {
    let types: Vec<(String, String, Option<String>)> = source.column(
        source.spell(&format!(include_str!("checked_types.sql"), is_harmless = IS_HARMLESS)),
    )?;
    for (name, author, untyped_use) in types {
        let cast = format!("'::{name}");
        let has_constant = |entry: &&ArchiveEntry| {
            let text = String::from_utf8_lossy(&entry.create);
            text.match_indices(&cast).any(|(at, _)| !text[..at].ends_with(" '{}"))
        };
        let typed_use = entries
            .iter()
            .find(has_constant)
            .map(|entry| format!("{} {}", entry.kind.to_lowercase(), entry.name));
        if let Some(object) = typed_use.or(untyped_use)
            && target.find_untrusted(&author)?.is_some()
        {
            return Err(Error::stop(
                format!(
                    "{object} has a constant of type {name}, so creating it would run a CHECK of role {author} as pgmi's role"
                ),
                format!(
                    "on the source, build that value with ARRAY[...] or ROW(...), or connect to the target as role {author}"
                ),
            ));
        }
    }
    Ok(())
}
