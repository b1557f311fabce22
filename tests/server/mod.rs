//! `pgmi migrate`, and the other commands on a move.

mod data;
mod decision;
mod exclusions;
mod faults;
mod oracle;
mod plan;
mod rig;
mod roles;
mod whole;
