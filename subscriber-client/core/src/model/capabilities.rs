//! What a server can do. This is the only file that compares versions of PostgreSQL.

use super::error::{Error, Result, Side};

use super::older_sql;

const OLDEST_SOURCE: i32 = 10;
/// It is also the oldest pg_dump whose archive pgmi reads.
const OLDEST_TARGET: i32 = 14;
/// A later version may publish in ways that pgmi would misread, as 19 did for earlier releases.
const NEWEST_SOURCE: i32 = 19;

/// The settings of pgmi's sessions that not every version has, each with the version that brought it.
const NEWER_SETTINGS: [(&str, i32); 4] = [
    ("jit", 11),
    ("client_connection_check_interval", 14),
    ("idle_session_timeout", 14),
    ("transaction_timeout", 17),
];

/// A connection computes this once, when it is opened.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Capabilities {
    major: MajorVersion,
    /// If a table is published while a transaction that has written to it is open, pgoutput can leave out all its later
    /// changes until the stream ends. The minor releases of May 2025 have mended that.
    pub may_overlook_published_tables: bool,
    /// The stream has TRUNCATE.
    pub sends_truncate: bool,
    /// pgmi's event triggers can run there.
    pub captures_ddl: bool,
    /// A DO block can commit.
    pub commits_in_blocks: bool,

    /// A table can be WITH OIDS.
    pub has_oid_columns: bool,
    /// A float prints in the fewest digits that tell it from any other.
    pub prints_shortest_floats: bool,
    pub copies_slots: bool,

    /// A partitioned table can be in a publication, and can send its partitions' rows as its own.
    pub publishes_partitioned_tables: bool,
    /// A Unicode escape works in a database of any encoding.
    pub has_escapes_in_any_encoding: bool,

    pub can_be_target: bool,
    /// `pgmi_output` can be built for it. No pgrx for this version of Rust knows 19.
    pub has_plugin: bool,
    /// pgoutput has the options for binary values, messages, and transactions that are still open.
    pub has_pgoutput_options: bool,
    /// A condition on `ctid` reads only the blocks in its range.
    pub has_tid_range_scans: bool,
    /// The statistics show whether a slot has been read.
    pub has_slot_statistics: bool,
    /// There is the role `pg_read_all_data`.
    pub has_role_to_read_all: bool,
    pub replaces_triggers: bool,
    /// `pg_terminate_backend` can wait until the backend has gone.
    pub awaits_termination: bool,

    /// Every minor release takes several statements in one message, or none, on a replication connection.
    pub has_walsender_for_any_sql: bool,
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

    /// CREATE INDEX, REFRESH and other maintenance run the user's functions under a safe `search_path`.
    pub restricts_path_in_maintenance: bool,
    /// A publication can send stored generated columns, and must send those of a replica identity.
    pub publishes_generated_columns: bool,
    /// RETURNING can name the old row.
    pub has_returning_old: bool,

    /// A publication of all tables can leave some out.
    pub has_publication_exceptions: bool,
    /// `standard_conforming_strings` can be off.
    pub has_nonstandard_strings: bool,
}

impl Capabilities {
    /// Those of the latest minor release.
    pub fn of(major: i32) -> Self {
        Self::of_release(major, i32::MAX)
    }

    pub fn of_release(major: i32, minor: i32) -> Self {
        Self {
            may_overlook_published_tables: matches!(
                (major, minor),
                (..14, _) | (14, ..18) | (15, ..13) | (16, ..9) | (17, ..5)
            ),
            major: MajorVersion(major),
            sends_truncate: major >= 11,
            captures_ddl: major >= 11,
            commits_in_blocks: major >= 11,

            has_oid_columns: major < 12,
            prints_shortest_floats: major >= 12,
            copies_slots: major >= 12,

            publishes_partitioned_tables: major >= 13,
            has_escapes_in_any_encoding: major >= 13,

            can_be_target: major >= OLDEST_TARGET,
            has_plugin: (14..=18).contains(&major),
            has_pgoutput_options: major >= 14,
            has_tid_range_scans: major >= 14,
            has_slot_statistics: major >= 14,
            has_role_to_read_all: major >= 14,
            replaces_triggers: major >= 14,
            awaits_termination: major >= 14,

            has_walsender_for_any_sql: major >= 15,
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

            restricts_path_in_maintenance: major >= 17,
            publishes_generated_columns: major >= 18,
            has_returning_old: major >= 18,

            has_publication_exceptions: major >= 19,
            has_nonstandard_strings: major < 19,
        }
    }

    /// For SQL that is printed with no server at hand. It is that of any version which can be a target, unless one is named.
    pub fn of_named(major: Option<i32>) -> Result<Self> {
        let named = Self::of(major.unwrap_or(OLDEST_TARGET));
        named.check_supported(Side::Source).map(|()| named)
    }

    pub fn check_supported(self, side: Side) -> Result<()> {
        let runs = format!("the {side} runs PostgreSQL {}", self.major);
        let (cause, fix) = match side {
            Side::Target if self.major.0 < OLDEST_TARGET => (
                format!("{runs}, and pgmi writes only to {OLDEST_TARGET} or later"),
                "check that --source and --target are not swapped, or use a newer server as the target".to_owned(),
            ),
            Side::Source if self.major.0 < OLDEST_SOURCE => (
                format!("{runs}, and logical replication began with {OLDEST_SOURCE}"),
                format!("upgrade it to {OLDEST_SOURCE} or later with pg_upgrade, or move it with pg_dump"),
            ),
            Side::Source if self.major.0 > NEWEST_SOURCE => (
                format!("{runs}, and this release of pgmi knows the sources up to {NEWEST_SOURCE}"),
                "install a newer release of pgmi".to_owned(),
            ),
            _ => return Ok(()),
        };
        Err(Error::stop(cause, fix))
    }

    /// Fails unless this server, which is the source now, can become the target of a way back.
    pub fn check_takes_way_back(self) -> Result<()> {
        if self.can_be_target {
            return Ok(());
        }
        Err(Error::stop(
            format!(
                "the source runs PostgreSQL {}, and pgmi writes only to {OLDEST_TARGET} or later",
                self.major
            ),
            "cut over without --reverse, and test the application on the target before that",
        ))
    }

    pub fn has_setting(self, name: &str) -> bool {
        NEWER_SETTINGS.iter().all(|&(newer, since)| newer != name || self.major.0 >= since)
    }

    /// One of pgmi's catalog queries, in the words that this server knows.
    pub fn spell(self, text: &str) -> String {
        older_sql::spell(text, |since| self.major.0 < since)
    }

    pub fn major(self) -> MajorVersion {
        self.major
    }

    /// The versions whose pg_dump can read this server, and writes an archive that pgmi reads. The first is the best, since a
    /// newer one may write what the target cannot read.
    pub fn pg_dump_versions(self) -> impl Iterator<Item = i32> + Clone {
        self.major.0.max(OLDEST_TARGET)..=NEWEST_SOURCE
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
    fn pg_dump_is_of_the_servers_version_unless_that_is_too_old() {
        for (major, expected) in [(10, 14), (13, 14), (16, 16), (19, 19)] {
            assert!(Capabilities::of(major).pg_dump_versions().eq(expected..=19));
        }
    }

    #[test]
    fn a_server_is_refused_by_its_version_and_its_side() {
        for (major, side, refusal) in [
            (9, Side::Source, Some("began with 10")),
            (10, Side::Source, None),
            (19, Side::Source, None),
            (20, Side::Source, Some("knows the sources up to 19")),
            (13, Side::Target, Some("writes only to 14 or later")),
            (14, Side::Target, None),
            (20, Side::Target, None),
        ] {
            let error =
                Capabilities::of(major).check_supported(side).err().map(|error| error.to_string());
            assert_eq!(error.is_some(), refusal.is_some(), "{major} as the {side}");
            assert!(error.unwrap_or_default().contains(refusal.unwrap_or_default()));
        }
    }
}
