//! Connection strings. No message made here repeats a part of one that could be a password.

use std::ffi::CString;

use serde::{Deserialize, Serialize};

use super::raw::{self, Raw};
use crate::model::error::{Error, Result, Side};
use crate::model::sql;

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
        parsed.map(Self).map_err(|complaint| {
            let may_hold_password = text.contains("pass") || text.contains('@');
            let before_quote = complaint.split('"').next().unwrap_or_default();
            invalid(if may_hold_password { before_quote } else { &complaint }.trim())
        })
    }

    /// The value of a keyword in the string itself, or else in libpq's environment variable for it.
    pub(super) fn value_of(&self, keyword: &str, variable: &str) -> Option<String> {
        let given = self.pairs().filter(|&(own, _)| own == keyword).last();
        given.map(|(_, value)| value.to_owned()).or_else(|| std::env::var(variable).ok())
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

    /// For a child process: the string without secrets, since anyone can read its arguments, and
    /// the password, to go into its environment.
    pub fn for_child(&self) -> (String, Option<&str>) {
        let public = self.pairs().filter(|(keyword, _)| !keyword.ends_with("password"));
        let quoted = public.map(|(keyword, value)| {
            format!("{keyword}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
        });
        let password = self.pairs().find(|(keyword, _)| *keyword == "password");
        (sql::join(quoted, " "), password.map(|(_, value)| value))
    }
}
