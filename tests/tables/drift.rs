//! When the source's table no longer matches the target's, pgmi stops before that transaction, and the
//! statement that it names is the fix.

use crate::support::*;

/// Makes the change after a row that still matches, and follows the printed fix.
fn check_drift(schema: &str, change: &str, words: &[&str]) -> Pair {
    let pair = Pair::streaming(&format!("CREATE TABLE other (n int); {schema}"));
    pair.catch_up();
    pair.source
        .each(&format!("INSERT INTO other VALUES (1)\n{change}; INSERT INTO other VALUES (2)"));
    let stop = pair.run("--no-copy").failed(words).says(&["commit LSN", "public."]);
    assert_eq!(pair.target.rows("SELECT n FROM other"), ["1"]);
    pair.target.each(&stop.fixes("target"));
    pair.catch_up();
    pair.assert_equal();
    pair
}

#[test]
fn a_column_added_with_a_default_is_named_and_old_rows_get_its_value() {
    let pair = check_drift(
        "CREATE TABLE t (k int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)",
        "INSERT INTO t VALUES (2); ALTER TABLE t ADD tier int NOT NULL DEFAULT 7; INSERT INTO t VALUES (3, 8); DELETE FROM t WHERE k = 1",
        &["ALTER TABLE public.t ADD COLUMN tier integer NOT NULL DEFAULT '7';"],
    );
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY k"), ["2|7", "3|8"]);
}

#[test]
fn a_widened_column_is_named_once_a_value_does_not_fit() {
    check_drift(
        "CREATE TABLE t (n int)",
        "ALTER TABLE t ALTER n TYPE int8; INSERT INTO t VALUES (1e10)",
        &["COLUMN n TYPE bigint", "22003"],
    );
    check_drift(
        "CREATE TABLE t (v varchar(2))",
        "ALTER TABLE t ALTER v TYPE varchar(9); INSERT INTO t VALUES ('longer')",
        &["would change the value \"longer\""],
    );
}

#[test]
fn a_dropped_column_that_the_target_requires_is_named() {
    check_drift(
        "CREATE TABLE t (n int, v int NOT NULL)",
        "ALTER TABLE t DROP v; INSERT INTO t VALUES (1)",
        &["COLUMN v DROP NOT NULL"],
    );
}

#[test]
fn a_new_enum_label_is_named() {
    check_drift(
        "CREATE TYPE tone AS ENUM ('lo'); CREATE TABLE t (v tone)",
        "ALTER TYPE tone ADD VALUE 'hi'\nINSERT INTO t VALUES ('hi')",
        &["ADD VALUE IF NOT EXISTS 'hi'"],
    );
}

#[test]
fn a_new_table_is_named_with_its_definition() {
    check_drift(
        "",
        "CREATE TABLE t (id int PRIMARY KEY, \"order\" text); ALTER PUBLICATION pub ADD TABLE t; INSERT INTO t VALUES (1)",
        &["CREATE TABLE public.t (id integer NOT NULL, \"order\" text, PRIMARY KEY (id));"],
    );
}

#[test]
fn renames_go_on_once_the_target_has_them() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY, old text)");
    pair.publish();
    pair.run("").succeeded();
    pair.source.each("INSERT INTO t VALUES (1, 'a')\nALTER TABLE t RENAME old TO new; INSERT INTO t VALUES (2, 'b')");
    pair.run("").failed(&["RENAME COLUMN old TO new"]);
    pair.target.sql("ALTER TABLE t RENAME old TO new");
    pair.source.sql("INSERT INTO t VALUES (3, 'c'); ALTER TABLE t RENAME TO u; UPDATE u SET new = 'd' WHERE id = 3");
    pair.target.sql("ALTER TABLE t RENAME TO u");
    pair.run("").succeeded().says(&["copied 0 rows"]);
    pair.assert_equal();
}

#[test]
fn a_column_added_with_a_volatile_default_gets_the_sources_values() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY)");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.publish();
    pair.run("").succeeded();
    pair.source.each("ALTER TABLE t ADD r float8 DEFAULT random()\nINSERT INTO t VALUES (2)");
    pair.target.sql(&pair.run("").failed(&["no column r"]).fixes("target"));
    pair.run("").succeeded().says(&["public.t had a column added", "copied again"]);
    pair.assert_equal();
}
