//! What is particular to reading pgoutput. `PGMI_TEST_VIA` runs the other tests under it too.

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text)";
const PARTITIONED: &str = "CREATE TABLE p (id int NOT NULL, v int) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p (PRIMARY KEY (id)) DEFAULT";

fn streaming(settings: &str, schema: &str) -> Pair {
    let via = if *VIA == Via::Plugin { Via::Pgoutput } else { *VIA };
    let pair = Pair::via(via, settings, schema);
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    pair.create_slot();
    pair
}

/// As `Pair::pgmi`, with no `--plugin` from the environment.
fn by_default(pair: &Pair, arguments: &str) -> Output {
    Process::spawn(pair.command(arguments).env_remove("PGMI_PLUGIN")).wait()
}

#[test]
fn with_no_slot_it_is_the_fallback_and_one_line_says_what_that_costs() {
    let pair = Pair::via(Via::Pgoutput, "", TABLE);
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.publish();
    let run = "run --publication pub --until now";
    by_default(&pair, &format!("{run} --plugin pgmi_output")).failed(&["install the plugin"]);
    let cost = ["cannot load pgmi_output", "--relay"];
    by_default(&pair, "check --publication pub")
        .succeeded()
        .says(&cost)
        .says(&["the source loads pgoutput"]);
    assert_eq!(pair.source.count("pg_replication_slots"), 0);
    let first = by_default(&pair, run).succeeded().says(&cost);
    assert_eq!(first.stderr.matches("warning").count(), 1, "{first:?}");
    assert_eq!(pair.source.value("SELECT plugin FROM pg_replication_slots"), "pgoutput");
    pair.source.sql("INSERT INTO t VALUES (2)");
    assert!(!by_default(&pair, run).succeeded().mentions("warning"));
    pair.assert_equal();
    by_default(&pair, &format!("{run} --plugin pgmi_output")).failed(&["cannot change its plugin"]);
}

#[test]
fn the_plugin_stays_the_default_and_a_slot_of_pgoutput_is_adopted_beside_it() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::new(TABLE);
    pair.publish();
    pair.source.sql("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.catch_up();
    pair.assert_equal();
    pair.run("--no-copy --slot own").succeeded();
    pair.run("--no-copy --slot chosen --plugin pgoutput").succeeded();
    assert_eq!(
        pair.source.rows("SELECT slot_name, plugin FROM pg_replication_slots ORDER BY 1"),
        ["chosen|pgoutput", "own|pgmi_output", "s|pgoutput"]
    );
}

#[test]
fn a_table_with_no_portable_binary_form_turns_a_running_stream_into_text() {
    for (kind, value, reason) in [
        ("regclass", "'t'", "column c of public.late"),
        ("aclitem", "'=r/postgres'", "of public.late"),
        ("aclitem[]", "'{=r/postgres}'", "no binary output function"),
    ] {
        let pair = streaming("", TABLE);
        // So that `t` has another OID there.
        pair.target.sql("ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)");
        pair.both("CREATE TABLE late (n int)");
        let mut client = pair.start("--no-copy");
        pair.source.sql("INSERT INTO t VALUES (1, 'binary')");
        pair.both(&format!("ALTER TABLE late ADD c {kind}"));
        pair.source.each(&format!(
            "INSERT INTO late VALUES (1, {value})\nINSERT INTO t VALUES (2, 'text')"
        ));
        pair.settle_or_exit(&mut client);
        pair.assert_equal();
        assert!(!client.stop().says(&[reason, "all tables as text"]).mentions("retrying"));
        pair.pgmi("check --publication pub --no-copy")
            .succeeded()
            .says(&[&format!("public.late.c is {kind}")]);
    }
}

#[test]
fn a_type_that_has_been_dropped_since_its_rows_were_written_goes_as_text() {
    let pair = streaming("", "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int, m mood)");
    pair.source.each("INSERT INTO t VALUES (1, 'ok')\nDROP TYPE mood CASCADE");
    pair.catch_up().says(&["column m of public.t"]);
    assert_eq!(pair.target.rows("TABLE t"), ["1|ok"]);
}

#[test]
fn a_composite_type_that_is_altered_under_a_running_stream_keeps_its_fields() {
    let pair = Pair::via(Via::Pgoutput, "", "");
    pair.source
        .sql("CREATE TYPE two AS (a int, b int); CREATE TABLE t (id int PRIMARY KEY, c two)");
    pair.publish_as("FOR ALL TABLES");
    let mut client = pair.start("--copy-schema --ddl");
    pair.source.each(
        "INSERT INTO t VALUES (1, (1, 2))
         ALTER TYPE two DROP ATTRIBUTE a, ADD ATTRIBUTE c text, ADD ATTRIBUTE d date
         INSERT INTO t VALUES (2, (3, 'x', '2020-01-01'))
         CREATE TABLE after_it AS TABLE t",
    );
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
}

#[test]
fn a_table_that_only_a_streamed_transaction_has_described_is_known_after_its_commit_but_not_its_abort()
 {
    let pair = streaming(SMALL_BLOCKS, TABLE);
    let mut client = pair.start("--no-copy");
    let load =
        |from: u32| format!("INSERT INTO t SELECT g FROM generate_series({from}, {from} + 4000) g");
    pair.source.each(&format!("{}\nINSERT INTO t VALUES (-1, 'after the commit')", load(0)));
    let mut doomed = pair.source.open(&format!("BEGIN; ALTER TABLE t DROP v; {}", load(10_000)));
    pair.settle_or_exit(&mut client);
    doomed.sql("ROLLBACK; INSERT INTO t VALUES (-2, 'after the abort')");
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
}

#[test]
fn a_role_that_may_not_ask_which_savepoints_survived_reads_that_transaction_whole() {
    let mut pair = streaming(
        SMALL_BLOCKS,
        "CREATE TABLE t (n int, doc text); ALTER TABLE t ALTER doc SET STORAGE EXTERNAL",
    );
    pair.source.sql("CREATE ROLE mover LOGIN REPLICATION; REVOKE EXECUTE ON FUNCTION pg_xact_status FROM PUBLIC");
    pair.source.use_role("mover");
    let mut client = pair.start("--no-copy");
    let mut session = pair.source.open(
        "BEGIN; INSERT INTO t VALUES (0); SAVEPOINT kept; INSERT INTO t SELECT generate_series(1, 2000);
         SAVEPOINT lost; INSERT INTO t VALUES (-1, repeat('x', 10000000))",
    );
    pair.settle();
    session.sql("ROLLBACK TO lost; COMMIT; INSERT INTO t VALUES (2001)");
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
    client.wait_for_log("with streaming off");
    // Later transactions are streamed again.
    session.sql("BEGIN; INSERT INTO t SELECT generate_series(1, 50000)");
    pair.target.wait_for("pg_relation_size('t') > 1000000");
    session.sql("COMMIT");
    let fix = pair.pgmi("check --publication pub --no-copy").succeeded().fix_of("read twice");
    pair.source.sql(&fix);
    assert!(!pair.pgmi("check --publication pub --no-copy").succeeded().mentions("read twice"));
}

#[test]
fn a_commit_that_waits_for_pgmi_as_its_standby_keeps_its_savepoints() {
    let pair = streaming(SMALL_BLOCKS, TABLE);
    let mut client = pair.start("--no-copy");
    pair.source.each("ALTER SYSTEM SET synchronous_standby_names = pgmi\nSELECT pg_reload_conf()");
    pair.source.wait_for("EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync')");
    pair.source.sql("BEGIN; SAVEPOINT a; INSERT INTO t SELECT generate_series(1, 4000); COMMIT");
    assert_eq!(pair.target.count("t"), 4000);
    assert!(client.is_running());
}

#[test]
fn tables_whose_rows_it_cannot_name_are_refused_before_the_slot_is_made() {
    let pair = Pair::via(
        Via::Pgoutput,
        "",
        &format!(
            "{PARTITIONED}; ALTER TABLE p REPLICA IDENTITY FULL; CREATE TABLE g (n int, id int GENERATED ALWAYS AS (n * 2) STORED PRIMARY KEY)"
        ),
    );
    pair.publish_as("FOR TABLE p, g WITH (publish_via_partition_root)");
    pair.run("").failed(&["generated column id"]);
    assert_eq!(pair.source.count("pg_replication_slots"), 0);
    let check = pair
        .pgmi("check --publication pub")
        .failed(&["generated column id", "its partition public.p1"]);
    pair.source.sql(&check.fixes("source"));
    pair.pgmi("check --publication pub").succeeded();
    pair.run("").succeeded();
    pair.source.each("INSERT INTO p VALUES (1, 1), (2, 2); INSERT INTO g VALUES (1)\nUPDATE p SET v = 9 WHERE id = 1; DELETE FROM p WHERE id = 2");
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_partition_that_later_logs_less_than_its_root_says_stops_the_stream_before_a_wrong_row() {
    let pair = streaming(
        "",
        "CREATE TABLE p (id int NOT NULL, v int) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
         ALTER TABLE p REPLICA IDENTITY FULL; ALTER TABLE p1 REPLICA IDENTITY FULL",
    );
    pair.source.sql("INSERT INTO p VALUES (1, NULL), (1, 5)");
    pair.catch_up();
    pair.source.sql("DELETE FROM p WHERE v IS NULL; ALTER TABLE p1 ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT");
    pair.source.sql("DELETE FROM p");
    pair.run("--no-copy").failed(&["no replica identity", "pgmi resync"]);
    assert_eq!(pair.target.rows("TABLE p"), ["1|5"]);
}

#[test]
fn a_publication_that_is_newer_than_the_backlog_joins_with_a_copy_and_loses_no_row() {
    let pair = Pair::via(
        Via::Pgoutput,
        "",
        &format!("{TABLE}; CREATE TABLE u (LIKE t INCLUDING ALL); {GATE}"),
    );
    pair.publish_as("FOR TABLE t");
    pair.run("").succeeded();
    pair.source.sql("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)");
    let mut open = pair.source.open("BEGIN; INSERT INTO t VALUES (2); INSERT INTO u VALUES (2)");
    pair.source.sql("CREATE PUBLICATION later FOR TABLE u");
    // The first client gets the copy done, and is killed before its stream reaches the new publication.
    pair.target.sql("ALTER TABLE t ADD CHECK (gate())");
    let gate = pair.target.close_gate();
    let mut client = pair.spawn("--publication later");
    client.wait_for_log("open transactions");
    open.sql("COMMIT");
    pair.target.wait_for("(SELECT count(*) = 2 FROM u)");
    pair.source.sql("INSERT INTO u VALUES (3)");
    drop((client, gate));
    pair.run("--publication later").succeeded();
    pair.assert_equal();

    // With no publication left in common, and with a capture of DDL that is new too.
    pair.source.each("INSERT INTO t VALUES (4)\nDROP PUBLICATION pub, later\nINSERT INTO u VALUES (4)\nCREATE PUBLICATION third FOR TABLE t, u");
    pair.pgmi("run --publication third --until now").succeeded();
    pair.source.sql("INSERT INTO t VALUES (5)");
    pair.pgmi("run --publication third --until now --ddl").succeeded();
    pair.source.sql("ALTER TABLE t ADD w int; INSERT INTO t VALUES (6, '', 6)");
    pair.pgmi("run --publication third --until now --ddl").succeeded();
    pair.assert_equal();
}

#[test]
fn a_publication_that_was_missing_at_a_change_is_a_stop_which_resync_all_ends() {
    let pair = streaming("", TABLE);
    pair.run("").succeeded();
    pair.source
        .each("DROP PUBLICATION pub\nINSERT INTO t VALUES (1)\nCREATE PUBLICATION pub FOR TABLE t");
    let before = pair.target.value("SELECT applied_lsn FROM pgmi.subscription");
    pair.run("").failed(&["each publication to have existed", "pgmi resync --all"]);
    assert_eq!(pair.target.value("SELECT applied_lsn FROM pgmi.subscription"), before);
    pair.pgmi("resync --all").succeeded();
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn names_and_values_in_another_encoding_keep_their_bytes() {
    let mut pair = Pair::via(Via::Pgoutput, "", "");
    let options = "ENCODING 'WIN1252' TEMPLATE template0";
    (pair.source, pair.target) = (
        Db::create(&pair.source_server, "w", options),
        Db::create(&pair.target_server, "w", options),
    );
    pair.both("CREATE TABLE \"größe\" (\"é\" text)");
    pair.source.sql("CREATE PUBLICATION \"café\" FOR ALL TABLES");
    // This byte has no equivalent in UTF-8.
    let insert = "INSERT INTO \"größe\" VALUES ('€' || chr(129))";
    for via in [Via::Pgoutput, Via::Relay, Via::Pgoutput] {
        pair.via = via;
        pair.source.sql(insert);
        pair.pgmi("run --publication café --until now").succeeded();
    }
    assert_eq!(
        pair.target.rows("SELECT encode(convert_to(\"é\", 'WIN1252'), 'hex') FROM \"größe\""),
        ["8081"; 3]
    );
}

#[test]
fn other_messages_and_unpublished_changes_cost_no_target_transaction() {
    let pair = Pair::via(Via::Pgoutput, "", &format!("{TABLE}; CREATE TABLE other (n int)"));
    pair.publish_as("FOR TABLE t");
    let client = pair.start("--no-copy");
    pair.source.each(
        "SELECT pg_logical_emit_message(false, 'pgmi', 'x'), pg_logical_emit_message(true, 'other', '\\xff00'::bytea)
         INSERT INTO other VALUES (1)\nINSERT INTO t VALUES (1)",
    );
    pair.settle();
    assert_eq!((client.metric("transactions_total"), pair.target.count("t")), (1.0, 1));
}
