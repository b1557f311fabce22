//! Reading which code the target's tables can run, and writing to such a table over a connection that is no writer's.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::sql::{CODE_OF_TABLE, Code};
use rustc_hash::FxHashMap;

use crate::pg::{Connection, Reply, restricted};

/// A condition on a row of `pg_proc`, that calling it can neither change nor reveal anything, whoever chose its arguments.
pub const IS_HARMLESS: &str = "(provolatile = 'i' OR p.oid < 16384 AND ( \
    provolatile = 's' AND proname !~ '^(pg_|has_|current_(setting|query|user)|getpgusername)|_to_xml' \
    OR proname IN ('random', 'clock_timestamp', 'gen_random_uuid', 'uuidv4', 'uuidv7')))";
/// Each transaction looks for new code on a table with up to this many partitions. A larger one is looked at by the slow poll.
const MAX_MEMBERS: usize = 32;

/// With `only_superusers`, no other role is trusted.
pub(super) fn query(tables: &[TargetOid], only_superusers: bool) -> Query<'static> {
    // Only the table that is written to gives its defaults, but a partition computes its own generated columns.
    let of_table = format!(
        "SELECT * FROM ({CODE_OF_TABLE}) AS own (kind, tree, function, default_of) WHERE default_of IS NULL OR member.oid = root"
    );
    let text = format!(
        include_str!("code.sql"),
        of_table = of_table,
        is_harmless = IS_HARMLESS,
        max_members = MAX_MEMBERS
    );
    bind!(text, tables, only_superusers).rows_as_json()
}

pub(super) fn parse(reply: &Reply) -> Result<FxHashMap<TargetOid, Code>> {
    Ok(reply.json::<Code>()?.into_iter().map(|code| (code.table, code)).collect())
}

pub fn read_code(
    tables: &[TargetOid],
    only_superusers: bool,
    server: &mut Connection,
) -> Result<FxHashMap<TargetOid, Code>> {
    parse(&server.query(server.spell(query(tables, only_superusers)))?)
}

/// Runs statements that write to one table and give all its columns a value. It is for a connection that is no writer's.
pub fn execute_on(
    table: TargetOid,
    statements: Vec<String>,
    target: &mut Connection,
) -> Result<()> {
    let name: String = target.query(bind!("SELECT $1::oid::regclass", table))?.get(0)?;
    let restriction = match read_code(&[table], false, target)?.get(&table) {
        Some(code) => code.restriction(&name, |_| true)?,
        None => None,
    };
    let user_path = bind!(format!("SELECT {}", settings::user_search_path(Scope::Transaction)));
    let work = match restriction {
        Some(own) => {
            let all: Vec<String> =
                own.before().into_iter().chain(statements).chain(own.after()).collect();
            restricted::queries(own.role, &all)
        }
        None => statements.into_iter().map(|statement| bind!(statement)).collect(),
    };
    target
        .run_all([user_path].into_iter().chain(work).chain(["SET LOCAL search_path = ''".into()]))
        .map(drop)
}
