//! Only what is published leaves the source. Where a publication filters, a native subscription is
//! the oracle.

use crate::support::*;

/// Follows `publications` with pgmi and with a native subscription, through a first copy of
/// `before` and a stream of `after`, and compares the two targets.
fn check_against_native(
    oldest_major: u32,
    schema: &str,
    publications: &str,
    before: &str,
    after: &str,
) -> Option<Pair> {
    let pair = Pair::new(schema);
    if !pair.needs(oldest_major) {
        return None;
    }
    let native = Db::create(&pair.target_server, "native", "");
    let mark = "CREATE TABLE mark (n int)";
    native.sql(&format!("{schema}; {mark}"));
    pair.both(mark);
    pair.create_extension();
    pair.source.sql(&format!("{publications}; CREATE PUBLICATION marks FOR TABLE mark; {before}"));
    let names = pair.source.value("SELECT string_agg(pubname, ',') FROM pg_publication");
    native.sql(&format!(
        "CREATE SUBSCRIPTION oracle CONNECTION '{}' PUBLICATION {names}",
        pair.source.conninfo
    ));
    let run = format!("run --until now --publication {names}");
    pair.pgmi(&run).succeeded();
    native.wait_for("(SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel)");
    native.assert_same(&pair.target, &native.tables());
    pair.source.each(&format!("{after}\nINSERT INTO mark VALUES (1)"));
    let option =
        if pair.via == Via::Plugin { "'compression', 'none'" } else { "'proto_version', '1'" };
    let stream = pair.source.value(&format!(
        "SELECT encode(string_agg(data, ''), 'escape') FROM pg_logical_slot_peek_binary_changes('s', NULL, NULL, \
         'publication_names', '{names}', {option})"
    ));
    assert!(!stream.contains("secret"), "{stream}");
    pair.pgmi(&run).succeeded();
    native.wait_for("EXISTS (SELECT FROM mark)");
    native.assert_same(&pair.target, &native.tables());
    Some(pair)
}

#[test]
fn row_filters_turn_updates_into_inserts_and_deletes() {
    let Some(pair) = check_against_native(
        15,
        "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE whole (n int, doc text); ALTER TABLE whole REPLICA IDENTITY FULL, ALTER doc SET STORAGE EXTERNAL",
        "CREATE PUBLICATION pub FOR TABLE t WHERE (id < 10), whole WHERE (n > 0 AND doc LIKE 'a%'); CREATE PUBLICATION high FOR TABLE t WHERE (id > 100)",
        "INSERT INTO t VALUES (1, 'a'), (50, 'b'), (101, 'c'); INSERT INTO whole VALUES (0, repeat('a', 9000)), (NULL, 'a')",
        "INSERT INTO t VALUES (2, 'd'), (51, 'secret'), (102, 'e')
         UPDATE t SET id = 3 WHERE id = 50; UPDATE t SET id = 52, v = 'secret' WHERE id = 1; UPDATE t SET id = 103 WHERE id = 2
         DELETE FROM t WHERE id IN (51, 101); UPDATE whole SET n = 1 WHERE n = 0",
    ) else {
        return;
    };
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), ["3|b", "102|e", "103|d"]);
    assert_eq!(pair.target.value("SELECT n, length(doc) FROM whole"), "1|9000");
    pair.pgmi("verify").succeeded();
}

#[test]
fn an_unfiltered_or_schema_publication_cancels_a_filter() {
    let Some(pair) = check_against_native(
        15,
        "CREATE SCHEMA app; CREATE TABLE app.a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); CREATE TABLE hidden (v text)",
        "CREATE PUBLICATION pub FOR TABLE app.a WHERE (id < 0), b WHERE (id < 0); CREATE PUBLICATION app FOR TABLES IN SCHEMA app;
         CREATE PUBLICATION adds FOR TABLE b WITH (publish = 'insert')",
        "INSERT INTO app.a VALUES (1); INSERT INTO b VALUES (1); INSERT INTO hidden VALUES ('secret')",
        "INSERT INTO app.a VALUES (2); INSERT INTO b VALUES (2), (-1); INSERT INTO hidden VALUES ('secret')\nDELETE FROM b",
    ) else {
        return;
    };
    assert_eq!(
        pair.target.rows("SELECT * FROM app.a UNION ALL SELECT * FROM b"),
        ["1", "2", "1", "2"]
    );
}

#[test]
fn column_lists_keep_the_other_columns_on_the_source() {
    let Some(pair) = check_against_native(
        15,
        "CREATE TABLE t (secret text DEFAULT 'default', id int PRIMARY KEY, v text)",
        "CREATE PUBLICATION pub FOR TABLE t (v, id)",
        "INSERT INTO t VALUES ('secret', 1, 'a')",
        "INSERT INTO t VALUES ('secret', 2, 'b')\nUPDATE t SET v = 'c' WHERE id = 1",
    ) else {
        return;
    };
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), ["default|1|c", "default|2|b"]);
    pair.pgmi("verify").succeeded();
    pair.source.each("CREATE PUBLICATION other FOR TABLE t (id)\nINSERT INTO t VALUES ('', 3)");
    pair.pgmi("run --until now --publication pub,other")
        .failed(&["different column lists", "public.t"]);
    let peek = "SELECT pg_logical_slot_peek_binary_changes('s', NULL, NULL, 'publication_names', 'pub,other')";
    assert!(
        pair.via != Via::Plugin
            || pair.source.session().error(peek).contains("different column lists")
    );
}

#[test]
fn only_the_published_actions_are_sent() {
    let pair = check_against_native(
        14,
        "CREATE TABLE a (id int PRIMARY KEY, v text); CREATE TABLE b (LIKE a INCLUDING ALL); CREATE MATERIALIZED VIEW m AS SELECT 'secret'::text",
        "CREATE PUBLICATION pub FOR ALL TABLES WITH (publish = 'insert'); CREATE PUBLICATION rest FOR TABLE b WITH (publish = 'update, truncate')",
        "INSERT INTO a VALUES (1, 'a'); INSERT INTO b VALUES (1, 'a')",
        "INSERT INTO a VALUES (2, 'b'); UPDATE a SET v = 'secret'; DELETE FROM a WHERE id = 1; REFRESH MATERIALIZED VIEW m
         TRUNCATE a, b; INSERT INTO b VALUES (2, 'b'); UPDATE b SET v = 'c'; DELETE FROM b",
    )
    .unwrap();
    assert_eq!(
        pair.target.rows("SELECT * FROM a UNION ALL SELECT * FROM b"),
        ["1|a", "2|b", "2|c"]
    );
    pair.pgmi("verify").failed(&["NOT COMPARABLE  public.a"]);
}

const PARTITIONED: &str = "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE low (gone int, v text, id int NOT NULL); ALTER TABLE low DROP gone;
    ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10);
    CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (99) PARTITION BY HASH (id);
    CREATE TABLE high0 PARTITION OF high FOR VALUES WITH (MODULUS 1, REMAINDER 0)";
const MOVES: &str = "INSERT INTO t VALUES (2, 'c'), (12, 'd')\nUPDATE t SET id = 13 WHERE id = 1; UPDATE t SET v = 'e' WHERE id = 2";

#[test]
fn partitions_are_published_as_themselves_or_through_their_root() {
    for via_root in [false, true] {
        let pair = check_against_native(
            14,
            PARTITIONED,
            &format!(
                "CREATE PUBLICATION pub FOR TABLE t WITH (publish_via_partition_root = {via_root})"
            ),
            "INSERT INTO t VALUES (1, 'a'), (11, 'b')",
            &format!("{MOVES}\nTRUNCATE t\nINSERT INTO t VALUES (1, 'f'), (11, 'g')\n{MOVES}"),
        )
        .unwrap();
        // Through the root, a partition's own TRUNCATE is not published, so it takes a new copy.
        pair.source.sql("TRUNCATE low");
        assert_eq!(pair.run("--publication marks").succeeded().mentions("copied again"), via_root);
        assert_eq!(pair.target.count("t"), 3);
    }
}

#[test]
fn the_highest_published_ancestor_gives_its_name_filter_and_columns() {
    let pair = Pair::new("");
    if !pair.needs(15) {
        return;
    }
    pair.source.sql(&format!("{PARTITIONED}; INSERT INTO t VALUES (1, 'a'), (11, 'b')"));
    pair.target.sql("CREATE TABLE t (id int PRIMARY KEY, v text)");
    pair.publish_as("FOR TABLE t WHERE (id <> 11 AND id <> 12) WITH (publish_via_partition_root)");
    pair.source.sql("CREATE PUBLICATION lower FOR TABLE high WHERE (id = 12), low WITH (publish_via_partition_root)");
    pair.run("--publication lower").succeeded();
    pair.source.each(MOVES);
    pair.run("--publication lower").succeeded();
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), ["2|e", "13|a"]);
}

#[test]
fn a_publication_may_change_while_it_is_streamed() {
    let pair = Pair::streaming("CREATE TABLE a (id int PRIMARY KEY)");
    pair.both("CREATE TABLE b (id int PRIMARY KEY)");
    let _client = pair.start("--no-copy");
    pair.source.each(
        "INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)
         ALTER PUBLICATION pub ADD TABLE b
         INSERT INTO a VALUES (2); INSERT INTO b VALUES (2)
         ALTER PUBLICATION pub DROP TABLE a
         INSERT INTO a VALUES (3); INSERT INTO b VALUES (3)
         ALTER PUBLICATION pub SET (publish = 'insert')
         DELETE FROM b",
    );
    pair.settle();
    assert_eq!(pair.target.rows("SELECT * FROM a UNION ALL SELECT * FROM b"), ["1", "2", "2", "3"]);
}

#[test]
fn a_row_that_enters_a_filter_without_its_large_value_stops_instead_of_arriving_altered() {
    let pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY, doc text); ALTER TABLE t ALTER doc SET STORAGE EXTERNAL",
    );
    if !pair.needs(15) {
        return;
    }
    pair.publish_as("FOR TABLE t WHERE (id > 0)");
    pair.run("").succeeded();
    pair.source.each("INSERT INTO t VALUES (-1, repeat('x', 9000))\nUPDATE t SET id = 1");
    pair.run("").failed(&["only a new copy can help", "pgmi resync public.t"]);
    pair.pgmi("resync public.t").succeeded();
    pair.assert_equal();
}
