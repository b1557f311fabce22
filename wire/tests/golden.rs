//! Streams that released versions wrote must stay readable. Never rewrite a file in `golden/`:
//! a new format version adds one, by `PGMI_WRITE_GOLDEN=1 cargo test`.

mod support;

use pgmi_wire::internal::{BatchBuilder, Compression, Encoder};
use pgmi_wire::{Change, Commit, Identity, Layout, Lsn, Message, Operation};
use support::*;

const V1: &[u8] = include_bytes!("golden/v1.pgmi");
const ROWS: u64 = 100;

fn keyed_rows(cells: usize) -> Columns {
    (0..cells)
        .map(|at| {
            (Layout::Int32, (0..3).map(|row| int(row * 10 + at as i64, Layout::Int32)).collect())
        })
        .collect()
}

fn commit() -> Commit {
    let mut commit = Commit::default();
    (commit.lsn, commit.end_lsn, commit.time) =
        (Lsn(0x1_0000_0010), Lsn(0x1_0000_0040), 820_000_000_000_000);
    commit
}

/// Every message kind and every codec, then a second session.
fn sample_stream() -> Vec<u8> {
    let mut encoder = Encoder::new(Compression::Zstd, "UTF8");
    add_batch(&mut encoder, &showcase(ROWS).1);
    encoder.commit(&commit());
    let mut stream = drain(&mut encoder);

    let mut keyed = relation(&keyed_rows(2));
    (keyed.identity, keyed.columns[0].key) = (Identity::Key, true);
    let id = encoder.relation(&keyed);
    encoder.stream_start(700);
    for (operation, cells) in
        [(Operation::Insert, 2), (Operation::Update, 3), (Operation::Delete, 1)]
    {
        let mut builder = BatchBuilder::new(id, &keyed, operation);
        (0..3).for_each(|row| push_row(&mut builder, &keyed_rows(cells), row, 700 + row as u32));
        encoder.batch(&mut builder);
    }
    encoder.truncate(702, true, &[id]);
    encoder.stream_stop();
    encoder.stream_abort(700, 701);
    let mut streamed = commit();
    streamed.set_streamed(700, vec![702, 703, 710]);
    encoder.commit(&streamed);
    stream.extend(drain(&mut encoder));
    stream.push(b'\n');
    stream.extend(encode(&showcase(20).1, Compression::Lz4));
    stream
}

fn check(stream: &[u8]) {
    let batches = batches(stream);
    let expected = [showcase(ROWS).1, keyed_rows(2), keyed_rows(3), keyed_rows(1), showcase(20).1];
    assert_eq!(batches.iter().map(columns_of).collect::<Vec<_>>(), expected);
    let operations: Vec<_> = batches[1..4].iter().map(|batch| batch.operation()).collect();
    assert_eq!(operations, [Operation::Insert, Operation::Update, Operation::Delete]);

    let messages = read(stream).unwrap();
    assert!(matches!(&messages[0], Message::Header(header) if header.encoding == "UTF8"));
    assert!(matches!(&messages[3], Message::Commit(whole) if *whole == commit()));
    assert!(matches!(messages[5], Message::StreamStart { xid: 700 }));
    assert!(
        matches!(&messages[9], Message::Change(Change::Truncate(t)) if t.xid == 702 && t.restart_identity)
    );
    assert!(matches!(messages[11], Message::StreamAbort { xid: 700, subxid: 701 }));
    let Message::Commit(streamed) = &messages[12] else { panic!("{:?}", messages[12]) };
    assert_eq!(
        (699..712).filter(|&xid| streamed.keeps(xid)).collect::<Vec<_>>(),
        [700, 702, 703, 710]
    );
    let mut rows = batches[1].decode().unwrap();
    rows.retain_owners(|xid| streamed.keeps(xid));
    assert_eq!(rows.owners().collect::<Vec<_>>(), [700, 702]);
    assert_eq!(rows.get(1), batches[1].decode().unwrap().get(2));
}

#[test]
fn this_release_reads_what_it_writes() {
    let stream = sample_stream();
    if std::env::var_os("PGMI_WRITE_GOLDEN").is_some() {
        std::fs::write(format!("tests/golden/v{}.pgmi", pgmi_wire::FORMAT_VERSION), &stream)
            .unwrap();
    }
    check(&stream);
}

#[test]
fn version_1_still_reads() {
    check(V1);
}
