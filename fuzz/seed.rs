//! Writes the fuzzers' first inputs under the directory that it is given: small runs of messages
//! that use each codec, one of pgoutput's, and those of the client's parsers.

mod client_seeds;

#[path = "../wire/tests/support/pgoutput.rs"]
mod pgoutput;
#[path = "../wire/tests/support/mod.rs"]
mod support;

use std::io;
use std::path::PathBuf;

use pgmi_wire::internal::{Compression, Encoder, MixedBuilder};
use pgmi_wire::{Commit, Layout, Operation};

const CHECKSUM_BYTES: usize = 4;

/// The messages in one frame.
fn payload(frame: &[u8]) -> &[u8] {
    let header_bytes = 2 + frame[1..].iter().take_while(|&&byte| byte >= 0x80).count();
    &frame[header_bytes..frame.len() - CHECKSUM_BYTES]
}

/// A mixed batch, and then a group with another.
fn mixed(rows: u32, method: Compression) -> Vec<u8> {
    let mut relation = support::relation(&vec![(Layout::Int32, Vec::new()); 2]);
    relation.columns[0].key = true;
    let mut encoder = Encoder::new(2, method, "UTF8");
    let mut builder = MixedBuilder::new(encoder.relation(&relation));
    let mut messages = Vec::new();
    for _ in 0..2 {
        for row in 0..=rows {
            let operation =
                [Operation::Insert, Operation::Update, Operation::Delete][row as usize % 3];
            builder.push_row(&relation, operation, row / 7, |cells| {
                cells.iter_mut().for_each(|cell| cell.push_int(row.into()));
            });
        }
        encoder.changes(&mut builder);
        encoder.commit(&Commit::default());
        encoder.group();
        messages.extend(payload(&support::drain(&mut encoder)));
    }
    messages
}

fn main() -> io::Result<()> {
    let root = PathBuf::from(std::env::args().nth(1).unwrap_or_default());
    for (target, seeds) in [
        ("statements", client_seeds::statements()),
        ("archive", client_seeds::archives()),
        ("relay", client_seeds::packets()),
    ] {
        for (index, seed) in seeds.iter().enumerate() {
            std::fs::write(root.join(target).join(index.to_string()), seed)?;
        }
    }
    let counted = pgoutput::sample()
        .into_iter()
        .flat_map(|message| [vec![message.len() as u8], message].concat());
    std::fs::write(root.join("pgoutput/sample"), Vec::from_iter([0].into_iter().chain(counted)))?;
    let dir = root.join("decode");
    for (rows, method) in [(3, Compression::None), (40, Compression::Lz4), (100, Compression::Zstd)]
    {
        let columns = [support::showcase(rows).1, support::arrays(rows, 100 / rows + 3)].concat();
        for (index, pair) in columns.windows(2).enumerate() {
            let frame = support::encode(&pair.to_vec(), method);
            std::fs::write(dir.join(format!("{rows}-{index}")), payload(&frame))?;
        }
        std::fs::write(dir.join(format!("{rows}-mixed")), mixed(rows as u32, method))?;
    }
    let golden = include_bytes!("../wire/tests/golden/v1.pgmi");
    std::fs::write(dir.join("golden"), golden)?;
    let second_frame =
        3 + (usize::from(golden[1] & 0x7f) | usize::from(golden[2]) << 7) + CHECKSUM_BYTES;
    let opening = b"H\x0aPGMI\x01\x04UTF8R\x07\0\0\0\0\0\0\0".as_slice();
    std::fs::write(dir.join("streamed"), [opening, &golden[second_frame + 3..]].concat())
}
