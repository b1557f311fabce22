//! Other subscribers, backups, applications and databases go on working while pgmi is there.

use crate::ddl::replay::FLAGS;
use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";
const CHECK: &str = "check --publication pub";

/// A native subscriber, in a new database of the target's server.
struct Subscriber {
    publisher: Db,
    database: Db,
}

impl Subscriber {
    fn of(pair: &Pair, publisher: &Db, tables: &str) -> Self {
        let database = Db::create(&pair.target_server, "other", "");
        publisher.each(&format!(
            "CREATE PUBLICATION feed FOR {tables}\nSELECT pg_create_logical_replication_slot('native', 'pgoutput')"
        ));
        database.each(&format!(
            "{TABLE}\nCREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION feed WITH (create_slot = false, copy_data = false)",
            publisher.conninfo
        ));
        let subscriber = Self { publisher: publisher.clone(), database };
        publisher.wait_for("EXISTS (SELECT FROM pg_stat_replication WHERE application_name = 'native' AND state = 'streaming')");
        subscriber
    }

    /// Runs the statements that a refusal prints for it.
    fn prepare(&self, refusal: &Output) {
        let text = refusal.stdout.clone() + &refusal.stderr;
        self.database
            .sql(text.lines().find(|line| line.trim().starts_with("CREATE SCHEMA pgmi")).unwrap());
    }

    #[track_caller]
    fn assert_goes_on(&self) {
        self.publisher.sql("BEGIN READ WRITE; INSERT INTO t VALUES (-1); COMMIT");
        self.database.wait_for("EXISTS (SELECT FROM t WHERE id = -1)");
    }
}

#[test]
fn a_subscriber_of_all_tables_is_named_before_pgmi_makes_any_and_goes_on_after_the_fix() {
    for is_on_source in [true, false] {
        let pair = Pair::new(TABLE);
        pair.publish();
        let publisher = if is_on_source { &pair.source } else { &pair.target };
        let subscriber = Subscriber::of(&pair, publisher, "ALL TABLES");
        let words = ["publication feed", "slot native", "--other-subscribers-ready"];
        pair.pgmi(&format!("{CHECK} --ddl")).failed(&words);
        let refusal = pair.run("--ddl").failed(&words);
        assert_eq!(publisher.count("pg_namespace WHERE nspname LIKE 'pgmi%'"), 0);
        subscriber.prepare(&refusal);
        pair.run("--ddl --other-subscribers-ready").succeeded();
        pair.source.sql("COMMENT ON TABLE t IS 'any DDL'; INSERT INTO t VALUES (1)");
        pair.run("").succeeded();
        subscriber.assert_goes_on();
    }
}

#[test]
fn the_way_back_stops_no_subscriber_of_the_old_server() {
    let pair = Pair::new(TABLE);
    pair.publish();
    let subscriber = Subscriber::of(&pair, &pair.source, "ALL TABLES");
    pair.run("").succeeded();
    subscriber.prepare(
        &pair.pgmi("cutover --fence --reverse").failed(&["slot native", "were not blocked"]),
    );
    pair.pgmi("cutover --fence --reverse --other-subscribers-ready").succeeded();
    pair.target.sql("INSERT INTO t VALUES (1)");
    pair.pgmi("rollback").succeeded();
    subscriber.assert_goes_on();
    assert_eq!(subscriber.database.count("t"), 2);
}

#[test]
fn another_readers_publication_can_be_replaced_in_one_transaction() {
    let pair = Pair::new(TABLE);
    pair.publish();
    let subscriber = Subscriber::of(&pair, &pair.source, "TABLE t");
    pair.run("--ddl").succeeded();
    pair.source.each(
        "DROP PUBLICATION feed; ALTER TABLE t ADD CHECK (id < 10); CREATE PUBLICATION feed FOR TABLE t
         ALTER PUBLICATION feed RENAME TO former; CREATE PUBLICATION feed FOR TABLE t; DROP PUBLICATION former",
    );
    subscriber.assert_goes_on();
    assert!(!pair.source_server.log().contains("publication \"feed\" does not exist"));
    pair.source.sql("DROP PUBLICATION feed; CREATE INDEX later ON t (id)");
    pair.run("").succeeded();
    assert_eq!(
        pair.target
            .count("pg_constraint, pg_class WHERE conname = 't_id_check' AND relname = 'later'"),
        1
    );
    pair.assert_equal();
}

#[test]
fn the_databases_owner_can_still_dump_both_servers() {
    let pair = Pair::new(&format!(
        "CREATE ROLE app LOGIN; ALTER DATABASE postgres OWNER TO app; {TABLE}; ALTER TABLE t OWNER TO app"
    ));
    pair.publish();
    let dump_both = || {
        for (server, database) in
            [(&pair.source_server, &pair.source), (&pair.target_server, &pair.target)]
        {
            let conninfo = database.conninfo.replace("user=postgres", "user=app");
            Process::spawn(server.tool("pg_dump").arg(conninfo))
                .wait()
                .succeeded()
                .says(&["COPY public.t"]);
        }
    };
    pair.run("--ddl").succeeded();
    dump_both();
    pair.pgmi("cutover --fence --reverse").succeeded();
    dump_both();
    // Once a table is closed to the owner, so is the queue, which could hold that table's rows.
    pair.target.sql("CREATE TABLE closed ()");
    pair.pgmi("rollback").succeeded();
    assert_eq!(pair.source.value("SELECT has_table_privilege('app', 'pgmi.queue', 'SELECT')"), "f");
}

#[test]
fn the_event_triggers_fail_no_statement_of_a_role_with_few_rights() {
    let pair = Pair::new("CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app");
    pair.publish_as("FOR ALL TABLES");
    pair.run(FLAGS).succeeded();
    pair.source.sql("SET session_replication_role = replica; REVOKE EXECUTE ON FUNCTION set_config, current_setting(text), json_build_object() FROM PUBLIC");
    pair.source
        .sql(&format!("SET ROLE app; CREATE TEMP TABLE own (); {TABLE}; INSERT INTO t VALUES (1)"));
    pair.source.sql("REVOKE EXECUTE ON FUNCTION current_schemas FROM PUBLIC; SET ROLE app; CREATE TABLE unknown ()");
    pair.run("").failed(&["may not call current_schemas"]);
    assert_eq!(
        pair.target.value("SELECT relowner::regrole, id FROM pg_class, t WHERE relname = 't'"),
        "app|1"
    );
}

#[test]
fn the_fixes_of_check_never_make_an_update_fail() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE tally (n int); CREATE TABLE root (n int) PARTITION BY LIST (n); CREATE TABLE leaf PARTITION OF root DEFAULT;
         CREATE TABLE reading (n int, twice int GENERATED ALWAYS AS (n * 2) STORED); CREATE UNLOGGED TABLE cache (n int)",
    );
    let update_all = || {
        for table in ["tally", "root", "reading", "cache"] {
            pair.source.sql(&format!("INSERT INTO {table} VALUES (1); UPDATE {table} SET n = 2; DELETE FROM {table} WHERE n = 3"));
        }
    };
    let check = || pair.pgmi(&format!("{CHECK} --copy-schema"));
    pair.source.sql(&check().fix_of("has no publication"));
    update_all();
    pair.source.sql(&check().fix_of("unlogged table(s)"));
    update_all();
    assert!(!check().succeeded().mentions("replica identity"));
}

#[test]
fn pgmi_never_becomes_a_synchronous_standby_through_a_wildcard() {
    let pair = Pair::new(TABLE);
    pair.publish();
    let set = |names: &str| {
        pair.source.each(&format!(
            "ALTER SYSTEM SET synchronous_standby_names = '{names}'\nSELECT pg_reload_conf()"
        ));
        pair.source.wait_for(&format!("current_setting('synchronous_standby_names') = '{names}'"));
    };
    set("*");
    pair.pgmi(CHECK).failed(&["synchronous_standby_names"]);
    pair.run("").failed(&["list the real standbys by their names"]);
    set("");
    let mut client = pair.start("");
    set("ANY 1 (*)");
    client.wait_for_log("synchronous standby");
    pair.source.wait_for("NOT EXISTS (SELECT FROM pg_stat_replication WHERE state = 'streaming')");
    set("");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
}

#[test]
fn the_jobs_of_pg_cron_are_not_copied_to_a_server_that_would_run_them() {
    if !pgmi_harness::Install::for_source().unwrap().has_extension("pg_cron") {
        return skip("it needs pg_cron");
    }
    let start = |role| {
        start_cluster(role, "shared_preload_libraries = pg_cron\ncron.use_background_workers = on")
    };
    let mut pair =
        Pair::of(start(pgmi_harness::Role::Source), start(pgmi_harness::Role::Target), "");
    pair.source.sql(&format!("CREATE EXTENSION pg_cron; {TABLE}; SELECT cron.schedule('0 0 1 1 *', 'INSERT INTO t VALUES (1)')"));
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi(&format!("{CHECK} --copy-schema")).failed(&["pg_cron would run the source's jobs"]);
    pair.run("--copy-schema").failed(&["pg_cron would run the source's jobs"]);
    pair.target.sql("ALTER SYSTEM SET cron.max_running_jobs = 0");
    pair.target_server.stop().unwrap();
    pair.target_server.resume().unwrap();
    pair.run("--copy-schema").succeeded();
    assert_eq!(pair.target.count("cron.job"), 1);
    pair.pgmi("cutover --fence").succeeded().says(&["switch it on there"]);
}
