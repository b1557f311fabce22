//! Other ways of reading the source.

mod managed;
mod newest;
mod old;
mod pgoutput;
mod relay;
