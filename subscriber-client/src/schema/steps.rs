//! Makes a script of each entry of a dump, as pg_restore would. This does no I/O.

use std::collections::BTreeSet;

use pgmi_core::model::captured;
use pgmi_core::model::ddl::{Address, SchemaObject, Script, Stage};
use pgmi_core::model::lexer;
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::sql::{self, ident, literal};
use rustc_hash::FxHashMap;

use super::archive::ArchiveEntry;
use super::catalog::{Object, PG_CLASS, PG_CONSTRAINT, ReadingCheck};
use super::column_versions;
use crate::pg::default_privileges::Exchange;
use crate::source::{PLUGIN, fence, own_publication};

/// These have a role's name in the dump, and no ALTER ... OWNER.
const OWNERLESS: [&str; 6] = ["INDEX", "TRIGGER", "RULE", "POLICY", "USER MAPPING", "EXTENSION"];

/// Default privileges apply to these, or to the objects that they make.
const GETTING_PRIVILEGES: [&str; 12] = [
    "SCHEMA",
    "TABLE",
    "VIEW",
    "MATERIALIZED VIEW",
    "FOREIGN TABLE",
    "SEQUENCE",
    "FUNCTION",
    "PROCEDURE",
    "AGGREGATE",
    "TYPE",
    "DOMAIN",
    "EXTENSION",
];

/// The order of a stage's steps. Within each, they keep the dump's order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    #[default]
    Object,
    /// A partition that joins an existing table must have its indexes first.
    Attachment,
    SuspendedCheck,
    SuspendedInheritedCheck,
    /// A revoked privilege may be one that creating another object needs.
    Grants,
}

#[derive(Debug, Clone)]
pub struct SchemaStep {
    pub id: u32,
    pub dependencies: Vec<u32>,
    pub object: SchemaObject,
    pub sql: String,
    pub earliest: Stage,
    pub rank: Rank,
}

impl SchemaStep {
    pub fn script(&self, is_optional: bool) -> Script {
        Script { sql: self.sql.clone(), object: Some(self.object.clone()), is_optional }
    }
}

pub struct StepMaker<'a> {
    pub options: SchemaOptions,
    /// pgmi's role on the target, which owns what it creates.
    pub user: &'a str,
    pub tablespaces: &'a [String],
    pub objects: &'a FxHashMap<Address, Object>,
    pub checks: &'a [ReadingCheck],
    /// It keeps the default privileges of pgmi's role from the new objects, to which the dump gives all their grants.
    pub default_privileges: &'a Exchange,
}

/// All else is copied, so that a kind of object that pgmi does not know is too. The database's own
/// properties, and the owner and grants of schema public, come from the catalogs.
fn is_left_out(entry: &ArchiveEntry) -> bool {
    const KINDS: [&str; 6] =
        ["ENCODING", "STDSTRINGS", "SEARCHPATH", "DATABASE", "PUBLICATION", "SUBSCRIPTION"];
    let is_part = matches!(entry.kind.as_str(), "ACL" | "COMMENT" | "SECURITY LABEL");
    let subject =
        if is_part { entry.name.clone() } else { format!("{} {}", entry.kind, entry.name) };
    KINDS.contains(&subject.split(' ').next().unwrap_or_default())
        || subject == format!("EXTENSION {PLUGIN}")
        || subject.starts_with("FUNCTION pgmi_export(")
        || subject.strip_prefix("EVENT TRIGGER ").is_some_and(|name| {
            name.starts_with(captured::TRIGGER_PREFIX)
                || name.starts_with(own_publication::TRIGGER_PREFIX)
        })
        || entry.kind == "TRIGGER"
            && entry
                .name
                .rsplit(' ')
                .next()
                .is_some_and(|name| name.starts_with(fence::TRIGGER_PREFIX))
        || subject == "SCHEMA public" && entry.kind != "COMMENT"
}

/// The statements of a dump, as they can stand in a query. A SQL_ASCII database may hold bytes that are not UTF-8.
fn as_sql(statements: &[u8], has_standard_strings: bool) -> String {
    let statements =
        if has_standard_strings { statements } else { &lexer::with_escape_strings(statements) };
    if let Ok(text) = str::from_utf8(statements) {
        return text.trim_end().to_owned();
    }
    let hex = faster_hex::hex_string(statements);
    format!(
        "DO {};",
        literal(format!("BEGIN EXECUTE pg_catalog.convert_from('\\x{hex}', 'SQL_ASCII'); END"))
    )
}

/// What follows DROP in the entry's statement, which is also what follows ALTER.
fn subject(entry: &ArchiveEntry) -> Option<&[u8]> {
    let subject = entry.drop.trim_ascii_end().strip_prefix(b"DROP ")?.strip_suffix(b";")?;
    Some(subject.strip_suffix(b" CASCADE").unwrap_or(subject))
}

impl StepMaker<'_> {
    /// Also returns the tablespaces that objects have to do without.
    pub fn make(&self, entries: &[ArchiveEntry]) -> (Vec<SchemaStep>, BTreeSet<String>) {
        let is_off = |entry: &ArchiveEntry| {
            entry.kind == "STDSTRINGS" && entry.create.trim_ascii_end().ends_with(b"'off';")
        };
        let has_standard_strings = !entries.iter().any(is_off);
        let mut checks: FxHashMap<Address, Vec<&ReadingCheck>> = FxHashMap::default();
        for check in self.checks {
            // pg_dump gives a constraint that is NOT VALID an entry of its own.
            let address =
                if check.is_valid { (PG_CLASS, check.table) } else { (PG_CONSTRAINT, check.oid) };
            checks.entry(address).or_default().push(check);
        }
        let mut steps = Vec::new();
        let mut unusable = BTreeSet::new();
        let mut next_id = entries.iter().map(|entry| entry.id).max().unwrap_or_default();
        for entry in with_grants_after_their_routines(entries) {
            let is_grant = matches!(entry.kind.as_str(), "ACL" | "DEFAULT ACL");
            if is_grant && self.options.no_acl {
                steps.extend(self.closing_of_routine(entry));
                continue;
            }
            let code = entry.address.and_then(|address| self.objects.get(&address));
            let checks = entry
                .address
                .and_then(|address| checks.get(&address))
                .map_or(&[][..], Vec::as_slice);
            let stripped = column_versions::remove(&entry.create, has_standard_strings);
            let create = stripped.as_ref().map_or(&entry.create[..], String::as_bytes);
            let create = as_sql(create, has_standard_strings);
            let mut step = self.step(entry, self.placed(entry, create, &mut unusable));
            if GETTING_PRIVILEGES.contains(&entry.kind.as_str()) {
                step.sql = self.default_privileges.around(&step.sql);
            }
            step.sql.extend(code.and_then(|code| Some(format!("\n{}", code.suspend.as_ref()?))));
            // Until its permissive policies come, a table with row security shows no row at all.
            if is_grant && !step.object.completes_previous()
                || entry.kind == "POLICY" && !is_restrictive(entry)
                || entry.kind == "COMMENT" && entry.name.starts_with("POLICY ")
            {
                step.rank = Rank::Grants;
            }
            if checks.iter().any(|check| !check.is_valid) {
                step.earliest = Stage::Cutover;
            }
            let mut parts = Vec::new();
            let mut part = |kind: &str, name: &str, sql: String, earliest: Stage, rank: Rank| {
                next_id += 1;
                let object = SchemaObject {
                    kind: kind.into(),
                    name: name.into(),
                    address: None,
                    ..step.object.clone()
                };
                parts.push(SchemaStep {
                    id: next_id,
                    dependencies: vec![entry.id],
                    object,
                    sql,
                    earliest,
                    rank,
                });
            };
            let name = format!("{} {}", entry.kind.to_lowercase(), entry.name);
            if let Some(alter) = self.alter_owner(entry) {
                part(SchemaObject::OWNER, &name, alter, Stage::BeforeRows, Rank::Object);
            }
            if let Some(resume) = code.and_then(|code| code.resume.clone()) {
                part(SchemaObject::STATE, &name, resume, Stage::Cutover, Rank::Object);
            }
            for check in checks.iter().filter(|check| check.is_valid) {
                let name = format!("{} {}", entry.name, check.name);
                let rank = if check.is_inherited {
                    Rank::SuspendedInheritedCheck
                } else {
                    Rank::SuspendedCheck
                };
                part("SUSPENSION OF CHECK", &name, check.drop.clone(), Stage::BeforeRows, rank);
                if !check.is_inherited {
                    part("CHECK CONSTRAINT", &name, add_again(check), Stage::Cutover, Rank::Object);
                }
            }
            steps.push(step);
            steps.append(&mut parts);
        }
        (steps, unusable)
    }

    /// Even with no grants, a function that not everybody may call on the source stays so.
    fn closing_of_routine(&self, entry: &ArchiveEntry) -> Option<SchemaStep> {
        let text = String::from_utf8_lossy(&entry.create);
        let revoke = text
            .lines()
            .find(|line| line.starts_with("REVOKE ") && line.ends_with(" FROM PUBLIC;"))?;
        Some(self.step(entry, revoke.to_owned())).filter(|step| step.object.completes_previous())
    }

    fn step(&self, entry: &ArchiveEntry, sql: String) -> SchemaStep {
        let ArchiveEntry { kind, schema, name, owner, address, .. } = entry;
        let earliest = match kind.as_str() {
            "FK CONSTRAINT" | "EVENT TRIGGER" => Stage::CaughtUp,
            "ROW SECURITY" => Stage::BeforeRows,
            _ if entry.follows_rows => Stage::AllCopied,
            _ => Stage::BeforeRows,
        };
        SchemaStep {
            id: entry.id,
            dependencies: entry.dependencies.clone(),
            object: SchemaObject {
                kind: kind.clone(),
                schema: schema.clone(),
                name: name.clone(),
                owner: owner.clone(),
                address: *address,
            },
            sql,
            earliest,
            rank: if kind == "TABLE ATTACH" { Rank::Attachment } else { Rank::Object },
        }
    }

    /// Adds the entry's tablespace and access method.
    fn placed(
        &self,
        entry: &ArchiveEntry,
        create: String,
        unusable: &mut BTreeSet<String>,
    ) -> String {
        let mut lines = Vec::new();
        if let Some(tablespace) = &entry.tablespace {
            let is_usable = tablespace.is_empty() || self.tablespaces.contains(tablespace);
            unusable.extend((!is_usable).then(|| tablespace.clone()));
            lines.push(format!(
                "SET LOCAL default_tablespace = {};",
                literal(if is_usable { tablespace } else { "" })
            ));
        }
        let method = entry.access_method.as_ref();
        let table = subject(entry).map(String::from_utf8_lossy);
        match method.zip(table) {
            Some((method, table)) if entry.is_partitioned => {
                lines.extend([
                    create,
                    format!("ALTER {table} SET ACCESS METHOD {};", ident(method)),
                ]);
            }
            Some((method, _)) => lines.extend([
                format!("SET LOCAL default_table_access_method = {};", literal(method)),
                create,
            ]),
            None => lines.push(create),
        }
        lines.join("\n")
    }

    fn alter_owner(&self, entry: &ArchiveEntry) -> Option<String> {
        let is_owned = !self.options.no_owner && !OWNERLESS.contains(&entry.kind.as_str());
        let owner = entry.owner.as_ref().filter(|owner| is_owned && *owner != self.user)?;
        let statement =
            [b"ALTER ", subject(entry)?, format!(" OWNER TO {};", ident(owner)).as_bytes()]
                .concat();
        Some(as_sql(&statement, true))
    }
}

fn is_restrictive(policy: &ArchiveEntry) -> bool {
    let text = String::from_utf8_lossy(&policy.create);
    let unquoted = sql::join(text.split('"').step_by(2), "");
    unquoted.split(" USING ").next().is_some_and(|head| head.contains(" AS RESTRICTIVE"))
}

/// The entries that are copied. A dump has all grants at its end.
fn with_grants_after_their_routines(entries: &[ArchiveEntry]) -> Vec<&ArchiveEntry> {
    let is_routine = |entry: &&ArchiveEntry| {
        ["FUNCTION", "PROCEDURE", "AGGREGATE"].contains(&entry.kind.as_str())
    };
    let routines: FxHashMap<u32, usize> = entries
        .iter()
        .enumerate()
        .filter(|(_, entry)| is_routine(entry))
        .map(|(at, entry)| (entry.id, at))
        .collect();
    let mut placed: Vec<(usize, &ArchiveEntry)> =
        entries.iter().enumerate().filter(|(_, entry)| !is_left_out(entry)).collect();
    for (at, entry) in placed.iter_mut().filter(|(_, entry)| entry.kind == "ACL") {
        *at = entry.dependencies.iter().find_map(|id| routines.get(id)).copied().unwrap_or(*at);
    }
    placed.sort_by_key(|&(at, _)| at);
    placed.into_iter().map(|(_, entry)| entry).collect()
}

/// The source never checked its old rows again when the table that the constraint reads changed.
fn add_again(ReadingCheck { add, comment, .. }: &ReadingCheck) -> String {
    let block = format!(
        "BEGIN {add}; EXCEPTION WHEN check_violation THEN RAISE WARNING '%, so it is NOT VALID', SQLERRM; {add} NOT VALID; END"
    );
    format!("DO {}; {}", literal(block), comment.as_deref().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_short_list_is_left_out() {
        for (kind, name, is_out) in [
            ("PROPERTY GRAPH", "g", false),
            ("TABLE", "DATABASE", false),
            ("COMMENT", "SCHEMA public", false),
            ("ACL", "FUNCTION pg_sleep(double precision)", false),
            ("ACL", "SCHEMA public", true),
            ("ACL", "DATABASE shop", true),
            ("DATABASE PROPERTIES", "shop", true),
            ("PUBLICATION TABLE", "p t", true),
            ("COMMENT", "EXTENSION pgmi_output", true),
        ] {
            let entry =
                ArchiveEntry { kind: kind.into(), name: name.into(), ..ArchiveEntry::default() };
            assert_eq!(is_left_out(&entry), is_out, "{kind} {name}");
        }
    }
}
