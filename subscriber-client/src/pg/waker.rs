//! Lets one thread end another's wait on a connection.

use std::os::fd::OwnedFd;

use pgmi_core::model::error::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};

pub struct Waker(pub(super) OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|error| Error::transient(error).context("cannot open an eventfd"))
    }

    /// Ends the present wait, or else the next. The write fails only if that is already arranged.
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// The read fails only if no one has called `wake`.
    pub(super) fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
