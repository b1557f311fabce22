//! The decisions and the SQL of pgmi's client. Nothing here has a connection, a thread or a command line, so its
//! tests need no server.
//!
//! Each module imports only from those before it: `model`, `tables`, `sql`, `plan`. The interface is not stable.
#![forbid(unsafe_code)]

pub mod model;
pub mod plan;
pub mod sql;
pub mod tables;
