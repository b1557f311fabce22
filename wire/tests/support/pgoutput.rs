//! Messages as pgoutput writes them, and the answers of a source. The fuzzer uses these too.
#![allow(dead_code)]

use pgmi_wire::internal::{
    ColumnType, Compression, Encoder, Form, Source, Stop, Transcoder, TypeFacts,
};
use pgmi_wire::{Decoder, FORMAT_VERSION, Lsn, Message};

/// The source cannot say what became of this one. The other odd ones from 13 up rolled back.
pub const UNKNOWN_XID: u32 = 14;
/// By a type's OID.
const SHAPES: [&str; 11] =
    ["int4", "", "text", "bool", "int2", "int8", "float4", "float8", "numeric", "uuid", "interval"];

struct Answers;

impl Source for Answers {
    type Error = ();

    fn types(&mut self, wanted: &[ColumnType]) -> Result<Vec<TypeFacts>, ()> {
        let shape = |kind: &ColumnType| SHAPES[kind.oid as usize % SHAPES.len()].to_owned();
        Ok(wanted.iter().map(|kind| TypeFacts { name: shape(kind), shape: shape(kind) }).collect())
    }

    fn to_utf8(&mut self, name: &[u8]) -> Result<String, ()> {
        Ok(String::from_utf8_lossy(name).into_owned())
    }

    fn survivors(&mut self, _: u32, mut subxids: Vec<u32>) -> Result<Option<Vec<u32>>, ()> {
        subxids.retain(|&xid| xid < 13 || xid % 2 == 0);
        Ok(Some(subxids).filter(|subxids| !subxids.contains(&UNKNOWN_XID)))
    }
}

pub fn feed<'a>(
    messages: impl Iterator<Item = &'a [u8]>,
    form: Form,
    limit: Option<Lsn>,
) -> (Vec<u8>, Option<Stop<()>>) {
    let encoder = Encoder::new(FORMAT_VERSION, Compression::Lz4, "UTF8");
    let ordered = [("public".to_owned(), "o".to_owned())];
    let (mut transcoder, mut frames, mut stop) =
        (Transcoder::new(encoder, form, ordered, limit), Vec::new(), None);
    transcoder.drain(&mut frames);
    for message in messages {
        stop = transcoder.push(message, &mut Answers).err();
        if stop.is_some() {
            break;
        }
    }
    transcoder.group();
    transcoder.drain(&mut frames);
    (frames, stop)
}

/// Panics unless all of the frames can be decoded.
pub fn read_all(frames: &[u8]) {
    let mut decoder = Decoder::with_mixed_batches();
    decoder.push(frames);
    while let Some(message) = decoder.next_message().unwrap() {
        if let Message::Change(change) = message {
            assert_eq!(change.decode().unwrap().iter().count(), change.rows());
        }
    }
    decoder.finish().unwrap();
}

pub fn begin(lsn: u64) -> Vec<u8> {
    [&b"B"[..], &lsn.to_be_bytes(), &[0; 12]].concat()
}

pub fn commit(lsn: u64) -> Vec<u8> {
    [&b"C\0"[..], &lsn.to_be_bytes(), &(lsn + 1).to_be_bytes(), &[0; 8]].concat()
}

pub fn stream_commit(xid: u32, lsn: u64) -> Vec<u8> {
    [&b"c"[..], &xid.to_be_bytes(), &commit(lsn)[1..]].concat()
}

pub fn abort(xid: u32, subxid: u32) -> Vec<u8> {
    [&b"A"[..], &xid.to_be_bytes(), &subxid.to_be_bytes()].concat()
}

pub fn logical(prefix: &str) -> Vec<u8> {
    [&b"M\x01"[..], &[0; 8], prefix.as_bytes(), &[0; 5]].concat()
}

pub fn truncate(oid: u32) -> Vec<u8> {
    [&b"T\0\0\0\x01\0"[..], &oid.to_be_bytes()].concat()
}

/// A letter for each column: `k` for a key, `x` for a type with no portable form, or any other.
pub fn relation(oid: u32, name: &str, identity: u8, columns: &str) -> Vec<u8> {
    let mut message = [
        &b"R"[..],
        &oid.to_be_bytes(),
        b"public\0",
        name.as_bytes(),
        &[0, identity, 0, columns.len() as u8],
    ]
    .concat();
    for (at, letter) in columns.bytes().enumerate() {
        let name = if letter == b'x' { letter } else { b'a' + at as u8 };
        message.extend([
            (letter == b'k').into(),
            name,
            0,
            0,
            0,
            0,
            (letter == b'x').into(),
            255,
            255,
            255,
            255,
        ]);
    }
    message
}

/// Each tuple has its label, and a character for each cell: a digit, `n`, `u`, `t` for text, or `s` for
/// a value that is too short.
pub fn row(kind: u8, oid: u32, tuples: &[(u8, &str)]) -> Vec<u8> {
    let mut message = [&[kind][..], &oid.to_be_bytes()].concat();
    for (label, cells) in tuples {
        message.extend([*label, 0, cells.len() as u8]);
        for cell in cells.bytes() {
            match cell {
                b'n' | b'u' => message.push(cell),
                b't' => message.extend(b"t\0\0\0\x011"),
                b's' => message.extend(b"b\0\0\0\x011"),
                digit => message.extend([b'b', 0, 0, 0, 4, 0, 0, 0, digit - b'0']),
            }
        }
    }
    message
}

/// Each message comes with its (sub)transaction.
pub fn block(xid: u32, messages: &[(u32, Vec<u8>)]) -> Vec<Vec<u8>> {
    let owned = messages
        .iter()
        .map(|(owner, message)| [&message[..1], &owner.to_be_bytes(), &message[1..]].concat());
    [[&b"S"[..], &xid.to_be_bytes(), &[1]].concat()]
        .into_iter()
        .chain(owned)
        .chain([b"E".to_vec()])
        .collect()
}

/// It has every kind of message that is read.
pub fn sample() -> Vec<Vec<u8>> {
    let (table, insert) = (relation(1, "t", b'd', "kc"), row(b'I', 1, &[(b'N', "12")]));
    let update = row(b'U', 1, &[(b'K', "1n"), (b'N', "2u")]);
    let whole = vec![
        begin(5),
        table.clone(),
        insert.clone(),
        update.clone(),
        insert.clone(),
        relation(2, "o", b'f', "kk"),
        row(b'D', 2, &[(b'O', "1n")]),
        truncate(1),
        logical("pgmi"),
        commit(5),
    ];
    let streamed = block(10, &[(10, table), (11, insert), (12, update), (13, truncate(1))]);
    [whole, streamed, vec![abort(10, 12), stream_commit(10, 9)]].concat()
}
