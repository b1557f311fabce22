//! Asking threads to stop. Every wait in the client looks at one of these.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pgmi_core::model::error::{Error, Result};

use super::label;

/// The longest that a wait goes without looking.
pub const TICK: Duration = Duration::from_millis(25);

/// A thread's panic is reported where it is joined, so a poisoned mutex is no further error.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Raising an interrupt raises its children too.
#[derive(Clone, Default)]
pub struct Interrupt {
    own: Arc<AtomicBool>,
    parent: Option<Arc<Interrupt>>,
}

impl Interrupt {
    /// Raised when the flag is set.
    pub fn from_flag(own: Arc<AtomicBool>) -> Self {
        Self { own, parent: None }
    }

    pub fn child(&self) -> Self {
        Self { own: Arc::default(), parent: Some(Arc::new(self.clone())) }
    }

    pub fn raise(&self) {
        self.own.store(true, Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        if self.own.load(Relaxed) {
            return Err(Error::interrupted());
        }
        self.parent.as_deref().map_or(Ok(()), Self::check)
    }

    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.check()?;
            thread::park_timeout(left.min(TICK));
        }
        self.check()
    }

    /// Calls `is_done` until it returns true, and sleeps for `poll` in between. Returns false once `limit` has passed.
    pub fn wait_for(
        &self,
        poll: Duration,
        limit: Duration,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<bool> {
        let began = Instant::now();
        while !is_done()? {
            if began.elapsed() > limit {
                return Ok(false);
            }
            self.sleep(poll)?;
        }
        Ok(true)
    }

    /// As `wait_for`, with no limit.
    pub fn wait_until(&self, poll: Duration, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.wait_for(poll, Duration::MAX, is_done).map(drop)
    }
}

/// A short wait for another thread or process, which no signal ends.
pub fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    Interrupt::default()
        .wait_for(Duration::from_millis(1), limit, || Ok(condition()))
        .unwrap_or(false)
}

/// A thread that is interrupted, and waited for, when this is dropped.
pub struct Task<T> {
    interrupt: Interrupt,
    thread: Option<JoinHandle<Result<T>>>,
}

impl<T: Send + 'static> Task<T> {
    pub fn spawn(
        parent: &Interrupt,
        work: impl FnOnce(Interrupt) -> Result<T> + Send + 'static,
    ) -> Self {
        let interrupt = parent.child();
        let own = interrupt.clone();
        let label = label::current();
        Self { interrupt, thread: Some(thread::spawn(move || label::with(label, || work(own)))) }
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        holds_within(timeout, || self.is_finished())
    }

    pub fn interrupt(&self) {
        self.interrupt.raise();
    }

    pub fn join(mut self) -> Result<T> {
        self.thread.take().map_or(Err(Error::interrupted()), |thread| joined(thread.join()))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.interrupt.raise();
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

/// Tells when a period has passed.
pub struct Every {
    period: Duration,
    last: Instant,
}

impl Every {
    pub fn new(period: Duration) -> Self {
        Self { period, last: Instant::now() }
    }

    pub fn is_due(&mut self) -> bool {
        let is_due = self.last.elapsed() >= self.period;
        if is_due {
            self.last = Instant::now();
        }
        is_due
    }
}

/// The result of a thread. Its panic has already been printed.
pub fn joined<T>(outcome: std::thread::Result<Result<T>>) -> Result<T> {
    outcome.unwrap_or_else(|_| Err(Error::fatal("a thread failed; please report this")))
}
