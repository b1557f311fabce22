//! Every size that the format bounds. `docs/format.md` lists the same figures.

/// A writer flushes once its buffered rows, over all relations, take this much as binary COPY.
pub const BATCH_BYTES: usize = 8 << 20;
/// The most rows in one batch.
pub const BATCH_ROWS: usize = 1 << 16;
/// A batch above this holds a huge row. It skips the codecs that a reader has to expand.
pub(crate) const TYPED_BATCH_BYTES: usize = 2 * BATCH_BYTES;

pub(crate) const FRAME_BYTES: usize = 1 << 20;
pub(crate) const MESSAGE_BYTES: usize = u32::MAX as usize;
pub(crate) const VALUE_BYTES: usize = 1 << 30;
pub(crate) const BLOCK_BYTES: usize = 1 << 20;
pub(crate) const GROUP_BYTES: usize = BLOCK_BYTES;
pub(crate) const COLUMNS: usize = 1664;
pub(crate) const BATCH_CELLS: usize = 1 << 22;
pub(crate) const CODEC_DEPTH: usize = 12;
/// What the typed codecs of one batch may expand to, intermediate results included.
pub(crate) const EXPANDED_BYTES: usize = 256 << 20;
