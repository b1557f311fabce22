//! What the source holds that replication does not move.

use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};

use crate::model::error::Result;
use crate::model::oid::SourceOid;
use crate::model::sql;
use crate::pg::{Connection, bind};
use crate::source::PublishedTables;
use crate::source::capture::IS_PUBLICATION;

const MAX_NAMED: usize = 20;

pub struct Leftover {
    pub what: String,
    pub fix: &'static str,
}

pub fn find(source: &mut Connection, published: &PublishedTables) -> Result<Vec<Leftover>> {
    let own = &published.publications;
    let published: Vec<SourceOid> =
        published.tables.iter().flat_map(|table| table.fingerprint.oids()).collect();
    let mut leftovers = Vec::new();
    for (kind, persistence, fix) in [
        ("unlogged", "u", "ALTER TABLE ... SET LOGGED, or move them with pg_dump"),
        ("unpublished", "p", "if they should move, run ALTER PUBLICATION ... ADD TABLE"),
    ] {
        let names: Vec<String> = source.column(bind!(
            "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND oid >= 16384 AND relpersistence = $1 \
             AND (relpersistence = 'u' OR oid NOT IN (SELECT unnest($2::oid[]))) \
             AND relnamespace::regnamespace::text <> 'pgmi_ddl' AND NOT (relnamespace::regnamespace::text = $3 AND relname = ANY ($4)) ORDER BY 1",
            persistence,
            published,
            STATE_SCHEMA,
            STATE_TABLES.as_slice()
        ))?;
        let more =
            names.len().checked_sub(MAX_NAMED + 1).map(|more| format!("and {} more", more + 1));
        let named = sql::list(names.iter().take(MAX_NAMED).chain(&more));
        leftovers.extend(
            (!names.is_empty()).then(|| Leftover { what: format!("{kind} table(s) {named}"), fix }),
        );
    }
    let large_objects: u64 =
        source.query("SELECT count(*) FROM pg_largeobject_metadata")?.get(0)?;
    leftovers.extend((large_objects > 0).then(|| Leftover {
        what: format!("{large_objects} large object(s)"),
        fix: "move them with pg_dump --data-only --blobs --exclude-table-data='*.*' once writes have stopped",
    }));
    let publications: Vec<String> = source.column(bind!(
        format!("SELECT quote_ident(pubname) FROM pg_publication WHERE pubname <> ALL ($1) AND NOT {IS_PUBLICATION} ORDER BY 1"),
        own
    ))?;
    let subscriptions: Vec<String> = source.column(
        "SELECT quote_ident(subname) FROM pg_subscription \
         WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY 1",
    )?;
    for (kind, names) in [("publication", publications), ("subscription", subscriptions)] {
        leftovers.extend((!names.is_empty()).then(|| Leftover {
            what: format!("{kind}(s) {}", sql::list(&names)),
            fix: "if they are still needed, create them on the target after the cutover; pg_dump --schema-only prints them",
        }));
    }
    Ok(leftovers)
}
