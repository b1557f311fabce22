//! Has a walsender with a backlog decode a run of WAL records at a time.
//!
//! Its own loop polls the socket after every record, index records included, which takes about half
//! of its CPU. This stands in for the decoders of the commonest records, in this process only. It
//! makes the same two calls as that loop, so each record is decoded by the server as it always is.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, LogicalDecodingContext as Decoding, RmgrIds, XLogReaderState};

use crate::catalog::bytes_of;
use crate::compat::{self, RecordDecoder};
use crate::session::Session;

/// The walsender answers its client between runs, so a run takes only about a millisecond.
const RUN_BYTES: u64 = 256 << 10;
/// A run ends this far before the end of the WAL, so that the waiting is left to the walsender.
const MARGIN_BYTES: u64 = 64 << 10;
const KINDS: [RmgrIds::Type; 3] = [RmgrIds::RM_HEAP_ID, RmgrIds::RM_HEAP2_ID, RmgrIds::RM_BTREE_ID];

thread_local! {
    static OWNER: Cell<*mut Decoding> = const { Cell::new(null_mut()) };
    /// The server's own decoders, while they are replaced.
    static REPLACED: Cell<Option<[RecordDecoder; KINDS.len()]>> = const { Cell::new(None) };
}

/// Dropping it gives the server its decoders back.
pub struct ReadAhead(*mut Decoding);

impl ReadAhead {
    /// `None` for the SQL functions, which must see each record to stop where they were asked to.
    pub fn start(decoding: &mut Decoding) -> Option<Self> {
        decoding.update_progress?;
        OWNER.set(decoding);
        stand_in();
        Some(Self(decoding))
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        if OWNER.get() == self.0 {
            OWNER.set(null_mut());
            restore_decoders();
        }
    }
}

fn stand_in() {
    restore_decoders();
    REPLACED.set(Some(KINDS.map(|kind| compat::replace_decoder(kind, Some(decode_run)))));
}

fn restore_decoders() {
    for (kind, decoder) in KINDS.into_iter().zip(REPLACED.take().into_iter().flatten()) {
        compat::replace_decoder(kind, decoder);
    }
}

/// The server calls this as the last step of a record, and then reads its position from the reader.
#[pg_guard]
unsafe extern "C-unwind" fn decode_run(decoding: *mut Decoding, _record: *mut c_void) {
    restore_decoders();
    let is_ours = OWNER.get() == decoding;
    let mut complaint = null_mut();
    // SAFETY: the context and its reader are live. What the server has done for this record so far,
    // linking its transaction to the top level, may be repeated. The closure holds nothing to drop.
    // No callback is running, so the session is free.
    unsafe {
        let reader = (*decoding).reader;
        let available = if is_ours { compat::wal_end().saturating_sub(MARGIN_BYTES) } else { 0 };
        let end = available.min((*reader).EndRecPtr + RUN_BYTES);
        if is_ours {
            Session::with(decoding, Session::begin_run);
        }
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            LogicalDecodingProcessRecord(decoding, reader);
            while (*reader).EndRecPtr < end && !XLogReadRecord(reader, &mut complaint).is_null() {
                LogicalDecodingProcessRecord(decoding, reader);
            }
        });
        if is_ours {
            Session::with(decoding, Session::end_run);
        }
        if !complaint.is_null() {
            let complaint = String::from_utf8_lossy(bytes_of(complaint));
            pgrx::error!("could not read a WAL record: {complaint}");
        }
    }
    if is_ours {
        stand_in();
    }
}

// SAFETY: these are the declarations in access/xlogreader.h and replication/decode.h. They are
// repeated here so that one guard serves a whole run.
unsafe extern "C-unwind" {
    fn XLogReadRecord(reader: *mut XLogReaderState, complaint: *mut *mut c_char) -> *mut c_void;
    fn LogicalDecodingProcessRecord(decoding: *mut Decoding, reader: *mut XLogReaderState);
}
