//! Streams that released versions wrote must stay readable. Never rewrite a file in `golden/`:
//! a new format version adds one, by `PGMI_WRITE_GOLDEN=1 cargo test`.

mod support;

use pgmi_wire::internal::{BatchBuilder, Compression, Encoder, MixedBuilder};
use pgmi_wire::{Change, Commit, Decoder, Identity, Layout, Lsn, Message, Operation};
use support::*;

const V1: &[u8] = include_bytes!("golden/v1.pgmi");
const V2: &[u8] = include_bytes!("golden/v2.pgmi");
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

/// Every message kind and every codec of version 1, then a second session.
fn sample_stream() -> Vec<u8> {
    let mut encoder = Encoder::new(1, Compression::Zstd, "UTF8");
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
    stream.extend(encode_as(1, &showcase(20).1, Compression::Lz4));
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

/// Each change's operation, owner and key.
fn mixed_changes() -> Vec<(Operation, u32, i64)> {
    let operations = [Operation::Insert, Operation::Update, Operation::Update, Operation::Delete];
    (0..40).map(|n| (operations[n % 4], 700 + n as u32 / 15, n as i64)).collect()
}

/// What version 2 adds: the codec for arrays, and a group that holds a mixed batch.
fn sample_of_version_2() -> Vec<u8> {
    let mut encoder = Encoder::new(2, Compression::Zstd, "UTF8");
    add_batch(&mut encoder, &arrays(20, 8));
    let mut stream = drain(&mut encoder);
    let mut keyed = relation(&keyed_rows(2));
    (keyed.identity, keyed.columns[0].key) = (Identity::Key, true);
    let mut builder = MixedBuilder::new(encoder.relation(&keyed));
    for (operation, owner, key) in mixed_changes() {
        builder.push_row(&keyed, operation, owner, |cells| {
            cells.iter_mut().for_each(|cell| cell.push_int(key));
        });
    }
    encoder.changes(&mut builder);
    (0..20).for_each(|_| encoder.commit(&commit()));
    encoder.group();
    stream.extend(drain(&mut encoder));
    stream
}

fn check_version_2(stream: &[u8]) {
    let key_of = |row: pgmi_wire::Row| match row.cells().last() {
        Some(pgmi_wire::Cell::Value(value)) => i64::from(value[3]),
        other => panic!("{other:?}"),
    };
    let kept: Vec<_> =
        mixed_changes().into_iter().filter(|c| c.1 != 701).map(|(op, _, key)| (op, key)).collect();
    // A program that knows only version 1 gets ordinary batches.
    for (mut decoder, messages) in [(Decoder::new(), 30), (Decoder::with_mixed_batches(), 1)] {
        decoder.push(stream);
        let (mut changes, mut commits) = (Vec::new(), 0);
        while let Some(message) = decoder.next_message().unwrap() {
            match message {
                Message::Change(change) => changes.push(change),
                Message::Commit(read) => commits += usize::from(read == commit()),
                _ => {}
            }
        }
        assert_eq!((changes.len(), commits, decoder.finish()), (1 + messages, 20, Ok(())));
        let mut seen = Vec::new();
        for change in &changes[1..] {
            assert_eq!(matches!(change, Change::Mixed(_)), messages == 1);
            let mut rows = change.decode().unwrap();
            rows.retain_owners(|xid| xid != 701);
            seen.extend(rows.iter().map(|(operation, row)| (operation, key_of(row))));
        }
        assert_eq!(seen, kept);
    }
    let first = &batches(stream)[0];
    assert_eq!(columns_of(first), arrays(20, 8));
    assert!(first.report().unwrap().iter().all(|column| column.codec.starts_with("array")));
}

#[test]
fn this_release_reads_what_it_writes() {
    check(&sample_stream());
    let stream = sample_of_version_2();
    if std::env::var_os("PGMI_WRITE_GOLDEN").is_some() {
        std::fs::write("tests/golden/v2.pgmi", &stream).unwrap();
    }
    check_version_2(&stream);
}

#[test]
fn version_1_still_reads() {
    check(V1);
}

#[test]
fn version_2_still_reads() {
    check_version_2(V2);
}
