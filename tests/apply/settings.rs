//! The user's code sees the server's own settings, and neither values nor pgmi's SQL depend on them.

use crate::support::*;

/// An inlined function that names another without its schema, as earthdistance's do.
const NEEDS_PATH: &str = "CREATE FUNCTION inner_one(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN $1; END';
    CREATE FUNCTION outer_one(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT inner_one($1)';
    CREATE TABLE t (id int PRIMARY KEY, r regclass); CREATE INDEX by_function ON t (outer_one(id))";

/// Raises an error from any operator or function that pgmi names without its schema.
const HOSTILE_SCHEMA: &str = r#"CREATE SCHEMA evil;
DO $$ DECLARE
    kinds text[] := '{int2,int4,int8,oid,text,name,varchar,bool,tid,pg_lsn,float8,numeric,interval,timestamptz,regtype,regclass,bpchar[],positive}';
    body text := 'LANGUAGE plpgsql IMMUTABLE AS ''BEGIN RAISE EXCEPTION ''''hijacked''''; END''';
    a text; b text; op text; f record;
BEGIN
    FOREACH a IN ARRAY kinds LOOP FOREACH b IN ARRAY kinds LOOP
        EXECUTE format('CREATE FUNCTION evil.fail(%s, %s) RETURNS bool %s', a, b, body);
        FOREACH op IN ARRAY '{=,<>,<,>,<=,>=,+,*,||,~~}'::text[] LOOP
            EXECUTE format('CREATE OPERATOR evil.%s (FUNCTION = evil.fail, LEFTARG = %s, RIGHTARG = %s)', op, a, b);
        END LOOP;
    END LOOP; END LOOP;
    FOREACH a IN ARRAY kinds || '{int4[],oid[],text[],bytea}' LOOP
        FOREACH op IN ARRAY '{unnest,pg_typeof,num_nulls,json_agg,sum,md5,cardinality,pg_blocking_pids}'::text[] LOOP
            EXECUTE format('CREATE FUNCTION evil.%s(%s) RETURNS int %s', op, a, body);
        END LOOP;
        FOREACH op IN ARRAY '{format,left,array_to_string,convert_to}'::text[] LOOP
            EXECUTE format('CREATE FUNCTION evil.%s(text, %s) RETURNS int %s', op, a, body);
        END LOOP;
    END LOOP;
    EXECUTE format('CREATE FUNCTION evil.array_to_string(oid[], text) RETURNS text %s', body);
    EXECUTE format('CREATE FUNCTION evil.set_config(text, text, bool) RETURNS text %s', body);
END $$;
CREATE DOMAIN evil.text AS bool; CREATE DOMAIN evil.int8 AS bool; CREATE TABLE evil.pg_class (); CREATE TABLE evil.pg_locks ()"#;

#[test]
fn checks_defaults_generated_columns_and_triggers_see_the_targets_own_settings() {
    let pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY, at timestamptz, day date); CREATE TABLE as_text (LIKE t INCLUDING ALL, x xml)",
    );
    pair.target.sql(
        "ALTER DATABASE postgres SET TimeZone = 'Europe/Berlin'; ALTER DATABASE postgres SET DateStyle = 'German';
         CREATE FUNCTION zone(int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$BEGIN RETURN current_setting('TimeZone'); END$$;
         CREATE TABLE seen (what text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO seen VALUES (NEW.at); RETURN NULL; END$$;
         CREATE CONSTRAINT TRIGGER note AFTER UPDATE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
         ALTER TABLE t ENABLE REPLICA TRIGGER note",
    );
    let insert = |ids: &str| {
        for table in ["t", "as_text"] {
            pair.source.sql(&format!(
                "INSERT INTO {table} SELECT g, '2030-03-01 23:30+00', '2030-03-02' FROM generate_series({ids}) g"
            ));
        }
    };
    for table in ["t", "as_text"] {
        pair.target.sql(&format!(
            "ALTER TABLE {table} ADD CHECK (day = at::date), ADD arrived text DEFAULT current_setting('TimeZone'),
             ADD computed text GENERATED ALWAYS AS (zone(id)) STORED"
        ));
    }
    insert("1, 20");
    pair.publish();
    pair.run("").succeeded();
    for ids in ["21, 21", "22, 20000"] {
        insert(ids);
        pair.run("").succeeded();
    }
    pair.source.sql("UPDATE t SET id = 0 WHERE id = 1");
    pair.run("").succeeded();
    assert_eq!(
        pair.target
            .rows("SELECT arrived, computed FROM t UNION SELECT arrived, computed FROM as_text"),
        ["Europe/Berlin|Europe/Berlin"]
    );
    assert_eq!(pair.target.rows("TABLE seen"), ["02.03.2030 00:30:00 CET"]);
    pair.assert_equal();
    pair.pgmi("verify").succeeded();
}

#[test]
fn text_forms_are_read_the_same_under_any_settings_of_the_target() {
    let columns = "id int PRIMARY KEY, x xml, a text[], i interval, d date, p point";
    let pair = Pair::new(&format!(
        "CREATE TABLE t ({columns}); CREATE TABLE whole (p point); ALTER TABLE whole REPLICA IDENTITY FULL"
    ));
    pair.source.sql("CREATE TABLE converted (id int PRIMARY KEY, at timestamp)");
    pair.target.sql("CREATE TABLE converted (id int PRIMARY KEY, at timestamptz); CREATE TABLE plain (id int PRIMARY KEY, zone text DEFAULT current_setting('TimeZone'))");
    pair.source.sql("CREATE TABLE plain (id int PRIMARY KEY)");
    for setting in [
        "xmloption = document",
        "array_nulls = off",
        "IntervalStyle = sql_standard",
        "DateStyle = 'SQL, DMY'",
        "extra_float_digits = -10",
        "TimeZone = 'Asia/Tokyo'",
    ] {
        pair.target.sql(&format!("ALTER ROLE postgres SET {setting}"));
    }
    let insert = |id: u32| {
        pair.source.sql(&format!(
            "INSERT INTO t VALUES ({id}, 'text <b/>', '{{NULL,\"NULL\"}}', '-1 day +2 hours', '0012-03-04', '(0.1234567891,0)');
             INSERT INTO converted VALUES ({id}, '2030-01-01 10:00'); INSERT INTO plain VALUES ({id})"
        ))
    };
    insert(1);
    pair.source.sql("INSERT INTO whole VALUES ('(0.1234567891,0)'), ('(0.1234567892,0)')");
    pair.publish();
    pair.run("").succeeded();
    // The conflict rolls back a change of settings in the middle of the transaction.
    pair.target.sql("INSERT INTO converted VALUES (3, '2030-01-01 10:00+09')");
    (2..5).for_each(insert);
    pair.source.sql("DELETE FROM whole WHERE p[0] = 0.1234567892");
    pair.run("--on-conflict skip").succeeded();
    assert_eq!(pair.target.count("converted WHERE at = '2030-01-01 10:00+09'"), 4);
    assert_eq!(pair.target.count("plain WHERE zone = 'Asia/Tokyo'"), 4);
    assert_eq!(pair.target.count("t WHERE a[1] IS NULL AND a[2] = 'NULL'"), 4);
    pair.source.assert_same(&pair.target, &["public.t".into(), "public.whole".into()]);
    pair.pgmi("verify").succeeded();
}

#[test]
fn a_table_whose_index_function_needs_the_search_path_is_copied_streamed_and_verified() {
    for flags in ["", "--copy-schema"] {
        let pair = Pair::new("");
        if pair.major().max(pair.target_server.install.major) >= 17 {
            return skip("from 17 on, the server builds every index under a fixed search_path");
        }
        pair.source.sql(&format!("{NEEDS_PATH}; INSERT INTO t VALUES (1, 't')"));
        pair.target.sql(if flags.is_empty() { NEEDS_PATH } else { "" });
        pair.publish();
        pair.pgmi(&format!("check --publication pub {flags}")).succeeded();
        pair.run(flags).succeeded();
        pair.source.each("INSERT INTO t VALUES (2, 't')\nUPDATE t SET id = 3 WHERE id = 1");
        pair.pgmi("verify").succeeded();
        pair.source.sql("DROP EXTENSION IF EXISTS pgmi_output");
        // A name must then still arrive with its schema.
        pair.target.sql("CREATE SCHEMA other; CREATE TABLE other.t (); ALTER DATABASE postgres SET search_path = other, public");
        pair.pgmi("resync t").succeeded();
        pair.pgmi("verify").succeeded();
        assert_eq!(
            pair.target.rows("SELECT * FROM public.t ORDER BY id"),
            ["2|public.t", "3|public.t"]
        );
        assert_eq!(pair.target.count("pg_class WHERE relname = 'by_function'"), 1);
    }
}

#[test]
fn no_search_path_reaches_pgmis_own_sql() {
    let pair = Pair::with(
        SMALL_BLOCKS,
        "CREATE DOMAIN positive AS int; CREATE TABLE t (id positive PRIMARY KEY, v varchar(9) UNIQUE, b bytea, tags text[]);
         CREATE TABLE plain (id int PRIMARY KEY, n int, s text);
         CREATE TABLE whole (n numeric, v varchar(9), r regclass); ALTER TABLE whole REPLICA IDENTITY FULL",
    );
    pair.source.sql(
        "INSERT INTO t VALUES (1, 'a', 'x', '{}'); INSERT INTO whole VALUES (1, 'a', 'pg_class')",
    );
    let filter = if pair.major() >= 15 { "WHERE (num_nulls(id) = 0)" } else { "" };
    pair.publish_as(&format!("FOR TABLE t, whole, plain {filter}"));
    pair.both(&format!("{HOSTILE_SCHEMA}; CREATE ROLE mover LOGIN SUPERUSER; ALTER ROLE mover SET search_path = evil, public, pg_catalog"));
    let mut pair = pair;
    pair.source.use_role("mover");
    pair.target.use_role("mover");
    let is_clean = |output: Output| assert!(!output.succeeded().mentions("hijacked"));
    is_clean(pair.pgmi("check --publication pub"));
    let client = pair.start("--on-conflict overwrite");
    pair.target.sql("INSERT INTO t VALUES (9, 'b')");
    let mut load = pair
        .source
        .open("BEGIN; INSERT INTO plain SELECT generate_series(1, 20000); SELECT pg_sleep(1.5)");
    pair.source.sql("INSERT INTO t VALUES (2, 'b')");
    load.sql("SELECT pg_sleep(1.5); COMMIT");
    for change in [
        "UPDATE plain SET n = 1",
        "DELETE FROM plain WHERE id % 9 = 0",
        "UPDATE t SET id = -id",
        "UPDATE whole SET n = 2",
    ] {
        pair.source.sql(change);
        pair.settle();
    }
    pair.assert_equal();
    for command in
        ["verify", "resync --all", "status", "cutover --dry-run --leave-behind unpublished"]
    {
        is_clean(pair.pgmi(command));
    }
    is_clean(client.stop());
    is_clean(pair.pgmi("drop"));
    for server in [&pair.source_server, &pair.target_server] {
        assert!(!server.log().contains("ERROR:  hijacked"), "{}", server.log());
    }
}
