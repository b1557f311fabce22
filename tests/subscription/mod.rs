//! Running a subscription day to day.

mod causes_of_lag;
mod choices;
mod connections;
mod distance;
mod limits;
mod liveness;
mod memory;
mod operations;
mod outages;
mod server_limits;
mod skip;
mod soak;
mod topologies;
mod typing;
