//! The two servers of a subscription.

use super::interrupt::Interrupt;
use super::server::Server;

/// The two servers and the slot that ties them.
#[derive(Clone)]
pub struct Endpoints {
    pub source: Server,
    pub target: Server,
    pub slot: String,
    /// The shell command that starts a relay near the source.
    pub relay: Option<String>,
}

impl Endpoints {
    pub fn interrupt(&self) -> &Interrupt {
        &self.target.interrupt
    }

    /// The same two servers in each other's role, tied by another slot.
    pub fn swapped(&self, slot: String) -> Self {
        Self {
            source: self.target.as_other_side(),
            target: self.source.as_other_side(),
            slot,
            relay: None,
        }
    }

    /// Other databases of the same two servers, tied by another slot.
    pub fn in_databases(&self, source: &str, target: &str, slot: &str) -> Self {
        Self {
            source: self.source.in_database(source),
            target: self.target.in_database(target),
            slot: slot.to_owned(),
            relay: self.relay.clone(),
        }
    }

    pub fn interrupted_by(&self, interrupt: &Interrupt) -> Self {
        Self {
            source: self.source.interrupted_by(interrupt),
            target: self.target.interrupted_by(interrupt),
            ..self.clone()
        }
    }
}
