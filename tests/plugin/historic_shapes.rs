//! A backlog is decoded with each table's shape of that time, whatever the backend ran before.

use pgmi_wire::{Cell, Change, Message};

use crate::support::*;

const PEEK: &str = "SELECT data FROM pg_logical_slot_peek_binary_changes('s', NULL, NULL, 'publication_names', 'pub')";
const TO_TEXT: &str = "ALTER TABLE t ALTER zip TYPE text";

fn with_old_row() -> Pair {
    let pair = Pair::streaming("CREATE TABLE t (id int PRIMARY KEY, zip int, note text)");
    pair.source.sql("INSERT INTO t VALUES (1, 555123400, 'x')");
    pair
}

#[track_caller]
fn assert_old_row(messages: &[Message]) {
    let batch = messages.iter().find_map(|message| {
        if let Message::Change(Change::Batch(batch)) = message { Some(batch) } else { None }
    });
    let (batch, zip) = (batch.unwrap(), 555_123_400i32.to_be_bytes());
    assert_eq!(batch.relation().columns[1].type_name, "integer");
    let rows = batch.decode().unwrap();
    let cells: Vec<Cell> = rows.get(0).unwrap().cells().collect();
    assert_eq!(cells[1..], [Cell::Value(&zip), Cell::Value(b"x")]);
}

fn peek(session: &mut Session) -> Vec<Message> {
    let rows = session.0.query(PEEK, &[]).unwrap();
    messages(&rows.iter().flat_map(|row| row.get::<_, Vec<u8>>(0)).collect::<Vec<_>>())
}

#[test]
fn a_walsender_that_has_read_the_table_decodes_its_old_shape() {
    if !needs_plugin() {
        return;
    }
    let pair = with_old_row();
    pair.source.sql(TO_TEXT);
    let mut walsender = Walsender::connect(pair.source_server.port);
    assert_eq!(walsender.query("SELECT * FROM t"), "1|555123400|x");
    assert_old_row(&walsender.stream_one_transaction());
    pair.assert_no_crash();
}

#[test]
fn a_walsender_that_has_decoded_an_old_shape_reads_the_table_as_it_is() {
    if !needs_plugin() {
        return;
    }
    let pair = with_old_row();
    // The stream ends before the server has decoded the ALTER, whose invalidations would hide the fault.
    pair.source.sql("CREATE TABLE filler AS SELECT generate_series(1, 500000)");
    pair.source.sql(TO_TEXT);
    let mut walsender = Walsender::connect(pair.source_server.port);
    assert_old_row(&walsender.stream_one_transaction());
    assert_eq!(walsender.query("SELECT pg_typeof(zip), * FROM t"), "text|1|555123400|x");
    pair.assert_no_crash();
}

#[test]
fn the_sql_functions_decode_the_old_shape_of_a_table_that_is_open() {
    if !needs_plugin() {
        return;
    }
    let pair = with_old_row();
    pair.source.sql(TO_TEXT);
    let mut session = pair.source.open("BEGIN; DECLARE c CURSOR FOR SELECT * FROM t");
    assert_old_row(&peek(&mut session));
    assert_eq!(session.rows("FETCH ALL c"), ["1|555123400|x"]);
    pair.assert_no_crash();
}

#[test]
fn the_sql_functions_refuse_only_a_transaction_whose_rewritten_table_had_other_columns() {
    if !needs_plugin() {
        return;
    }
    let pair = with_old_row();
    let mut session = pair.source.open("BEGIN; CREATE TABLE scratch (n int); TRUNCATE t");
    assert_old_row(&peek(&mut session));
    session.sql("ROLLBACK");
    for statements in [format!("BEGIN; {TO_TEXT}"), format!("{TO_TEXT}; COMMIT; BEGIN; TRUNCATE t")]
    {
        session.sql(&statements);
        let error = session.error(PEEK);
        assert!(error.starts_with("25001") && error.contains("table \"t\""), "{error}");
        session.sql("ROLLBACK");
        assert_old_row(&peek(&mut session));
    }
    pair.assert_no_crash();
}

#[test]
fn a_filtered_table_whose_types_change_behind_a_backlog_arrives_equal() {
    let pair = Pair::with("log_statement = all\nlog_line_prefix = '[%b] '", "");
    if !pair.needs(15) {
        return;
    }
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY, a int, zip int, note text)");
    pair.target.sql("CREATE TABLE t (id int PRIMARY KEY, a bigint, zip text, note text)");
    pair.publish_as("FOR TABLE t WHERE (id > 0)");
    pair.create_slot();
    pair.source.each(&format!(
        "INSERT INTO t VALUES (1, 10, 555123400, 'x')\n{TO_TEXT}, ALTER a TYPE bigint\nINSERT INTO t VALUES (2, 1e10, 'N1', 'y')"
    ));
    pair.catch_up();
    assert_eq!(pair.target.rows("TABLE t ORDER BY id"), ["1|10|555123400|x", "2|10000000000|N1|y"]);

    // That also keeps a plugin safe which does not reset the caches itself.
    let log = pair.source_server.log();
    let statements: Vec<&str> =
        log.lines().filter(|line| line.starts_with("[walsender] LOG:  statement")).collect();
    assert!(!statements.is_empty());
    for statement in statements {
        let reads = statement.split(" FROM ").skip(1).map(|rest| rest.split(' ').next().unwrap());
        assert!(
            reads.clone().all(|read| ["(VALUES", "pg_settings"].contains(&read)),
            "{statement}"
        );
    }
}

/// PostgreSQL 18.6 fails to stream it, with either plugin.
#[test]
fn a_streamed_transaction_that_rolls_back_ddl_and_runs_more_arrives() {
    let pair = Pair::streaming_with(SMALL_BLOCKS, "CREATE TABLE t (n int, v text)");
    pair.target.sql("ALTER TABLE t ADD y int");
    let rows = "INSERT INTO t (n) SELECT generate_series(1, 2000)";
    pair.source.sql(&format!(
        "BEGIN; {rows}; SAVEPOINT s; ALTER TABLE t ADD x int; {rows}; ROLLBACK TO s; {rows}; ALTER TABLE t ADD y int; {rows}; COMMIT"
    ));
    pair.catch_up();
    assert_eq!(pair.target.count("t"), 6000);
    pair.assert_equal();
}
