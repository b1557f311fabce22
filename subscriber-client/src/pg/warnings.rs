//! The warnings that servers send. libpq hands each to the thread that reads the connection.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

/// A walsender that waits for a standby repeats its warning at every message from its client.
const BETWEEN_REPEATS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct Warnings {
    pub has_any: bool,
    /// That plugin has only one, for a publication that it passes over.
    pub has_one_of_pgoutput: bool,
}

thread_local! {
    static RECEIVED: Cell<Warnings> = const { Cell::new(Warnings { has_any: false, has_one_of_pgoutput: false }) };
    static LAST_LOGGED: RefCell<Option<(String, Instant)>> = const { RefCell::new(None) };
}

/// What the connections of this thread have received since the last call.
#[inline]
pub fn take_warnings() -> Warnings {
    RECEIVED.take()
}

/// `file` is the one in the server's source code that has raised it.
pub(super) fn receive(message: String, file: &str) {
    let has_one_of_pgoutput = RECEIVED.get().has_one_of_pgoutput || file == "pgoutput.c";
    RECEIVED.set(Warnings { has_any: true, has_one_of_pgoutput });
    LAST_LOGGED.with_borrow_mut(|last| {
        if last.as_ref().is_none_or(|(text, at)| *text != message || at.elapsed() > BETWEEN_REPEATS)
        {
            log::warn!("a server says: {message}");
            *last = Some((message, Instant::now()));
        }
    });
}
