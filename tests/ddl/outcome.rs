//! `--ddl`: a statement has the source's outcome, also where its text alone would give another, or none.

use crate::ddl::capture::{following, skip_of};
use crate::ddl::replay::{ALL, FLAGS, USERS, assert_arrive};
use crate::support::*;

#[test]
fn the_clock_the_login_and_the_settings_of_the_session_are_the_sources() {
    assert_arrive(ALL, &[
        &format!("{USERS}; GRANT ALL ON SCHEMA public TO app; CREATE TABLE ev (at timestamptz) PARTITION BY RANGE (at)"),
        "CREATE VIEW early AS SELECT id FROM users WHERE now() < 'now'::timestamptz;
         CREATE TABLE dated (at timestamptz DEFAULT 'now' CHECK (at >= 'now')); CREATE INDEX ON dated (at) WHERE at > 'now';
         ALTER TABLE users ADD seen timestamptz DEFAULT 'now'; CREATE DOMAIN since AS timestamptz DEFAULT 'now' CHECK (VALUE >= 'now')",
        "CREATE TABLE ev_1 PARTITION OF ev FOR VALUES FROM (now()) TO (now() + interval '1 day'); INSERT INTO ev VALUES (now())",
        "CREATE TABLE ev_2 (LIKE ev); INSERT INTO ev_2 VALUES (now() + interval '2 days');
         ALTER TABLE ev ATTACH PARTITION ev_2 FOR VALUES FROM (now() + interval '2 days') TO (MAXVALUE)",
        "SET SESSION AUTHORIZATION app; SET work_mem = '77MB'; CREATE TABLE own (who name DEFAULT SESSION_USER);
         CREATE POLICY mine ON own TO reader, SESSION_USER USING (who = SESSION_USER); ALTER TABLE own OWNER TO SESSION_USER;
         CREATE FUNCTION f() RETURNS int SET work_mem FROM CURRENT RETURN 1",
        "SET app.tenant = '7'; SET app.region = 'eu'; CREATE FUNCTION region() RETURNS text STABLE RETURN current_setting('app.region');
         ALTER TABLE users ADD tenant int NOT NULL DEFAULT current_setting('app.tenant')::int, ADD region text DEFAULT region()",
    ]);
}

#[test]
fn lasting_objects_follow_when_they_were_made_with_temporary_ones() {
    assert_arrive(ALL, &[
        &format!("{USERS}; GRANT ALL ON SCHEMA public TO app; ALTER TABLE users OWNER TO app"),
        "CREATE TEMP TABLE staged (id serial PRIMARY KEY, v text NOT NULL CHECK (v <> '')); COMMENT ON COLUMN staged.v IS 'kept';
         CREATE TABLE kept (LIKE staged INCLUDING ALL); INSERT INTO kept (v) VALUES ('a'); DROP TABLE staged CASCADE;
         CREATE TEMP TABLE users (id int); CREATE TABLE hidden (LIKE users);
         CREATE TEMP TABLE basket (price int); CREATE FUNCTION total() RETURNS int8 LANGUAGE sql AS 'SELECT sum(price) FROM basket'",
        "CREATE TEMP TABLE basket (price int); CREATE OR REPLACE FUNCTION total() RETURNS int8 LANGUAGE sql AS 'SELECT max(price) FROM basket';
         CREATE DOMAIN baskets AS basket[]; CREATE FUNCTION weigh(baskets) RETURNS int RETURN 1; DROP FUNCTION weigh; DROP TABLE basket CASCADE",
        "SET ROLE app; CREATE TEMP TABLE extra AS SELECT 5 AS n;
         CREATE FUNCTION pg_temp.digits(text) RETURNS int LANGUAGE sql AS 'SELECT substr($1, 2)::int + (SELECT coalesce(sum(n), 0) FROM extra)';
         ALTER TABLE users ALTER name TYPE int USING pg_temp.digits(name)",
    ]);
}

#[test]
fn what_the_text_leaves_open_is_taken_from_the_sources_definitions() {
    assert_arrive(ALL, &[
        "CREATE TABLE part (id int PRIMARY KEY); CREATE TABLE bolt (length int) INHERITS (part); ALTER TABLE part ADD price int;
         CREATE SEQUENCE invoices; SELECT setval('invoices', 5000); CREATE TABLE counted (id int GENERATED ALWAYS AS IDENTITY);
         INSERT INTO counted SELECT FROM generate_series(1, 50)",
        "CREATE VIEW offer (id, mm, cents) AS SELECT bolt.* FROM bolt, part",
        "CREATE TABLE archive WITH (toast.autovacuum_enabled = false) AS SELECT 'x'::text AS body",
        "ALTER SEQUENCE invoices MINVALUE 1000 START 1000; ALTER TABLE counted ALTER id SET MINVALUE 20 SET START 20",
        "CREATE TABLE ev (n int) PARTITION BY LIST (n); CREATE TABLE ev_1 PARTITION OF ev DEFAULT; ALTER TABLE ev DETACH PARTITION ev_1; DROP TABLE ev_1",
        "CREATE FOREIGN DATA WRAPPER none; CREATE SERVER far FOREIGN DATA WRAPPER none; CREATE FOREIGN TABLE ev_2 PARTITION OF ev DEFAULT SERVER far; DROP TABLE ev",
        "CREATE TABLE account (id int); CREATE TABLE history (old account); DROP TABLE account, history",
        "CREATE AGGREGATE tally(*) (sfunc = int8inc, stype = int8, initcond = 0); DROP AGGREGATE tally(*);
         COMMENT ON TABLE part IS E'x'\n-- note\n'\\';y'; CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1 end; END",
        "SELECT lo_create(4242); GRANT SELECT ON LARGE OBJECT 4242 TO PUBLIC; SELECT lo_unlink(4242)",
    ]);
}

#[test]
fn each_statement_runs_once_wherever_it_is_nested() {
    assert_arrive(ALL, &[
        "CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE TABLE c (n int); GRANT SELECT, INSERT ON a, b, c TO app; CREATE SEQUENCE tries;
         CREATE FUNCTION make(name text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE format('CREATE TABLE %I (); DROP TABLE %1$I', name); END $$;
         CREATE FUNCTION grow() RETURNS void LANGUAGE sql AS 'ALTER TABLE a ADD x int; INSERT INTO b VALUES (1); ALTER TABLE b ADD y int'",
        "DO $$ BEGIN EXECUTE 'REVOKE ALL ON a FROM app; SELECT make(''one''); REVOKE ALL ON b FROM app'; END $$",
        "DO $$ BEGIN LOOP BEGIN
             EXECUTE 'ALTER TABLE c ADD p int; SELECT 1 / (nextval(''tries'') - 1); ALTER TABLE c ADD q int; ALTER TABLE c DROP p'; EXIT;
         EXCEPTION WHEN division_by_zero THEN END; END LOOP; END $$; DROP SEQUENCE tries",
        "SELECT grow()",
    ]);
}

#[test]
fn a_statement_comes_before_those_that_the_users_event_trigger_runs_for_it() {
    let pair = following("");
    pair.source.sql(
        "CREATE FUNCTION again() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN CREATE TABLE t (note text); INSERT INTO t VALUES (''gone''); END';
         CREATE EVENT TRIGGER again ON sql_drop EXECUTE PROCEDURE again()",
    );
    pair.source.sql("DROP TABLE t");
    pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows("SELECT note FROM t"), ["gone"]);
    assert_eq!(pair.source.count("pgmi_ddl.running"), 0);
}

#[test]
fn what_the_target_has_or_lacks_on_purpose_stays_so() {
    let pair = following("CREATE ROLE app");
    pair.source.sql("ALTER TABLE t ADD a int DEFAULT 1, ADD b int; CREATE INDEX by_a ON t (a); GRANT SELECT, DELETE ON t TO app");
    pair.run(FLAGS).succeeded();
    pair.target.sql(
        "DROP INDEX by_a; CREATE INDEX own ON t (b); ALTER TABLE t ALTER a SET DEFAULT 2, ADD own int NOT NULL DEFAULT 0, SET (fillfactor = 50);
         REVOKE DELETE ON t FROM app; GRANT TRIGGER ON t TO app",
    );
    pair.source.each("ALTER TABLE t ADD c int\nALTER TABLE t RENAME b TO d\nGRANT INSERT ON t TO app\nREVOKE SELECT ON t FROM app\nALTER TABLE t RENAME TO u");
    pair.run(FLAGS).succeeded();
    let facts = "SELECT (SELECT string_agg(indexname, ' ' ORDER BY indexname) FROM pg_indexes WHERE tablename = 'u'), reloptions, relacl[2],
        (SELECT string_agg(pg_get_expr(adbin, adrelid), ' ' ORDER BY adnum) FROM pg_attrdef WHERE adrelid = c.oid) FROM pg_class c WHERE relname = 'u'";
    assert_eq!(pair.target.value(facts), "own t_pkey|{fillfactor=50}|app=at/postgres|2 0");
}

#[test]
fn an_object_of_the_target_that_has_the_name_of_a_new_one_is_a_stop() {
    let pair = following("");
    pair.target.sql("CREATE INDEX taken ON t (id DESC)");
    pair.source.sql("CREATE UNIQUE INDEX IF NOT EXISTS taken ON t (id); ALTER TABLE t ADD n int");
    let stop = pair
        .run(FLAGS)
        .failed(&["afterwards the target has another definition of index public.taken"]);
    pair.pgmi(skip_of(&stop)).succeeded();
    pair.run(FLAGS).succeeded();
    assert_eq!(
        pair.target.value("SELECT indisunique FROM pg_index WHERE indexrelid = 'taken'::regclass"),
        "f"
    );
}

#[test]
fn ddl_in_a_schema_that_the_target_was_never_given_is_left_out() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY)");
    pair.source.sql("CREATE SCHEMA billing");
    pair.publish_as("FOR TABLE t");
    pair.run("--ddl").succeeded();
    pair.source.each(
        "CREATE TYPE billing.state AS ENUM ('open')\nSET search_path = billing, public; CREATE TABLE invoices (s state); CREATE INDEX ON invoices (s)\n\
         DROP TYPE billing.state CASCADE\nALTER SCHEMA billing RENAME TO sales\nDROP SCHEMA sales CASCADE\nINSERT INTO t VALUES (1)",
    );
    pair.run("").succeeded().says(&["in schema billing, which the target does not have"]);
    assert_eq!(
        (pair.target.count("t"), pair.target.count("pg_class WHERE relname = 'invoices'")),
        (1, 0)
    );
}

#[test]
fn a_table_that_is_made_like_one_in_its_copy_gets_all_its_indexes() {
    let pair = Pair::new(GATE);
    pair.source.sql("CREATE TABLE big (id int PRIMARY KEY, v text); CREATE INDEX ON big (v); INSERT INTO big SELECT g, 'x' FROM generate_series(1, 99) g");
    pair.target.sql("CREATE TABLE big (id int NOT NULL CONSTRAINT gate CHECK (gate()), v text)");
    pair.publish_as(ALL);
    let gate = pair.target.close_gate();
    let client = pair.spawn(FLAGS);
    pair.target.wait_at_gate();
    pair.source.sql("CREATE TABLE next (LIKE big INCLUDING ALL); INSERT INTO next VALUES (1)");
    pair.target.wait_for("EXISTS (SELECT FROM next)");
    let parts = "SELECT indexdef FROM pg_indexes WHERE tablename = 'next' UNION SELECT conname FROM pg_constraint WHERE conrelid = 'next'::regclass AND contype <> 'n' ORDER BY 1";
    assert_eq!(pair.target.rows(parts), pair.source.rows(parts));
    drop((gate, client));
}

#[test]
fn the_capture_waits_for_no_lock_that_the_statement_does_not_need() {
    let pair = following("CREATE ROLE app");
    pair.source.sql("CREATE VIEW v AS TABLE t");
    let holder = pair.source.open("BEGIN; LOCK t");
    pair.source.sql("ALTER VIEW v OWNER TO app");
    drop(holder);
    pair.run(FLAGS).succeeded();
    assert_eq!(
        pair.target.value("SELECT relowner::regrole FROM pg_class WHERE relname = 'v'"),
        "app"
    );
}

#[test]
fn a_value_that_names_an_index_which_waits_for_its_rows_stops_no_copy() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, own regclass); INSERT INTO t VALUES (1, 't_pkey')",
    );
    pair.publish_as(ALL);
    pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows("TABLE t"), ["1|t_pkey"]);
}

#[test]
fn a_change_to_a_type_or_a_domain_stops_no_copy() {
    for change in [
        "ALTER TYPE address ADD ATTRIBUTE city text",
        "UPDATE member SET fee = 0 WHERE fee < 0; ALTER DOMAIN amount ADD CHECK (VALUE >= 0)",
    ] {
        let pair = Pair::new(GATE);
        let table = "CREATE TYPE address AS (street text); CREATE DOMAIN amount AS int; CREATE DOMAIN price AS amount;
            CREATE TABLE member (id int PRIMARY KEY, contact address, fee price, pad text";
        pair.source.sql(&format!(
            "{table}); INSERT INTO member SELECT g, ROW('main')::address, g % 999 - 1, repeat(md5(g::text), 20) FROM generate_series(1, 30000) g"
        ));
        pair.target.sql(&format!("{table} CHECK (id < 20000 OR gate()))"));
        pair.publish_as(ALL);
        let gate = pair.target.close_gate();
        let mut client = pair.spawn(FLAGS);
        pair.target.wait_at_gate();
        pair.source.sql(change);
        drop(gate);
        client.wait_for_log("copied public.member");
        pair.settle_or_exit(&mut client);
        pair.assert_equal();
    }
}

#[test]
fn the_tables_that_pg_repack_works_with_are_left_out() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE SCHEMA repack");
    pair.publish_as(ALL);
    pair.run("--copy-schema").succeeded();
    pair.source.sql("CREATE TABLE repack.log_16400 (id int8); CREATE TABLE repack.table_16400 AS SELECT 1 AS id; INSERT INTO t VALUES (1)");
    assert!(!pair.run("").succeeded().mentions("repack"));
    assert_eq!(
        (pair.target.count("t"), pair.target.count("pg_tables WHERE schemaname = 'repack'")),
        (1, 0)
    );
}

/// Early minor releases of 11 to 13 enable it, whatever the parent's state.
#[test]
fn the_trigger_of_a_new_partition_fires_as_on_the_source() {
    let pair = following("");
    if !pair.needs(11) {
        return;
    }
    pair.source.each(
        "CREATE TABLE ev (n int) PARTITION BY LIST (n)
         CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'
         CREATE TRIGGER resting AFTER INSERT ON ev FOR EACH ROW EXECUTE PROCEDURE pass()
         ALTER TABLE ev DISABLE TRIGGER resting
         CREATE TABLE ev_1 PARTITION OF ev FOR VALUES IN (1)
         CREATE TABLE ev_2 (n int)
         ALTER TABLE ev ATTACH PARTITION ev_2 FOR VALUES IN (2)",
    );
    pair.run(FLAGS).succeeded();
    let states = "SELECT tgrelid::regclass::text, tgenabled FROM pg_trigger WHERE tgname = 'resting' ORDER BY 1";
    assert_eq!(pair.target.rows(states).len(), 3);
    assert_eq!(pair.target.rows(states), pair.source.rows(states));
    pair.pgmi("verify").succeeded().says(&["the schemas are equal"]);
}
