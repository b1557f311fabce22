//! Seeded traffic, DDL and faults.

mod crash_points;
mod differential;
mod differential_ddl;
mod differential_sets;
mod differential_target;
mod faults;
pub mod whole_migration;
