//! Applying the stream to the target.

mod columns;
mod conflicts;
mod conversions;
mod fast_paths;
mod identity;
mod keys;
mod not_valid;
mod reloads;
mod sets;
mod settings;
mod streaming;
mod targets;
mod triggers;
mod upserts;
mod values;
