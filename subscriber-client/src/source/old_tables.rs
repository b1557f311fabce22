//! The tables of a source before 13 that cannot move as they are.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql;

use super::published_tables::HASHES_ENUM;
use crate::pg::Connection;

/// An error for each of these tables, or of those above them, that is in the way.
pub fn find(tables: &[SourceOid], source: &mut Connection) -> Result<Vec<Error>> {
    let capabilities = source.capabilities();
    let mut those = |condition: &str| {
        let query = format!(
            "WITH RECURSIVE above (id) AS (SELECT unnest($1::oid[]) UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = id) \
             SELECT oid::regclass FROM pg_class c WHERE oid IN (TABLE above) AND {condition} ORDER BY oid"
        );
        source.column::<String>(bind!(query, tables))
    };
    let mut errors = Vec::new();
    if capabilities.has_oid_columns {
        // A child loses the column with its parent, and not before.
        let has_own = "EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = -2 AND attinhcount = 0)";
        errors.extend(those(has_own)?.iter().map(|name| with_oids(name)));
    }
    if !capabilities.publishes_partitioned_tables {
        errors.extend(those(HASHES_ENUM)?.iter().map(|name| hashed_by_enum(name)));
    }
    Ok(errors)
}

fn with_oids(name: &str) -> Error {
    Error::stop(
        format!(
            "{name} is WITH OIDS. The source does not send that column, and the target cannot have it"
        ),
        format!(
            "on the source, run: ALTER TABLE {name} SET WITHOUT OIDS;\n  \
             If the application uses those values, first copy them into an ordinary column"
        ),
    )
}

fn hashed_by_enum(name: &str) -> Error {
    Error::stop(
        format!(
            "{name} is partitioned by the hash of an enum, so its rows belong in other partitions on the target. \
             A source before PostgreSQL 13 cannot send them through {name}"
        ),
        format!(
            "give --exclude-table {}, and move that table with pg_dump --load-via-partition-root once writes have stopped",
            sql::shell_word(name)
        ),
    )
}
