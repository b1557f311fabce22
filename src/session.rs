//! One decoding session: transactions and their changes in, frames out.

use pgmi_wire::internal::{Buffers, ColumnData, Encoder};
use pgmi_wire::{Commit, Operation};
use pgrx::pg_sys::{self, Oid};
use rustc_hash::FxHashSet;

use crate::cache::TableCache;
use crate::memory::Context;
use crate::options::{Options, printable};
use crate::output::Output;
use crate::system_caches::SystemCaches;
use crate::tuple::TupleBuffer;
use crate::{catalog, values};

/// Queued messages go out once they fill this much, and at the end of a transaction, a block
/// or a run.
const SEND_BYTES: usize = 32 << 10;
/// The walsender reads replies and sends keepalives only when it is told of progress.
const CHANGES_PER_PROGRESS: u32 = 128;

/// Its methods are called only from the decoding callbacks of its context.
pub struct Session {
    output: Output,
    system_caches: SystemCaches,
    tables: TableCache,
    buffers: Buffers,
    scratch: Context,
    old: TupleBuffer,
    new: TupleBuffer,
    changes: u32,
    /// The transaction whose block is being streamed.
    block: Option<u32>,
    /// Whether the current block, or else the current transaction, has anything to send.
    has_output: bool,
    /// Open transactions of which a block was sent.
    streamed: FxHashSet<u32>,
    /// Set during a run of WAL records, whose commits are sent together.
    holds_commits: bool,
}

impl Session {
    /// # Safety
    /// `context` is valid, and outlives every use of the session.
    pub unsafe fn new(context: *mut pg_sys::LogicalDecodingContext, options: Options) -> Self {
        let encoding = catalog::encoding_name();
        let buffers = Buffers::new(Encoder::new(options.version, options.compression, &encoding));
        // SAFETY: the context's memory lives as long as the context.
        let (output, tables, scratch) = unsafe {
            let memory = (*context).context;
            (
                Output::new(context),
                TableCache::new(options, memory),
                Context::new(memory, c"pgmi row"),
            )
        };
        Self {
            output,
            system_caches: SystemCaches::new(),
            tables,
            buffers,
            scratch,
            old: TupleBuffer::default(),
            new: TupleBuffer::default(),
            changes: 0,
            block: None,
            has_output: false,
            streamed: FxHashSet::default(),
            holds_commits: false,
        }
    }

    /// Runs `work` on the context's session. There is none while a slot is being created.
    ///
    /// # Safety
    /// The context is live and uses this plugin, and no other method of its session is running.
    #[inline]
    pub unsafe fn with(context: *mut pg_sys::LogicalDecodingContext, work: impl FnOnce(&mut Self)) {
        // SAFETY: the pointer is null or was set at the context's startup.
        if let Some(session) = unsafe { (*context).output_plugin_private.cast::<Self>().as_mut() } {
            work(session);
        }
    }

    /// Small transactions compress well together, and then share one message's overhead.
    pub fn begin_run(&mut self) {
        self.holds_commits = self.buffers.encoder.version() >= 2;
    }

    /// It must come before the walsender moves its position past the run.
    pub fn end_run(&mut self) {
        self.holds_commits = false;
        self.output.send_held_after_run(&mut self.buffers.encoder);
    }

    /// The stream has no message for the start of a transaction.
    pub fn begin(&mut self) {
        self.system_caches.enter_history();
    }

    /// # Safety
    /// `tuples` are the old and the new row of a change to the open `relation`, each perhaps null.
    #[inline]
    pub unsafe fn change(
        &mut self,
        relation: pg_sys::Relation,
        operation: Operation,
        tuples: [pg_sys::HeapTuple; 2],
        xid: u32,
    ) {
        self.changes = self.changes.wrapping_add(1);
        if self.changes.is_multiple_of(CHANGES_PER_PROGRESS) {
            self.output.report_progress(false);
        }
        let in_scratch = self.scratch.enter();
        // SAFETY: by the caller's promise.
        unsafe { self.buffer_change(relation, operation, tuples, xid) };
        drop(in_scratch);
        // SAFETY: the row's values were copied into the batch.
        unsafe { self.scratch.reset() };
        if self.has_output && self.buffers.encoder.queued_bytes() >= SEND_BYTES {
            self.send();
        }
    }

    #[inline]
    unsafe fn buffer_change(
        &mut self,
        relation: pg_sys::Relation,
        operation: Operation,
        [old, new]: [pg_sys::HeapTuple; 2],
        xid: u32,
    ) {
        // SAFETY: the relation is open.
        let oid = unsafe { (*relation).rd_id };
        let send_held = |buffers: &mut Buffers| self.output.send_held(&mut buffers.encoder);
        let Some((table, destination)) = self.tables.get(oid, &mut self.buffers, send_held) else {
            return;
        };
        if !table.actions.includes(operation) {
            return;
        }
        // SAFETY: the tuples belong to the relation, which `table` was loaded from. The descriptor
        // is read only now, because loading the table can make the server rebuild it.
        let (old, new, sent_as) = unsafe {
            let descriptor = (*relation).rd_att;
            let old = (!old.is_null()).then(|| {
                self.old.deform(old, descriptor);
                self.old.tuple()
            });
            let new = (!new.is_null()).then(|| {
                self.new.deform(new, descriptor);
                if let (Some(old), Some(_)) = (old, &table.filter) {
                    self.new.borrow_unchanged(old, &table.varlenas);
                }
                self.new.tuple()
            });
            let filtered = |filter: &crate::filter::RowFilter| filter.apply(operation, old, new);
            (old, new, table.filter.as_ref().map_or(Some(operation), filtered))
        };
        let Some(operation) = sent_as else { return };
        begin_output(&mut self.has_output, self.block, &mut self.buffers.encoder);
        let owner = if self.block.is_some() { xid } else { 0 };
        let new_cells = if operation == Operation::Delete { 0 } else { table.readers.len() };
        self.buffers.push_row((&table.relation, *destination), operation, owner, |columns| {
            let (new_columns, key_columns) = columns.split_at_mut(new_cells);
            for (tuple, readers, columns) in
                [(new, &table.readers, new_columns), (old, &table.key_readers, key_columns)]
            {
                match tuple {
                    // SAFETY: the readers were made for this table, and scratch memory is current.
                    Some(tuple) => unsafe { values::append(readers, tuple, columns) },
                    None => columns.iter_mut().for_each(ColumnData::push_unchanged),
                }
            }
        });
    }

    pub fn truncate(&mut self, tables: &[Oid], restart_identity: bool, xid: u32) {
        self.output.send_held(&mut self.buffers.encoder);
        let in_scratch = self.scratch.enter();
        let mut relation_ids = Vec::new();
        for &oid in tables {
            let Some((table, destination)) = self.tables.get(oid, &mut self.buffers, |_| ()) else {
                continue;
            };
            if !table.actions.truncate {
                continue;
            }
            if table.relation.oid == oid.to_u32() {
                relation_ids.push(destination.relation_id);
            } else if !tables.contains(&Oid::from(table.relation.oid)) {
                pgrx::warning!(
                    "a partition of \"{}\" was truncated, which publish_via_partition_root does \
                     not publish; copy the table again to remove its rows",
                    printable(table.relation.name.as_bytes())
                );
            }
        }
        drop(in_scratch);
        // SAFETY: only ids were kept.
        unsafe { self.scratch.reset() };
        if !relation_ids.is_empty() {
            self.keep_transaction();
            self.buffers.flush();
            let owner = if self.block.is_some() { xid } else { 0 };
            self.buffers.encoder.truncate(owner, restart_identity, &relation_ids);
        }
    }

    /// Has the current transaction sent even if it changes no published table.
    pub fn keep_transaction(&mut self) {
        begin_output(&mut self.has_output, self.block, &mut self.buffers.encoder);
    }

    pub fn commit(&mut self, commit: &Commit) {
        let has_output = match commit.streamed_xid {
            Some(xid) => self.streamed.remove(&xid),
            None => std::mem::take(&mut self.has_output),
        };
        self.output.report_progress(!has_output);
        if has_output {
            self.buffers.flush();
            self.buffers.encoder.commit(commit);
            self.output.hold(commit.end_lsn.0);
            if !self.holds_commits || self.buffers.encoder.queued_bytes() >= SEND_BYTES {
                self.send();
            }
        }
    }

    pub fn stream_start(&mut self, xid: u32) {
        self.system_caches.enter_history();
        self.block = Some(xid);
    }

    /// This also runs after a concurrent abort. The complete rows are flushed then too, since they
    /// may belong to a parent that commits, and the server never delivers them again.
    pub fn stream_stop(&mut self) {
        if let Some(xid) = self.block.take()
            && std::mem::take(&mut self.has_output)
        {
            self.streamed.insert(xid);
            self.buffers.flush();
            self.buffers.encoder.stream_stop();
            self.send();
        }
    }

    pub fn stream_abort(&mut self, xid: u32, subxid: u32) {
        let was_sent =
            if xid == subxid { self.streamed.remove(&xid) } else { self.streamed.contains(&xid) };
        if was_sent {
            self.buffers.encoder.stream_abort(xid, subxid);
            self.send();
        }
    }

    fn send(&mut self) {
        self.output.send(&mut self.buffers.encoder);
    }
}

/// A block is announced only once it has something in it.
#[inline]
fn begin_output(has_output: &mut bool, block: Option<u32>, encoder: &mut Encoder) {
    if !std::mem::replace(has_output, true)
        && let Some(xid) = block
    {
        encoder.stream_start(xid);
    }
}
