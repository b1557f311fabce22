//! The modes of `pgmi cutover`, and ending at a position.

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
fn a_cutover_with_no_mode_explains_the_modes() {
    let pair = Pair::new("");
    for arguments in ["cutover", "cutover --reverse", "cutover --no-verify"] {
        pair.pgmi(arguments).exited(2).says(&[
            "--dry-run    Rehearse",
            "--fence  ",
            "--no-fence  ",
            "--abort  ",
        ]);
    }
    for arguments in [
        "--fence --no-fence",
        "--no-fence --reverse",
        "--abort --dry-run",
        "--fence --leave-behind all",
    ] {
        pair.pgmi(&format!("cutover {arguments}")).exited(2);
    }
}

#[test]
fn cutover_fails_if_a_published_table_changes_after_its_drain_point_or_differs() {
    let pair = Pair::streaming("CREATE TABLE t (n int); CREATE MATERIALIZED VIEW m AS SELECT 1");
    pair.catch_up();
    let mut lock = pair.target.open("BEGIN; REFRESH MATERIALIZED VIEW m");
    let cutover = Process::spawn(&mut pair.command("cutover --no-fence"));
    pair.target.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    pair.source.sql("INSERT INTO t VALUES (1)");
    lock.sql("COMMIT");
    cutover.wait().failed(&["after the drain point"]);
    pair.source
        .each("ALTER SYSTEM SET default_transaction_read_only = on\nSELECT pg_reload_conf()");
    pair.target.sql("DELETE FROM t");
    pair.pgmi("cutover --no-fence").failed(&["DIFFERENT       public.t"]);
    pair.target.sql("INSERT INTO t VALUES (1); CREATE INDEX ON t (n)");
    pair.pgmi("cutover --no-fence").failed(&["the schemas differ"]);
    let mut open = pair.source.open("BEGIN READ WRITE; INSERT INTO t VALUES (2)");
    let process =
        format!("the open transaction of process {}", open.value("SELECT pg_backend_pid()"));
    pair.pgmi("cutover --no-fence --ignore-schema --no-verify --max-pause 2s").failed(&[&process]);
    open.sql("ROLLBACK");
    pair.pgmi("cutover --no-fence --ignore-schema").succeeded();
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
    pair.pgmi("cutover --no-fence").succeeded();
    pair.assert_equal();
    assert_eq!(pair.target.count("pg_constraint WHERE contype = 'f'"), 5);
    let fresh = "INSERT INTO pgbench_history DEFAULT VALUES RETURNING id > (SELECT max(id) FROM pgbench_history)";
    assert_eq!(pair.target.value(fresh), "t");
}

#[test]
fn after_a_cutover_with_no_fence_the_old_server_s_data_never_reaches_the_new_one() {
    let pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY); CREATE TABLE other (n int)");
    pair.publish();
    let client = pair.start("");
    pair.source.sql("INSERT INTO t VALUES (1)");
    let (old, new) = (
        format!("127.0.0.1:{}/postgres", pair.source_server.port),
        format!("127.0.0.1:{}/postgres", pair.target_server.port),
    );
    pair.pgmi("cutover --no-fence")
        .succeeded()
        .says(&[&format!("cutover complete: point the application at {new}"), &old]);
    client.wait().succeeded();
    pair.target.sql("INSERT INTO t VALUES (2)");
    // Neither of these changes a row.
    pair.source
        .each("VACUUM FULL t\nBEGIN; INSERT INTO t SELECT generate_series(10, 9000); ROLLBACK");
    pair.pgmi("status").succeeded().says(&[
        "complete, with no fence",
        "last error    none",
        &old,
        &new,
    ]);
    pair.pgmi("cutover --no-fence").succeeded();
    pair.pgmi("cutover --fence").failed(&["still takes writes"]);

    pair.source.sql("TRUNCATE t");
    for command in [
        "run --publication pub",
        "verify --repair",
        "resync --all",
        "cutover --abort",
        "cutover --dry-run",
    ] {
        pair.pgmi(command).failed(&["finished"]);
    }
    pair.pgmi("status --json").succeeded().says(&[r#""changed_after_cutover": true"#]);
    for command in ["drop", "drop", "cutover --no-fence"] {
        pair.pgmi(command).failed(&[
            "has changed since the cutover",
            "public.t was written to",
            &old,
            &new,
        ]);
    }
    assert_eq!(pair.target.rows("SELECT n FROM t ORDER BY 1"), ["1", "2"]);
    pair.pgmi("drop --source-only").succeeded().says(&[&old]);
    pair.pgmi("drop --target-only").succeeded().says(&[&new]);
}

#[test]
fn drop_refuses_after_any_kind_of_late_change() {
    for (flags, change, words) in [
        ("", "SELECT lo_create(0)", "1 large object"),
        ("", "CREATE TABLE late AS SELECT 1", "public.late"),
        (
            "",
            "ALTER TABLE t ADD v int DEFAULT 1",
            "the columns, partitions or publications of public.t",
        ),
        ("--ddl", "CREATE INDEX ON t (n)", "DDL has run"),
        ("", "DROP PUBLICATION pub", "cannot tell whether"),
    ] {
        let pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY)");
        pair.publish();
        pair.run(flags).succeeded();
        pair.pgmi("cutover --no-fence").succeeded();
        pair.source.sql(change);
        pair.pgmi("drop").failed(&[words, "pgmi drop --source-only"]);
        assert_eq!(pair.source.count("pg_replication_slots"), 1);
    }
}

#[test]
fn a_dry_run_changes_nothing_and_reports_every_failure() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE t (id serial PRIMARY KEY); CREATE TABLE trail (id int); CREATE MATERIALIZED VIEW m AS SELECT 1 / (count(*) - 2) AS n FROM t;
         CREATE MATERIALIZED VIEW above AS TABLE m; INSERT INTO t DEFAULT VALUES;
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.trail VALUES (NEW.id); RETURN NEW; END';
         CREATE TRIGGER note AFTER INSERT ON t FOR EACH ROW EXECUTE PROCEDURE note(); ALTER TABLE t ENABLE ALWAYS TRIGGER note",
    );
    pair.publish();
    pair.run("--copy-schema --ddl").succeeded();
    let mut application = pair.source.session();
    let state = || {
        [(&pair.source, &pair.source_server), (&pair.target, &pair.target_server)].map(|(database, server)| {
            let facts = "SELECT last_value, is_called, (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_db_role_setting), \
                         (SELECT count(*) FROM pg_matviews WHERE ispopulated) FROM t_id_seq";
            let dump = Process::spawn(server.tool("pg_dump").args(["--schema-only", &database.conninfo])).wait().succeeded().stdout;
            (database.value(facts), dump.lines().filter(|line| !line.starts_with('\\')).collect::<String>())
        })
    };
    let before = state();
    for mode in ["--reverse", "--fence", "--no-fence"] {
        let output = pair
            .pgmi(&format!("cutover --dry-run {mode}"))
            .succeeded()
            .says(&["writes would be paused for about 0."]);
        assert!(!output.mentions("complete"), "{output:?}");
    }
    assert_eq!(state(), before);
    application.sql("INSERT INTO t DEFAULT VALUES");
    pair.run("").succeeded();
    pair.assert_equal();

    pair.source.sql("SELECT lo_create(0)");
    pair.target.sql("DELETE FROM trail; CREATE INDEX own ON t (id)");
    pair.pgmi("cutover --dry-run").failed(&[
        "1 large object",
        "the tables differ",
        "division by zero",
        "the schemas differ",
    ]);
}
