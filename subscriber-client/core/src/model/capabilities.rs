//! What a server can do. This is the only file that compares versions of PostgreSQL.

use super::error::{Error, Result, Side};

const OLDEST_MAJOR: i32 = 14;

/// A connection computes this once, when it is opened.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Capabilities {
    major: MajorVersion,
    /// A publication can have a row filter, a column list and whole schemas.
    pub has_publication_filters: bool,
    /// A database can take its locale from another library than libc.
    pub has_locale_providers: bool,
    /// A unique index can treat NULLs as equal.
    pub has_nulls_not_distinct: bool,
    /// A superuser can grant the right to set a parameter.
    pub has_parameter_grants: bool,
    /// Schema `public` belongs to the database's owner, and not to the role that made the server.
    pub gives_public_schema_to_database_owner: bool,
    /// The right to SET ROLE is granted apart from membership.
    pub has_set_role_option: bool,
    /// A read-only transaction may not write to a large object.
    pub has_read_only_large_objects: bool,

    /// A logical slot can be read while the server is in recovery.
    pub decodes_on_standby: bool,
    /// Standbys can keep a logical slot in step.
    pub has_failover_slots: bool,
    pub has_infinite_intervals: bool,
    pub has_maintain_privilege: bool,
    pub has_transaction_timeout: bool,
    /// CREATE INDEX, REFRESH and other maintenance run the user's functions under a safe `search_path`.
    pub restricts_path_in_maintenance: bool,
    /// A publication can send stored generated columns, and must send those of a replica identity.
    pub publishes_generated_columns: bool,
    /// RETURNING can name the old row.
    pub has_returning_old: bool,
}

impl Capabilities {
    pub fn of(major: i32) -> Self {
        Self {
            major: MajorVersion(major),
            has_publication_filters: major >= 15,
            has_locale_providers: major >= 15,
            has_nulls_not_distinct: major >= 15,
            has_parameter_grants: major >= 15,
            gives_public_schema_to_database_owner: major >= 15,
            has_set_role_option: major >= 16,
            has_read_only_large_objects: major >= 16,

            decodes_on_standby: major >= 16,
            has_failover_slots: major >= 17,
            has_infinite_intervals: major >= 17,
            has_maintain_privilege: major >= 17,
            has_transaction_timeout: major >= 17,
            restricts_path_in_maintenance: major >= 17,
            publishes_generated_columns: major >= 18,
            has_returning_old: major >= 18,
        }
    }

    pub fn check_supported(self, side: Side) -> Result<()> {
        if self.major.0 >= OLDEST_MAJOR {
            return Ok(());
        }
        Err(Error::fatal(format!(
            "the {side} runs PostgreSQL {}; pgmi needs {OLDEST_MAJOR} or later",
            self.major
        )))
    }

    pub fn major(self) -> MajorVersion {
        self.major
    }

    /// Chooses among programs of these major versions. The server's own is the best, and an older pg_dump refuses the server.
    pub fn best_pg_dump<T>(self, found: impl IntoIterator<Item = (i32, T)>) -> Option<T> {
        let usable = found.into_iter().filter(|&(major, _)| major >= self.major.0);
        usable.min_by_key(|&(major, _)| major).map(|(_, program)| program)
    }

    pub fn is_of_version(self, major: i32) -> bool {
        self.major.0 == major
    }
}

/// It can be printed, for a message or the name of a package, but it cannot be ordered.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MajorVersion(i32);

impl std::fmt::Display for MajorVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pg_dump_is_of_the_servers_version_or_else_the_next_newer() {
        for (found, expected) in
            [(&[14, 17, 16, 15][..], Some(16)), (&[18, 14, 17], Some(17)), (&[15, 14], None)]
        {
            assert_eq!(
                Capabilities::of(16).best_pg_dump(found.iter().map(|&major| (major, major))),
                expected
            );
        }
    }

    #[test]
    fn a_server_that_is_too_old_is_refused_by_its_version() {
        assert!(Capabilities::of(14).check_supported(Side::Source).is_ok());
        let error = Capabilities::of(13).check_supported(Side::Target).unwrap_err();
        assert_eq!(error.to_string(), "the target runs PostgreSQL 13; pgmi needs 14 or later");
    }
}
