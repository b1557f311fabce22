//! `pgmi_export`: the rows of a query as MULTI_INSERT frames, for the first copy.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{CString, c_int};
use std::ptr::null_mut;
use std::rc::Rc;

use pgmi_wire::internal::{BatchBuilder, Compression, Encoder};
use pgmi_wire::{Operation, Relation};
use pgrx::prelude::*;

use crate::invalidation::Dependencies;
use crate::memory::{Context, give_to};
use crate::options::OptionError;
use crate::tuple::Tuple;
use crate::values::{self, ColumnReader, Columns, Origin};
use crate::{catalog, compat};

/// The query runs as the caller, so it reads only what the caller may. `sql/` declares the
/// function; its text arguments come as bytes because the database need not be in UTF-8.
#[pg_extern(sql = false)]
fn pgmi_export(
    query: &[u8],
    compression: &[u8],
    text_form: bool,
) -> SetOfIterator<'static, Vec<u8>> {
    let method = String::from_utf8_lossy(compression).parse().unwrap_or_else(|advice: &str| {
        OptionError::invalid("compression", compression, advice.to_owned()).raise()
    });
    SetOfIterator::new(Export::open(query, method, text_form))
}

/// The executor calls back with a pointer to `receiver`, which therefore comes first.
#[repr(C)]
struct Collector {
    receiver: pg_sys::DestReceiver,
    readers: Vec<ColumnReader>,
    builder: BatchBuilder,
    scratch: Context,
}

/// Dropping it frees only Rust memory. The cursor and its contexts end with the transaction.
struct Export {
    /// The cursor's name, until its rows end.
    cursor: Option<CString>,
    cursor_is_alive: Rc<Cell<bool>>,
    collector: Collector,
    encoder: Encoder,
    frames: VecDeque<Vec<u8>>,
}

/// Lives in the cursor's memory, to tell if SQL closed the cursor between two calls.
struct CursorWatch(Rc<Cell<bool>>);

impl Drop for CursorWatch {
    fn drop(&mut self) {
        self.0.set(false);
    }
}

impl Export {
    fn open(query: &[u8], compression: Compression, wants_text: bool) -> Self {
        let Ok(query) = CString::new(query) else { error!("the query holds a NUL byte") };
        // SAFETY: the cursor is opened inside an SPI connection, and outlives it.
        let portal = unsafe {
            pg_sys::SPI_connect();
            let (read_only, options) = (true, pg_sys::CURSOR_OPT_NO_SCROLL as c_int);
            let portal = pg_sys::SPI_cursor_open_with_args(
                null_mut(),
                query.as_ptr(),
                0,
                null_mut(),
                null_mut(),
                null_mut(),
                read_only,
                options,
            );
            pg_sys::SPI_finish();
            &*portal
        };
        if portal.strategy != pg_sys::PortalStrategy::PORTAL_ONE_SELECT {
            ereport!(ERROR, PgSqlErrorCode::ERRCODE_SYNTAX_ERROR, "pgmi_export takes one SELECT");
        }
        // SAFETY: a SELECT's portal has a descriptor. Both contexts are used only after the portal
        // was found alive.
        let (attributes, memory, scratch, cursor) = unsafe {
            (
                compat::attributes(portal.tupDesc).iter().copied().enumerate().collect::<Vec<_>>(),
                Context::new(portal.portalContext, c"pgmi export"),
                Context::new(portal.portalContext, c"pgmi row"),
                std::ffi::CStr::from_ptr(portal.name).to_owned(),
            )
        };
        let in_memory = memory.enter();
        let columns =
            Columns::new(&attributes, Origin::Query, wants_text, &mut Dependencies::new());
        drop(in_memory);
        let mut relation = Relation::default();
        (relation.columns, relation.text) = (columns.described, columns.text);
        let mut encoder = Encoder::new(1, compression, &catalog::encoding_name());
        let builder = BatchBuilder::new(encoder.relation(&relation), &relation, Operation::Insert);
        let receiver = pg_sys::DestReceiver {
            receiveSlot: Some(receive_row),
            rStartup: Some(start_rows),
            rShutdown: Some(end_rows),
            rDestroy: Some(end_rows),
            mydest: pg_sys::CommandDest::DestNone,
        };
        let collector = Collector { receiver, readers: columns.readers, builder, scratch };
        let cursor_is_alive = Rc::new(Cell::new(true));
        // SAFETY: the portal is open, and dropping the watch only sets a flag.
        unsafe { give_to(portal.portalContext, CursorWatch(cursor_is_alive.clone())) };
        Self { cursor: Some(cursor), cursor_is_alive, collector, encoder, frames: VecDeque::new() }
    }

    /// Runs the query until a batch is full or the rows end.
    fn fetch_batch(&mut self, cursor: CString) {
        // SAFETY: the portal of this name is ours for as long as ours is alive, and the collector stays in
        // place during the fetch.
        unsafe {
            let portal = pg_sys::SPI_cursor_find(cursor.as_ptr());
            if portal.is_null() || !self.cursor_is_alive.get() {
                error!("the cursor of pgmi_export was closed");
            }
            let (forward, all) = (pg_sys::FetchDirection::FETCH_FORWARD, std::ffi::c_long::MAX);
            pg_sys::PortalRunFetch(portal, forward, all, (&raw mut self.collector).cast());
            if self.collector.builder.is_full() {
                // The portal takes a fetch that we stopped for the end of the rows.
                (*portal).atEnd = false;
                self.cursor = Some(cursor);
            } else {
                pg_sys::SPI_cursor_close(portal);
            }
        }
        self.encoder.batch(&mut self.collector.builder);
        self.encoder.drain_frames(|frame, _| self.frames.push_back(frame.to_vec()));
    }
}

impl Iterator for Export {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        while self.frames.is_empty() {
            let cursor = self.cursor.take()?;
            self.fetch_batch(cursor);
        }
        self.frames.pop_front()
    }
}

/// Returning false stops the fetch.
#[pg_guard]
unsafe extern "C-unwind" fn receive_row(
    slot: *mut pg_sys::TupleTableSlot,
    receiver: *mut pg_sys::DestReceiver,
) -> bool {
    // SAFETY: the receiver is the start of a `Collector` whose readers were made for this slot.
    unsafe {
        let collector = &mut *receiver.cast::<Collector>();
        let count = collector.readers.len();
        if ((*slot).tts_nvalid as usize) < count {
            pg_sys::slot_getsomeattrs_int(slot, count as c_int);
        }
        let tuple = Tuple {
            values: std::slice::from_raw_parts((*slot).tts_values, count),
            nulls: std::slice::from_raw_parts((*slot).tts_isnull, count),
        };
        let in_scratch = collector.scratch.enter();
        collector.builder.push_row(0, |columns| values::append(&collector.readers, tuple, columns));
        drop(in_scratch);
        collector.scratch.reset();
        !collector.builder.is_full()
    }
}

extern "C-unwind" fn start_rows(_: *mut pg_sys::DestReceiver, _: c_int, _: pg_sys::TupleDesc) {}

extern "C-unwind" fn end_rows(_: *mut pg_sys::DestReceiver) {}
