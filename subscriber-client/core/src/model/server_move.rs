//! A move: the databases that `pgmi migrate` moves together, each by a subscription of its own.

use serde::{Deserialize, Serialize};

use super::exclusions::ExcludedPatterns;
use super::options::{LeftBehind, PartOfMove, SchemaOptions, SubscriptionOptions, SwitchedOff};
use super::pattern::NamePattern;
use super::role_changes::MadeRoles;
use super::server_difference::Accepted;

/// The databases that managed services make for themselves.
const OF_SERVICES: [&str; 8] = [
    "rdsadmin",
    "cloudsqladmin",
    "alloydbadmin",
    "alloydbmetadata",
    "azure_maintenance",
    "azure_sys",
    "_aiven",
    "_supabase",
];

/// What a move remembers of its flags.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MoveOptions {
    pub all_databases: bool,
    pub excluded_databases: Vec<NamePattern>,
    pub excluded: ExcludedPatterns,
    pub accepted: Accepted,
    pub leave_behind: Vec<LeftBehind>,
    /// `None` is yes, unless an earlier run has said no.
    pub ddl: Option<bool>,
    pub schema: SchemaOptions,
}

impl MoveOptions {
    /// Takes in the flags of a later run. A list of patterns that it gives replaces the earlier one.
    pub fn update(&mut self, given: &Self) {
        self.all_databases |= given.all_databases;
        if !given.excluded_databases.is_empty() {
            self.excluded_databases = given.excluded_databases.clone();
        }
        if !given.excluded.is_empty() {
            self.excluded = given.excluded.clone();
        }
        self.accepted.add(&given.accepted);
        self.add_left_behind(&given.leave_behind);
        self.ddl = given.ddl.or(self.ddl);
        self.schema.no_owner |= given.schema.no_owner;
        self.schema.no_acl |= given.schema.no_acl;
    }

    pub fn add_left_behind(&mut self, kinds: &[LeftBehind]) {
        self.leave_behind.retain(|kind| !kinds.contains(kind));
        self.leave_behind.extend(kinds);
    }
}

/// A database as its server's catalog has it.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct DatabaseEntry {
    pub oid: u32,
    pub name: String,
    pub is_template: bool,
    pub allows_connections: bool,
    /// What follows its name in CREATE DATABASE.
    pub creation: String,
    pub tablespace: String,
}

/// Why a database of the source does not move.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Omission {
    NotAsked,
    Excluded,
    OfService,
    /// CREATE DATABASE fails while anybody is connected to its template, as pgmi would be.
    Template,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MovedDatabase {
    /// On the source.
    pub oid: u32,
    pub name: String,
    pub target_name: String,
    pub slot: String,
    /// The target lacked it.
    pub is_made: bool,
    /// Its subscription is the one that a cutover has set up.
    pub is_way_back: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveOutcome {
    /// A cutover has made the target the primary, behind a fence or with none.
    Finished,
    Complete,
    /// `pgmi drop` is removing it.
    Dropped,
}

/// A row of `pgmi.move`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MoveRow {
    pub slot: String,
    /// This alone decides which server is the primary, for all the databases.
    pub outcome: Option<MoveOutcome>,
    pub system_id: String,
    /// The databases that the connection strings named. The target's has this row, and the source's that of the way back.
    pub source_home: String,
    pub target_home: String,
    pub options: MoveOptions,
    pub databases: Vec<MovedDatabase>,
    pub roles: MadeRoles,
    /// Those of them that the source had dropped by the cutover, until they are dropped here too.
    pub dropped_roles: Vec<String>,
    /// Only a way back has these two: what the new server had that was no part of the move.
    pub foreign_databases: Vec<u32>,
    pub foreign_roles: Vec<String>,
}

impl MoveRow {
    /// `None` if it is to move.
    pub fn omission(&self, database: &DatabaseEntry) -> Option<Omission> {
        let MoveOptions { all_databases, excluded_databases, .. } = &self.options;
        let name = &database.name;
        match () {
            () if !all_databases => (*name != self.source_home).then_some(Omission::NotAsked),
            () if self.foreign_databases.contains(&database.oid) => Some(Omission::NotAsked),
            () if excluded_databases.iter().any(|own| own.allows(0, name)) => {
                Some(Omission::Excluded)
            }
            () if OF_SERVICES.contains(&name.as_str()) => Some(Omission::OfService),
            () => database.is_template.then_some(Omission::Template),
        }
    }

    pub fn has(&self, database: &DatabaseEntry) -> bool {
        self.databases.iter().any(|own| own.oid == database.oid)
    }

    /// Those of the source's databases that are to move, and are no part of the move yet.
    pub fn newcomers<'a>(&self, source: &'a [DatabaseEntry]) -> Vec<&'a DatabaseEntry> {
        source.iter().filter(|own| self.omission(own).is_none() && !self.has(own)).collect()
    }

    /// `target` has the target's databases.
    pub fn place_for(&self, database: &DatabaseEntry, target: &[DatabaseEntry]) -> MovedDatabase {
        let (target_name, slot) = match self.options.all_databases {
            true => (database.name.clone(), slot_of(&self.slot, database.oid)),
            false => (self.target_home.clone(), self.slot.clone()),
        };
        MovedDatabase {
            oid: database.oid,
            name: database.name.clone(),
            is_made: target.iter().all(|own| own.name != target_name),
            target_name,
            slot,
            is_way_back: false,
        }
    }

    /// `for_speed` has the choices that do not outlast a run.
    pub fn options_of(
        &self,
        database: &MovedDatabase,
        for_speed: &SubscriptionOptions,
    ) -> SubscriptionOptions {
        let ddl = self.options.ddl != Some(false);
        SubscriptionOptions {
            publications: vec![database.slot.clone()],
            copy_schema: !database.is_way_back,
            ddl,
            switched_off: SwitchedOff { no_ddl: !ddl, ..SwitchedOff::default() },
            schema: self.options.schema,
            excluded_patterns: if database.is_way_back {
                ExcludedPatterns::default()
            } else {
                self.options.excluded.clone()
            },
            plugin: for_speed.plugin.filter(|_| !database.is_way_back),
            part_of: Some(PartOfMove {
                slot: self.slot.clone(),
                home: self.target_home.clone(),
                is_made: database.is_made,
                leave_behind: self.options.leave_behind.clone(),
            }),
            ..for_speed.clone()
        }
    }
}

/// A server's slots share one set of names, so each database's has its OID.
pub fn slot_of(of_move: &str, database: u32) -> String {
    format!("{of_move}_{database}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_moves_unless_something_leaves_it_out() {
        let mut row = MoveRow {
            source_home: "shop".into(),
            foreign_databases: vec![7],
            ..MoveRow::default()
        };
        row.options.excluded_databases = vec!["Test_*".parse().unwrap()];
        for (all_databases, oid, name, is_template, expected) in [
            (false, 1, "shop", false, None),
            (false, 1, "files", false, Some(Omission::NotAsked)),
            (true, 1, "files", false, None),
            (true, 7, "files", false, Some(Omission::NotAsked)),
            (true, 1, "test_1", true, Some(Omission::Excluded)),
            (true, 1, "rdsadmin", false, Some(Omission::OfService)),
            (true, 1, "model", true, Some(Omission::Template)),
        ] {
            row.options.all_databases = all_databases;
            let database =
                DatabaseEntry { oid, name: name.into(), is_template, ..DatabaseEntry::default() };
            assert_eq!(row.omission(&database), expected, "{name}");
        }
    }
}
