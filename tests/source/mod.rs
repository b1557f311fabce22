//! Other ways of reading the source.

mod managed;
mod pgoutput;
mod relay;
