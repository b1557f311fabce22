//! Cancelling a long read of pgmi's when another session waits for its table. That may be apply with a TRUNCATE, or a
//! migration behind which the whole application queues.

use std::time::Duration;

use super::interrupt::{Interrupt, Task};
use super::server::Server;

const POLL: Duration = Duration::from_millis(250);
/// How long another session may wait for the lock of a table that is being read.
const MAX_BLOCKING: &str = "500 ms";

/// `readers` is a query for process ids. They are watched until the task is dropped.
pub fn give_way(server: &Server, readers: String) -> Task<()> {
    let server = server.clone();
    Task::spawn(&server.interrupt.clone(), move |own: Interrupt| {
        own.sleep(POLL)?;
        let mut connection = server.interrupted_by(&own).connect()?;
        let cancel = connection.spell(&format!(
            "SELECT pg_cancel_backend(reader) FROM ({readers}) AS readers (reader) WHERE reader IN ( \
             SELECT unnest(pg_blocking_pids(pid)) FROM pg_locks WHERE locktype = 'relation' \
             AND NOT granted AND waitstart < clock_timestamp() - interval '{MAX_BLOCKING}')"
        ));
        loop {
            connection.execute(cancel.clone())?;
            own.sleep(POLL)?;
        }
    })
}
