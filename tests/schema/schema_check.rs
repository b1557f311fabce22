//! `pgmi check --copy-schema` says ready exactly when `pgmi run --copy-schema` works.

use crate::support::*;

const CHECK: &str = "check --publication pub --copy-schema";

/// The target's role is as on a managed service: it owns the database, and is no superuser.
fn managed(schema: &str) -> Option<Pair> {
    let mut pair = Pair::new("");
    if pair.target_server.install.major == 14 {
        skip("on 14, only a superuser can apply changes");
        return None;
    }
    pair.source.sql(&format!("CREATE ROLE app; CREATE ROLE reader; {schema}"));
    pair.publish_as("FOR ALL TABLES");
    pair.target.sql(
        "CREATE ROLE master LOGIN; GRANT SET ON PARAMETER session_replication_role TO master; ALTER DATABASE postgres OWNER TO master",
    );
    pair.target.use_role("master");
    Some(pair)
}

const OWNED: &str = "GRANT CREATE ON DATABASE postgres TO app; GRANT CREATE ON SCHEMA public TO app; SET ROLE app; CREATE SCHEMA shop;
    CREATE TABLE shop.t (id serial PRIMARY KEY, v text); CREATE TABLE u (id int REFERENCES shop.t); INSERT INTO shop.t (v) VALUES ('a');
    GRANT SELECT ON shop.t TO reader; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader; RESET ROLE;
    REVOKE CREATE ON SCHEMA public FROM app";

#[test]
fn run_fails_while_check_does_and_works_once_its_fixes_are_run() {
    let more = "CREATE EXTENSION postgres_fdw; CREATE EXTENSION earthdistance CASCADE; ALTER TABLE shop.t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY";
    let Some(pair) = managed(&format!("{OWNED}; {more}")) else { return };
    let mut said = String::new();
    for round in 0.. {
        let check = pair.pgmi(CHECK);
        if check.code == Some(0) {
            break;
        }
        assert!(round < 5, "{check:?}");
        if round == 0 {
            pair.run("--copy-schema")
                .failed(&["could not copy the ownership of schema shop", "CREATE ROLE app;"]);
        }
        said += &check.stdout;
        pair.target.sql(&check.fixes("target"));
    }
    for obstacle in [
        "CREATE ROLE app",
        "CREATE ROLE reader",
        "GRANT app TO master",
        "postgres_fdw",
        "BYPASSRLS",
    ] {
        assert!(said.contains(obstacle), "{obstacle} is not in {said}");
    }
    pair.run("--copy-schema").succeeded();
    pair.source.sql("INSERT INTO shop.t (v) VALUES ('b')");
    pair.pgmi("cutover --no-fence").succeeded().says(&["the schemas are equal"]);
    pair.assert_equal();
}

#[test]
fn with_no_owner_and_no_acl_the_target_needs_none_of_the_sources_roles() {
    let Some(pair) = managed(OWNED) else { return };
    pair.pgmi(CHECK).failed(&["or add --no-owner"]);
    pair.pgmi(&format!("{CHECK} --no-owner")).failed(&["or add --no-acl"]);
    pair.pgmi(&format!("{CHECK} --no-owner --no-acl")).succeeded();
    pair.run("--copy-schema --no-owner --no-acl").succeeded();
    pair.pgmi("cutover --no-fence").succeeded().says(&["the schemas are equal"]);
    assert_eq!(
        pair.target
            .value("SELECT relowner::regrole, relacl FROM pg_class WHERE oid = 'shop.t'::regclass"),
        "master|NULL"
    );
}

#[test]
fn what_run_can_do_without_is_a_warning() {
    let Some(pair) = managed(
        "CREATE TABLE t (id int PRIMARY KEY); REVOKE EXECUTE ON FUNCTION pg_sleep(float8) FROM PUBLIC;
         CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
         CREATE EVENT TRIGGER watch ON sql_drop EXECUTE PROCEDURE watch()",
    ) else {
        return;
    };
    pair.source.each(
        "SET allow_in_place_tablespaces = on\nCREATE TABLESPACE fast LOCATION ''\nCREATE INDEX by_id ON t (id) TABLESPACE fast",
    );
    let words = ["event trigger watch", "tablespace fast"];
    pair.pgmi(&format!("{CHECK} --no-owner")).succeeded().says(&words);
    pair.run("--copy-schema --no-owner").succeeded().says(&words);
    assert_eq!(pair.target.count("pg_indexes WHERE indexname = 'by_id'"), 1);
    pair.pgmi("cutover --no-fence").failed(&["the target lacks event trigger watch"]);
}

#[test]
fn a_missing_collation_and_a_schema_that_takes_no_objects_are_found_beforehand() {
    let Some(pair) = managed(
        "CREATE COLLATION pg_catalog.rare FROM \"C\"; CREATE TABLE t (v text COLLATE rare); CREATE SCHEMA theirs; CREATE TABLE theirs.u ()",
    ) else {
        return;
    };
    pair.target.sql("CREATE SCHEMA theirs");
    let flags = "--copy-schema --no-owner";
    let check = || pair.pgmi(&format!("check --publication pub {flags}"));
    pair.target.sql(
        &check()
            .failed(&["pg_catalog.rare", "install its locale", "CREATE ON SCHEMA theirs"])
            .fixes("target"),
    );
    pair.run(flags).failed(&[
        "could not create table t in schema public",
        "does not exist",
        "install its locale",
    ]);
    pair.target.sql("CREATE COLLATION pg_catalog.rare FROM \"C\"");
    check().succeeded();
    pair.run(flags).succeeded();
}

#[test]
fn a_pg_dump_that_cannot_read_the_source_fails_the_check() {
    use std::os::unix::fs::PermissionsExt;
    let pair = Pair::new("");
    pair.publish();
    let program = pair.source_server.dir().join("pg_dump");
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = --version ] && echo 'pg_dump {}.0' && exit\necho 'no such column' >&2; exit 1\n",
        pair.major()
    );
    std::fs::write(&program, script).unwrap();
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o755)).unwrap();
    Process::spawn(pair.command(CHECK).env("PATH", pair.source_server.dir()))
        .wait()
        .failed(&["no such column", "postgresql-client"]);
}

#[test]
fn locales_and_encodings_that_treat_text_differently_are_warned_of() {
    let mut pair = Pair::new("");
    pair.source = Db::create(
        &pair.source_server,
        "shop",
        "TEMPLATE template0 ENCODING 'UTF8' LOCALE 'C.utf8'",
    );
    pair.source.sql(
        "CREATE TABLE t (name text, loud text GENERATED ALWAYS AS (upper(name)) STORED) PARTITION BY RANGE (name);
         CREATE TABLE t_all PARTITION OF t DEFAULT",
    );
    pair.publish();
    let mut cases = vec![
        ("ENCODING 'UTF8' LOCALE 'C.UTF-8'", vec![]),
        ("ENCODING 'UTF8' LOCALE 'C'", vec!["upper(), lower()", "public.t.loud"]),
        ("ENCODING 'LATIN1' LOCALE 'C'", vec!["a character that it lacks"]),
    ];
    if pair.target_server.install.major >= 15 && pair.has_icu() {
        let options = "ENCODING 'UTF8' LOCALE 'C.utf8' LOCALE_PROVIDER icu ICU_LOCALE 'en'";
        cases.push((options, vec!["another order", "partition bounds of public.t"]));
    }
    for (n, (options, words)) in cases.into_iter().enumerate() {
        pair.target = Db::create(
            &pair.target_server,
            &format!("d{n}"),
            &format!("TEMPLATE template0 {options}"),
        );
        let check = pair.pgmi(CHECK).succeeded().says(&words);
        assert_eq!(check.mentions("LC_CTYPE 'C.utf8'"), !words.is_empty(), "{options}");
    }
}

#[test]
fn an_index_function_that_needs_the_databases_search_path_works_or_is_named() {
    let pair = Pair::new("");
    if pair.major() >= 17 {
        return skip("from 17 on, a source cannot have such an index");
    }
    pair.source.each(
        "CREATE SCHEMA app; ALTER DATABASE postgres SET search_path = app; SET search_path = app
         CREATE FUNCTION tidy(s text) RETURNS text IMMUTABLE RETURN lower(s)
         CREATE FUNCTION key(s text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT tidy(s)'
         CREATE TABLE t (s text); INSERT INTO t VALUES ('A'); CREATE INDEX ON t (key(s))",
    );
    pair.publish();
    if pair.target_server.install.major >= 17 {
        pair.pgmi(CHECK).failed(&["seem to need one: app.key(text)", "SET search_path"]);
        pair.source.sql("ALTER FUNCTION key SET search_path = app");
    }
    pair.pgmi(CHECK).succeeded();
    pair.run("--copy-schema").succeeded();
    pair.pgmi("cutover --no-fence").succeeded().says(&["the schemas are equal"]);
}
