//! One process applies a subscription's changes, by holding an advisory lock on the target.
//!
//! It holds the lock on a connection that sends heartbeats, and waits for nothing. So a holder that has
//! lost its host or its link can be told from one that is busy.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};

use super::activity::ActivityReporter;
use super::heartbeat::{self, BulkWrites};
use super::locks::LockKind;
use super::target_session::TargetSession;
use crate::pg::{Connection, Server, Task, lock, settle_workers};
use crate::telemetry::Metrics;

const RETRY: Duration = Duration::from_millis(20);
/// A holder that sends no heartbeat for this long is taken to be gone.
const EXPIRY: Duration = Duration::from_secs(10);
/// A killed client's last statement can show as one or two heartbeats.
const MIN_HEARTBEATS: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Holder {
    /// `pgmi run`. It waits for a stand-in to give way.
    Client,
    /// A command that replicates only while no client wants to.
    StandIn,
    /// `pgmi drop`.
    Other,
}

pub struct SubscriptionLock {
    heartbeat: Task<()>,
    bulk_writes: BulkWrites,
    reporter: Arc<Mutex<Option<ActivityReporter>>>,
    slot: String,
    pid: i32,
}

/// Under Patroni, a primary that restarts is a standby first.
pub fn check_is_primary(target: &Connection) -> Result<()> {
    if !target.is_standby() {
        return Ok(());
    }
    let side = target.side();
    Err(Error::transient(format!("the {side} is in recovery, and takes no writes"))
        .with_hint(format!("unless it is about to be promoted, name the primary in --{side}")))
}

impl SubscriptionLock {
    /// Fails if a live client holds it.
    pub fn acquire(target: &Server, slot: &str, holder: Holder) -> Result<Self> {
        Self::try_acquire(target, slot, holder)?.ok_or_else(|| {
            Error::stop(
                format!("another pgmi is already running for slot {slot} on this target"),
                "stop it first, or give a second subscription its own --slot",
            )
        })
    }

    pub fn try_acquire(target: &Server, slot: &str, holder: Holder) -> Result<Option<Self>> {
        let mut connection = target.connect()?;
        check_is_primary(&connection)?;
        if holder == Holder::StandIn {
            connection.execute(LockKind::StandIn.lock_shared(slot))?;
        }
        let holders = LockKind::Subscription.holders();
        let mut last_beat = Vec::new();
        let mut beats = 0;
        let mut quiet_since = Instant::now();
        let mut is_waiting = false;
        while !LockKind::Subscription.try_lock(&mut connection, slot)? {
            let is_stand_in =
                format!("EXISTS ({holders} INTERSECT {})", LockKind::StandIn.holders());
            if holder == Holder::Client && connection.holds(bind!(is_stand_in, slot))? {
                beats = 0;
                if !is_waiting {
                    log::info!("taking over from a command that replicates while no client runs");
                    connection.execute(LockKind::Waiting.lock_shared(slot))?;
                    is_waiting = true;
                }
            }
            // Another role's activity is hidden, and counts as alive.
            let beat = format!(
                "SELECT coalesce(query_start, date_trunc('second', clock_timestamp())) \
                 FROM pg_stat_activity WHERE pid IN ({holders})"
            );
            let beat: Vec<String> = connection.column(bind!(beat, slot))?;
            if beat != last_beat {
                (last_beat, beats, quiet_since) = (beat, beats + 1, Instant::now());
            }
            if beats >= MIN_HEARTBEATS {
                return Ok(None);
            }
            if quiet_since.elapsed() > EXPIRY {
                log::warn!(
                    "the last client has shown no sign of life, so its connections are ended"
                );
                connection.end_backends(bind!(&holders, slot), Duration::ZERO)?;
                quiet_since = Instant::now();
            }
            target.interrupt.sleep(RETRY)?;
        }
        if is_waiting {
            connection.execute(LockKind::Waiting.unlock_shared(slot))?;
        }
        let pid = connection.backend_pid();
        let bulk_writes = BulkWrites::default();
        let reported = bulk_writes.clone();
        let reporter: Arc<Mutex<Option<ActivityReporter>>> = Arc::default();
        let own_reporter = reporter.clone();
        let heartbeat = Task::spawn(&target.interrupt, move |own| {
            heartbeat::beat(connection, &reported, &own_reporter, &own)
        });
        Ok(Some(Self { heartbeat, bulk_writes, reporter, slot: slot.into(), pid }))
    }

    /// From now on, the heartbeat stores for `pgmi status` what these metrics observe.
    pub fn report(&self, metrics: &Metrics) {
        lock(&self.reporter).get_or_insert_with(|| ActivityReporter::new(&self.slot, metrics));
    }

    pub fn is_held_by_anyone(target: &mut Connection, slot: &str) -> Result<bool> {
        LockKind::Subscription.is_held(target, slot)
    }

    /// Whether a client waits for a stand-in to give way.
    pub fn is_wanted(target: &mut Connection, slot: &str) -> Result<bool> {
        LockKind::Waiting.is_held(target, slot)
    }

    pub fn is_lost(&self) -> bool {
        self.heartbeat.is_finished()
    }

    /// Ends the connections of earlier sessions, whose COMMIT may still be on its way, and returns
    /// `connection` as the first of a new one.
    pub fn open_session(
        &self,
        target: &Server,
        mut connection: Connection,
    ) -> Result<(TargetSession, Connection)> {
        let slot = &self.slot;
        let session = TargetSession {
            target: target.clone(),
            slot: slot.clone(),
            bulk_writes: self.bulk_writes.clone(),
            lock_pid: self.pid,
            kind: LockKind::Session,
        };
        session.check(&mut connection)?;
        target.interrupt.wait_until(RETRY, || {
            let is_taken = LockKind::Session.try_lock(&mut connection, slot)?;
            if !is_taken {
                connection
                    .end_backends(bind!(LockKind::Session.holders(), slot), Duration::ZERO)?;
            }
            Ok(is_taken)
        })?;
        session.join(&mut connection)?;
        connection.execute(LockKind::Session.unlock(slot))?;
        settle_workers(&mut connection)?;
        Ok((session, connection))
    }
}
