//! End-to-end tests on real clusters, one folder for each feature. Those marked `ignore` are too slow for CI, and run
//! under `make test-slow`.

mod apply;
mod citus;
mod copy;
mod cutover;
mod ddl;
mod plugin;
mod preflight;
mod project;
mod random;
mod rights;
mod schema;
mod server;
mod source;
mod store;
mod subscription;
mod support;
mod tables;
mod verify;
