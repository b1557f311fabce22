//! The cutover, and the way back.

mod cutover_faults;
mod fence;
mod hooks;
mod leftovers;
mod modes;
mod readiness;
mod reverse;
mod roles_and_settings;
