//! `pgmi migrate`, and the other commands on a move.

mod data;
mod decision;
mod draw;
mod exclusions;
mod faults;
mod oracle;
mod plan;
pub mod rig;
mod roles;
pub mod whole;
