//! What a database needs of its server: its roles, its settings and its connection limit.

use pgmi_harness::Role;

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";
const ROLES: &str = "SELECT rolname, rolcanlogin, rolcreatedb, rolinherit, rolconnlimit, rolvaliduntil, ARRAY(SELECT unnest(rolconfig) ORDER BY 1), \
    ARRAY(SELECT roleid::regrole || ' ' || admin_option FROM pg_auth_members WHERE member = r.oid ORDER BY 1) \
    FROM pg_roles r WHERE oid >= 16384 AND rolname <> 'elsewhere' ORDER BY 1";

/// Sets them for the whole server, and waits until new sessions have them.
fn configure(database: &Db, settings: &[(&str, &str)]) {
    for (name, value) in settings {
        database.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
    }
    let before = database.value("SELECT pg_conf_load_time()::text");
    database.sql("SELECT pg_reload_conf()");
    wait("the reload", || {
        database.value(&format!("SELECT pg_conf_load_time() > '{before}'")) == "t"
    });
}

#[test]
fn the_fixes_of_check_make_the_roles_as_the_source_has_them() {
    let pair = Pair::new("");
    pair.source.sql(
        r#"CREATE ROLE "Till; 'one'" LOGIN CREATEDB PASSWORD 'invented' CONNECTION LIMIT 5 VALID UNTIL '2090-01-01 00:00+00';
           ALTER ROLE "Till; 'one'" SET search_path = "My App", public; ALTER ROLE "Till; 'one'" SET app.region = 'it''s';
           CREATE ROLE readers; CREATE ROLE staff NOINHERIT IN ROLE readers; CREATE ROLE analyst LOGIN IN ROLE pg_monitor;
           GRANT staff TO analyst WITH ADMIN OPTION; CREATE ROLE elsewhere LOGIN;
           CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t OWNER TO "Till; 'one'"; GRANT SELECT ON t TO readers"#,
    );
    pair.publish();
    let check = pair
        .pgmi("check --publication pub --copy-schema")
        .failed(&["has a password only on the source"]);
    assert!(!check.mentions("SCRAM-SHA") && !check.mentions("elsewhere"), "{check:?}");
    let fixes =
        check.stdout.lines().filter_map(|line| line.split_once("fix: on the target, run: "));
    fixes.for_each(|(_, statements)| pair.target.sql(statements));
    assert_eq!(pair.target.rows(ROLES), pair.source.rows(ROLES));

    pair.run("--copy-schema").succeeded();
    pair.pgmi("cutover --fence").failed(&["has a password only on the source", "were not blocked"]);
    pair.target.sql(r#"ALTER ROLE "Till; 'one'" PASSWORD 'invented'"#);
    pair.pgmi("cutover --fence")
        .succeeded()
        .says(&["cannot tell whether these roles have the same password"]);
}

#[test]
fn a_stop_for_a_missing_role_has_its_attributes() {
    let pair = Pair::new("");
    pair.source.sql(&format!("CREATE ROLE shop LOGIN; {TABLE}; ALTER TABLE t OWNER TO shop"));
    pair.publish();
    pair.target
        .sql(&pair.run("--copy-schema --ddl").failed(&["CREATE ROLE shop LOGIN;"]).fixes("target"));
    pair.run("--copy-schema --ddl").succeeded();
    pair.source.sql("CREATE ROLE late LOGIN CONNECTION LIMIT 2; GRANT SELECT ON t TO late");
    pair.run("").failed(&["CREATE ROLE late LOGIN CONNECTION LIMIT 2;"]);
}

#[test]
fn access_that_was_revoked_during_the_move_stays_revoked_in_both_directions() {
    let pair = Pair::new(&format!(
        "{TABLE}; CREATE ROLE readers; GRANT SELECT ON t TO readers; CREATE ROLE ann LOGIN IN ROLE readers; \
         CREATE ROLE bob LOGIN IN ROLE readers; CREATE ROLE eve LOGIN IN ROLE readers"
    ));
    pair.publish();
    pair.run("").succeeded();
    pair.source.sql("REVOKE readers FROM ann; ALTER ROLE bob NOLOGIN; ALTER ROLE eve CREATEDB");
    pair.pgmi("cutover --dry-run --ignore-schema")
        .failed(&["differ in 3 place(s)", "--ignore-role ann"]);
    let refusal = pair.pgmi("cutover --fence --ignore-role EVE").failed(&["differ in 2 place(s)"]);
    pair.target.sql(&refusal.fixes("target"));
    pair.pgmi("cutover --fence --reverse --ignore-role eve").succeeded();
    let access = "SELECT has_table_privilege('ann', 't', 'SELECT'), rolcanlogin FROM pg_roles WHERE rolname = 'bob'";
    assert_eq!(pair.target.value(access), "f|f");

    pair.target.sql("REVOKE readers FROM eve");
    let refusal = pair.pgmi("rollback").failed(&["REVOKE readers FROM eve;"]);
    pair.source.sql(&format!("BEGIN READ WRITE; {} COMMIT", refusal.fixes("target")));
    pair.pgmi("rollback").succeeded();
}

#[test]
fn a_view_keeps_its_values_where_the_servers_time_zones_differ() {
    let pair = Pair::new("");
    configure(
        &pair.source,
        &[("TimeZone", "Asia/Tokyo"), ("DateStyle", "ISO, DMY"), ("work_mem", "33MB")],
    );
    pair.source.sql(
        "CREATE TABLE sale (id int PRIMARY KEY, at timestamptz); INSERT INTO sale VALUES (1, '2024-03-31 20:00+00');
         CREATE MATERIALIZED VIEW per_day AS SELECT at::date AS day FROM sale",
    );
    pair.publish();
    let words = ["TimeZone is Asia/Tokyo on the source", "DateStyle is ISO, DMY"];
    let check = pair.pgmi("check --publication pub --copy-schema").succeeded();
    check.says(&words).says(&["work_mem (33MB, and 4MB on the target)"]);
    pair.run("--copy-schema").succeeded();
    pair.pgmi("cutover --fence").failed(&words);
    let refusal =
        pair.pgmi("cutover --fence --ignore-setting datestyle").failed(&["differ in 1 place(s)"]);
    pair.target.sql(&refusal.fixes("target"));
    let mut cutover = pair.command("cutover --fence --reverse --ignore-setting datestyle");
    Process::spawn(cutover.env("PGTZ", "America/Lima")).wait().succeeded();
    assert_eq!(pair.target.value("SELECT day FROM per_day"), "2024-04-01");
    pair.pgmi("rollback").succeeded();
}

#[test]
fn a_value_of_pgmis_own_role_hides_no_difference() {
    let mut pair = Pair::streaming(TABLE);
    configure(&pair.source, &[("TimeZone", "Asia/Tokyo")]);
    pair.both("ALTER ROLE postgres SET TimeZone = 'UTC'; CREATE ROLE mover LOGIN REPLICATION; ALTER ROLE mover SET TimeZone = 'UTC'");
    pair.pgmi("check --publication pub").says(&["TimeZone is Asia/Tokyo on the source"]);
    pair.source.use_role("mover");
    pair.pgmi("check --publication pub")
        .says(&["cannot see the servers' own values of these settings: TimeZone"]);
}

#[test]
fn a_custom_setting_and_a_library_of_an_extension_are_needed_and_no_secret_is_shown() {
    let libraries = "shared_preload_libraries = 'pg_stat_statements, auto_explain'";
    let source = start_cluster(Role::Source, &format!("app.key = 'hunter2'\n{libraries}"));
    let schema = format!("{TABLE}; CREATE EXTENSION pg_stat_statements");
    let pair = Pair::of(source, start_cluster(Role::Target, ""), &schema);
    pair.publish();
    pair.run("").succeeded();
    let words = [
        "source's value of app.key",
        "only the source preloads pg_stat_statements",
        "differ in 2 place(s)",
    ];
    assert!(!pair.pgmi("cutover --fence").failed(&words).mentions("hunter2"));
    pair.target.sql("ALTER DATABASE postgres SET app.key = 'hunter2'");
    pair.pgmi("cutover --fence --ignore-setting pg_stat_statements").succeeded();
}

#[test]
fn the_connection_limit_moves_at_the_cutover_as_it_is_then() {
    const LIMIT: &str = "SELECT datconnlimit FROM pg_database WHERE datname = current_database()";
    let pair = Pair::new("");
    pair.source.sql(&format!("{TABLE}; ALTER DATABASE postgres CONNECTION LIMIT 50"));
    pair.publish();
    pair.run("--copy-schema").succeeded();
    pair.pgmi("verify").succeeded();
    pair.pgmi("cutover --dry-run").succeeded();
    assert_eq!(pair.target.value(LIMIT), "-1");
    pair.source.sql("ALTER DATABASE postgres CONNECTION LIMIT 70");
    pair.target.sql("ALTER DATABASE postgres CONNECTION LIMIT 60");
    pair.pgmi("cutover --fence").failed(&["ALTER DATABASE postgres CONNECTION LIMIT 70;"]);
    pair.target.sql("ALTER DATABASE postgres CONNECTION LIMIT -1");
    pair.pgmi("cutover --fence").succeeded();
    assert_eq!(pair.target.value(LIMIT), "70");
}

#[test]
fn another_databases_role_may_have_a_name_in_another_encoding() {
    let pair =
        Pair::streaming(&format!("{TABLE}; CREATE ROLE readers; GRANT SELECT ON t TO readers"));
    let others = [&pair.source_server, &pair.target_server].map(|server| {
        Db::create(server, "latin", "ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    });
    for other in &others {
        other
            .sql("CREATE ROLE rené LOGIN ROLE readers; ALTER ROLE rené SET app.greeting = 'ça va'");
    }
    pair.catch_up();
    let cutover = pair.pgmi("cutover --fence --reverse");
    // The harness could not read this name when it cleans the servers.
    others.iter().for_each(|other| other.sql("DROP ROLE rené"));
    cutover.succeeded();
}
