//! Puts the changes to tables that are being copied into the queue, still compressed.
//!
//! A row of the queue holds one table's changes from the transactions of one commit on the target, or a
//! part of them. It is a stream of its own, so any row can be read or removed without the others.

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_wire::internal::{Compression, Encoder};
use pgmi_wire::{Change, Commit, FORMAT_VERSION, Lsn};
use rustc_hash::FxHashMap;

use super::relation_map::RelationMap;
use super::transaction::SourceTransaction;
use crate::store::queue::{NewRow, QueueKey};
use crate::target::Writer;

/// A row takes no more changes past this.
const ROW_BYTES: usize = 512 << 10;

struct OpenRow {
    row: NewRow,
    encoder: Encoder,
    /// The transaction of its last change.
    commit: Commit,
}

struct Enqueuer<'a> {
    slot: &'a str,
    writer: &'a mut Writer,
    open: FxHashMap<SourceOid, OpenRow>,
    bytes: usize,
    /// All rows are written once they take this much.
    max_bytes: usize,
    parts: i32,
}

/// Call it in the target transaction that moves the position past these transactions.
pub fn enqueue(
    transactions: &[SourceTransaction],
    relations: &RelationMap,
    slot: &str,
    max_bytes: usize,
    writer: &mut Writer,
) -> Result<()> {
    if !relations.has_syncing() {
        return Ok(());
    }
    let mut enqueuer =
        Enqueuer { slot, writer, open: FxHashMap::default(), bytes: 0, max_bytes, parts: 0 };
    for SourceTransaction { commit, spool } in transactions {
        if !spool.relations().any(|relation| relations.is_syncing(relation)) {
            continue;
        }
        for change in spool.changes() {
            enqueuer.add(&change?, commit, relations)?;
        }
    }
    enqueuer.write_all()
}

impl Enqueuer<'_> {
    fn add(&mut self, change: &Change, commit: &Commit, relations: &RelationMap) -> Result<()> {
        let truncate = if let Change::Truncate(truncate) = change { Some(truncate) } else { None };
        if truncate.is_some_and(|truncate| !commit.keeps(truncate.xid)) {
            return Ok(());
        }
        for relation in change.relations().iter().filter(|relation| relations.is_syncing(relation))
        {
            let table = SourceOid(relation.oid);
            if truncate.is_some() {
                self.write(table)?;
            }
            let open = self.open.entry(table).or_insert_with(|| {
                self.parts += 1;
                OpenRow::new(table, QueueKey { lsn: commit.lsn, part: self.parts }, commit)
            });
            let before = open.encoder.queued_bytes();
            if open.commit.lsn != commit.lsn {
                open.encoder.commit(&std::mem::replace(&mut open.commit, commit.clone()));
            }
            if let Some(truncate) = truncate {
                let id = open.encoder.relation(relation);
                open.encoder.truncate(truncate.xid, truncate.restart_identity, &[id]);
                open.row.begins_with_truncate = true;
            } else {
                open.encoder.forward(change)?;
            }
            self.bytes += open.encoder.queued_bytes() - before;
            if open.encoder.queued_bytes() >= ROW_BYTES {
                self.write(table)?;
            }
        }
        if self.bytes >= self.max_bytes { self.write_all() } else { Ok(()) }
    }

    fn write(&mut self, table: SourceOid) -> Result<()> {
        let Some(open) = self.open.remove(&table) else { return Ok(()) };
        self.bytes -= open.encoder.queued_bytes();
        self.writer.queue_binary(NewRow::STATEMENT, &open.finish().into_parameters(self.slot))
    }

    fn write_all(&mut self) -> Result<()> {
        let tables: Vec<SourceOid> = self.open.keys().copied().collect();
        tables.into_iter().try_for_each(|table| self.write(table))
    }
}

impl OpenRow {
    fn new(table: SourceOid, key: QueueKey, commit: &Commit) -> Self {
        // The subscription's source says what the encoding is.
        let mut encoder = Encoder::new(FORMAT_VERSION, Compression::default(), "");
        let mut frames = Vec::new();
        encoder.drain_frames(|frame, _| frames.extend_from_slice(frame));
        let row = NewRow {
            table,
            key,
            last_lsn: Lsn::default(),
            source_time: commit.time,
            begins_with_truncate: false,
            frames,
        };
        Self { row, encoder, commit: commit.clone() }
    }

    fn finish(self) -> NewRow {
        let Self { mut row, mut encoder, commit } = self;
        encoder.commit(&commit);
        row.last_lsn = commit.lsn;
        if row.last_lsn != row.key.lsn {
            encoder.group();
        }
        encoder.drain_frames(|frame, _| row.frames.extend_from_slice(frame));
        row
    }
}
