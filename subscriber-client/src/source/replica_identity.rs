//! Which index is a table's replica identity, by the server's own rule.

macro_rules! is_identity_index {
    () => {
        "(indimmediate AND indisvalid AND (indisreplident AND relreplident = 'i' OR indisprimary AND relreplident = 'd'))"
    };
}

/// A condition on a row of `pg_index`, with its table's row of `pg_class` in scope.
pub const IS_IDENTITY_INDEX: &str = is_identity_index!();
/// A condition on a row `c` of `pg_class`, that an index is its replica identity.
pub const HAS_KEY: &str =
    concat!("EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND ", is_identity_index!(), ")");
