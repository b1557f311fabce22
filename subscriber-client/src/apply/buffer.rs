//! Sorts the stream's messages into transactions.

use pgmi_core::model::error::Result;
use pgmi_core::tables::TableSet;
use pgmi_wire::{Change, Commit, Decoder, Message};
use rustc_hash::FxHashMap;

use super::descriptions::Descriptions;
use super::spool::{Spool, SpoolDir};
use super::transaction::SourceTransaction;

/// A streamed transaction's xid, or `None` for the one that is being sent whole.
pub type Owner = Option<u32>;

#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for each commit")]
pub enum StreamEvent {
    Change(Owner, Change),
    Abort { xid: u32, subxid: u32 },
    Commit(SourceTransaction),
}

pub struct TransactionBuffer {
    decoder: Decoder,
    dir: SpoolDir,
    block: Owner,
    open: FxHashMap<Owner, Spool>,
    descriptions: Descriptions,
}

impl TransactionBuffer {
    pub fn new(dir: SpoolDir) -> Self {
        Self {
            decoder: Decoder::with_mixed_batches(),
            dir,
            block: None,
            open: FxHashMap::default(),
            descriptions: Descriptions::default(),
        }
    }

    pub fn push(&mut self, frames: &[u8]) {
        self.decoder.push(frames);
    }

    pub fn spool(&self, owner: Owner) -> Option<&Spool> {
        self.open.get(&owner)
    }

    /// Whether a new stream would free much memory, and no open transaction would have to be sent again.
    pub fn is_due_for_new_stream(&mut self, tables: &TableSet) -> bool {
        self.open.is_empty() && self.descriptions.is_mostly_outdated(tables)
    }

    /// The next thing that matters, from the bytes pushed so far. A change is already spooled.
    pub fn next(&mut self) -> Result<Option<StreamEvent>> {
        while let Some(message) = self.decoder.next_message()? {
            match message {
                Message::StreamStart { xid } => self.block = Some(xid),
                Message::StreamStop => self.block = None,
                Message::Relation(relation) => self.descriptions.add(&relation),
                Message::Change(change) => {
                    let spool =
                        self.open.entry(self.block).or_insert_with(|| Spool::new(&self.dir));
                    spool.push(change.clone(), &self.decoder)?;
                    return Ok(Some(StreamEvent::Change(self.block, change)));
                }
                Message::StreamAbort { xid, subxid } => {
                    if xid == subxid {
                        self.open.remove(&Some(xid));
                    }
                    return Ok(Some(StreamEvent::Abort { xid, subxid }));
                }
                Message::Commit(commit) => {
                    return Ok(Some(StreamEvent::Commit(self.close(commit))));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn close(&mut self, commit: Commit) -> SourceTransaction {
        let spool = self.open.remove(&commit.streamed_xid).unwrap_or_else(|| Spool::new(&self.dir));
        SourceTransaction { commit, spool }
    }
}
