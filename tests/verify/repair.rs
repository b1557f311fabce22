//! `pgmi verify --repair`.

use crate::support::*;

fn copied(schema: &str, rows: &str) -> Pair {
    let pair = Pair::new(schema);
    pair.source.sql(rows);
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    pair.run("").succeeded();
    pair
}

fn check_three_wrong_rows_among(rows: u32) {
    let mut pair = copied(
        "CREATE TABLE t (id int PRIMARY KEY, v text)",
        &format!("INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, {rows}) g"),
    );
    let _client = pair.start("");
    pair.target.sql("DELETE FROM t WHERE id = 17; UPDATE t SET v = '' WHERE id = 40000; INSERT INTO t VALUES (-3, 'x')");
    let written = pair.target.value("SELECT pg_current_xact_id()::xid");
    let links = [
        Pair::link(&pair.source_server, &mut pair.source),
        Pair::link(&pair.target_server, &mut pair.target),
    ];
    pair.pgmi("verify --repair").succeeded().says(&[
        "repaired        public.t",
        "missing    (id)=(17)",
        "different  (id)=(40000)",
        "extra      (id)=(-3)",
    ]);
    let bytes = links.map(|link| link.bytes());
    eprintln!("{bytes:?} bytes on the links to the source and the target");
    assert!(bytes[0] < 1_000_000, "{bytes:?}");
    assert_eq!(pair.target.count(&format!("t WHERE age(xmin) < age('{written}'::xid)")), 2);
    pair.assert_equal();
}

#[test]
fn three_wrong_rows_are_named_and_repaired_with_few_bytes() {
    check_three_wrong_rows_among(100_000);
}

#[test]
#[ignore = "slow"]
fn three_wrong_rows_among_two_million_are_named_and_repaired_with_few_bytes() {
    check_three_wrong_rows_among(2_000_000);
}

#[test]
fn every_kind_of_table_is_repaired() {
    let pair = Pair::new(
        "CREATE TABLE keyless (n numeric, j json, r regclass); CREATE TABLE twins (n int); CREATE TABLE no_columns ();
         CREATE TABLE parted (a int, b text, v int, PRIMARY KEY (a, b)) PARTITION BY HASH (a);
         CREATE TABLE p0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE p1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         CREATE TABLE swapped (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, u int UNIQUE, g int GENERATED ALWAYS AS (u * 2) STORED);
         CREATE TABLE scale (k numeric PRIMARY KEY, b bytea); CREATE TABLE \"it's\" (\"t\" int PRIMARY KEY, key text)",
    );
    pair.target.sql("ALTER TABLE \"it's\" ALTER t TYPE int8, ADD own text DEFAULT 'new', DROP CONSTRAINT \"it's_pkey\"");
    pair.source.sql(
        "INSERT INTO keyless SELECT g % 50, '{}', 'twins' FROM generate_series(1, 6000) g; INSERT INTO no_columns DEFAULT VALUES;
         INSERT INTO twins SELECT g % 2 FROM generate_series(1, 20000) g; INSERT INTO swapped (u) VALUES (1), (2);
         INSERT INTO parted SELECT g, E'a\\t\"' || g, 0 FROM generate_series(1, 50000) g;
         INSERT INTO scale VALUES (1.0, '\\x00ff'); INSERT INTO \"it's\" VALUES (1, 'a'), (2, 'b'), (3, 'c')",
    );
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    pair.run("").succeeded();
    pair.target.sql(
        "DELETE FROM keyless WHERE ctid = '(0,1)'; INSERT INTO keyless VALUES (2, '{}', 'twins'), (NULL, NULL, NULL);
         DELETE FROM twins WHERE ctid < '(0,9)'; DELETE FROM no_columns; UPDATE parted SET v = 1 WHERE a % 2 = 0;
         UPDATE swapped SET u = -u; UPDATE swapped SET u = 3 + u; UPDATE scale SET k = 1.00;
         UPDATE \"it's\" SET own = 'kept', key = 'x' WHERE t = 1; DELETE FROM \"it's\" WHERE t = 2;
         INSERT INTO \"it's\" VALUES (3, 'c'), (9000000000, 'd')",
    );
    pair.pgmi("verify").failed(&[
        "0 table(s) equal, 7 different",
        "at least",
        "1 missing, 2 extra, 0 different",
    ]);
    pair.pgmi("verify --repair").succeeded().says(&["7 repaired"]);
    pair.assert_equal();
    assert_eq!(pair.target.rows("SELECT own FROM \"it's\" ORDER BY t"), ["kept", "new", "new"]);
}

#[test]
fn rows_that_the_stream_keeps_changing_are_repaired() {
    let pair = copied(
        "CREATE TABLE hot (id int PRIMARY KEY, n int); CREATE TABLE log (id serial, n int); ALTER TABLE log REPLICA IDENTITY FULL",
        "INSERT INTO hot SELECT g, 0 FROM generate_series(1, 20) g; INSERT INTO log (n) SELECT generate_series(1, 9000)",
    );
    let client = pair.start("");
    pair.target.sql("UPDATE hot SET id = -id WHERE id % 2 = 0; DELETE FROM log WHERE id % 20 = 0");
    let writer = Writer::start(
        &pair.source,
        "UPDATE hot SET n = n + 1; DELETE FROM log WHERE id = (SELECT min(id) FROM log); INSERT INTO log (n) VALUES (0) RETURNING id",
    );
    pair.pgmi("verify --repair")
        .succeeded()
        .says(&["repaired        public.hot", "repaired        public.log"]);
    writer.stop();
    pair.settle();
    pair.assert_equal();
    client.stop();
}

#[test]
fn what_cannot_be_repaired_says_why_and_is_left_as_it_was() {
    let pair =
        copied("CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 1), (2, 2)");
    pair.target.sql("UPDATE t SET n = 0; ALTER TABLE t ADD CHECK (n < 2)");
    pair.pgmi("verify --repair").failed(&[
        "cannot repair public.t",
        "23514",
        "pgmi resync public.t",
    ]);
    assert_eq!(pair.target.count("t WHERE n = 0"), 2);
    pair.run("--slot other --no-copy").succeeded();
    pair.pgmi("verify --repair").failed(&["another subscription also fills it"]);
}

#[test]
fn a_repair_writes_rows_as_a_copy_does() {
    for (schema, damage) in [
        ("ALTER TABLE t ADD CHECK (place > 1) NOT VALID", "DELETE FROM t WHERE id = 1"),
        ("", "UPDATE t SET place = -place; UPDATE t SET place = 1 + id % 1500"),
    ] {
        let pair = copied(
            "CREATE TABLE t (id int PRIMARY KEY, place int UNIQUE)",
            "INSERT INTO t SELECT g, g FROM generate_series(1, 1500) g",
        );
        pair.both(schema);
        pair.target.sql(&format!("ALTER TABLE t ADD own text DEFAULT 'kept'; ALTER TABLE t ALTER own DROP DEFAULT; {damage}"));
        let own_values = pair.target.count("t");
        pair.pgmi("verify --repair").succeeded().says(&["1 repaired"]);
        pair.assert_equal();
        assert_eq!(pair.target.count("t WHERE own = 'kept'"), own_values);
        let constraints = "SELECT conname, convalidated FROM pg_constraint WHERE conrelid = 't'::regclass ORDER BY 1";
        assert_eq!(pair.target.rows(constraints), pair.source.rows(constraints));
    }
}

#[test]
fn an_update_that_finds_no_row_brings_it_back_unless_the_table_is_only_streamed() {
    let large = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 500) g)";
    for (flags, value, rows) in [("", "'small'", 2), ("", large, 2), ("--no-copy", "'small'", 1)] {
        let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY, n int, v text)");
        pair.publish();
        pair.run(flags).succeeded();
        pair.source.sql(&format!("INSERT INTO t VALUES (1, 0, {value}), (2, 0, '')"));
        pair.run(flags).succeeded();
        pair.target.sql("DELETE FROM t WHERE id = 1");
        pair.source.sql("UPDATE t SET n = 99");
        pair.run(flags).succeeded();
        assert_eq!(pair.target.count("t WHERE n = 99"), rows);
        if flags.is_empty() {
            pair.assert_equal();
        } else {
            assert_eq!(pair.target.value("SELECT missing_rows FROM pgmi.subscription"), "1");
        }
    }
}
