//! One open batch per published table, and the rules for when batches are flushed.
//! The plugin and the reader of pgoutput both use them.

use rustc_hash::FxHashMap;

use crate::builder::MixedBuilder;
use crate::column::ColumnData;
use crate::encoder::Encoder;
use crate::limits::BATCH_BYTES;
use crate::{Operation, Relation};

/// Emptied builders keep their memory for the next batch, up to about this much in all.
const RETAINED_BYTES: usize = 2 * BATCH_BYTES;
const EMPTY_COLUMN_BYTES: usize = 256;
/// This many rows of one operation in a row are a bulk change, which gets batches of its own.
const BULK_ROWS: usize = 1024;

/// Where a table's rows go.
#[derive(Clone, Copy)]
pub struct Destination {
    pub relation_id: u32,
    lane: usize,
    keeps_order: bool,
}

/// Changes in one lane keep their order.
#[derive(Default)]
struct Lane {
    builder: Option<MixedBuilder>,
    is_waiting: bool,
    /// By operation.
    max_bytes: [usize; 3],
}

impl Lane {
    /// Queues its rows in the encoder. Returns how much more memory it now keeps than it did.
    fn emit(&mut self, encoder: &mut Encoder) -> usize {
        let Some(builder) = &mut self.builder else { return 0 };
        let mut growth = 0;
        for ((width, bytes), max_bytes) in builder.part_sizes().into_iter().zip(&mut self.max_bytes)
        {
            let bytes = bytes + width * EMPTY_COLUMN_BYTES;
            growth += bytes.saturating_sub(*max_bytes);
            *max_bytes = bytes.max(*max_bytes);
        }
        encoder.changes(builder);
        growth
    }
}

pub struct Buffers {
    pub encoder: Encoder,
    /// Whether the last row was of a table that keeps its order among all others.
    last_keeps_order: bool,
    lanes: Vec<Lane>,
    lanes_by_name: FxHashMap<(String, String), usize>,
    lanes_by_oid: FxHashMap<u32, usize>,
    /// Lanes that may hold rows, oldest first.
    waiting: Vec<usize>,
    buffered_bytes: usize,
    retained_bytes: usize,
}

impl Buffers {
    pub fn new(encoder: Encoder) -> Self {
        Self {
            encoder,
            last_keeps_order: false,
            lanes: Vec::new(),
            lanes_by_name: FxHashMap::default(),
            lanes_by_oid: FxHashMap::default(),
            waiting: Vec::new(),
            buffered_bytes: 0,
            retained_bytes: 0,
        }
    }

    /// Lanes go by name, so that a table stays in order with the one that it replaced.
    pub fn destination(&mut self, relation: &Relation, keeps_order: bool) -> Destination {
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
        Destination { relation_id: self.encoder.relation(relation), lane, keeps_order }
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
        let follows_ordered =
            std::mem::replace(&mut self.last_keeps_order, destination.keeps_order);
        if (follows_ordered || destination.keeps_order) && self.waiting != [destination.lane] {
            self.flush();
        }
        let lane = &mut self.lanes[destination.lane];
        if !std::mem::replace(&mut lane.is_waiting, true) {
            self.waiting.push(destination.lane);
        }
        if let Some(builder) = &mut lane.builder {
            let is_of_other_relation = builder.relation_id() != destination.relation_id;
            let ends_batch = builder.last_run().is_some_and(|(last, rows)| {
                if last == operation {
                    rows == BULK_ROWS && builder.rows() > rows
                } else {
                    rows >= BULK_ROWS || self.encoder.version() == 1
                }
            });
            if is_of_other_relation || ends_batch {
                self.buffered_bytes -= builder.bytes();
                self.retained_bytes += lane.emit(&mut self.encoder);
            }
            lane.builder.take_if(|_| is_of_other_relation);
        }
        let builder =
            lane.builder.get_or_insert_with(|| MixedBuilder::new(destination.relation_id));
        self.buffered_bytes += builder.push_row(relation, operation, owner, fill);
        if builder.is_full()
            || self.buffered_bytes >= BATCH_BYTES
            || self.retained_bytes > RETAINED_BYTES
        {
            self.flush();
        }
    }

    /// Queues every buffered row in the encoder.
    pub fn flush(&mut self) {
        for index in self.waiting.drain(..) {
            let lane = &mut self.lanes[index];
            lane.is_waiting = false;
            self.retained_bytes += lane.emit(&mut self.encoder);
        }
        self.buffered_bytes = 0;
        if self.retained_bytes > RETAINED_BYTES {
            self.lanes.fill_with(Lane::default);
            self.retained_bytes = 0;
        }
    }
}
