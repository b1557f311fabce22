//! A replication stream as apply sees it. A thread feeds it, from a walsender or from a relay.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, SendTimeoutError, Sender};
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::StreamOption;
use pgmi_wire::Lsn;

use super::publication_monitor::PublicationMonitor;
use crate::pg::{Interrupt, TICK, Task, Waker};

const QUEUED_EVENTS: usize = 32;

pub enum Event {
    /// Bytes in pgmi's stream format, and the source's clock when it sent the last of them.
    Frames { bytes: Vec<u8>, sent_at: i64 },
    /// Every commit before this position has been sent.
    Position { lsn: Lsn, wants_reply: bool },
    /// The stream has ended, and can go on only as a new one that has this option.
    NeedsOption(StreamOption),
}

/// What the stream's reader has to tell the source.
pub struct Feedback {
    flushed_lsn: AtomicU64,
    is_eager: AtomicBool,
    /// Tells the thread to look at these, and at its interrupt.
    pub(super) waker: Waker,
}

impl Feedback {
    /// Lets the source forget all before `lsn`, which must be durable on the target.
    pub fn acknowledge(&self, lsn: Lsn) {
        self.flushed_lsn.fetch_max(lsn.0, SeqCst);
        self.waker.wake();
    }

    /// While someone waits for a position, the source is asked for its own more often.
    pub fn set_eager(&self, is_eager: bool) {
        if self.is_eager.swap(is_eager, SeqCst) != is_eager {
            self.waker.wake();
        }
    }

    pub fn flushed_lsn(&self) -> Lsn {
        Lsn(self.flushed_lsn.load(SeqCst))
    }

    pub fn is_eager(&self) -> bool {
        self.is_eager.load(SeqCst)
    }
}

/// Where a stream's events come from.
pub trait Feed: Send + 'static {
    /// Delivers events until the stream ends or `outlet` fails.
    fn run(&mut self, outlet: &Outlet) -> Result<()>;

    /// Sends the last acknowledgement, and waits a moment for the source to release the slot.
    fn end(&mut self, feedback: &Feedback) -> Result<()>;
}

/// The feeding thread's side of a `ChangeStream`.
pub struct Outlet {
    events: Sender<Event>,
    pub feedback: Arc<Feedback>,
    pub interrupt: Interrupt,
    monitor: Option<PublicationMonitor>,
}

impl Outlet {
    /// Fails if the stream has to end.
    pub fn check(&self) -> Result<()> {
        self.interrupt.check()?;
        self.monitor.iter().try_for_each(PublicationMonitor::check)
    }

    /// While the reader has no room, `meanwhile` keeps the source from taking it for dead.
    pub fn deliver(
        &self,
        mut event: Event,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        loop {
            match self.events.send_timeout(event, TICK) {
                Ok(()) => return Ok(()),
                Err(SendTimeoutError::Timeout(unsent)) => event = unsent,
                Err(SendTimeoutError::Disconnected(_)) => return Err(Error::interrupted()),
            }
            self.check()?;
            meanwhile()?;
        }
    }
}

/// Dropping it sends the last acknowledgement and ends the stream.
pub struct ChangeStream {
    feedback: Arc<Feedback>,
    /// The last event, if it was `NeedsOption`. Each later call returns it again.
    needed: Option<StreamOption>,
    events: Receiver<Event>,
    task: Option<Task<()>>,
}

impl ChangeStream {
    /// `start` must be durable on the target, since it is acknowledged at once. The stream ends if the
    /// monitor fails.
    pub fn spawn(
        mut feed: impl Feed,
        start: Lsn,
        monitor: Option<&PublicationMonitor>,
    ) -> Result<Self> {
        let (sender, events) = crossbeam_channel::bounded(QUEUED_EVENTS);
        let feedback = Arc::new(Feedback {
            flushed_lsn: start.0.into(),
            is_eager: false.into(),
            waker: Waker::new()?,
        });
        let shared = feedback.clone();
        let monitor = monitor.cloned();
        // It has no parent, so that a signal leaves it time to acknowledge what was just applied.
        let task = Task::spawn(&Interrupt::default(), move |interrupt| {
            let outlet = Outlet { events: sender, feedback: shared, interrupt, monitor };
            let outcome = feed.run(&outlet);
            if outcome.as_ref().is_err_and(Error::is_interrupted) {
                let _ = feed.end(&outlet.feedback);
            }
            outcome
        });
        Ok(Self { feedback, needed: None, events, task: Some(task) })
    }

    pub fn feedback(&self) -> &Arc<Feedback> {
        &self.feedback
    }

    pub fn has_event(&self) -> bool {
        !self.events.is_empty()
    }

    /// The next event, or `None` after `timeout`. The stream's error comes after its last event.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<Event>> {
        if let Some(option) = &self.needed {
            return Ok(Some(Event::NeedsOption(option.clone())));
        }
        match self.events.recv_timeout(timeout) {
            Ok(Event::NeedsOption(option)) => {
                Ok(Some(Event::NeedsOption(self.needed.insert(option).clone())))
            }
            Ok(event) => Ok(Some(event)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                self.task.take().map_or(Ok(()), Task::join)?;
                Err(Error::transient("the source ended the stream"))
            }
        }
    }
}

impl Drop for ChangeStream {
    fn drop(&mut self) {
        self.task.iter().for_each(Task::interrupt);
        self.feedback.waker.wake();
    }
}
