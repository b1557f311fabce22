//! Replacing wrong rows with the source's, while apply is paused at the snapshot that they are read in.
//!
//! The stream has gone on since they were found. So a key's rows are looked up again on both servers. In a
//! table without a key, a row is added or removed only if the stream has not touched it since.

use std::time::{Duration, Instant};

use super::narrow::{Kind, WrongRow, WrongRows};
use super::pair::{self, ComparedPair, Rows, SAVEPOINT};
use super::pause::{MAX_SILENCE, PausedStream, Waiter};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::sql::{self, ident, literal};
use crate::pg::citus;
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, CopyRead, Endpoints, Transaction};
use crate::store::tables;
use crate::target::Distribution;
use crate::target::TargetColumn;

const ROWS_PER_BATCH: usize = 1000;
const BYTES_PER_BATCH: usize = 4 << 20;
/// No batch begins later than this into a pause.
const MAX_PAUSE: Duration = Duration::from_millis(400);
/// A little over the default `deadlock_timeout`, after which autovacuum gives way.
const LOCK_TIMEOUT: &str = "1100ms";
const ATTEMPTS: u32 = 3;
const STAGING: &str = "pg_temp.pgmi_repair";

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
    let mut session = Session { endpoints, waiter, pause: None };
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
                failure.get_or_insert(error);
            }
        }
    }
    session.end_pause();
    Ok(())
}

struct Session<'a> {
    endpoints: &'a Endpoints,
    waiter: &'a mut dyn Waiter,
    pause: Option<Pause>,
}

struct Pause {
    stream: PausedStream,
    began: Instant,
    /// In the pause's snapshot.
    source: Connection,
    target: Connection,
}

impl Session<'_> {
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
            let Pause { stream, source, target, .. } = self.pause.insert(pause);
            let written = batch.read(source).and_then(|rows| {
                let mut target = target.begin()?;
                if batch.pair.copy.is_of_citus() {
                    target.run_all(citus::set_everywhere(
                        settings::for_workers().chain([("session_replication_role", "replica")]),
                    ))?;
                }
                batch.stage(&rows, &source.database_encoding(), &mut target)?;
                batch.lock(stream, &self.endpoints.slot, &mut target)?;
                batch.replace(&mut target)?;
                target.commit()
            });
            let Err(error) = written else { return Ok(Ok(())) };
            self.end_pause();
            match error.kind() {
                ErrorKind::Interrupted => return Err(error),
                ErrorKind::Transient if attempt < ATTEMPTS => attempt += 1,
                _ => return Ok(Err(error)),
            }
        }
    }

    fn begin_pause(&mut self) -> Result<Pause> {
        let (mut source, mut target) =
            (self.endpoints.source.connect()?, self.endpoints.target.connect()?);
        target.execute("SET session_replication_role = replica")?;
        let stream = PausedStream::at_new_snapshot(self.endpoints, &mut source, self.waiter)?;
        let began = Instant::now();
        stream.snapshot.import(&mut source)?;
        source.execute(SAVEPOINT)?;
        Ok(Pause { stream, began, source, target })
    }

    fn end_pause(&mut self) {
        self.pause.take().map(|pause| pause.stream.release());
    }
}

impl Batch<'_> {
    /// The condition for the rows to read or to delete. `is_here` picks those of a table without a key.
    fn condition(&self, side: &Rows, is_here: impl Fn(Kind) -> bool) -> String {
        let key = &self.wrong.key;
        let hashes = sql::list(self.rows.iter().map(|row| row.key_hash));
        let is_identical = format!("{} = ANY ('{{{hashes}}}'::int8[])", side.key_hash(key));
        if !self.wrong.has_key {
            let rows = self.rows.iter().filter(|row| is_here(row.kind));
            return format!(
                "{} AND {is_identical}",
                side.is_at(rows.map(|row| row.place.as_str()))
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

    /// The target's columns that get the source's values, and then those that only it has.
    fn columns(&self) -> (Vec<&TargetColumn>, Vec<&TargetColumn>) {
        let (table, copy) = (&self.pair.table, &self.pair.copy);
        let stored = copy.columns.iter().filter(|column| !copy.is_computed(&column.name));
        stored.partition(|column| table.columns.iter().any(|sent| sent.name == column.name))
    }

    /// The source's rows as text of COPY, each after the hash of its key.
    fn read(&self, source: &mut Connection) -> Result<Vec<u8>> {
        let side = &self.pair.source;
        let values = self.columns().0.into_iter().map(|column| pair::column(&column.name));
        let mut replies = source.run(&side.reading(&format!(
            "COPY (SELECT {} FROM {} AND {}) TO STDOUT (ENCODING {})",
            sql::list([side.key_hash(&self.wrong.key)].into_iter().chain(values)),
            side.from(),
            self.condition(side, |kind| kind != Kind::Extra),
            literal(source.database_encoding())
        )))?;
        let mut rows = Vec::new();
        loop {
            match source.read_copy(|row| rows.extend_from_slice(row))? {
                CopyRead::Message => {}
                CopyRead::Nothing => source.wait(false)?,
                CopyRead::End => break,
            }
        }
        replies.extend(source.replies()?);
        pair::reply_of(&mut replies).map(|_| rows)
    }

    /// Loads them into a temporary table, so that no lock is held while they cross the link.
    fn stage(&self, rows: &[u8], encoding: &str, target: &mut Transaction) -> Result<()> {
        let (sent, own) = self.columns();
        let columns = sent.iter().chain(&own).enumerate();
        let columns = columns.map(|(at, column)| format!(", c{at} {}", column.stored_type()));
        target.execute(&format!(
            "CREATE TEMPORARY TABLE {STAGING} (key_hash int8, had_row bool DEFAULT false{}) ON COMMIT DROP; \
             COPY {STAGING} (key_hash{}) FROM STDIN (ENCODING {})",
            sql::join(columns, ""),
            sql::join((0..sent.len()).map(|at| format!(", c{at}")), ""),
            literal(encoding)
        ))?;
        target.write_copy(rows)?;
        target.end_copy(false).map(drop)
    }

    /// The lock keeps out apply, also that of a transaction which the source has not yet committed.
    fn lock(&self, stream: &PausedStream, slot: &str, target: &mut Transaction) -> Result<()> {
        let is_unchanged = target.execute(&format!(
            "SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'; SET LOCAL idle_in_transaction_session_timeout = {}; \
             LOCK {} IN SHARE ROW EXCLUSIVE MODE; {}",
            MAX_SILENCE.as_millis(),
            self.pair.copy.own_rows(),
            self.pair.target.is_unchanged()
        ))? == 1;
        if !is_unchanged
            || !tables::streams_at(target, slot, self.pair.table.oid(), stream.snapshot.lsn)?
        {
            return Err(Error::concurrent_ddl("it was renamed or is being copied".into()));
        }
        if !stream.is_at(target)? {
            return Err(Error::transient("the stream went on before the rows were written"));
        }
        Ok(())
    }

    /// A row that was there keeps the values of the columns that only the target has.
    fn replace(&self, target: &mut Transaction) -> Result<()> {
        let (side, (sent, own)) = (&self.pair.target, self.columns());
        let user_path = format!("SELECT {}", settings::user_search_path(Scope::Transaction));
        let found = target.query(&format!(
            "{user_path}; SELECT coalesce(pg_catalog.json_agg(v), '[]') FROM (SELECT pg_catalog.json_build_array({}, {}) FROM {} AND {}) AS found (v)", side.place, side.row_hash(), side.from(), self.condition(side, |kind| kind == Kind::Extra) ))?;
        let found: Vec<(String, i64)> = found.json()?;
        let is_found = side.is_at(found.iter().map(|(place, _)| place.as_str()));
        let staged = |count: usize| sql::list((0..count).map(|at| format!("c{at}")));
        let insert = |columns: &[&TargetColumn], condition: &str| {
            let names = sql::list(columns.iter().map(|column| ident(&column.name)));
            let names = if columns.is_empty() {
                names
            } else {
                format!("({names}) OVERRIDING SYSTEM VALUE")
            };
            let (table, values) = (self.pair.copy.name.quoted(), staged(columns.len()));
            format!("INSERT INTO {table} {names} SELECT {values} FROM {STAGING} WHERE {condition}")
        };
        let mut statements = vec![user_path];
        if !own.is_empty() {
            let kept = own
                .iter()
                .zip(sent.len()..)
                .map(|(column, at)| format!("c{at} = {}", pair::column(&column.name)));
            statements.push(format!(
                "UPDATE {STAGING} AS staged SET had_row = true, {} FROM (SELECT {} AS \"pgmi key\", t.* FROM {} AND {is_found}) AS t \
                 WHERE staged.key_hash = t.\"pgmi key\"",
                sql::list(kept),
                side.key_hash(&self.wrong.key),
                side.from()
            ));
        }
        // Citus passes values to its workers as text.
        if !self.pair.copy.is_of_citus() {
            statements.push(settings::user_settings(Scope::Transaction));
        }
        let is_wrong =
            match self.pair.copy.distribution.as_ref().is_none_or(Distribution::has_one_copy) {
                true => is_found,
                false => has_hash_among(side, &sql::list(found.iter().map(|(_, hash)| hash))),
            };
        statements.push(format!("DELETE FROM {} AS t WHERE {is_wrong}", self.pair.copy.own_rows()));
        if !own.is_empty() {
            statements.push(insert(&[sent.as_slice(), &own].concat(), "had_row"));
        }
        statements.push(insert(&sent, "NOT had_row"));
        target.execute(&statements.join("; ")).map(drop)
    }
}

/// For a reference table, whose rows are in other places on each node: as many rows with each hash as are listed.
fn has_hash_among(side: &Rows, hashes: &str) -> String {
    format!(
        "t.ctid IN (SELECT place FROM (SELECT t.ctid AS place, {hash} AS hash, pg_catalog.row_number() OVER (PARTITION BY {hash}) AS n \
         FROM {} AND {hash} = ANY ('{{{hashes}}}'::int8[])) AS found \
         WHERE n <= pg_catalog.cardinality(pg_catalog.array_positions('{{{hashes}}}'::int8[], hash)))",
        side.from(),
        hash = side.row_hash()
    )
}
