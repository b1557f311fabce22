//! A move's part in a cutover: its roles, its list of databases, the row of its way back, and the commit point.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::server_difference::{ServerDifference, ServerPart};
use pgmi_core::model::server_move::{MoveOptions, MoveOutcome, MoveRow, MovedDatabase};
use pgmi_core::model::sql::{self, pretty};

use super::databases;
use super::found::Move;
use super::roles::{self, RoleReport, RoleSync};
use crate::cutover::{
    CutoverOptions, CutoverScope, Decided, Rival, WholeMove, afterwards, finish_decided,
    lock_of_move,
};
use crate::pg::{Begin, Connection, Interrupt, Transaction, lock, own_backend};
use crate::source::Identity;
use crate::store::moves::{self, MoveLock};
use crate::store::{reverse, schema};

/// How long a running `migrate` gets to begin with a database that was just created.
const JOINING: Duration = Duration::from_secs(30);
const END_TIMEOUT: Duration = Duration::from_secs(5);

/// The connections that decide. They are opened before the pause.
#[derive(Default)]
struct Deciding {
    /// It holds the cutover's lock.
    target: Option<Connection>,
    source: Option<(Connection, RoleSync)>,
}

pub struct MoveDecision {
    moved: Move,
    connections: Mutex<Deciding>,
    has_sent_commit: AtomicBool,
}

impl MoveDecision {
    pub fn new(moved: Move) -> Self {
        Self { moved, connections: Mutex::default(), has_sent_commit: AtomicBool::new(false) }
    }

    /// For a cutover, which needs every database to have begun.
    pub fn of_all(mut moved: Move) -> Result<Self> {
        let homes = moved.homes.clone();
        let mut target = homes.target.connect()?;
        let mut lacking = Vec::new();
        homes.interrupt().wait_for(Duration::from_millis(200), JOINING, || {
            moved.row = moves::load(&mut target, &homes.slot)?.unwrap_or(moved.row.clone());
            if moved.row.outcome.is_some() {
                lacking.clear();
                return Ok(true);
            }
            lacking = moved.newcomers()?;
            lacking.extend(moved.parts()?.1.iter().map(|part| moved.name_of(part)));
            Ok(lacking.is_empty() || !MoveLock::Client.is_held(&mut target, &homes.slot)?)
        })?;
        if lacking.is_empty() { Ok(Self::new(moved)) } else { Err(not_begun(&lacking)) }
    }

    /// The databases that have not begun have nothing to hand over or to undo.
    pub fn scope(&self) -> Result<CutoverScope<'_>> {
        Ok(CutoverScope {
            servers: self.moved.homes.clone(),
            parts: self.moved.parts()?.0,
            whole: Some(self),
        })
    }

    /// The cutover also accepts what `migrate` was told to.
    pub fn complete(&self, options: &mut CutoverOptions) {
        options.accepted.add(&self.moved.row.options.accepted);
        options.leave_behind.extend(&self.moved.row.options.leave_behind);
    }

    /// Does what a cutover that was killed after its decision has left undone.
    pub fn finish_alone(&self) -> Result<()> {
        if self.moved.row.outcome == Some(MoveOutcome::Dropped) {
            return Ok(());
        }
        self.lock(Rival::Stays)?;
        let Some(decided) = self.decision()? else { return Ok(()) };
        let scope = self.scope()?;
        finish_decided(&scope)?;
        // A rollback uses the fences on this target, and has cleaned up after the cutover.
        let has_way_back_begun =
            self.moved.way_back()?.is_some_and(|back| back.row.outcome.is_some());
        let slots: Vec<&String> = self.moved.row.databases.iter().map(|own| &own.slot).collect();
        let has_slot = pgmi_core::bind!(
            "EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = ANY ($1))",
            slots
        );
        if decided.is_fenced
            && !has_way_back_begun
            && self.moved.homes.source.connect()?.holds(has_slot)?
        {
            afterwards::clean_up(&scope, true);
        }
        Ok(())
    }

    fn with_both<T>(
        &self,
        work: impl FnOnce(&mut RoleSync, &mut Connection, &mut Connection) -> Result<T>,
    ) -> Result<T> {
        let Deciding { target, source } = &mut *lock(&self.connections);
        let target = target.as_mut().ok_or_else(lock_is_lost)?;
        let (source, roles) = match source {
            Some(opened) => opened,
            None => {
                let mut opened = self.moved.homes.source.connect()?;
                opened.silence_event_triggers()?;
                let roles = RoleSync::new(&mut opened, target)?;
                source.insert((opened, roles))
            }
        };
        work(roles, source, target)
    }

    /// Fails unless `row` has just the databases that this cutover hands over.
    fn check_databases(&self, row: &MoveRow, source: &mut Connection) -> Result<()> {
        let entries = databases::list(source)?;
        let joined = row
            .databases
            .iter()
            .filter(|own| !self.moved.row.databases.contains(own))
            .map(|own| &own.name);
        let lacking: Vec<String> =
            row.newcomers(&entries).iter().map(|own| &own.name).chain(joined).cloned().collect();
        if lacking.is_empty() { Ok(()) } else { Err(not_begun(&lacking)) }
    }

    fn way_back_row(
        &self,
        row: &MoveRow,
        report: &RoleReport,
        target: &mut Transaction,
    ) -> Result<MoveRow> {
        let on_target = databases::list(target)?;
        let turned = |database: &MovedDatabase| {
            let entry = on_target.iter().find(|own| own.name == database.target_name)?;
            Some(MovedDatabase {
                oid: entry.oid,
                name: entry.name.clone(),
                target_name: database.name.clone(),
                slot: reverse::name(&database.slot),
                is_made: database.is_made,
                is_way_back: true,
            })
        };
        let databases: Vec<MovedDatabase> = row.databases.iter().filter_map(turned).collect();
        let all_roles: BTreeMap<String, u32> = target
            .column("SELECT json_build_array(rolname, oid::int8) FROM pg_roles")?
            .into_iter()
            .collect();
        let (roles, others): (BTreeMap<String, u32>, BTreeMap<String, u32>) = all_roles
            .into_iter()
            .partition(|(name, _)| row.roles.contains_key(name) && !report.dropped.contains(name));
        let mut options = MoveOptions {
            schema: SchemaOptions { is_way_back: true, ..row.options.schema },
            ..row.options.clone()
        };
        // A role that differs now has been accepted, and no way back could mend it.
        options.accepted.roles.extend(report.left.differences.iter().filter_map(|own| {
            match &own.part {
                ServerPart::Role(name) => Some(sql::ident(name)),
                ServerPart::Setting(_) => None,
            }
        }));
        Ok(MoveRow {
            slot: reverse::name(&row.slot),
            outcome: None,
            system_id: Identity::system_id_of(target)?,
            source_home: row.target_home.clone(),
            target_home: row.source_home.clone(),
            options,
            foreign_databases: on_target
                .iter()
                .map(|own| own.oid)
                .filter(|oid| databases.iter().all(|own| own.oid != *oid))
                .collect(),
            databases,
            dropped_roles: Vec::new(),
            roles,
            foreign_roles: others
                .into_keys()
                .filter(|name| !report.of_source.contains(name))
                .collect(),
        })
    }

    /// The source's role needs no privilege on pgmi's schema there unless it has made a way back.
    fn remove_way_back_row(&self, source: &mut Connection) -> Result<()> {
        let slot = reverse::name(&self.moved.row.slot);
        match moves::load(source, &slot) {
            Ok(Some(_)) => schema::remove(source, &slot),
            Err(error) if !error.is_fatal() => Err(error),
            _ => Ok(()),
        }
    }
}

fn lock_is_lost() -> Error {
    Error::fatal("the cutover has lost its lock")
}

fn not_begun(databases: &[String]) -> Error {
    Error::stop(
        format!(
            "the move has not yet begun with database {}",
            sql::list(databases.iter().map(|name| pretty(name)))
        ),
        "keep pgmi migrate running, which says what holds a database up, and run the command again once pgmi status shows them all",
    )
}

/// Logs each difference that the user has not accepted, and fails if there is one.
fn check_roles(report: &RoleReport, options: &CutoverOptions) -> Result<()> {
    let all = report.left.differences.iter().chain(&report.left.need_passwords);
    let refused: Vec<&ServerDifference> =
        all.filter(|own| !options.accepted.covers(&own.part)).collect();
    refused.iter().for_each(|own| log::warn!("{}", own.as_error("the cutover")));
    match refused.len() {
        0 => Ok(()),
        count => Err(Error::stop(
            format!("the servers' roles differ in {count} place(s)"),
            "apply the fix of each difference above",
        )),
    }
}

impl WholeMove for MoveDecision {
    fn source_home(&self) -> &str {
        &self.moved.row.source_home
    }

    fn lock(&self, rival: Rival) -> Result<()> {
        let mut connections = lock(&self.connections);
        let former = std::mem::take(&mut *connections).target.map(|target| target.backend_pid());
        // Only an attempt that undoes its work has had the lock before, and it does that even after a signal.
        let homes = match former {
            Some(_) => self.moved.homes.interrupted_by(&Interrupt::default()),
            None => self.moved.homes.clone(),
        };
        if let Some(pid) = former {
            homes.target.connect()?.end_backends(own_backend(pid), END_TIMEOUT)?;
        }
        connections.target = Some(lock_of_move(&homes, rival)?);
        Ok(())
    }

    fn decision(&self) -> Result<Option<Decided>> {
        let mut connections = lock(&self.connections);
        let row = moves::load(
            connections.target.as_mut().ok_or_else(lock_is_lost)?,
            &self.moved.row.slot,
        )?;
        match row.map(|row| (row.outcome, row.options.leave_behind)) {
            None | Some((Some(MoveOutcome::Dropped), _)) => {
                Err(Error::stop("pgmi drop has begun to remove the move", "run pgmi drop again"))
            }
            Some((outcome, leave_behind)) => Ok(outcome.map(|outcome| Decided {
                is_fenced: outcome == MoveOutcome::Finished,
                leave_behind,
            })),
        }
    }

    fn check(&self, options: &CutoverOptions) -> Result<()> {
        let row = &self.moved.row;
        self.with_both(|roles, source, target| {
            let report = roles.run(&row.slot, source, target)?;
            if !report.left.unknown_passwords.is_empty() {
                log::warn!("{}", Error::stop(
                    format!("pgmi cannot tell whether these roles have the same password on both servers: {}", sql::list(&report.left.unknown_passwords)),
                    "before the cutover, log in to the target as each of them",
                ));
            }
            check_roles(&report, options)?;
            if options.reverse {
                schema::check_may_write(source).map_err(|error| error.context("--reverse is not possible"))?;
            }
            Ok(())
        })
    }

    fn decide(&self, options: &CutoverOptions, limit: &Interrupt) -> Result<()> {
        self.with_both(|roles, source, target| {
            source.interrupt_by(limit);
            target.interrupt_by(limit);
            let mut target = target.begin()?;
            let mut row = moves::load_for_update(&mut target, &self.moved.row.slot)?;
            if row.outcome.is_some() {
                return Err(lock_is_lost());
            }
            self.check_databases(&row, source)?;
            let report = roles.apply(&mut row, source, &mut target)?;
            check_roles(&report, options)?;
            row.options.accepted.add(&options.accepted);
            row.options.add_left_behind(&options.leave_behind);
            if options.reverse {
                let back = self.way_back_row(&row, &report, &mut target)?;
                let mut source = source.begin()?;
                schema::create_or_migrate(&mut source)?;
                moves::save(&mut source, &back)?;
                source.commit()?;
            } else {
                self.remove_way_back_row(source)?;
            }
            row.outcome =
                Some(if options.is_fenced { MoveOutcome::Finished } else { MoveOutcome::Complete });
            row.dropped_roles = report.dropped;
            moves::save(&mut target, &row)?;
            // Whether it has committed must not stay unknown only because the pause has run out.
            target.interrupt_by(self.moved.homes.interrupt());
            self.has_sent_commit.store(true, SeqCst);
            target.commit()
        })
    }

    fn may_have_decided(&self) -> bool {
        self.has_sent_commit.load(SeqCst)
    }

    fn undo(&self) -> Result<()> {
        let mut source = self.moved.homes.source.interrupted_by(&Interrupt::default()).connect()?;
        source.silence_event_triggers()?;
        self.remove_way_back_row(&mut source)
    }

    fn clean_up(&self) -> Result<()> {
        let mut target = self.moved.homes.target.connect()?;
        let mut target = target.begin()?;
        let mut row = moves::load_for_update(&mut target, &self.moved.row.slot)?;
        roles::drop_roles(&std::mem::take(&mut row.dropped_roles), &mut target)?;
        moves::save(&mut target, &row)?;
        target.commit()
    }
}
