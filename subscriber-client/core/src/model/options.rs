//! What a subscription was asked to do.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use pgmi_wire::Lsn;
use pgmi_wire::internal::Compression;
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::error::{Error, Result};
use super::exclusions::{ExcludedPatterns, Exclusions};
use super::name_map::NameMap;
use super::oid::SourceOid;
use super::sql::TableName;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnConflict {
    #[default]
    Stop,
    Skip,
    Overwrite,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Plugin {
    PgmiOutput,
    Pgoutput,
}

impl Plugin {
    pub const ALL: [Self; 2] = [Self::PgmiOutput, Self::Pgoutput];

    pub const fn name(self) -> &'static str {
        match self {
            Self::PgmiOutput => "pgmi_output",
            Self::Pgoutput => "pgoutput",
        }
    }
}

/// A publication that the stream names only from `lsn` on, or only up to it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PublicationLimit {
    pub name: String,
    pub lsn: Lsn,
}

#[derive(Debug, Clone, Copy)]
pub enum Until {
    Now,
    Lsn(Lsn),
}

/// What `--copy-schema` and `--ddl` leave out, and so what is no difference between the schemas.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SchemaOptions {
    pub no_owner: bool,
    pub no_acl: bool,
    /// The target is the server that a cutover has left.
    pub is_way_back: bool,
}

/// The choices of an earlier run that this one ends.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SwitchedOff {
    pub no_copy_schema: bool,
    pub no_ddl: bool,
    pub owner: bool,
    pub acl: bool,
}

/// A kind of data that a cutover leaves on the source only if the user says so.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeftBehind {
    LargeObjects,
    Unlogged,
    /// This is any table, row, column or kind of change that the publications leave out.
    Unpublished,
}

impl fmt::Display for LeftBehind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LargeObjects => "large-objects",
            Self::Unlogged => "unlogged",
            Self::Unpublished => "unpublished",
        })
    }
}

/// How the new server stood at the cutover. The subscription for the way back keeps this.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WayBack {
    /// The tables that were no part of the move. Any other is published once it is seen.
    pub left_out: Vec<SourceOid>,
    /// Those of them that the old server does not have, so that their rows do not stop a rollback.
    pub own_tables: Vec<SourceOid>,
    /// The differences between the schemas, which do not stop a rollback either.
    pub differences: BTreeSet<String>,
    /// The kinds of data that the cutover did not move. The old server's data of such a kind is not pgmi's to replace.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_behind: Vec<LeftBehind>,
}

/// A subscription that `pgmi migrate` has made. It keeps its own publication, and moves what the stream does not carry.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartOfMove {
    /// The move's name.
    pub slot: String,
    /// The target's database that has the move's row.
    pub home: String,
    /// pgmi has created this database, so it gives it all the properties of the source's.
    pub is_made: bool,
    pub leave_behind: Vec<LeftBehind>,
}

/// The target stores these, so that another command can stand in for the last `run`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SubscriptionOptions {
    pub publications: Vec<String>,
    pub no_copy: bool,
    pub copy_schema: bool,
    pub ddl: bool,
    pub schema: SchemaOptions,
    #[serde(skip_serializing_if = "NameMap::is_empty")]
    pub map: NameMap,
    /// Hash partitions on an enum go through their parent, since the labels have other OIDs on the
    /// target. It is decided once, because it changes which tables the subscription has.
    pub enum_hash_via_root: bool,
    pub on_conflict: OnConflict,
    /// `None` leaves it to each copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy_jobs: Option<usize>,
    pub no_read_ahead: bool,
    /// In bytes of the source's tables a second, for copies and comparisons.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_rate: Option<u64>,
    /// `None` leaves it to the slot, or to what the source can load.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Plugin>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub late_publications: Vec<PublicationLimit>,
    /// Those that a run has left out, and that still carry the backlog of the tables which it has kept.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub former_publications: Vec<PublicationLimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub way_back: Option<WayBack>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_of: Option<PartOfMove>,
    #[serde(skip_serializing_if = "Exclusions::is_empty")]
    pub exclusions: Exclusions,
    /// If there are any, they replace the `exclusions` once the source has been asked what they mean.
    #[serde(skip)]
    pub excluded_patterns: ExcludedPatterns,
    /// What the cutover that finished the subscription was allowed to leave. Release 0.2 did not ask.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_behind: Option<Vec<LeftBehind>>,
    #[serde(skip)]
    pub switched_off: SwitchedOff,
    /// Take the slot even if it is another target's.
    #[serde(skip)]
    pub adopts_slot: bool,
    /// The last `run` had no `--until` and has not said that it ended, so it may be waiting to retry.
    pub keeps_running: bool,
}

impl SubscriptionOptions {
    /// Whether pgmi makes the target's schema, or keeps it up to date.
    pub fn keeps_schema(&self) -> bool {
        self.copy_schema || self.ddl
    }

    /// Whether pgmi moves this kind of data beside the stream.
    pub fn moves(&self, kind: LeftBehind) -> bool {
        self.part_of.as_ref().is_some_and(|part| !part.leave_behind.contains(&kind))
    }

    /// Whether pgmi may replace all data of this kind, since the target is the server that the data came from.
    pub fn takes_back(&self, kind: LeftBehind) -> bool {
        self.moves(kind)
            && self.way_back.as_ref().is_some_and(|back| !back.left_behind.contains(&kind))
    }

    /// Whether pgmi has made the publication, and adds new tables to it.
    pub fn keeps_publication(&self) -> bool {
        self.way_back.is_some() || self.part_of.is_some()
    }

    /// Takes over what outlasts a run. `saved` is what an earlier one stored.
    pub fn inherit(&mut self, saved: Option<&Self>) -> Result<()> {
        if let Some(saved) = saved {
            let off = self.switched_off;
            self.copy_schema |= saved.copy_schema && !off.no_copy_schema;
            self.ddl |= saved.ddl && !off.no_ddl;
            self.schema.no_owner |= saved.schema.no_owner && !off.owner;
            self.schema.no_acl |= saved.schema.no_acl && !off.acl;
            self.schema.is_way_back = saved.schema.is_way_back;
            self.way_back = saved.way_back.clone();
            self.part_of = self.part_of.take().or(saved.part_of.clone());
            self.exclusions = saved.exclusions.clone();
            // The way back never copies the tables that were moved, and always those that are made later.
            self.no_copy &= self.way_back.is_none();
        }
        let makes_tables = self.copy_schema && !self.no_copy;
        self.enum_hash_via_root = saved.map_or(makes_tables, |saved| saved.enum_hash_via_root);
        if let Some(saved) = saved.filter(|_| self.map.is_empty()) {
            self.map = saved.map.clone();
        }
        self.check_map()
    }

    /// Both flags run the source's own SQL, in which names can stand anywhere, even in strings.
    pub fn check_map(&self) -> Result<()> {
        let (flag, fix) = match self {
            _ if self.map.is_empty() => return Ok(()),
            Self { copy_schema: true, .. } => (
                "--copy-schema",
                "create the tables yourself: restore pg_dump --schema-only into a scratch database, rename them there, \
                 and dump that into the target",
            ),
            Self { ddl: true, .. } => {
                ("--ddl", "run each migration on the target yourself, under its names")
            }
            _ => return Ok(()),
        };
        Err(Error::stop(
            format!(
                "{flag} cannot be combined with --map, since its statements have the source's names"
            ),
            format!(
                "leave out {flag}, or end an earlier run's with --no-{}, and {fix}",
                flag.trim_start_matches('-')
            ),
        ))
    }
}

#[derive(Debug, Clone)]
pub struct RunOptions {
    pub subscription: SubscriptionOptions,
    pub until: Option<Until>,
    /// `None` retries for good.
    pub retry_for: Option<Duration>,
    pub compression: Compression,
    pub budget: Budget,
    pub spool_dir: Option<PathBuf>,
}

/// How long a command that is meant to end keeps trying to reach a server.
pub const DEFAULT_RETRY: Duration = Duration::from_secs(30);

/// What the target's tables need the plugin to do. Changing them takes a new stream. The names are
/// the source's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StreamOptions {
    /// Their changes keep their place among all others, which replica triggers and rules can see.
    pub ordered_relations: BTreeSet<TableName>,
    pub text_relations: BTreeSet<TableName>,
    /// For pgoutput.
    pub is_all_text: bool,
    pub whole_until: Option<Lsn>,
}

/// One of the `StreamOptions` that a stream has turned out to lack.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum StreamOption {
    Ordered(TableName),
    Text(TableName),
    /// With the reason.
    AllText(String),
    /// Transactions are sent only at their commit, up to the one that ends here.
    WholeUntil(Lsn),
    /// The same up to this position, since the source has failed to stream one, with this message.
    WholeAfterFailure(Lsn, String),
    /// The stream has come to where its options no longer hold.
    PastLimit,
    /// A new stream with the same options frees what this one remembers of tables that are gone.
    Renewed,
    /// The same, so that the source forgets which tables it has taken for unpublished.
    RenewedForCopy,
}

impl StreamOptions {
    pub fn add(&mut self, option: StreamOption) {
        match option {
            StreamOption::Ordered(table) => drop(self.ordered_relations.insert(table)),
            StreamOption::Text(table) => drop(self.text_relations.insert(table)),
            StreamOption::AllText(_) => self.is_all_text = true,
            StreamOption::WholeUntil(lsn) | StreamOption::WholeAfterFailure(lsn, _) => {
                self.whole_until = Some(lsn)
            }
            StreamOption::PastLimit | StreamOption::Renewed | StreamOption::RenewedForCopy => {}
        }
    }
}

impl fmt::Display for StreamOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ordered(table) => {
                write!(f, "{table} has a replica trigger or rule, so order is kept")
            }
            Self::Text(table) => {
                write!(f, "{table} has other types on the target, so it goes as text")
            }
            Self::AllText(reason) => write!(f, "{reason}, so pgoutput sends all tables as text"),
            Self::WholeUntil(lsn) => write!(
                f,
                "the source cannot say which subtransactions of the commit before {lsn} rolled back, so that one is read with streaming off"
            ),
            Self::WholeAfterFailure(lsn, message) => {
                write!(
                    f,
                    "the source failed to decode ({message}), so it is read with streaming off up to {lsn}"
                )
            }
            Self::PastLimit => f.write_str("the stream's options change here"),
            Self::RenewedForCopy => f.write_str("this release of PostgreSQL may overlook a table that was published during a stream"),
Self::Renewed => {
                f.write_str("many of the tables that the stream has described are gone or altered")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_holds_until_a_run_switches_it_off_by_name() {
        let schema = SchemaOptions { no_owner: true, no_acl: true, is_way_back: false };
        let saved =
            SubscriptionOptions { schema, copy_schema: true, ddl: true, ..Default::default() };
        let none = SwitchedOff::default();
        for (switched_off, expected) in [
            (none, [true, true, true, true]),
            (SwitchedOff { no_copy_schema: true, ..none }, [false, true, true, true]),
            (SwitchedOff { no_ddl: true, ..none }, [true, false, true, true]),
            (SwitchedOff { owner: true, ..none }, [true, true, false, true]),
            (SwitchedOff { acl: true, ..none }, [true, true, true, false]),
        ] {
            let mut options = SubscriptionOptions { switched_off, ..Default::default() };
            options.inherit(Some(&saved)).unwrap();
            let SubscriptionOptions { copy_schema, ddl, schema, .. } = options;
            assert_eq!([copy_schema, ddl, schema.no_owner, schema.no_acl], expected);
        }
    }
}
