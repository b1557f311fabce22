//! Comparing and repairing rows.

mod comparison;
mod repair;
