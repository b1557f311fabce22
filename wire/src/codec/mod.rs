//! Column codecs. Each file holds one codec's writer, its reader and the test for whether it pays.

mod affix;
mod array;
pub(crate) mod block;
pub(crate) mod bytes;
mod decimal;
mod dictionary;
mod front;
mod hex;
pub(crate) mod ints;
mod lanes;
pub(crate) mod list;
mod numeric;
mod padded;
mod pco;
pub(crate) mod related;
mod shared;

pub(crate) use self::shared::{Reader, Writer};
