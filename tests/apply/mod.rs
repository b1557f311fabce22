//! Applying the stream to the target.

mod columns;
mod conflicts;
mod conversions;
mod distance;
mod fast_paths;
mod identity;
mod keys;
mod load_order;
mod not_valid;
mod prefetch;
mod reloads;
mod sets;
mod settings;
mod shared_traffic;
mod streaming;
mod targets;
mod triggers;
mod upserts;
mod values;
