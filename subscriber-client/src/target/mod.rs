//! Writing rows into the target's tables. The stream and the first copy both end here.

mod catalog;
mod copy_format;
mod equality;
mod key_range;
mod make_way;
mod mapping;
mod not_valid;
mod pipeline;
mod row_lookup;
mod statements;
mod table;
mod writer;

pub use catalog::{Catalog, TABLES_PER_STATEMENT, find_empty, read_names};
pub use mapping::{RelationMapping, SchemaMismatch};
pub use not_valid::NotValid;
pub use statements::Kind;
pub use table::{MemberKind, TargetColumn, TargetTable};
pub use writer::{IdentityColumns, Writer};
