//! The settings of pgmi's sessions, and handing some of them back to the user's code.
//!
//! Every session starts with fixed settings, so that values print and parse one way and pgmi's SQL
//! means one thing. Checks, defaults, triggers and index functions were written for the server's own
//! settings, so a statement that can run them gets those back.

use super::capabilities::Capabilities;
use super::sql::{self, literal};

/// No timeout ends long work, and row security fails instead of hiding rows.
const SESSION: [(&str, &str); 14] = [
    ("search_path", ""),
    ("standard_conforming_strings", "on"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("transaction_timeout", "0"),
    ("row_security", "off"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("client_min_messages", "warning"),
    ("jit", "off"),
    ("tcp_keepalives_idle", "20"),
    ("tcp_keepalives_interval", "5"),
];

/// A setting that changes how values print or parse.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ValueSetting {
    DateStyle,
    IntervalStyle,
    TimeZone,
    ExtraFloatDigits,
    ByteaOutput,
    XmlOption,
    LcMonetary,
    ArrayNulls,
    QuoteAllIdentifiers,
}

impl ValueSetting {
    pub const ALL: [Self; 9] = [
        Self::DateStyle,
        Self::IntervalStyle,
        Self::TimeZone,
        Self::ExtraFloatDigits,
        Self::ByteaOutput,
        Self::XmlOption,
        Self::LcMonetary,
        Self::ArrayNulls,
        Self::QuoteAllIdentifiers,
    ];

    /// The setting's name, and pgmi's value for it.
    pub fn fixed(self) -> (&'static str, &'static str) {
        match self {
            Self::DateStyle => ("DateStyle", "ISO, YMD"),
            Self::IntervalStyle => ("IntervalStyle", "postgres"),
            Self::TimeZone => ("TimeZone", "UTC"),
            Self::ExtraFloatDigits => ("extra_float_digits", "3"),
            Self::ByteaOutput => ("bytea_output", "hex"),
            Self::XmlOption => ("xmloption", "content"),
            Self::LcMonetary => ("lc_monetary", "C"),
            Self::ArrayNulls => ("array_nulls", "on"),
            Self::QuoteAllIdentifiers => ("quote_all_identifiers", "off"),
        }
    }

    /// Whether the server's value, as SHOW prints it, reads and prints values as pgmi's does.
    pub fn is_like_fixed(self, shown: &str) -> bool {
        match self {
            Self::ExtraFloatDigits => shown.parse::<i32>().is_ok_and(|digits| digits > 0),
            Self::TimeZone => shown == "UTC" || shown == "Etc/UTC",
            _ => shown == self.fixed().1,
        }
    }
}

/// How long a change of settings lasts.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Transaction,
    Session,
}

/// Those of `initial` that a Citus worker needs for its part of a transaction.
pub fn for_workers<'a>() -> impl Iterator<Item = (&'a str, &'a str)> {
    const NEEDED: [&str; 4] =
        ["statement_timeout", "idle_in_transaction_session_timeout", "row_security", "jit"];
    SESSION
        .into_iter()
        .filter(|(name, _)| NEEDED.contains(name))
        .chain(ValueSetting::ALL.map(ValueSetting::fixed))
}

/// The names and values that a session starts with.
pub fn initial<'a>(server: Capabilities) -> impl Iterator<Item = (&'a str, &'a str)> {
    SESSION
        .into_iter()
        .filter(move |(name, _)| server.has_setting(name))
        .chain(ValueSetting::ALL.map(ValueSetting::fixed))
}

/// A null value stands for the server's own.
fn set_config(name: &str, value: &str, scope: Scope) -> String {
    format!("pg_catalog.set_config({}, {value}, {})", literal(name), scope == Scope::Transaction)
}

/// An expression that sets the server's own `search_path`. `pg_catalog` is taken out of it, so that
/// it is searched first: a built-in type, or an operator whose types match exactly, then always
/// wins. SQL that runs under this path must name the schema of any other function or operator.
/// Schema `pgmi` goes to the end, or pgmi's tables would hide the user's from a role of that name.
pub fn user_search_path(scope: Scope) -> String {
    let own = set_config("search_path", "NULL", Scope::Transaction);
    let catalog = literal(r#"(?<=^|,)\s*("pg_catalog"|pg_catalog)\s*(?=,|$)"#);
    let state = r#"'(?:^|(?<=,))\s*("?pgmi"?', CASE WHEN current_user = 'pgmi'::pg_catalog.name THEN '|"\$user"' END, ')\s*(?:,|$)(.*)'"#;
    let without_catalog = format!("pg_catalog.regexp_replace({own}, {catalog}, '\"\"', 'gi')");
    let moved = format!(
        r#"pg_catalog.regexp_replace(pg_catalog.concat({without_catalog}, ',""'), pg_catalog.concat({state}), '\2,\1')"#
    );
    set_config(
        "search_path",
        &format!(r#"pg_catalog.regexp_replace({moved}, '^,|,""$', '')"#),
        scope,
    )
}

/// An expression that makes commits wait for the disk, and for standbys if the server's own would.
pub fn durable_commits(scope: Scope) -> String {
    let own = set_config("synchronous_commit", "NULL", Scope::Transaction);
    set_config("synchronous_commit", &format!("coalesce(nullif({own}, 'off'), 'local')"), scope)
}

/// A condition that empties the `search_path` once a query has been planned. Planning can need the
/// user's path to inline an index function, and the `reg` types print by the path.
pub const PRINTS_QUALIFIED_NAMES: &str =
    "(SELECT pg_catalog.set_config('search_path', '', true)) IS NOT NULL";

/// A statement that gives the settings in `fixed` pgmi's values, and the others the server's own. It
/// returns the values in the order of `ValueSetting::ALL`.
pub fn value_settings(fixed: &[ValueSetting], scope: Scope) -> String {
    let calls = ValueSetting::ALL.map(|setting| {
        let (name, value) = setting.fixed();
        set_config(name, &sql::nullable(fixed.contains(&setting).then_some(value)), scope)
    });
    format!("SELECT {}", sql::list(calls))
}

/// As `value_settings`, with all of them and the `search_path` as the user's code expects them.
pub fn user_settings(scope: Scope) -> String {
    format!("{}, {}", value_settings(&[], scope), user_search_path(scope))
}

/// Two statements of one transaction: the first saves these settings in the custom setting `store`, and the
/// second restores them. The server keeps the values, which may be in another encoding.
pub fn save_and_restore<'a>(
    store: &str,
    names: impl IntoIterator<Item = &'a str>,
) -> (String, String) {
    let values =
        "pg_catalog.json_object_agg(name, pg_catalog.current_setting(name))::pg_catalog.text";
    let save = set_config(store, values, Scope::Transaction);
    (
        format!("SELECT {save} FROM pg_catalog.unnest({}) AS name", sql::text_array(names)),
        format!(
            "SELECT pg_catalog.set_config(key, value, true) \
             FROM pg_catalog.json_each_text(pg_catalog.current_setting({})::pg_catalog.json)",
            literal(store)
        ),
    )
}

/// For the rest of a transaction that reads the catalogs of many tables. Their statistics are often
/// out of date, and a scan of a catalog for each table would be quadratic.
pub const INDEX_SCANS_ONLY: &str = "SELECT set_config('enable_seqscan', 'off', true)";
