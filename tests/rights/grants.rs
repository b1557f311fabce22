//! Nobody may do on the target what they may not do on the source, and only what is replicated leaves it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::ddl::replay::FLAGS;
use crate::support::*;

const ROLES: &str = "CREATE ROLE alice LOGIN; CREATE ROLE bob";
/// Alice may read the rows that have her name, and no others.
const PAY: &str = "CREATE TABLE pay (id int PRIMARY KEY, who text); INSERT INTO pay VALUES (1, 'alice'), (2, 'secret');
    ALTER TABLE pay ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON pay USING (who = current_user); GRANT SELECT ON pay TO alice";
const GENEROUS: &str = "ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO alice; ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO alice;
    ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO alice; ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO alice";
const GRANTS: &str = "SELECT name, ARRAY(SELECT unnest(acl)::text ORDER BY 1) FROM (
        SELECT relnamespace, oid::regclass::text, coalesce(relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::\"char\", relowner))
        FROM pg_class WHERE relkind IN ('r', 'v', 'S') AND relname <> 'own' AND relpersistence <> 't'
        UNION ALL SELECT pronamespace, oid::regprocedure::text, coalesce(proacl, acldefault('f', proowner)) FROM pg_proc WHERE proname !~ '^pgmi'
        UNION ALL SELECT oid, nspname::text, coalesce(nspacl, acldefault('n', nspowner)) FROM pg_namespace WHERE nspname <> 'public'
    ) AS objects (schema, name, acl) WHERE schema::regnamespace::text IN ('public', 'vault') ORDER BY 1";

fn as_alice(database: &Db) -> Db {
    let conninfo = database.conninfo.replace("user=postgres", "user=alice");
    Db { for_pgmi: conninfo.clone(), conninfo }
}

/// All that alice can get out of any table, view or function of the database now.
fn readable(session: &mut Session) -> Vec<String> {
    let queries = session.rows(
        "SELECT format('SELECT t::text FROM %s t', oid::regclass) FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm') AND relname <> 'bulk'
         UNION ALL SELECT format('SELECT %s()', oid::regproc) FROM pg_proc WHERE proname LIKE 'reveal%'",
    );
    queries.iter().flat_map(|query| session.try_rows(query).unwrap_or_default()).collect()
}

#[test]
fn an_unprivileged_role_never_reads_on_the_target_what_the_source_refuses_it() {
    let mut pair = Pair::new(ROLES);
    pair.target.sql(GENEROUS);
    pair.source.sql(&format!(
        "{PAY}; CREATE TABLE closed (id int PRIMARY KEY, v text); INSERT INTO closed VALUES (1, 'secret');
         CREATE TABLE narrowed AS TABLE pay; ALTER TABLE narrowed ENABLE ROW LEVEL SECURITY; GRANT SELECT ON narrowed TO alice;
         CREATE POLICY a ON narrowed USING (true); CREATE POLICY z ON narrowed AS RESTRICTIVE USING (who = 'alice');
         CREATE FUNCTION reveal() RETURNS text LANGUAGE sql SECURITY DEFINER AS 'SELECT ''secret'''; REVOKE ALL ON FUNCTION reveal FROM PUBLIC;
         CREATE VIEW through AS TABLE pay; ALTER VIEW through OWNER TO bob; GRANT SELECT ON pay TO bob; GRANT SELECT ON through TO alice;
         CREATE MATERIALIZED VIEW report AS TABLE closed; CREATE TABLE bulk AS SELECT g, md5(g::text) FROM generate_series(1, 50000) g"
    ));
    pair.publish_as("FOR ALL TABLES");
    // The delay draws out each moment between two steps.
    let _link = Pair::delayed_link(&pair.target_server, &mut pair.target, Duration::from_millis(4));
    let (is_over, mut alice) = (AtomicBool::new(false), as_alice(&pair.target).session());
    let moves = || {
        let mut client = pair.spawn(FLAGS);
        client.wait_for_log("streaming from");
        pair.source.each(
            "INSERT INTO pay VALUES (3, 'secret'); INSERT INTO closed VALUES (2, 'secret')
             CREATE SCHEMA vault; CREATE TABLE vault.later AS SELECT 'secret'::text; CREATE TABLE later (v text); INSERT INTO later VALUES ('secret')
             CREATE TEMP TABLE closed (); GRANT SELECT ON closed TO alice
             CREATE FUNCTION reveal_more() RETURNS text LANGUAGE sql AS 'SELECT ''secret'''; REVOKE ALL ON FUNCTION reveal_more FROM PUBLIC
             ALTER TABLE pay ADD drawn float8 DEFAULT random()",
        );
        pair.settle_or_exit(&mut client);
        pair.target.sql("DELETE FROM pay WHERE id = 2");
        assert!(pair.pgmi("verify --repair").mentions("public.pay"));
        pair.pgmi("cutover --fence").succeeded();
        client.wait().succeeded();
    };
    let mut seen = BTreeSet::new();
    std::thread::scope(|scope| {
        let mover = scope.spawn(moves);
        while !is_over.swap(mover.is_finished(), Ordering::Relaxed) {
            seen.extend(readable(&mut alice));
        }
    });
    assert!(
        seen.contains("(1,alice)") && !seen.iter().any(|row| row.contains("secret")),
        "{seen:?}"
    );
    assert_eq!(pair.target.rows(GRANTS), pair.source.rows(GRANTS));
    pair.assert_equal();
}

#[test]
fn row_security_holds_after_a_drop_in_the_middle_of_a_copy() {
    let pair = Pair::new(ROLES);
    pair.source.sql(&format!(
        "{PAY}; CREATE TABLE slow (id int PRIMARY KEY); INSERT INTO slow VALUES (1)"
    ));
    pair.target
        .sql(&format!("{GATE}; CREATE TABLE slow (id int PRIMARY KEY, own bool DEFAULT gate())"));
    pair.publish();
    let gate = pair.target.close_gate();
    let client = pair.spawn("--copy-schema --copy-jobs 2");
    pair.target.wait_at_gate();
    pair.target.wait_for("(SELECT count(*) = 2 FROM pay)");
    client.stop();
    drop(gate);
    pair.pgmi("drop").succeeded();
    assert_eq!(as_alice(&pair.target).count("pay WHERE who = 'secret'"), 0);
}

#[test]
fn a_target_table_without_the_sources_row_security_is_refused() {
    let pair = Pair::new(ROLES);
    pair.source.sql(PAY);
    pair.target
        .sql("CREATE TABLE pay (id int PRIMARY KEY, who text); GRANT SELECT ON pay TO alice");
    pair.publish();
    pair.run("").failed(&["row security only on the source", "alice could read"]);
    assert_eq!(pair.target.count("pay"), 0);
    pair.target.sql(&pair.pgmi("check --publication pub").exited(1).fix_of("row security only"));
    pair.run("").succeeded();
    assert_eq!(as_alice(&pair.target).count("pay"), 0);
}

#[test]
fn what_was_closed_on_the_targets_database_stays_closed() {
    let pair = Pair::new(ROLES);
    pair.source.sql(PAY);
    pair.target.sql(
        "REVOKE ALL ON DATABASE postgres FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC",
    );
    pair.publish();
    pair.run("--copy-schema").succeeded().says(&["the grants on the database to PUBLIC"]);
    let may = "SELECT has_database_privilege('bob', 'postgres', 'CONNECT, TEMP'), has_schema_privilege('bob', 'public', 'USAGE, CREATE')";
    assert_eq!(pair.target.value(may), "f|f");
}

#[test]
fn grants_reach_the_objects_that_they_meant_and_new_objects_get_only_the_sources() {
    let pair = Pair::new(&format!(
        "{ROLES}; CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int); GRANT ALL ON a, b TO alice"
    ));
    pair.source.sql(
        "CREATE TABLE drafts (id int); ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO bob",
    );
    pair.target.sql(&format!("CREATE TABLE own (id int); {GENEROUS}"));
    pair.publish_as("FOR TABLE a, b");
    pair.run("--ddl").succeeded();
    let defaults = pair.target.rows("SELECT defaclacl FROM pg_default_acl ORDER BY defaclobjtype");
    pair.source.each(
        "REVOKE SELECT ON a, drafts, b FROM alice
         CREATE TEMP TABLE a (id int); GRANT DELETE ON a, b TO bob
         GRANT INSERT ON ALL TABLES IN SCHEMA public TO bob
         CREATE SCHEMA vault; CREATE TABLE vault.a (id serial); CREATE VIEW vault.v AS SELECT 1; CREATE FUNCTION vault.f() RETURNS int RETURN 1
         SET search_path = vault, public; GRANT UPDATE ON a, b TO bob
         DROP TABLE drafts",
    );
    pair.run("").succeeded();
    assert_eq!(pair.target.rows(GRANTS), pair.source.rows(GRANTS));
    assert_eq!(pair.target.value("SELECT has_table_privilege('bob', 'own', 'INSERT')"), "f");
    assert_eq!(
        pair.target.rows("SELECT defaclacl FROM pg_default_acl ORDER BY defaclobjtype"),
        defaults
    );
}

#[test]
fn the_filter_of_a_partition_holds_where_rows_are_routed_through_the_parent() {
    let pair = Pair::new("");
    if !pair.needs(15) {
        return;
    }
    pair.source.sql(
        "CREATE TYPE kind AS ENUM ('a', 'b'); CREATE TABLE t (k kind, is_public bool, PRIMARY KEY (k, is_public)) PARTITION BY HASH (k);
         CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO t VALUES ('a', true)",
    );
    pair.publish_as("FOR TABLE t, t0 WHERE (is_public)");
    let refusal = pair.run("--copy-schema").exited(1);
    if !needs_plugin() {
        return;
    }
    refusal.says(&["the row filter or column list of public.t0"]);
    pair.source.sql("ALTER PUBLICATION pub SET TABLE t");
    pair.run("--copy-schema").succeeded();
    pair.source.each("ALTER PUBLICATION pub SET TABLE t, t0 WHERE (is_public)\nINSERT INTO t VALUES ('b', true), ('b', false)");
    let sent = batches(&pair.peek(", 'enum_hash_via_root', 'on'"));
    assert_eq!(sent.iter().map(|batch| batch.rows()).sum::<usize>(), 1);
    pair.source.sql("ALTER PUBLICATION pub SET TABLE t");
    pair.run("").failed(&["pgmi resync public.t"]);
    assert_eq!(pair.target.count("t WHERE NOT is_public"), 0);
    pair.pgmi("resync public.t").succeeded();
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn the_ddl_log_holds_one_statement_and_nothing_else_of_its_query_string() {
    let pair = Pair::new(ROLES);
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE cards (number text)");
    pair.publish_as("FOR TABLE t");
    pair.run(FLAGS).succeeded();
    pair.source.sql("SELECT pg_create_logical_replication_slot('tap', 'pgoutput')");
    pair.source.sql(
        r#"ALTER ROLE bob PASSWORD 'secret'; SELECT 'secret; ALTER TABLE t ADD wrong int', $a$ secret; $a$, E'secret\'; '; /* secret; /* secret */ */
           ALTER TABLE t ADD a text DEFAULT ';'; -- secret; DROP TABLE t
           SELECT 'secret'; ALTER TABLE t ADD "b;" int;
           CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; SELECT CASE WHEN true THEN 2 END; END;
           DO $$ BEGIN PERFORM 'secret'; EXECUTE 'SELECT ''secret''; ALTER TABLE t ADD c int; ALTER TABLE t ADD d int'; END $$;
           CREATE TABLE made AS SELECT length('secret'); CREATE TEMP TABLE own (v text DEFAULT 'secret'); SELECT 'secret'"#,
    );
    let events = pair.source.rows(
        "SELECT encode(decode(substring(encode(data, 'escape'), 'x([0-9a-f]{20,})'), 'hex'), 'escape') \
         FROM pg_logical_slot_get_binary_changes('tap', NULL, NULL, 'proto_version', '1', 'publication_names', 'pgmi_ddl_s') WHERE get_byte(data, 0) = ascii('I')",
    );
    assert!(
        events.concat().contains("ADD d int") && !events.concat().contains("secret"),
        "{events:#?}"
    );
    pair.run("").succeeded();
    let columns = "SELECT string_agg(attname, ' ' ORDER BY attnum), f() FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum > 0";
    assert_eq!(pair.target.value(columns), "id a b; c d|2");
}

#[test]
fn pg_dump_gets_every_option_and_no_secret_among_its_arguments() {
    let mut pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY)");
    pair.publish();
    let tools = tempfile::TempDir::new().unwrap();
    let (spy, tools) = (tools.path().join("pg_dump"), tools.path().display());
    let real = pair.source_server.install.bin_dir.join("pg_dump");
    let script = format!(
        "#!/bin/sh\necho \"$@\" >>{tools}/arguments\n[ \"$1\" = --version ] || cat $PGSERVICEFILE >>{tools}/service\nexec {} \"$@\"\n",
        real.display()
    );
    fs::write(&spy, script).unwrap();
    fs::set_permissions(&spy, fs::Permissions::from_mode(0o755)).unwrap();
    pair.source.for_pgmi +=
        " password=secret-1 sslpassword='secret 2' options='-c app.key=secret-3'";
    let mut command = pair.command("run --publication pub --copy-schema --until now");
    let output =
        Process::spawn(command.env("PATH", format!("{tools}:/usr/bin:/bin"))).wait().succeeded();
    let read = |name: &str| fs::read_to_string(format!("{tools}/{name}")).unwrap();
    assert!(
        read("service").contains("sslpassword=secret 2\n") && read("service").contains("secret-3")
    );
    assert!(
        read("arguments").contains("--schema-only")
            && !read("arguments").contains("secret")
            && !output.mentions("secret")
    );
    assert_eq!(pair.target.count("t"), 0);

    pair.source.for_pgmi += " oauth_client_secret secret-4";
    assert!(!pair.pgmi("check --publication pub").mentions("secret-"));
}

#[test]
fn the_state_is_closed_to_other_roles_and_hides_no_table_of_the_user() {
    let mut pair = Pair::new(ROLES);
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    pair.target.sql(&format!(
        "CREATE ROLE pgmi LOGIN SUPERUSER; CREATE TABLE subscription AS SELECT generate_series(1, 5);
         CREATE FUNCTION audience() RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM subscription; END';
         CREATE TABLE t (id int PRIMARY KEY, own int8 DEFAULT audience()); GRANT pg_write_all_data TO bob; SET ROLE pgmi; {GENEROUS}"
    ));
    pair.target.use_role("pgmi");
    pair.publish();
    pair.run("").succeeded();
    assert_eq!(pair.target.value("SELECT own FROM t"), "5");
    let open = "pg_class WHERE relnamespace = 'pgmi'::regnamespace AND relkind = 'r' AND has_table_privilege('alice', oid, 'SELECT, INSERT')";
    assert_eq!(pair.target.count(open), 0);
    let forged = pair.target.session().error("SET ROLE bob; INSERT INTO pgmi.deferred_ddl (slot, id, stage, script) VALUES ('s', 1, 'caught_up', '')");
    assert!(forged.contains("is_written_by_pgmi"), "{forged}");
}
