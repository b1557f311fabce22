//! Writing rows into the target's tables. The stream and the first copy both end here.

mod copy_format;
mod key_range;
mod misfit;
mod pipeline;
mod route;
mod statements;
mod table;
mod writer;

pub use misfit::Misfit;
pub use route::Route;
pub use statements::Kind;
pub use table::{Catalog, TargetTable};
pub use writer::Writer;
