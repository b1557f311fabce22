//! The plan: every obstacle before any change.

use super::rig::Servers;
use super::whole::three_databases;
use crate::support::*;

#[test]
fn a_dry_run_prints_the_plan_and_changes_nothing() {
    let servers = three_databases("work_mem = 9MB", "");
    servers.pair.source.each("CREATE DATABASE rdsadmin\nCREATE ROLE rds_superuser");
    servers.pgmi("migrate --all-databases --dry-run --exclude-table nothing").succeeded().says(&[
        "database shop:",
        "REPLICA IDENTITY FULL on the source until the move ends: public.tally, public.visits_first",
        "again in the pause: public.carts",
        " s to the pause",
        "301 large object(s)",
        "3 role(s) are created",
        "left out: database rdsadmin, which belongs to the managed service",
        "the managed service's own roles rds_superuser",
        "do not change results: work_mem (9MB, and 4MB on the target)",
        "--exclude-table nothing matches nothing yet",
        "ready for pgmi migrate",
    ]);
    servers.assert_clean(None);
    assert_eq!(
        servers.pair.target.count("pg_database WHERE datname !~ '^(template|postgres)'")
            + servers.pair.target.count("pg_roles WHERE oid >= 16384"),
        0
    );
}

#[test]
fn every_obstacle_of_every_database_is_listed_and_each_fix_works() {
    let servers = Servers::with(
        "TimeZone = 'Asia/Tokyo'",
        "max_connections = 30",
        "CREATE DATABASE a\nCREATE DATABASE b\nCREATE DATABASE closed ALLOW_CONNECTIONS false\nCREATE DATABASE model IS_TEMPLATE true\nCREATE ROLE app LOGIN",
    );
    servers.old("a").sql("CREATE TABLE t AS SELECT 1 AS n; SELECT lo_create(5)");
    servers
        .old("b")
        .sql("CREATE ROLE rds_iam; CREATE TABLE t (n int); GRANT SELECT ON t TO rds_iam");
    servers.pair.target.sql("CREATE ROLE app SUPERUSER");
    Db::create(servers.both()[1], "a", "")
        .sql("CREATE TABLE t AS SELECT 2 AS n; SELECT lo_create(5)");
    let refused = servers.pgmi("migrate --all-databases").failed(&[
        "already has rows in public.t",
        "large objects of its own",
        "role \"rds_iam\" does not exist",
        "it takes no connections",
        "database model is a template",
        "role app has other attributes on the target",
        "TimeZone is Asia/Tokyo on the source",
        "the target's max_connections is too low",
        "not ready: 8 obstacle(s); nothing was changed",
    ]);
    servers.pair.source.sql("ALTER DATABASE closed ALLOW_CONNECTIONS true");
    servers.assert_clean(None);

    servers.pair.target.sql(&refused.fix_of("role app"));
    servers.pair.target.each(&refused.fix_of("TimeZone is").replace("; ", ";\n"));
    let flags = "--exclude-database model --exclude-database a --exclude-database closed --no-acl";
    servers.catch_up(flags);
    assert_eq!(servers.new_one("a").value("TABLE t"), "2");
}

#[test]
fn a_setting_that_was_accepted_stays_accepted() {
    let servers = Servers::with("DateStyle = 'ISO, DMY'", "", "CREATE TABLE t (id int)");
    servers.pgmi("migrate --until now").failed(&["--ignore-setting DateStyle"]);
    servers.pgmi("migrate --until now --ignore-setting datestyle").succeeded();
    servers.pgmi("cutover --fence").succeeded();
}

#[test]
fn another_source_and_another_kind_of_subscription_are_refused() {
    let mut servers = Servers::new("CREATE TABLE t (id int)\nCREATE DATABASE other");
    servers.pair.publish();
    servers.pair.run("--copy-schema").succeeded();
    servers.pgmi("migrate").failed(&["a subscription of pgmi run"]);
    servers.pair.source = servers.old("other");
    servers.pair.target = servers.new_one("other");
    servers.pgmi("migrate").failed(&["already has a slot or a publication named s"]);
    servers.pgmi("migrate --slot second --until now").succeeded();
    servers.pair.source = servers.old("postgres");
    servers.pgmi("migrate --slot second").failed(&["has another source"]);
    servers.pgmi("migrate --exclude-database other").exited(2);
    servers.pgmi("migrate --exclude-table a,b").exited(2).says(&["once for each pattern"]);
}

#[test]
fn a_role_that_is_created_during_the_plan_is_no_obstacle() {
    let servers = Servers::with("", "", "CREATE DATABASE a\nCREATE DATABASE b");
    ["a", "b"].iter().for_each(|name| servers.old(name).sql("CREATE TABLE t (n int PRIMARY KEY)"));
    let mut holder = servers.old("a").open("BEGIN; LOCK t");
    let plan = servers.spawn("migrate --all-databases --dry-run");
    servers.old("a").wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    servers.old("b").sql("CREATE ROLE late; GRANT SELECT ON t TO late");
    holder.sql("COMMIT");
    plan.wait().succeeded().says(&["ready for pgmi migrate"]);
}
