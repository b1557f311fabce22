//! The differences that `verify` and `cutover` find between the schemas, and the fixes for missing columns.

use crate::support::*;

const SCHEMA: &str = "CREATE ROLE reader; CREATE TYPE tone AS ENUM ('lo', 'hi');
    CREATE TABLE t (id int PRIMARY KEY, v text DEFAULT 'a', n int, CONSTRAINT positive CHECK (n > 0)); CREATE INDEX by_n ON t (n);
    CREATE TABLE ev (id int, day int, PRIMARY KEY (id, day)) PARTITION BY LIST (day);
    CREATE TABLE ev_1 PARTITION OF ev FOR VALUES IN (1); CREATE TABLE ev_2 PARTITION OF ev FOR VALUES IN (2);
    CREATE VIEW w AS SELECT id, v FROM t WHERE n > 1; CREATE FUNCTION f(n int) RETURNS int LANGUAGE sql RETURN n;
    CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER old BEFORE INSERT ON t FOR EACH ROW EXECUTE PROCEDURE pass(); GRANT SELECT ON t TO reader;
    CREATE TRIGGER inherited AFTER INSERT ON ev FOR EACH ROW EXECUTE PROCEDURE pass();
    REVOKE CREATE ON SCHEMA public FROM PUBLIC; ALTER SCHEMA public OWNER TO postgres";

#[test]
fn each_difference_is_a_warning_with_the_statement_that_mends_it() {
    let pair = Pair::new(SCHEMA);
    pair.source.sql("INSERT INTO ev VALUES (1, 1), (2, 2)");
    pair.publish_as("FOR ALL TABLES");
    pair.run("").succeeded();
    pair.pgmi("verify").succeeded().says(&["the schemas are equal"]);
    let changes = [
        ("CREATE UNIQUE INDEX by_v ON t (v)", "lacks index public.by_v"),
        (
            "DROP INDEX by_n; CREATE INDEX by_n ON t (n DESC)",
            "another definition of index public.by_n",
        ),
        (
            "ALTER TABLE t DROP CONSTRAINT positive",
            "only the target has constraint positive on public.t",
        ),
        (
            "ALTER TABLE t ADD CONSTRAINT own FOREIGN KEY (n) REFERENCES t",
            "lacks constraint own on public.t",
        ),
        ("ALTER TABLE t ALTER v SET DEFAULT 'b'", "the DEFAULT of public.t.v"),
        ("ALTER TABLE t ALTER n SET NOT NULL", "NOT NULL on public.t.n"),
        (
            "CREATE OR REPLACE VIEW w AS SELECT id, v FROM t WHERE n > 2",
            "another definition of view public.w",
        ),
        ("CREATE MATERIALIZED VIEW m AS TABLE w WITH NO DATA", "lacks materialized view public.m"),
        (
            "CREATE OR REPLACE FUNCTION f(n int) RETURNS int LANGUAGE sql RETURN n + 1",
            "function public.f(integer)",
        ),
        (
            "CREATE FUNCTION g() RETURNS int LANGUAGE sql AS 'SELECT 1'; REVOKE ALL ON FUNCTION g FROM PUBLIC",
            "lacks function public.g()",
        ),
        ("DROP TRIGGER old ON t", "only the target has trigger old on public.t"),
        (
            "CREATE TRIGGER new AFTER DELETE ON t EXECUTE PROCEDURE pass()",
            "lacks trigger new on public.t",
        ),
        ("ALTER TABLE ev_2 DISABLE TRIGGER inherited", "state of trigger inherited on public.ev_2"),
        ("GRANT UPDATE ON t TO reader", "the grants on table public.t to reader"),
        ("GRANT SELECT (day) ON ev TO reader", "the grants on column public.ev.day to reader"),
        ("ALTER TYPE tone ADD VALUE 'mid' BEFORE 'hi'", "type public.tone"),
        ("CREATE POLICY p ON t USING (n > 0)", "lacks policy p on public.t"),
        ("COMMENT ON COLUMN t.v IS 'it''s'", "the comment on column public.t.v"),
        (
            "ALTER TABLE t SET (fillfactor = 70, toast.autovacuum_enabled = off)",
            "option toast.autovacuum_enabled of table public.t",
        ),
        (
            "ALTER TABLE t ALTER v SET STORAGE MAIN, ALTER n SET STATISTICS 5",
            "the storage of column public.t.v",
        ),
        (
            "ALTER TABLE t REPLICA IDENTITY USING INDEX t_pkey",
            "the replica identity of table public.t",
        ),
        ("CLUSTER t USING t_pkey", "the CLUSTER mark of table public.t"),
        ("ALTER TABLE ev_2 ALTER id SET DEFAULT 4", "the own DEFAULT of column public.ev_2.id"),
        ("CREATE STATISTICS joint ON v, n FROM t", "lacks statistics object public.joint"),
        (
            "CREATE TYPE pair AS (a int, b text); CREATE TYPE span AS RANGE (subtype = float8)",
            "lacks type public.span",
        ),
        (
            "CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int, initcond = 0)",
            "lacks function public.total(integer)",
        ),
        (
            "CREATE OPERATOR === (function = int4eq, leftarg = int, rightarg = int)",
            "lacks operator public.===(integer,integer)",
        ),
        (
            "CREATE OPERATOR CLASS own FOR TYPE int USING hash AS OPERATOR 1 =, FUNCTION 1 hashint4(int)",
            "lacks operator class public.own USING hash",
        ),
        (
            "CREATE CAST (tone AS int) WITH INOUT; CREATE COLLATION bytes (locale = 'C')",
            "lacks cast (public.tone AS integer)",
        ),
        (
            "CREATE TEXT SEARCH CONFIGURATION words (COPY = simple)",
            "lacks text search configuration public.words",
        ),
        (
            "CREATE FOREIGN DATA WRAPPER none; CREATE SERVER far FOREIGN DATA WRAPPER none OPTIONS (host 'a')",
            "lacks option host of server far",
        ),
        (
            "ALTER DEFAULT PRIVILEGES FOR ROLE reader REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC",
            "lacks default privileges revoke",
        ),
        ("ALTER VIEW w OWNER TO reader", "the owner of view public.w"),
        ("DROP TABLE ev_1", "only the target has partition public.ev_1, and it holds rows"),
    ];
    changes.iter().for_each(|(change, _)| pair.source.sql(change));
    let words = changes.map(|(_, words)| words);
    pair.pgmi("verify").succeeded().says(&words);
    let cutover = pair.pgmi("cutover --no-fence").failed(&words).says(&["is not complete"]);
    pair.target.sql(&cutover.fixes("target"));
    pair.pgmi("verify").succeeded().says(&["the schemas are equal"]);
    pair.assert_equal();
}

const COLUMNS: &str = "SELECT attname, attnotnull, attcollation::regcollation, attidentity, pg_get_expr(adbin, adrelid) \
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attrelid = 't'::regclass AND attnum > 0 ORDER BY 1";

#[test]
fn the_statement_for_missing_columns_gives_them_the_sources_whole_definitions() {
    let pair = Pair::streaming("CREATE TABLE t (id int PRIMARY KEY)");
    pair.source.each(
        "INSERT INTO t VALUES (1)\n\
         ALTER TABLE t ADD a text COLLATE \"C\" NOT NULL DEFAULT 'old', ADD b int, ADD c date DEFAULT current_date\n\
         ALTER TABLE t ALTER a SET DEFAULT 'new'\nUPDATE t SET b = 1\nALTER TABLE t ALTER b SET NOT NULL\nINSERT INTO t (id, b) VALUES (2, 2)",
    );
    let stop = pair.run("--no-copy").failed(&["has no column a, b, c"]);
    pair.target.sql(&stop.fixes("target"));
    pair.catch_up();
    pair.target
        .sql(stop.stderr.split_once("every row has a value: ").unwrap().1.lines().next().unwrap());
    assert_eq!(pair.target.rows(COLUMNS), pair.source.rows(COLUMNS));
    pair.assert_equal();
}

#[test]
fn the_statement_for_a_missing_table_gives_its_columns_their_whole_definitions() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE t (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, a text COLLATE \"C\" NOT NULL DEFAULT 'x')",
    );
    pair.publish();
    pair.target.sql(&pair.run("").failed(&["no table public.t"]).fixes("target"));
    assert_eq!(pair.target.rows(COLUMNS), pair.source.rows(COLUMNS));
}

#[test]
fn definitions_that_a_restore_prints_in_another_way_are_no_difference() {
    let pair = Pair::new("");
    let condition = "v IN ('a', 'b') AND n BETWEEN 1 AND 2 AND id > 0";
    pair.source.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, v varchar(9), n int, CHECK ({condition})); CREATE INDEX ON t (n) WHERE {condition};
         CREATE POLICY p ON t USING ({condition} AND n IN (SELECT n FROM t));
         CREATE VIEW w AS SELECT id, n FROM t WHERE {condition} UNION SELECT 1, NULL;
         CREATE FUNCTION f() RETURNS int8 BEGIN ATOMIC SELECT count(*) FROM t WHERE {condition}; END"
    ));
    pair.publish();
    pair.run("--copy-schema").succeeded();
    pair.pgmi("verify").succeeded().says(&["the schemas are equal"]);
}
