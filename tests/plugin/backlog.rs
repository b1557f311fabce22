//! A long backlog, which the walsender decodes in runs of WAL records.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::support::*;

/// Several megabytes of WAL, in 40 transactions of 1,000 rows. Returns the position after 20.
fn with_backlog() -> (Pair, String) {
    let pair = Pair::streaming("CREATE TABLE t (n int PRIMARY KEY)");
    let insert = |blocks: &str| {
        pair.source.sql(&format!(
            "DO $$ BEGIN FOR i IN {blocks} LOOP \
             INSERT INTO t SELECT generate_series(i * 1000, i * 1000 + 999); COMMIT; END LOOP; END $$"
        ));
        pair.source.value("SELECT pg_current_wal_insert_lsn()")
    };
    let (middle, _) = (insert("1..20"), insert("21..40"));
    (pair, middle)
}

#[test]
fn a_position_inside_it_is_kept_exactly_by_the_client_and_by_sql() {
    if !needs_plugin() {
        return;
    }
    let (pair, middle) = with_backlog();
    let last_commit = pair.source.value(&format!(
        "SELECT max(lsn) <= '{middle}', count(DISTINCT xid::text) \
         FROM pg_logical_slot_peek_binary_changes('s', '{middle}', NULL, 'publication_names', 'pub')"
    ));
    assert_eq!(last_commit, "t|20");
    pair.pgmi(&format!("run --publication pub --no-copy --until {middle}")).succeeded();
    assert_eq!(pair.target.count("t"), 20_000);
    pair.catch_up();
    pair.assert_equal();
}

#[test]
fn a_damaged_record_inside_a_run_is_an_error_and_nothing_is_passed_over() {
    if !needs_plugin() {
        return;
    }
    let (pair, middle) = with_backlog();
    let place = pair
        .source
        .value(&format!("SELECT * FROM pg_walfile_name_offset('{middle}'::pg_lsn + 50000)"));
    let (name, offset) = place.split_once('|').unwrap();
    let path = pair.source_server.data_dir().join("pg_wal").join(name);
    let (wal, offset) =
        (File::options().read(true).write(true).open(path).unwrap(), offset.parse().unwrap());
    pair.source.sql("CHECKPOINT");
    let mut intact = [0; 16];
    wal.read_exact_at(&mut intact, offset).unwrap();
    wal.write_all_at(&intact.map(|byte| !byte), offset).unwrap();

    // The words show who read the record: the plugin, or the walsender, which on 14 reads them all.
    for (flag, reads_ahead) in [("", pair.major() >= 15), ("--no-read-ahead", false)] {
        let stop = pair
            .run(&format!("--no-copy {flag}"))
            .failed(&["cannot read the slot", "SQLSTATE XX000"]);
        assert_eq!(stop.mentions("could not read a WAL record"), reads_ahead, "{stop:?}");
    }
    assert!(pair.target.count("t") <= 20_000);
    wal.write_all_at(&intact, offset).unwrap();
    pair.catch_up();
    pair.assert_equal();
}

#[test]
fn it_arrives_equal_without_read_ahead() {
    if !needs_plugin() {
        return;
    }
    let (pair, _) = with_backlog();
    assert_eq!(pair.peek(", 'read_ahead', 'off'"), pair.peek(", 'read_ahead', 'on'"));
    pair.run("--no-copy --no-read-ahead").succeeded();
    pair.assert_equal();
}

/// One small transaction on each of these tables, and then enough WAL to put them all inside a run.
fn write_to_each(pair: &Pair, tables: impl Iterator<Item = String>) {
    let inserts = tables.map(|table| format!("INSERT INTO {table} VALUES (0, 0); COMMIT;"));
    pair.source.sql(&format!("DO $$ BEGIN {} END $$", inserts.collect::<String>()));
    pair.source.sql("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 1000000))");
}

#[test]
fn small_transactions_on_many_tables_are_compressed_together() {
    if !needs_plugin() {
        return;
    }
    let names = || (0..200).map(|n| format!("t{n}"));
    let schema = names().map(|name| format!("CREATE TABLE {name} (n int PRIMARY KEY, v int);"));
    let pair = Pair::streaming(&schema.collect::<String>());
    if !pair.needs(15) {
        return;
    }
    // The first messages go out with the stream's header, and that is never compressed.
    write_to_each(&pair, names().take(1));
    write_to_each(&pair, names().skip(1));
    let alone = pair.peek(", 'format_version', '2'").len() as f64;
    let client = pair.start("--no-copy");
    pair.settle();
    pair.assert_equal();
    // The SQL functions send each transaction by itself.
    let together = client.metric("wire_bytes_total");
    assert!(together < alone / 2.0, "{together} bytes against {alone}");
}

#[test]
fn an_error_in_a_run_does_not_keep_the_commits_before_it_from_the_target() {
    if !needs_plugin() {
        return;
    }
    for (terms, other_terms, complaint) in [
        ("WHERE (1 / n > 0)", "WHERE (1 / n > 0)", "division by zero"),
        ("(n)", "(n, v)", "different column lists"),
    ] {
        let pair = Pair::new("CREATE TABLE good (n int, v int); CREATE TABLE bad (n int, v int)");
        if !pair.needs(15) {
            return;
        }
        pair.source.sql(&format!("CREATE PUBLICATION other FOR TABLE bad {other_terms}"));
        pair.publish_as(&format!("FOR TABLE good, bad {terms}"));
        pair.create_slot();
        write_to_each(&pair, ["good", "good", "good", "bad"].map(String::from).into_iter());
        pair.source.sql("ALTER PUBLICATION other DROP TABLE bad");
        pair.pgmi("run --no-copy --until now --publication pub,other").failed(&[complaint]);
        assert_eq!(pair.target.count("good"), 3, "{complaint}");
    }
}
