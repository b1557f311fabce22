//! Which of the settings that differ between two servers change an application's results, and which only tune.

use serde::Deserialize;

use super::server_difference::{ServerDifference, ServerPart};
use super::sql::pretty;

/// A statement gives another result under another value of one of these, or fails.
const CHANGE_RESULTS: [&str; 21] = [
    "TimeZone",
    "timezone_abbreviations",
    "DateStyle",
    "IntervalStyle",
    "search_path",
    "default_text_search_config",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "extra_float_digits",
    "bytea_output",
    "xmlbinary",
    "xmloption",
    "array_nulls",
    "backslash_quote",
    "standard_conforming_strings",
    "transform_null_equals",
    "lo_compat_privileges",
    "row_security",
    "default_transaction_isolation",
    "gin_fuzzy_search_limit",
];

/// The beginnings of the categories whose settings are worth carrying over. The others name the host's files, addresses and logs.
const TUNING_CATEGORIES: [&str; 9] = [
    "Resource Usage",
    "Query Tuning",
    "Autovacuum",
    "Vacuuming",
    "Lock Management",
    "Client Connection Defaults / Statement Behavior",
    "Write-Ahead Log / Settings",
    "Write-Ahead Log / Checkpoints",
    "Customized Options",
];

const NAMES_OF_UTC: [&str; 8] =
    ["utc", "gmt", "gmt0", "uct", "universal", "zulu", "greenwich", "gmt+0"];

/// What a session in the database starts with, if its role has no value of its own.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct ServerSetting {
    pub name: String,
    /// `None` if a value that pgmi's own role or connection has hides it.
    pub value: Option<String>,
    /// The value as SET takes it.
    pub value_in_sql: Option<String>,
    /// `None` for a custom setting that no loaded library defines. Only an application reads those.
    pub category: Option<String>,
    /// Somebody has set it for the whole server.
    pub is_chosen: bool,
    /// The database has it, and the comparison of schemas covers those.
    pub is_of_database: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct SettingsComparison {
    pub differences: Vec<ServerDifference>,
    /// The names of those that change results, and that could not be read on both servers.
    pub unknown: Vec<String>,
    /// Each of those that only tune, with both values.
    pub tuning: Vec<String>,
}

impl ServerSetting {
    /// Whether both are known, and mean the same.
    pub fn is_like(&self, twin: &Self) -> bool {
        self.meaning().is_some() && self.meaning() == twin.meaning()
    }

    /// Systems and versions spell one value in several ways.
    fn meaning(&self) -> Option<String> {
        let value = self.value.as_deref()?;
        let plain = value.to_lowercase().replace(' ', "");
        Some(match self.name.as_str() {
            _ if self.category.is_none() => value.to_owned(),
            "TimeZone" if NAMES_OF_UTC.contains(&plain.trim_start_matches("etc/")) => {
                "utc".to_owned()
            }
            "search_path" => self.value_in_sql.clone()?,
            "default_text_search_config" => plain.trim_start_matches("pg_catalog.").to_owned(),
            "extra_float_digits" if value.parse::<i32>().is_ok_and(|digits| digits > 0) => {
                "1".to_owned()
            }
            "lc_monetary" | "lc_numeric" | "lc_time" => match plain.split('.').next() {
                Some("posix") | None => "c".to_owned(),
                Some(locale) => locale.to_owned(),
            },
            _ => plain,
        })
    }

    fn only_tunes(&self) -> bool {
        let is_of =
            |category: &str| TUNING_CATEGORIES.iter().any(|start| category.starts_with(start));
        self.is_chosen
            && (self.name == "max_connections" || self.category.as_deref().is_some_and(is_of))
    }
}

pub fn find<'a>(settings: &'a [ServerSetting], name: &str) -> Option<&'a ServerSetting> {
    settings.iter().find(|setting| setting.name.eq_ignore_ascii_case(name))
}

/// The fixes are for the target's `database`, or with none for its whole server.
pub fn compare(
    source: &[ServerSetting],
    target: &[ServerSetting],
    database: Option<&str>,
) -> SettingsComparison {
    let mut found = SettingsComparison::default();
    for setting in source.iter().filter(|setting| !setting.is_of_database) {
        let Some(twin) = find(target, &setting.name).filter(|twin| !setting.is_like(twin)) else {
            continue;
        };
        let name = &setting.name;
        // Its default has changed with 12, which prints a float with all the digits that it needs.
        if name == "extra_float_digits" && !setting.is_chosen && !twin.is_chosen {
            continue;
        }
        let part = ServerPart::Setting(name.clone());
        let changes_results = CHANGE_RESULTS.contains(&name.as_str());
        let set = |value: &str| {
            let name = pretty(&name.to_lowercase());
            match database {
                Some(database) => {
                    format!("ALTER DATABASE {} SET {name} = {value};", pretty(database))
                }
                None => format!("ALTER SYSTEM SET {name} = {value}; SELECT pg_reload_conf();"),
            }
        };
        match (&setting.value, &twin.value, &setting.value_in_sql) {
            // Applications keep secrets in these, so the values are not shown.
            (Some(value), Some(other), _) if setting.category.is_none() => {
                found.differences.extend((value != other).then(|| {
                    ServerDifference::new(
                        part,
                        format!("the target does not have the source's value of {name}"),
                        "copy its line from the source's configuration to the target's".to_owned(),
                    )
                }));
            }
            (Some(value), Some(other), Some(in_sql)) if changes_results => {
                let what = format!(
                    "{name} is {value} on the source and {other} on the target, which changes results"
                );
                found.differences.push(ServerDifference::mended_by(part, what, &set(in_sql)));
            }
            _ if changes_results => found.unknown.push(name.clone()),
            (Some(value), Some(other), _) if setting.only_tunes() => {
                found.tuning.push(format!("{name} ({value}, and {other} on the target)"));
            }
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setting(name: &str, category: Option<&str>, value: Option<&str>) -> ServerSetting {
        ServerSetting {
            name: name.into(),
            value: value.map(Into::into),
            value_in_sql: value.map(|value| format!("'{value}'")),
            category: category.map(Into::into),
            is_chosen: true,
            is_of_database: false,
        }
    }

    #[test]
    fn a_setting_differs_only_if_its_meaning_does() {
        let locale = Some("Client Connection Defaults / Locale and Formatting");
        // The counts are of differences, of unknown settings, and of those that tune.
        for (name, category, source, target, expected) in [
            ("TimeZone", locale, Some("Asia/Tokyo"), Some("UTC"), [1, 0, 0]),
            ("TimeZone", locale, Some("Etc/UTC"), Some("GMT"), [0, 0, 0]),
            ("TimeZone", locale, Some("Etc/GMT-9"), Some("GMT"), [1, 0, 0]),
            ("TimeZone", locale, None, None, [0, 1, 0]),
            ("DateStyle", locale, Some("iso,mdy"), Some("ISO, MDY"), [0, 0, 0]),
            ("DateStyle", locale, Some("ISO, DMY"), Some("ISO, MDY"), [1, 0, 0]),
            ("lc_time", locale, Some("en_US.UTF-8"), Some("en_US.utf8"), [0, 0, 0]),
            ("lc_monetary", locale, Some("POSIX"), Some("C.UTF-8"), [0, 0, 0]),
            ("lc_monetary", locale, Some("ja_JP.UTF-8"), Some("C"), [1, 0, 0]),
            ("lc_messages", locale, Some("de_DE"), Some("C"), [0, 0, 0]),
            ("extra_float_digits", locale, Some("3"), Some("1"), [0, 0, 0]),
            ("extra_float_digits", locale, Some("0"), Some("1"), [1, 0, 0]),
            ("work_mem", Some("Resource Usage / Memory"), Some("64MB"), Some("4MB"), [0, 0, 1]),
            ("port", Some("Connections and Authentication"), Some("1"), Some("2"), [0, 0, 0]),
            ("app.key", None, Some("Secret"), Some("secret"), [1, 0, 0]),
        ] {
            let found = compare(
                &[setting(name, category, source)],
                &[setting(name, category, target)],
                Some("shop"),
            );
            let counts = [found.differences.len(), found.unknown.len(), found.tuning.len()];
            assert_eq!(counts, expected, "{name}: {source:?} against {target:?}");
        }
    }
}
