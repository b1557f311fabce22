//! Writing rows into the target's tables. The stream and the first copy both end here.

mod copy_format;
mod key_range;
mod route;
mod statements;
mod table;
mod writer;

pub use route::{Misfit, Route};
pub use statements::Kind;
pub use table::{Catalog, TargetTable};
pub use writer::Writer;
