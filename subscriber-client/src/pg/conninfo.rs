//! Connection strings. No message made here repeats a part of one that could be a password.

use std::ffi::CString;

use pgmi_core::model::error::{Error, Result, Side};
use serde::{Deserialize, Serialize};

use super::conninfo_errors::{is_secret, of_keywords, of_uri};
use super::raw::{self, Raw};

/// libpq 14 reads lines of up to 256 bytes from a service file.
const MAX_SERVICE_VALUE: usize = 220;
const PUBLIC: [&str; 9] = [
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "application_name",
    "sslcert",
    "sslkey",
    "sslrootcert",
];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Conninfo(Vec<(String, String)>);

impl Conninfo {
    /// Takes what psql takes: keywords, a URI, or the name of a database.
    pub fn parse(text: &str, side: Side) -> Result<Self> {
        let invalid = |why: &str| {
            Error::stop(
                format!("--{side} is not a valid connection string: {why}"),
                "write it as for psql: 'host=HOST port=5432 dbname=DB user=USER', or \
                 postgresql://USER@HOST:5432/DB with special characters percent-encoded",
            )
        };
        let text = text.trim();
        match text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
            Some(("postgresql" | "postgres", uri)) => {
                // libpq would take the rest of such a password for the host, and print it.
                let (authority, path) = uri.split_once('/').unwrap_or((uri, ""));
                let database = path.split('?').next().unwrap_or_default();
                let before_query = authority.split('?').next().unwrap_or_default();
                if before_query.matches('@').count() > 1 || database.contains('@') {
                    return Err(invalid("it has an @ or a / that is not percent-encoded"));
                }
            }
            Some(_) => return Err(invalid("a URI starts with postgresql://")),
            None if text.contains('=') => {}
            None if text.contains('@') && text.contains(':') => {
                return Err(invalid("a URI starts with postgresql://"));
            }
            None => return Ok(Self(vec![("dbname".into(), text.into())])),
        }
        let parsed =
            raw::parse_conninfo(&CString::new(text).map_err(|_| invalid("it holds a NUL"))?);
        let is_uri = text.starts_with("postgres") && text.contains("://");
        let pairs =
            parsed.map_err(|_| invalid(&if is_uri { of_uri(text) } else { of_keywords(text) }))?;
        // After an empty value, libpq takes the next parameter for it, and would print it as a host or a role.
        let has_secret =
            |value: &str| value.split_once('=').is_some_and(|(keyword, _)| is_secret(keyword));
        match pairs.iter().find(|(keyword, value)| !is_secret(keyword) && has_secret(value)) {
            Some((keyword, _)) => Err(invalid(&format!("the parameter {keyword} has no value"))),
            None => Ok(Self(pairs)),
        }
    }

    /// The value of a keyword in the string itself, or else in libpq's environment variable for it.
    pub(super) fn value_of(&self, keyword: &str, variable: &str) -> Option<String> {
        let given = self.pairs().filter(|&(own, _)| own == keyword).last();
        given.map(|(_, value)| value.to_owned()).or_else(|| std::env::var(variable).ok())
    }

    pub(super) fn with_database(&self, name: &str) -> Self {
        let others = self.0.iter().filter(|(keyword, _)| keyword != "dbname").cloned();
        Self(others.chain([("dbname".to_owned(), name.to_owned())]).collect())
    }

    pub(super) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(keyword, value)| (keyword.as_str(), value.as_str()))
    }

    /// With what the environment, a service file and a password file added for this connection, since
    /// another host has none of those. Other defaults are left out, as its libpq may not know their keywords.
    pub(super) fn for_another_host(&self, connected: &Raw) -> Self {
        const RESOLVED: [&str; 12] = [
            "host",
            "hostaddr",
            "port",
            "dbname",
            "user",
            "options",
            "sslmode",
            "sslrootcert",
            "sslcert",
            "sslkey",
            "channel_binding",
            "target_session_attrs",
        ];
        let given = self
            .0
            .iter()
            .filter(|(keyword, _)| !matches!(&keyword[..], "service" | "passfile"))
            .cloned();
        let resolved = RESOLVED.map(|keyword| (keyword.to_owned(), connected.option(keyword)));
        let added = resolved.into_iter().chain([("password".to_owned(), connected.password())]);
        Self(given.chain(added.filter(|(_, value)| !value.is_empty())).collect())
    }

    /// A service file cannot name another. So if the user has a service, this has what libpq has made of it, but for
    /// defaults that an older libpq may not know.
    pub(super) fn for_child(&self, connected: &Raw) -> ForChild {
        const SET_BY_PGMI: [&str; 4] = ["service", "servicefile", "client_encoding", "replication"];
        const DEFAULTS: [(&str, &str); 5] = [
            ("sslnegotiation", "postgres"),
            ("sslcertmode", "allow"),
            ("gssdelegation", "0"),
            ("load_balance_hosts", "disable"),
            ("sslsni", "1"),
        ];
        let has_service = self.value_of("service", "PGSERVICE").is_some();
        let is_given =
            |keyword: &str| keyword == "options" || self.pairs().any(|(own, _)| own == keyword);
        let mut child = ForChild {
            service_file: "[pgmi]\n".into(),
            argument: "service=pgmi".into(),
            password: None,
        };
        for (keyword, value) in connected.options() {
            let is_wanted =
                is_given(&keyword) || has_service && !DEFAULTS.contains(&(&keyword, &value));
            if !is_wanted || value.is_empty() || SET_BY_PGMI.contains(&keyword.as_str()) {
                continue;
            }
            let fits = value.len() < MAX_SERVICE_VALUE
                && !value.contains('\n')
                && value.trim_end() == value;
            if keyword == "password" {
                child.password = Some(value);
            } else if fits || !PUBLIC.contains(&keyword.as_str()) {
                child.service_file += &format!("{keyword}={}\n", value.replace('\n', " "));
            } else {
                child.argument +=
                    &format!(" {keyword}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"));
            }
        }
        child
    }
}

/// How a child process gets a connection string. Every local user can read its arguments, so those have no secret.
pub struct ForChild {
    /// For the file that PGSERVICEFILE names.
    pub service_file: String,
    pub argument: String,
    /// For PGPASSWORD, since a token may be too long for a line of that file.
    pub password: Option<String>,
}
