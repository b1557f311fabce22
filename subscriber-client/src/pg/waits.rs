//! Which backends some threads are waiting for at this moment, so that another thread can ask the server why.

use std::sync::{Arc, Mutex};

use super::interrupt::lock;

/// Clones share their values.
#[derive(Clone, Default)]
pub struct Waits(Arc<Mutex<Vec<i32>>>);

/// The wait lasts until this is dropped.
pub(super) struct Waiting(Waits, i32);

impl Waits {
    pub fn backend_pids(&self) -> Vec<i32> {
        lock(&self.0).clone()
    }

    pub(super) fn begin(&self, backend_pid: i32) -> Waiting {
        lock(&self.0).push(backend_pid);
        Waiting(self.clone(), backend_pid)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        lock(&self.0.0).retain(|&pid| pid != self.1);
    }
}
