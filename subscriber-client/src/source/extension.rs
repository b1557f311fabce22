//! pgmi's extension, which compresses the first copy. A move installs it in schema `pgmi`, and removes it from there alone.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::DROP_SCHEMA_IF_EMPTY;

use super::PLUGIN;
use super::own_publication::OF_MOVE;
use crate::pg::Connection;

/// It does nothing if the database has it, the server lacks it, or the role may not.
pub fn install(source: &mut Connection) -> Result<()> {
    let is_wanted = "EXISTS (SELECT FROM pg_available_extensions WHERE name = $1 AND installed_version IS NULL)";
    if !source.holds(bind!(is_wanted, PLUGIN))? {
        return Ok(());
    }
    match source.execute(&format!(
        "CREATE SCHEMA IF NOT EXISTS pgmi; CREATE EXTENSION {PLUGIN} SCHEMA pgmi"
    )) {
        Err(error) if error.is_fatal() => {
            log::warn!(
                "the first copy crosses uncompressed, since the extension cannot be installed: {error}"
            );
            Ok(())
        }
        outcome => outcome.map(drop),
    }
}

/// It stays for as long as any move reads this database.
pub fn remove(source: &mut Connection) -> Result<()> {
    let is_unused = "EXISTS (SELECT FROM pg_extension WHERE extname = $1 AND extnamespace = to_regnamespace('pgmi') AND pg_has_role(extowner, 'USAGE')) \
        AND NOT EXISTS (SELECT FROM pg_publication WHERE obj_description(oid, 'pg_publication') = $2)";
    if source.holds(bind!(is_unused, PLUGIN, OF_MOVE))? {
        source.execute(&format!("DROP EXTENSION {PLUGIN}; {DROP_SCHEMA_IF_EMPTY}"))?;
    }
    Ok(())
}
