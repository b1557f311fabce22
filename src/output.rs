//! Sends the encoder's frames to the reader, and holds small transactions back to send them together.
//!
//! It does that only within a run of WAL that is already there, so a lone transaction never waits for another.

use pgmi_wire::internal::Encoder;
use pgrx::pg_sys;

use crate::compat;

/// Its methods are called only from the decoding callbacks of `context`, or at the end of a run.
pub struct Output {
    context: *mut pg_sys::LogicalDecodingContext,
    /// The commits that are queued and not sent, and the end of the last one.
    held_commits: usize,
    held_lsn: u64,
}

impl Output {
    /// # Safety
    /// `context` is valid, and outlives every use of the output.
    pub unsafe fn new(context: *mut pg_sys::LogicalDecodingContext) -> Self {
        Self { context, held_commits: 0, held_lsn: 0 }
    }

    /// Notes that the encoder has queued a commit that ends here.
    pub fn hold(&mut self, end_lsn: u64) {
        (self.held_commits, self.held_lsn) = (self.held_commits + 1, end_lsn);
    }

    /// Call it before a step that can fail, which must not keep earlier transactions from the reader.
    pub fn send_held(&mut self, encoder: &mut Encoder) {
        if self.held_commits > 0 {
            self.send(encoder);
        }
    }

    /// As `send_held`, outside a callback.
    pub fn send_held_after_run(&mut self, encoder: &mut Encoder) {
        if self.held_commits > 0 {
            // SAFETY: the context is live. The server sets these before each callback that writes.
            unsafe {
                (*self.context).accept_writes = true;
                (*self.context).write_location = self.held_lsn;
            }
            self.send(encoder);
        }
    }

    pub fn report_progress(&self, skipped_transaction: bool) {
        // For a skipped transaction the server may report its position, which is past those held.
        let may_report = skipped_transaction && self.held_commits == 0;
        // SAFETY: every callback that reaches this may write.
        unsafe { compat::update_progress(self.context, may_report) }
    }

    pub fn send(&mut self, encoder: &mut Encoder) {
        let context = self.context;
        if std::mem::take(&mut self.held_commits) > 1 {
            encoder.group();
        }
        // Only the last frame carries an LSN, so no reader acknowledges a part of a message.
        // SAFETY: every callback that reaches this may write, and a frame is far below 2 GB.
        encoder.drain_frames(|frame, is_last| unsafe {
            pg_sys::OutputPluginPrepareWrite(context, is_last);
            pg_sys::appendBinaryStringInfo(
                (*context).out,
                frame.as_ptr().cast(),
                frame.len() as i32,
            );
            pg_sys::OutputPluginWrite(context, is_last);
        });
    }
}
