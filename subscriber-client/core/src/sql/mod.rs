//! Building the statements that write a source table's changes to its target table.
//!
//! A `RelationMapping` pairs a relation of the stream with a `TargetTable`. `row_statements` builds the statements for
//! one row, and `set_statements` those for many rows, which arrive as arrays. `set_rules` says when sets are safe.
//! Values are always parameters. Each operator and function names its schema, since writers run under the user's
//! `search_path`.
//!
//! No plan rests on statistics. A writer's session has only nested loops and index scans. Rows with no unique key are
//! found first, by an index or by one scan, and then written by their `RowVersionId`.
//!
//! A set of dense integer keys is joined by hash over its span, since one scan of the span costs the target about half
//! of what a lookup for each key does. Sparse keys are looked up in their order.

mod access;
mod builder;
mod code;
mod collisions;
mod column_map;
mod conversion;
mod copy_format;
pub mod count_check;
pub mod equality;
#[cfg(test)]
pub mod fixtures;
mod floats;
pub mod key_range;
mod mapping;
mod merge;
mod probes;
mod row_lookup;
mod row_set;
mod row_statements;
mod row_version;
pub mod set_lookups;
mod set_rules;
mod set_statements;
mod statements;
mod table;
#[cfg(test)]
mod tests;
mod upsert;

pub use self::access::Access;
pub use self::code::{
    CODE_OF_TABLE, Code, NEW_CODE, Restriction, refusal_of_author, refusal_of_no_owner,
};
pub use self::collisions::{UniqueExpression, UniqueExpressions};
pub use self::conversion::{Conversion, is_narrower};
pub use self::copy_format::{
    ArrayBuilder, BINARY_HEADER, BINARY_TRAILER, all_columns, copy_data, put_binary, put_text_row,
};
pub use self::floats::with_floats_as_bits;
pub use self::mapping::{OnMissing, RelationMapping, SchemaMismatch, spread};
pub use self::merge::Merge;
pub use self::probes::ProbedTable;
pub use self::row_set::{CountCheck, RowSet, SetStatement};
pub use self::row_statements::{RowStatement, row_statement};
pub use self::row_version::RowVersionId;
pub use self::set_rules::{FindBy, OtherUnique, SetRules};
pub use self::set_statements::{SetWrite, Target};
pub use self::statements::{Parameter, Statement, TEXT_ARRAY_OID, TEXT_OID, values};
pub use self::table::{
    Index, IndexKey, Member, MemberKind, TargetColumn, TargetTable, Triggers, is_exact,
};
pub use self::upsert::{is_like_update, upsert_statement};
