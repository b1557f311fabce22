//! Roles during a move, and a move without a superuser.

use super::rig::Servers;
use crate::support::*;

#[test]
fn roles_stay_current_and_what_is_revoked_stays_revoked() {
    let servers = Servers::new(
        "CREATE ROLE readers; CREATE ROLE ann LOGIN PASSWORD 'first' IN ROLE readers; CREATE ROLE bob LOGIN SUPERUSER; CREATE ROLE cleo LOGIN
         CREATE DATABASE shop
         REVOKE CONNECT ON DATABASE shop FROM PUBLIC; GRANT CONNECT ON DATABASE shop TO ann, bob, cleo",
    );
    servers.old("shop").sql("CREATE TABLE t (id int)");
    let mut client = servers.spawn("migrate --all-databases");
    client.wait_for_log("database shop: streaming from");
    servers.pair.source.sql("ALTER ROLE ann PASSWORD 'second'; ALTER ROLE cleo RENAME TO clea; REVOKE CONNECT ON DATABASE shop FROM bob; DROP ROLE bob");
    let hash = servers.pair.source.value("SELECT rolpassword FROM pg_authid WHERE rolname = 'ann'");
    servers.pair.target.wait_for(&format!(
        "(SELECT rolpassword = '{hash}' FROM pg_authid WHERE rolname = 'ann') AND to_regrole('clea') IS NOT NULL \
         AND (SELECT NOT rolcanlogin AND NOT rolsuper FROM pg_roles WHERE rolname = 'bob')"
    ));
    let log = client.stop();
    assert!(!log.mentions("SCRAM"), "{}", log.stderr);

    // The stream has DDL for a role that no reading of the roles has seen.
    servers.old("shop").each(
        "CREATE ROLE brief; GRANT SELECT ON t TO brief\nDROP OWNED BY brief; DROP ROLE brief",
    );
    servers.catch_up("");
    let attempt =
        servers.spawn_failing("cutover-paused=1*return(stop)", "cutover --fence --max-pause 1h");
    servers.pair.source.sql("REVOKE CONNECT ON DATABASE shop FROM ann; ALTER ROLE clea IN DATABASE shop SET work_mem = '7MB'");
    attempt.wait_until_suspended();
    servers
        .pair
        .source
        .sql("BEGIN READ WRITE; REVOKE readers FROM ann; ALTER ROLE clea NOLOGIN; COMMIT");
    attempt.signal(rustix::process::Signal::CONT);
    attempt.wait().succeeded();
    servers.pgmi("drop").succeeded();
    servers.assert_same_dumps();
}

#[test]
fn a_role_that_the_target_had_is_never_altered() {
    let servers = Servers::new("CREATE ROLE app LOGIN; CREATE ROLE readers ROLE app");
    servers.pair.target.sql("CREATE ROLE app LOGIN");
    servers
        .catch_up("")
        .says(&["role app: GRANT readers TO app", "although the target has that role already"]);
    servers.pair.source.sql("ALTER ROLE app NOLOGIN");
    servers.catch_up("").says(&["role app has other attributes"]);
    servers.pgmi("cutover --fence").failed(&["ALTER ROLE app NOLOGIN;", "were not blocked"]);
    servers.pgmi("cutover --fence --reverse --ignore-role app").succeeded();
    servers.pgmi("rollback").succeeded();
    let may_log_in = "SELECT rolcanlogin FROM pg_roles WHERE rolname = 'app'";
    assert_eq!(
        [servers.pair.source.value(may_log_in), servers.pair.target.value(may_log_in)],
        ["f", "t"]
    );
}

#[test]
fn with_no_superuser_each_obstacle_is_in_the_plan_and_passwords_must_be_set() {
    let mut servers = Servers::new(
        "CREATE ROLE mover LOGIN REPLICATION; CREATE ROLE shop LOGIN PASSWORD 'hidden'\nCREATE DATABASE shop OWNER shop",
    );
    if servers.both()[1].install.major < 15 {
        return skip("on 14, only a superuser can apply changes");
    }
    servers.old("shop").sql(
        "SET ROLE shop; CREATE TABLE t (id serial, body oid); INSERT INTO t (body) VALUES (lo_from_bytea(0, 'text'));
         CREATE UNLOGGED TABLE u (n int CHECK (n > 0)); INSERT INTO u VALUES (1)",
    );
    servers
        .pair
        .target
        .sql("CREATE ROLE mover LOGIN CREATEROLE; GRANT CREATE ON DATABASE postgres TO mover");
    servers.pair.source.use_role("mover");
    servers.pair.target.use_role("mover");
    let migrate = "migrate --all-databases --exclude-database postgres --until now";
    let refused = servers.pgmi(migrate).failed(&[
        "GRANT shop TO mover;",
        "may not read all large objects",
        "cannot block writes on the source",
        "or give --no-ddl",
        "ALTER ROLE mover CREATEDB;",
        "GRANT SET ON PARAMETER session_replication_role",
        "role shop needs one on the target",
    ]);
    servers.pair.source.sql(&refused.fix_of("may not read all large objects"));
    servers.pair.target.sql(
        &[refused.fix_of("cannot create the database"), refused.fix_of("session_replication_role")]
            .concat(),
    );
    servers
        .pgmi(&format!("{migrate} --no-ddl"))
        .succeeded()
        .says(&["only a superuser can move the target's counter of OIDs"]);

    servers.old("shop").sql("SET ROLE shop; UPDATE t SET id = 7; SELECT lo_put(body, 0, 'T') FROM t; UPDATE u SET n = 2");
    servers.pgmi("cutover --fence").failed(&["role shop needs one on the target"]);
    servers.pair.target.sql("ALTER ROLE shop PASSWORD 'hidden'");
    servers.pgmi("cutover --fence --ignore-role shop").succeeded();
    servers.pgmi("drop").succeeded();
    assert_eq!(
        servers.new_one("shop").value(
            "SELECT id, convert_from(lo_get(body), 'UTF8'), n, lomowner::regrole, datdba::regrole FROM t, u, pg_largeobject_metadata, pg_database WHERE datname = 'shop'"
        ),
        "7|Text|2|shop|shop"
    );
    servers.assert_clean(Some(0));
}
