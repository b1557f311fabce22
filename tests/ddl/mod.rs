//! Capturing and replaying DDL.

mod capture;
mod drift;
mod outcome;
mod refreshes;
pub mod replay;
