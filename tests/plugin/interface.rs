//! The plugin on its own: stock tools, options, the export function, and the server's safety.

use std::process::Command;

use pgmi_harness::target_dir;
use pgmi_wire::Message;

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text)";

fn peek(options: &str) -> String {
    format!("SELECT count(*) FROM pg_logical_slot_peek_binary_changes('s', NULL, NULL {options})")
}

fn private_kilobytes(pid: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn pg_recvlogical_captures_a_stream_that_inspect_and_the_example_read() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    pair.source.each(
        "INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, 1000) g
         UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2
         TRUNCATE t",
    );
    let (file, end) = (
        pair.source_server.dir().join("capture"),
        pair.source.value("SELECT pg_current_wal_lsn()"),
    );
    let mut capture = pair.source_server.tool("pg_recvlogical");
    capture.args([
        "--slot=s",
        "--start",
        "--no-loop",
        "-o",
        "publication_names=pub",
        "--endpos",
        &end,
        "-d",
        &pair.source.conninfo,
    ]);
    Process::spawn(capture.arg("--file").arg(&file)).wait().succeeded();

    let inspect = format!("inspect {}", file.display());
    pair.pgmi(&inspect).succeeded().says(&[
        "HEADER version=1 encoding=UTF8",
        "RELATION public.t (id integer KEY, v text)",
        "MULTI_INSERT public.t rows=1000",
        "4 bytes  sequence",
        "bytes  hex(",
        "MULTI_UPDATE public.t rows=1",
        "MULTI_DELETE public.t rows=1",
        "TRUNCATE public.t",
        "1002 rows",
    ]);
    let example = Command::new(target_dir().join("release/examples/read_slot"))
        .stdin(std::fs::File::open(&file).unwrap())
        .output();
    let printed = String::from_utf8(example.unwrap().stdout).unwrap();
    assert_eq!(printed.lines().count(), 1006);
    assert!(printed.contains(r"Update t id=\x00\x00\x00\x01 v=new"), "{printed:.300}");

    let mut bytes = std::fs::read(&file).unwrap();
    std::fs::write(&file, &bytes[..bytes.len() - 3]).unwrap();
    pair.pgmi(&inspect).failed(&["MULTI_INSERT", "truncated"]);
    bytes[500] ^= 1;
    std::fs::write(&file, bytes).unwrap();
    pair.pgmi(&inspect).failed(&["checksum"]);
}

#[test]
fn each_call_of_the_sql_interface_is_a_whole_stream() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    let mut session = pair.source.session();
    for id in 1..=2 {
        session.sql(&format!("INSERT INTO t VALUES ({id})"));
        let get = "SELECT data FROM pg_logical_slot_get_binary_changes('s', NULL, NULL, 'publication_names', 'pub')";
        let stream: Vec<u8> = session.0.query_one(get, &[]).unwrap().get(0);
        assert!(matches!(
            messages(&stream)[..],
            [Message::Header(_), Message::Relation(_), Message::Change(_), Message::Commit(_)]
        ));
    }
}

#[test]
fn a_bad_option_is_an_error_that_names_it() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    let mut session = pair.source.open("INSERT INTO t VALUES (1)");
    assert!(session.error(&peek("")).contains("publication_names"));
    let long = "x".repeat(100_000);
    for (name, value) in [
        ("speed", "high"),
        ("compression", "gzip"),
        ("compression", ""),
        ("ordered_relations", "no_schema"),
        ("format_version", "3"),
        ("format_version", "0"),
        ("format_version", "99999999999999999999"),
        ("streaming", "perhaps"),
        ("ordered", "ü"),
        ("read_ahead", "sometimes"),
        ("text_relations", "t"),
        ("text_relations", "a.\"b"),
        ("publication_names", "again"),
    ] {
        let error =
            session.error(&peek(&format!(", 'publication_names', 'pub', '{name}', '{value}'")));
        assert!(error.starts_with("22023") && error.contains(&format!("\"{name}\"")), "{error}");
    }
    for names in ["", ",", "\"", "a b", &long] {
        let error = session.error(&peek(&format!(", 'publication_names', '{names}'")));
        assert!(error.starts_with("22023") && error.contains("publication_names"), "{error}");
    }
    assert_eq!(session.value(&peek(", 'publication_names', 'pub', 'format_version', '1'")), "1");
}

#[test]
fn a_publication_that_did_not_exist_yet_is_empty_with_a_warning() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::new(TABLE);
    pair.create_slot();
    pair.source.each(
        "INSERT INTO t VALUES (1)\nCREATE PUBLICATION pub FOR TABLE t\nINSERT INTO t VALUES (2)",
    );
    pair.catch_up().says(&["did not exist at this point"]);
    assert_eq!(pair.target.rows("SELECT id FROM t"), ["2"]);
}

#[test]
fn thousands_of_calls_in_one_backend_do_not_leak() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    pair.source
        .sql("INSERT INTO t SELECT g, repeat('some text ', 20) || g FROM generate_series(1, 20) g");
    let mut session = pair.source.session();
    let pid = session.value("SELECT pg_backend_pid()");
    let mut call = |times: usize| {
        for _ in 0..times {
            assert_eq!(session.value(&peek(", 'publication_names', 'pub'")), "1");
            session.error(&peek(
                ", 'publication_names', 'pub', 'compression', 'none', 'ordered', 'x'",
            ));
        }
        private_kilobytes(&pid)
    };
    let (warm, after) = (call(200), call(2000));
    assert!(after < warm + 2048, "{warm} kB became {after} kB");
}

#[test]
fn a_cancel_in_the_middle_of_decoding_frees_the_buffers() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    pair.source
        .sql("INSERT INTO t SELECT g, repeat(md5(g::text), 3) FROM generate_series(1, 150000) g");
    let mut session = pair.source.session();
    let (pid, query) =
        (session.value("SELECT pg_backend_pid()"), peek(", 'publication_names', 'pub'"));
    let (whole, mut cancelled) = (session.value(&query), 0);
    let before = private_kilobytes(&pid);
    for milliseconds in (10..400).step_by(10) {
        let outcome =
            session.try_rows(&format!("SET LOCAL statement_timeout = {milliseconds}; {query}"));
        cancelled += u32::from(outcome.is_err());
    }
    assert_eq!(session.value(&query), whole);
    assert!(cancelled > 0 && private_kilobytes(&pid) < before + 64 * 1024);
}

#[test]
fn ddl_inside_and_between_streamed_transactions_is_decoded_with_the_right_shapes() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::with(SMALL_BLOCKS, TABLE);
    pair.publish_as("FOR ALL TABLES");
    pair.create_slot();
    pair.source.sql(
        "BEGIN; INSERT INTO t SELECT g, 'a' FROM generate_series(1, 1000) g;
         SAVEPOINT s; ALTER TABLE t DROP v; INSERT INTO t SELECT generate_series(1001, 2000); ROLLBACK TO s;
         ALTER TABLE t ADD w int; INSERT INTO t SELECT g, 'b', g FROM generate_series(1001, 2000) g; COMMIT;
         DO $$ BEGIN FOR i IN 1..1100 LOOP CREATE TABLE brief (n int); INSERT INTO brief VALUES (i); DROP TABLE brief; END LOOP; END $$",
    );
    pair.target.sql("ALTER TABLE t ADD w int; CREATE TABLE brief (n int)");
    pair.catch_up();
    pair.assert_equal();
    assert_eq!(pair.target.count("brief"), 1100);
}

#[test]
fn changes_that_are_filtered_out_do_not_grow_the_walsender() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming_with("logical_decoding_work_mem = 1MB", TABLE);
    pair.source.sql("CREATE TABLE noise (n int)");
    let _client = pair.start("--no-copy");
    let pid = pair.source.value("SELECT active_pid FROM pg_replication_slots");
    let noise = |rows: u64| {
        pair.source.sql(&format!("INSERT INTO noise SELECT generate_series(1, {rows})"));
        pair.source.sql(&format!(
            "DO $$ BEGIN FOR i IN 1..{rows} / 1000 LOOP INSERT INTO noise SELECT generate_series(1, 1000); COMMIT; END LOOP; END $$"
        ));
        pair.settle();
        private_kilobytes(&pid)
    };
    let (warm, after) = (noise(50_000), noise(500_000));
    assert!(after < warm + 4096, "{warm} kB became {after} kB");
}

#[test]
fn the_export_reads_only_what_its_caller_may() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    let mut session = pair.source.open(
        "INSERT INTO t SELECT g, 'secret' FROM generate_series(1, 100000) g; CREATE ROLE guest; SET ROLE guest",
    );
    assert!(session.error("SELECT pgmi_export('SELECT * FROM t')").starts_with("42501"));
    session.sql("RESET ROLE; GRANT SELECT (id) ON t TO guest; SET ROLE guest");
    assert!(session.error("SELECT pgmi_export('SELECT v FROM t')").starts_with("42501"));
    let rows = |session: &mut Session| -> usize {
        let frames = session.0.query("SELECT pgmi_export('SELECT id FROM t')", &[]).unwrap();
        batches(&frames.iter().flat_map(|row| row.get::<_, Vec<u8>>(0)).collect::<Vec<_>>())
            .iter()
            .map(|b| b.rows())
            .sum()
    };
    assert_eq!(rows(&mut session), 100_000);
    session.sql("RESET ROLE; ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id < 4); SET ROLE guest");
    assert_eq!(rows(&mut session), 3);
}

#[test]
fn the_export_refuses_all_but_one_select_and_survives_a_closed_cursor() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::streaming(TABLE);
    let mut session = pair.source.open("INSERT INTO t SELECT generate_series(1, 100000)");
    for query in [
        "",
        "DELETE FROM t RETURNING id",
        "WITH d AS (DELETE FROM t RETURNING id) TABLE d",
        "SHOW ALL",
        "TABLE t; TABLE t",
    ] {
        session.error(&format!("SELECT pgmi_export('{query}')"));
    }
    assert!(session.error("SELECT pgmi_export('TABLE t', 'gzip')").contains("compression"));
    session.sql("BEGIN; DECLARE frames CURSOR FOR SELECT length(pgmi_export('TABLE t')); FETCH 1 FROM frames");
    let inner =
        session.value("SELECT quote_ident(name) FROM pg_cursors WHERE statement = 'TABLE t'");
    assert!(session.error(&format!("CLOSE {inner}; FETCH ALL FROM frames")).contains("was closed"));
    assert_eq!(
        session.value("ROLLBACK; DROP EXTENSION pgmi_output; SELECT count(*) FROM t"),
        "100000"
    );
}
