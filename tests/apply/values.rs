//! Every type arrives exactly: by stream, by first copy with and without the extension, and as text.

use crate::support::*;

/// A type, then values of it.
const SAMPLES: &[(&str, &[&str])] = &[
    ("bool", &["t", "f"]),
    ("\"char\"", &["a", "", "\\377"]),
    ("int2", &["-32768", "32767"]),
    ("int4", &["-2147483648", "2147483647"]),
    ("int8", &["9223372036854775807", "-9223372036854775808", "9007199254740993"]),
    ("oid", &["4294967295", "0"]),
    ("float4", &["1e-45", "-0", "NaN", "-Infinity", "0.33333334"]),
    ("float8", &["5e-324", "-0", "NaN", "Infinity", "0.3333333333333333"]),
    (
        "numeric",
        &[
            "1e-40",
            "NaN",
            "2.500",
            "-Infinity",
            "Infinity",
            "0",
            "0.00",
            "-1e300",
            "1e-100",
            "10000",
            "-0.0001",
            "9223372036854775808",
        ],
    ),
    ("numeric(15,2)", &["-12.5", "0", "9999999999999.99"]),
    ("money", &["-92233720368547758.08", "1.23"]),
    ("text", &["", "tab\there\nand\r\\ \\N ü 日本", "\\."]),
    ("varchar(5)", &["abc  ", ""]),
    ("char(8)", &["ab", ""]),
    ("bpchar", &["a ", "a"]),
    ("name", &["a name", ""]),
    ("bytea", &["\\x", "\\x41425c00ff"]),
    ("date", &["infinity", "-infinity", "4713-01-01 BC", "2031-02-03"]),
    ("time", &["24:00", "00:00:00.000001"]),
    ("timetz", &["12:00+15:59", "00:00-01"]),
    ("timestamp", &["infinity", "294276-12-31 23:59:59.999999"]),
    ("timestamptz", &["-infinity", "0044-03-15 12:00+00 BC", "2031-02-03 04:05+06"]),
    ("interval", &["-2 days -3 hours", "1 mon -1 day 1 us", "-178000000 years"]),
    ("uuid", &["ffffffff-ffff-ffff-ffff-ffffffffffff", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    ("json", &["{\"z\": 1,  \"z\": 2}", "null"]),
    ("jsonb", &["{\"a\": [1.50, \"ü\"]}", "null"]),
    ("jsonpath", &["$.a[*] ? (@ > 1)"]),
    ("xml", &["<a>b</a>text", ""]),
    ("bit(3)", &["101"]),
    ("varbit", &["", "1010101011"]),
    ("inet", &["::1/64", "10.0.0.1"]),
    ("cidr", &["10.0.0.0/8"]),
    ("macaddr", &["08:00:2b:01:02:03"]),
    ("macaddr8", &["08:00:2b:01:02:03:04:05"]),
    ("point", &["(0.1,-0)", "(NaN,1)"]),
    ("line", &["{1,2,3}"]),
    ("lseg", &["[(0,0),(1,1)]"]),
    ("box", &["(1,1),(0,0)"]),
    ("path", &["[(0,0),(1,1)]", "((0,0),(1,1))"]),
    ("polygon", &["((0,0),(1,1),(1,0))"]),
    ("circle", &["<(0,0),2>"]),
    ("tsvector", &["a:1A b:2,3", ""]),
    ("tsquery", &["a & !b <2> c", ""]),
    ("pg_lsn", &["FFFFFFFF/FFFFFFFF"]),
    ("tid", &["(4294967295,1)"]),
    ("xid", &["7"]),
    ("xid8", &["18446744073709551615"]),
    ("cid", &["3"]),
    ("pg_snapshot", &["10:20:10,14"]),
    ("txid_snapshot", &["10:20:"]),
    ("refcursor", &["c"]),
    ("int2vector", &["", "1 2"]),
    ("oidvector", &["", "1 2"]),
    ("aclitem", &["=r/postgres"]),
    ("regclass", &["public.anchor"]),
    ("regtype", &["public.tone"]),
    ("regprocedure", &["abs(int4)"]),
    ("regconfig", &["english"]),
    ("regnamespace", &["public"]),
    ("regrole", &["postgres"]),
    ("int4range", &["empty", "[1,)"]),
    ("tstzrange", &["[2031-02-03 00:00+00,infinity]"]),
    ("nummultirange", &["{}", "{[1.0,2.50),[3,)}"]),
    ("text[]", &["[-2:-1]={p,NULL}", "{{a,\"NULL\"},{NULL,\"\"}}", "{}"]),
    ("regclass[]", &["{public.anchor}"]),
    ("tone", &["lo", "hi"]),
    ("tone[]", &["{hi,lo}"]),
    ("positive", &["5"]),
    ("positive[]", &["{1,2}"]),
    ("mood", &["hi"]),
    ("duo", &["(lo,5)", "(,)"]),
    ("duo[]", &["{\"(hi,1)\",NULL}"]),
    ("granted", &["(=r/postgres)"]),
    ("span", &["[a,b)"]),
    ("span_multirange", &["{[a,b)}"]),
    ("citext", &["MiXed"]),
    ("hstore", &["a=>1, b=>NULL"]),
    ("seg", &["1 .. 2"]),
];

const TYPES: &str = "CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION seg; CREATE TABLE anchor ();
    CREATE TYPE tone AS ENUM ('lo', 'hi'); CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE DOMAIN mood AS tone;
    CREATE TYPE duo AS (t tone, n int); CREATE TYPE granted AS (a aclitem); CREATE TYPE span AS RANGE (subtype = text)";

/// Settings that would change a value if they leaked, different on the two sides.
fn set_traps(pair: &Pair) {
    pair.source.sql(
        "ALTER ROLE postgres SET DateStyle = 'SQL, DMY'; ALTER ROLE postgres SET IntervalStyle = 'sql_standard';
         ALTER ROLE postgres SET bytea_output = 'escape'; ALTER ROLE postgres SET extra_float_digits = -3;
         ALTER ROLE postgres SET TimeZone = 'Asia/Kolkata'",
    );
    pair.target.sql(
        "ALTER ROLE postgres SET DateStyle = 'German, MDY'; ALTER ROLE postgres SET xmloption = document;
         ALTER ROLE postgres SET array_nulls = off; ALTER ROLE postgres SET search_path = nowhere;
         ALTER ROLE postgres SET TimeZone = 'America/Lima'; ALTER ROLE postgres SET standard_conforming_strings = off",
    );
}

/// A table for each type, so that one with no binary form does not turn the others to text.
/// With `as_text`, each has a column that is wider on the target.
fn typed_tables(as_text: bool) -> Pair {
    let pair = Pair::new("");
    pair.target.sql("CREATE TYPE shift AS ENUM ('makes every later OID differ')");
    pair.both(TYPES);
    for (database, id) in
        [(&pair.source, "int4"), (&pair.target, if as_text { "int8" } else { "int4" })]
    {
        let table = |(at, (kind, _)): (usize, &(&str, _))| {
            format!("CREATE TABLE t{at} (id {id} PRIMARY KEY, v {kind});")
        };
        database.sql(&SAMPLES.iter().enumerate().map(table).collect::<String>());
    }
    set_traps(&pair);
    pair.publish();
    pair
}

/// The values stand next to each other, and repeat until the column codecs take them.
fn fill(pair: &Pair) {
    let insert = |(at, (kind, values)): (usize, &(&str, &[&str]))| {
        let rows: Vec<String> =
            values.iter().enumerate().map(|(n, v)| format!("({n}, $v${v}$v$::{kind})")).collect();
        format!(
            "INSERT INTO t{at} SELECT g * 20 + n, v FROM generate_series(0, 59) g, (VALUES {}, (19, NULL)) s (n, v) ORDER BY 1;",
            rows.join(", ")
        )
    };
    pair.source.sql(&SAMPLES.iter().enumerate().map(insert).collect::<String>());
}

fn on_each_table(pair: &Pair, statement: &str) {
    pair.source.sql(
        &(0..SAMPLES.len())
            .map(|at| statement.replace("TBL", &format!("t{at}")))
            .collect::<String>(),
    );
}

fn check_stream(as_text: bool) {
    let pair = typed_tables(as_text);
    pair.create_slot();
    fill(&pair);
    let client = pair.start("--no-copy");
    pair.settle();
    pair.assert_equal();
    // As sets, as single statements, and then as a whole-row identity.
    on_each_table(
        &pair,
        "UPDATE TBL a SET v = b.v FROM TBL b WHERE b.id = a.id - 19 OR b.id = a.id + 1;",
    );
    on_each_table(
        &pair,
        "UPDATE TBL SET id = -1 - id WHERE id < 20; INSERT INTO TBL SELECT id - 99, v FROM TBL WHERE id = -1;",
    );
    on_each_table(
        &pair,
        "ALTER TABLE TBL REPLICA IDENTITY FULL; DELETE FROM TBL WHERE id BETWEEN 20 AND 39;",
    );
    pair.settle();
    pair.assert_equal();
    assert_eq!([client.metric("replays_total"), client.metric("retries_total")], [0.0, 0.0]);
    pair.pgmi("verify").succeeded();
}

#[test]
fn every_type_arrives_exactly_by_stream() {
    check_stream(false);
}

#[test]
fn every_type_arrives_exactly_by_stream_as_text() {
    check_stream(true);
}

#[test]
fn every_type_arrives_exactly_by_first_copy() {
    for as_text in [false, true] {
        let pair = typed_tables(as_text);
        fill(&pair);
        pair.run("").succeeded();
        pair.assert_equal();
        if pair.via == Via::Plugin {
            pair.source.sql("DROP EXTENSION pgmi_output");
            pair.pgmi("resync --all").succeeded().says(&["plain binary COPY"]);
            pair.assert_equal();
        }
    }
}

const NOT_PORTABLE: [&str; 7] =
    ["xml", "tsquery", "int2vector", "oidvector", "aclitem", "granted", "seg"];

#[test]
fn only_types_without_a_portable_binary_form_go_as_text() {
    if !needs_plugin() {
        return;
    }
    let pair = typed_tables(false);
    pair.create_slot();
    fill(&pair);
    let mut as_text: Vec<_> =
        (batches(&pair.peek("")).iter().filter(|batch| batch.relation().text))
            .map(|batch| batch.relation().columns[1].type_name.clone())
            .collect();
    as_text.retain(|name| !name.starts_with("reg"));
    assert_eq!(as_text, NOT_PORTABLE);
    // The client words each type's binary signature as the plugin does, or it would have to reconnect.
    assert!(!pair.catch_up().mentions("reconnecting"));
}

/// One table in text form would turn the whole stream to text, so those are left out.
#[test]
fn pgoutput_sends_every_portable_type_in_binary() {
    let pair = Pair { via: Via::Pgoutput, ..typed_tables(false) };
    let left_out: Vec<String> = (SAMPLES.iter().enumerate())
        .filter(|(_, (kind, _))| kind.starts_with("reg") || NOT_PORTABLE.contains(kind))
        .map(|(at, _)| format!("t{at}"))
        .collect();
    let left_out = left_out.join(", ");
    pair.source.sql(&format!("ALTER PUBLICATION pub DROP TABLE {left_out}"));
    pair.create_slot();
    fill(&pair);
    pair.source.sql(&format!("TRUNCATE {left_out}"));
    assert!(!pair.catch_up().mentions("as text"));
    pair.assert_equal();
}

fn in_encodings(source: &str, target: &str) -> Pair {
    let mut pair = Pair::new("");
    pair.source =
        Db::create(&pair.source_server, "db", &format!("TEMPLATE template0 ENCODING '{source}'"));
    pair.target =
        Db::create(&pair.target_server, "db", &format!("TEMPLATE template0 ENCODING '{target}'"));
    pair
}

#[test]
fn source_and_target_may_differ_in_encoding() {
    for (source, target) in [("LATIN1", "UTF8"), ("UTF8", "LATIN1")] {
        let pair = in_encodings(source, target);
        pair.both(
            "CREATE TYPE \"Tön\" AS ENUM ('ä'); CREATE TABLE \"Maß\" (\"Schlüssel\" text PRIMARY KEY, a text[], j jsonb, e \"Tön\");
             CREATE TABLE \"als Täxt\" (v text, x xml)",
        );
        let insert = |key: &str| {
            format!(
                "INSERT INTO \"Maß\" VALUES ('{key}', '{{ö}}', '\"ü\"', 'ä'); INSERT INTO \"als Täxt\" VALUES ('ÿ', '<a>é</a>');"
            )
        };
        pair.source.sql(&insert("é"));
        pair.publish();
        pair.run("").succeeded();
        pair.source.sql(&format!(
            "{} UPDATE \"Maß\" SET a = '{{ñ}}' WHERE \"Schlüssel\" = 'é'",
            insert("è")
        ));
        pair.run("").succeeded();
        assert_eq!(
            pair.target.rows("SELECT * FROM \"Maß\" ORDER BY 1"),
            ["è|{ö}|\"ü\"|ä", "é|{ñ}|\"ü\"|ä"]
        );
        pair.source.sql("DROP EXTENSION IF EXISTS pgmi_output");
        pair.pgmi("resync --all").succeeded();
        pair.assert_equal();
        pair.pgmi("verify").succeeded();
    }
}

#[test]
fn bytes_that_utf8_cannot_hold_cross_between_equal_encodings() {
    for encoding in ["SQL_ASCII", "WIN1252"] {
        let pair = in_encodings(encoding, encoding);
        pair.both("CREATE TABLE t (v text, a text[])");
        let insert = format!(
            "INSERT INTO t SELECT v, ARRAY[v] FROM convert_from('\\x81ff', '{encoding}') v"
        );
        pair.source.sql(&insert);
        pair.publish();
        pair.run("").succeeded();
        pair.source.sql(&insert);
        pair.run("").succeeded();
        let stored = format!("SELECT convert_to(v || a[1], '{encoding}') FROM t");
        assert_eq!(pair.target.rows(&stored), ["\\x81ff81ff"; 2]);
    }
}

#[test]
fn a_character_that_the_target_cannot_hold_stops_the_run() {
    let pair = in_encodings("UTF8", "LATIN1");
    pair.both("CREATE TABLE t (v text)");
    pair.publish();
    pair.catch_up();
    pair.source.sql("INSERT INTO t VALUES ('fine'), ('日本')");
    pair.run("").failed(&["public.t", "22P05"]);
    assert_eq!(pair.target.count("t"), 0);
}
