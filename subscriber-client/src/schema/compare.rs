//! Where the target's schema differs from the source's, and the statement that mends each difference.
//!
//! Both servers describe their objects by the same queries, so this needs no pg_dump.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::query::{Json, Query};
use pgmi_core::model::settings::INDEX_SCANS_ONLY;
use pgmi_core::model::sql::{self, TableName};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;

use super::column::COLUMNS;
use crate::pg::{Begin, Connection};

/// Copied, each of these could shut every session out of the target, or make it read-only.
const UNCOPIED_SETTINGS: [&str; 5] = [
    "role",
    "session_authorization",
    "session_preload_libraries",
    "local_preload_libraries",
    "default_transaction_read_only",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// Its settings, owner, grants and comment, and the owner and grants of schema public.
    Database,
    Objects,
}

/// A row of the `facts_of_*.sql` queries.
#[derive(Deserialize)]
struct Fact {
    kind: String,
    name: String,
    /// The `key` of the object that it is part of.
    parent: Option<String>,
    definition: String,
    /// Where it differs, the object has to be dropped and created again.
    shape: Option<String>,
    create: String,
    /// `None` if it does no harm that only the target has it.
    drop: Option<String>,
    /// For a definition that differs: the target's `undo`, then the source's `redo`. They stand in for
    /// `drop` and `create`.
    undo: Option<String>,
    redo: Option<String>,
    /// It comes from how the server or pgmi's role was set up, or from a failed statement, and not from the application.
    is_default: bool,
}

/// When `--copy-schema` carries a property of the database over.
pub enum CopyStage {
    First(String),
    Last(String),
    /// The grants to PUBLIC. `narrowing` takes only what the source does not give, and `is_wider` says that it gives more.
    ToAll {
        whole: String,
        narrowing: Option<String>,
        is_wider: bool,
    },
    /// It could do harm, or would replace what the target was given on purpose.
    LeftToUser,
    /// Only the target has it.
    Nothing,
}

pub struct Difference {
    /// Such as "index public.by_day".
    pub object: String,
    pub what: String,
    pub statements: String,
    pub carry: CopyStage,
    pub is_only_on_target: bool,
    /// The target lacks it, and nothing that both have behaves differently for that.
    pub is_separate: bool,
}

impl Fact {
    fn key(&self) -> String {
        format!("{} {}", self.kind, self.name)
    }

    fn is_grant_to_all(&self) -> bool {
        self.kind == "grants" && self.name.ends_with(" to PUBLIC")
    }

    /// Whether it is neither a part of another object nor a setting. A plain index changes no result.
    fn stands_alone(&self) -> bool {
        match self.kind.as_str() {
            "index" => !self.definition.starts_with("CREATE UNIQUE"),
            "setting" | "grants" | "owner" => false,
            _ => self.parent.is_none(),
        }
    }

    fn is_partition(&self) -> bool {
        self.shape.as_deref() == Some("partition")
    }

    fn shown(&self) -> String {
        match self.kind.as_str() {
            _ if self.is_partition() => format!("partition {}", self.name),
            "grants" | "owner" | "comment" | "state" | "DEFAULT" | "setting" => {
                format!("the {}", self.key())
            }
            _ => self.key(),
        }
    }
}

fn facts(
    subject: Subject,
    options: SchemaOptions,
    database: &str,
    server: &mut Connection,
) -> Result<Vec<Fact>> {
    let own = match subject {
        Subject::Database => format!(
            include_str!("facts_of_database.sql"),
            is_of_database_owner = server.capabilities().gives_public_schema_to_database_owner
        ),
        Subject::Objects => format!(include_str!("facts_of_objects.sql"), columns = COLUMNS),
    };
    let query = bind!(
        own + include_str!("facts_of_grants.sql"),
        database,
        !options.no_owner,
        !options.no_acl
    );
    read_facts(query, "", server)
}

/// Names print without their schema if that is on the `path`.
fn read_facts(query: Query, path: &str, server: &mut Connection) -> Result<Vec<Fact>> {
    // Printing a definition waits for its table's lock.
    let settings = bind!(
        "SELECT set_config('lock_timeout', '10s', true), set_config('search_path', $1, true)",
        path
    );
    server
        .run_all([INDEX_SCANS_ONLY.into(), settings, query.rows_as_json()])?
        .pop()
        .unwrap_or_default()
        .json()
}

/// Under `--map`, the target may hold much else, and definitions name other schemas. So only these tables are
/// compared, each server with their schemas on its path.
pub fn differences_of_mapped(
    tables: &[&TableName],
    map: &NameMap,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<Difference>> {
    let path_under = |own: &NameMap| {
        let mut schemas: Vec<String> = Vec::new();
        let mapped = tables.iter().map(|table| own.apply(table).schema.clone());
        for schema in mapped.chain(tables.iter().map(|table| table.schema.clone())) {
            schemas.extend((!schemas.contains(&schema)).then_some(schema));
        }
        sql::list(schemas.iter().map(|schema| sql::pretty(schema)))
    };
    let read = |own: &NameMap, server: &mut Connection| {
        let names = tables.iter().map(|table| serde_json::json!({ "own": own.apply(table).quoted(), "label": map.apply(table).to_string() }));
        let query = format!(include_str!("facts_of_mapped_tables.sql"), columns = COLUMNS);
        read_facts(bind!(query, Json(names.collect::<Vec<_>>())), &path_under(own), server)
    };
    let wanted = read(&NameMap::default(), source)?;
    let present = read(map, target)?;
    let mut found = compare(&wanted, &present, "", false, target)?;
    let path = path_under(map);
    found.iter_mut().for_each(|own| {
        own.statements = format!("SET search_path = {path}; {}", sql::on_one_line(&own.statements))
    });
    Ok(found)
}

/// In an order in which their statements can be run.
pub fn differences(
    subject: Subject,
    options: SchemaOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<Difference>> {
    let reply = target.query("SELECT current_database(), quote_ident(current_user)")?;
    let (database, user): (String, String) = (reply.get(0)?, reply.get(1)?);
    let wanted = facts(subject, options, &database, source)?;
    let present = facts(subject, options, &database, target)?;
    let mut differences = compare(&wanted, &present, &user, options.is_way_back, target)?;
    let [on_source, on_target] =
        [&wanted, &present].map(|facts| facts.iter().map(Fact::key).collect::<FxHashSet<String>>());
    // A function or a type has this grant from its creation on.
    for fact in wanted.iter().filter(|fact| {
        fact.kind == "function" && !on_target.contains(&fact.key()) && !options.no_acl
    }) {
        if !on_source.contains(&format!("grants on {} to PUBLIC", fact.key())) {
            let key = fact.key();
            let own = differences.iter_mut().filter(|difference| difference.object == key);
            own.for_each(|own| {
                own.statements += &format!(" REVOKE ALL ON ROUTINE {} FROM PUBLIC;", fact.name)
            });
        }
    }
    differences
        .iter_mut()
        .for_each(|difference| difference.statements = sql::on_one_line(&difference.statements));
    Ok(differences)
}

/// `user` is pgmi's role on the target.
fn compare(
    wanted: &[Fact],
    present: &[Fact],
    user: &str,
    is_way_back: bool,
    target: &mut Connection,
) -> Result<Vec<Difference>> {
    let on_source: FxHashSet<String> = wanted.iter().map(Fact::key).collect();
    let on_target: FxHashMap<String, &Fact> =
        present.iter().map(|fact| (fact.key(), fact)).collect();
    let mut differences = Vec::new();
    for extra in
        present.iter().rev().filter(|fact| !fact.is_default && !on_source.contains(&fact.key()))
    {
        let goes_with_parent =
            extra.parent.as_ref().is_some_and(|parent| !on_source.contains(parent));
        if let Some(drop) = extra.drop.as_ref().filter(|_| !goes_with_parent) {
            differences.push(only_on_target(extra, drop, target)?);
        }
    }
    for fact in wanted
        .iter()
        .filter(|fact| !(fact.is_default && matches!(fact.kind.as_str(), "owner" | "index")))
    {
        let twin = on_target.get(&fact.key());
        let is_new = |parent: &String| !on_target.contains_key(parent);
        let comes_with_parent = matches!(fact.kind.as_str(), "column" | "NOT NULL" | "DEFAULT")
            || fact.is_grant_to_all() && fact.name.starts_with("on function ");
        let is_alike = match twin {
            // These two are what the cutover in the other direction has accepted.
            _ if is_way_back && fact.is_default => true,
            Some(twin) if is_way_back && twin.is_default && twin.kind == "owner" => true,
            None => {
                fact.parent.as_ref().is_some_and(is_new)
                    && (comes_with_parent || fact.kind == "owner" && fact.definition == user)
            }
            Some(twin) if twin.is_default && twin.kind == "grants" => fact
                .definition
                .split(' ')
                .all(|privilege| twin.definition.split(' ').any(|own| own == privilege)),
            Some(twin) => twin.definition == fact.definition || prints_alike(fact, twin, target)?,
        };
        if !is_alike {
            let is_separate =
                twin.is_none() && (fact.parent.as_ref().is_some_and(is_new) || fact.stands_alone());
            differences.push(Difference { is_separate, ..unlike(fact, twin.copied(), user) });
        }
    }
    Ok(differences)
}

fn only_on_target(fact: &Fact, drop: &str, target: &mut Connection) -> Result<Difference> {
    let has_rows = fact.is_partition()
        && target.holds(&format!("EXISTS (SELECT FROM {})", fact.name)).unwrap_or(false);
    let rows = if has_rows { ", and it holds rows" } else { "" };
    Ok(Difference {
        object: fact.shown(),
        what: format!("only the target has {}{rows}", fact.shown()),
        statements: drop.to_owned(),
        carry: if fact.is_grant_to_all() {
            to_all(None, Some(fact), drop)
        } else {
            CopyStage::Nothing
        },
        is_only_on_target: true,
        is_separate: false,
    })
}

fn to_all(wanted: Option<&Fact>, present: Option<&Fact>, whole: &str) -> CopyStage {
    let privileges = |fact: Option<&Fact>| -> Vec<String> {
        fact.iter().flat_map(|fact| fact.definition.split(' ')).map(str::to_owned).collect()
    };
    let given = privileges(wanted);
    let mut extra = privileges(present);
    let is_wider = given.iter().any(|privilege| !extra.contains(privilege));
    extra.retain(|privilege| !given.contains(privilege));
    let revoke = present.and_then(|fact| fact.drop.as_ref()).filter(|_| !extra.is_empty());
    let narrowing = revoke.map(|all| all.replacen("ALL", &sql::list(&extra), 1));
    CopyStage::ToAll { whole: whole.to_owned(), narrowing, is_wider }
}

/// `twin` is the target's object of that name. `user` is pgmi's role there.
fn unlike(fact: &Fact, twin: Option<&Fact>, user: &str) -> Difference {
    let object = fact.shown();
    let create = fact.create.clone();
    let Some(twin) = twin else {
        let setting = fact.name.split(' ').next().unwrap_or_default().to_lowercase();
        let is_copied = fact.kind != "setting" || !UNCOPIED_SETTINGS.contains(&setting.as_str());
        let carry = match is_copied {
            _ if fact.is_grant_to_all() => to_all(Some(fact), None, &create),
            true => CopyStage::First(create.clone()),
            false => CopyStage::LeftToUser,
        };
        return Difference {
            what: format!("the target lacks {object}"),
            object,
            statements: create,
            carry,
            is_only_on_target: false,
            is_separate: false,
        };
    };
    let can_alter = fact.shape == twin.shape || fact.is_partition() || twin.is_partition();
    let undo = twin.undo.as_ref().filter(|_| can_alter).or(twin.drop.as_ref());
    let redo = fact.redo.as_ref().filter(|_| can_alter).unwrap_or(&create);
    let statements = format!("{} {redo}", undo.map_or("", String::as_str)).trim().to_owned();
    let carry = match fact.kind.as_str() {
        _ if fact.is_grant_to_all() => to_all(Some(fact), Some(twin), &statements),
        "grants" => CopyStage::First(create),
        "owner" if fact.name == "of schema public" => CopyStage::First(statements.clone()),
        // A database that was made for another role keeps it.
        "owner" if twin.definition == user => CopyStage::Last(statements.clone()),
        _ => CopyStage::LeftToUser,
    };
    Difference {
        what: format!("the target has another definition of {object}"),
        object,
        statements,
        carry,
        is_only_on_target: false,
        is_separate: false,
    }
}

/// One definition may print in two ways, after a dump and a restore or on another version.
fn prints_alike(fact: &Fact, twin: &Fact, target: &mut Connection) -> Result<bool> {
    let (Some((options, query)), Some((own_options, own)), "view" | "materialized view") =
        (fact.definition.split_once('\n'), twin.definition.split_once('\n'), fact.kind.as_str())
    else {
        return Ok(has_same_words(&fact.kind, &fact.definition, &twin.definition));
    };
    let mut target = target.begin()?;
    let printed = target.query(&format!(
        "CREATE TEMPORARY VIEW pgmi_view AS {query} SELECT pg_get_viewdef('pg_temp.pgmi_view')"
    ));
    Ok(options == own_options
        && match printed {
            Ok(printed) => printed.get::<String>(0)? == own,
            Err(error) if error.is_fatal() => has_same_words("rule", query, own),
            Err(error) => return Err(error),
        })
}

fn has_same_words(kind: &str, one: &str, other: &str) -> bool {
    // A restore moves the cast of `varchar IN (...)` from the array to its elements.
    let [one, other] = [one, other].map(|text| text.replace("::text[]", "").replace("::text", ""));
    let has_sql_body = one.contains("\nBEGIN ATOMIC\n") || one.contains("\nRETURN ");
    match kind {
        "constraint" | "index" | "trigger" => one == other,
        // From 16 on, a query of one table prints its columns without the table's name.
        "rule" | "policy" => unqualified(&one).eq(unqualified(&other)),
        // The server prints such a body only with all its parentheses.
        "function" if has_sql_body => {
            let [one, other] = [one, other]
                .map(|text| unqualified(&text).collect::<String>().replace(['(', ')'], ""));
            one == other
        }
        _ => false,
    }
}

/// The words of a definition, each without what stands before its last dot.
fn unqualified(definition: &str) -> impl Iterator<Item = &str> {
    let words = definition.split_inclusive(|c: char| !(c.is_alphanumeric() || "_.\"".contains(c)));
    words.filter_map(|word| word.rsplit('.').next()).map(str::trim).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {

    #[test]
    fn only_what_a_restore_or_a_version_changes_is_no_difference() {
        for (kind, one, other, is_same) in [
            (
                "constraint",
                "v::text = ANY (ARRAY['a'::character varying]::text[])",
                "v::text = ANY (ARRAY['a'::character varying::text])",
                true,
            ),
            ("constraint", "(a OR b) AND c", "a OR b AND c", false),
            ("index", "ON a.t (x)", "ON b.t (x)", false),
            (
                "policy",
                "USING (id IN (SELECT u.id FROM u))",
                "USING (id IN (SELECT id FROM u))",
                true,
            ),
            ("function", "AS $$ SELECT a.x $$", "AS $$ SELECT b.x $$", false),
            ("column", "text", "text[]", false),
        ] {
            assert_eq!(super::has_same_words(kind, one, other), is_same, "{one}");
        }
    }
}
