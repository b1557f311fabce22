//! Capturing and replaying DDL.

mod capture;
pub mod replay;
