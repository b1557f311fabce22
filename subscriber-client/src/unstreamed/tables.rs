//! Bringing a table in step that the stream does not carry.
//!
//! A row's bucket comes from the hash of its text, so the table needs no key. A bucket that differs is replaced whole.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::options::{LeftBehind, SubscriptionOptions};
use pgmi_core::model::settings::{Scope, user_search_path};
use pgmi_core::model::sql::{self, ident};
use pgmi_core::model::tally::Growth;
use pgmi_core::model::types::{self, Types};
use pgmi_core::sql::with_floats_as_bits;
use serde::Deserialize;

use crate::pg::{Begin, Connection, CopyRead, Transaction};
use crate::source::leftovers::OtherTable;
use crate::store::row_counts;

const BYTES_PER_BUCKET: u64 = 2 << 10;
const MAX_BUCKETS: u64 = 1 << 16;
const PIECE_BYTES: usize = 128 << 10;
const SAMPLED_BYTES: u64 = 4 << 20;

/// The rows in each bucket, and the sum of their hashes.
type Sums = BTreeMap<u64, (u64, String)>;

#[derive(Deserialize)]
struct Shape {
    oid: TargetOid,
    owner: String,
    bytes: u64,
    is_unlogged: bool,
    columns: Vec<ShapeColumn>,
    /// The pairs of statements that keep triggers, rules and row security from acting on pgmi's rows, and undo that.
    suspensions: Vec<(String, String)>,
}

#[derive(Deserialize)]
struct ShapeColumn {
    name: String,
    is_generated: bool,
    type_oid: u32,
}

impl Shape {
    fn read(table: &OtherTable, server: &mut Connection) -> Result<Self> {
        let found = server
            .select_one(server.spell(bind!(include_str!("shape.sql"), table.name.quoted())))?;
        found.ok_or_else(|| Error::concurrent_ddl(format!("the {} lacks it", server.side())))
    }

    fn stored_columns(&self) -> Vec<String> {
        self.columns
            .iter()
            .filter(|column| !column.is_generated)
            .map(|column| ident(&column.name))
            .collect()
    }

    /// An expression for a row as the text of this row type, with `value` for each column that is not generated.
    fn line(&self, value: impl Fn(&ShapeColumn) -> String) -> String {
        let values = self
            .columns
            .iter()
            .map(|column| if column.is_generated { "NULL".to_owned() } else { value(column) });
        format!("format('%s', ROW({})) COLLATE \"C\"", sql::list(values))
    }

    /// An expression for a row's hash that both servers take, and compute alike. `server` has this shape.
    fn hash(&self, source: Capabilities, server: &mut Connection) -> Result<String> {
        let mut types = Types::default();
        if !source.prints_shortest_floats {
            let oids: Vec<u32> = self.columns.iter().map(|column| column.type_oid).collect();
            let query =
                types::query(bind!("SELECT unnest($1::oid[])", oids), server.capabilities());
            types = types::by_oid(server.query(query)?.json()?);
        }
        let line = self.line(|column| {
            let name = format!("t.{}", ident(&column.name));
            types
                .get(&column.type_oid)
                .and_then(|kind| with_floats_as_bits(&name, &kind.parts))
                .unwrap_or(name)
        });
        Ok(source.spell(&format!("hashtextextended({line}, 0)")))
    }
}

/// What follows FROM for the table's rows, under the alias `t`. An extension's condition may use the table's own name.
fn rows_of(table: &OtherTable, sampling: &str) -> String {
    format!(
        "(SELECT ctid, * FROM ONLY {} {sampling} {}) AS t",
        table.name.quoted(),
        table.condition
    )
}

fn summing(hash: &str, rows: &str, mask: u64) -> String {
    format!(
        "SELECT json_build_array(hash & {mask}, json_build_array(count(*), sum(hash)::text)) \
         FROM (SELECT {hash} AS hash FROM {rows} OFFSET 0) AS hashes GROUP BY hash & {mask}"
    )
}

/// Returns the table's bytes, and how long finding its changes takes. That is scaled up from a sample.
pub fn time_to_compare(table: &OtherTable, source: &mut Connection) -> Result<(u64, Duration)> {
    let shape = Shape::read(table, source)?;
    let hash = shape.hash(source.capabilities(), source)?;
    let sample = rows_of(table, &sql::sampling(SAMPLED_BYTES, shape.bytes));
    let began = Instant::now();
    source.execute(&summing(&hash, &sample, 0))?;
    let scale = (shape.bytes as f64 / SAMPLED_BYTES as f64).max(1.0);
    Ok((shape.bytes, began.elapsed().mul_f64(scale)))
}

pub(super) struct RowCopier<'a> {
    pub slot: &'a str,
    pub options: &'a SubscriptionOptions,
    pub table: &'a OtherTable,
    pub is_throttled: bool,
}

impl RowCopier<'_> {
    /// Returns how many rows it has written.
    pub fn bring_in_step(&self, source: &mut Connection, target: &mut Connection) -> Result<u64> {
        let mut source = source.begin_read_only()?;
        let mut target = target.begin()?;
        Shape::read(self.table, &mut target)?;
        // Replayed DDL waits for this lock, so the table stays as it is read next.
        target.execute(&format!("LOCK ONLY {} IN ROW EXCLUSIVE MODE", self.table.name.quoted()))?;
        let shape = Shape::read(self.table, &mut target)?;
        let original = Shape::read(self.table, &mut source)?;
        self.check_alike(&original, &shape, &mut target)?;
        if self.is_throttled {
            source.throttle().take(original.bytes, source.interrupt())?;
        }

        let hash = shape.hash(source.capabilities(), &mut target)?;
        let rows = rows_of(self.table, "");
        let mask = (original.bytes / BYTES_PER_BUCKET).next_power_of_two().min(MAX_BUCKETS) - 1;
        let summing = bind!(summing(&hash, &rows, mask)).column_as_json().text;
        source.start(&summing)?;
        let present = target.query(&*summing);
        let wanted = source.replies()?.pop().unwrap_or_default();
        let wanted = Sums::from_iter(wanted.json()?);
        let present = Sums::from_iter(present?.json()?);
        let differing: Vec<u64> =
            (0..=mask).filter(|bucket| wanted.get(bucket) != present.get(bucket)).collect();
        if differing.is_empty() {
            return Ok(0);
        }
        if !present.is_empty() {
            self.check_may_replace(shape.oid, &mut target)?;
        }
        let in_buckets = format!(
            "FROM {rows} WHERE {hash} & {mask} = ANY ('{{{}}}'::int8[])",
            sql::list(differing)
        );
        let written = self.replace(&shape, &in_buckets, &mut source, &mut target)?;
        let rows = wanted.values().map(|(rows, _)| rows).sum();
        target.execute(row_counts::grow_one(self.slot, shape.oid, Growth::to(rows)))?;
        target.commit().map(|()| written)
    }

    /// The stream may not have brought the source's latest DDL yet.
    fn check_alike(&self, original: &Shape, shape: &Shape, target: &mut Connection) -> Result<()> {
        let [there, here] = [original, shape].map(|own| {
            own.columns
                .iter()
                .map(|column| (&column.name, column.is_generated))
                .collect::<BTreeMap<&String, bool>>()
        });
        let is_streamed =
            "EXISTS (SELECT FROM pgmi.table_state WHERE target::oid = $1 AND is_published)";
        if there == here
            && original.is_unlogged == shape.is_unlogged
            && !target.holds(bind!(is_streamed, shape.oid))?
        {
            return Ok(());
        }
        Err(Error::concurrent_ddl("it has another definition on the target".into()).with_hint(
            "run the command again once DDL has stopped; pgmi verify shows a difference that stays",
        ))
    }

    /// An extension's own script writes the first rows of its tables.
    fn check_may_replace(&self, table: TargetOid, target: &mut Connection) -> Result<()> {
        if !self.table.condition.is_empty()
            || self.options.takes_back(LeftBehind::Unlogged)
            || !row_counts::load(target, self.slot, &[table])?.is_empty()
        {
            return Ok(());
        }
        Err(Error::stop(
            "it has rows on the target that pgmi did not write",
            "move them elsewhere, or give migrate --exclude-table",
        ))
    }

    /// The table's checks and index expressions run with no more rights than its owner has.
    fn replace(
        &self,
        shape: &Shape,
        in_buckets: &str,
        source: &mut Connection,
        target: &mut Transaction,
    ) -> Result<u64> {
        let name = self.table.name.quoted();
        let (suspend, resume): (String, String) = shape.suspensions.iter().cloned().unzip();
        let owner = target.find_untrusted(&shape.owner)?;
        target.execute(&format!(
            "{suspend} DELETE FROM ONLY {name} WHERE ctid IN (SELECT ctid {in_buckets}); \
             CREATE TEMPORARY TABLE pgmi_lines (line text) ON COMMIT DROP; GRANT SELECT ON pg_temp.pgmi_lines TO {}",
            ident(&shape.owner)
        ))?;
        let line = shape.line(|column| format!("t.{}", ident(&column.name)));
        source.run(&format!("COPY (SELECT {line} {in_buckets}) TO STDOUT"))?;
        target.run("COPY pg_temp.pgmi_lines FROM STDIN")?;
        pass_on(source, target)?;

        let columns = shape.stored_columns();
        let list =
            if columns.is_empty() { String::new() } else { format!("({})", sql::list(&columns)) };
        let insert = format!(
            "INSERT INTO {name} {list} OVERRIDING SYSTEM VALUE SELECT {} FROM (SELECT line::{name} AS own FROM pg_temp.pgmi_lines OFFSET 0) AS lines",
            sql::list(columns.iter().map(|column| format!("(own).{column}")))
        );
        target.execute(&format!("SELECT {}", user_search_path(Scope::Transaction)))?;
        let written = match owner {
            Some(owner) => target.execute_restricted(owner, &[insert])?,
            None => target.execute(&insert)?,
        };
        target.execute(&format!("SET LOCAL search_path = ''; {resume}")).map(|_| written)
    }
}

/// Gives the data of a COPY TO that has begun to a COPY FROM that has, and ends both.
fn pass_on(source: &mut Connection, target: &mut Connection) -> Result<()> {
    let mut piece = Vec::new();
    loop {
        match source.read_copy(|message| piece.extend_from_slice(message))? {
            CopyRead::Message if piece.len() < PIECE_BYTES => {}
            CopyRead::Message => target.write_copy(&std::mem::take(&mut piece))?,
            CopyRead::Nothing => source.wait(false)?,
            CopyRead::End => break,
        }
    }
    source.replies()?;
    target.write_copy(&piece)?;
    target.end_copy(false).map(drop)
}
