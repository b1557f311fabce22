//! The project itself: its layout, its manual, its build and its benchmark.

mod benchmark;
mod guides;
mod imports;
mod manual;
mod setup;
