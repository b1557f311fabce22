//! How changes are gathered into batches, and that their order survives it.

use pgmi_wire::internal::{BATCH_BYTES, BATCH_ROWS};
use pgmi_wire::{Change, Decoder, Message, Operation};

use crate::support::*;

const WHOLE: &str = ", 'streaming', 'off'";

fn check_around_bound(table: &str, value: &str, bound: usize) {
    let pair = Pair::streaming(table);
    for rows in [bound - 1, bound, bound + 1] {
        pair.source.sql(&format!("INSERT INTO t SELECT {value} FROM generate_series(1, {rows}) g"));
    }
    if pair.via == Via::Plugin {
        let sizes: Vec<usize> =
            batches(&pair.peek(WHOLE)).iter().map(|batch| batch.rows()).collect();
        assert_eq!(sizes, [bound - 1, bound, bound, 1]);
    }
    pair.catch_up();
    pair.assert_equal();
}

#[test]
fn batches_one_row_under_at_and_over_the_byte_bound() {
    // With its field count and length, each row is 1,024 bytes of binary COPY.
    check_around_bound("CREATE TABLE t (v text)", "lpad(g::text, 1018, 'x')", BATCH_BYTES / 1024);
}

#[test]
fn batches_one_row_under_at_and_over_the_row_bound() {
    check_around_bound("CREATE TABLE t (v int)", "g", BATCH_ROWS);
}

#[test]
fn the_byte_bound_holds_over_all_tables_together() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming("CREATE TABLE a (v text); CREATE TABLE b (v text)");
    pair.source.sql(
        "DO $$ BEGIN FOR i IN 1..100 LOOP
            INSERT INTO a VALUES (repeat('a', 65530)); INSERT INTO b VALUES (repeat('b', 65530));
         END LOOP; END $$",
    );
    let sizes: Vec<usize> = batches(&pair.peek(WHOLE)).iter().map(|batch| batch.rows()).collect();
    assert_eq!(sizes, [64, 64, 36, 36]);
}

#[test]
fn inserts_that_alternate_between_tables_still_fill_batches() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming("CREATE TABLE a (n int); CREATE TABLE b (n int, t text)");
    pair.source.sql(
        "DO $$ BEGIN FOR i IN 1..2000 LOOP INSERT INTO a VALUES (i); INSERT INTO b VALUES (i, 'x'); END LOOP; END $$",
    );
    let shape = |options: &str| -> Vec<(String, usize)> {
        batches(&pair.peek(options))
            .iter()
            .map(|batch| (batch.relation().name.clone(), batch.rows()))
            .collect()
    };
    assert_eq!(shape(""), [("a".into(), 2000), ("b".into(), 2000)]);
    assert_eq!(
        shape(", 'ordered', 'on'")[..3],
        [("a".into(), 1), ("b".into(), 1), ("a".into(), 1)]
    );
    assert_eq!(shape(", 'ordered_relations', 'public.b'").len(), 4000);
    assert_eq!(shape(", 'ordered_relations', 'public.other'").len(), 2);
    pair.catch_up();
    pair.assert_equal();
}

#[test]
fn one_row_is_inserted_updated_and_deleted_in_one_transaction() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming("CREATE TABLE t (id int PRIMARY KEY, v text)");
    pair.source.sql(
        "INSERT INTO t VALUES (1, 'a'), (2, 'a'); UPDATE t SET v = 'b'; DELETE FROM t WHERE id = 1;
         INSERT INTO t VALUES (1, 'c'); UPDATE t SET id = 3 WHERE id = 2",
    );
    let operations: Vec<_> =
        batches(&pair.peek("")).iter().map(|batch| batch.operation()).collect();
    use Operation::*;
    assert_eq!(operations, [Insert, Update, Delete, Insert, Update]);
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), ["1|c", "3|b"]);
}

#[test]
fn version_2_batches_mixed_operations_and_leaves_a_bulk_load_its_own_message() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming("CREATE TABLE t (id int PRIMARY KEY, v text)");
    pair.source.sql(
        "DO $$ BEGIN FOR i IN 1..500 LOOP INSERT INTO t VALUES (-i); UPDATE t SET v = 'x' WHERE id = -i; END LOOP; END $$;
         INSERT INTO t SELECT generate_series(1, 5000); DELETE FROM t WHERE id = 1",
    );
    let [old, new] = ["", ", 'format_version', '2'"].map(|options| pair.peek(options));
    let mut decoder = Decoder::with_mixed_batches();
    decoder.push(&new);
    let kinds: Vec<_> = std::iter::from_fn(|| decoder.next_message().unwrap())
        .filter_map(|message| match message {
            Message::Change(Change::Batch(batch)) => Some((Some(batch.operation()), batch.rows())),
            Message::Change(mixed) => Some((None, mixed.rows())),
            _ => None,
        })
        .collect();
    assert_eq!(
        kinds,
        [(None, 2024), (Some(Operation::Insert), 3976), (Some(Operation::Delete), 1)]
    );
    let rows = |stream: &[u8]| -> Vec<u8> {
        batches(stream)
            .iter()
            .flat_map(|batch| batch.decode().unwrap().copy_tuples().to_vec())
            .collect()
    };
    assert!(batches(&old).len() > 1000 && rows(&old) == rows(&new) && new.len() * 10 < old.len());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, new).unwrap();
    pair.pgmi(&format!("inspect {}", file.path().display()))
        .succeeded()
        .says(&["version=2", "MULTI_CHANGE public.t rows=2024"]);
}

#[test]
fn a_backlog_of_small_transactions_shares_messages_and_all_arrive_before_an_error() {
    let pair =
        Pair::new("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE failing (n int)");
    if !pair.needs(15) {
        return;
    }
    pair.publish_as("FOR TABLE t, failing WHERE (1 / n > 0)");
    pair.create_slot();
    pair.source.each(
        "DO $$ BEGIN FOR i IN 1..5000 LOOP INSERT INTO t VALUES (i, 'a word or two'); COMMIT; END LOOP; END $$
         INSERT INTO failing VALUES (1)
         INSERT INTO t VALUES (0)",
    );
    let client = pair.start("--no-copy");
    pair.settle();
    // A message of its own has 30 bytes of protocol alone.
    assert!(pair.via == Via::Pgoutput || client.metric("wire_bytes_total") < 5000.0 * 30.0);
    client.stop();
    pair.source.each(
        "DO $$ BEGIN FOR i IN 1..100 LOOP INSERT INTO t VALUES (-i); INSERT INTO failing SELECT 1 WHERE i = 1; COMMIT; END LOOP; END $$
         INSERT INTO failing VALUES (0)
         INSERT INTO t SELECT generate_series(10000, 20000)",
    );
    pair.run("--no-copy").failed(&["division by zero"]);
    assert_eq!(pair.target.count("t"), 5101);
}

#[test]
fn batching_does_not_reorder_dependent_changes() {
    let pair = Pair::streaming(
        "CREATE TABLE t (id int PRIMARY KEY, seat text UNIQUE); CREATE TABLE k (id int REFERENCES t)",
    );
    pair.source.sql(
        "BEGIN; INSERT INTO t VALUES (9, 'Z'); INSERT INTO k VALUES (9); TRUNCATE t, k;
         INSERT INTO t VALUES (1, 'A'), (2, 'B'); DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3, 'A');
         UPDATE t SET seat = 'tmp' WHERE id = 2; UPDATE t SET seat = 'B' WHERE id = 3; UPDATE t SET seat = 'A' WHERE id = 2;
         SAVEPOINT s; INSERT INTO t VALUES (4, 'C'); ROLLBACK TO s; COMMIT",
    );
    let client = pair.start("--no-copy");
    pair.settle();
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), ["2|A", "3|B"]);
    assert_eq!((pair.target.count("k"), client.metric("replays_total")), (0, 0.0));
}

#[test]
fn a_small_transaction_is_one_small_message() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming("CREATE TABLE a (n int); CREATE TABLE b (t char(80))");
    pair.source.each(&"INSERT INTO a VALUES (1); INSERT INTO b VALUES ('')\n".repeat(3));
    let sizes = pair.source.rows(
        "SELECT length(data) < 50 FROM pg_logical_slot_peek_binary_changes('s', NULL, NULL, 'publication_names', 'pub')",
    );
    // The first also carries the header and the relations.
    assert_eq!(sizes, ["f", "t", "t"]);
}

#[test]
fn every_compression_arrives_equal() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming("CREATE TABLE t (id int PRIMARY KEY, v text)");
    for (round, method) in ["zstd", "lz4", "none"].into_iter().enumerate() {
        pair.source.sql(&format!(
            "INSERT INTO t SELECT g * 3 + {round}, g || ' and many of the same words again ' || g FROM generate_series(1, 5000) g"
        ));
        let codec =
            &batches(&pair.peek(&format!(", 'compression', '{method}'")))[0].report().unwrap()[1]
                .codec;
        assert!(codec.contains(if method == "none" { "raw" } else { method }), "{codec}");
        pair.run(&format!("--no-copy --compression {method}")).succeeded();
    }
    pair.assert_equal();
}

#[test]
fn pgbench_with_a_bulk_load_in_its_middle_arrives_equal() {
    let pair = Pair::new("CREATE TABLE bulk (n int, h text)");
    let pgbench = |database: &Db, arguments: &str| {
        Process::spawn(
            pair.source_server.tool("pgbench").args(arguments.split(' ')).arg(&database.conninfo),
        )
    };
    pgbench(&pair.source, "-i -Idtp").wait().succeeded();
    pgbench(&pair.target, "-i -Idtp").wait().succeeded();
    pair.publish_as("FOR ALL TABLES");
    let client = pair.start("--no-copy");
    pgbench(&pair.source, "-i -Ig").wait().succeeded();
    let traffic = pgbench(&pair.source, "-n -c2 -t1500");
    pair.source.wait_for("(SELECT count(*) > 100 FROM pgbench_history)");
    pair.source.sql("INSERT INTO bulk SELECT g, md5(g::text) FROM generate_series(1, 150000) g");
    traffic.wait().succeeded();
    pair.settle();
    pair.assert_equal();
    assert_eq!(
        (pair.target.count("pgbench_history"), client.metric("missing_rows_total")),
        (3000, 0.0)
    );
}
