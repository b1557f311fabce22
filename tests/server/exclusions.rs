//! `--exclude-schema` and `--exclude-table`, under `migrate` and under `run`.

use super::rig::Servers;
use crate::support::*;

const SCHEMA: &str = "CREATE SCHEMA audit; CREATE TABLE audit.trail (id serial PRIMARY KEY); CREATE FUNCTION audit.f() RETURNS int RETURN 1;
    CREATE TABLE log_1 (id serial PRIMARY KEY); INSERT INTO log_1 VALUES (1); INSERT INTO audit.trail VALUES (1); GRANT SELECT ON log_1 TO PUBLIC;
    CREATE TABLE log_parted (n int) PARTITION BY LIST (n); CREATE TABLE piece PARTITION OF log_parted DEFAULT; INSERT INTO piece VALUES (1);
    CREATE TABLE kept (id int PRIMARY KEY, log int REFERENCES log_1); INSERT INTO kept VALUES (1, 1); COMMENT ON CONSTRAINT kept_log_fkey ON kept IS 'to a log';
    CREATE VIEW of_log AS TABLE log_1; CREATE UNLOGGED TABLE log_scratch AS SELECT 1 AS n;
    CREATE SCHEMA app; CREATE TABLE app.log_1 (id int PRIMARY KEY); INSERT INTO app.log_1 VALUES (1)";
const DDL: &str = "ALTER TABLE log_1 ADD note text; INSERT INTO log_1 VALUES (2); CREATE INDEX ON log_1 (note)
    CREATE TABLE log_2 (id serial PRIMARY KEY); INSERT INTO log_2 VALUES (1); CREATE TABLE log_3 AS SELECT 1 AS n
    CREATE TABLE audit.more (n int); INSERT INTO audit.more VALUES (1); CREATE SCHEMA audit_2; CREATE TABLE audit_2.t (n int)
    CREATE TABLE piece_2 PARTITION OF log_parted FOR VALUES IN (2); INSERT INTO log_parted VALUES (2); CREATE INDEX ON piece_2 (n)
    CREATE VIEW of_log_2 AS TABLE log_2; COMMENT ON VIEW of_log_2 IS 'left out'; ALTER TABLE kept ADD FOREIGN KEY (id) REFERENCES log_2
    CREATE TABLE later (id int PRIMARY KEY REFERENCES log_2); INSERT INTO later VALUES (1); DROP TABLE log_3; INSERT INTO app.log_1 VALUES (2)";
const FLAGS: &str = "--exclude-schema AUDIT* --exclude-table log_*";
const RELATIONS: &str = "SELECT oid::regclass::text COLLATE \"C\" FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'S') AND oid >= 16384 \
    AND relnamespace::regnamespace::text !~ 'pgmi' UNION ALL SELECT nspname FROM pg_namespace WHERE nspname ~ 'audit' ORDER BY 1";

/// The target has a table of its own with an excluded name, and a sequence.
fn servers() -> Servers {
    let servers = Servers::new("");
    servers.pair.source.sql(SCHEMA);
    servers
        .pair
        .target
        .sql("CREATE TABLE log_1 (id serial, own text); INSERT INTO log_1 (own) VALUES ('mine')");
    servers
}

fn assert_only_the_rest_has_moved(servers: &Servers) {
    let Pair { source, target, .. } = &servers.pair;
    assert_eq!(target.rows(RELATIONS), ["app.log_1", "kept", "later", "log_1", "log_1_id_seq"]);
    assert_eq!(target.rows("SELECT *, nextval('log_1_id_seq') FROM log_1"), ["1|mine|2"]);
    source.assert_same(target, &["app.log_1", "public.kept", "public.later"].map(String::from));
}

#[test]
fn migrate_leaves_them_out_of_the_rows_the_schema_ddl_the_comparison_and_the_cutover() {
    let servers = servers();
    servers.pgmi(&format!("migrate --until now {FLAGS}")).succeeded().says(&[
        "schema audit",
        "view public.of_log",
        "foreign key kept_log_fkey on public.kept",
    ]);
    servers.pair.source.each(DDL);
    assert_eq!(servers.pair.source.rows("SELECT prrelid::regclass FROM pg_publication_rel WHERE prrelid::regclass::text !~ 'pgmi' ORDER BY prrelid"), ["kept", "app.log_1", "later"]);
    servers.pgmi("migrate --until now").succeeded();
    servers.pgmi("verify").succeeded().says(&["the schemas are equal"]);
    servers.pgmi("cutover --fence --reverse").succeeded();
    assert_only_the_rest_has_moved(&servers);
    servers.pgmi("rollback").succeeded();
    assert_eq!(servers.pair.source.count("log_1"), 2);
}

#[test]
fn run_leaves_them_out_although_the_publication_has_them() {
    let servers = servers();
    let pair = &servers.pair;
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi(&format!("check --publication pub --copy-schema {FLAGS} --exclude-table typo"))
        .succeeded()
        .says(&["left out: table public.piece", "--exclude-table typo matches nothing"]);
    pair.run(&format!("--copy-schema --ddl {FLAGS}")).succeeded();
    pair.source.each(DDL);
    pair.run("").succeeded();
    pair.pgmi("verify").succeeded().says(&["the schemas are equal"]);
    pair.pgmi("cutover --fence").succeeded();
    assert_only_the_rest_has_moved(&servers);
}

#[test]
fn a_table_that_is_excluded_later_gets_no_more_rows_and_is_copied_again_once_it_is_not() {
    let pair =
        Pair::streaming("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)");
    pair.source.sql("INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)");
    pair.run("").succeeded();
    pair.source.sql("INSERT INTO a VALUES (2); INSERT INTO b VALUES (2)");
    pair.run("--exclude-table b").succeeded();
    assert_eq!([pair.target.count("a"), pair.target.count("b")], [2, 1]);
    pair.run("--exclude-table none").succeeded();
    pair.assert_equal();
}
