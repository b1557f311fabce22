//! Every codec gives back exactly what it was given, and is chosen where it pays.

mod support;

use pgmi_wire::internal::{BatchBuilder, Compression, Encoder};
use pgmi_wire::{Layout, Operation};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use support::*;

const METHODS: [Compression; 3] = [Compression::Zstd, Compression::Lz4, Compression::None];

fn column_bytes(columns: &Columns) -> Vec<usize> {
    let batch = &batches(&encode(columns, Compression::Zstd))[0];
    batch.report().unwrap().iter().map(|column| column.bytes).collect()
}

#[test]
fn each_codec_is_chosen_for_its_kind_of_data_and_round_trips() {
    let (codecs, columns) = showcase(2000);
    for method in METHODS {
        let batch = &batches(&encode(&columns, method))[0];
        assert_eq!(columns_of(batch), columns);
        for (report, codec) in batch.report().unwrap().iter().zip(&codecs) {
            assert!(report.codec.starts_with(codec), "expected {codec}, got {report:?}");
        }
    }
}

#[test]
fn a_row_that_is_alone_in_its_batch_round_trips() {
    let (_, columns) = showcase(50);
    for row in 0..50 {
        let mut alone: Columns =
            columns.iter().map(|(layout, values)| (*layout, vec![values[row].clone()])).collect();
        alone[row % 20].1[0] = if row < 25 { Value::Null } else { Value::Unchanged };
        let batch = &batches(&encode(&alone, Compression::Zstd))[0];
        assert_eq!(columns_of(batch), alone);
        let has_unchanged = alone.iter().any(|(_, values)| values[0] == Value::Unchanged);
        let rows = batch.decode().unwrap();
        assert_eq!((rows.has_unchanged(), rows.owners().collect()), (has_unchanged, vec![0]));
    }
}

#[test]
fn the_block_compressor_is_the_one_that_was_asked_for() {
    let (codecs, columns) = showcase(500);
    let plain = codecs.iter().position(|&codec| codec == "plain").unwrap();
    for (method, name) in METHODS.into_iter().zip(["zstd", "lz4", "raw"]) {
        let report = batches(&encode(&columns, method))[0].report().unwrap();
        assert!(report[plain].codec.contains(name), "{:?}", report[plain]);
    }
}

#[test]
fn one_outlier_does_not_spoil_a_batch() {
    let (codecs, clean) = showcase(8000);
    let mut spoiled = clean.clone();
    for (at, (layout, values)) in spoiled.iter_mut().enumerate() {
        values[at] = match layout {
            Layout::Numeric => Value::Bytes(vec![0, 0, 0, 0, 0xc0, 0, 0, 0]),
            _ if width(*layout).is_some() => int(i64::MAX - 0x80, *layout),
            _ => text("quite unlike the others"),
        };
    }
    assert_eq!(columns_of(&batches(&encode(&spoiled, Compression::Zstd))[0]), spoiled);
    for ((before, after), codec) in
        column_bytes(&clean).into_iter().zip(column_bytes(&spoiled)).zip(codecs)
    {
        assert!(after <= before + before / 10 + 400, "{codec}: {before} bytes became {after}");
    }
}

#[test]
fn data_that_does_not_compress_costs_almost_nothing_extra() {
    let noise = |n: u64| (0..8).flat_map(|part| scramble(n * 8 + part).to_be_bytes()).collect();
    let columns = vec![
        (Layout::Bytes, (0..5000).map(|n| Value::Bytes(noise(n))).collect()),
        (Layout::Int64, (0..5000).map(|n| int(scramble(n) as i64, Layout::Int64)).collect()),
    ];
    let sizes = column_bytes(&columns);
    assert!(sizes[0] <= 5000 * 64 + 32 && sizes[1] <= 5000 * 8 + 64, "{sizes:?}");
}

#[test]
fn a_value_larger_than_a_frame_and_a_typed_batch_round_trips() {
    let large = (0..20u64 << 17).flat_map(|n| scramble(n).to_le_bytes()).collect();
    let columns = vec![(Layout::Bytes, vec![text("small"), Value::Bytes(large)])];
    assert!(columns_of(&batches(&encode(&columns, Compression::Lz4))[0]) == columns);
}

#[test]
fn arrays_take_their_codec_from_version_2_on() {
    // The first has more elements than one piece of the codec holds.
    for (rows, length) in [(3, 30_000), (5000, 20)] {
        let columns = arrays(rows, length);
        let [old, new] = [1, 2].map(|version| {
            let batch = &batches(&encode_as(version, &columns, Compression::Zstd))[0];
            assert!(columns_of(batch) == columns);
            batch.report().unwrap()
        });
        for (old, new) in old.iter().zip(&new) {
            assert!(!old.codec.contains("array") && new.codec.starts_with("array"), "{new:?}");
            assert!(new.bytes < old.bytes, "{old:?} became {new:?}");
        }
    }
}

#[test]
fn a_row_that_fails_halfway_leaves_nothing_behind() {
    let columns = vec![
        (Layout::Int32, vec![int(1, Layout::Int32), Value::Null]),
        (Layout::Bytes, vec![text("a"), text("b")]),
    ];
    let (relation, mut encoder) = (relation(&columns), Encoder::new(1, Compression::None, "UTF8"));
    let mut builder = BatchBuilder::new(encoder.relation(&relation), &relation, Operation::Insert);
    for row in 0..2 {
        push_row(&mut builder, &columns, row, 0);
        let failing = std::panic::AssertUnwindSafe(|| {
            builder.push_row(0, |cells| {
                cells[0].push_int(99);
                std::panic::resume_unwind(Box::new("a concurrent abort"))
            })
        });
        assert!(std::panic::catch_unwind(failing).is_err());
    }
    encoder.batch(&mut builder);
    assert_eq!(columns_of(&batches(&drain(&mut encoder))[0]), columns);
}

/// Values of one kind, each of which steers towards a codec or its edges.
fn values(kind: usize) -> (Layout, BoxedStrategy<Value>) {
    use Layout::*;
    let extremes = prop::sample::select(vec![
        i64::MIN,
        i64::MAX,
        0,
        -1,
        i32::MIN.into(),
        0x7ff8 << 48,
        0x7f80_0001,
    ]);
    let ints = prop_oneof![any::<i64>(), -50..50i64, extremes];
    let pattern = |regex: &'static str| regex.prop_map(text).boxed();
    let bytes =
        |sizes: std::ops::Range<usize>| vec(any::<u8>(), sizes).prop_map(Value::Bytes).boxed();
    match kind {
        0..6 => {
            let layout = [Int8, Int16, Int32, Int64, Float32, Float64][kind];
            (layout, ints.prop_map(move |value| int(value, layout)).boxed())
        }
        6 => (Numeric, r"-?[0-9]{1,9}(\.[0-9]{1,8})?".prop_map(|n| numeric(&n)).boxed()),
        7 => (Numeric, r"-?[09]{1,20}(\.[09]{1,20})?".prop_map(|n| numeric(&n)).boxed()),
        8 => (Numeric, vec(0..3u8, 8..14).prop_map(Value::Bytes).boxed()),
        9 => (Uuid, bytes(16..17)),
        10 => (Interval, bytes(16..17)),
        11 => (Bytes, pattern("[0-9]{1,19}")),
        12 => (Bytes, pattern("[0-9]{6}")),
        13 => (Bytes, pattern("[0-9a-f]{0,33}")),
        14 => (Bytes, pattern("[0-9A-F]{7,9}")),
        15 => (Bytes, pattern("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")),
        16 => (Bytes, pattern("[a-z ]{0,9} {4,20}")),
        17 => (Bytes, pattern("(abab|ab)[a-z0-9]{0,6}ab")),
        18 => (Bytes, pattern("(x{30}|y)?z{40}[a-z]{0,4}")),
        19 => (Bytes, pattern("(a|bb|)")),
        21 | 22 => {
            let (oid, sizes) = if kind == 21 { (23, 4..5) } else { (25, 0..6) };
            let element = prop::option::weighted(0.9, vec(any::<u8>(), sizes));
            (Bytes, vec(element, 0..9).prop_map(move |elements| array(oid, &elements)).boxed())
        }
        // Elements that do not have the width of their type.
        23 => (
            Bytes,
            vec(vec(any::<u8>(), 7..9).prop_map(Some), 1..3).prop_map(|e| array(20, &e)).boxed(),
        ),
        _ => (Bytes, bytes(0..40)),
    }
}

/// A column, perhaps with absent values and outliers, and a near copy of it.
fn column_pair(rows: usize) -> impl Strategy<Value = Columns> {
    (0..24usize, 0..3u32, 0..3u32).prop_flat_map(move |(kind, absent, odd)| {
        let (layout, usual) = values(kind);
        let outlier = if width(layout).is_some() { usual.clone() } else { values(20).1 };
        let gaps = prop_oneof![Just(Value::Null), Just(Value::Unchanged)].boxed();
        let choices = [(30, usual), (absent * absent * 5, gaps), (odd, outlier)];
        let cell = prop::strategy::Union::new_weighted(
            choices.into_iter().filter(|(weight, _)| *weight > 0).collect(),
        );
        (vec(cell, rows), 0..rows).prop_map(move |(values, swapped)| {
            let mut twin = values.clone();
            twin.swap(0, swapped);
            vec![(layout, values), (layout, twin)]
        })
    })
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_batch_round_trips(
        pairs in prop_oneof![1..4usize, 14..40usize, 90..300usize].prop_flat_map(|rows| vec(column_pair(rows), 1..3)),
        method in 0..3usize,
    ) {
        let columns = pairs.concat();
        prop_assert_eq!(columns_of(&batches(&encode(&columns, METHODS[method]))[0]), columns);
    }
}
