//! Makes some or all of a table's rows equal to the source's, inside one transaction. A copy in place, a copy
//! that resumes and `verify --repair` all replace rows this way.
//!
//! The source's rows wait in a temporary table, and only those that differ are written. All wrong rows are
//! deleted before any is inserted, so unique values may move between rows in any way. A row that keeps its key
//! keeps the values of the columns that only the target has.
//!
//! Rows and keys are compared as text, which every type has, and which tells 2.5 from 2.50.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::settings::ValueSetting;
use pgmi_core::model::sql::{self, ident};
use pgmi_core::sql::{RelationMapping, TargetColumn, TargetTable, all_columns};
use pgmi_core::tables::{
    CopyMethod, Permission, RowDifference, RowFacts, TableRecord, may_replace,
};
use pgmi_wire::Rows;
use serde::Deserialize;

use super::catalog::count_rows;
use super::writer::Writer;
use super::{converted_values, restricted_writes};
use crate::pg::Connection;
use crate::store::{row_counts, tables};

/// The source's rows, the digests of the target's, those that differ, and the own values of these.
const STAGED: &str = "pg_temp.pgmi_staged";
const HELD: &str = "pg_temp.pgmi_held";
const WRONG: &str = "pg_temp.pgmi_wrong";
const KEPT: &str = "pg_temp.pgmi_kept";

/// No mapping has this id.
const COPY_ID: u64 = u64::MAX - 2;

/// Adds what the target's catalog and state say of a table, but for the number of its rows.
pub fn read_facts(
    known: RowFacts,
    table: &TargetTable,
    is_sent: impl Fn(&str) -> bool,
    slot: &str,
    control: &mut Connection,
) -> Result<RowFacts> {
    Ok(RowFacts {
        is_shared: !tables::shared(control, slot, &[table.oid])?.is_empty(),
        written_rows: row_counts::written_rows(control, slot, table.oid)?,
        alters_rows: table.alters_rows(),
        has_own_columns: table.own_columns(is_sent).next().is_some(),
        ..known
    })
}

/// Whether a table that waits to be reloaded may be emptied for that. If not, it has to be copied in place.
pub fn may_empty(
    record: &TableRecord,
    table: &TargetTable,
    slot: &str,
    control: &mut Connection,
) -> Result<bool> {
    let is_sent = |name: &str| {
        record.source.columns.as_ref().is_none_or(|all| all.iter().any(|own| own.name == name))
    };
    let mut facts = read_facts(RowFacts::default(), table, is_sent, slot, control)?;
    if facts.written_rows.is_some() {
        facts.held_rows = count_rows(table, control)?;
    }
    let method = CopyMethod::Reload;
    Ok(may_replace(method, &facts).map_err(|refusal| refusal.stop(method, &[&record.name]))?
        == Permission::Empty)
}

/// All its methods take the same writer, in this order: `stage`, `compare`, `write`.
pub struct Replacement<'a> {
    mapping: &'a RelationMapping,
    /// The indexes of the key's columns among the mapping's. Without a key, the whole row stands for it.
    key: Option<Vec<usize>>,
    /// The condition for the rows `t` that were compared.
    scope: String,
}

#[derive(Deserialize)]
pub struct RowComparison {
    pub held_rows: u64,
    pub difference: RowDifference,
}

/// The wrong rows that have one version id or one digest.
#[derive(Deserialize)]
struct WrongRows {
    name: String,
    count: u64,
}

impl<'a> Replacement<'a> {
    pub fn begin(
        mapping: &'a RelationMapping,
        key: Option<Vec<usize>>,
        writer: &mut Writer,
    ) -> Result<Self> {
        let columns = (0..mapping.width()).map(|at| format!("c{at} {}", mapping.staged_type(at)));
        writer.prepare_for(mapping)?;
        writer.execute(&format!(
            "CREATE TEMPORARY TABLE {STAGED} ({}) ON COMMIT DROP",
            sql::list(columns)
        ))?;
        Ok(Self { mapping, key, scope: "false".to_owned() })
    }

    /// Takes more of the source's rows. It does not lock the table.
    pub fn stage(&self, rows: &Rows, writer: &mut Writer) -> Result<()> {
        let mapping = self.mapping;
        converted_values::check_values(writer, mapping, rows.iter().map(|row| row.cells()))?;
        if writer.pipeline().open_copy().is_none_or(|copy| copy.mapping != COPY_ID) {
            let format = if mapping.relation.text { "text" } else { "binary" };
            writer.prepare_for(mapping)?;
            let statement = format!("COPY {STAGED} FROM STDIN (FORMAT {format})");
            writer.pipeline().start_copy(&statement, COPY_ID, !mapping.relation.text)?;
        }
        writer.pipeline().write_copy(&all_columns(rows, mapping.relation.text))
    }

    /// Keeps other writers out of the table, and not its readers.
    pub fn lock(&self, writer: &mut Writer) -> Result<()> {
        writer
            .execute(&format!("LOCK {} IN SHARE ROW EXCLUSIVE MODE", self.mapping.table.own_rows()))
            .map(drop)
    }

    /// Compares the staged rows with those rows `t` that meet `scope`. Call `lock` first.
    pub fn compare(&mut self, scope: &str, writer: &mut Writer) -> Result<RowComparison> {
        let mapping = self.mapping;
        let table = &self.mapping.table;
        self.scope = scope.to_owned();
        let digests = |column: &dyn Fn(usize) -> String| {
            let row = self.digest(0..mapping.width(), column);
            let key = self.key.as_ref().map(|key| self.digest(key.iter().copied(), column));
            format!("{} AS key, {row} AS digest", key.as_ref().unwrap_or(&row))
        };
        let numbered = "*, pg_catalog.row_number() OVER (PARTITION BY key ORDER BY digest) AS n";
        writer.plan_freely(table)?;
        writer.prepare_with_settings(mapping, &ValueSetting::ALL)?;
        let statements = [
            format!(
                "CREATE TEMPORARY TABLE {HELD} ON COMMIT DROP AS SELECT {} AS version_id, {} FROM {} t WHERE {scope}",
                table.version_id(),
                digests(&|at| self.stored(at)),
                table.own_rows()
            ),
            format!(
                "CREATE TEMPORARY TABLE {WRONG} ON COMMIT DROP AS SELECT held.version_id, held.digest, staged.id \
                 FROM (SELECT {numbered} FROM {HELD}) AS held \
                 FULL JOIN (SELECT {numbered} FROM (SELECT ctid AS id, {} FROM {STAGED}) AS s) AS staged USING (key, n) \
                 WHERE held.digest IS DISTINCT FROM staged.digest",
                digests(&|at| format!("c{at}"))
            ),
            format!("ANALYZE {WRONG}"),
            format!(
                "SELECT (SELECT pg_catalog.count(*) FROM {HELD}) AS held_rows, pg_catalog.json_build_object( \
                     'missing', pg_catalog.count(*) FILTER (WHERE version_id IS NULL), 'extra', pg_catalog.count(*) FILTER (WHERE id IS NULL), \
                     'different', pg_catalog.count(version_id) FILTER (WHERE id IS NOT NULL)) AS difference FROM {WRONG}"
            ),
        ];
        let counts = writer.connection()?.query(&statements.join("; "))?;
        counts.records()?.pop().ok_or_else(|| Error::unexpected("no row"))
    }

    /// Wrap it in `Writer::past_not_valid`.
    pub fn write(&self, deletes_extra_rows: bool, writer: &mut Writer) -> Result<()> {
        let mapping = self.mapping;
        let table = &self.mapping.table;
        let own: Vec<&TargetColumn> =
            table.own_columns(|name| mapping.cell_of(name).is_some()).collect();
        let is_wrong = format!(
            "{} AND {} IN (SELECT version_id FROM {WRONG})",
            self.scope,
            table.version_id()
        );
        let mut statements = Vec::new();
        if !deletes_extra_rows {
            statements.push(format!("DELETE FROM {WRONG} WHERE id IS NULL"));
        }
        if !own.is_empty() {
            let values = own
                .iter()
                .enumerate()
                .map(|(at, column)| format!("t.{} AS own{at}", ident(&column.name)));
            statements.push(format!(
                "CREATE TEMPORARY TABLE {KEPT} ON COMMIT DROP AS SELECT {} AS version_id, {} FROM {} t WHERE {is_wrong}",
                table.version_id(),
                sql::list(values),
                table.own_rows()
            ));
        }
        if !statements.is_empty() {
            writer.execute(&std::mem::take(&mut statements).join("; "))?;
        }
        if table.dialect.joins_on_row_versions() {
            statements.push(format!("DELETE FROM {} t WHERE {is_wrong}", table.own_rows()));
        } else {
            self.delete_by_lists(writer)?;
        }
        if own.is_empty() {
            statements.push(self.insert(&[], ""));
        } else {
            statements.push(self.insert(&own, &format!("JOIN {KEPT} USING (version_id)")));
            statements.push(self.insert(&[], "WHERE version_id IS NULL"));
        }
        let read = [STAGED, WRONG, KEPT];
        restricted_writes::execute_on(
            writer,
            mapping,
            &statements,
            &read[..if own.is_empty() { 2 } else { 3 }],
        )
    }

    fn stored(&self, at: usize) -> String {
        format!("t.{}", ident(&self.mapping.column(at).name))
    }

    fn digest(
        &self,
        cells: impl Iterator<Item = usize>,
        column: &dyn Fn(usize) -> String,
    ) -> String {
        // The text of a large bytea would pass the server's limit on one value.
        let value = |at: usize| match self.mapping.column(at).type_info.is_any_of(&["bytea"]) {
            true => format!("pg_catalog.sha256({})", column(at)),
            false => column(at),
        };
        format!(
            "pg_catalog.sha256(pg_catalog.convert_to(ROW({})::text, pg_catalog.getdatabaseencoding()))",
            sql::list(cells.map(value))
        )
    }

    /// Citus refuses a write that has both a `ctid` and a temporary table in its condition. So the wrong rows come to the
    /// client, and go back as constants.
    fn delete_by_lists(&self, writer: &mut Writer) -> Result<()> {
        const ROWS_PER_LIST: usize = 10_000;
        let table = &self.mapping.table;
        let has_version_ids = table.dialect.has_one_copy_of_each_row();
        let name = if has_version_ids { "version_id" } else { "pg_catalog.encode(digest, 'hex')" };
        writer.prepare_with_settings(self.mapping, &ValueSetting::ALL)?;
        writer.execute(&format!(
        "DECLARE pgmi_wrong_rows NO SCROLL CURSOR FOR SELECT {name} AS name, pg_catalog.count(*) AS count FROM {WRONG} \
         WHERE version_id IS NOT NULL GROUP BY 1"
    ))?;
        loop {
            let list: Vec<WrongRows> = writer
                .connection()?
                .query(&format!("FETCH {ROWS_PER_LIST} FROM pgmi_wrong_rows"))?
                .records()?;
            if list.is_empty() {
                return writer.execute("CLOSE pgmi_wrong_rows").map(drop);
            }
            let is_wrong = if has_version_ids {
                table.is_at(list.iter().map(|rows| rows.name.as_str()))
            } else {
                self.has_digest_in(&list)
            };
            if writer.execute(&format!("DELETE FROM {} t WHERE {is_wrong}", table.own_rows()))?
                != list.iter().map(|rows| rows.count).sum::<u64>()
            {
                return Err(table.changed());
            }
        }
    }

    /// For a reference table, whose rows are in other places on each node: as many rows with each digest as are wrong.
    fn has_digest_in(&self, list: &[WrongRows]) -> String {
        let digests = format!("'{{{}}}'::text[]", sql::list(list.iter().map(|rows| &rows.name)));
        format!(
            "t.ctid IN (SELECT id FROM (SELECT *, pg_catalog.row_number() OVER (PARTITION BY digest) AS n \
             FROM (SELECT t.ctid AS id, pg_catalog.encode({}, 'hex') AS digest FROM {} t) AS own WHERE digest = ANY ({digests})) AS held \
         WHERE n <= ('{{{}}}'::int8[])[pg_catalog.array_position({digests}, digest)])",
            self.digest(0..self.mapping.width(), &|at| self.stored(at)),
            self.mapping.table.own_rows(),
            sql::list(list.iter().map(|rows| rows.count))
        )
    }

    /// Inserts those of the staged rows that were missing or different, and that `rest` of the query leaves.
    fn insert(&self, own: &[&TargetColumn], rest: &str) -> String {
        let sent = self
            .mapping
            .assigned()
            .map(|at| (self.mapping.column(at), self.mapping.unstaged(at, format!("c{at}"))));
        let own = own.iter().enumerate().map(|(at, &column)| (column, format!("own{at}")));
        let (names, values): (Vec<String>, Vec<String>) =
            sent.chain(own).map(|(column, value)| (ident(&column.name), value)).unzip();
        let names = if names.is_empty() {
            String::new()
        } else {
            format!("({}) OVERRIDING SYSTEM VALUE", sql::list(names))
        };
        format!(
            "INSERT INTO {} {names} SELECT {} FROM {STAGED} AS staged JOIN {WRONG} ON id = staged.ctid {rest}",
            self.mapping.table.name.quoted(),
            sql::list(values)
        )
    }
}
