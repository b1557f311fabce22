//! Loads in the order of an index's key, and where the source's order is kept.

use crate::support::*;

#[test]
fn a_load_is_sorted_by_its_random_key_unless_something_depends_on_its_order() {
    let cases = [
        ("sorted", ""),
        ("ascending", "CREATE INDEX ON TBL (n)"),
        ("with_brin", "CREATE INDEX ON TBL USING brin (note)"),
        ("clustered", "ALTER TABLE TBL CLUSTER ON TBL_pkey"),
        ("counted", "ALTER TABLE TBL ADD arrival serial"),
        (
            "watched",
            "CREATE TRIGGER w BEFORE INSERT ON TBL FOR EACH ROW EXECUTE FUNCTION pass(); ALTER TABLE TBL ENABLE ALWAYS TRIGGER w",
        ),
    ];
    let pair = Pair::new(
        "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'",
    );
    for (table, on_target) in cases {
        pair.both(&format!("CREATE TABLE {table} (id uuid PRIMARY KEY, n int, note text)"));
        pair.target.sql(&on_target.replace("TBL", table));
    }
    pair.publish();
    pair.create_slot();
    for (table, _) in cases {
        pair.source.sql(&format!(
            "INSERT INTO {table} SELECT md5(g::text)::uuid, g, 'x' FROM generate_series(1, 6000) g"
        ));
    }
    pair.catch_up();
    for (table, _) in cases {
        let key = if table == "sorted" { "id" } else { "n" };
        let out_of_order = format!(
            "(SELECT {key} < lag({key}) OVER (ORDER BY ctid) AS falls FROM {table}) t WHERE falls"
        );
        // A bulk load may use the pages that it has added in another order.
        assert!(pair.target.count(&out_of_order) < 30, "{table}");
    }
    pair.assert_equal();
}

#[test]
fn of_two_rows_that_conflict_on_the_target_the_sources_first_is_kept() {
    let pair = Pair::streaming("CREATE TABLE t (id uuid PRIMARY KEY, n int, code uuid)");
    pair.target.sql("CREATE UNIQUE INDEX ON t (code)");
    pair.source.sql("INSERT INTO t SELECT md5(g::text)::uuid, g, md5('c' || g % 5000)::uuid FROM generate_series(1, 6000) g");
    pair.run("--no-copy --on-conflict skip").succeeded();
    assert_eq!(pair.target.value("SELECT count(*), max(n) FROM t"), "5000|5000");
}
