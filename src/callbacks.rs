//! The entry points that logical decoding calls. Each one unpacks the server's pointers and hands
//! over to the `Session`.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;

use pgmi_wire::internal::MARKER_PREFIX;
use pgmi_wire::{Commit, Lsn, Operation};
use pgrx::pg_guard;
use pgrx::pg_sys::{
    self, LogicalDecodingContext as Decoding, Oid, ReorderBufferChange as Change,
    ReorderBufferChangeType as Action, ReorderBufferTXN as Transaction, XLogRecPtr,
};

use crate::catalog::{bytes_of, list_cells};
use crate::options::Options;
use crate::read_ahead::ReadAhead;
use crate::session::Session;
use crate::{compat, invalidation, memory};

#[unsafe(no_mangle)]
#[pg_guard]
unsafe extern "C-unwind" fn _PG_output_plugin_init(callbacks: *mut pg_sys::OutputPluginCallbacks) {
    // SAFETY: the server passes a zeroed struct to fill in.
    let callbacks = unsafe { &mut *callbacks };
    callbacks.startup_cb = Some(startup);
    callbacks.begin_cb = Some(begin);
    callbacks.change_cb = Some(change);
    callbacks.truncate_cb = Some(truncate);
    callbacks.message_cb = Some(message);
    callbacks.commit_cb = Some(commit);
    callbacks.stream_start_cb = Some(stream_start);
    callbacks.stream_change_cb = Some(change);
    callbacks.stream_truncate_cb = Some(truncate);
    callbacks.stream_message_cb = Some(message);
    callbacks.stream_stop_cb = Some(stream_stop);
    callbacks.stream_abort_cb = Some(stream_abort);
    callbacks.stream_commit_cb = Some(stream_commit);
}

#[pg_guard]
unsafe extern "C-unwind" fn startup(
    decoding: *mut Decoding,
    output: *mut pg_sys::OutputPluginOptions,
    is_creating_slot: bool,
) {
    // SAFETY: both pointers are valid, and the options are a list of DefElem. Dropping what the
    // context is given raises no error, and uses none of the context's memory.
    unsafe {
        (*output).output_type = pg_sys::OutputPluginOutputType::OUTPUT_PLUGIN_BINARY_OUTPUT;
        if is_creating_slot {
            (*decoding).streaming = false;
            return;
        }
        let given: Vec<_> = (list_cells((*decoding).output_plugin_options).iter())
            .map(|cell| {
                let option: *mut pg_sys::DefElem = cell.ptr_value.cast();
                let has_value = !(*option).arg.is_null();
                (
                    bytes_of((*option).defname),
                    has_value.then(|| bytes_of(pg_sys::defGetString(option))),
                )
            })
            .collect();
        let options = Options::parse(&given).unwrap_or_else(|error| error.raise());
        (*decoding).streaming &= options.streaming;
        invalidation::register();
        if options.read_ahead {
            memory::give_to((*decoding).context, ReadAhead::start(&mut *decoding));
        }
        let session = memory::give_to((*decoding).context, Session::new(decoding, options));
        (*decoding).output_plugin_private = session.cast();
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn begin(decoding: *mut Decoding, _txn: *mut Transaction) {
    // SAFETY: the server passes its decoding context.
    unsafe { Session::with(decoding, Session::begin) }
}

#[pg_guard]
unsafe extern "C-unwind" fn change(
    decoding: *mut Decoding,
    _txn: *mut Transaction,
    relation: pg_sys::Relation,
    change: *mut Change,
) {
    // SAFETY: the relation is open, and the change and its tuples live until this returns.
    unsafe {
        let operation = match (*change).action {
            Action::REORDER_BUFFER_CHANGE_INSERT => Operation::Insert,
            Action::REORDER_BUFFER_CHANGE_UPDATE => Operation::Update,
            Action::REORDER_BUFFER_CHANGE_DELETE => Operation::Delete,
            other => pgrx::error!("pgmi_output got a change of the unknown kind {other}"),
        };
        let (tuples, xid) = (compat::change_tuples(&*change), (*(*change).txn).xid.into());
        Session::with(decoding, |session| session.change(relation, operation, tuples, xid));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn truncate(
    decoding: *mut Decoding,
    _txn: *mut Transaction,
    count: c_int,
    relations: *mut pg_sys::Relation,
    change: *mut Change,
) {
    // SAFETY: there are `count` open relations, and a truncate uses this member of the union.
    unsafe {
        let tables: Vec<Oid> = (0..count as usize).map(|at| (**relations.add(at)).rd_id).collect();
        let (restart, xid) = ((*change).data.truncate.restart_seqs, (*(*change).txn).xid.into());
        Session::with(decoding, |session| session.truncate(&tables, restart, xid));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn message(
    decoding: *mut Decoding,
    _txn: *mut Transaction,
    _lsn: XLogRecPtr,
    is_transactional: bool,
    prefix: *const c_char,
    _size: usize,
    _content: *const c_char,
) {
    // SAFETY: the prefix is a C string.
    unsafe {
        if is_transactional && bytes_of(prefix) == MARKER_PREFIX.as_bytes() {
            Session::with(decoding, Session::keep_transaction);
        }
    }
}

fn describe_commit(transaction: &Transaction, lsn: XLogRecPtr) -> Commit {
    let mut commit = Commit::default();
    commit.lsn = Lsn(lsn);
    commit.end_lsn = Lsn(transaction.end_lsn);
    commit.time = compat::commit_time(transaction);
    commit
}

#[pg_guard]
unsafe extern "C-unwind" fn commit(
    decoding: *mut Decoding,
    txn: *mut Transaction,
    lsn: XLogRecPtr,
) {
    // SAFETY: the transaction lives until this returns.
    unsafe { Session::with(decoding, |session| session.commit(&describe_commit(&*txn, lsn))) }
}

#[pg_guard]
unsafe extern "C-unwind" fn stream_start(decoding: *mut Decoding, txn: *mut Transaction) {
    // SAFETY: the transaction lives until this returns.
    unsafe { Session::with(decoding, |session| session.stream_start((*txn).xid.into())) }
}

#[pg_guard]
unsafe extern "C-unwind" fn stream_stop(decoding: *mut Decoding, _txn: *mut Transaction) {
    // SAFETY: the server passes its decoding context.
    unsafe { Session::with(decoding, Session::stream_stop) }
}

#[pg_guard]
unsafe extern "C-unwind" fn stream_abort(
    decoding: *mut Decoding,
    aborted: *mut Transaction,
    _lsn: XLogRecPtr,
) {
    // SAFETY: the transaction and its top level, if it has one, live until this returns.
    unsafe {
        let top = (*aborted).toptxn.as_ref().unwrap_or(&*aborted);
        Session::with(decoding, |session| {
            session.stream_abort(top.xid.into(), (*aborted).xid.into())
        });
    }
}

/// Lists the subtransactions that survived, since the server sends no abort for one that was spilled to disk and then
/// streamed in one piece.
#[pg_guard]
unsafe extern "C-unwind" fn stream_commit(
    decoding: *mut Decoding,
    txn: *mut Transaction,
    lsn: XLogRecPtr,
) {
    // SAFETY: `subtxns` is a circular list through the `node` field of live transactions.
    unsafe {
        let head = &raw mut (*txn).subtxns.head;
        let mut subxids = Vec::new();
        let mut node = (*head).next;
        while !node.is_null() && node != head {
            let subtransaction = node.byte_sub(offset_of!(Transaction, node)).cast::<Transaction>();
            subxids.push((*subtransaction).xid.into());
            node = (*node).next;
        }
        let mut commit = describe_commit(&*txn, lsn);
        commit.set_streamed((*txn).xid.into(), subxids);
        Session::with(decoding, |session| session.commit(&commit));
    }
}
