//! Where the target's schema differs from the source's, and the statement that mends each difference.
//!
//! Both servers describe their objects by the same queries, so this needs no pg_dump.

use pgmi_core::model::error::Result;
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::fact::{Fact, has_same_words};
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::sql::{self, TableName};
use rustc_hash::{FxHashMap, FxHashSet};

use super::facts;
use crate::pg::{Begin, Connection};

/// Stands where no statement of pgmi's can make an object.
const BY_HAND: &str = "-- what pg_dump prints for it";

/// Copied, each of these could shut every session out of the target, or make it read-only.
const UNCOPIED_SETTINGS: [&str; 5] = [
    "role",
    "session_authorization",
    "session_preload_libraries",
    "local_preload_libraries",
    "default_transaction_read_only",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Subject<'a> {
    /// Its settings, connection limit, owner, grants and comment, and the owner and grants of schema public.
    Database,
    /// All but these.
    Objects(&'a Exclusions),
}

/// When `--copy-schema` carries a property of the database over.
pub enum CopyStage {
    First(String),
    Last(String),
    /// In the last transaction of the cutover. Any earlier, it could shut pgmi's own connections out.
    AtCutover,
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
    /// It was found for `Subject::Database`.
    pub is_of_database: bool,
    /// The target lacks it, and nothing that both have behaves differently for that.
    pub is_separate: bool,
    kind: String,
    parent: Option<String>,
}

impl Difference {
    /// Whether the target lacks the source's mark. CLUSTER sets that with no event trigger.
    pub fn is_cluster_mark(&self) -> bool {
        self.kind == "CLUSTER mark" && !self.is_only_on_target
    }

    /// The name of a setting that the target's database has for all roles, and the source's does not have.
    pub fn extra_setting(&self) -> Option<&str> {
        let name = self.object.strip_prefix("the setting ");
        name.filter(|name| self.is_only_on_target && !name.contains(" for role "))
    }

    /// A target may have objects of its own. But a policy of its own shows other rows than the source does.
    pub fn makes_target_wrong(&self) -> bool {
        !self.is_only_on_target || self.kind == "policy"
    }

    /// The table that it is in, as SQL writes its name.
    pub fn table(&self) -> Option<&str> {
        let parent = self.parent.as_deref()?;
        parent.strip_prefix("table ").or(parent.strip_prefix("materialized view "))
    }
}

fn is_grant_to_all(fact: &Fact) -> bool {
    fact.kind == "grants" && fact.name.ends_with(" to PUBLIC")
}

/// Whether it is neither a part of another object nor a setting. A plain index changes no result.
fn stands_alone(fact: &Fact) -> bool {
    match fact.kind.as_str() {
        "index" => !fact.definition.starts_with("CREATE UNIQUE"),
        "setting" | "grants" | "owner" => false,
        "comment" | "CLUSTER mark" | "statistics object" | "statistics target" => true,
        _ => fact.parent.is_none(),
    }
}

/// `database` is the name of the target's.
fn read_facts(
    subject: Subject,
    options: SchemaOptions,
    database: &str,
    server: &mut Connection,
) -> Result<Vec<Fact>> {
    let mut facts = match subject {
        Subject::Database => facts::of_database(database, server)?,
        Subject::Objects(exclusions) => {
            let mut server = server.begin()?;
            // Printing a definition waits for its table's lock.
            server.execute("SELECT set_config('lock_timeout', '10s', true) WHERE current_setting('lock_timeout') = '0'")?;
            facts::of_all_but(exclusions, &mut server)?
        }
    };
    facts.retain(|fact| fact.counts_under(options));
    Ok(facts)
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
        facts::of_mapped_tables(names.collect(), &path_under(own), server)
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
    let reply = target.query(
        "SELECT datname, quote_ident(current_user), pg_has_role(datdba, 'USAGE')::text FROM pg_database WHERE datname = current_database()",
    )?;
    let owns_database: bool = reply.get(2)?;
    let (database, user): (String, String) = (reply.get(0)?, reply.get(1)?);
    let wanted = read_facts(subject, options, &database, source)?;
    let present = read_facts(subject, options, &database, target)?;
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
    for difference in &mut differences {
        difference.statements = sql::on_one_line(&difference.statements);
        difference.is_of_database = subject == Subject::Database;
        if !owns_database && matches!(difference.carry, CopyStage::AtCutover) {
            difference.carry = CopyStage::LeftToUser;
        }
    }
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
        let comes_with_parent = matches!(
            fact.kind.as_str(),
            "column"
                | "generation"
                | "NOT NULL"
                | "DEFAULT"
                | "partition key"
                | "inheritance"
                | "persistence"
        ) || is_grant_to_all(fact) && fact.name.starts_with("on function ");
        let is_alike = match twin {
            // These two are what the cutover in the other direction has accepted.
            _ if is_way_back && fact.is_default => true,
            Some(twin) if is_way_back && twin.is_default && twin.kind == "owner" => true,
            None if fact.is_optional() => true,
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
                twin.is_none() && (fact.parent.as_ref().is_some_and(is_new) || stands_alone(fact));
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
        carry: if is_grant_to_all(fact) {
            to_all(None, Some(fact), drop)
        } else {
            CopyStage::Nothing
        },
        is_only_on_target: true,
        is_of_database: false,
        is_separate: false,
        kind: fact.kind.clone(),
        parent: fact.parent.clone(),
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
    let create = fact.create.clone().unwrap_or(BY_HAND.to_owned());
    let Some(twin) = twin else {
        let setting = fact.name.split(' ').next().unwrap_or_default().to_lowercase();
        let is_copied = fact.kind != "setting" || !UNCOPIED_SETTINGS.contains(&setting.as_str());
        let carry = match is_copied {
            _ if is_grant_to_all(fact) => to_all(Some(fact), None, &create),
            _ if fact.kind == "connection limit" => CopyStage::AtCutover,
            true => CopyStage::First(create.clone()),
            false => CopyStage::LeftToUser,
        };
        return Difference {
            what: format!("the target lacks {object}"),
            object,
            statements: create,
            carry,
            is_only_on_target: false,
            is_of_database: false,
            is_separate: false,
            kind: fact.kind.clone(),
            parent: fact.parent.clone(),
        };
    };
    let statements = fact.in_place_of(twin).unwrap_or(BY_HAND.to_owned());
    let carry = match fact.kind.as_str() {
        _ if is_grant_to_all(fact) => to_all(Some(fact), Some(twin), &statements),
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
        is_of_database: false,
        is_separate: false,
        kind: fact.kind.clone(),
        parent: fact.parent.clone(),
    }
}

/// One definition may print in two ways, after a dump and a restore or on another version.
fn prints_alike(fact: &Fact, twin: &Fact, target: &mut Connection) -> Result<bool> {
    let (Some((options, query)), Some((own_options, own)), "view" | "materialized view") =
        (fact.definition.split_once('\n'), twin.definition.split_once('\n'), fact.kind.as_str())
    else {
        return Ok(fact.reads_like(twin));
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
