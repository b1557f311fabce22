//! The one account of an object: queries that describe it as facts, each with the statements that create and drop it.
//!
//! The comparison of schemas reads them for all objects. Under `--ddl`, the source's capture reads them for the objects that a
//! statement has touched, and the target does so around the replay.
//!
//! Each query takes a JSON object, which has an array of OIDs under the name of their catalog.

use std::collections::{BTreeMap, BTreeSet};

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::fact::{Fact, ObjectName};
use pgmi_core::model::query::{Json, Query};
use pgmi_core::model::settings::INDEX_SCANS_ONLY;
use pgmi_core::model::sql::{self, literal};
use serde::{Deserialize, Serialize};

use super::column::COLUMNS;
use crate::pg::{Connection, Reply};
use crate::source::own_publication::GIVEN_FULL;

/// All objects that stand for themselves.
pub const OBJECTS: &str = include_str!("objects.sql");

/// An expression over the columns `key` and `value`, for a statement that sets that setting.
pub const SETTING_VALUE: &str = include_str!("setting_value.sql");

/// A condition on the `xmin` of a row that can be seen, that this transaction has written it. A transaction that began later
/// and has committed is just as young. A frozen row keeps its number, which can look like any age.
pub fn is_recent(xmin: &str) -> String {
    const OWN: &str = "txid_current_if_assigned()";
    let own_age = format!("age(mod({OWN}, 4294967296)::text::xid)::int8");
    let writer = format!("({OWN} + {own_age} - age({xmin}))");
    format!(
        "CASE WHEN {own_age} - age({xmin}) NOT BETWEEN 0 AND 10000000 THEN false \
         WHEN {writer} >= txid_snapshot_xmax(txid_current_snapshot()) THEN true ELSE coalesce(txid_status({writer}) = 'in progress', false) END"
    )
}

struct Topic {
    name: &'static str,
    query: &'static str,
    /// It has nothing to say unless an object is in one of these. If there are none, it concerns all.
    catalogs: &'static [&'static str],
}

/// In an order in which their objects can be created.
const TOPICS: [Topic; 7] = [
    Topic {
        name: "schemas",
        query: include_str!("schemas.sql"),
        catalogs: &["pg_namespace", "pg_extension"],
    },
    Topic { name: "types", query: include_str!("types.sql"), catalogs: &["pg_type"] },
    Topic { name: "routines", query: include_str!("routines.sql"), catalogs: &["pg_proc"] },
    Topic {
        name: "others",
        query: include_str!("others.sql"),
        catalogs: &[
            "pg_am",
            "pg_cast",
            "pg_collation",
            "pg_conversion",
            "pg_default_acl",
            "pg_event_trigger",
            "pg_foreign_data_wrapper",
            "pg_foreign_server",
            "pg_language",
            "pg_opclass",
            "pg_operator",
            "pg_opfamily",
            "pg_transform",
            "pg_ts_config",
            "pg_ts_dict",
            "pg_ts_parser",
            "pg_ts_template",
        ],
    },
    Topic { name: "relations", query: include_str!("relations.sql"), catalogs: &["pg_class"] },
    Topic { name: "access", query: include_str!("access.sql"), catalogs: &[] },
    Topic { name: "comments", query: include_str!("comments.sql"), catalogs: &[] },
];

impl Topic {
    /// A query for its facts as one JSON array. An object that another session drops meanwhile has no definition.
    fn as_json(&self) -> String {
        let query = self
            .query
            .replace("(CHOSEN)", &format!("({})", include_str!("chosen.sql")))
            .replace("(OBJECTS)", &format!("({OBJECTS})"))
            .replace("(COLUMNS ", &format!("({COLUMNS} "))
            .replace("GIVEN_FULL", GIVEN_FULL)
            .replace("GRANTS", include_str!("grants.sql"))
            .replace("BEFORE_ARGUMENTS", r#"'^(?:"[^"]*"|[^"(])*'"#);
        format!(
            "SELECT coalesce(json_strip_nulls(json_agg(fact)), '[]') FROM ( \
                 SELECT kind, name, parent, definition, shape, \"create\", \"drop\", undo, redo, nullif(is_default, false) AS is_default, \
                     nullif({}, false) AS is_recent FROM ({query}) AS fact WHERE definition IS NOT NULL) AS fact",
            is_recent("written_by")
        )
    }
}

/// The objects to describe, as the queries take them.
#[derive(Default, Serialize, Deserialize)]
pub struct Chosen(BTreeMap<String, serde_json::Value>);

impl Chosen {
    fn from_reply(reply: &Reply) -> Result<Self> {
        serde_json::from_str(&reply.get::<String>(0)?).map_err(Error::unexpected)
    }

    /// Those of another server's objects that this one has.
    pub fn named(objects: &[ObjectName], server: &mut Connection) -> Result<Self> {
        let query = || {
            format!(
                "SELECT coalesce(jsonb_object_agg(catalog, oids), '{{}}') FROM ( \
                     SELECT wanted.catalog, array_agg(oid)::text AS oids \
                     FROM jsonb_to_recordset($1) AS wanted (catalog regclass, name name, identity text), LATERAL ( \
                         SELECT oid FROM ({OBJECTS}) AS o WHERE catalog = wanted.catalog AND name = wanted.name OFFSET 0) AS o \
                     WHERE (pg_identify_object(catalog, oid, 0)).identity = identity GROUP BY 1) AS found"
            )
        };
        let find = execution("named", query, &objects, server)?;
        let replies =
            server.run_all([server.spell(GENERIC_PLANS), find, server.spell(USUAL_PLANS)])?;
        Self::from_reply(replies.get(1).ok_or_else(|| Error::unexpected("too few results"))?)
    }

    /// `only` names the one topic that is wanted, if not all are.
    pub fn facts(&self, only: Option<&str>, server: &mut Connection) -> Result<Vec<Fact>> {
        let is_wanted = |topic: &&Topic| {
            only.is_none_or(|name| name == topic.name)
                && (topic.catalogs.is_empty() && !self.0.is_empty()
                    || topic.catalogs.iter().any(|catalog| self.0.contains_key(*catalog)))
        };
        let mut queries = Vec::new();
        for topic in TOPICS.iter().filter(is_wanted) {
            queries.push(execution(topic.name, || topic.as_json(), self, server)?);
        }
        let count = queries.len();
        if count == 0 {
            return Ok(Vec::new());
        }
        let replies = server.run_all(
            [server.spell(GENERIC_PLANS)]
                .into_iter()
                .chain(queries)
                .chain([server.spell(USUAL_PLANS)]),
        )?;
        let each: Vec<Vec<Fact>> =
            replies.iter().skip(1).take(count).map(|reply| reply.json()).collect::<Result<_>>()?;
        Ok(each.concat())
    }
}

/// The facts of all the user's objects that are not left out.
pub fn of_all_but(exclusions: &Exclusions, server: &mut Connection) -> Result<Vec<Fact>> {
    let left_out = exclusions.objects();
    let all = format!(include_str!("all_objects.sql"), objects = OBJECTS, left_out = left_out);
    let mut facts = Chosen::from_reply(&server.query(&all)?)?.facts(None, server)?;
    if !exclusions.is_empty() {
        // A foreign key that is left out may be a part of a table that is not.
        let keys: Vec<String> = server.column(&format!(
            "SELECT format('%I on %s', conname, conrelid::regclass) FROM pg_constraint \
             WHERE contype = 'f' AND (tableoid, oid) IN ({left_out})"
        ))?;
        let keys: BTreeSet<&str> = keys.iter().map(String::as_str).collect();
        facts.retain(|fact| !keys.contains(fact.name.trim_start_matches("on constraint ")));
    }
    Ok(facts)
}

/// Planning these queries takes far longer than running them for a few objects. A catalog's statistics are often out of date.
const GENERIC_PLANS: &str = "SELECT set_config('plan_cache_mode', 'force_generic_plan', true), set_config('enable_seqscan', 'off', true)";
const USUAL_PLANS: &str =
    "SELECT set_config('plan_cache_mode', NULL, true), set_config('enable_seqscan', 'on', true)";

fn execution(
    name: &str,
    query: impl FnOnce() -> String,
    argument: &impl Serialize,
    server: &mut Connection,
) -> Result<Query<'static>> {
    let name = format!("facts_of_{name}");
    let capabilities = server.capabilities();
    server.prepare_unless_done(&name, || format!("(jsonb) AS {}", capabilities.spell(&query())))?;
    let argument = serde_json::to_string(argument).map_err(Error::unexpected)?;
    Ok(bind!(format!("EXECUTE {name}({})", literal(argument))))
}

/// PL/pgSQL that does the same as `Chosen::facts`. It takes the objects from `$1` and the topic from `$2`, and adds to `facts`.
pub fn as_statements() -> String {
    let statement = |topic: &Topic| {
        let has_objects = match topic.catalogs {
            [] => "true".to_owned(),
            catalogs => format!("$1 ?| ARRAY[{}]", sql::list(catalogs.iter().map(literal))),
        };
        format!(
            "IF coalesce($2 = '{}', true) AND {has_objects} THEN\n    facts := facts || ({})::jsonb;\nEND IF;\n",
            topic.name,
            topic.as_json()
        )
    };
    TOPICS.iter().map(statement).collect()
}

/// The properties of the database and of schema public. Their statements name the database `name`.
pub fn of_database(name: &str, server: &mut Connection) -> Result<Vec<Fact>> {
    let own = format!(
        include_str!("database.sql"),
        value_in_sql = SETTING_VALUE,
        is_of_database_owner = server.capabilities().gives_public_schema_to_database_owner
    );
    server.select(server.spell(bind!(own + include_str!("grants.sql"), name)))
}

/// `names` has each table's `own` name, and the `label` that its facts get. Names print without their schema if that is on the `path`.
pub fn of_mapped_tables(
    names: Vec<serde_json::Value>,
    path: &str,
    server: &mut Connection,
) -> Result<Vec<Fact>> {
    let query = bind!(format!(include_str!("mapped_tables.sql"), columns = COLUMNS), Json(names));
    let settings = bind!(
        "SELECT set_config('lock_timeout', '10s', true), set_config('search_path', $1, true)",
        path
    );
    server
        .run_all([INDEX_SCANS_ONLY.into(), settings, server.spell(query).rows_as_json()])?
        .pop()
        .unwrap_or_default()
        .json()
}
