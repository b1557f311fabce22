//! The way back from a cutover, and loops.

use pgmi_harness::Role;

use crate::fence::{INSERT, INSERT_ANYWAY, TABLE, assert_fenced};
use crate::support::*;

const RUN_BACK: &str = "run --publication s_reverse --no-copy";

fn check_rollback(pair: &Pair) {
    let client = pair.start("");
    let writer = Writer::start(&pair.source, INSERT);
    pair.pgmi("cutover --fence --reverse")
        .succeeded()
        .says(&["pgmi cutover --fence --slot s_reverse"]);
    writer.assert_all_in(&pair.target, "t");
    client.wait().succeeded();

    let writer = Writer::start(&pair.target, INSERT_ANYWAY);
    pair.target.sql("UPDATE t SET v = 'new' WHERE id < 4; DELETE FROM t WHERE id = 1; INSERT INTO log VALUES (2)");
    let back = pair.swapped("s_reverse", RUN_BACK);
    pair.source.wait_for("(SELECT count(*) = 2 FROM log)");
    assert_fenced(&pair.source);
    let mut read_only = pair.source.session();
    pair.swapped("s_reverse", "cutover --fence")
        .wait()
        .succeeded()
        .says(&["equal           public.t"]);
    back.wait().succeeded();
    writer.assert_all_in(&pair.source, "t");
    pair.assert_equal();
    assert_fenced(&pair.target);
    assert!(read_only.try_rows(INSERT).is_err());
    pair.source.sql(INSERT);
    pair.run("").failed(&["finished"]);
    pair.pgmi("cutover --fence").failed(&["a later cutover"]);

    pair.pgmi("drop").succeeded();
    pair.swapped("s_reverse", "drop").wait().succeeded().says(&["dropped publication s_reverse"]);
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
        (
            "ALTER TABLE t REPLICA IDENTITY NOTHING",
            "ALTER TABLE t REPLICA IDENTITY DEFAULT",
            "has no replica identity",
        ),
        ("ALTER TABLE t ADD own int", "ALTER TABLE t DROP own", "has the column own"),
    ] {
        pair.target.sql(cause);
        pair.pgmi(cutover).failed(&[words]);
        pair.target.sql(cure);
        assert_eq!(
            pair.target.count("pg_publication") + pair.target.count("pg_replication_slots"),
            0
        );
        pair.source.sql(INSERT);
    }
    pair.pgmi("cutover --reverse").exited(2);
    pair.pgmi(cutover).succeeded();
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
