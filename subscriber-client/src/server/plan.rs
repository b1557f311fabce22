//! The plan of a move, with every obstacle in every database.
//!
//! It changes nothing that lasts. The schema of a database that the target lacks is tried in an empty one with the same
//! locale, which is dropped afterwards.

use indicatif::HumanBytes;
use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, Side, Warning};
use pgmi_core::model::options::RunOptions;
use pgmi_core::model::role::{self, RoleComparison};
use pgmi_core::model::role_changes::RoleAction;
use pgmi_core::model::server_move::{DatabaseEntry, MoveRow, MovedDatabase, Omission};
use pgmi_core::model::server_settings::SettingsComparison;
use pgmi_core::model::sql::{self, pretty};

use super::databases;
use super::found::Move;
use super::roles::{self, RoleSync};
pub use super::survey::Survey;
use super::survey::{self, some_of};
use crate::pg::{Begin, Connection, Endpoints, Interrupt, Server, free_connections};
use crate::schema::server::ServerComparison;
use crate::source::{ReplicationConnection, SourceInfo, exclusions, standby_refusal};
use crate::store::{check_is_primary, reverse, schema};
use crate::target::Writer;

/// What a subscription keeps open on its target, and what a cutover adds on each server.
const TO_STREAM: usize = 4;
const TO_CUT_OVER: usize = 2;
/// For the move's own work, and for the copies.
const SHARED_CONNECTIONS: usize = 12;
const MAX_NAME: usize = 63;
const MORE_READINGS_OF_ROLES: usize = 5;

#[derive(Default)]
pub struct MovePlan {
    pub databases: Vec<(MovedDatabase, Survey)>,
    /// What concerns the servers as a whole.
    pub servers: Survey,
}

impl MovePlan {
    pub fn obstacles(&self) -> impl Iterator<Item = &Error> {
        self.databases
            .iter()
            .flat_map(|(_, survey)| &survey.obstacles)
            .chain(&self.servers.obstacles)
    }
}

/// Plans for these of the source's databases. `target` is connected to any database of the target.
pub(super) struct Planner<'a> {
    pub moved: &'a Move,
    pub run: &'a RunOptions,
    pub source: &'a mut Connection,
    pub target: &'a mut Connection,
    /// It opens another such connection.
    pub any_target: &'a Server,
    /// The locale of the empty database, while there is one.
    pub trial: Option<String>,
}

impl Planner<'_> {
    /// `is_first` adds what matters only before anything has begun.
    pub fn plan(mut self, newcomers: &[&DatabaseEntry], is_first: bool) -> Result<MovePlan> {
        let mut plan = MovePlan::default();
        let outcome = self.fill(&mut plan, newcomers, is_first);
        let interrupt = self.target.interrupt().clone();
        self.target.interrupt_by(&Interrupt::default());
        let dropped = databases::drop_trial(&self.moved.row.slot, self.target);
        self.target.interrupt_by(&interrupt);
        outcome.and(dropped).map(|()| plan)
    }

    fn fill(
        &mut self,
        plan: &mut MovePlan,
        newcomers: &[&DatabaseEntry],
        is_first: bool,
    ) -> Result<()> {
        let row = &self.moved.row;
        if is_first {
            self.check_servers(&mut plan.servers)?;
            self.note_omissions(&mut plan.servers)?;
        }
        self.check_room(newcomers.len(), &mut plan.servers)?;
        let mut role_creations = self.try_roles(is_first, &mut plan.servers)?;
        let on_target = databases::list(self.target)?;
        let mut unmatched: Option<Vec<String>> = None;
        let mut comparisons = Vec::new();
        for &entry in newcomers {
            let database = row.place_for(entry, &on_target);
            let mut survey = Survey::default();
            let mut outcome = self.survey(entry, &database, &role_creations, &mut survey);
            // The schema may name a role that was created since the roles were read, which would look like an obstacle.
            for _ in 0..MORE_READINGS_OF_ROLES {
                if survey.obstacles.is_empty() {
                    break;
                }
                let current = self.try_roles(false, &mut Survey::default())?;
                if current == role_creations {
                    break;
                }
                (role_creations, survey) = (current, Survey::default());
                outcome = self.survey(entry, &database, &role_creations, &mut survey);
            }
            if let Some((comparison, flags)) = survey.require(outcome)? {
                comparisons.push(comparison);
                unmatched.get_or_insert_with(|| flags.clone()).retain(|flag| flags.contains(flag));
            }
            plan.databases.push((database, survey));
        }
        for flag in unmatched.filter(|_| is_first).unwrap_or_default() {
            plan.servers.warn(Warning {
                what: format!("{flag} matches nothing yet"),
                fix: exclusions::HOW_TO_MATCH.into(),
            });
        }
        comparisons
            .into_iter()
            .for_each(|comparison| add_comparison(comparison, row, &mut plan.servers));
        Ok(())
    }

    fn check_servers(&mut self, survey: &mut Survey) -> Result<()> {
        let Move { homes, row } = self.moved;
        let info = SourceInfo::read(self.source, &row.slot)?;
        survey.require(info.check_wal_level())?;
        if info.is_standby {
            survey.obstacles.push(Error::stop(
                "the source is in recovery, and migrate has to create a publication there",
                "name the primary in --source",
            ));
        }
        if info.takes_any_standby {
            survey.obstacles.push(standby_refusal(Side::Source));
        }
        if info.wal_level == "logical" {
            survey.require(ReplicationConnection::open(&homes.source))?;
        }
        if !self.source.capabilities().captures_ddl {
            survey.warn(Warning {
                what: "pgmi cannot follow DDL on PostgreSQL 10, and the move stops if the source's schema changes".into(),
                fix: "let all DDL wait until after the cutover".into(),
            });
        }
        check_is_primary(self.target)?;
        survey.require(Writer::act_as_replica(&mut self.any_target.connect()?))?;
        if row.options.all_databases {
            survey.require(schema::check_may_write(self.target))?;
        }
        let longest = reverse::name(&format!(
            "{}{}",
            row.slot,
            if row.options.all_databases { "_4294967295" } else { "" }
        ));
        if longest.len() > MAX_NAME {
            survey.obstacles.push(Error::stop(
                format!("a slot may get the name {longest}, which is too long"),
                "give a shorter --slot",
            ));
        }
        let for_way_back = |error: Error| error.context("cutover --reverse will not be possible");
        if let Err(error) = self.source.capabilities().check_takes_way_back() {
            survey.warnings.push(for_way_back(error));
            return Ok(());
        }
        let of_target = SourceInfo::read(self.target, &row.slot)?;
        if of_target.wal_level != "logical" {
            survey.warnings.push(for_way_back(Error::stop(
                format!("the target has wal_level = {}", of_target.wal_level),
                "on the target, run ALTER SYSTEM SET wal_level = logical; and restart it",
            )));
        }
        let as_replica = Writer::act_as_replica(&mut homes.source.connect()?);
        survey.warnings.extend(as_replica.err().map(for_way_back));
        if !self.target.holds(
            "(SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = current_user)",
        )? {
            let fix = format!("on the target, run: ALTER ROLE {} REPLICATION;", self.target.user());
            survey.warnings.push(Error::stop(
                "cutover --reverse needs a role that may replicate from the target",
                fix,
            ));
        }
        Ok(())
    }

    fn note_omissions(&mut self, survey: &mut Survey) -> Result<()> {
        let Move { homes, row } = self.moved;
        let all = databases::list(self.source)?;
        for database in &all {
            let name = pretty(&database.name);
            let why = match row.omission(database) {
                None | Some(Omission::NotAsked) => continue,
                Some(Omission::Excluded) => "as asked",
                Some(Omission::OfService) => "which belongs to the managed service",
                Some(Omission::Template) if is_empty_template(database, homes)? => continue,
                Some(Omission::Template) => {
                    survey.obstacles.push(Error::stop(
                        format!("database {name} is a template with objects of its own, and nobody could use it while pgmi is connected"),
                        format!("move it with pg_dump --create, and give --exclude-database {}", sql::shell_word(&name)),
                    ));
                    continue;
                }
            };
            survey.notes.push(format!("left out: database {name}, {why}"));
        }
        for pattern in row
            .options
            .excluded_databases
            .iter()
            .filter(|own| !all.iter().any(|database| own.allows(0, &database.name)))
        {
            survey.warn(Warning {
                what: format!("--exclude-database {pattern} matches nothing yet"),
                fix: "if it should match, put names with capital letters into double quotes".into(),
            });
        }
        let mut of_service: Vec<String> =
            self.source.column("SELECT rolname FROM pg_roles ORDER BY 1")?;
        of_service.retain(|name| role::is_of_service(name));
        if !of_service.is_empty() {
            survey.notes.push(format!(
                "left out: the managed service's own roles {}",
                sql::list(of_service)
            ));
        }
        Ok(())
    }

    /// Each new database takes a slot and a WAL sender, and a copy or a comparison one more for a moment.
    fn check_room(&mut self, new: usize, survey: &mut Survey) -> Result<()> {
        if new == 0 {
            return Ok(());
        }
        let all = new + self.moved.row.databases.len();
        let streaming = TO_STREAM + self.run.budget.apply_jobs - 1;
        let to_target = new * streaming + all * TO_CUT_OVER + SHARED_CONNECTIONS;
        let to_source = new + all * TO_CUT_OVER + SHARED_CONNECTIONS;
        survey.notes.push(format!("it needs {} free slot(s) on the source, and up to {to_source} free connections there and {to_target} on the target", new + 1));
        survey.obstacles.extend(shortages(new + 1, to_source, self.source)?);
        survey.obstacles.extend(shortages(0, to_target, self.target)?);
        if !self.source.capabilities().can_be_target {
            return Ok(());
        }
        let back = shortages(all + 1, 0, self.target)?.into_iter().chain(shortages(
            0,
            all * (streaming + TO_CUT_OVER) + SHARED_CONNECTIONS,
            self.source,
        )?);
        survey.warnings.extend(back.map(|error| error.context("for a way back")));
        Ok(())
    }

    /// Returns the statements that create the roles which the target lacks.
    fn try_roles(&mut self, is_first: bool, survey: &mut Survey) -> Result<Vec<String>> {
        let mut row = self.moved.row.clone();
        let mut sync = RoleSync::new(self.source, self.target)?;
        let report = sync.apply(&mut row, self.source, &mut self.target.begin()?)?;
        let mut creations = Vec::new();
        let mut created = Vec::new();
        for change in &report.done {
            if let RoleAction::Create { statements, .. } = &change.action {
                creations.push(roles::with_membership(&change.role, statements));
                created.push(pretty(&change.role));
            } else if !row.roles.contains_key(&change.role) {
                survey.notes.push(format!(
                    "{}, although the target has that role already",
                    roles::describe(change)
                ));
            }
        }
        if !is_first {
            return Ok(creations);
        }
        if !created.is_empty() {
            survey.notes.push(format!(
                "{} role(s) are created, and kept current: {}",
                created.len(),
                some_of(created)
            ));
        }
        let needing =
            report.left.need_passwords.iter().filter(|own| !row.options.accepted.covers(&own.part));
        survey
            .warnings
            .extend(needing.map(|own| own.as_error("the cutover").context("before the cutover")));
        let left = RoleComparison {
            differences: report.left.differences,
            unknown_passwords: report.left.unknown_passwords,
        };
        add_comparison(ServerComparison::new(left, SettingsComparison::default()), &row, survey);
        Ok(creations)
    }

    /// Returns how the settings differ, and the flags that exclude nothing in this database.
    fn survey(
        &mut self,
        entry: &DatabaseEntry,
        database: &MovedDatabase,
        role_creations: &[String],
        survey: &mut Survey,
    ) -> Result<(ServerComparison, Vec<String>)> {
        let Move { homes, row } = self.moved;
        if !entry.allows_connections {
            let fix = format!(
                "on the source, run: ALTER DATABASE {} ALLOW_CONNECTIONS true;\n  or give --exclude-database",
                pretty(&entry.name)
            );
            return Err(Error::stop("it takes no connections", fix));
        }
        let mut endpoints = self.moved.part(database).endpoints;
        let mut source = endpoints.source.connect()?;
        let mut options = row.options_of(database, &self.run.subscription);
        exclusions::resolve(&mut options, &mut source)?;
        let size = HumanBytes(databases::bytes(entry.oid, &mut source)?);
        survey.notes.push(match database.is_made {
            true => format!("it has {size}, and is created on the target"),
            false => format!(
                "it has {size}, and goes into the target's database {}",
                pretty(&database.target_name)
            ),
        });
        let tables = survey::of_source(&database.slot, &options, &mut source, survey)?;
        if database.is_made {
            if !databases::has_tablespace(&entry.tablespace, self.target)? {
                survey.warn(Warning {
                    what: format!("the target has no tablespace {} that this role may use, so the database goes to the default one", pretty(&entry.tablespace)),
                    fix: "unless that is meant, create it on the target, and grant CREATE on it".into(),
                });
            }
            let name = databases::for_trial(&row.slot);
            if self.trial.as_ref() != Some(&entry.creation) {
                self.trial = None;
                databases::drop_trial(&row.slot, self.target)?;
                databases::create(&name, entry, self.target)?;
                self.trial = Some(entry.creation.clone());
            }
            endpoints.target = homes.target.in_database(&name);
        }
        let comparison = survey::of_target(
            &endpoints,
            &options,
            (&tables, role_creations),
            &mut source,
            survey,
        )?;
        Ok((comparison, exclusions::unmatched(&row.options.excluded, &mut source)?))
    }
}

/// Each database has the same differences, so each is told once.
fn add_comparison(comparison: ServerComparison, row: &MoveRow, survey: &mut Survey) {
    let ServerComparison { differences, warnings, tuning } = comparison;
    let unaccepted = differences.iter().filter(|own| !row.options.accepted.covers(&own.part));
    let add = |all: &mut Vec<Error>, error: Error| {
        if all.iter().all(|known| known.to_string() != error.to_string()) {
            all.push(error);
        }
    };
    unaccepted.for_each(|own| add(&mut survey.obstacles, own.as_error("migrate")));
    warnings.into_iter().for_each(|own| add(&mut survey.warnings, Error::stop(own.what, own.fix)));
    let tuning = tuning.filter(|tuning| !survey.notes.contains(tuning));
    survey.notes.extend(tuning);
}

/// A managed service may keep its users out of template1, which then has nothing of theirs.
fn is_empty_template(database: &DatabaseEntry, homes: &Endpoints) -> Result<bool> {
    const IS_EMPTY: &str = "NOT EXISTS (SELECT FROM pg_class WHERE oid >= 16384 UNION ALL SELECT FROM pg_proc WHERE oid >= 16384 \
        UNION ALL SELECT FROM pg_type WHERE oid >= 16384 UNION ALL SELECT FROM pg_extension WHERE oid >= 16384)";
    if database.name != "template1" {
        return Ok(false);
    }
    match homes.source.in_database(&database.name).connect() {
        Ok(mut template) => template.holds(IS_EMPTY),
        Err(error) if error.is_interrupted() => Err(error),
        Err(_) => Ok(true),
    }
}

/// What the server lacks for this many more slots, each with its WAL sender, and connections.
fn shortages(slots: usize, connections: usize, server: &mut Connection) -> Result<Vec<Error>> {
    let mut lacking =
        vec![("max_connections", connections.saturating_sub(free_connections(server)?))];
    for (setting, users) in [
        ("max_replication_slots", "pg_replication_slots"),
        ("max_wal_senders", "pg_stat_replication"),
    ] {
        let query = format!("SELECT greatest(0, current_setting($1)::int - count(*)) FROM {users}");
        lacking.push((setting, slots.saturating_sub(server.query(bind!(query, setting))?.get(0)?)));
    }
    let side = server.side();
    let shortage = |(setting, more): (&str, usize)| {
        Error::stop(
            format!("the {side}'s {setting} is too low by {more}"),
            format!("on the {side}, raise {setting} by {more} and restart it"),
        )
    };
    Ok(lacking.into_iter().filter(|&(_, more)| more > 0).map(shortage).collect())
}
