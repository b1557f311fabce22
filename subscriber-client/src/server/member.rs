//! One database of a running move: setting it up, running its subscription, and copying what that does not stream.

use std::time::{Duration, Instant};

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::RunOptions;
use pgmi_core::model::server_move::MovedDatabase;
use pgmi_core::model::sql::pretty;

use super::databases;
use super::found::Move;
use crate::pg::{Endpoints, Every, Interrupt, Task, retrying};
use crate::source::own_publication::{OF_MOVE, Publication};
use crate::source::{exclusions, extension};
use crate::store::moves::MoveLock;
use crate::store::{SubscriptionRow, deferred};
use crate::subscription::{Role, Subscription, publish, tables_to_publish};
use crate::telemetry::Metrics;
use crate::unstreamed::{self, Occasion};

/// A subscription that has stopped for a person is tried again this often, so that the others need no restart.
const BETWEEN_STARTS: Duration = Duration::from_secs(15);
const SHORTEST_REST: Duration = Duration::from_secs(30);
/// After copying what is not streamed, this many times its duration pass before the next time, which bounds the load.
const REST_FACTOR: u32 = 50;

pub(super) enum MemberState {
    /// It has no slot yet, and waits until few others are being copied.
    Waiting,
    /// It starts at this time.
    Due(Instant),
    Running(Task<()>),
    /// `--until` is reached, or a cutover has finished it.
    Ended,
}

pub(super) struct Member {
    pub database: MovedDatabase,
    pub metrics: Metrics,
    pub bytes: u64,
    state: MemberState,
    /// What has stopped it, until it streams again.
    failure: Option<Error>,
    next_pass: Instant,
    pass: Option<(Task<()>, Instant)>,
}

impl Member {
    pub fn new(database: MovedDatabase, bytes: u64, has_started: bool) -> Self {
        let now = Instant::now();
        let state = if has_started { MemberState::Due(now) } else { MemberState::Waiting };
        Self {
            database,
            metrics: Metrics::default(),
            bytes,
            state,
            failure: None,
            next_pass: now,
            pass: None,
        }
    }

    pub fn state(&self) -> &MemberState {
        &self.state
    }

    pub fn is_copying(&self) -> bool {
        matches!(self.state, MemberState::Running(_)) && self.metrics.has_copied.get() == 0
    }

    pub fn is_stopped(&self) -> bool {
        self.failure.is_some() && matches!(self.state, MemberState::Due(_))
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    pub fn start(&mut self, moved: &Move, run: &RunOptions) {
        let part = moved.part(&self.database);
        let home = moved.homes.clone();
        let database = self.database.clone();
        let metrics = self.metrics.clone();
        let options = RunOptions {
            subscription: moved.row.options_of(&database, &run.subscription),
            ..run.clone()
        };
        self.state = MemberState::Running(Task::spawn(moved.homes.interrupt(), move |own| {
            part.run(|endpoints| {
                replicate(
                    &database,
                    &home.interrupted_by(&own),
                    endpoints.interrupted_by(&own),
                    options,
                    &metrics,
                )
            })
        }));
    }

    /// Returns the error with which its subscription has just ended.
    pub fn collect(&mut self) -> Option<Error> {
        match std::mem::replace(&mut self.state, MemberState::Ended) {
            MemberState::Running(task) if task.is_finished() => task.join().err(),
            state => {
                self.state = state;
                None
            }
        }
    }

    pub fn start_again_now(&mut self) {
        self.state = MemberState::Due(Instant::now());
    }

    /// Returns whether that is news.
    pub fn stop_for(&mut self, error: Error) -> bool {
        let is_new = self.failure.as_ref().is_none_or(|last| last.to_string() != error.to_string());
        self.state = MemberState::Due(Instant::now() + BETWEEN_STARTS);
        self.failure = Some(error);
        is_new
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether it is copying what is not streamed.
    pub fn is_in_pass(&mut self) -> bool {
        if let Some((task, began)) = self.pass.take_if(|(task, _)| task.is_finished()) {
            self.next_pass = Instant::now() + SHORTEST_REST.max(began.elapsed() * REST_FACTOR);
            // The next pass may find the schema current, or the role there. The cutover reports what lasts.
            if let Some(error) = task.join().err().filter(|error| !error.is_interrupted()) {
                log::warn!("{error}; it is tried again later");
            }
        }
        self.pass.is_some()
    }

    /// When its next pass is due, if it streams.
    pub fn next_pass(&self) -> Option<Instant> {
        (matches!(self.state, MemberState::Running(_)) && self.metrics.has_copied.get() == 1)
            .then_some(self.next_pass)
    }

    pub fn begin_pass(&mut self, moved: &Move) {
        let part = moved.part(&self.database);
        let task = Task::spawn(moved.homes.interrupt(), move |own| {
            part.run(|endpoints| copy_unstreamed(&endpoints.interrupted_by(&own)))
        });
        self.pass = Some((task, Instant::now()));
    }
}

fn replicate(
    database: &MovedDatabase,
    home: &Endpoints,
    endpoints: Endpoints,
    options: RunOptions,
    metrics: &Metrics,
) -> Result<()> {
    let interrupt: Interrupt = endpoints.interrupt().clone();
    let (limit, ends) = (options.retry_for, options.until.is_some());
    if !retrying(&interrupt, limit, || set_up(database, home, &endpoints, &options))? {
        return Ok(());
    }
    Subscription::new(Role::Client, endpoints.clone(), options, metrics, None)?.run()?;
    if ends {
        retrying(&interrupt, limit, || copy_unstreamed(&endpoints))?;
    }
    Ok(())
}

/// Gives the database what its subscription needs. Returns false if a cutover has finished that.
fn set_up(
    database: &MovedDatabase,
    home: &Endpoints,
    endpoints: &Endpoints,
    run: &RunOptions,
) -> Result<bool> {
    let slot = &endpoints.slot;
    let mut source = endpoints.source.connect()?;
    let publication = Publication { name: slot.clone() };
    let is_published = publication.exists(&mut source)?;
    let mut server = home.target.connect()?;
    if databases::list(&mut server)?.iter().all(|own| own.name != database.target_name) {
        if is_published {
            let name = pretty(&database.target_name);
            return Err(Error::stop(
                format!("the target no longer has the database {name}"),
                "if it has another name now, give it this one again; otherwise run pgmi drop, and start the move again",
            ));
        }
        let original =
            databases::list(&mut source)?.into_iter().find(|own| own.oid == database.oid);
        let original =
            original.ok_or_else(|| Error::transient("the source no longer has this database"))?;
        databases::create(&database.target_name, &original, &mut server)?;
        log::info!("created the database on the target");
    }
    drop(server);
    let saved = SubscriptionRow::load(&mut endpoints.target.connect()?, slot)?;
    if saved.as_ref().is_some_and(SubscriptionRow::is_finished) {
        return Ok(false);
    }
    let mut options = run.subscription.clone();
    options.inherit(saved.as_ref().map(|saved| &saved.options))?;
    exclusions::resolve(&mut options, &mut source)?;
    // The user's own event triggers have no business with pgmi's objects.
    source.silence_event_triggers()?;
    if saved.is_some() {
        // A publication that is made again would hide what the stream has missed.
        return if is_published {
            publication.watch(&options, &mut source).map(|()| true)
        } else {
            Ok(true)
        };
    }
    if !is_published {
        publication.create(OF_MOVE, true, &mut source)?;
    }
    extension::install(&mut source)?;
    publication.watch(&options, &mut source)?;
    let mut note = Every::new(Duration::from_secs(10));
    endpoints.interrupt().wait_until(Duration::from_millis(200), || {
        let tables = tables_to_publish(slot, &options, &mut source)?;
        let lacking = tables.len() - publish(slot, &tables, &mut source)?.len();
        if lacking > 0 && note.is_due() {
            log::info!(
                "waiting for the locks of {lacking} table(s) on the source, to publish them"
            );
        }
        Ok(lacking == 0)
    })?;
    Ok(true)
}

/// It does nothing while a cutover has taken this over, or the schema is not complete.
fn copy_unstreamed(endpoints: &Endpoints) -> Result<()> {
    let slot = &endpoints.slot;
    let mut target = endpoints.target.connect()?;
    let options = SubscriptionRow::require(&mut target, slot)?.options;
    // A foreign key of an unlogged table must not be checked against rows that are out of date.
    if !deferred::pending(&mut target, slot, Stage::CaughtUp)?.is_empty()
        || !MoveLock::Unstreamed.try_lock(&mut target, slot)?
    {
        return Ok(());
    }
    target.silence_event_triggers()?;
    let written = unstreamed::bring_in_step(
        (slot, &options),
        Occasion::Ahead,
        &mut endpoints.source.connect()?,
        &mut target,
    )?;
    if written.large_objects > 0 || written.rows > 0 {
        log::info!(
            "copied {} large object(s) and {} unlogged row(s) ahead",
            written.large_objects,
            written.rows
        );
    }
    Ok(())
}
