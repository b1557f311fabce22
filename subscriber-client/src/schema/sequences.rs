//! Bringing the target's sequences up to the source's. None is ever moved back.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::model::error::{Error, Result, SqlState};
use crate::model::name_map::NameMap;
use crate::model::sql::TableName;
use crate::model::sql::{self, literal};
use crate::pg::{Connection, Json, bind};

/// A statement locks each sequence that it names.
const SEQUENCES_PER_QUERY: usize = 500;

pub struct Copied {
    pub count: usize,
    /// The names of those that the target lacks.
    pub missing: Vec<String>,
}

#[derive(Deserialize)]
struct Sequence {
    name: TableName,
    owner_table: Option<TableName>,
    owner_column: Option<String>,
    /// The kind of its dependency on that column, which tells a serial's from an identity's.
    kind: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
struct Value {
    last_value: i64,
    is_called: bool,
}

/// A sequence of the target.
#[derive(Deserialize)]
struct Twin {
    /// Of the source's sequence, in its list.
    place: usize,
    name: String,
    increment: i64,
    may_read: bool,
    may_set: bool,
}

/// It remembers what it has copied, so a second time it sets only the sequences that have moved.
pub struct Copier {
    map: NameMap,
    copied: FxHashMap<TableName, Value>,
}

impl Copier {
    pub fn new(map: &NameMap) -> Self {
        Self { map: map.clone(), copied: FxHashMap::default() }
    }

    pub fn copy(&mut self, source: &mut Connection, target: &mut Connection) -> Result<Copied> {
        let sequences: Vec<Sequence> = source.select(
            &format!("SELECT {} AS name, {} AS owner_table, attname AS owner_column, deptype AS kind \
             FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid \
             LEFT JOIN (pg_depend d JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid) \
             ON classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = classid AND deptype IN ('a', 'i') \
             WHERE relpersistence <> 't' AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl') ORDER BY c.oid::regclass::text", TableName::as_json("c.oid"), TableName::as_json("attrelid")),
        )?;
        let mut moved = Vec::new();
        for chunk in sequences.chunks(SEQUENCES_PER_QUERY) {
            let reads = chunk.iter().map(|sequence| {
                format!("SELECT last_value, is_called FROM {}", sequence.name.quoted())
            });
            let replies = source
                .run(&sql::join(reads, "; "))
                .map_err(|error| needs(error, source, "SELECT"))?;
            for (sequence, reply) in chunk.iter().zip(replies) {
                let value = reply
                    .records()?
                    .pop()
                    .filter(|value| self.copied.get(&sequence.name) != Some(value));
                moved.extend(value.map(|value| (sequence, value)));
            }
        }
        let mut missing = Vec::new();
        for chunk in moved.chunks(SEQUENCES_PER_QUERY) {
            let twins = set(chunk, &self.map, target)?;
            for (place, (sequence, value)) in chunk.iter().enumerate() {
                if twins.iter().any(|twin| twin.place == place) {
                    self.copied.insert(sequence.name.clone(), *value);
                } else {
                    missing.push(self.map.apply(&sequence.name).to_string());
                }
            }
        }
        Ok(Copied { count: sequences.len() - missing.len(), missing })
    }
}

fn set(values: &[(&Sequence, Value)], map: &NameMap, target: &mut Connection) -> Result<Vec<Twin>> {
    let on_target = |name: &TableName| map.apply(name).quoted();
    let wanted = |(Sequence { name, owner_table, owner_column, kind }, _): &(&Sequence, Value)| {
        let (name, table) = (on_target(name), owner_table.as_ref().map(on_target));
        serde_json::json!({ "name": name, "owner_table": table, "owner_column": owner_column, "kind": kind })
    };
    let sequences: Vec<serde_json::Value> = values.iter().map(wanted).collect();
    let twins: Vec<Twin> = (target
        .select(bind!(include_str!("twins_of_sequences.sql"), Json(sequences))))
    .map_err(|error| needs(error, target, "UPDATE"))?;
    if let Some(twin) = twins.iter().find(|twin| !twin.may_set) {
        let cause =
            format!("role {} may not set sequence {} on the target", target.user(), twin.name);
        return Err(Error::stop(cause, grant(target, "UPDATE")));
    }
    let sets = twins.iter().filter_map(|twin| Some(twin.advance_to(&values.get(twin.place)?.1)));
    target.execute(&sql::join(sets, "; ")).map(|_| twins)
}

impl Twin {
    /// A statement that sets it, if its own next value comes before the source's.
    fn advance_to(&self, Value { last_value, is_called }: &Value) -> String {
        let (name, increment) = (literal(&self.name), self.increment);
        // The privilege to set a sequence lets a role take its next value and put it back, but not read it.
        let own = match self.may_read {
            true => self.name.clone(),
            false => format!(
                "(SELECT setval({name}, nextval({name}), false) AS last_value, false AS is_called) AS own"
            ),
        };
        let next = i128::from(*last_value) + i128::from(*is_called) * i128::from(increment);
        format!(
            "SELECT setval({name}, {last_value}, {is_called}) FROM {own} \
             WHERE last_value::numeric + is_called::int * ({increment}) {} {next}",
            if increment > 0 { "<" } else { ">" }
        )
    }
}

fn grant(server: &Connection, privilege: &str) -> String {
    let (side, user) = (server.side(), server.user());
    format!(
        "on the {side}, run: GRANT {privilege} ON ALL SEQUENCES IN SCHEMA public TO {user};\n  and so for each schema"
    )
}

fn needs(error: Error, server: &Connection, privilege: &str) -> Error {
    error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, grant(server, privilege))
}
