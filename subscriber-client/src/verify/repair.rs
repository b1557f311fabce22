//! Replacing wrong rows with the source's, while apply is paused at the snapshot that they are read in.
//!
//! The stream has gone on since they were found. So a key's rows are looked up again on both servers. In a
//! table without a key, a row is added or removed only if the stream has not touched it since.

use std::time::{Duration, Instant};

use pgmi_core::model::error::{Error, ErrorKind, Result};
use pgmi_core::model::settings::{self, Scope, ValueSetting};
use pgmi_core::model::sql::{self, literal};
use pgmi_core::sql::RelationMapping;

use super::narrow::{WrongKind, WrongRow, WrongRows};
use super::pair::{self, ComparedPair, Rows};
use super::pause::{PausedStream, Waiter};
use super::point::SAVEPOINT;
use crate::pg::{Connection, Endpoints, Transaction};
use crate::store::tables;
use crate::target::replacement::Replacement;
use crate::target::{Writer, not_valid};

const ROWS_PER_BATCH: usize = 1000;
const BYTES_PER_BATCH: usize = 4 << 20;
/// No batch begins later than this into a pause.
const MAX_PAUSE: Duration = Duration::from_millis(400);
/// A little over the default `deadlock_timeout`, after which autovacuum gives way.
const LOCK_TIMEOUT: &str = "1100ms";
const ATTEMPTS: u32 = 3;

pub struct Repair<'a> {
    pub pair: &'a ComparedPair,
    pub wrong: WrongRows,
    /// Why some of the rows were not repaired.
    pub failure: Option<Error>,
}

struct Batch<'a> {
    pair: &'a ComparedPair,
    wrong: &'a WrongRows,
    rows: &'a [&'a WrongRow],
}

/// Only another comparison can tell whether the tables are equal afterwards.
pub fn repair(
    endpoints: &Endpoints,
    waiter: &mut dyn Waiter,
    repairs: &mut [Repair],
) -> Result<()> {
    let mut session = RepairSession { endpoints, waiter, pause: None };
    for Repair { pair, wrong, failure } in repairs {
        let rows = wrong.to_repair();
        let mut rest = rows.as_slice();
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = rest.iter().take(ROWS_PER_BATCH).take_while(|row| {
                bytes += row.bytes;
                bytes <= BYTES_PER_BATCH
            });
            let (rows, later) = rest.split_at(fits.count().max(1));
            rest = later;
            if let Err(error) = session.write(&Batch { pair, wrong, rows })? {
                *failure = Some(error);
                break;
            }
        }
    }
    session.end_pause();
    Ok(())
}

/// Whether no single transaction of a repair sees to all of the table's wrong rows.
pub fn is_repaired_in_parts(wrong: &WrongRows) -> bool {
    let bytes: usize = wrong.rows.iter().map(|row| row.bytes).sum();
    wrong.share < 1.0 || wrong.rows.len() > ROWS_PER_BATCH || bytes > BYTES_PER_BATCH
}

struct RepairSession<'a> {
    endpoints: &'a Endpoints,
    waiter: &'a mut dyn Waiter,
    pause: Option<RepairPause>,
}

struct RepairPause {
    stream: PausedStream,
    began: Instant,
    /// In the pause's snapshot.
    source: Connection,
    writer: Writer,
}

impl RepairSession<'_> {
    /// The inner error concerns only this batch.
    fn write(&mut self, batch: &Batch) -> Result<Result<()>> {
        let mut attempt = 1;
        loop {
            if self.pause.as_ref().is_some_and(|pause| pause.began.elapsed() > MAX_PAUSE) {
                self.end_pause();
            }
            let pause = match self.pause.take() {
                Some(pause) => pause,
                None => self.begin_pause()?,
            };
            let RepairPause { stream, source, writer, .. } = self.pause.insert(pause);
            let written = batch
                .read(source)
                .and_then(|rows| batch.write(&rows, stream, &self.endpoints.slot, writer));
            let Err(error) = written else { return Ok(Ok(())) };
            self.end_pause();
            match error.kind() {
                ErrorKind::Interrupted => return Err(error),
                ErrorKind::Transient if attempt < ATTEMPTS => attempt += 1,
                _ => return Ok(Err(error)),
            }
        }
    }

    fn begin_pause(&mut self) -> Result<RepairPause> {
        let mut source = self.endpoints.source.connect()?;
        let writer =
            Writer::connect_alone(&self.endpoints.target, source.default_client_encoding())?;
        let stream = PausedStream::at_new_snapshot(self.endpoints, &mut source, self.waiter)?;
        let began = Instant::now();
        stream.snapshot.import(&mut source)?;
        source.execute(SAVEPOINT)?;
        Ok(RepairPause { stream, began, source, writer })
    }

    fn end_pause(&mut self) {
        self.pause.take().map(|pause| pause.stream.release());
    }
}

impl Batch<'_> {
    /// The condition for the rows to read or to delete. `is_here` picks those of a table without a key.
    fn condition(&self, side: &Rows, is_here: impl Fn(WrongKind) -> bool) -> String {
        let key = &self.wrong.key;
        let hashes = sql::list(self.rows.iter().map(|row| row.key_hash));
        let is_identical = format!("{} = ANY ('{{{hashes}}}'::int8[])", side.key_hash(key));
        if !self.wrong.has_key {
            let rows = self.rows.iter().filter(|row| is_here(row.kind));
            return format!(
                "{} AND {is_identical}",
                side.is_at(rows.map(|row| row.version_id.as_str()))
            );
        }
        // The key's own equality lets the server use its index.
        format!(
            "({}) IN (SELECT {} FROM (SELECT pg_catalog.convert_from(pg_catalog.decode(hex, 'hex'), {})::json \
                 FROM pg_catalog.unnest({}) AS hex OFFSET 0) AS wanted (key)) AND {is_identical}",
            sql::list(key.iter().map(|&at| pair::column(&self.pair.table.columns[at].name))),
            sql::list(
                key.iter()
                    .enumerate()
                    .map(|(n, &at)| format!("(wanted.key->>{n})::{}", side.key_types[at]))
            ),
            literal(self.pair.encoding),
            sql::text_array(self.rows.iter().map(|row| &row.key))
        )
    }

    /// The source's rows, in text form.
    fn read(&self, source: &mut Connection) -> Result<pgmi_wire::Rows> {
        let side = &self.pair.source;
        let values =
            self.pair.table.columns.iter().map(|column| sql::printed(&pair::column(&column.name)));
        let mut replies = source.run(&side.reading(&format!(
            "COPY (SELECT {} FROM {} AND {}) TO STDOUT (FORMAT binary)",
            sql::list(values),
            side.from(),
            self.condition(side, |kind| kind != WrongKind::Extra),
        )))?;
        let mut rows = pgmi_wire::Rows::default();
        source.read_copy_rows(|row| {
            rows.push_copy_tuple(row);
            Ok(())
        })?;
        replies.extend(source.replies()?);
        pair::reply_of(&mut replies).map(|_| rows)
    }

    /// No lock is held while the rows cross the link.
    fn write(
        &self,
        rows: &pgmi_wire::Rows,
        stream: &PausedStream,
        slot: &str,
        writer: &mut Writer,
    ) -> Result<()> {
        let table = &self.pair.copy;
        let mapping = RelationMapping::new(self.pair.relation.clone(), table.clone())
            .map_err(|_| table.changed())?;
        writer.execute(&format!(
        "BEGIN; SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'; SET LOCAL idle_in_transaction_session_timeout = {}",
        stream.max_silence.as_millis()
    ))?;
        let key = self.wrong.has_key.then(|| self.wrong.key.clone());
        let mut replacement = Replacement::begin(&mapping, key, writer)?;
        not_valid::past_not_valid(writer, table, |writer| {
            replacement.stage(rows, writer)?;
            // The lock keeps out apply, also that of a transaction which the source has not yet committed.
            replacement.lock(writer)?;
            writer.with_catalog(|target| self.check_is_paused(stream, slot, target))?;
            let scope = self.find(&mapping, writer)?;
            replacement.compare(&scope, writer)?;
            replacement.write(true, writer)
        })?;
        writer.commit_copy()
    }

    fn check_is_paused(
        &self,
        stream: &PausedStream,
        slot: &str,
        target: &mut Transaction,
    ) -> Result<()> {
        if target.execute(&self.pair.target.is_unchanged())? != 1
            || !tables::streams_at(target, slot, self.pair.table.oid(), stream.snapshot.lsn)?
        {
            return Err(Error::concurrent_ddl("it was renamed or is being copied".into()));
        }
        if !stream.is_at(target)? {
            return Err(Error::transient("the stream went on before the rows were written"));
        }
        Ok(())
    }

    /// The condition for the target's wrong rows, by where they are.
    fn find(&self, mapping: &RelationMapping, writer: &mut Writer) -> Result<String> {
        let side = &self.pair.target;
        writer.plan_freely(&mapping.table)?;
        writer.prepare_with_settings(mapping, &ValueSetting::ALL)?;
        let version_ids: Vec<String> = writer.connection()?.column(&format!(
            "SELECT {} FROM {} AND {}",
            side.version_id,
            side.from(),
            self.condition(side, |kind| kind == WrongKind::Extra)
        ))?;
        // That query may have emptied the path, to print names as the source did.
        writer.execute(&format!("SELECT {}", settings::user_search_path(Scope::Transaction)))?;
        Ok(side.is_at(version_ids.iter().map(String::as_str)))
    }
}
