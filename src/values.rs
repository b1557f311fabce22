//! Turns datums into the cells of a batch. Common types are read in place; the others go through
//! their send or output function.

use std::ffi::c_int;

use pgmi_wire::internal::ColumnData;
use pgmi_wire::{Column, Layout};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::varlena::{varatt_is_1b, varatt_is_1b_e, varatt_is_4b_u, vardata_any, varsize_any_exhdr};

use crate::invalidation::Dependencies;
use crate::tuple::{Tuple, is_on_disk};
use crate::{catalog, types};

#[derive(Clone, Copy)]
enum Method {
    Bool,
    /// Passed by value, in the low bits of the datum; the shift extends its sign.
    ByValue {
        shift: u32,
    },
    /// A varlena whose payload is its binary form.
    Payload,
    Numeric,
    /// A struct of this many bytes that is its own binary form.
    Fixed(usize),
    Interval,
    Send(*mut pg_sys::FmgrInfo),
    Output(*mut pg_sys::FmgrInfo),
}

/// Reads one column out of rows. Its pointers live in the memory context that it was made in.
#[derive(Clone, Copy)]
pub struct ColumnReader {
    index: usize,
    method: Method,
    /// Whether a pointer to TOAST on disk stands for an unchanged value.
    may_be_unchanged: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Wal,
    Query,
}

pub struct Columns {
    pub described: Vec<Column>,
    pub readers: Vec<ColumnReader>,
    /// One type with no portable binary form makes all columns text, since COPY has one format.
    pub text: bool,
}

impl Columns {
    /// Takes each attribute with its index in the rows. Allocates in the current memory context.
    pub fn new(
        attributes: &[(usize, pg_sys::FormData_pg_attribute)],
        origin: Origin,
        wants_text: bool,
        dependencies: &mut Dependencies,
    ) -> Self {
        let signatures: Vec<Option<String>> = attributes
            .iter()
            .map(|(_, column)| types::binary_signature(column.atttypid, dependencies))
            .collect();
        let text = wants_text || signatures.contains(&None);
        let mut columns = Self { described: Vec::new(), readers: Vec::new(), text };
        for (&(index, attribute), signature) in attributes.iter().zip(signatures) {
            let method = choose_method(attribute.atttypid, text);
            let mut column = Column::default();
            column.name = catalog::to_utf8(catalog::name_bytes(&attribute.attname));
            column.type_name = catalog::type_name(attribute.atttypid, attribute.atttypmod);
            column.type_shape = signature.unwrap_or_default();
            column.layout = if text { Layout::Bytes } else { Layout::of_shape(&column.type_shape) };
            columns.described.push(column);
            let may_be_unchanged = origin == Origin::Wal && attribute.attlen == -1;
            columns.readers.push(ColumnReader { index, method, may_be_unchanged });
        }
        columns
    }
}

/// A type whose layout is an integer or a float must be read by value.
fn choose_method(type_oid: Oid, text: bool) -> Method {
    use pg_sys::*;
    type Lookup = unsafe fn(Oid, *mut Oid, *mut bool);
    let function = |lookup: Lookup| {
        let (mut oid, mut is_varlena) = (Oid::INVALID, false);
        // SAFETY: the lookup fills both outputs or raises an error, and `info` has its full size.
        unsafe {
            lookup(type_oid, &mut oid, &mut is_varlena);
            let info: *mut FmgrInfo = palloc0(size_of::<FmgrInfo>()).cast();
            fmgr_info(oid, info);
            info
        }
    };
    if text {
        return Method::Output(function(getTypeOutputInfo));
    }
    let by_value = |bits: u32| Method::ByValue { shift: 64 - bits };
    // SAFETY: the type exists, since a column has it.
    match unsafe { getBaseType(type_oid) } {
        BOOLOID => Method::Bool,
        CHAROID => by_value(8),
        INT2OID => by_value(16),
        INT4OID | OIDOID | DATEOID | FLOAT4OID => by_value(32),
        INT8OID | TIMEOID | TIMESTAMPOID | TIMESTAMPTZOID | MONEYOID | PG_LSNOID | FLOAT8OID => {
            by_value(64)
        }
        TEXTOID | VARCHAROID | BPCHAROID | JSONOID | BYTEAOID => Method::Payload,
        NUMERICOID => Method::Numeric,
        UUIDOID => Method::Fixed(16),
        MACADDROID => Method::Fixed(6),
        MACADDR8OID => Method::Fixed(8),
        INTERVALOID => Method::Interval,
        _ => Method::Send(function(getTypeBinaryOutputInfo)),
    }
}

const _: () = assert!(size_of::<Datum>() == 8, "eight-byte types must be passed by value");

/// Pushes one cell to each column.
///
/// # Safety
/// `tuple` is a live row of the shape that the readers were made for. The current memory context
/// is a scratch one, since detoasted values stay in it.
#[inline]
pub unsafe fn append(readers: &[ColumnReader], tuple: Tuple, columns: &mut [ColumnData]) {
    for (reader, column) in readers.iter().zip(columns) {
        if tuple.nulls[reader.index] {
            column.push_null();
            continue;
        }
        let datum = tuple.values[reader.index];
        // SAFETY: each method was chosen for the type of its datum.
        unsafe {
            match reader.method {
                Method::ByValue { shift } => {
                    column.push_int((datum.value() as i64) << shift >> shift)
                }
                Method::Bool => column.push_int((datum.value() as u8 != 0).into()),
                _ if reader.may_be_unchanged && is_on_disk(datum) => column.push_unchanged(),
                Method::Payload => column.push_bytes(payload(datum.cast_mut_ptr())),
                Method::Numeric => push_numeric(payload(datum.cast_mut_ptr()), column),
                Method::Fixed(length) => {
                    column.push_bytes(std::slice::from_raw_parts(datum.cast_mut_ptr(), length));
                }
                Method::Interval => {
                    push_interval(
                        datum.cast_mut_ptr::<pg_sys::Interval>().read_unaligned(),
                        column,
                    );
                }
                Method::Send(function) => {
                    let _encoding = DatabaseEncoding::enter();
                    column.push_bytes(payload(pg_sys::SendFunctionCall(function, datum)));
                }
                Method::Output(function) => {
                    column
                        .push_bytes(catalog::bytes_of(pg_sys::OutputFunctionCall(function, datum)));
                }
            }
        }
    }
}

#[inline]
unsafe fn payload<'a>(mut varlena: *mut pg_sys::varlena) -> &'a [u8] {
    // SAFETY: the caller passes a varlena, and a plain one holds its payload in place.
    unsafe {
        let is_plain =
            (varatt_is_1b(varlena) && !varatt_is_1b_e(varlena)) || varatt_is_4b_u(varlena);
        if !is_plain {
            varlena = pg_sys::pg_detoast_datum_packed(varlena);
        }
        std::slice::from_raw_parts(vardata_any(varlena).cast(), varsize_any_exhdr(varlena))
    }
}

fn push_interval(interval: pg_sys::Interval, column: &mut ColumnData) {
    column.push_with(|out| {
        out.extend_from_slice(&interval.time.to_be_bytes());
        out.extend_from_slice(&interval.day.to_be_bytes());
        out.extend_from_slice(&interval.month.to_be_bytes());
    });
}

/// From the stored form, whose first word says whether it is special, short or long.
#[inline]
fn push_numeric(stored: &[u8], column: &mut ColumnData) {
    let words = stored.as_chunks::<2>().0;
    let word = |index: usize| words.get(index).map_or(0, |bytes| u16::from_ne_bytes(*bytes));
    let header = word(0);
    let (weight, sign, scale, header_words) = match header >> 14 {
        0b11 => (0, header & 0xF000, 0, words.len()),
        0b10 => {
            let weight = (header << 9) as i16 >> 9;
            (weight as u16, (header & 0x2000) << 1, (header & 0x1F80) >> 7, 1)
        }
        _ => (word(1), header & 0xC000, header & 0x3FFF, 2),
    };
    let digits = words.get(header_words..).unwrap_or_default();
    column.push_with(|out| {
        let header = [digits.len() as u16, weight, sign, scale].map(u16::to_be_bytes);
        out.extend_from_slice(header.as_flattened());
        for digit in digits {
            out.extend_from_slice(&u16::from_ne_bytes(*digit).to_be_bytes());
        }
    });
}

/// Send functions convert text to the client's encoding, and values read in place are in the
/// database's. This makes the two the same for the length of a call.
struct DatabaseEncoding {
    client: c_int,
}

impl DatabaseEncoding {
    fn enter() -> Option<Self> {
        // SAFETY: these three only read and set variables, and raise no error, so they are
        // declared here to spare each value pgrx's guards.
        unsafe {
            let (client, database) = (pg_get_client_encoding(), GetDatabaseEncoding());
            (client != database && SetClientEncoding(database) == 0).then(|| Self { client })
        }
    }
}

impl Drop for DatabaseEncoding {
    fn drop(&mut self) {
        // SAFETY: the session had this encoding, so its conversion is still cached.
        unsafe { SetClientEncoding(self.client) };
    }
}

// SAFETY: these are the declarations in mb/pg_wchar.h.
unsafe extern "C" {
    fn pg_get_client_encoding() -> c_int;
    fn GetDatabaseEncoding() -> c_int;
    fn SetClientEncoding(encoding: c_int) -> c_int;
}
