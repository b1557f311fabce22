//! pgmi's advisory locks on the target. The first key is the kind, and the second a hash of the slot's
//! name. Every release must use the same numbers.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::query::Query;

use crate::pg::Connection;

#[derive(Clone, Copy)]
pub(super) enum LockKind {
    /// Held by the one process that applies changes.
    Subscription = 0x7067_6d69,
    /// Shared by its connections that write for the stream.
    Session,
    /// Shared by those who ask it to pause.
    Pause,
    /// Held while the state tables are created, migrated or dropped.
    Schema,
    /// Shared by commands that apply changes only while no client does.
    StandIn,
    /// Shared by clients that wait for such a command to give way.
    Waiting,
    /// As `Session`, for the connections that sync tables. They outlast a session.
    Sync,
    /// Held while a row is added to `pgmi.deferred_ddl`.
    DeferredDdl,
    /// Held by the one command that may move a cutover on or undo it.
    Cutover,
    /// Shared by that command's connection to the source. It is the only kind that is taken there.
    CutoverSource,
    /// Shared by the connections that prefetch.
    Prefetch,
    /// Held by the one `pgmi migrate` of a move.
    Move,
    /// As `Cutover`, for a whole move.
    MoveCutover,
    /// Held by the one connection that writes what the stream does not carry.
    Unstreamed,
}

impl LockKind {
    /// A subquery for the process ids that hold the lock of the slot in `$1`.
    pub fn holders(self) -> String {
        format!(
            "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2 \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
             AND classid = {} AND objid = hashtext($1)::oid",
            self as i32
        )
    }

    pub fn is_held(self, target: &mut Connection, slot: &str) -> Result<bool> {
        target.holds(bind!(format!("EXISTS ({})", self.holders()), slot))
    }

    pub fn try_lock(self, target: &mut Connection, slot: &str) -> Result<bool> {
        target.holds(bind!("pg_try_advisory_lock($1, hashtext($2))", self as i32, slot))
    }

    pub fn unlock(self, slot: &str) -> Query<'static> {
        bind!("SELECT pg_advisory_unlock($1, hashtext($2))", self as i32, slot)
    }

    pub fn lock_for_transaction(self, slot: &str) -> Query<'static> {
        bind!("SELECT pg_advisory_xact_lock($1, hashtext($2))", self as i32, slot)
    }

    pub fn lock_shared(self, slot: &str) -> Query<'static> {
        bind!("SELECT pg_advisory_lock_shared($1, hashtext($2))", self as i32, slot)
    }

    pub fn unlock_shared(self, slot: &str) -> Query<'static> {
        bind!("SELECT pg_advisory_unlock_shared($1, hashtext($2))", self as i32, slot)
    }
}
