//! Prints the committed changes in a slot's stream, which it reads from standard input:
//!
//! ```text
//! pg_recvlogical -d shop --slot audit --start -o publication_names=shop -f - |
//!     cargo run -p pgmi-wire --example read_slot
//! ```

use std::collections::HashMap;
use std::error::Error;
use std::io::{self, Read};

use pgmi_wire::{Cell, Change, Commit, Decoder, Message};

fn main() -> Result<(), Box<dyn Error>> {
    let (mut decoder, mut buffer) = (Decoder::new(), vec![0; 1 << 16]);
    // Changes wait, compressed, under their streamed transaction or under `None`.
    let mut open: HashMap<Option<u32>, Vec<Change>> = HashMap::new();
    let mut block = None;
    while let length @ 1.. = io::stdin().read(&mut buffer)? {
        decoder.push(&buffer[..length]);
        while let Some(message) = decoder.next_message()? {
            match message {
                Message::Header(_) => (open, block) = (HashMap::new(), None),
                Message::StreamStart { xid } => block = Some(xid),
                Message::StreamStop => block = None,
                Message::Change(change) => open.entry(block).or_default().push(change),
                Message::StreamAbort { xid, subxid } if xid == subxid => {
                    drop(open.remove(&Some(xid)))
                }
                Message::Commit(commit) => {
                    for change in open.remove(&commit.streamed_xid).unwrap_or_default() {
                        print_change(&change, &commit)?;
                    }
                    println!("COMMIT {}", commit.lsn);
                }
                _ => {}
            }
        }
    }
    Ok(decoder.finish()?)
}

fn print_change(change: &Change, commit: &Commit) -> Result<(), pgmi_wire::Error> {
    match change {
        Change::Batch(batch) => {
            let mut rows = batch.decode()?;
            rows.retain_owners(|xid| commit.keeps(xid));
            for row in rows.iter() {
                let columns = batch.operation().cells(batch.relation());
                let cells = columns.zip(row.cells()).map(|(column, cell)| match cell {
                    Cell::Value(bytes) => format!("{}={}", column.name, bytes.escape_ascii()),
                    other => format!("{}={other:?}", column.name),
                });
                let cells = cells.collect::<Vec<_>>().join(" ");
                println!("{:?} {} {cells}", batch.operation(), batch.relation().name);
            }
        }
        Change::Truncate(truncate) if commit.keeps(truncate.xid) => {
            truncate.relations.iter().for_each(|relation| println!("Truncate {}", relation.name));
        }
        _ => {}
    }
    Ok(())
}
