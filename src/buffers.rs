//! One open batch per published table, and the rules for when batches are flushed.
//! Nothing here calls the server, since flushing happens where the catalogs cannot be read.

use pgmi_wire::internal::{BATCH_BYTES, BatchBuilder, ColumnData, Encoder};
use pgmi_wire::{Operation, Relation};
use rustc_hash::FxHashMap;

/// Emptied builders keep their memory for the next batch, up to about this much in all.
const RETAINED_BYTES: usize = 2 * BATCH_BYTES;
const EMPTY_COLUMN_BYTES: usize = 256;

/// Where a table's rows go.
#[derive(Clone, Copy)]
pub struct Destination {
    pub relation_id: u32,
    lane: usize,
}

/// Changes in one lane keep their order.
#[derive(Default)]
struct Lane {
    builder: Option<BatchBuilder>,
    is_waiting: bool,
    max_bytes: usize,
}

pub struct Buffers {
    pub encoder: Encoder,
    ordered: bool,
    lanes: Vec<Lane>,
    lanes_by_name: FxHashMap<(String, String), usize>,
    lanes_by_oid: FxHashMap<u32, usize>,
    /// Lanes that may hold rows, oldest first.
    waiting: Vec<usize>,
    buffered_bytes: usize,
    retained_bytes: usize,
}

impl Buffers {
    pub fn new(encoder: Encoder, ordered: bool) -> Self {
        Self {
            encoder,
            ordered,
            lanes: Vec::new(),
            lanes_by_name: FxHashMap::default(),
            lanes_by_oid: FxHashMap::default(),
            waiting: Vec::new(),
            buffered_bytes: 0,
            retained_bytes: 0,
        }
    }

    /// Lanes go by name, so that a table stays in order with the one that it replaced.
    pub fn destination(&mut self, relation: &Relation) -> Destination {
        let name = (relation.schema.clone(), relation.name.clone());
        let lane = *self.lanes_by_name.entry(name).or_insert_with(|| {
            self.lanes.push(Lane::default());
            self.lanes.len() - 1
        });
        let was_renamed =
            self.lanes_by_oid.insert(relation.oid, lane).is_some_and(|old| old != lane);
        if was_renamed {
            self.flush();
        }
        Destination { relation_id: self.encoder.relation(relation), lane }
    }

    /// Adds the row for which `fill` pushes a cell to each column.
    #[inline]
    pub fn push_row(
        &mut self,
        (relation, destination): (&Relation, Destination),
        operation: Operation,
        owner: u32,
        fill: impl FnOnce(&mut [ColumnData]),
    ) {
        if self.ordered && self.waiting.first().is_some_and(|&lane| lane != destination.lane) {
            self.flush();
        }
        let lane = &mut self.lanes[destination.lane];
        if !std::mem::replace(&mut lane.is_waiting, true) {
            self.waiting.push(destination.lane);
        }
        let differs = |builder: &mut BatchBuilder| {
            builder.relation_id() != destination.relation_id || builder.operation() != operation
        };
        if let Some(mut previous) = lane.builder.take_if(differs) {
            self.buffered_bytes -= previous.bytes();
            self.encoder.batch(&mut previous);
        }
        let builder = lane
            .builder
            .get_or_insert_with(|| BatchBuilder::new(destination.relation_id, relation, operation));
        self.buffered_bytes += builder.push_row(owner, fill);
        if builder.is_full() || self.buffered_bytes >= BATCH_BYTES {
            self.flush();
        }
    }

    /// Queues every buffered row in the encoder.
    pub fn flush(&mut self) {
        for index in self.waiting.drain(..) {
            let lane = &mut self.lanes[index];
            lane.is_waiting = false;
            let Some(builder) = &mut lane.builder else { continue };
            let bytes = builder.bytes() + builder.width() * EMPTY_COLUMN_BYTES;
            self.retained_bytes += bytes.saturating_sub(lane.max_bytes);
            lane.max_bytes = lane.max_bytes.max(bytes);
            self.encoder.batch(builder);
        }
        self.buffered_bytes = 0;
        if self.retained_bytes > RETAINED_BYTES {
            self.lanes.fill_with(Lane::default);
            self.retained_bytes = 0;
        }
    }
}
