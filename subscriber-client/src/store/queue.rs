//! The rows of `pgmi.queue`: the changes that wait while their table is copied.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::query::Query;
use pgmi_core::model::sql::literal;
use pgmi_wire::{Cell, Lsn, Rows};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::pg::{Begin, Connection, Server, Transaction};

/// One reading takes no more rows, and none after this many bytes.
const MAX_ROWS: usize = 1000;
const MAX_BYTES: usize = 2 << 20;

/// A row's place among those of its table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub struct QueueKey {
    pub lsn: Lsn,
    /// It counts from 1, so the default key comes before every row.
    pub part: i32,
}

pub struct NewRow {
    pub table: SourceOid,
    pub key: QueueKey,
    pub last_lsn: Lsn,
    pub source_time: i64,
    pub begins_with_truncate: bool,
    pub frames: Vec<u8>,
}

impl NewRow {
    pub const STATEMENT: &'static str =
        "INSERT INTO pgmi.queue VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";

    /// In binary form.
    pub fn into_parameters(self, slot: &str) -> [Vec<u8>; 8] {
        [
            slot.into(),
            self.table.0.to_be_bytes().into(),
            self.key.lsn.0.to_be_bytes().into(),
            self.key.part.to_be_bytes().into(),
            self.last_lsn.0.to_be_bytes().into(),
            self.source_time.to_be_bytes().into(),
            vec![self.begins_with_truncate.into()],
            self.frames,
        ]
    }
}

/// Some of a table's rows, in order.
pub struct QueueBatch(Rows);

impl QueueBatch {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(&self) -> usize {
        self.0.copy_tuples().len()
    }

    /// Whether the limits of a reading may have left rows out.
    pub fn is_full(&self) -> bool {
        self.count() >= MAX_ROWS || self.bytes() >= MAX_BYTES
    }

    /// Each row's key and frames.
    pub fn iter(&self) -> impl Iterator<Item = Result<(QueueKey, &[u8])>> {
        self.0.iter().map(|row| match row.cells().collect::<Vec<_>>()[..] {
            [Cell::Value(lsn), Cell::Value(part), Cell::Value(frames)] => {
                let lsn = Lsn(u64::from_be_bytes(lsn.try_into().map_err(Error::unexpected)?));
                let part = i32::from_be_bytes(part.try_into().map_err(Error::unexpected)?);
                Ok((QueueKey { lsn, part }, frames))
            }
            _ => Err(Error::unexpected("a row of pgmi.queue lacks a column")),
        })
    }
}

pub fn read(
    target: &mut Connection,
    slot: &str,
    table: SourceOid,
    after: QueueKey,
) -> Result<QueueBatch> {
    // The statistics of a queue are seldom right, and a sort would read all of it each time.
    target.run(&format!(
        "SET LOCAL enable_sort = off; COPY (SELECT lsn, part, frames FROM ( \
             SELECT *, sum(octet_length(frames)) OVER (ORDER BY lsn, part) - octet_length(frames) AS before \
             FROM pgmi.queue WHERE slot = {} AND source_oid = {table} AND (lsn, part) > ('{}', {}) \
             ORDER BY lsn, part LIMIT {MAX_ROWS}) AS q \
         WHERE before < {MAX_BYTES} ORDER BY lsn, part) TO STDOUT (FORMAT binary)",
        literal(slot),
        after.lsn,
        after.part
    ))?;
    let mut rows = Rows::default();
    target.read_copy_rows(|row| {
        rows.push_copy_tuple(row);
        Ok(())
    })?;
    target.replies().map(|_| QueueBatch(rows))
}

/// Whether the row after this one goes on with the same transaction.
pub fn is_split_after(
    target: &mut Connection,
    slot: &str,
    table: SourceOid,
    key: QueueKey,
) -> Result<bool> {
    target.holds(bind!(
        "EXISTS (SELECT FROM pgmi.queue this JOIN pgmi.queue next USING (slot, source_oid) \
         WHERE slot = $1 AND source_oid = $2 AND this.lsn = $3 AND this.part = $4 \
         AND next.lsn = this.last_lsn AND next.part > this.part)",
        slot,
        table,
        key.lsn,
        key.part
    ))
}

/// The statement that removes the rows after one key, up to another. It is safe under any `search_path`.
pub fn removal(slot: &str, table: SourceOid, after: QueueKey, last: QueueKey) -> Query<'static> {
    bind!(
        "DELETE FROM pgmi.queue WHERE slot = $1 AND source_oid = $2 \
         AND (lsn, part) > ($3, $4) AND (lsn, part) <= ($5, $6)",
        slot,
        table,
        after.lsn,
        after.part,
        last.lsn,
        last.part
    )
}

/// The statement that removes the changes which a snapshot holds. It is safe under any `search_path`.
pub fn removal_before(slot: &str, tables: &[SourceOid], snapshot: Lsn) -> Query<'static> {
    bind!(
        "DELETE FROM pgmi.queue WHERE slot = $1 AND source_oid = ANY ($2) AND lsn < $3 AND last_lsn < $3",
        slot,
        tables,
        snapshot
    )
}

/// Removes all that comes before the table's last TRUNCATE, if that committed at `since` or later.
/// Returns whether it did.
pub fn skip_to_truncate(
    target: &mut Transaction,
    slot: &str,
    table: SourceOid,
    since: Lsn,
) -> Result<bool> {
    let last: Option<QueueKey> = target.select_one(bind!(
        "SELECT lsn, part FROM pgmi.queue WHERE slot = $1 AND source_oid = $2 AND lsn >= $3 \
         AND begins_with_truncate ORDER BY lsn DESC, part DESC LIMIT 1",
        slot,
        table,
        since
    ))?;
    let Some(QueueKey { lsn, part }) = last else { return Ok(false) };
    target.execute(removal(slot, table, QueueKey::default(), QueueKey { lsn, part: part - 1 }))?;
    Ok(true)
}

/// Those of these tables for which changes wait.
pub fn tables_in(
    target: &mut Connection,
    slot: &str,
    tables: &[SourceOid],
) -> Result<Vec<SourceOid>> {
    target.column(bind!(
        "SELECT wanted::int8 FROM unnest($2::oid[]) AS wanted, \
         LATERAL (SELECT FROM pgmi.queue WHERE slot = $1 AND source_oid = wanted LIMIT 1) AS q",
        slot,
        tables
    ))
}

/// Hands `take` the frames of each row that may have a commit at `lsn`.
pub fn for_each_around(
    target: &mut Connection,
    slot: &str,
    lsn: Lsn,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    /// The field count and the length before a row's one value.
    const VALUE_OFFSET: usize = 6;
    target.run(&format!(
        "COPY (SELECT frames FROM pgmi.queue WHERE slot = {} AND '{lsn}' BETWEEN lsn AND last_lsn) TO STDOUT (FORMAT binary)",
        literal(slot)
    ))?;
    target.read_copy_rows(|row| take(row.get(VALUE_OFFSET..).unwrap_or_default()))?;
    target.replies().map(drop).map_err(with_fix_for_damage)
}

/// What waits for one table.
#[derive(Clone, Copy, Deserialize)]
pub struct Backlog {
    pub bytes: u64,
    /// Of the oldest change. The time is the source's, in microseconds since 2000-01-01.
    pub lsn: Lsn,
    pub time: i64,
}

/// It reads every row of the queue, but not their frames.
pub fn backlogs(target: &mut Connection, slot: &str) -> Result<FxHashMap<SourceOid, Backlog>> {
    let found: Vec<(SourceOid, Backlog)> = target.column(bind!(
        "SELECT json_build_array(source_oid::int8, json_build_object('bytes', sum(octet_length(frames)), \
         'lsn', min(lsn), 'time', (extract(epoch FROM min(source_time) - '2000-01-01 00:00+00') * 1e6)::int8)) \
         FROM pgmi.queue WHERE slot = $1 GROUP BY source_oid",
        slot
    )).map_err(with_fix_for_damage)?;
    Ok(found.into_iter().collect())
}

const DAMAGE: [SqlState; 2] = [SqlState::DATA_CORRUPTED, SqlState::INDEX_CORRUPTED];

/// For an error from reading the queue. A copy that has no record of its progress begins again, and needs no old change.
pub fn with_fix_for_damage(error: Error) -> Error {
    if !error.is_any_of(&DAMAGE) {
        return error;
    }
    error
        .context("pgmi.queue is damaged")
        .with_hint("stop every pgmi run into this database, and on the target, run: TRUNCATE pgmi.queue, pgmi.table_sync, pgmi.copied_range;")
        .extend_hint("then run the command again; the unfinished copies begin anew, and nothing is lost")
}

/// For any error. The server names only the file that is damaged, so this reads the queue to see whether it is that.
pub fn explain_damage(error: Error, target: &Server) -> Error {
    const READ_ALL: &str = "SELECT sum(length(md5(frames))) FROM pgmi.queue; SET enable_seqscan = off; SET enable_sort = off; \
        SELECT count(*) FROM (SELECT FROM pgmi.queue ORDER BY slot, source_oid, lsn, part OFFSET 0) AS by_index";
    let is_of_queue = error.is_any_of(&DAMAGE)
        && target
            .connect()
            .and_then(|mut target| target.execute(READ_ALL))
            .is_err_and(|own| own.is_any_of(&DAMAGE));
    if is_of_queue { with_fix_for_damage(error) } else { error }
}

/// Gives the space of an empty queue back to the file system. Returns false if it has to be tried
/// again, because another session is using the table.
pub fn truncate_if_empty(target: &mut Connection) -> Result<bool> {
    const IS_EMPTY: &str = "NOT EXISTS (SELECT FROM pgmi.queue)";
    // Its two indexes have a page each when they are new.
    let has_space = "pg_total_relation_size('pgmi.queue') > 2 * current_setting('block_size')::int \
                     AND has_table_privilege('pgmi.queue', 'TRUNCATE')";
    if !target.holds(&format!("{has_space} AND {IS_EMPTY}"))? {
        return Ok(true);
    }
    let mut target = target.begin()?;
    match target.execute("SET LOCAL lock_timeout = '50ms'; LOCK pgmi.queue") {
        Err(error) if error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE) => return Ok(false),
        locked => locked?,
    };
    if target.holds(IS_EMPTY)? {
        target.execute("TRUNCATE pgmi.queue")?;
    }
    target.commit().map(|()| true)
}

/// Lets the changes of other tables take the space of those that were removed.
pub fn vacuum(target: &mut Connection) -> Result<()> {
    target.execute("VACUUM (SKIP_LOCKED) pgmi.queue").map(drop)
}
