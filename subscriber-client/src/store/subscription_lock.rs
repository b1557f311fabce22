//! One applier per subscription, by advisory locks on the target.
//!
//! The client holds the lease on a connection that does nothing but show signs of life. Every
//! connection that writes holds the fence in shared mode, so a new client can wait for the last
//! connections of a dead one, whose COMMIT may still be on its way.

use std::time::{Duration, Instant};

use super::heartbeat::{self, Activity};
use crate::model::error::{Error, Result};
use crate::model::interrupt::{Interrupt, Task};
use crate::model::sql::literal;
use crate::pg::{Connection, Server};

const RETRY: Duration = Duration::from_millis(20);
/// A holder that shows no sign of life for this long has lost its host or its link.
const EXPIRY: Duration = Duration::from_secs(10);
/// A killed client's last statement can show as one or two beats.
const MIN_HEARTBEATS: u32 = 4;

/// The first key of each advisory lock. The second is a hash of the slot's name.
#[derive(Clone, Copy)]
pub(super) enum LockKind {
    Subscription = 0x7067_6d69,
    Session,
    Pause,
    Schema,
    /// Held beside the lease by a command that only stands in for a client.
    StandIn,
    /// Held by a client that waits for the lease.
    Waiting,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Holder {
    /// `pgmi run`. It waits for a stand-in to give way.
    Client,
    /// A command that replicates only while no client wants to.
    StandIn,
    /// `pgmi drop`.
    Other,
}

impl LockKind {
    pub fn keys(self, slot: &str) -> String {
        format!("{}, hashtext({})", self as i32, literal(slot))
    }

    /// Selects the process ids that hold the lock.
    pub fn holders(self, slot: &str) -> String {
        format!(
            "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2 \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
             AND classid = {} AND objid = hashtext({})::oid",
            self as i32,
            literal(slot)
        )
    }

    fn try_lock(self, target: &mut Connection, slot: &str) -> Result<bool> {
        target.holds(&format!("pg_try_advisory_lock({})", self.keys(slot)))
    }
}

pub struct SubscriptionLock {
    heartbeat: Task<()>,
    activity: Activity,
    slot: String,
    pid: i32,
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
        if holder == Holder::StandIn {
            connection.execute(&format!(
                "SELECT pg_advisory_lock_shared({})",
                LockKind::StandIn.keys(slot)
            ))?;
        }
        let mut is_waiting = false;
        let (mut last_beat, mut beats, mut quiet_since) = (Vec::new(), 0, Instant::now());
        while !LockKind::Subscription.try_lock(&mut connection, slot)? {
            let is_stand_in = format!(
                "EXISTS ({} INTERSECT {})",
                LockKind::Subscription.holders(slot),
                LockKind::StandIn.holders(slot)
            );
            if holder == Holder::Client && connection.holds(&is_stand_in)? {
                beats = 0;
                if !std::mem::replace(&mut is_waiting, true) {
                    log::info!("taking over from a command that replicates while no client runs");
                    connection.execute(&format!(
                        "SELECT pg_advisory_lock_shared({})",
                        LockKind::Waiting.keys(slot)
                    ))?;
                }
            }
            // Another role's activity is hidden, and counts as alive.
            let beat: Vec<String> = connection.column(&format!(
                "SELECT coalesce(query_start, date_trunc('second', clock_timestamp())) \
                 FROM pg_stat_activity WHERE pid IN ({})",
                LockKind::Subscription.holders(slot)
            ))?;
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
                connection.end_backends(&LockKind::Subscription.holders(slot), Duration::ZERO)?;
                quiet_since = Instant::now();
            }
            target.interrupt.sleep(RETRY)?;
        }
        if is_waiting {
            connection.execute(&format!(
                "SELECT pg_advisory_unlock_shared({})",
                LockKind::Waiting.keys(slot)
            ))?;
        }
        let (pid, activity) = (connection.backend_pid(), Activity::default());
        let reported = activity.clone();
        let heartbeat =
            Task::spawn(&target.interrupt, move |own| heartbeat::beat(connection, &reported, &own));
        Ok(Some(Self { heartbeat, activity, slot: slot.into(), pid }))
    }

    pub fn is_held_by_anyone(target: &mut Connection, slot: &str) -> Result<bool> {
        target.holds(&format!("EXISTS ({})", LockKind::Subscription.holders(slot)))
    }

    /// Whether a client waits for a stand-in to give way.
    pub fn is_wanted(target: &mut Connection, slot: &str) -> Result<bool> {
        target.holds(&format!("EXISTS ({})", LockKind::Waiting.holders(slot)))
    }

    pub fn is_lost(&self) -> bool {
        self.heartbeat.is_finished()
    }

    /// Ends the connections of earlier sessions, and returns the first of a new one.
    pub fn open_session(&self, target: &Server) -> Result<(TargetSession, Connection)> {
        let (slot, activity) = (&self.slot, self.activity.clone());
        let target_session =
            TargetSession { target: target.clone(), slot: slot.clone(), activity, pid: self.pid };
        let mut connection = target.connect()?;
        target_session.check(&mut connection)?;
        while !LockKind::Session.try_lock(&mut connection, slot)? {
            connection.end_backends(&LockKind::Session.holders(slot), Duration::ZERO)?;
            target.interrupt.sleep(RETRY)?;
        }
        target_session.join(&mut connection)?;
        connection
            .execute(&format!("SELECT pg_advisory_unlock({})", LockKind::Session.keys(slot)))?;
        Ok((target_session, connection))
    }
}

/// Opens the target connections that may write.
#[derive(Clone)]
pub struct TargetSession {
    pub target: Server,
    pub slot: String,
    pub activity: Activity,
    pid: i32,
}

impl TargetSession {
    pub fn interrupted_by(&self, interrupt: &Interrupt) -> Self {
        Self { target: self.target.interrupted_by(interrupt), ..self.clone() }
    }

    pub fn connect(&self) -> Result<Connection> {
        let mut connection = self.target.connect()?;
        self.join(&mut connection).map(|()| connection)
    }

    /// Commits there do not wait for the disk. Nothing is acknowledged before a later one has.
    pub fn join(&self, connection: &mut Connection) -> Result<()> {
        let keys = LockKind::Session.keys(&self.slot);
        connection.execute(&format!(
            "SET synchronous_commit = off; SELECT pg_advisory_lock_shared({keys})"
        ))?;
        self.check(connection)
    }

    pub fn check(&self, connection: &mut Connection) -> Result<()> {
        if connection.holds(&format!(
            "{} IN ({})",
            self.pid,
            LockKind::Subscription.holders(&self.slot)
        ))? {
            return Ok(());
        }
        Err(Error::Unavailable(
            "lost the connection that holds the subscription on the target".into(),
        ))
    }
}
