//! Running a subscription day to day.

mod choices;
mod connections;
mod distance;
mod limits;
mod liveness;
mod memory;
mod operations;
mod topologies;
