//! The target connections that may write for a subscription. Each holds a shared lock, by which the
//! next session finds and ends them.

use std::time::Duration;

use super::Activity;
use super::locks::LockKind;
use crate::model::error::{Error, Result};
use crate::model::interrupt::{Interrupt, TICK};
use crate::pg::settings::{Scope, durable_commits};
use crate::pg::{Connection, Server, bind};

#[derive(Clone)]
pub struct TargetSession {
    pub target: Server,
    pub slot: String,
    pub activity: Activity,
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
        while LockKind::Sync.is_held(control, &self.slot)? {
            control.end_backends(bind!(LockKind::Sync.holders(), self.slot), Duration::ZERO)?;
            self.target.interrupt.sleep(TICK)?;
        }
        control.settle_workers()
    }

    pub fn connect(&self) -> Result<Connection> {
        let mut connection = self.target.connect()?;
        self.join(&mut connection)?;
        Ok(connection)
    }

    /// Commits there do not wait for the disk. Nothing is acknowledged before a later one has.
    pub fn join(&self, connection: &mut Connection) -> Result<()> {
        // Citus has its workers commit next, so a commit that a crash undid would leave rows without their position.
        let commits = if connection.loads_citus {
            bind!(format!("SELECT {}", durable_commits(Scope::Session)))
        } else {
            "SET synchronous_commit = off".into()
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
