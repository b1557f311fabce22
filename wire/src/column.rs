//! One column of a batch: which rows have a value, and those values.

use crate::codec::list::ByteList;
use crate::codec::{Reader, Writer, bytes, ints, related};
use crate::cursor::Put;
use crate::error::{Error, Result};
use crate::{Cell, Layout};

pub(crate) const VALUE: u8 = 0;
pub(crate) const NULL: u8 = 1;
pub(crate) const UNCHANGED: u8 = 2;
const MIXED: u8 = 3;
const STATE_BITS: u8 = 3;
const RELATED: u8 = 4;

pub struct ColumnData {
    pub(crate) layout: Layout,
    /// The bytes of a value in `ints`, or 0 if the values are in `bytes`.
    pub(crate) int_width: usize,
    pub(crate) states: Vec<u8>,
    pub(crate) ints: Vec<i64>,
    pub(crate) bytes: ByteList,
}

impl ColumnData {
    pub(crate) fn new(layout: Layout) -> Self {
        let int_width = layout.int_width().unwrap_or(0);
        Self { layout, int_width, states: Vec::new(), ints: Vec::new(), bytes: ByteList::default() }
    }

    #[inline]
    pub fn push_null(&mut self) {
        self.states.push(NULL);
    }

    #[inline]
    pub fn push_unchanged(&mut self) {
        self.states.push(UNCHANGED);
    }

    /// For the integer and float layouts: the value's bits, sign-extended.
    #[inline]
    pub fn push_int(&mut self, value: i64) {
        self.states.push(VALUE);
        self.ints.push(value);
    }

    /// For the other layouts.
    #[inline]
    pub fn push_bytes(&mut self, value: &[u8]) {
        self.push_with(|out| out.extend_from_slice(value));
    }

    /// As `push_bytes`, for a value that `write` appends in parts.
    #[inline]
    pub fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.bytes.push_with(write);
        self.states.push(VALUE);
    }

    /// A value of an integer or float layout must have that layout's width.
    #[inline]
    pub(crate) fn push_cell(&mut self, cell: Cell) {
        match cell {
            Cell::Null => self.push_null(),
            Cell::Unchanged => self.push_unchanged(),
            Cell::Value([first, rest @ ..]) if self.int_width > 0 => {
                let top = i64::from(*first as i8);
                self.push_int(rest.iter().fold(top, |value, &byte| value << 8 | i64::from(byte)));
            }
            Cell::Value(value) => self.push_bytes(value),
        }
    }

    #[inline]
    pub(crate) fn value_bytes(&self) -> usize {
        self.ints.len() * self.int_width + self.bytes.data().len()
    }

    pub(crate) fn value_count(&self) -> usize {
        self.ints.len() + self.bytes.len()
    }

    pub(crate) fn has_unchanged(&self) -> bool {
        self.value_count() < self.states.len() && self.states.contains(&UNCHANGED)
    }

    pub(crate) fn truncate(&mut self, rows: usize) {
        self.states.truncate(rows);
        let values = count_values(&self.states);
        self.ints.truncate(values);
        self.bytes.truncate(values);
    }

    pub(crate) fn write(&self, earlier: &[Self], writer: &mut Writer) {
        let state = match self.states.split_first() {
            _ if self.value_count() == self.states.len() => VALUE,
            Some((&first, rest)) if rest.iter().all(|&state| state == first) => first,
            _ => MIXED,
        };
        let base = if writer.typed { related::choose(self, earlier) } else { None };
        writer.out.push(state | if base.is_some() { RELATED } else { 0 });
        if state == MIXED {
            ints::write(&self.states.iter().map(|&state| state.into()).collect::<Vec<_>>(), writer);
        }
        if let Some(base) = base {
            writer.out.put_count(base);
            related::write(self, &earlier[base], writer);
        } else if self.int_width > 0 {
            ints::write_as(&self.ints, self.layout, writer);
        } else {
            bytes::write(&self.bytes, self.layout, writer);
        }
    }

    pub(crate) fn read(
        layout: Layout,
        rows: usize,
        earlier: &[Self],
        reader: &mut Reader,
    ) -> Result<Self> {
        let mut column = Self::new(layout);
        let tag = reader.input.byte()?;
        if tag > STATE_BITS | RELATED {
            return Err(Error::Corrupt("unknown column tag"));
        }
        column.states = match tag & STATE_BITS {
            MIXED => reader.codec("sparse", |reader| ints::read_below(rows, MIXED, reader))?,
            state => vec![state; rows],
        };
        let values = count_values(&column.states);
        if values == 0 {
            reader.codec("no values", |_| Ok(()))?;
        }
        if tag & RELATED != 0 {
            let base = earlier
                .get(reader.input.id()? as usize)
                .filter(|base| base.int_width == column.int_width && base.value_count() == values)
                .ok_or(Error::Corrupt("a column refers to one that does not fit it"))?;
            related::read(&mut column, base, reader)?;
        } else if column.int_width > 0 {
            column.ints = ints::read(values, reader)?;
        } else {
            column.bytes = bytes::read(values, reader)?;
        }
        Ok(column)
    }
}

fn count_values(states: &[u8]) -> usize {
    states.iter().map(|&state| u32::from(state == VALUE)).sum::<u32>() as usize
}
