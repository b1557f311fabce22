//! Finding out why a server is silent, by asking it over a second connection.
//!
//! Long work and lock waits are both normal, so no timeout can tell them from a dead link. But a
//! backend that waits for us while we wait for it can only mean the link.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::raw::Raw;
use super::{Connection, Server, bind};
use crate::model::error::{Error, Result};
use crate::model::sql;

const FIRST_PROBE: Duration = Duration::from_secs(2);
const BETWEEN_PROBES: Duration = Duration::from_secs(4);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const PROBES_TO_GIVE_UP: u32 = 3;

#[derive(Deserialize, PartialEq)]
struct Backend {
    waits_for_client: bool,
    copied_bytes: Option<i64>,
    blockers: Vec<i32>,
}

/// One stretch of silence.
pub(super) struct Stall {
    next_probe: Instant,
    last_seen: Option<Backend>,
    unchanged_probes: u32,
}

impl Stall {
    pub fn new() -> Self {
        Self { next_probe: Instant::now() + FIRST_PROBE, last_seen: None, unchanged_probes: 0 }
    }

    pub fn check(&mut self, silent: &Raw, pid: i32, server: &Server) -> Result<()> {
        if Instant::now() < self.next_probe {
            return Ok(());
        }
        // If the probe fails too, TCP keepalives decide.
        let is_dead = self.probe(silent, pid, server).unwrap_or(false);
        self.next_probe = Instant::now() + BETWEEN_PROBES;
        if is_dead {
            return Err(Error::transient(format!("the link to the {} timed out", server.side)));
        }
        Ok(())
    }

    fn probe(&mut self, silent: &Raw, pid: i32, server: &Server) -> Result<bool> {
        let address = silent.address();
        let raw =
            server.open_raw(&address.each_ref().map(|(key, value)| (*key, value.as_str())))?;
        let mut probe = Connection::new(raw, server.clone());
        probe.give_up_after(PROBE_TIMEOUT);
        probe.execute("SET search_path = ''")?;
        let backend: Option<Backend> = probe.select_one(bind!(
            "SELECT coalesce(wait_event IN ('ClientRead', 'ClientWrite'), false) AS waits_for_client, \
             bytes_processed AS copied_bytes, pg_catalog.pg_blocking_pids(pid) AS blockers \
             FROM pg_catalog.pg_stat_activity LEFT JOIN pg_catalog.pg_stat_progress_copy USING (pid) \
             WHERE pid = $1", pid
        ))?;
        let has_changed = backend != self.last_seen;
        if let Some(Backend { blockers, .. }) = &backend
            && has_changed
            && !blockers.is_empty()
        {
            log::warn!(
                "waiting on the {} for the transaction of process {} to end",
                server.side,
                sql::list(blockers)
            );
        }
        let is_cut_off = backend.as_ref().is_none_or(|backend| backend.waits_for_client);
        self.unchanged_probes = if has_changed { 0 } else { self.unchanged_probes } + 1;
        let is_dead = is_cut_off && self.unchanged_probes >= PROBES_TO_GIVE_UP;
        if is_dead && backend.is_some() {
            // It would keep its locks until its own keepalives notice.
            probe.execute(bind!("SELECT pg_catalog.pg_terminate_backend($1)", pid))?;
        }
        self.last_seen = backend;
        Ok(is_dead)
    }
}
