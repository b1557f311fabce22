//! The way back from a cutover, and loops.

use pgmi_harness::Role;

use crate::cutover::fence::{INSERT, INSERT_ANYWAY, TABLE, assert_fenced};
use crate::support::*;

const RUN_BACK: &str = "run --publication s_reverse --no-copy";

fn check_rollback(pair: &Pair) {
    let client = pair.start("");
    let writer = Writer::start(&pair.source, INSERT);
    pair.pgmi("cutover --fence --reverse").succeeded().says(&["pgmi rollback"]);
    writer.assert_all_in(&pair.target, "t");
    client.wait().succeeded();

    let writer = Writer::start(&pair.target, INSERT_ANYWAY);
    pair.target.sql("UPDATE t SET v = 'new' WHERE id < 4; DELETE FROM t WHERE id = 1; INSERT INTO log VALUES (2)");
    let back = pair.swapped("s_reverse", RUN_BACK);
    pair.source.wait_for("(SELECT count(*) = 2 FROM log)");
    assert_fenced(&pair.source);
    let mut read_only = pair.source.session();
    pair.pgmi("rollback --dry-run").succeeded();
    let old = format!(
        "rollback complete: point the application at 127.0.0.1:{}/postgres",
        pair.source_server.port
    );
    pair.pgmi("rollback").succeeded().says(&["equal           public.t", &old]);
    pair.pgmi("rollback").succeeded().says(&[&old]);
    assert!(
        !pair
            .pgmi("status")
            .succeeded()
            .says(&["a rollback", "last error    none"])
            .mentions("is the primary")
    );
    back.wait().succeeded();
    writer.assert_all_in(&pair.source, "t");
    pair.assert_equal();
    assert_fenced(&pair.target);
    assert!(read_only.try_rows(INSERT).is_err());
    pair.source.sql(INSERT);
    pair.run("").failed(&["finished"]);
    pair.pgmi("cutover --fence").failed(&["a later cutover"]);

    pair.pgmi("drop").succeeded().says(&["dropped publication s_reverse"]);
    for left in [
        "pg_trigger WHERE NOT tgisinternal",
        "pg_namespace WHERE nspname = 'pgmi'",
        "pg_replication_slots",
    ] {
        assert_eq!(pair.source.count(left), 0, "{left}");
    }
    assert_eq!(pair.target.count("pg_replication_slots"), 0);
}

const LOG: &str =
    "CREATE TABLE log (n int) PARTITION BY LIST (n); CREATE TABLE rest PARTITION OF log DEFAULT";

#[test]
fn a_rollback_has_the_writes_of_the_new_server() {
    let pair = Pair::new(&format!("{TABLE}; {LOG}"));
    pair.source.sql("INSERT INTO log VALUES (1)");
    pair.publish_as("FOR ALL TABLES");
    check_rollback(&pair);
}

#[test]
fn a_rollback_needs_no_plugin_and_no_superuser() {
    let [old, new] = [Role::Managed, Role::Bare].map(|role| start_cluster(role, ""));
    let mut pair = Pair::of(old, new, "");
    if !pair.needs(15) {
        return;
    }
    pair.both(&format!(
        "CREATE ROLE mover LOGIN REPLICATION; ALTER DATABASE postgres OWNER TO mover; GRANT SET ON PARAMETER session_replication_role TO mover;
         {TABLE}; ALTER TABLE t OWNER TO mover; SET ROLE mover; {LOG}"
    ));
    pair.source.sql("INSERT INTO log VALUES (1); CREATE PUBLICATION pub FOR TABLE t, log WITH (publish_via_partition_root)");
    pair.source.use_role("mover");
    pair.target.use_role("mover");
    check_rollback(&pair);
}

/// `on_new` sets the new server up in a way that the cutover to it accepts.
fn check_rollback_after(on_old: &str, on_new: &str, flags: &str) {
    let [old, new] = [Role::Source, Role::Target].map(|role| start_cluster(role, ""));
    let mut pair = Pair::of(old, new, "");
    pair.source.sql(&format!("{TABLE}; {LOG}; INSERT INTO log VALUES (1); {on_old}"));
    pair.publish_as("FOR ALL TABLES");
    pair.target.sql("CREATE ROLE mover LOGIN SUPERUSER");
    pair.target.use_role("mover");
    pair.run(&format!("--copy-schema {flags}")).succeeded();
    pair.target.sql(on_new);
    check_rollback(&pair);
}

#[test]
fn a_rollback_accepts_the_new_database_s_owner_and_the_grants_to_pgmi_s_role() {
    check_rollback_after("", "ALTER DATABASE postgres OWNER TO mover; GRANT ALL ON t TO mover", "");
}

#[test]
fn owners_and_grants_that_were_not_copied_stop_neither_a_cutover_nor_its_rollback() {
    check_rollback_after("GRANT SELECT ON t TO pg_monitor", "", "--no-owner --no-acl");
}

#[test]
fn a_rollback_is_refused_over_an_owner_that_changed_after_the_cutover() {
    let pair = Pair::streaming(TABLE);
    pair.catch_up();
    pair.pgmi("cutover --fence --reverse").succeeded();
    pair.target.sql("ALTER TABLE t OWNER TO pg_monitor");
    pair.swapped("s_reverse", "cutover --fence")
        .wait()
        .failed(&["ALTER TABLE public.t OWNER TO pg_monitor", "the schemas differ"]);
}

#[test]
fn what_would_break_the_way_back_is_refused_before_the_fence() {
    let pair = Pair::streaming(TABLE);
    pair.catch_up();
    let cutover = "cutover --fence --reverse --ignore-schema";
    for (cause, cure, words) in [
        (
            "CREATE PUBLICATION s_reverse",
            "DROP PUBLICATION s_reverse",
            "already has the name s_reverse",
        ),
        ("ALTER TABLE t ADD own int", "ALTER TABLE t DROP own", "has the column own"),
    ] {
        pair.target.sql(cause);
        pair.pgmi("check --publication pub")
            .succeeded()
            .says(&["--reverse is not possible", words]);
        pair.pgmi(cutover).failed(&[words]);
        pair.target.sql(cure);
        assert_eq!(
            pair.target.count("pg_publication") + pair.target.count("pg_replication_slots"),
            0
        );
        pair.source.sql(INSERT);
    }
    pair.pgmi("check --publication pub").succeeded().says(&["ok       cutover --reverse"]);
    pair.pgmi("rollback").failed(&["is still the primary"]);
    pair.pgmi(cutover).succeeded();
}

#[test]
fn check_says_that_the_way_back_needs_a_restart_of_the_target() {
    let pair = Pair::of(
        start_cluster(Role::Source, ""),
        start_cluster(Role::Target, "wal_level = replica"),
        TABLE,
    );
    pair.publish();
    pair.pgmi("check --publication pub")
        .succeeded()
        .says(&["--reverse is not possible: the target has wal_level = replica"]);
    pair.run("").succeeded();
    pair.pgmi("cutover --fence").succeeded();
    pair.pgmi("rollback").failed(&["has no way back"]);
}

#[test]
fn the_way_back_follows_ddl_and_new_tables_and_writes_no_trigger_s_row_twice() {
    for is_running in [true, false] {
        let pair = Pair::new("");
        pair.source.sql(&format!(
            "{TABLE}; {LOG}; CREATE TABLE trail (id int);
             CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.trail VALUES (NEW.id); RETURN NEW; END';
             CREATE TRIGGER note AFTER INSERT ON t FOR EACH ROW EXECUTE PROCEDURE note(); ALTER TABLE t ENABLE ALWAYS TRIGGER note"
        ));
        pair.publish_as("FOR ALL TABLES");
        pair.run("--copy-schema --ddl").succeeded();
        pair.pgmi("cutover --fence --reverse").succeeded();
        let back = is_running.then(|| pair.swapped("s_reverse", RUN_BACK));
        pair.target.each(
            "ALTER TABLE t ADD colour text; INSERT INTO t (colour) VALUES ('red')
             CREATE TABLE later (n int); INSERT INTO later VALUES (1), (2)\nUPDATE later SET n = 3 WHERE n = 2
             CREATE TABLE one PARTITION OF log FOR VALUES IN (1); INSERT INTO log VALUES (1), (1), (2)\nDELETE FROM log WHERE n = 2
             ALTER TABLE t DROP CONSTRAINT t_pkey\nUPDATE t SET colour = 'blue'\nDROP TABLE rest",
        );
        if is_running {
            pair.source.wait_for("(SELECT sum(n) = 4 FROM later)");
            pair.target.sql("DELETE FROM later WHERE n = 1");
        }
        pair.pgmi("rollback").succeeded();
        back.into_iter().for_each(|back| drop(back.wait().succeeded()));
        pair.assert_equal();
        assert_eq!(pair.source.tables().len(), pair.target.tables().len());
        pair.source.sql(INSERT);
        assert_eq!(pair.source.count("trail"), 2);
        pair.pgmi("drop").succeeded();
        assert_eq!(
            pair.source.count("pg_event_trigger") + pair.target.count("pg_event_trigger"),
            0
        );
    }
}

#[test]
fn without_ddl_a_later_table_comes_back_once_the_old_server_has_it() {
    let pair = Pair::new(&format!("{TABLE}; {LOG}"));
    pair.target.sql("CREATE EXTENSION cube; CREATE TABLE own AS SELECT 1 AS n; CREATE UNLOGGED TABLE cache AS SELECT 1; ALTER TABLE t ADD CHECK (id > 0)");
    pair.publish();
    pair.run("").succeeded();
    pair.pgmi("cutover --fence --reverse --ignore-schema").succeeded();
    pair.target.each(
        "CREATE TABLE one PARTITION OF log FOR VALUES IN (1); INSERT INTO log VALUES (1); CREATE TABLE later AS SELECT 5 AS n
         UPDATE own SET n = 2; CREATE VIEW report AS TABLE own; CREATE INDEX plain ON t (v); SELECT lo_create(0)",
    );
    pair.pgmi("rollback")
        .failed(&["unpublished table(s) public.later, public.one", "1 large object"]);
    pair.source.sql("BEGIN READ WRITE; CREATE TABLE one PARTITION OF log FOR VALUES IN (1); CREATE TABLE later (n int); COMMIT");
    pair.target.sql("ALTER TABLE t ADD UNIQUE (v)");
    let refusal = pair
        .pgmi("rollback --leave-behind large-objects")
        .failed(&["the schemas differ in 1 place", "were not blocked"]);
    // The old server is behind the fence, and the fix works there as it is printed.
    pair.source.sql(&refusal.fix_of("constraint t_v_key"));
    pair.pgmi("rollback --leave-behind large-objects")
        .succeeded()
        .says(&["the target lacks view public.report"]);
    assert_eq!(pair.source.value("SELECT * FROM log, later"), "1|5");
}

#[test]
fn the_way_back_fails_no_write_and_leaves_the_replica_identities_as_they_were() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE line (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED); ALTER TABLE line REPLICA IDENTITY FULL;
         CREATE TABLE keyless (n int); CREATE TABLE bare (n int PRIMARY KEY); CREATE TABLE root (n int) PARTITION BY LIST (n);
         CREATE TABLE rest PARTITION OF root DEFAULT; INSERT INTO line VALUES (1, 1); INSERT INTO keyless VALUES (1); INSERT INTO bare VALUES (1)",
    );
    let generated = if pair.major() >= 18 { ", publish_generated_columns = stored" } else { "" };
    pair.publish_as(&format!(
        "FOR TABLE line, keyless, bare, root WITH (publish_via_partition_root{generated})"
    ));
    pair.run("--copy-schema").succeeded();
    pair.target.sql("ALTER TABLE bare REPLICA IDENTITY NOTHING");
    let identities = || {
        pair.target.rows("SELECT relname, relreplident FROM pg_class WHERE relname IN ('line', 'keyless', 'bare', 'rest') ORDER BY 1")
    };
    let before = identities();
    pair.pgmi("cutover --fence --reverse").succeeded();
    pair.target.each(
        "UPDATE line SET n = 2; UPDATE keyless SET n = 2; UPDATE bare SET n = 2
         CREATE TABLE one PARTITION OF root FOR VALUES IN (1); INSERT INTO root VALUES (1), (2); UPDATE root SET n = n + 2",
    );
    pair.swapped("s_reverse", "run --publication s_reverse --until now").wait().succeeded();
    pair.source.assert_same(
        &pair.target,
        &["line", "keyless", "bare", "root"].map(|name| format!("public.{name}")),
    );
    if pair.target_server.install.major >= 18 {
        pair.target.each("ALTER TABLE keyless ADD computed int GENERATED ALWAYS AS (n + 1) VIRTUAL\nUPDATE keyless SET n = 3");
        pair.pgmi("rollback --ignore-schema").failed(&["unpublished table(s) public.keyless"]);
    }

    pair.pgmi("drop").failed(&["slot s_reverse keeps WAL", "--with-reverse", "--keep-reverse"]);
    pair.pgmi("status").succeeded().says(&["way back      slot s_reverse keeps"]);
    pair.pgmi("drop --keep-reverse").succeeded();
    assert_eq!(pair.target.count("pg_replication_slots"), 1);
    pair.pgmi("drop --with-reverse").succeeded();
    assert_eq!(identities(), before);
    for left in [
        "pg_replication_slots",
        "pg_publication",
        "pg_event_trigger",
        "pg_namespace WHERE nspname = 'pgmi'",
    ] {
        assert_eq!(pair.target.count(left), 0, "{left}");
    }
    assert_eq!(pair.source.count("pg_tables WHERE schemaname = 'pgmi'"), 0);
}

#[test]
fn two_subscriptions_that_would_form_a_loop_are_refused() {
    let pair = Pair::streaming(TABLE);
    let mut forward = pair.start("--no-copy");
    pair.both("CREATE TABLE other (n int)");
    pair.target
        .sql("CREATE PUBLICATION every FOR ALL TABLES; CREATE PUBLICATION back FOR TABLE other");
    for command in ["check", "run"] {
        pair.swapped("b", &format!("{command} --publication every --no-copy"))
            .wait()
            .failed(&["slot s", "form a loop"]);
    }
    assert_eq!(pair.target.count("pg_replication_slots"), 0);
    // Other tables may go the other way, until one joins both.
    let mut back = pair.swapped("b", "run --publication back --no-copy");
    back.wait_for_log("streaming from");
    pair.target.sql("ALTER PUBLICATION back ADD TABLE t");
    back.wait().failed(&["form a loop"]);
    pair.source.sql(INSERT);
    pair.pgmi("resync t").succeeded();
    pair.settle_or_exit(&mut forward);
    assert_eq!(pair.source.count("t"), 1);
}

#[test]
fn a_loop_through_a_native_subscription_is_refused() {
    let pair = Pair::streaming(TABLE);
    pair.target.sql("CREATE PUBLICATION back FOR TABLE t");
    pair.source.sql(&format!(
        "CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION back",
        pair.target.conninfo
    ));
    pair.source.sql(
        &pair.run("--no-copy").failed(&["subscription native", "form a loop"]).fixes("source"),
    );
    pair.catch_up();
}

#[test]
fn abort_removes_the_idle_slot_of_a_way_back_that_was_half_made() {
    let pair = Pair::new(TABLE);
    pair.publish_as("FOR ALL TABLES");
    pair.run("").succeeded();
    let mut doomed = pair.command_from("failpoints", "cutover --fence --reverse");
    Process::spawn(doomed.env("FAILPOINTS", "cutover-reverse-slot=return")).wait();
    pair.target.wait_for("EXISTS (SELECT FROM pg_replication_slots WHERE active_pid IS NULL)");
    pair.pgmi("cutover --abort").succeeded();
    assert_eq!(pair.target.count("pg_replication_slots"), 0);
}
