//! Reading the settings of two servers, and the libraries that they preload.

use std::collections::BTreeMap;

use pgmi_core::bind;
use pgmi_core::model::error::{Result, SqlState};
use pgmi_core::model::query::Json;
use pgmi_core::model::server_difference::{ServerDifference, ServerPart};
use pgmi_core::model::server_settings::{self, ServerSetting, SettingsComparison};
use pgmi_core::model::settings;

use crate::pg::Connection;
use crate::schema::facts::SETTING_VALUE;

/// A condition on `pg_settings`. These describe the host, and their values may hold passwords or be in any encoding.
const IS_OF_HOST: &str = "category ~ '^(File Locations|Connections and Auth|Replication|Reporting and Logging|Process Title|Write-Ahead Log / (Archiv|Recovery))' \
    AND name <> 'max_connections'";

type Files = Option<BTreeMap<String, String>>;

/// Only the configuration files show a custom setting, and only to a superuser.
fn read_files(server: &mut Connection) -> Result<Files> {
    let lines = server.column::<(String, String)>(&format!(
        "SELECT json_build_array(lower(name), setting) FROM pg_file_settings \
         WHERE error IS NULL AND lower(name) NOT IN (SELECT lower(name) FROM pg_settings WHERE {IS_OF_HOST}) ORDER BY seqno"
    ));
    match lines {
        Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(None),
        lines => Ok(Some(lines?.into_iter().collect())),
    }
}

/// The settings of the source and of the target. Neither connection may be in a transaction.
pub fn read_both(
    source: &mut Connection,
    target: &mut Connection,
) -> Result<[Vec<ServerSetting>; 2]> {
    let (of_source, of_target) = (read_files(source)?, read_files(target)?);
    let names = of_source.iter().flat_map(BTreeMap::keys);
    let custom: Vec<String> = names.filter(|name| name.contains('.')).cloned().collect();
    let query = format!(
        include_str!("settings.sql"),
        value_in_sql = SETTING_VALUE,
        is_of_host = IS_OF_HOST
    );
    let read = |server: &mut Connection, files: Files| {
        let changed = settings::initial(server.capabilities()).map(|(name, _)| name);
        let changed: Vec<&str> = changed.filter(|name| !name.starts_with("tcp_")).collect();
        server.select(bind!(
            server.capabilities().spell(&query),
            changed,
            custom.clone(),
            Json(files)
        ))
    };
    Ok([read(source, of_source)?, read(target, of_target)?])
}

/// The fixes are for the target's `database`, or with none for its whole server.
pub fn compare(
    database: Option<&str>,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<SettingsComparison> {
    let [wanted, present] = read_both(source, target)?;
    let mut found = server_settings::compare(&wanted, &present, database);
    // These are the libraries that the database's extensions may need.
    let of_extensions: Vec<String> = source.column(
        "SELECT DISTINCT library FROM pg_extension e, LATERAL ( \
             SELECT extname::text UNION SELECT regexp_replace(probin, '^.*/|[.]so$', '', 'g') FROM pg_depend \
             JOIN pg_proc p ON (classid, objid) = (p.tableoid, p.oid) \
             WHERE (refclassid, refobjid) = (e.tableoid, e.oid) AND probin <> '') AS own (library) \
         WHERE extname NOT IN ('plpgsql', 'pgmi_output')",
    )?;
    if of_extensions.is_empty() {
        return Ok(found);
    }
    let (Some(wanted), Some(present)) = (preloaded(&wanted), preloaded(&present)) else {
        found.unknown.push(PRELOADS[0].to_owned());
        return Ok(found);
    };
    let lacking =
        wanted.into_iter().filter(|own| of_extensions.contains(own) && !present.contains(own));
    found.differences.extend(lacking.map(|library| {
        let what =
            format!("only the source preloads {library}, which an extension of the database uses");
        let fix = format!("on the target, add {library} to {}, and restart it", PRELOADS[0]);
        ServerDifference::new(ServerPart::Setting(library), what, fix)
    }));
    Ok(found)
}

const PRELOADS: [&str; 2] = ["shared_preload_libraries", "session_preload_libraries"];

/// `None` if the role may not read these settings.
fn preloaded(settings: &[ServerSetting]) -> Option<Vec<String>> {
    let mut libraries = Vec::new();
    for name in PRELOADS {
        for path in server_settings::find(settings, name)?.value.as_deref()?.split(',') {
            let file = path.trim().trim_matches('"').rsplit('/').next().unwrap_or_default();
            libraries.push(file.trim_end_matches(".so").to_owned());
        }
    }
    Some(libraries)
}
