//! Writing rows into the target's tables. The stream and the first copy both end here.

mod copy_format;
mod equality;
mod key_range;
mod make_way;
mod misfit;
mod not_valid;
mod pipeline;
mod route;
mod row_lookup;
mod statements;
mod table;
pub mod warnings;
mod writer;

pub use misfit::Misfit;
pub use not_valid::NotValid;
pub use route::Route;
pub use statements::Kind;
pub use table::{Catalog, MemberKind, TargetTable};
pub use writer::Writer;
