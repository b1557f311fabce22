//! The first inputs for the client's parsers.

const STATEMENTS: &str = r#"ALTER TABLE
ALTER TABLE ONLY s."T" ALTER v TYPE int USING v::int, DROP w CASCADE, OWNER TO session_user; /* a /* nested */ comment */
ALTER TABLE
ALTER TABLE p DETACH PARTITION s.c CONCURRENTLY; ALTER TABLE p ATTACH PARTITION c DEFAULT; ALTER TABLE t SET SCHEMA s
GRANT
GRANT SELECT (a, b), UPDATE ON t, s.u TO r WITH GRANT OPTION GRANTED BY current_user; GRANT ALL ON ALL TABLES IN SCHEMA a, "B" TO r
REVOKE
REVOKE ALL ON FUNCTION f(int, text), g FROM PUBLIC CASCADE
CREATE INDEX
CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS i ON t (lower(v)) WHERE v <> E'a\'b'
CREATE FUNCTION
CREATE OR REPLACE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END; DO $x$ BEGIN NULL; END $x$
CREATE MATERIALIZED VIEW
CREATE MATERIALIZED VIEW m AS SELECT N'a\b', U&'d\0061t' WITH NO DATA -- a comment
CREATE EXTENSION
CREATE EXTENSION hstore VERSION '1.8' CASCADE; ALTER EXTENSION hstore UPDATE
CREATE SCHEMA
CREATE SCHEMA AUTHORIZATION r; ALTER DEFAULT PRIVILEGES FOR ROLE r GRANT ALL ON TABLES TO s; ALTER TYPE t RENAME TO u
DROP TABLE
SQL statement "DROP TABLE a, "b" CASCADE""#;

/// Each is a command tag on a line of its own, and then its query string.
pub fn statements() -> Vec<Vec<u8>> {
    let lines: Vec<&str> = STATEMENTS.lines().collect();
    let schema = include_str!("../tests/schema/every_object.sql").lines();
    let of_schema = schema.map(|line| {
        format!("{}\n{line}", line.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
    });
    lines.chunks(2).map(|pair| pair.join("\n")).chain(of_schema).map(String::into_bytes).collect()
}

/// An archive with one entry, in each version of the format.
pub fn archives() -> Vec<Vec<u8>> {
    let int = |value: u32| [&[0][..], &value.to_le_bytes()].concat();
    let texts = |texts: &[&str]| -> Vec<u8> {
        texts
            .iter()
            .flat_map(|text| [int(text.len() as u32), text.as_bytes().to_vec()].concat())
            .collect()
    };
    let archive = |version: u8| {
        [
            [b"PGDMP\x01".as_slice(), &[version, 0, 4, 8, 1]].concat(),
            if version >= 15 { vec![0] } else { int(0) },
            int(0).repeat(7),
            texts(&["shop", "18.1", "18.1"]),
            [int(1), int(7), int(0)].concat(),
            texts(&["1259", "16384", "t", "TABLE"]),
            int(2),
            texts(&["CREATE TABLE t ();", "DROP TABLE t;", "", "public", "", "heap"]),
            if version >= 16 { int(b'r'.into()) } else { Vec::new() },
            texts(&["owner", "false", "5"]),
            vec![1, 1, 0, 0, 0],
            vec![0; 9],
        ]
        .concat()
    };
    (14..=16).map(archive).collect()
}

/// A heartbeat, some frames and one message.
pub fn packets() -> Vec<Vec<u8>> {
    let messages = [
        r#""Done""#,
        r#"{"EndOfRows":true}"#,
        r#"{"Opened":{"backend_pid":7,"user":"mover"}}"#,
        r#"{"Position":{"lsn":"0/10","wants_reply":true}}"#,
        r#"{"Feedback":{"flushed_lsn":"0/10","is_eager":false}}"#,
        r#"{"Read":[]}"#,
        r#"{"Failed":{"kind":"Fatal","cause":{"Other":"gone"},"context":["reading"],"hint":"wait"}}"#,
        r#"{"Failed":{"kind":"Transient","cause":{"Server":{"side":"Source","ends_session":false,"sqlstate":[53,53,80,48,51],"statement":0,"file":"","message":"locked","notes":["a"]}},"context":[]}}"#,
    ];
    let packets = |message: &str| {
        [
            b"H\0\0\0\0F\0\0\0\x09123456789J".as_slice(),
            &(message.len() as u32).to_be_bytes(),
            message.as_bytes(),
        ]
        .concat()
    };
    messages.map(packets).into()
}
