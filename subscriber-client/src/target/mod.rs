//! Writing rows into the target's tables. The stream and the first copy both end here.

mod catalog;
mod changed_keys;
pub mod code;
mod conversion;
mod copy_format;
mod description;
mod distribution;
mod equality;
mod key_range;
mod make_way;
mod mapping;
mod not_valid;
mod pipeline;
mod rebuildable_indexes;
pub mod replacement;
mod row_lookup;
mod row_set;
mod set_lookups;
mod set_rules;
mod set_statements;
mod set_writer;
mod sharded_sets;
mod statements;
mod table;
mod upsert;
mod writer;

pub use catalog::{Catalog, TABLES_PER_STATEMENT, find_empty, read_names, read_old_rows_values};
pub use changed_keys::ChangedKeys;
pub use conversion::{Conversion, is_narrower};
pub use distribution::Distribution;
pub use key_range::integer;
pub use mapping::{OnMissing, RelationMapping, SchemaMismatch, spread};
pub use not_valid::NotValid;
pub use pipeline::{Expect, UnexpectedRows};
pub use rebuildable_indexes::RebuildableIndex;
pub use row_lookup::is_exact;
pub use row_set::{Place, RowSet};
#[cfg(test)]
pub use set_rules::OtherUnique;
pub use set_rules::{FindBy, SetRules};
pub use set_writer::FoundBy;
pub use statements::Kind;
pub use table::{MemberKind, TargetColumn, TargetTable};
pub use writer::{ChangedValue, Emptied, IdentityColumns, Writer, truncate_statements};
