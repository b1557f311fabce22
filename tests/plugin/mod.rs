//! The plugin, and the stream that it writes.

mod backlog;
mod batches;
mod historic_shapes;
mod interface;
