//! One change touches one row, and the right one, whatever the key's type, index and collation.

use crate::support::*;

const NOCASE: &str = "CREATE COLLATION nocase (provider = icu, locale = '@colStrength=secondary', deterministic = false)";

/// The source has `source`, the target has `target`, and the slot exists.
fn differing(source: &str, target: &str) -> Pair {
    let pair = Pair::new("");
    pair.source.sql(source);
    pair.target.sql(target);
    pair.publish();
    pair.create_slot();
    pair
}

#[test]
fn no_policy_commits_a_change_that_hits_two_rows_of_a_table_without_a_key() {
    for change in ["UPDATE t SET v = 1", "DELETE FROM t", "INSERT INTO t VALUES (99, 5, 5)"] {
        let pair = differing(
            "CREATE TABLE t (id int PRIMARY KEY, v int, u int); INSERT INTO t SELECT generate_series(1, 40)",
            "CREATE TABLE t (id int, v int, u int UNIQUE); INSERT INTO t SELECT generate_series(1, 39);
             INSERT INTO t VALUES (3), (99), (99); INSERT INTO t VALUES (100, NULL, 5)",
        );
        pair.source.sql(change);
        pair.run("--no-copy --on-conflict overwrite").failed(&["matches 2 rows"]);
        assert_eq!(pair.target.count("t WHERE v IS NULL"), 43);
    }
}

#[test]
fn keys_are_compared_by_the_operator_class_and_collation_of_their_index() {
    let setup = format!("CREATE EXTENSION citext; CREATE TYPE amount AS (n numeric); {NOCASE}");
    let mut cases = vec![
        ("citext", "k text_ops", "'k' || g", "'K' || g"),
        ("amount", "k record_image_ops", "ROW(round(g, 1))::amount", "ROW(round(g, 2))::amount"),
        ("text COLLATE nocase", "k COLLATE \"C\"", "'k' || g", "'K' || g"),
    ];
    let pair = Pair::new("");
    if !pair.has_icu() {
        cases.pop();
    }
    pair.both(if cases.len() == 3 { &setup } else { setup.rsplit_once(';').unwrap().0 });
    for (n, (kind, key, lower, upper)) in cases.iter().enumerate() {
        for (name, is_indexed) in [(format!("t{n}"), true), (format!("bare{n}"), false)] {
            let index = format!("CREATE UNIQUE INDEX {name}_k ON {name} ({key})");
            pair.both(&format!(
                "CREATE TABLE {name} (k {kind} NOT NULL, is_upper bool, g int, v int);
                 INSERT INTO {name} SELECT {upper}, true, g FROM generate_series(1, 60) g;
                 INSERT INTO {name} SELECT {lower}, false, g FROM generate_series(1, 60) g"
            ));
            pair.source
                .sql(&format!("{index}; ALTER TABLE {name} REPLICA IDENTITY USING INDEX {name}_k"));
            pair.target.sql(if is_indexed { &index } else { "" });
        }
    }
    pair.publish();
    let client = pair.start("--no-copy");
    for change in [
        "UPDATE @ SET v = 1 WHERE g = 1",
        "DELETE FROM @ WHERE g = 2",
        "UPDATE @ SET v = 2 WHERE g > 2",
        "DELETE FROM @ WHERE g > 30",
    ] {
        for table in pair.source.tables() {
            pair.source.sql(&format!("{} AND NOT is_upper", change.replace('@', &table)));
        }
        pair.settle();
    }
    assert_eq!(client.metric("replays_total"), 0.0);
    pair.assert_equal();
}

#[test]
fn a_key_is_never_cut_or_rounded_to_match_another_row() {
    // The source's type and the target's, a key that both have, another that only the source has,
    // and whether an INSERT would store the second as the first.
    let cases = [
        ("varchar(9)", "varchar(2)", "ab", "abc", false),
        ("varchar(9)", "short", "ab", "abc", false),
        ("text", "char(2)", "ab", "abc", false),
        ("varchar(9)[]", "varchar(2)[]", "{ab}", "{abc}", false),
        ("varbit", "varbit(2)", "10", "101", false),
        ("numeric", "numeric(3,1)", "1.2", "1.24", true),
        ("numeric", "tenths", "1.2", "1.24", true),
        ("timestamp", "timestamp(0)", "2030-01-01 10:00", "2030-01-01 10:00:00.2", true),
        ("timestamp", "date", "2030-01-01", "2030-01-01 10:00", true),
        ("float8", "float4", "0.1", "0.10000000001", true),
    ];
    for identity in ["DEFAULT", "FULL"] {
        let pair = Pair::new("");
        pair.target.sql("CREATE DOMAIN short AS varchar(2); CREATE DOMAIN tenths AS numeric(3,1)");
        for (n, (wide, narrow, shared, other, _)) in cases.iter().enumerate() {
            pair.source.sql(&format!(
                "CREATE TABLE t{n} (k {wide} PRIMARY KEY); ALTER TABLE t{n} REPLICA IDENTITY {identity};
                 INSERT INTO t{n} VALUES ('{shared}'), ('{other}')"
            ));
            let key = if identity == "FULL" { "UNIQUE" } else { "PRIMARY KEY" };
            pair.target.sql(&format!(
                "CREATE TABLE t{n} (k {narrow} {key}); INSERT INTO t{n} VALUES ('{shared}')"
            ));
        }
        pair.publish();
        pair.catch_up();
        for (n, (_, narrow, shared, other, is_rounded)) in cases.iter().enumerate() {
            pair.source.sql(&format!("DELETE FROM t{n} WHERE k = '{other}'"));
            if *is_rounded {
                let stop =
                    pair.run("--no-copy").failed(&["cannot hold unchanged", "ALTER COLUMN k TYPE"]);
                pair.pgmi(&format!("skip --lsn {}", stop.commit_lsn())).succeeded();
            } else {
                pair.catch_up().says(&["found no row"]);
            }
            assert_eq!(pair.target.count(&format!("t{n}")), 1, "{narrow}");
            pair.source.sql(&format!("DELETE FROM t{n} WHERE k = '{shared}'"));
            pair.catch_up();
            assert_eq!(pair.target.count(&format!("t{n}")), 0, "{narrow}");
        }
    }
}

#[test]
fn overwrite_clears_the_way_by_each_indexs_own_equality() {
    let pair = Pair::streaming(
        "CREATE SCHEMA x; CREATE EXTENSION citext SCHEMA x; CREATE EXTENSION ltree SCHEMA x; CREATE DOMAIN mail AS x.citext;
         CREATE TYPE tone AS ENUM ('lo', 'hi'); CREATE DOMAIN mood AS tone;
         CREATE TABLE t (id int PRIMARY KEY, c x.citext UNIQUE, l x.ltree UNIQUE, m mail UNIQUE, e mood UNIQUE,
             exact x.citext, raw text, folded x.citext GENERATED ALWAYS AS (trim(raw)) STORED UNIQUE);
         CREATE UNIQUE INDEX ON t (exact text_ops); CREATE UNIQUE INDEX ON t (x.subpath(l, 0, 1))",
    );
    let local = "INSERT INTO t (id, c) VALUES (11, 'BOB'); INSERT INTO t (id, l) VALUES (12, 'a.c');
        INSERT INTO t (id, m) VALUES (13, 'B@X'); INSERT INTO t (id, e) VALUES (14, 'hi');
        INSERT INTO t (id, raw) VALUES (15, ' RAW'); INSERT INTO t (id, exact) VALUES (16, 'z'), (20, 'Z')";
    pair.target.sql(local);
    pair.source.sql("INSERT INTO t VALUES (1, 'bob', 'a.b', 'b@x', 'hi', 'z', 'raw')");
    pair.run("--no-copy --on-conflict overwrite").succeeded();
    assert_eq!(pair.target.rows("SELECT id FROM t ORDER BY id"), ["1", "20"]);

    // The TRUNCATE holds a lock, for which reading the indexes on another connection would wait.
    pair.target.sql("CREATE UNIQUE INDEX ON t ((id % 2))");
    pair.source.sql("TRUNCATE t; INSERT INTO t VALUES (1), (3)");
    pair.run("--no-copy --on-conflict overwrite").succeeded();
    assert_eq!(pair.target.rows("SELECT id FROM t"), ["3"]);
}

#[test]
fn a_full_identity_finds_a_row_where_native_replication_does() {
    // The target's table, and a row that stands for the source's (1, 'a', 1.234).
    let mut cases = vec![
        ("(id int PRIMARY KEY, s text, n numeric)", "1, 'changed here', 0"),
        ("(id int, s text, n numeric(5,4))", "1, 'a', 1.234"),
        ("(id int, s text, n numeric)", "1, 'a', 1.2340"),
        ("(id int, s citext, n numeric)", "1, 'A', 1.234"),
        (
            "(id int, s text, n numeric) PARTITION BY HASH (id); CREATE TABLE @_0 PARTITION OF @ (PRIMARY KEY (id)) FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
            "1, 'changed here', 0",
        ),
        ("(id int, s text COLLATE nocase, n numeric)", "1, 'A', 1.234"),
    ];
    let pair = Pair::new("CREATE EXTENSION citext");
    if pair.has_icu() {
        pair.target.sql(NOCASE);
    } else {
        cases.pop();
    }
    for (n, (table, row)) in cases.iter().enumerate() {
        let name = format!("t{n}");
        let source = "CREATE TABLE @ (id int, s text, n numeric); ALTER TABLE @ REPLICA IDENTITY FULL; INSERT INTO @ VALUES (1, 'a', 1.234)";
        pair.source.sql(&source.replace('@', &name));
        pair.target.sql(
            &format!("CREATE TABLE @ {table}; INSERT INTO @ VALUES ({row})").replace('@', &name),
        );
    }
    pair.publish();
    pair.create_slot();
    (0..cases.len()).for_each(|n| pair.source.sql(&format!("UPDATE t{n} SET s = 'new'")));
    pair.catch_up();
    for (n, (table, _)) in cases.iter().enumerate() {
        assert_eq!(pair.target.rows(&format!("SELECT s FROM t{n}")), ["new"], "{table}");
    }
}

#[test]
fn a_full_identity_takes_the_identical_row_before_an_equal_one_and_cuts_no_string() {
    let pair = differing(
        "CREATE TYPE pair AS (a int, b int); CREATE TABLE t (s text, p pair, j json[]); ALTER TABLE t REPLICA IDENTITY FULL;
         INSERT INTO t VALUES ('ab', '(,)', '{1}'), ('ab', NULL, '{1}'), ('AB', NULL, '{1}'), ('abc', NULL, '{1}');
         CREATE TABLE short (s text); ALTER TABLE short REPLICA IDENTITY FULL; INSERT INTO short VALUES ('ab'), ('abc')",
        "CREATE EXTENSION citext; CREATE TYPE pair AS (a int, b int); CREATE TABLE t (s citext, p pair, j json[]);
         INSERT INTO t VALUES ('ab', '(,)', '{1}'), ('ab', NULL, '{1}'), ('AB', NULL, '{1}'), ('abc', NULL, '{1}');
         CREATE TABLE short (s varchar(2)); INSERT INTO short VALUES ('ab')",
    );
    pair.source.sql("DELETE FROM t WHERE s = 'AB'; DELETE FROM short WHERE s = 'abc'");
    pair.catch_up();
    pair.assert_equal();
    pair.source.sql("DELETE FROM t WHERE s = 'ab' AND p IS NOT DISTINCT FROM NULL");
    pair.catch_up();
    pair.assert_equal();
}
