//! A target whose tables differ from the source's.

use crate::support::*;

fn differing(source: &str, target: &str) -> Pair {
    let pair = Pair::new("");
    pair.source.sql(source);
    pair.target.sql(target);
    pair.publish();
    pair
}

#[test]
fn other_orders_and_types_are_converted_and_never_reinterpreted() {
    let pair = differing(
        "CREATE TABLE ordered (a int, b int); CREATE TABLE same (r float4); CREATE TABLE wide (id int4 PRIMARY KEY, at timestamp)",
        "CREATE TABLE ordered (b int, extra text DEFAULT 'd', a int); CREATE TABLE same (r int4); CREATE TABLE wide (id int8 PRIMARY KEY, at text)",
    );
    let insert = |id: i32| {
        format!(
            "INSERT INTO ordered VALUES (1, 2); INSERT INTO same VALUES (2); INSERT INTO wide VALUES ({id}, '2031-02-03');"
        )
    };
    pair.source.sql(&insert(1));
    pair.run("").succeeded();
    pair.source.sql(&format!("{} UPDATE wide SET id = 3 WHERE id = 1", insert(2)));
    pair.run("").succeeded();
    assert_eq!(pair.target.rows("SELECT a, b, extra FROM ordered"), ["1|2|d"; 2]);
    assert_eq!(pair.target.rows("SELECT r FROM same"), ["2"; 2]);
    assert_eq!(
        pair.target.rows("SELECT * FROM wide ORDER BY id"),
        ["2|2031-02-03 00:00:00", "3|2031-02-03 00:00:00"]
    );
    pair.pgmi("verify").succeeded();
}

#[test]
fn a_type_that_changes_on_the_target_mid_stream_is_not_reinterpreted() {
    let pair = Pair::streaming("CREATE TABLE t (n int4)");
    let _client = pair.start("--no-copy");
    let load = "INSERT INTO t SELECT 2 FROM generate_series(1, 100)";
    pair.source.sql(load);
    pair.settle();
    pair.target.sql("ALTER TABLE t ALTER n TYPE float4");
    pair.source.sql(load);
    pair.settle();
    assert_eq!(pair.target.rows("SELECT n, count(*) FROM t GROUP BY n"), ["2|200"]);
}

#[test]
fn an_unsuitable_table_takes_the_slow_path_alone() {
    if !needs_plugin() {
        return;
    }
    let pair = differing(
        "CREATE TABLE odd (n int4); CREATE TABLE fine (n int4)",
        "CREATE TABLE odd (n int8); CREATE TABLE fine (n int4)",
    );
    pair.catch_up();
    pair.target.each("ALTER SYSTEM SET log_statement = 'all'\nSELECT pg_reload_conf()");
    pair.source.sql("INSERT INTO odd SELECT generate_series(1, 3000); INSERT INTO fine SELECT generate_series(1, 3000)");
    pair.catch_up();
    pair.assert_equal();
    let log = pair.target_server.log();
    assert!(
        log.contains(r#""odd" ("n") FROM STDIN (FORMAT text)"#)
            && log.contains(r#""fine" ("n") FROM STDIN (FORMAT binary)"#)
    );
}

#[test]
fn the_target_may_be_partitioned_differently() {
    let pair = differing(
        "CREATE TABLE t (id int PRIMARY KEY, v int)",
        "CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
         CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (MINVALUE) TO (500); CREATE TABLE t2 PARTITION OF t DEFAULT",
    );
    pair.source.sql("INSERT INTO t VALUES (0)");
    pair.run("").succeeded();
    pair.source.each(
        "TRUNCATE t\nINSERT INTO t SELECT generate_series(1, 1000)\nUPDATE t SET v = id\nUPDATE t SET id = -id WHERE id > 990\nDELETE FROM t WHERE id % 2 = 0",
    );
    pair.run("").succeeded();
    pair.assert_equal();
}

const AUDIT: &str = "CREATE TABLE audit (at serial, what text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO public.audit (what) VALUES (TG_TABLE_NAME || left(TG_OP, 1) || NEW.id); RETURN NEW; END $$";

#[test]
fn replica_triggers_see_every_change_in_the_sources_order_and_other_triggers_none() {
    let pair = Pair::streaming_with(
        SMALL_BLOCKS,
        "CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE b (id int PRIMARY KEY REFERENCES a)",
    );
    pair.target.sql(&format!(
        "{AUDIT}; CREATE TRIGGER ordinary AFTER INSERT ON a FOR EACH ROW EXECUTE FUNCTION note()"
    ));
    let client = pair.start("--no-copy");
    pair.source.sql("INSERT INTO a VALUES (0)");
    pair.settle();
    client.stop();
    for table in ["a", "b"] {
        pair.target.sql(&format!(
            "CREATE TRIGGER seen AFTER INSERT OR UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE {table} ENABLE REPLICA TRIGGER seen"
        ));
    }
    pair.source.sql(
        "DO $$ BEGIN FOR i IN 1..600 LOOP INSERT INTO a VALUES (i); INSERT INTO b VALUES (i);
            UPDATE a SET v = 1 WHERE id = i; UPDATE a SET v = 2 WHERE id = i; END LOOP; END $$",
    );
    pair.catch_up();
    let expected: Vec<String> =
        (1..=600).flat_map(|i| ["aI", "bI", "aU", "aU"].map(|what| format!("{what}{i}"))).collect();
    assert_eq!(pair.target.rows("SELECT what FROM audit ORDER BY at"), expected);
}

#[test]
fn a_replica_trigger_that_is_added_mid_stream_turns_order_on() {
    let pair = Pair::streaming("CREATE TABLE a (id int PRIMARY KEY)");
    let mut client = pair.start("--no-copy");
    pair.target.sql(&format!(
        "{AUDIT}; CREATE TRIGGER seen AFTER INSERT ON a FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE a ENABLE ALWAYS TRIGGER seen"
    ));
    wait("the trigger to be noticed", || {
        pair.source.sql("INSERT INTO a SELECT count(*) FROM a");
        client.is_running() && client.log().contains("order is kept")
    });
    pair.settle();
    assert_eq!(pair.target.count("audit"), pair.source.count("a"));
}

#[test]
fn truncate_restarts_identities_and_copes_with_a_reference_on_the_target_alone() {
    let pair = Pair::streaming(
        "CREATE TABLE t (id serial PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)",
    );
    pair.target.sql("SELECT setval('t_id_seq', 50); CREATE TABLE local (id int REFERENCES u)");
    pair.source.each("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)\nTRUNCATE t RESTART IDENTITY\nTRUNCATE u");
    pair.catch_up();
    assert_eq!(pair.target.value("SELECT nextval('t_id_seq'), (SELECT count(*) FROM u)"), "1|0");
}
