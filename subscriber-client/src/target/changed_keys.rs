//! The keys of the rows that changed while a copy was stopped, in a temporary table on the target.
//!
//! The table that is being copied may have no index, so one scan finds all their rows. Keys are
//! compared as text: an equality that is coarser than the source's would take rows that did not change.

use pgmi_core::model::error::Result;
use pgmi_core::model::settings::ValueSetting;
use pgmi_core::model::sql::{self, ident, literal};
use pgmi_core::sql::{RelationMapping, TargetColumn, put_binary, put_text_row};
use pgmi_wire::Cell;

use super::writer::Writer;

const TABLE: &str = "pg_temp.pgmi_changed_keys";
/// This many keys go to the source in one query.
const KEYS_PER_LIST: usize = 20_000;

/// All its methods take the same writer, inside one transaction.
pub struct ChangedKeys<'a> {
    mapping: &'a RelationMapping,
    columns: Vec<&'a TargetColumn>,
}

impl<'a> ChangedKeys<'a> {
    /// `key` has the indexes of the key's columns among the mapping's.
    pub fn create(
        mapping: &'a RelationMapping,
        key: &[usize],
        writer: &mut Writer,
    ) -> Result<Self> {
        let keys = Self { mapping, columns: key.iter().map(|&at| mapping.column(at)).collect() };
        let columns = sql::list(
            key.iter()
                .enumerate()
                .map(|(at, &index)| format!("k{at} {}", mapping.staged_type(index))),
        );
        writer.prepare_with_settings(mapping, &ValueSetting::ALL)?;
        writer.execute(&format!("CREATE TEMPORARY TABLE {TABLE} ({columns}) ON COMMIT DROP"))?;
        Ok(keys)
    }

    fn each(&self, part: impl Fn(usize, &TargetColumn) -> String) -> String {
        sql::list(self.columns.iter().enumerate().map(|(at, column)| part(at, column)))
    }

    /// `cells` has one key after another, all in text form or all in binary form.
    pub fn add(&self, cells: &[Cell], is_text: bool, writer: &mut Writer) -> Result<()> {
        let mut data = Vec::new();
        for key in cells.chunks(self.columns.len()) {
            if is_text {
                put_text_row(key.iter().copied(), &mut data);
            } else {
                data.extend((key.len() as i16).to_be_bytes());
                key.iter().for_each(|&cell| put_binary(cell, &mut data));
            }
        }
        // No mapping has these ids.
        let id = u64::MAX - u64::from(is_text);
        if writer.pipeline().open_copy().is_none_or(|copy| copy.mapping != id) {
            let format = if is_text { "text" } else { "binary" };
            let statement = format!("COPY {TABLE} FROM STDIN (FORMAT {format})");
            writer.pipeline().start_copy(&statement, id, !is_text)?;
        }
        writer.pipeline().write_copy(&data)
    }

    /// The condition for the rows `t` that have one of the keys. It needs pgmi's fixed settings.
    pub fn condition(&self) -> String {
        let sent = self.each(|at, _| format!("k{at}"));
        let stored = self.each(|_, column| format!("t.{}", ident(&column.name)));
        // Without their text forms, the keys must be of types whose equality is exact.
        match self.mapping.table.dialect.compares_text_in_writes() {
            false => format!("({stored}) IN (SELECT {sent} FROM {TABLE})"),
            true => format!(
                "ROW({stored})::text COLLATE \"C\" IN (SELECT ROW({sent})::text FROM {TABLE})"
            ),
        }
    }

    /// Call it after the last `add`, and then `next_list`.
    pub fn open_lists(&self, encoding: &str, writer: &mut Writer) -> Result<()> {
        let lists = self.each(|at, _| {
            format!(
                "pg_catalog.encode(pg_catalog.convert_to(pg_catalog.array_agg(k{at})::text, {}), 'base64')",
                literal(encoding)
            )
        });
        writer.execute(&format!(
            "ANALYZE {TABLE}; DECLARE pgmi_key_lists NO SCROLL CURSOR FOR SELECT {lists} FROM ( \
                 SELECT *, (pg_catalog.row_number() OVER ()) / {KEYS_PER_LIST}::int8 AS list \
                 FROM (SELECT DISTINCT {} FROM {TABLE}) AS keys) AS numbered GROUP BY list",
            self.each(|at, _| format!(
                "{} COLLATE \"C\" AS k{at}",
                sql::printed(&format!("k{at}"))
            )),
        ))?;
        Ok(())
    }

    /// Some of the keys, none of them twice. For each column it gives an array of the values as text, in
    /// the `encoding` that `open_lists` got and then in base64.
    pub fn next_list(&self, writer: &mut Writer) -> Result<Option<Vec<String>>> {
        writer.prepare_with_settings(self.mapping, &ValueSetting::ALL)?;
        let reply = writer.connection()?.query("FETCH pgmi_key_lists")?;
        if reply.rows == 0 {
            return writer.execute("CLOSE pgmi_key_lists").map(|_| None);
        }
        (0..self.columns.len()).map(|at| reply.get(at)).collect::<Result<_>>().map(Some)
    }
}
