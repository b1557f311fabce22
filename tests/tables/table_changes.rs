//! A change to one table is that table's affair: it restarts no stream, and costs the others nothing.

use crate::support::*;

const EVENTS: &str = "CREATE TABLE ev (id int PRIMARY KEY, v text) PARTITION BY RANGE (id); CREATE INDEX ON ev (v);
    CREATE TABLE ev0 PARTITION OF ev FOR VALUES FROM (-10) TO (0); CREATE TABLE ev1 PARTITION OF ev FOR VALUES FROM (0) TO (100)";

#[track_caller]
fn assert_one_stream(client: Process) {
    let output = client.stop();
    assert_eq!(output.stderr.matches("streaming from").count(), 1, "{output:?}");
}

#[test]
fn changes_that_need_no_copy_keep_the_stream_and_the_transaction_that_it_holds() {
    let pair = Pair::streaming_with(
        SMALL_BLOCKS,
        "CREATE TABLE big (n int); CREATE TABLE a (n int); CREATE TABLE b (n int)",
    );
    pair.both("CREATE TABLE added (n int)");
    let mut client = pair.start("--no-copy");
    let mut long = pair.source.open("BEGIN; INSERT INTO big SELECT generate_series(1, 20000)");
    for statement in [
        "ALTER TABLE a RENAME TO c",
        "ALTER TABLE c ADD m int",
        "TRUNCATE c",
        "CREATE INDEX ON c (n)",
    ] {
        pair.both(statement);
        pair.source.sql("INSERT INTO c VALUES (1)");
        pair.settle();
    }
    pair.source.each("ALTER PUBLICATION pub ADD TABLE added; INSERT INTO added VALUES (1)\nALTER PUBLICATION pub DROP TABLE b");
    client.wait_for_log("public.b is no longer published");
    long.sql("COMMIT");
    pair.settle();
    pair.assert_equal();
    assert_one_stream(client);
}

#[test]
fn an_empty_partition_comes_and_goes_under_a_root_with_no_copy() {
    let pair = Pair::new("");
    pair.source.sql(&format!("{EVENTS}; INSERT INTO ev VALUES (1, 'a')"));
    pair.target.sql("CREATE TABLE ev (id int PRIMARY KEY, v text)");
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    let client = pair.start("");
    let stored = "SELECT xmin, pg_relation_filenode('ev') FROM ev WHERE id = 1";
    let before = pair.target.value(stored);
    let attach = "CREATE TABLE ev2 (LIKE ev INCLUDING ALL); ALTER TABLE ev ATTACH PARTITION ev2 FOR VALUES FROM (100) TO (200); INSERT INTO ev VALUES (100)";
    for (done, statement) in [attach, "DROP TABLE ev0"].into_iter().enumerate() {
        pair.source.sql(statement);
        wait("a comparison", || client.log().matches("public.ev is equal").count() > done);
    }
    pair.assert_equal();
    assert_eq!(pair.target.value(stored), before);
    assert_one_stream(client);
}

#[test]
fn copy_schema_creates_each_new_partition_with_its_indexes() {
    const SCHEMA: &str = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' UNION ALL \
                          SELECT concat(inhrelid::regclass, ' ', inhparent::regclass) FROM pg_inherits ORDER BY 1";
    let create = |n: u32| {
        format!(
            "CREATE TABLE ev{n} PARTITION OF ev FOR VALUES FROM ({n}00) TO ({n}99); INSERT INTO ev VALUES ({n}00)"
        )
    };
    for (via_root, flags) in
        [(false, "--copy-schema"), (true, "--copy-schema"), (false, "--copy-schema --no-copy")]
    {
        let pair = Pair::new("");
        pair.source.sql(EVENTS);
        pair.publish_as(&format!("FOR ALL TABLES WITH (publish_via_partition_root = {via_root})"));
        pair.run(flags).succeeded();
        pair.source.sql(&create(2));
        let client = pair.start(flags);
        pair.source.sql(&create(3));
        pair.target.wait_for("(SELECT count(*) = 2 FROM ev)");
        pair.pgmi("verify").succeeded();
        assert_eq!(pair.target.rows(SCHEMA), pair.source.rows(SCHEMA));
        assert_one_stream(client);
    }
}

#[test]
fn a_locked_table_holds_up_neither_a_start_nor_the_reading_of_the_publications() {
    let pair = Pair::new(&format!(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (n int); {EVENTS}"
    ));
    let filter = if pair.major() >= 15 { "WHERE (id > 0)" } else { "" };
    pair.publish_as(&format!("FOR TABLE t {filter}, ev, other WITH (publish_via_partition_root)"));
    pair.create_slot();
    let _lock = pair.source.open("BEGIN; LOCK t, ev");
    let mut client = pair.start("--no-copy");
    pair.source.each("INSERT INTO other VALUES (1)\nALTER PUBLICATION pub DROP TABLE other");
    client.wait_for_log("public.other is no longer published");
    pair.target.wait_for("EXISTS (SELECT FROM other)");
}

#[test]
fn only_the_table_that_changed_is_described_again() {
    let tables: String = (0..600)
        .map(|n| format!("CREATE TABLE t{n} (id int PRIMARY KEY, a int, b int, c text);"))
        .collect();
    let mut pair =
        Pair::new(&format!("{tables} CREATE TABLE added (n int); CREATE TABLE scratch (n int)"));
    pair.publish_as(&format!(
        "FOR TABLE {}",
        (0..600).map(|n| format!("t{n}")).collect::<Vec<_>>().join(", ")
    ));
    let source = Pair::link(&pair.source_server, &mut pair.source);
    let target = Pair::link(&pair.target_server, &mut pair.target);
    let mut client = pair.start("");
    pair.settle();
    let source_at_start = source.bytes();
    pair.source.sql("TRUNCATE scratch; ALTER PUBLICATION pub DROP TABLE t0");
    client.wait_for_log("no longer published");
    let (source_before, target_before) = (source.bytes(), target.bytes());
    assert!(source_before - source_at_start < 50_000, "{} bytes", source_before - source_at_start);
    pair.source.sql("ALTER PUBLICATION pub ADD TABLE added; INSERT INTO added VALUES (1)");
    client.wait_for_log("copied public.added");
    // A description takes over 600 bytes from the source, and over 1,500 from the target.
    let (from_source, from_target) =
        (source.bytes() - source_before, target.bytes() - target_before);
    assert!(
        from_source < 600 * 200 && from_target < 600 * 1500,
        "{from_source} and {from_target} bytes"
    );
    assert_eq!(pair.target.count("added"), 1);
}
