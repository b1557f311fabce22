//! `--copy-schema`: creates what the target lacks, and defers what should follow the rows.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;

use super::dump::{Dump, Entry};
use crate::model::error::{Result, SqlState};
use crate::model::oid::SourceOid;
use crate::model::sql;
use crate::pg::{Connection, Server, bind};
use crate::source::{PLUGIN, PublishedTables, Snapshot};
use crate::store::TargetSession;
use crate::store::deferred::{self, Stage};

/// The kinds of entry that must not exist while tables are copied, besides indexes and keys.
const AFTER_COPIES: [&str; 9] = [
    "INDEX ATTACH ",
    "TRIGGER ",
    "EVENT TRIGGER ",
    "RULE ",
    "POLICY ",
    "ROW SECURITY ",
    "CHECK CONSTRAINT ",
    "STATISTICS ",
    "DEFAULT ACL ",
];

const PG_CLASS: u32 = 1259;

#[derive(Deserialize)]
struct Object {
    catalog: u32,
    oid: u32,
    identity: Option<String>,
    /// The table of an index or a constraint.
    table: Option<SourceOid>,
    /// If that is a partition, the tables above it.
    ancestors: Vec<u32>,
}

/// Names each user object in these catalogs in a way that holds across servers. A table has one
/// primary key, whatever it is called.
fn objects(connection: &mut Connection, catalogs: &BTreeSet<u32>) -> Result<Vec<Object>> {
    let names: Vec<String> = connection.column(bind!(
        "SELECT oid::regclass FROM pg_class WHERE oid = ANY ($1)",
        catalogs.iter().collect::<Vec<_>>()
    ))?;
    let rows =
        names.iter().map(|name| format!("SELECT tableoid, oid FROM {name} WHERE oid >= 2200"));
    let rows =
        sql::join(rows.chain(["SELECT 0::oid, 0::oid WHERE false".to_owned()]), " UNION ALL ");
    connection.select(&format!(
        "SELECT o.catalog::int8, o.oid::int8, coalesce(i.indrelid, c.conrelid)::int8 AS table, \
         ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(coalesce(i.indrelid, c.conrelid)) \
               WHERE relid <> coalesce(i.indrelid, c.conrelid)) AS ancestors, \
         CASE WHEN c.contype = 'p' THEN 'primary key of ' || c.conrelid::regclass \
              ELSE (pg_identify_object(o.catalog, o.oid, 0)).identity END AS identity \
         FROM ({rows}) AS o (catalog, oid) \
         LEFT JOIN pg_index i ON o.catalog = 'pg_class'::regclass AND i.indexrelid = o.oid \
         LEFT JOIN pg_constraint c ON o.catalog = 'pg_constraint'::regclass AND c.oid = o.oid"
    ))
}

/// When each entry that the target lacks is to be created. `None` is before the rows. The tables in
/// `being_copied` already have their scripts.
fn plan(
    entries: &[Entry],
    source: &[Object],
    target: &[Object],
    published: &PublishedTables,
    being_copied: &[SourceOid],
    is_unfinished: bool,
) -> Vec<(u32, Option<Stage>)> {
    let source: FxHashMap<(u32, u32), &Object> =
        source.iter().map(|o| ((o.catalog, o.oid), o)).collect();
    let present: FxHashSet<_> =
        target.iter().map(|object| (object.catalog, &object.identity)).collect();
    let copied_with: FxHashMap<SourceOid, SourceOid> =
        (published.tables.iter().map(|table| &table.fingerprint))
            .flat_map(|t| t.oids().map(|oid| (oid, t.oid)))
            .collect();
    let is_present = |object: &Object| present.contains(&(object.catalog, &object.identity));
    // Attaching a partition creates its parent's indexes on it, unless it has them already.
    let joins_existing_table = |object: &Object| {
        object
            .ancestors
            .iter()
            .filter_map(|&table| source.get(&(PG_CLASS, table)))
            .any(|table| is_present(table))
    };
    let being_copied: FxHashSet<SourceOid> = being_copied.iter().copied().collect();
    let is_left_to_copy = |object: &Object| {
        object.table.is_some_and(|table| {
            copied_with.get(&table).is_some_and(|root| being_copied.contains(root))
                && source.get(&(PG_CLASS, table.0)).is_some_and(|table| is_present(table))
        })
    };
    let mut has_new_partitions = false;
    let mut stages: FxHashMap<u32, Option<Stage>> = FxHashMap::default();
    let mut planned = Vec::new();
    for entry in entries {
        let is = |kind: &str| entry.description.starts_with(kind);
        let object = source.get(&entry.address);
        let is_wanted = match object {
            _ if is("DATABASE ") || is(&format!("EXTENSION - {PLUGIN} ")) => false,
            // It has no name to look for, and its table may come from the unfinished attempt.
            _ if is_unfinished && is("ROW SECURITY ") => true,
            Some(object) => !is_present(object),
            // Every database has the public schema, but not with the source's grants.
            None => {
                is("ACL - SCHEMA public ")
                    || entry.dependencies.iter().any(|id| stages.contains_key(id))
            }
        };
        if !is_wanted {
            continue;
        }
        let own = if is("FK CONSTRAINT ") {
            Some(Stage::CaughtUp)
        } else if AFTER_COPIES.into_iter().any(is) {
            Some(Stage::AllCopied)
        } else if object
            .is_some_and(|object| joins_existing_table(object) && !is_left_to_copy(object))
        {
            has_new_partitions = true;
            None
        } else if is("INDEX ") || is("CONSTRAINT ") {
            let table = object.and_then(|object| copied_with.get(&object.table?));
            Some(table.map_or(Stage::AllCopied, |&oid| Stage::TableCopied(oid)))
        } else {
            None
        };
        let after_both = |a: Option<Stage>, b: Option<Stage>| match (a, b) {
            (Some(Stage::TableCopied(a)), Some(Stage::TableCopied(b))) if a != b => {
                Some(Stage::AllCopied)
            }
            _ => a.max(b),
        };
        let stage = entry
            .dependencies
            .iter()
            .filter_map(|id| stages.get(id).copied())
            .fold(own, after_both);
        stages.insert(entry.id, stage);
        if !matches!(stage, Some(Stage::TableCopied(table)) if being_copied.contains(&table)) {
            planned.push((entry, stage));
        }
    }
    if has_new_partitions {
        planned.sort_by_key(|(entry, _)| entry.description.starts_with("TABLE ATTACH "));
    }
    planned.into_iter().map(|(entry, stage)| (entry.id, stage)).collect()
}

pub fn copy_schema(
    source: &Server,
    target_session: &TargetSession,
    published: &PublishedTables,
    snapshot: Option<&Snapshot>,
) -> Result<()> {
    let (mut catalog, mut target) = (source.connect()?, target_session.connect()?);
    let mut dump = Dump::take(source, &mut catalog, snapshot)?;
    let entries = dump.entries()?;
    let catalogs: BTreeSet<u32> = entries.iter().map(|entry| entry.address.0).collect();
    if let Some(snapshot) = snapshot {
        snapshot.import(&mut catalog)?;
    }
    let is_unfinished =
        !deferred::pending(&mut target, &target_session.slot, Stage::CaughtUp)?.is_empty();
    let being_copied = deferred::left_to_copies(&mut target, &target_session.slot)?;
    let (wanted, present) = (objects(&mut catalog, &catalogs)?, objects(&mut target, &catalogs)?);
    let planned = plan(&entries, &wanted, &present, published, &being_copied, is_unfinished);

    // A foreign key gets a script of its own, so that one that fails holds up no other.
    let foreign_keys: FxHashSet<u32> = entries
        .iter()
        .filter(|entry| entry.description.starts_with("FK CONSTRAINT "))
        .map(|e| e.id)
        .collect();
    let mut groups: BTreeMap<(Option<Stage>, u32), Vec<u32>> = BTreeMap::new();
    for &(id, stage) in &planned {
        groups
            .entry((stage, if foreign_keys.contains(&id) { id } else { u32::MAX }))
            .or_default()
            .push(id);
    }
    let (mut now, mut later) = (String::new(), Vec::new());
    for ((stage, _), ids) in groups {
        match stage {
            None => now = dump.script(&ids)?,
            Some(stage) => later.push((stage, dump.script(&ids)?)),
        }
    }
    log::info!("creating the {} schema objects that the target lacks", planned.len());
    let mut target = target.begin()?;
    deferred::clear_schema(&mut target, &target_session.slot, &being_copied)?;
    for (stage, script) in &later {
        deferred::add(&mut target, &target_session.slot, *stage, script)?;
    }
    deferred::run_script(&mut target, &now).and_then(|()| target.commit()).map_err(|error| {
        const LACKS_SOMETHING: [SqlState; 4] = [
            SqlState::UNDEFINED_OBJECT,
            SqlState::INSUFFICIENT_PRIVILEGE,
            SqlState::FEATURE_NOT_SUPPORTED,
            SqlState::UNDEFINED_FILE,
        ];
        let fix = "pgmi check --copy-schema names the roles, extensions and privileges that the target lacks";
        let error = error.context("cannot create the schema");
        if error.is_any_of(&LACKS_SOMETHING) { error.with_hint(fix) } else { error }
    })
}
