//! `pgmi migrate` itself: beginning a move, and keeping all of it going in one process.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use pgmi_core::model::error::{Error, ErrorKind, Result};
use pgmi_core::model::options::RunOptions;
use pgmi_core::model::server_move::{DatabaseEntry, MoveOptions, MoveOutcome, MoveRow};
use pgmi_core::model::sql::pretty;

use super::databases;
use super::decision::MoveDecision;
use super::found::Move;
use super::member::{Member, MemberState};
use super::plan::{MovePlan, Planner};
use super::removal;
use super::roles::{self, RoleSync};
use crate::pg::{Begin, Connection, Endpoints, Server, TICK, retrying};
use crate::schema::server::roles::missing;
use crate::source::Identity;
use crate::store::moves::{self, MoveLock};
use crate::store::{SubscriptionRow, check_is_primary, schema};
use crate::telemetry::{ListedMetrics, MetricsList};

/// This many databases get their first copy at once. The others have no slot yet, and so keep no WAL.
const COPYING_AT_ONCE: usize = 2;
const BETWEEN_READINGS: Duration = Duration::from_secs(1);
/// A reading of many roles takes long, so this many times its duration pass before the next.
const REST_FACTOR: u32 = 20;
/// A database that cannot join is looked at again this often.
const BETWEEN_SURVEYS: Duration = Duration::from_secs(30);
/// How long the connection of a command that was killed gets to go.
const RELEASE: Duration = Duration::from_secs(5);

pub struct MigrateRequest {
    pub options: MoveOptions,
    /// The choices for speed, which every subscription gets.
    pub run: RunOptions,
    pub is_dry_run: bool,
}

/// The target's database need not exist yet, unless all are moved.
fn any_database(endpoints: &Endpoints, options: &MoveOptions) -> Result<(Server, Option<String>)> {
    let error = match endpoints.target.connect() {
        Ok(_) => return Ok((endpoints.target.clone(), None)),
        Err(error) => error,
    };
    let other = endpoints.target.in_database("postgres");
    let name =
        endpoints.target.named_database().filter(|_| error.is_fatal() && !options.all_databases);
    let all = name
        .as_ref()
        .and_then(|_| other.connect().and_then(|mut other| databases::list(&mut other)).ok());
    match name.zip(all) {
        Some((name, all)) if all.iter().all(|own| own.name != name) => Ok((other, Some(name))),
        _ => Err(error),
    }
}

/// Finds the move, or plans a new one. `show` gets the plan, and says whether to go on. Returns `None` if not.
pub fn start(
    endpoints: &Endpoints,
    request: &MigrateRequest,
    show: impl Fn(&Move, &MovePlan) -> bool,
) -> Result<Option<Move>> {
    retrying(endpoints.interrupt(), request.run.retry_for, || {
        let (any_target, to_create) = any_database(endpoints, &request.options)?;
        let stored = if to_create.is_none() {
            Move::row_on(&endpoints.target, &endpoints.slot)?
        } else {
            None
        };
        let is_first = stored.is_none();
        let mut source = endpoints.source.connect()?;
        let mut target = any_target.connect()?;
        let mut row = match stored {
            Some(row) => row,
            None => new_row(&endpoints.slot, to_create.clone(), &mut source, &mut target)?,
        };
        row.options.update(&request.options);
        if !source.capabilities().captures_ddl {
            row.options.ddl.get_or_insert(false);
        }
        check_is_source(&row, &mut source)?;
        let mut moved = Move::of(endpoints, row);
        if !is_first && !request.is_dry_run {
            return Ok(Some(moved));
        }
        let entries = databases::list(&mut source)?;
        let newcomers =
            if moved.row.outcome.is_none() { moved.row.newcomers(&entries) } else { Vec::new() };
        let planner = Planner {
            moved: &moved,
            run: &request.run,
            source: &mut source,
            target: &mut target,
            any_target: &any_target,
            trial: None,
        };
        let plan = planner.plan(&newcomers, is_first)?;
        if !show(&moved, &plan) {
            return Ok(None);
        }
        moved.row.databases = plan.databases.into_iter().map(|(database, _)| database).collect();
        if let Some((name, original)) = to_create.as_ref().zip(newcomers.first()) {
            databases::create(name, original, &mut target)?;
        }
        let mut home = moved.homes.target.connect()?;
        home.silence_event_triggers()?;
        let mut home = home.begin()?;
        schema::create_or_migrate(&mut home)?;
        if moves::load(&mut home, &moved.row.slot)?.is_some() {
            return Err(already_running(&moved.row.slot));
        }
        moves::save(&mut home, &moved.row)?;
        home.commit().map(|()| Some(moved))
    })
}

fn new_row(
    slot: &str,
    to_create: Option<String>,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<MoveRow> {
    if to_create.is_none() && SubscriptionRow::load(target, slot)?.is_some() {
        return Err(Error::stop(
            format!("the target has a subscription of pgmi run for slot {slot}"),
            "go on with pgmi run, or give migrate another --slot",
        ));
    }
    let name =
        |server: &mut Connection| server.query("SELECT current_database()")?.get::<String>(0);
    Ok(MoveRow {
        slot: slot.to_owned(),
        system_id: Identity::system_id_of(source)?,
        source_home: name(source)?,
        target_home: to_create.map_or_else(|| name(target), Ok)?,
        ..MoveRow::default()
    })
}

/// Another server's roles must not replace those that were moved.
fn check_is_source(row: &MoveRow, source: &mut Connection) -> Result<()> {
    let name: String = source.query("SELECT current_database()")?.get(0)?;
    if Identity::system_id_of(source)? == row.system_id
        && (row.options.all_databases || name == row.source_home)
    {
        return Ok(());
    }
    Err(Error::stop(
        format!("the target's move {} has another source", row.slot),
        "check --source, or give a second move its own --slot",
    ))
}

fn already_running(slot: &str) -> Error {
    Error::stop(
        format!("another pgmi migrate is already running for slot {slot} on this target"),
        "stop it first, or give a second move its own --slot",
    )
}

/// Runs the move until `--until` or its end, and then its way back if it has one.
pub fn follow(mut moved: Move, request: &MigrateRequest, metrics: &MetricsList) -> Result<()> {
    let mut given = request.options.clone();
    loop {
        let mut follower = Follower {
            moved: moved.clone(),
            run: &request.run,
            given,
            metrics,
            members: Vec::new(),
            connections: None,
            next_reading: Instant::now(),
            refused: BTreeMap::new(),
            said: BTreeSet::new(),
            has_failed_to_finish: false,
        };
        let interrupt = moved.homes.interrupt().clone();
        let limit = request.run.retry_for;
        let end = loop {
            if let Some(end) = retrying(&interrupt, limit, || follower.take_turn())? {
                break end;
            }
            interrupt.sleep(TICK)?;
        };
        let finished = follower.moved.clone();
        drop(follower);
        let back = match end {
            FollowerEnd::Decided => retrying(&interrupt, limit, || finished.way_back())?,
            FollowerEnd::Done => return Ok(()),
        };
        let Some(back) = back else {
            log::info!("a cutover has finished the move, so there is nothing more to replicate");
            return Ok(());
        };
        log::info!(
            "{} is the primary now, so pgmi keeps the old server in step with it",
            back.homes.source.host_and_port()
        );
        moved = back;
        // The flags were typed for the other direction, and the cutover has passed on what holds for both.
        given = MoveOptions::default();
    }
}

enum FollowerEnd {
    /// `--until` is reached, or `pgmi drop` removes the move.
    Done,
    Decided,
}

struct HomeConnections {
    source: Connection,
    /// It holds the move's lock.
    target: Connection,
    roles: RoleSync,
}

struct Follower<'a> {
    moved: Move,
    run: &'a RunOptions,
    given: MoveOptions,
    metrics: &'a MetricsList,
    members: Vec<Member>,
    connections: Option<HomeConnections>,
    next_reading: Instant,
    /// The databases that could not join, with the time of the next try.
    refused: BTreeMap<u32, Instant>,
    /// A warning that lasts is given once.
    said: BTreeSet<String>,
    has_failed_to_finish: bool,
}

impl Follower<'_> {
    /// After an error, the next turn has new connections.
    fn take_turn(&mut self) -> Result<Option<FollowerEnd>> {
        let mut connections = match self.connections.take() {
            Some(connections) => connections,
            None => match self.connect()? {
                Some(connections) => connections,
                None => return Ok(Some(FollowerEnd::Done)),
            },
        };
        if Instant::now() >= self.next_reading {
            let began = Instant::now();
            if let Some(end) = self.read(&mut connections)? {
                return Ok(Some(end));
            }
            self.next_reading = Instant::now()
                + BETWEEN_READINGS.max(REST_FACTOR * began.elapsed()).min(BETWEEN_SURVEYS / 3);
        }
        self.collect(&mut connections)?;
        self.connections = Some(connections);
        self.start_members();
        self.verdict()
    }

    /// `None` if the move is gone.
    fn connect(&mut self) -> Result<Option<HomeConnections>> {
        let homes = &self.moved.homes;
        let slot = &homes.slot;
        let mut target = homes.target.connect()?;
        check_is_primary(&target)?;
        if !homes
            .interrupt()
            .wait_for(TICK, RELEASE, || MoveLock::Client.try_lock(&mut target, slot))?
        {
            // After a lost link, the holder is this process's own former connection.
            let error = already_running(slot);
            return Err(if self.members.is_empty() { error } else { Error::transient(error) });
        }
        if moves::load(&mut target, slot)?.is_none() {
            return Ok(None);
        }
        let given = &self.given;
        change_row(slot, &mut target, |row| row.options.update(given))?;
        let mut source = homes.source.connect()?;
        let roles = RoleSync::new(&mut source, &mut target)?;
        self.next_reading = Instant::now();
        Ok(Some(HomeConnections { source, target, roles }))
    }

    fn warn_once(&mut self, error: &Error) {
        if self.said.insert(error.to_string()) {
            log::warn!("{error}");
        }
    }

    /// Looks at the row, the roles and the source's databases.
    fn read(&mut self, connections: &mut HomeConnections) -> Result<Option<FollowerEnd>> {
        let HomeConnections { source, target, roles } = connections;
        let slot = self.moved.row.slot.clone();
        let Some(row) = moves::load(target, &slot)? else { return Ok(Some(FollowerEnd::Done)) };
        self.moved.row = row;
        match self.moved.row.outcome {
            Some(MoveOutcome::Dropped) => return Ok(Some(FollowerEnd::Done)),
            // A database that the cutover has not finished may have a table to compare first.
            Some(_) if self.has_failed_to_finish => {
                self.has_failed_to_finish = false;
                return self.add_members(source).map(|()| None);
            }
            // The cutover that has decided it may still be at work.
            Some(_) if MoveLock::Cutover.is_held(target, &slot)? => return Ok(None),
            Some(_) => {
                // Another command may have taken the lock since, so any failure is tried again.
                let finished = MoveDecision::new(self.moved.clone()).finish_alone();
                self.has_failed_to_finish = finished.is_err();
                let may_pass = |error: Error| {
                    if error.is_fatal() { error.into_kind(ErrorKind::Transient) } else { error }
                };
                return finished.map(|()| Some(FollowerEnd::Decided)).map_err(may_pass);
            }
            None => {}
        }
        for difference in roles.run(&slot, source, target)?.left.differences {
            if !self.moved.row.options.accepted.covers(&difference.part) {
                self.warn_once(&difference.as_error("the cutover").context("for the cutover"));
            }
        }
        let entries = databases::list(source)?;
        self.follow_departures(&entries, target)?;
        self.take_in_newcomers(&entries, source, target)?;
        self.add_members(source).map(|()| None)
    }

    /// The source can drop or rename a database only while pgmi is not connected to it.
    fn follow_departures(
        &mut self,
        entries: &[DatabaseEntry],
        target: &mut Connection,
    ) -> Result<()> {
        for database in self.moved.row.databases.clone() {
            let entry = entries.iter().find(|own| own.oid == database.oid);
            let name = pretty(&database.name);
            let why = match entry {
                None => "is gone from the source",
                Some(entry) if entry.name != database.name => "has another name on the source now",
                Some(entry) if self.moved.row.omission(entry).is_some() => "is left out now",
                Some(_) => continue,
            };
            self.members.retain(|member| member.database.oid != database.oid);
            log::warn!(
                "database {name} {why}, so it leaves the move; what the target has of it stays there"
            );
            removal::remove_database(&self.moved, &database, entry.map(|own| own.name.as_str()))?;
            self.moved.row = change_row(&self.moved.row.slot, target, |row| {
                row.databases.retain(|own| own.oid != database.oid)
            })?;
        }
        Ok(())
    }

    fn take_in_newcomers(
        &mut self,
        entries: &[DatabaseEntry],
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<()> {
        for entry in self.moved.row.newcomers(entries) {
            if self.refused.get(&entry.oid).is_some_and(|&next| Instant::now() < next) {
                continue;
            }
            let name = pretty(&entry.name);
            let any_target = &self.moved.homes.target;
            let planner = Planner {
                moved: &self.moved,
                run: self.run,
                source,
                target,
                any_target,
                trial: None,
            };
            let mut plan = planner.plan(&[entry], false)?;
            let obstacles: Vec<String> = plan.obstacles().map(Error::to_string).collect();
            if let Some(obstacle) = obstacles.first() {
                let error =
                    Error::fatal(format!("database {name} cannot join the move: {obstacle}"));
                if self.run.until.is_some() {
                    return Err(error);
                }
                self.warn_once(&error);
                self.refused.insert(entry.oid, Instant::now() + BETWEEN_SURVEYS);
                continue;
            }
            log::info!("database {name} joins the move");
            self.moved.row = change_row(&self.moved.row.slot, target, |row| {
                row.databases.extend(plan.databases.drain(..).map(|(database, _)| database))
            })?;
        }
        Ok(())
    }

    fn add_members(&mut self, source: &mut Connection) -> Result<()> {
        let databases = &self.moved.row.databases;
        let known = self.members.len();
        for database in databases {
            if self.members.iter().all(|member| member.database.oid != database.oid) {
                let has_slot = source.holds(pgmi_core::bind!(
                    "$1 IN (SELECT slot_name FROM pg_replication_slots)",
                    database.slot
                ))?;
                self.members.push(Member::new(
                    database.clone(),
                    databases::bytes(database.oid, source)?,
                    has_slot,
                ));
            }
        }
        if self.members.len() != known || self.metrics.get().len() != known {
            // The largest take the longest, so they start first.
            self.members.sort_by_key(|member| std::cmp::Reverse(member.bytes));
            let listed = |member: &Member| ListedMetrics {
                slot: member.database.slot.clone(),
                database: member.database.name.clone(),
                metrics: member.metrics.clone(),
            };
            self.metrics.set(self.members.iter().map(listed).collect());
        }
        Ok(())
    }

    /// One database that needs a person must not hold the others up, whose slots would keep WAL.
    fn collect(&mut self, connections: &mut HomeConnections) -> Result<()> {
        let HomeConnections { source, target, roles } = connections;
        let slot = &self.moved.row.slot;
        let has_others = self.members.len() > 1 && self.run.until.is_none();
        for member in &mut self.members {
            let was_running = matches!(member.state(), MemberState::Running(_));
            let Some(error) = member.collect() else {
                if was_running
                    && matches!(member.state(), MemberState::Ended)
                    && self.run.until.is_none()
                {
                    self.next_reading = Instant::now();
                }
                continue;
            };
            self.moved.homes.interrupt().check()?;
            let role = missing(&error).map(str::to_owned);
            let is_new = member.stop_for(error);
            // DDL can name a role before the next reading of the roles has found it.
            if let Some(role) = role.filter(|_| is_new) {
                roles.run(slot, source, target)?;
                if roles::create_stand_in(&role, slot, source, target)? {
                    member.start_again_now();
                    continue;
                }
            }
            if let Some(error) = member.failure().filter(|_| is_new && has_others) {
                log::error!(
                    "{error}\n  The other databases go on, and this one is tried again from time to time."
                );
            }
        }
        Ok(())
    }

    fn start_members(&mut self) {
        let total = self.members.iter().map(|member| member.bytes).sum::<u64>().max(1);
        let databases = self.members.len();
        let mut copying = self.members.iter().filter(|member| member.is_copying()).count();
        for member in &mut self.members {
            let is_due = match member.state() {
                MemberState::Waiting => copying < COPYING_AT_ONCE,
                MemberState::Due(time) => *time <= Instant::now(),
                MemberState::Running(_) | MemberState::Ended => false,
            };
            if is_due {
                let budget = self.run.budget.share(member.bytes as f64 / total as f64, databases);
                member.start(&self.moved, &RunOptions { budget, ..self.run.clone() });
                copying += 1;
            }
        }
        if self.run.until.is_none() && !self.members.iter_mut().any(Member::is_in_pass) {
            let due = self
                .members
                .iter_mut()
                .filter(|member| member.next_pass().is_some_and(|time| time <= Instant::now()));
            due.min_by_key(|member| member.next_pass())
                .into_iter()
                .for_each(|member| member.begin_pass(&self.moved));
        }
    }

    /// It ends once no database can go on: with `--until` as soon as each has ended or stopped.
    fn verdict(&mut self) -> Result<Option<FollowerEnd>> {
        let has_ended = |member: &Member| {
            matches!(member.state(), MemberState::Ended) && self.run.until.is_some()
        };
        let is_over = self.members.iter().all(|member| has_ended(member) || member.is_stopped());
        if !is_over
            || self.moved.row.outcome.is_some()
            || self.members.is_empty() && self.run.until.is_none()
        {
            return Ok(None);
        }
        let stopped = self.members.iter_mut().filter(|member| member.is_stopped());
        let mut failures: Vec<Error> = stopped.filter_map(Member::take_failure).collect();
        let last = failures.pop();
        failures.iter().for_each(|error| log::error!("{error}"));
        last.map_or(Ok(Some(FollowerEnd::Done)), Err)
    }
}

/// It changes nothing once a cutover has decided the move. Returns the row as it is afterwards.
fn change_row(
    slot: &str,
    target: &mut Connection,
    change: impl FnOnce(&mut MoveRow),
) -> Result<MoveRow> {
    let mut target = target.begin()?;
    let before = moves::load_for_update(&mut target, slot)?;
    let mut row = before.clone();
    if row.outcome.is_none() {
        change(&mut row);
    }
    if row != before {
        moves::save(&mut target, &row)?;
    }
    target.commit().map(|()| row)
}
