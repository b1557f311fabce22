//! The target connections that may write for a subscription. Each holds a shared lock, by which the
//! next session finds and ends them.

use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::settings::{Scope, durable_commits};

use super::heartbeat::BulkWrites;
use super::locks::LockKind;
use crate::pg::{Connection, Interrupt, Server, TICK, Task, settle_workers};

#[derive(Clone)]
pub struct TargetSession {
    pub target: Server,
    pub slot: String,
    pub bulk_writes: BulkWrites,
    /// The backend that holds the `SubscriptionLock`.
    pub(super) lock_pid: i32,
    pub(super) kind: LockKind,
}

impl TargetSession {
    pub fn interrupted_by(&self, interrupt: &Interrupt) -> Self {
        Self { target: self.target.interrupted_by(interrupt), ..self.clone() }
    }

    /// For the connections that sync tables, which a new session leaves alone.
    pub fn for_syncs(&self) -> Self {
        Self { kind: LockKind::Sync, ..self.clone() }
    }

    /// Ends those that an earlier client or a failure has left, whose COMMIT may still be on its way.
    pub fn end_sync_connections(&self, control: &mut Connection) -> Result<()> {
        self.target.interrupt.wait_until(TICK, || {
            let is_held = LockKind::Sync.is_held(control, &self.slot)?;
            if is_held {
                control.end_backends(bind!(LockKind::Sync.holders(), self.slot), Duration::ZERO)?;
            }
            Ok(!is_held)
        })?;
        settle_workers(control)
    }

    pub fn connect(&self) -> Result<Connection> {
        let mut connection = self.target.connect()?;
        self.join(&mut connection)?;
        Ok(connection)
    }

    pub fn connect_in_background(&self) -> Task<Connection> {
        let session = self.clone();
        Task::spawn(&self.target.interrupt, move |own| session.interrupted_by(&own).connect())
    }

    /// Commits there do not wait for the disk. Nothing is acknowledged before a later one has.
    pub fn join(&self, connection: &mut Connection) -> Result<()> {
        let commits = if connection.dialect().may_commit_asynchronously() {
            "SET synchronous_commit = off".into()
        } else {
            bind!(format!("SELECT {}", durable_commits(Scope::Session)))
        };
        connection.run_all([commits, self.kind.lock_shared(&self.slot)])?;
        connection.silence_event_triggers()?;
        self.check(connection)
    }

    /// Fails unless this process still holds the subscription.
    pub fn check(&self, connection: &mut Connection) -> Result<()> {
        let is_held = format!("$2 IN ({})", LockKind::Subscription.holders());
        if connection.holds(bind!(is_held, self.slot, self.lock_pid))? {
            return Ok(());
        }
        Err(Error::transient("lost the connection that holds the subscription on the target"))
    }
}
