//! `pgmi cutover`, and ending at a position.

use crate::support::*;

#[test]
fn until_exits_only_once_the_backlog_is_durable() {
    let mut pair =
        Pair::streaming_with("wal_sender_timeout = 2s", "CREATE TABLE t (n int PRIMARY KEY)");
    pair.target.each("ALTER SYSTEM SET wal_writer_delay = '10s'\nSELECT pg_reload_conf()");
    let client = pair.start("--no-copy");
    let mut lock = pair.target.open("BEGIN; LOCK t");
    pair.source.each(
        "DO $$ BEGIN FOR i IN 1..4000 LOOP INSERT INTO t VALUES (i); COMMIT; END LOOP; END $$
         SELECT pg_sleep(3)\nINSERT INTO t VALUES (0)",
    );
    client.stop();
    let mut last =
        pair.start(&format!("--until {}", pair.source.value("SELECT pg_current_wal_lsn()")));
    last.wait_for_log("waiting on the target");
    lock.sql("COMMIT");
    last.wait().succeeded();
    pair.target_server.crash().unwrap();
    pair.target_server.resume().unwrap();
    assert_eq!(pair.target.count("t"), 4001);
}

#[test]
fn cutover_copies_sequences_refreshes_views_and_lists_what_stayed() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE SEQUENCE up; CREATE SEQUENCE down INCREMENT -5; CREATE SEQUENCE unused;
         CREATE TABLE t (id bigint PRIMARY KEY DEFAULT nextval('up')); CREATE TABLE own (id int GENERATED ALWAYS AS IDENTITY);
         CREATE FUNCTION total() RETURNS int8 LANGUAGE sql AS 'SELECT count(*) FROM public.t';
         CREATE MATERIALIZED VIEW z_inner AS SELECT total(); CREATE VIEW between_them AS TABLE z_inner;
         CREATE MATERIALIZED VIEW a_outer AS TABLE between_them; CREATE MATERIALIZED VIEW never AS TABLE t WITH NO DATA;
         CREATE UNLOGGED TABLE cache (n int); SELECT lo_create(0)",
    );
    pair.publish();
    let client = pair.start("--copy-schema");
    pair.source.sql(
        "INSERT INTO t SELECT FROM generate_series(1, 80); DELETE FROM t WHERE id > 70; SELECT nextval('down'), nextval('down');
         INSERT INTO own DEFAULT VALUES; CREATE SEQUENCE newer",
    );
    pair.target.sql("ALTER SEQUENCE own_id_seq RENAME TO renamed");
    let words = [
        "stayed behind: unlogged table(s) public.cache",
        "1 large object",
        "sequence public.newer",
        "cutover complete",
    ];
    pair.pgmi("cutover").succeeded().says(&words);
    assert_eq!(
        pair.target
            .value("SELECT nextval('up'), nextval('down'), nextval('unused'), nextval('renamed')"),
        "81|-11|1|2"
    );
    assert_eq!(pair.target.value("SELECT total, (SELECT ispopulated FROM pg_matviews WHERE matviewname = 'never') FROM a_outer"), "70|f");
    client.stop();
    pair.pgmi("cutover").succeeded();
    assert_eq!(
        (pair.source.count("pg_replication_slots"), pair.target.count("pgmi.subscription")),
        (1, 1)
    );
}

#[test]
fn cutover_fails_if_a_published_table_changes_after_its_drain_point_or_differs() {
    let pair = Pair::streaming("CREATE TABLE t (n int); CREATE MATERIALIZED VIEW m AS SELECT 1");
    pair.catch_up();
    let mut lock = pair.target.open("BEGIN; REFRESH MATERIALIZED VIEW m");
    let cutover = Process::spawn(&mut pair.command("cutover"));
    pair.target.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    pair.source.sql("INSERT INTO t VALUES (1)");
    lock.sql("COMMIT");
    cutover.wait().failed(&["after the drain point"]);
    pair.source
        .each("ALTER SYSTEM SET default_transaction_read_only = on\nSELECT pg_reload_conf()");
    pair.pgmi("cutover").succeeded();
    pair.target.sql("DELETE FROM t");
    pair.pgmi("cutover").failed(&["DIFFERENT       public.t"]);
}

#[test]
fn a_busy_database_goes_from_an_empty_target_to_cutover_through_a_kill() {
    let pair = Pair::new("");
    let pgbench = |arguments: &str| {
        Process::spawn(
            pair.source_server
                .tool("pgbench")
                .args(arguments.split(' '))
                .arg(&pair.source.conninfo),
        )
    };
    pgbench("-i -s3 --foreign-keys").wait().succeeded();
    pair.source.sql("ALTER TABLE pgbench_history ADD id serial PRIMARY KEY");
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi("check --publication pub --copy-schema").succeeded();
    let traffic = pgbench("-n -c2 -T5 -R300");
    let client = pair.spawn("--copy-schema --copy-jobs 2");
    pair.target.wait_for("pg_relation_size('pgbench_accounts') > 0");
    drop(client);
    let _client = pair.spawn("--copy-schema --copy-jobs 2");
    traffic.wait().succeeded();
    pair.pgmi("cutover").succeeded();
    pair.assert_equal();
    assert_eq!(pair.target.count("pg_constraint WHERE contype = 'f'"), 5);
    let fresh = "INSERT INTO pgbench_history DEFAULT VALUES RETURNING id > (SELECT max(id) FROM pgbench_history)";
    assert_eq!(pair.target.value(fresh), "t");
}

#[test]
fn every_owned_sequence_is_set_and_none_is_moved_back() {
    let mut pair = Pair::new(
        "CREATE TABLE t (id serial PRIMARY KEY); ALTER TABLE t ALTER id DROP DEFAULT;
         ALTER TABLE t ALTER id ADD GENERATED BY DEFAULT AS IDENTITY (START 11);
         CREATE SEQUENCE ahead; CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE restarted",
    );
    pair.source.sql("SELECT setval('t_id_seq', 10), setval('t_id_seq1', 20), setval('ahead', 5), setval('down', -5), nextval('restarted')");
    pair.target.sql(
        "SELECT setval('ahead', 500), setval('down', -9); ALTER SEQUENCE restarted RESTART 1000",
    );
    pair.publish();
    if pair.target_server.install.major >= 15 {
        pair.target.sql(
            "CREATE ROLE mover LOGIN; GRANT SET ON PARAMETER session_replication_role TO mover; GRANT CREATE ON DATABASE postgres TO mover;
             GRANT ALL ON t TO mover; GRANT UPDATE ON ALL SEQUENCES IN SCHEMA public TO mover; GRANT SELECT ON down TO mover",
        );
        pair.target.use_role("mover");
    }
    pair.run("").succeeded();
    let next = "SELECT nextval('t_id_seq'), nextval('t_id_seq1'), nextval('ahead'), nextval('down'), nextval('restarted')";
    for expected in ["11|21|501|-10|1000", "12|22|502|-11|1001"] {
        pair.pgmi("cutover").succeeded();
        assert_eq!(pair.target.value(next), expected);
    }
}

#[test]
fn views_are_refreshed_after_those_that_their_functions_read_with_their_owners_settings() {
    let pair = Pair::new("CREATE ROLE reports; ALTER ROLE reports SET app.factor = 10");
    pair.source.sql(
        "SET app.factor = 10; CREATE TABLE t (n int); CREATE MATERIALIZED VIEW z_base AS SELECT count(*) AS n FROM t;
         CREATE FUNCTION total() RETURNS int8 LANGUAGE plpgsql STABLE AS 'BEGIN RETURN (SELECT n FROM public.z_base); END';
         CREATE MATERIALIZED VIEW m_top AS SELECT total() * current_setting('app.factor')::int AS n;
         CREATE MATERIALIZED VIEW a_last AS TABLE m_top; GRANT SELECT ON z_base TO reports; ALTER TABLE m_top OWNER TO reports",
    );
    pair.publish();
    pair.run("--copy-schema").succeeded();
    // The second time, all are populated, and out of date.
    for expected in ["10", "20"] {
        pair.source.sql("INSERT INTO t VALUES (1)");
        pair.pgmi("cutover").succeeded();
        assert_eq!(pair.target.value("TABLE a_last"), expected);
    }
}

#[test]
fn a_plain_cutover_is_a_rehearsal_and_a_later_change_is_warned_of() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    let mut client = pair.start("--no-copy");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.target.sql("INSERT INTO t VALUES (-1)");
    assert!(!pair.pgmi("cutover --no-verify").succeeded().mentions("public.t"));
    pair.target.sql("DELETE FROM t WHERE n = -1");
    pair.settle();
    assert!(!client.log().contains("after the cutover"));
    pair.pgmi("status --json").succeeded().says(&[r#""changed_after_cutover": false"#]);
    pair.source.sql("INSERT INTO t VALUES (2)");
    client.wait_for_log("warning: the source has changed after the cutover");
    pair.pgmi("status").succeeded().says(&["the source has changed since"]);
    pair.assert_equal();
}
