//! Asking the source what the patterns of `--exclude-schema` and `--exclude-table` mean there.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::exclusions::{ExcludedPatterns, Exclusions};
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::settings::{Scope, user_search_path};

use crate::pg::Connection;

pub const HOW_TO_MATCH: &str = "if it should match, put names with capital letters into double quotes, and give a table's schema too";

/// Gives the options the exclusions that their patterns stand for, if they have any.
pub fn resolve(options: &mut SubscriptionOptions, source: &mut Connection) -> Result<()> {
    if !options.excluded_patterns.is_empty() {
        options.exclusions = meaning(&options.excluded_patterns, source)?;
    }
    Ok(())
}

fn meaning(patterns: &ExcludedPatterns, source: &mut Connection) -> Result<Exclusions> {
    let replies = source.run_all([
        bind!(format!("SELECT {}", user_search_path(Scope::Transaction))),
        "SELECT pg_catalog.to_json(pg_catalog.current_schemas(false)), pg_catalog.current_database()".into(),
    ])?;
    let reply = replies.last().ok_or_else(|| Error::unexpected("too few results"))?;
    patterns.resolve(&reply.get::<String>(1)?, &reply.json()?)
}

/// What is left out, in words. An object in a schema that is left out goes without saying.
pub fn describe(exclusions: &Exclusions, source: &mut Connection) -> Result<Vec<String>> {
    let query = source.spell(&format!(
        "WITH left_out AS ({}), named AS (SELECT o.*, i.* FROM left_out o, pg_identify_object(catalog, oid, 0) AS i) \
         SELECT CASE WHEN catalog = 'pg_constraint'::regclass THEN 'foreign key' ELSE type END || ' ' || identity FROM named \
         WHERE (type IN ('schema', 'table', 'view', 'materialized view', 'foreign table', 'extension') OR EXISTS ( \
         SELECT FROM pg_constraint k WHERE (tableoid, k.oid) = (catalog, named.oid) AND (contype, conparentid) = ('f', 0) \
         AND conrelid NOT IN (SELECT oid FROM left_out WHERE catalog = 'pg_class'::regclass))) \
         AND NOT EXISTS (SELECT FROM named s WHERE s.type = 'schema' AND s.identity = named.schema) ORDER BY 1",
        exclusions.objects()
    ));
    source.column(query)
}

/// The flags whose patterns match nothing in this database.
pub fn unmatched(patterns: &ExcludedPatterns, source: &mut Connection) -> Result<Vec<String>> {
    let schemas = patterns.schemas.iter().map(|own| {
        let alone = ExcludedPatterns { schemas: vec![own.clone()], tables: Vec::new() };
        (format!("--exclude-schema {own}"), alone)
    });
    let tables = patterns.tables.iter().map(|own| {
        let alone = ExcludedPatterns { schemas: Vec::new(), tables: vec![own.clone()] };
        (format!("--exclude-table {own}"), alone)
    });
    let mut flags = Vec::new();
    for (flag, alone) in schemas.chain(tables) {
        let objects = meaning(&alone, source)?.objects();
        flags.extend(source.holds(&format!("NOT EXISTS ({objects})"))?.then_some(flag));
    }
    Ok(flags)
}
