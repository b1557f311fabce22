//! Waits on the socket, and tells a dead link from a busy server.

use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::dialect::ServerDialect;
use pgmi_core::model::error::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Connection;
use crate::pg::interrupt::TICK;
use crate::pg::raw::Raw;
use crate::pg::stall::Stall;
use crate::pg::waker::Waker;

impl Connection {
    /// Waits until bytes arrive, or can be sent if `to_write`, for as long as the server is alive.
    pub fn wait(&mut self, to_write: bool) -> Result<()> {
        let mut stall = Stall::new();
        let _waiting = self.waits.as_ref().map(|waits| waits.begin(self.backend_pid));
        while !self.wait_for(to_write, TICK, None)? {
            // If the probe fails too, TCP keepalives decide.
            if self.deadline.is_none() && stall.is_due() {
                let is_dead = self.probe(&mut stall).unwrap_or(false);
                if is_dead {
                    return Err(Error::transient(format!(
                        "the link to the {} timed out",
                        self.side()
                    )));
                }
                stall.wait_again();
            }
        }
        Ok(())
    }

    /// Asks over a second connection what this one's backend is doing, and returns whether the link is dead.
    fn probe(&self, stall: &mut Stall) -> Result<bool> {
        let address = self.raw.address();
        let raw =
            self.server.open_raw(&address.each_ref().map(|(key, value)| (*key, value.as_str())))?;
        let mut probe = Self::new(raw, self.server.clone());
        probe.give_up_after(Stall::PROBE_TIMEOUT);
        probe.execute("SET search_path = ''")?;
        let has_workers =
            self.dialect != ServerDialect::Postgres && probe.holds(ServerDialect::HAS_EXTENSION)?;
        let query = Stall::probe(&if has_workers {
            ServerDialect::waits_for_worker("$1")
        } else {
            "false".to_owned()
        });
        let query = self.capabilities.spell(&query);
        let is_dead = stall
            .is_cut_off(probe.select_one(bind!(query, self.backend_pid))?, self.side())
            && !stall.may_be_slow(self.sent_bytes, |bytes| {
                probe.time_upload(bytes).unwrap_or(Stall::PROBE_TIMEOUT)
            });
        if is_dead {
            // The backend would keep its locks until its own keepalives notice.
            let end = "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity WHERE pid = $1";
            probe.execute(bind!(end, self.backend_pid))?;
        }
        Ok(is_dead)
    }

    /// As `wait`, but returns false after `timeout`, or when it is woken.
    pub fn wait_for(
        &mut self,
        to_write: bool,
        timeout: Duration,
        waker: Option<&Waker>,
    ) -> Result<bool> {
        self.server.interrupt.check()?;
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(Error::transient(format!("the {} did not answer", self.server.side)));
        }
        // Older releases of libpq read only a part of a full TLS record. The rest waits in OpenSSL, where `poll` cannot see it.
        let may_hold_input = !self.has_read_again && self.raw.is_encrypted();
        let timeout = if may_hold_input { Duration::ZERO } else { timeout };
        let socket = self.raw.socket().ok_or_else(|| self.lost())?;
        let wanted = PollFlags::IN | if to_write { PollFlags::OUT } else { PollFlags::empty() };
        let mut sockets = vec![PollFd::new(&socket, wanted)];
        sockets.extend(waker.map(|waker| PollFd::new(&waker.0, PollFlags::IN)));
        let ready = match poll(&mut sockets, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => sockets[0].revents(),
            Err(error) => {
                return Err(Error::transient(error).context("cannot wait on a socket"));
            }
        };
        if let (Some(waker), Some(polled)) = (waker, sockets.get(1))
            && !polled.revents().is_empty()
        {
            waker.reset();
        }
        self.has_read_again = ready.is_empty();
        if may_hold_input || !(ready - PollFlags::OUT).is_empty() {
            self.attempt(Raw::consume_input)?;
        }
        Ok(may_hold_input || !ready.is_empty())
    }
}
