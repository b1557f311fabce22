//! Where the two databases treat text differently. Locales are compared by what they do, since one name
//! may sort in two ways on two hosts, and two names in one way.

use pgmi_core::bind;
use pgmi_core::model::error::{Result, Warning};
use pgmi_core::model::sql::{self, literal};
use serde::Deserialize;

use crate::pg::Connection;

const DEFAULT: &str = "pg_catalog.\"default\"";
/// A query for the options of CREATE DATABASE that give the encoding and the locale of the row `d` of `pg_database`.
pub const CREATION: &str = "SELECT concat( \
    format('TEMPLATE template0 ENCODING %L LC_COLLATE %L LC_CTYPE %L', pg_encoding_to_char(d.encoding), d.datcollate, d.datctype), \
    CASE all_columns->>'datlocprovider' WHEN 'i' THEN ' LOCALE_PROVIDER icu ICU_LOCALE ' WHEN 'b' THEN ' LOCALE_PROVIDER builtin BUILTIN_LOCALE ' END \
        || quote_literal(coalesce(all_columns->>'datlocale', all_columns->>'daticulocale')), \
    ' ICU_RULES ' || quote_literal(all_columns->>'daticurules')) FROM to_jsonb(d) AS all_columns";
/// Latin, Greek and Cyrillic letters end here.
const LAST_SAMPLE: u32 = 0x45f;

/// A collation, and what depends on it.
#[derive(Deserialize)]
struct Use {
    collation: String,
    range_partitioned: Vec<String>,
    generated: Vec<String>,
}

/// Digests of what a collation does to some samples.
#[derive(Deserialize)]
struct Behaviour {
    order: String,
    case: String,
}

pub fn differences(source: &mut Connection, target: &mut Connection) -> Result<Vec<Warning>> {
    let from = source.database_encoding();
    let to = target.database_encoding();
    let like_source =
        format!("unless that is meant, make the target's database with {}", options_of(source)?);
    let mut warnings = Vec::from_iter(encoding_risk(&from, &to).map(|risk| Warning {
        what: format!("the source's encoding is {from} and the target's is {to}, so {risk}"),
        fix: like_source.clone(),
    }));
    let last = if from == "UTF8" && to == "UTF8" { LAST_SAMPLE } else { 126 };
    for Use { collation, range_partitioned, generated } in
        source.select(source.spell(include_str!("collations.sql")))?
    {
        let behaviours =
            (behaviour(&collation, last, source)?, behaviour(&collation, last, target)?);
        let (Some(there), Some(here)) = behaviours else { continue };
        let (name, fix) = match collation.as_str() {
            DEFAULT => ("the database's locale".to_owned(), like_source.as_str()),
            _ => (
                format!("collation {collation}"),
                "unless that is meant, give both hosts the same version of its library",
            ),
        };
        let mut warn = |effect: &str, affected: &str, names: &[String]| {
            let names = if names.is_empty() {
                String::new()
            } else {
                format!("; {affected} {}", sql::list(names))
            };
            warnings.push(Warning {
                what: format!("{name} {effect} on the target{names}"),
                fix: fix.to_owned(),
            });
        };
        if there.order != here.order {
            warn(
                "sorts text in another order",
                "rows may not fit the partition bounds of",
                &range_partitioned,
            );
        }
        if there.case != here.case {
            warn(
                "gives upper(), lower() and patterns other results",
                "that may change the values of",
                &generated,
            );
        }
    }
    Ok(warnings)
}

fn encoding_risk(source: &str, target: &str) -> Option<&'static str> {
    match (source, target) {
        _ if source == target => None,
        ("SQL_ASCII", _) => Some("a value that is not valid in it stops the copy"),
        (_, "UTF8") => None,
        (_, "SQL_ASCII") => Some("lengths count bytes there, and a value may not fit its column"),
        _ => Some("a character that it lacks stops the copy"),
    }
}

/// The clauses of CREATE DATABASE. The names of their columns differ between versions.
fn options_of(source: &mut Connection) -> Result<String> {
    source
        .query(&format!(
            "SELECT ({CREATION}) FROM pg_database d WHERE datname = current_database()"
        ))?
        .get(0)
}

/// `None` if the server lacks the collation, or cannot use it so.
fn behaviour(collation: &str, last: u32, server: &mut Connection) -> Result<Option<Behaviour>> {
    // Pairs show how a collation treats punctuation, numbers and digraphs.
    let pairs = literal("abcdhilnsyzABZ 1290-_.");
    let query = format!(
        "SELECT md5(string_agg(sample, '|' ORDER BY sample, sample COLLATE \"C\")) AS order, \
             md5(string_agg(upper(sample) || lower(sample), '|' ORDER BY sample COLLATE \"C\")) AS case \
         FROM (SELECT text COLLATE {collation} FROM ( \
             SELECT chr(code) FROM generate_series(32, $1::int) AS code UNION \
             SELECT a || b FROM unnest(string_to_array({pairs}, NULL)) AS a, unnest(string_to_array({pairs}, NULL)) AS b) AS texts (text) \
         ) AS samples (sample)"
    );
    match server.select_one(bind!(query, last)) {
        Err(error) if error.is_fatal() => Ok(None),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {

    #[test]
    fn only_an_encoding_that_can_change_or_refuse_a_value_is_a_risk() {
        for (source, target, is_risk) in [
            ("UTF8", "UTF8", false),
            ("SQL_ASCII", "SQL_ASCII", false),
            ("LATIN1", "UTF8", false),
            ("SQL_ASCII", "UTF8", true),
            ("UTF8", "SQL_ASCII", true),
            ("UTF8", "LATIN1", true),
        ] {
            assert_eq!(
                super::encoding_risk(source, target).is_some(),
                is_risk,
                "{source} {target}"
            );
        }
    }
}
