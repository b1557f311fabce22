//! Rows as the bytes of COPY, and columns as the bytes of binary arrays.

use std::borrow::Cow;

use pgmi_wire::{Cell, Row, Rows};

use super::mapping::RelationMapping;

pub const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const BINARY_TRAILER: &[u8] = &[0xff, 0xff];

/// Decoded rows already are binary COPY, unless a column must be left out.
pub fn copy_data<'a>(mapping: &RelationMapping, rows: &'a Rows) -> Cow<'a, [u8]> {
    let assigned = |row: Row<'a>| {
        row.cells()
            .enumerate()
            .filter(|(at, _)| !mapping.column(*at).is_generated)
            .map(|(_, cell)| cell)
    };
    if mapping.assigned().count() == mapping.width() {
        return all_columns(rows, mapping.relation.text);
    }
    let mut out = Vec::with_capacity(rows.copy_tuples().len());
    let field_count = (mapping.assigned().count() as u16).to_be_bytes();
    for row in rows.iter() {
        if mapping.relation.text {
            put_text_row(assigned(row), &mut out);
        } else {
            out.extend(field_count);
            assigned(row).for_each(|cell| put_binary(cell, &mut out));
        }
    }
    out.into()
}

pub fn all_columns(rows: &Rows, is_text: bool) -> Cow<'_, [u8]> {
    if !is_text {
        return rows.copy_tuples().into();
    }
    let mut out = Vec::with_capacity(rows.copy_tuples().len());
    rows.iter().for_each(|row| put_text_row(row.cells(), &mut out));
    out.into()
}

pub fn put_binary(cell: Cell, out: &mut Vec<u8>) {
    if let Cell::Value(value) = cell {
        out.extend((value.len() as i32).to_be_bytes());
        out.extend_from_slice(value);
    } else {
        out.extend((-1i32).to_be_bytes());
    }
}

/// Every server encoding leaves ASCII alone, so bytes can be escaped one by one.
pub fn put_text_row<'a>(cells: impl Iterator<Item = Cell<'a>>, out: &mut Vec<u8>) {
    for (index, cell) in cells.enumerate() {
        out.extend((index > 0).then_some(b'\t'));
        let Cell::Value(value) = cell else {
            out.extend(b"\\N");
            continue;
        };
        for &byte in value {
            match byte {
                b'\\' => out.extend(b"\\\\"),
                b'\n' => out.extend(b"\\n"),
                b'\r' => out.extend(b"\\r"),
                b'\t' => out.extend(b"\\t"),
                _ => out.push(byte),
            }
        }
    }
    out.push(b'\n');
}

/// A one-dimensional array in binary form, filled element by element.
pub struct ArrayBuilder(pub Vec<u8>);

impl ArrayBuilder {
    pub fn new(element_type: u32, length: usize) -> Self {
        let dimensions = 1;
        let may_have_nulls = 1;
        let lower_bound = 1;
        let header = [dimensions, may_have_nulls, element_type, length as u32, lower_bound];
        Self(header.map(u32::to_be_bytes).concat())
    }

    pub fn push(&mut self, cell: Cell) {
        put_binary(cell, &mut self.0);
    }
}
