//! Builds and reads streams for the tests.
#![allow(dead_code, reason = "each test program uses a part")]

use pgmi_wire::internal::{BatchBuilder, Compression, Encoder};
use pgmi_wire::{
    Batch, Cell, Change, Column, Decoder, Error, Layout, Message, Operation, Relation,
};

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Bytes(Vec<u8>),
    Null,
    Unchanged,
}

pub fn text(value: impl ToString) -> Value {
    Value::Bytes(value.to_string().into_bytes())
}

pub fn int(value: i64, layout: Layout) -> Value {
    Value::Bytes(value.to_be_bytes()[8 - width(layout).unwrap()..].to_vec())
}

/// The binary form of a decimal such as `-12.50`, worked out from its digits.
pub fn numeric(decimal: &str) -> Value {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits = whole.trim_start_matches('-');
    let (before, after) = (digits.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{digits:0>before$}{fraction:0<after$}");
    let all: Vec<u16> =
        (0..padded.len()).step_by(4).map(|at| padded[at..at + 4].parse().unwrap()).collect();
    let first = all.iter().position(|&digit| digit != 0);
    let kept = first
        .map_or(&[][..], |first| &all[first..=all.iter().rposition(|&digit| digit != 0).unwrap()]);
    let weight = first.map_or(0, |first| (before / 4) as i16 - 1 - first as i16);
    let sign = if whole.starts_with('-') && first.is_some() { 0x4000 } else { 0 };
    let header = [kept.len() as u16, weight as u16, sign, fraction.len() as u16];
    Value::Bytes(header.iter().chain(kept).flat_map(|word| word.to_be_bytes()).collect())
}

/// The binary form of an array of one dimension.
pub fn array(element_type: u32, elements: &[Option<Vec<u8>>]) -> Value {
    let header = [1, elements.contains(&None).into(), element_type, elements.len() as u32, 1];
    let mut bytes = header.map(u32::to_be_bytes).concat();
    for element in elements {
        bytes.extend(element.as_ref().map_or(-1, |value| value.len() as i32).to_be_bytes());
        bytes.extend(element.iter().flatten());
    }
    Value::Bytes(bytes)
}

/// A column of integer arrays with a few NULLs, and one of text arrays.
pub fn arrays(rows: u64, length: u64) -> Columns {
    let column = |element_type, make: fn(u64) -> Option<Vec<u8>>| {
        let row =
            |row: u64| (0..length).map(|n| make(scramble(row * length + n))).collect::<Vec<_>>();
        (Layout::Bytes, (0..rows).map(|n| array(element_type, &row(n))).collect())
    };
    vec![
        column(23, |r| (r % 50 > 0).then(|| (r as u32 % 100_000).to_be_bytes().into())),
        column(25, |r| Some(["red", "green", "blue"][r as usize % 3].into())),
    ]
}

pub fn width(layout: Layout) -> Option<usize> {
    match layout {
        Layout::Int8 => Some(1),
        Layout::Int16 => Some(2),
        Layout::Int32 | Layout::Float32 => Some(4),
        Layout::Int64 | Layout::Float64 => Some(8),
        _ => None,
    }
}

/// Spreads a counter over all 64 bits.
pub fn scramble(n: u64) -> u64 {
    let n = n.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let n = (n ^ n >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    n ^ n >> 29
}

pub type Columns = Vec<(Layout, Vec<Value>)>;

pub fn relation(columns: &Columns) -> Relation {
    let mut relation = Relation::default();
    relation.name = "t".into();
    for (at, (layout, _)) in columns.iter().enumerate() {
        let mut column = Column::default();
        (column.name, column.layout) = (format!("c{at}"), *layout);
        relation.columns.push(column);
    }
    relation
}

pub fn push_row(builder: &mut BatchBuilder, columns: &Columns, row: usize, owner: u32) {
    builder.push_row(owner, |cells| {
        for (cell, (layout, values)) in cells.iter_mut().zip(columns) {
            match (&values[row], width(*layout)) {
                (Value::Null, _) => cell.push_null(),
                (Value::Unchanged, _) => cell.push_unchanged(),
                (Value::Bytes(bytes), None) => cell.push_bytes(bytes),
                (Value::Bytes(bytes), Some(_)) => {
                    let top = i64::from(bytes[0] as i8);
                    cell.push_int(
                        bytes[1..].iter().fold(top, |value, &byte| value << 8 | i64::from(byte)),
                    );
                }
            }
        }
    });
}

pub fn drain(encoder: &mut Encoder) -> Vec<u8> {
    let mut stream = Vec::new();
    encoder.drain_frames(|frame, _| stream.extend_from_slice(frame));
    stream
}

pub fn add_batch(encoder: &mut Encoder, columns: &Columns) {
    let relation = relation(columns);
    let mut builder = BatchBuilder::new(encoder.relation(&relation), &relation, Operation::Insert);
    (0..columns[0].1.len()).for_each(|row| push_row(&mut builder, columns, row, 0));
    encoder.batch(&mut builder);
}

pub fn encode(columns: &Columns, compression: Compression) -> Vec<u8> {
    encode_as(pgmi_wire::FORMAT_VERSION, columns, compression)
}

pub fn encode_as(version: u32, columns: &Columns, compression: Compression) -> Vec<u8> {
    let mut encoder = Encoder::new(version, compression, "UTF8");
    add_batch(&mut encoder, columns);
    drain(&mut encoder)
}

/// Reads a whole stream, rows included.
pub fn read(stream: &[u8]) -> Result<Vec<Message>, Error> {
    let mut decoder = Decoder::new();
    decoder.push(stream);
    let mut messages = Vec::new();
    while let Some(message) = decoder.next_message()? {
        if let Message::Change(Change::Batch(batch)) = &message {
            batch.decode()?;
        }
        messages.push(message);
    }
    decoder.finish().map(|()| messages)
}

pub fn batches(stream: &[u8]) -> Vec<Batch> {
    let batch = |message| {
        if let Message::Change(Change::Batch(batch)) = message { Some(batch) } else { None }
    };
    read(stream).unwrap().into_iter().filter_map(batch).collect()
}

pub fn columns_of(batch: &Batch) -> Columns {
    let mut columns: Columns =
        batch.operation().cells(batch.relation()).map(|c| (c.layout, Vec::new())).collect();
    for row in batch.decode().unwrap().iter() {
        for ((_, values), cell) in columns.iter_mut().zip(row.cells()) {
            values.push(match cell {
                Cell::Value(bytes) => Value::Bytes(bytes.to_vec()),
                Cell::Null => Value::Null,
                Cell::Unchanged => Value::Unchanged,
            });
        }
    }
    columns
}

/// One column for each codec, with the name that `Batch::report` should give it.
pub fn showcase(rows: u64) -> (Vec<&'static str>, Columns) {
    use Layout::*;
    type Make = fn(u64, u64) -> Value;
    let kinds: [(&str, Layout, Make); 22] = [
        ("sequence", Int64, |n, _| int(n as i64 * 3, Int64)),
        ("constant", Int16, |_, _| int(-7, Int16)),
        ("pco", Int8, |_, r| int(r as i64 & 1, Int8)),
        ("pco", Int32, |_, r| int(r as i64 & 0xff_ffff, Int32)),
        ("difference", Int32, |n, r| int((r as i64 & 0xff_ffff) + (n % 3) as i64, Int32)),
        ("pco", Float32, |n, _| int((n as f32 / 7.0).to_bits().into(), Float32)),
        ("pco", Float64, |_, r| int(((r % 1000) as f64 / 100.0).to_bits() as i64, Float64)),
        ("numeric", Numeric, |_, r| numeric(&format!("-{}.{:02}", r % 100_000, r % 97))),
        ("lanes", Uuid, |n, r| Value::Bytes([(n << 16).to_be_bytes(), r.to_be_bytes()].concat())),
        ("lanes", Interval, |n, _| {
            Value::Bytes([(n * 60).to_be_bytes(), (n % 9).to_be_bytes()].concat())
        }),
        ("constant", Bytes, |_, _| text("always the same")),
        ("dictionary", Bytes, |_, r| text(["red", "green", "blue"][(r % 3) as usize])),
        ("decimal", Bytes, |_, r| text(format!("{:08}", r % 90_000_000))),
        ("hex", Bytes, |_, r| text(format!("{:015x}", r >> 4))),
        ("repeat", Bytes, |n, r| {
            if n == 9 { text("not this one") } else { text(format!("{:015x}", r >> 4)) }
        }),
        ("split", Bytes, |n, r| if n == 5 { text("n/a") } else { text(format!("{r:X}")) }),
        ("uuid-text", Bytes, |n, r| {
            text(format!("{:08x}-{n:04x}-4000-8000-{:012x}", r >> 32, r >> 16))
        }),
        ("padded", Bytes, |_, r| text(format!("{:<30}", r % 1_000_000))),
        ("affix", Bytes, |_, r| text(format!("user{}@example.com", r % 10_000_000))),
        ("front", Bytes, |n, r| {
            text(format!("{:x}/reports/quarterly/{}", scramble(n / 20), r % 9973))
        }),
        ("plain", Bytes, |_, r| {
            text(format!("{} and then, as so often before, {}", r % 977, r % 991))
        }),
        ("sparse", Int32, |n, r| {
            [Value::Null, Value::Unchanged, int(n as i64, Int32)][(r % 3) as usize].clone()
        }),
    ];
    let column = |&(_, layout, make): &(_, Layout, Make)| {
        (layout, (0..rows).map(|n| make(n, scramble(n))).collect())
    };
    (kinds.iter().map(|kind| kind.0).collect(), kinds.iter().map(column).collect())
}
