//! libpq's pipeline mode, which sends statements without waiting for each answer.

use std::ffi::CStr;
use std::time::Instant;

use pgmi_core::model::error::Result;

use super::Connection;
use crate::pg::raw::{Raw, Status};
use crate::pg::reply::Reply;

impl Connection {
    /// Queues a prepare in the pipeline.
    pub fn queue_prepare(&mut self, name: &CStr, statement: &str, types: &[u32]) -> Result<()> {
        let statement = self.encode(statement)?;
        self.enter_pipeline()?;
        self.sent_bytes += statement.count_bytes();
        self.attempt(|raw| raw.send_prepare(name, &statement, types))
    }

    /// Queues a prepared statement in the pipeline.
    pub fn queue(&mut self, name: &CStr, values: &[Option<&[u8]>], binary: bool) -> Result<()> {
        self.enter_pipeline()?;
        self.sent_bytes += values.iter().flatten().map(|value| value.len()).sum::<usize>();
        self.attempt(|raw| raw.send_prepared(name, values, binary))
    }

    /// Ends the pipeline, if one is open, and returns a reply for each thing that was queued.
    pub fn sync(&mut self) -> Result<Vec<Reply>> {
        if !self.in_pipeline {
            return Ok(Vec::new());
        }
        let began = Instant::now();
        if self.send_sync()? { self.timed_replies(began) } else { self.replies() }
    }

    /// Sends what is queued, with a sync point after it. Returns false if nothing was queued.
    pub fn send_sync(&mut self) -> Result<bool> {
        if !std::mem::take(&mut self.needs_sync) {
            return Ok(false);
        }
        self.open_syncs += 1;
        self.attempt(Raw::sync_pipeline)?;
        self.flush().map(|()| true)
    }

    /// Discards the replies up to the oldest open sync point. Unless it `may_wait`, it returns false where they have not
    /// arrived yet. After an error, `sync` discards the rest.
    pub fn pass_sync(&mut self, may_wait: bool) -> Result<bool> {
        let mut had_result = true;
        loop {
            if !may_wait && self.raw.is_busy() {
                self.has_read_again = false;
                self.attempt(Raw::consume_input)?;
                if self.raw.is_busy() {
                    return Ok(false);
                }
            }
            let Some(result) = self.next_result()? else {
                if std::mem::take(&mut had_result) {
                    continue;
                }
                return Err(self.lost());
            };
            had_result = true;
            match result.status() {
                Status::PGRES_PIPELINE_SYNC => return self.count_sync().map(|()| true),
                Status::PGRES_FATAL_ERROR | Status::PGRES_BAD_RESPONSE => {
                    return Err(self.failure(&result, 0));
                }
                _ => {}
            }
        }
    }

    pub(super) fn count_sync(&mut self) -> Result<()> {
        self.open_syncs = self.open_syncs.saturating_sub(1);
        if self.open_syncs > 0 || self.needs_sync {
            return Ok(());
        }
        self.sent_bytes = 0;
        self.in_pipeline = false;
        self.attempt(Raw::exit_pipeline)
    }

    pub(super) fn enter_pipeline(&mut self) -> Result<()> {
        self.needs_sync = true;
        if !std::mem::replace(&mut self.in_pipeline, true) {
            self.attempt(Raw::enter_pipeline)?;
        }
        Ok(())
    }
}
