//! Updates and deletes find their row under each kind of replica identity.

use crate::support::*;

#[test]
fn a_full_identity_changes_one_of_several_equal_rows_with_nulls_and_no_equality() {
    let pair = Pair::streaming(
        "CREATE TABLE t (k int, note text, j json, p point); ALTER TABLE t REPLICA IDENTITY FULL",
    );
    pair.source.each(
        r#"INSERT INTO t SELECT 1, NULL, '{"z": 1}', '(0,1)' FROM generate_series(1, 3)
           DELETE FROM t WHERE ctid = (SELECT ctid FROM t LIMIT 1)
           UPDATE t SET k = 2 WHERE ctid = (SELECT ctid FROM t LIMIT 1)
           UPDATE t SET k = k"#,
    );
    assert!(!pair.catch_up().mentions("no row"));
    assert_eq!(pair.target.rows("SELECT k FROM t ORDER BY k"), ["1", "2"]);
}

#[test]
fn a_full_identity_tells_apart_values_that_compare_as_equal() {
    let pair = Pair::streaming(
        "CREATE TABLE t (n numeric, f float8, c bpchar, s text); CREATE INDEX ON t (n); ALTER TABLE t REPLICA IDENTITY FULL",
    );
    pair.source.each(
        "INSERT INTO t VALUES (2.5, 0, 'a', NULL), (2.50, 0, 'a', NULL), (2.5, '-0', 'a', NULL), (2.5, 0, 'a ', NULL), (2.5, 0, 'a', '')
         DELETE FROM t WHERE ctid <> '(0,1)'",
    );
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT * FROM t"), ["2.5|0|a|NULL"]);
}

#[test]
fn a_full_identity_changes_one_row_across_partitions() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (k int); ALTER TABLE t REPLICA IDENTITY FULL");
    pair.target.sql(
        "CREATE TABLE t (k int) PARTITION BY LIST (k); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t DEFAULT",
    );
    pair.publish();
    pair.catch_up();
    pair.source.each("INSERT INTO t VALUES (1), (2), (1)\nDELETE FROM t WHERE ctid = '(0,1)'\nUPDATE t SET k = 3 WHERE k = 1");
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT k FROM t2 ORDER BY k"), ["2", "3"]);
    pair.assert_equal();
}

#[test]
fn an_index_identity_is_used_instead_of_the_primary_key() {
    let pair = Pair::streaming(
        "CREATE EXTENSION citext; CREATE TYPE tone AS ENUM ('lo', 'hi'); CREATE DOMAIN mood AS tone;
         CREATE TABLE t (id int PRIMARY KEY, code citext NOT NULL, m mood NOT NULL, v int);
         CREATE UNIQUE INDEX by_code ON t (code, m) INCLUDE (v); ALTER TABLE t REPLICA IDENTITY USING INDEX by_code",
    );
    pair.source.each(
        "INSERT INTO t VALUES (1, 'a', 'lo', 0), (2, 'b', 'hi', 0)
         UPDATE t SET id = 3, v = 1 WHERE id = 1
         UPDATE t SET code = 'C' WHERE id = 3
         DELETE FROM t WHERE id = 2",
    );
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT * FROM t"), ["3|C|lo|1"]);
}

#[test]
fn a_deferrable_key_is_flagged_and_works_with_a_full_identity() {
    let pair = Pair::streaming(
        "CREATE TABLE t (pos int PRIMARY KEY DEFERRABLE, v text); CREATE TABLE n (id int PRIMARY KEY); ALTER TABLE n REPLICA IDENTITY NOTHING",
    );
    pair.pgmi("check --publication pub")
        .succeeded()
        .says(&["public.t has no replica identity", "public.n has no replica identity"]);
    let mut session =
        pair.source.open("INSERT INTO t VALUES (1, 'a'), (2, 'b'); INSERT INTO n VALUES (1)");
    assert!(session.error("UPDATE t SET pos = 3 - pos").starts_with("55000"));
    session.sql("ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET pos = 3 - pos");
    pair.catch_up();
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY pos"), ["1|b", "2|a"]);
    pair.assert_equal();
}

#[test]
fn a_large_delete_on_a_two_column_key_applies() {
    let pair = Pair::streaming("CREATE TABLE t (a int, b int, PRIMARY KEY (a, b))");
    pair.source.each("INSERT INTO t SELECT g / 100, g % 100 FROM generate_series(0, 100099) g\nDELETE FROM t WHERE a > 0");
    pair.catch_up();
    assert_eq!(pair.target.count("t"), 100);
    pair.assert_equal();
}

#[test]
fn changes_to_a_parent_leave_the_tables_that_inherit_from_it_alone() {
    let pair = Pair::streaming(
        "CREATE TABLE parent (id int PRIMARY KEY, v int); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent)",
    );
    pair.source.each(
        "INSERT INTO parent SELECT generate_series(1, 600); INSERT INTO child SELECT generate_series(1, 600)
         UPDATE ONLY parent SET v = 1; DELETE FROM ONLY parent WHERE id > 3
         TRUNCATE ONLY parent",
    );
    pair.catch_up();
    assert_eq!(pair.target.value("SELECT count(*), count(v) FROM parent"), "600|0");
}
