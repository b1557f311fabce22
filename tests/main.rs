//! End-to-end tests on real clusters, one file a topic. Those marked `ignore` are too slow for CI,
//! and run under `make test-slow`.

mod support;

mod backlog;
mod batches;
mod benchmark;
mod check;
mod columns;
mod conflicts;
mod connections;
mod copy_indexes;
mod crash_points;
mod cutover;
mod differential;
mod differential_sets;
mod drift;
mod fast_paths;
mod faults;
mod first_copy;
mod gaps;
mod historic_shapes;
mod identity;
mod imports;
mod keys;
mod limits;
mod liveness;
mod memory;
mod missed_rows;
mod not_valid;
mod operations;
mod plugin;
mod publications;
mod release;
mod reloads;
mod renames;
mod schema_copy;
mod sets;
mod settings;
mod state_versions;
mod streaming;
mod table_changes;
mod targets;
mod topologies;
mod values;
mod verify;
mod warnings;
