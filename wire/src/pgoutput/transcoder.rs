//! pgoutput's messages in, frames out, batched by the same rules as in pgmi's own plugin.

use rustc_hash::{FxHashMap, FxHashSet};

use super::message::{Message, RowChange};
use super::tables::{ColumnType, Tables, TypeFacts};
use crate::buffers::Buffers;
use crate::column::ColumnData;
use crate::encoder::Encoder;
use crate::error::Error;
use crate::names::MARKER_PREFIX;
use crate::{Commit, Lsn, Operation};

/// What pgoutput's messages do not say, and the source has to be asked.
pub trait Source {
    type Error;

    /// One for each of these.
    fn types(&mut self, wanted: &[ColumnType]) -> Result<Vec<TypeFacts>, Self::Error>;

    /// Converts a name from the connection's encoding.
    fn to_utf8(&mut self, name: &[u8]) -> Result<String, Self::Error>;

    /// Those of a committed transaction's subtransactions that did not roll back. `None` if the source
    /// cannot tell.
    fn survivors(&mut self, xid: u32, subxids: Vec<u32>) -> Result<Option<Vec<u32>>, Self::Error>;
}

/// In which form pgoutput was asked for all values.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    Binary,
    Text,
}

/// Why the stream cannot go on. The frames that are queued still hold whole messages.
#[derive(Debug)]
pub enum Stop<E> {
    Malformed(Error),
    /// A value has no binary form that another server can read.
    NeedsText {
        schema: String,
        table: String,
        column: Option<String>,
    },
    /// The transaction that ends here can be read only with streaming off.
    NeedsWholeTransaction(Lsn),
    /// The next commit is at or past the limit.
    ReachedLimit,
    Source(E),
}

impl<E> From<Error> for Stop<E> {
    fn from(error: Error) -> Self {
        Self::Malformed(error)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Between,
    InTransaction,
    InBlock(u32),
}

pub struct Transcoder {
    buffers: Buffers,
    tables: Tables,
    limit: Option<Lsn>,
    place: Place,
    /// Whether the open block, or else the open transaction, has anything to send.
    has_output: bool,
    keeps_empty_transactions: bool,
    /// The open transactions of which a block was sent, each with its subtransactions that have changes
    /// and are not known to have rolled back.
    streamed: FxHashMap<u32, FxHashSet<u32>>,
    /// The last two messages, if they were descriptions. A partition's follows its root's.
    just_described: [Option<u32>; 2],
    queued_commits: usize,
    commit_time: i64,
}

impl Transcoder {
    /// `ordered` has the schemas and names of the tables whose changes keep their place among all others.
    pub fn new(
        encoder: Encoder,
        form: Form,
        ordered: impl IntoIterator<Item = (String, String)>,
        limit: Option<Lsn>,
    ) -> Self {
        Self {
            buffers: Buffers::new(encoder),
            tables: Tables::new(form, ordered.into_iter().collect()),
            limit,
            place: Place::Between,
            has_output: false,
            keeps_empty_transactions: false,
            streamed: FxHashMap::default(),
            just_described: [None; 2],
            queued_commits: 0,
            commit_time: 0,
        }
    }

    /// For a source that sends no logical messages. Any empty transaction may then be one of pgmi's markers.
    pub fn keep_empty_transactions(&mut self) {
        self.keeps_empty_transactions = true;
    }

    /// Takes one message. After an error, call only `drain`.
    pub fn push<S: Source>(
        &mut self,
        message: &[u8],
        source: &mut S,
    ) -> Result<(), Stop<S::Error>> {
        use Place::{Between, InBlock, InTransaction};
        let (message, owner) = Message::parse(message, self.block().is_some())?;
        let described = std::mem::take(&mut self.just_described);
        match (message, self.place) {
            (Message::Row(change), InTransaction | InBlock(_)) => {
                if let [Some(root), Some(partition)] = described
                    && root == change.table
                {
                    self.tables.note_partition(root, partition, self.block())?;
                }
                self.push_row(&change, owner)?;
            }
            (Message::Relation(description), InTransaction | InBlock(_)) => {
                self.tables.describe(&description, self.block(), source)?;
                self.just_described = [described[1], Some(description.oid)];
            }
            (Message::Truncate { tables, restart_identity }, InTransaction | InBlock(_)) => {
                self.truncate(&tables, restart_identity, owner)?;
            }
            (Message::Logical { is_transactional: true, prefix }, InTransaction | InBlock(_))
                if prefix == MARKER_PREFIX.as_bytes() =>
            {
                self.begin_output(self.block().unwrap_or(0));
            }
            (Message::Logical { .. } | Message::Unused, _) => self.just_described = described,
            (Message::Begin(lsn, time), Between) => {
                self.check_limit(lsn)?;
                (self.place, self.commit_time) = (InTransaction, time);
            }
            (Message::Commit(commit), InTransaction) => {
                if self.end_output() || self.keeps_empty_transactions {
                    self.commit(&commit);
                }
            }
            (Message::StreamStart(xid), Between) => self.place = InBlock(xid),
            (Message::StreamStop, InBlock(_)) => {
                if self.end_output() {
                    self.buffers.encoder.stream_stop();
                }
            }
            (Message::StreamCommit(xid, commit), Between) => {
                self.stream_commit(xid, commit, source)?
            }
            (Message::StreamAbort { xid, subxid }, Between) => self.stream_abort(xid, subxid),
            _ => return Err(Error::Corrupt("a pgoutput message is out of place").into()),
        }
        Ok(())
    }

    pub fn queued_bytes(&self) -> usize {
        self.buffers.encoder.queued_bytes()
    }

    pub fn has_queued_commit(&self) -> bool {
        self.queued_commits > 0
    }

    /// The source's clock at the last commit that it has announced.
    pub fn commit_time(&self) -> i64 {
        self.commit_time
    }

    /// Compresses the queued transactions together, if there are several. Call `drain` next.
    pub fn group(&mut self) {
        if self.queued_commits > 1 {
            self.buffers.encoder.group();
        }
    }

    /// Appends the frames of all that is queued, which is every commit so far.
    pub fn drain(&mut self, frames: &mut Vec<u8>) {
        self.queued_commits = 0;
        self.buffers.encoder.drain_frames(|frame, _| frames.extend_from_slice(frame));
    }

    fn block(&self) -> Option<u32> {
        if let Place::InBlock(xid) = self.place { Some(xid) } else { None }
    }

    fn check_limit<E>(&self, commit_lsn: Lsn) -> Result<(), Stop<E>> {
        if self.limit.is_some_and(|limit| commit_lsn >= limit) {
            Err(Stop::ReachedLimit)
        } else {
            Ok(())
        }
    }

    /// A block is announced only once it has something in it.
    fn begin_output(&mut self, owner: u32) {
        let had_output = std::mem::replace(&mut self.has_output, true);
        let Some(xid) = self.block() else { return };
        if !had_output {
            self.buffers.encoder.stream_start(xid);
            self.streamed.entry(xid).or_default();
        }
        if owner != xid {
            self.streamed.entry(xid).or_default().insert(owner);
        }
    }

    /// Returns whether the block or the transaction that ends had anything in it.
    fn end_output(&mut self) -> bool {
        self.place = Place::Between;
        self.buffers.flush();
        std::mem::take(&mut self.has_output)
    }

    fn push_row<E>(&mut self, change: &RowChange, owner: u32) -> Result<(), Stop<E>> {
        let block = self.block();
        let table = self.tables.get(change.table, block)?;
        if table.is_left_out {
            return Ok(());
        }
        table.check(change)?;
        let names_its_row = table.names_its_row(change)
            && (change.operation == Operation::Insert
                || !self.tables.has_short_partition(change.table));
        self.begin_output(owner);
        let (mut table, mut stand_in) = (self.tables.get(change.table, block)?, None);
        if !names_its_row {
            table = stand_in.insert(table.without_identity());
        }
        let (destination, relation) = (table.destination(&mut self.buffers), &table.relation);
        self.buffers.push_row((relation, destination), change.operation, owner, |columns| {
            let (new_columns, key_columns) =
                columns.split_at_mut(change.new.map_or(0, |new| new.columns));
            if let Some(new) = change.new {
                new_columns
                    .iter_mut()
                    .zip(new.cells())
                    .for_each(|(column, cell)| column.push_cell(cell));
            }
            let Some(old) = change.old else {
                return key_columns.iter_mut().for_each(ColumnData::push_unchanged);
            };
            let keys = old.cells().zip(&relation.columns).filter(|(_, column)| column.key);
            key_columns.iter_mut().zip(keys).for_each(|(column, (cell, _))| column.push_cell(cell));
        });
        Ok(())
    }

    fn truncate(
        &mut self,
        tables: &[u32],
        restart_identity: bool,
        owner: u32,
    ) -> Result<(), Error> {
        let (block, mut ids) = (self.block(), Vec::new());
        for &oid in tables {
            let table = self.tables.get(oid, block)?;
            if !table.is_left_out {
                ids.push(table.relation_id(&mut self.buffers));
            }
        }
        if !ids.is_empty() {
            self.begin_output(owner);
            self.buffers.flush();
            self.buffers.encoder.truncate(owner, restart_identity, &ids);
        }
        Ok(())
    }

    fn commit(&mut self, commit: &Commit) {
        self.buffers.encoder.commit(commit);
        self.queued_commits += 1;
        self.commit_time = commit.time;
    }

    /// The server can omit a subtransaction's abort, so it is asked about each one that had none.
    fn stream_commit<S: Source>(
        &mut self,
        xid: u32,
        mut commit: Commit,
        source: &mut S,
    ) -> Result<(), Stop<S::Error>> {
        self.check_limit(commit.lsn)?;
        self.tables.commit(xid);
        let Some(subxids) = self.streamed.remove(&xid) else { return Ok(()) };
        let mut subxids: Vec<u32> = subxids.into_iter().collect();
        if !subxids.is_empty() {
            let survivors = source.survivors(xid, subxids).map_err(Stop::Source)?;
            subxids = survivors.ok_or(Stop::NeedsWholeTransaction(commit.end_lsn))?;
        }
        commit.set_streamed(xid, subxids);
        self.commit(&commit);
        Ok(())
    }

    fn stream_abort(&mut self, xid: u32, subxid: u32) {
        let was_sent = if xid == subxid {
            self.tables.abort(xid);
            self.streamed.remove(&xid).is_some()
        } else {
            self.streamed.get_mut(&xid).is_some_and(|subxids| subxids.remove(&subxid))
        };
        if was_sent {
            self.buffers.encoder.stream_abort(xid, subxid);
        }
    }
}
