//! Reads one chunk of a table from the source, as rows ready to load.

use std::ops::Range;

use pgmi_wire::internal::Compression;
use pgmi_wire::{Change, Decoder, Message, Rows};

use crate::model::error::{Error, Result, SqlState};
use crate::model::sql::{self, ident, literal};
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, CopyRead};
use crate::source::{Snapshot, SourceTable};
use crate::telemetry::Metrics;

const COPY_HEADER_BYTES: usize = 19;
/// The field count and the length before the one value of an exported row.
const FRAME_OFFSET: usize = 6;
const PLAIN_BATCH_BYTES: usize = 1 << 20;

pub struct Reader<'a> {
    pub snapshot: &'a Snapshot,
    /// Without the extension, rows cross as plain binary COPY.
    pub export_schema: Option<&'a str>,
    pub compression: Compression,
    pub metrics: &'a Metrics,
}

pub struct Chunk<'a> {
    pub table: &'a SourceTable,
    /// The condition for its published rows.
    pub filter: String,
    pub is_text: bool,
    /// `None` for the whole table.
    pub pages: Option<Range<u32>>,
}

impl Reader<'_> {
    pub fn read(
        &self,
        chunk: &Chunk,
        source: &mut Connection,
        mut take: impl FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        let name = &chunk.table.name;
        let changed = || {
            Error::concurrent_ddl(format!(
                "{name} was rewritten or renamed after the copy's snapshot"
            ))
        };
        let user = source.user();
        let is_intact = self.receive(chunk, source, &mut take).map_err(|error| match error.sqlstate() {
            Some(SqlState::UNDEFINED_TABLE) | Some(SqlState::UNDEFINED_COLUMN) => changed(),
            _ => self.snapshot.explain(error).hint_for(SqlState::INSUFFICIENT_PRIVILEGE,
                format!(
                    "on the source, run: GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {name} TO {user};\n  \
                     and, if the table has row security: ALTER ROLE {user} BYPASSRLS;",
                    sql::pretty(&name.schema)
                ),
            ),
        })?;
        if is_intact { Ok(()) } else { Err(changed()) }
    }

    /// Returns whether the table still has the storage that the snapshot knows. To an older
    /// snapshot, a rewritten table looks empty.
    fn receive(
        &self,
        chunk: &Chunk,
        source: &mut Connection,
        take: &mut impl FnMut(Rows) -> Result<()>,
    ) -> Result<bool> {
        let fingerprint = &chunk.table.fingerprint;
        source.run(&format!(
            "{}; SET LOCAL synchronize_seqscans = off; SELECT {}; COPY ({}) TO STDOUT (FORMAT binary); \
             SET LOCAL search_path = ''; \
             SELECT (to_regclass({})::oid IS NOT DISTINCT FROM {}::oid AND NOT EXISTS (SELECT FROM pg_class \
                 WHERE oid = ANY (ARRAY[{}]::oid[]) AND relfilenode <> coalesce(pg_relation_filenode(oid), 0)))::text; \
             COMMIT",
            self.snapshot.begin_statements().join("; "),
            settings::user_search_path(Scope::Transaction),
            self.query(chunk),
            literal(chunk.table.name.quoted()),
            fingerprint.oid,
            sql::list(fingerprint.oids()),
        ))?;
        let (mut decoder, mut plain, mut skip) =
            (Decoder::new(), Rows::default(), COPY_HEADER_BYTES);
        loop {
            let read = source.read_copy(|message| {
                self.metrics.count_message(message);
                match message.get(std::mem::take(&mut skip)..).unwrap_or_default() {
                    [] | [0xff, 0xff] => {}
                    row if self.export_schema.is_some() => {
                        decoder.push(row.get(FRAME_OFFSET..).unwrap_or_default())
                    }
                    row => plain.push_copy_tuple(row),
                }
            })?;
            while let Some(message) = decoder.next_message()? {
                let Message::Change(Change::Batch(batch)) = message else { continue };
                let relation = batch.relation();
                if relation.text != chunk.is_text
                    || relation.columns.len() != chunk.table.columns.len()
                {
                    return Err(Error::concurrent_ddl(format!(
                        "{} changed during its copy",
                        chunk.table.name
                    )));
                }
                take(batch.decode()?)?;
            }
            if plain.copy_tuples().len() >= PLAIN_BATCH_BYTES
                || (read == CopyRead::End && !plain.is_empty())
            {
                take(std::mem::take(&mut plain))?;
            }
            match read {
                CopyRead::Message => {}
                CopyRead::Nothing => source.wait(false)?,
                CopyRead::End => break,
            }
        }
        let replies = source.replies()?;
        decoder.finish()?;
        replies.get(2).ok_or_else(|| Error::unexpected("too few results"))?.get(0)
    }

    /// It runs under the user's `search_path`, since planning it can inline an index's function.
    fn query(&self, chunk: &Chunk) -> String {
        let table = chunk.table;
        let columns = table.columns.iter().map(|column| ident(&column.name)).map(|name| {
            let prints_here = chunk.is_text && self.export_schema.is_none();
            if prints_here { sql::printed(&name) } else { name }
        });
        let pages = chunk
            .pages
            .as_ref()
            .map(|Range { start, end }| format!("ctid >= '({start},0)' AND ctid < '({end},0)'"));
        let names = chunk.is_text.then(|| settings::PRINTS_QUALIFIED_NAMES.to_owned());
        let conditions = [Some(chunk.filter.clone()), pages, names].into_iter().flatten();
        let select = format!(
            "SELECT {} FROM {} WHERE ({})",
            sql::list(columns),
            table.name.own_rows(table.is_partitioned),
            sql::join(conditions, ") AND (")
        );
        let Some(schema) = self.export_schema else { return select };
        let (select, compression) = (literal(select), self.compression.name());
        format!(
            "SELECT {}.pgmi_export({select}::text, '{compression}'::text, {})",
            ident(schema),
            chunk.is_text
        )
    }
}
