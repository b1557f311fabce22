//! The fix for a role that may not read a table.

use pgmi_core::model::capabilities::Capabilities;

/// An expression for the statements that let the current role read the row `c` of `pg_class`, and many others with it.
pub fn grant_to_read(source: Capabilities) -> &'static str {
    match source.has_role_to_read_all {
        true => "format('GRANT pg_read_all_data TO %I;', current_user)",
        false => {
            "format('GRANT USAGE ON SCHEMA %1$s TO %2$I; GRANT SELECT ON ALL TABLES IN SCHEMA %1$s TO %2$I; \
             GRANT SELECT ON ALL SEQUENCES IN SCHEMA %1$s TO %2$I;', c.relnamespace::regnamespace, current_user)"
        }
    }
}
