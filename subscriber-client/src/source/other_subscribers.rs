//! Subscribers that are not pgmi's. A publication of all tables takes pgmi's own tables in, and a native subscriber
//! stops at the first change to a table that it lacks.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;

use crate::pg::Connection;

/// A query for the slots of this database that are not pgmi's, and that may be reading the publication with this name.
/// A walsender shows its command, and of any other slot nothing is known.
pub fn readers_of(name: &str) -> String {
    format!(
        "SELECT slot_name FROM pg_replication_slots LEFT JOIN pg_stat_activity ON pid = active_pid, \
             LATERAL (SELECT substring(query, '^START_REPLICATION.*publication_names\"? ''([^'']*)''')) AS own (names) \
         WHERE database = current_database() AND plugin = 'pgoutput' AND NOT temporary \
             AND NOT EXISTS (SELECT FROM pg_publication o WHERE o.pubname IN ('pgmi_slot_' || slot_name, 'pgmi_ddl_' || slot_name) \
                 OR o.pubname = slot_name AND obj_description(o.oid, 'pg_publication') LIKE '%pgmi%') \
             AND (names IS NULL OR {name} ~ '\\W' OR lower({name}) = ANY (regexp_split_to_array(lower(names), '\\W+')))"
    )
}

/// Call it before pgmi creates or alters tables of its own. `tables` has the statements that give a subscriber those.
pub fn check(server: &mut Connection, own_slot: &str, tables: &str) -> Result<()> {
    if server.are_subscribers_ready() {
        return Ok(());
    }
    let found: Vec<(String, String)> = server.column(bind!(
        format!(
            "SELECT json_build_array(quote_ident(pubname), slot_name) FROM pg_publication p, LATERAL ({}) AS readers \
             WHERE puballtables AND slot_name <> $1 ORDER BY slot_name",
            readers_of("p.pubname::text")
        ),
        own_slot
    ))?;
    let Some((publication, _)) = found.first() else { return Ok(()) };
    let mut slots: Vec<&str> = found.iter().map(|(_, slot)| slot.as_str()).collect();
    slots.dedup();
    Err(Error::stop(
        format!(
            "on the {}, publication {publication} would take in the tables that pgmi makes, and that would stop the subscriber of slot {}",
            server.side(),
            sql::list(slots)
        ),
        format!(
            "give each such subscriber these tables, and then add --other-subscribers-ready:\n  {tables}\n  \
             If it reads no publication of all tables, or takes tables that it does not know, only add the flag"
        ),
    ))
}
