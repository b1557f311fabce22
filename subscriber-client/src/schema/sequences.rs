//! Setting the target's sequences to the source's places.
//!
//! One that somebody has used on the target, and that is ahead, stays there, or it would hand out a value twice. That
//! does not hold for one that has wrapped or was restarted before its start, since it is then not ahead but elsewhere.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::query::Json;
use pgmi_core::model::sql::{self, TableName, literal};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::pg::Connection;

/// A statement locks each sequence that it names.
const SEQUENCES_PER_QUERY: usize = 500;

#[derive(Default)]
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
struct SequenceValue {
    last_value: i64,
    is_called: bool,
}

/// A sequence of the target.
#[derive(Deserialize)]
struct TargetSequence {
    /// Of the source's sequence, in its list.
    place: usize,
    name: String,
    increment: i64,
    start: i64,
    min: i64,
    max: i64,
    cycles: bool,
    may_read: bool,
    may_set: bool,
}

/// It remembers what it has copied, so a second time it sets only the sequences that have moved.
pub struct Copier {
    exclusions: Exclusions,
    map: NameMap,
    /// The target was behind a fence, so nobody has used its sequences.
    is_way_back: bool,
    /// It makes every check, and sets none.
    is_dry_run: bool,
    copied: FxHashMap<TableName, SequenceValue>,
}

impl Copier {
    pub fn new(options: &SubscriptionOptions, is_dry_run: bool) -> Self {
        let is_way_back = options.schema.is_way_back;
        Self {
            exclusions: options.exclusions.clone(),
            map: options.map.clone(),
            is_way_back,
            is_dry_run,
            copied: FxHashMap::default(),
        }
    }

    pub fn copy(&mut self, source: &mut Connection, target: &mut Connection) -> Result<Copied> {
        let sequences: Vec<Sequence> = source.select(
            &format!("SELECT {} AS name, {} AS owner_table, attname AS owner_column, deptype AS kind \
             FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid \
             LEFT JOIN (pg_depend d JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid) \
             ON classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = classid AND deptype IN ('a', 'i') \
             WHERE relpersistence <> 't' AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl') AND NOT {} \
             ORDER BY c.oid::regclass::text", TableName::as_json("c.oid"), TableName::as_json("attrelid"), self.exclusions.has_relation("c.oid")),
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
            let twins = find_twins(chunk, &self.map, target)?;
            if !self.is_dry_run {
                self.set(&twins, chunk, target)?;
            }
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

    fn set(
        &self,
        twins: &[TargetSequence],
        values: &[(&Sequence, SequenceValue)],
        target: &mut Connection,
    ) -> Result<()> {
        let statements = twins.iter().filter_map(|twin| {
            let (sequence, value) = values.get(twin.place)?;
            Some(twin.set_to(value, self.copied.get(&sequence.name), self.is_way_back))
        });
        let replies = target.run(&sql::join(statements, "; "))?;
        for (TargetSequence { name, .. }, _) in
            twins.iter().zip(replies).filter(|(_, reply)| reply.rows == 0)
        {
            log::info!(
                "sequence {name} has been used on the target and is ahead there, so it is not moved back"
            );
        }
        Ok(())
    }
}

/// Fails unless each can be set.
fn find_twins(
    values: &[(&Sequence, SequenceValue)],
    map: &NameMap,
    target: &mut Connection,
) -> Result<Vec<TargetSequence>> {
    let on_target = |name: &TableName| map.apply(name).quoted();
    let wanted = |(Sequence { name, owner_table, owner_column, kind }, _): &(
        &Sequence,
        SequenceValue,
    )| {
        let name = on_target(name);
        let table = owner_table.as_ref().map(on_target);
        serde_json::json!({ "name": name, "owner_table": table, "owner_column": owner_column, "kind": kind })
    };
    let sequences: Vec<serde_json::Value> = values.iter().map(wanted).collect();
    let twins: Vec<TargetSequence> = (target
        .select(bind!(include_str!("twins_of_sequences.sql"), Json(sequences))))
    .map_err(|error| needs(error, target, "UPDATE"))?;
    if let Some(twin) = twins.iter().find(|twin| !twin.may_set) {
        let cause =
            format!("role {} may not set sequence {} on the target", target.user(), twin.name);
        return Err(Error::stop(cause, grant(target, "UPDATE")));
    }
    for TargetSequence { place, name, min, max, .. } in &twins {
        let Some(&(_, SequenceValue { last_value, .. })) = values.get(*place) else { continue };
        if !(*min..=*max).contains(&last_value) {
            return Err(Error::stop(
                format!(
                    "the source's sequence is at {last_value}, which is outside the bounds of the target's {name}"
                ),
                "give it the source's type, MINVALUE and MAXVALUE with ALTER SEQUENCE",
            ));
        }
    }
    Ok(twins)
}

impl TargetSequence {
    fn next_after(&self, SequenceValue { last_value, is_called }: &SequenceValue) -> i128 {
        i128::from(*last_value) + i128::from(*is_called) * i128::from(self.increment)
    }

    /// A statement that sets it, and returns no row if it stays ahead. `copied` is what pgmi has set it to before.
    fn set_to(
        &self,
        value: &SequenceValue,
        copied: Option<&SequenceValue>,
        is_forced: bool,
    ) -> String {
        let (name, Self { increment, start, .. }) = (literal(&self.name), self);
        let (SequenceValue { last_value, is_called }, next) = (value, self.next_after(value));
        let is_before_start = (next - i128::from(*start)) * i128::from(increment.signum()) < 0;
        if is_forced || self.cycles || is_before_start {
            return format!("SELECT setval({name}, {last_value}, {is_called})");
        }
        // The privilege to set a sequence lets a role take its next value and put it back, but not read it.
        let own = match self.may_read {
            true => self.name.clone(),
            false => format!(
                "(SELECT setval({name}, nextval({name}), false) AS last_value, false AS is_called) AS own"
            ),
        };
        format!(
            "SELECT setval({name}, {last_value}, {is_called}) \
             FROM (SELECT *, last_value::numeric + is_called::int * ({increment}) AS next FROM {own}) AS own \
             WHERE next {} {next} OR next = {} OR (next < 0) <> ({next} < 0) OR NOT is_called AND last_value IN ({start}, 1, -1)",
            if *increment > 0 { "<=" } else { ">=" },
            copied.map_or(next, |copied| self.next_after(copied))
        )
    }
}

fn grant(server: &Connection, privilege: &str) -> String {
    let side = server.side();
    let user = server.user();
    format!(
        "on the {side}, run: GRANT {privilege} ON ALL SEQUENCES IN SCHEMA public TO {user};\n  and so for each schema"
    )
}

fn needs(error: Error, server: &Connection, privilege: &str) -> Error {
    error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, grant(server, privilege))
}
