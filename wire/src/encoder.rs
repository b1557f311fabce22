use rustc_hash::FxHashMap;

use crate::builder::{BatchBuilder, MixedBuilder};
use crate::codec::Writer;
use crate::codec::block::{self, Compression, Compressor};
use crate::cursor::{Cursor, Put};
use crate::error::Result;
use crate::frame::write_frames;
use crate::limits::GROUP_BYTES;
use crate::message::kind;
use crate::{Change, Commit, Header, Relation, Truncate, batch, mixed};

/// Queues messages, and hands them out as frames.
pub struct Encoder {
    compressor: Compressor,
    queued: Vec<u8>,
    body: Vec<u8>,
    relation_ids: FxHashMap<Relation, u32>,
}

/// A buffer that one huge row grew past this is given back.
const RETAINED_BYTES: usize = 4 << 20;

impl Encoder {
    pub fn new(version: u32, compression: Compression, encoding: &str) -> Self {
        let mut encoder = Self {
            compressor: Compressor::new(compression, version),
            queued: Vec::new(),
            body: Vec::new(),
            relation_ids: FxHashMap::default(),
        };
        Header::write(version, encoding, &mut encoder.body);
        encoder.queue(kind::HEADER);
        encoder
    }

    /// The id of this shape, which is described the first time only. A description holds for the
    /// rest of the stream, even if the transaction around it aborts.
    pub fn relation(&mut self, relation: &Relation) -> u32 {
        if let Some(&id) = self.relation_ids.get(relation) {
            return id;
        }
        let id = self.relation_ids.len() as u32;
        self.body.put_uint(id.into());
        relation.write(&mut self.body);
        self.queue(kind::RELATION);
        self.relation_ids.insert(relation.clone(), id);
        id
    }

    /// Queues the builder's complete rows, if it has any, and empties it.
    pub fn batch(&mut self, builder: &mut BatchBuilder) {
        builder.discard_open_row();
        if builder.rows() > 0 {
            batch::write(builder, &mut self.compressor, &mut self.body);
            self.queue(builder.operation().message_kind());
        }
        builder.clear();
    }

    /// As `batch`. Only version 2 can hold interleaved operations.
    pub fn changes(&mut self, builder: &mut MixedBuilder) {
        builder.parts.iter_mut().flatten().for_each(BatchBuilder::discard_open_row);
        if builder.is_interleaved() {
            mixed::write(builder, &mut self.compressor, &mut self.body);
            self.queue(kind::MIXED);
        } else {
            for &(operation, _) in &builder.runs {
                builder.parts[operation as usize].iter_mut().for_each(|part| self.batch(part));
            }
        }
        builder.clear();
    }

    /// Queues a change from another stream, still compressed, under this stream's relation ids.
    pub fn forward(&mut self, change: &Change) -> Result<()> {
        let ids: Vec<u32> =
            change.relations().iter().map(|relation| self.relation(relation)).collect();
        if let Change::Truncate(truncate) = change {
            self.truncate(truncate.xid, truncate.restart_identity, &ids);
            return Ok(());
        }
        let mut message = Cursor(change.encoded());
        let (kind, mut body) = (message.byte()?, Cursor(message.bytes()?));
        body.id()?;
        ids.into_iter().for_each(|id| self.body.put_uint(id.into()));
        self.body.extend_from_slice(body.0);
        self.queue(kind);
        Ok(())
    }

    /// Compresses the queued messages together, which pays for those of many small transactions.
    /// It takes version 2, and must come at most once before each `drain_frames`.
    pub fn group(&mut self) {
        if self.compressor.method == Compression::None
            || self.queued.len() > GROUP_BYTES
            || self.queued.first() == Some(&kind::HEADER)
        {
            return;
        }
        self.body.put_count(self.queued.len());
        block::write(&self.queued, &mut Writer::new(&mut self.body, &mut self.compressor, false));
        self.queued.clear();
        self.queue(kind::GROUP);
    }

    pub fn version(&self) -> u32 {
        self.compressor.version
    }

    pub fn truncate(&mut self, xid: u32, restart_identity: bool, relation_ids: &[u32]) {
        Truncate::write(xid, restart_identity, relation_ids, &mut self.body);
        self.queue(kind::TRUNCATE);
    }

    pub fn commit(&mut self, commit: &Commit) {
        commit.write(&mut self.body);
        self.queue(if commit.streamed_xid.is_some() { kind::STREAM_COMMIT } else { kind::COMMIT });
    }

    pub fn stream_start(&mut self, xid: u32) {
        self.body.put_uint(xid.into());
        self.queue(kind::STREAM_START);
    }

    pub fn stream_stop(&mut self) {
        self.queue(kind::STREAM_STOP);
    }

    pub fn stream_abort(&mut self, xid: u32, subxid: u32) {
        self.body.put_uint(xid.into());
        self.body.put_uint(subxid.into());
        self.queue(kind::STREAM_ABORT);
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued.len()
    }

    pub fn drain_frames(&mut self, emit: impl FnMut(&[u8], bool)) {
        write_frames(&self.queued, emit);
        self.queued.clear();
        self.queued.shrink_to(RETAINED_BYTES);
    }

    fn queue(&mut self, kind: u8) {
        self.queued.push(kind);
        self.queued.put_bytes(&self.body);
        self.body.clear();
        self.body.shrink_to(RETAINED_BYTES);
    }
}
