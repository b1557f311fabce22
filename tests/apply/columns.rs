//! TOAST, and columns that are dropped, added, generated, very many or oddly named.

use crate::support::*;

#[test]
fn unchanged_toast_is_a_third_state_beside_value_and_null() {
    for identity in ["DEFAULT", "FULL"] {
        let pair = Pair::streaming(&format!(
            "CREATE TABLE t (id int PRIMARY KEY, hits int, doc text);
             ALTER TABLE t ALTER doc SET STORAGE EXTERNAL, REPLICA IDENTITY {identity}"
        ));
        pair.source.sql(
            "INSERT INTO t SELECT g, 0, repeat(md5(g::text), 3000) FROM generate_series(1, 3) g;
             UPDATE t SET hits = 1 WHERE id = 1; UPDATE t SET id = 22 WHERE id = 2; UPDATE t SET doc = NULL WHERE id = 3",
        );
        pair.catch_up();
        assert_eq!(
            pair.target.rows("SELECT id, hits, length(doc) FROM t ORDER BY id"),
            ["1|1|96000", "3|0|NULL", "22|0|96000"]
        );
        pair.assert_equal();
    }
}

#[test]
fn toast_arrives_in_every_form() {
    let pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY, n int, inline_compressed text, outside text, outside_compressed text, lz4 bytea, big numeric);
         ALTER TABLE t ALTER outside SET STORAGE EXTERNAL",
    );
    if pair
        .source
        .count("pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)")
        == 1
    {
        pair.source.sql("ALTER TABLE t ALTER lz4 SET COMPRESSION lz4");
    }
    let insert = |ids: &str| {
        format!(
            "INSERT INTO t SELECT g, 0, repeat('a', 5000), noise, repeat(noise, 9), convert_to(repeat(noise, 9), 'UTF8'), repeat('7', 9000)::numeric
             FROM generate_series({ids}) g, (SELECT string_agg(repeat(md5(n::text), 3), '') FROM generate_series(1, 200) n) s (noise)"
        )
    };
    pair.source.sql(&insert("1, 20"));
    pair.publish();
    pair.run("").succeeded();
    pair.source.each(&format!(
        "{}\nUPDATE t SET n = 1\nUPDATE t SET outside = reverse(outside) WHERE id % 2 = 0\nUPDATE t SET n = 2",
        insert("21, 40").replace('\n', " ")
    ));
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_toasted_key_still_names_its_row() {
    let pair = Pair::streaming(
        "CREATE TABLE t (k text PRIMARY KEY, n int); ALTER TABLE t ALTER k SET STORAGE EXTERNAL",
    );
    pair.source
        .sql("INSERT INTO t SELECT repeat(md5(g::text), 70), 0 FROM generate_series(1, 30) g");
    pair.catch_up();
    pair.source
        .each("UPDATE t SET n = 1\nUPDATE t SET n = 2 WHERE k < '8'\nDELETE FROM t WHERE k < '4'");
    assert!(!pair.catch_up().mentions("no row"));
    pair.assert_equal();
}

#[test]
fn dropped_columns_are_stepped_over() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (a text, id int PRIMARY KEY, b int8, c text); INSERT INTO t VALUES ('a', 1, 2, 'c'); ALTER TABLE t DROP a, DROP b");
    pair.target.sql("CREATE TABLE t (id int PRIMARY KEY, c text)");
    pair.publish();
    pair.run("").succeeded();
    pair.source.sql(
        "ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET c = 'd'; INSERT INTO t VALUES (2, 'e')",
    );
    pair.run("").succeeded();
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), ["1|d", "2|e"]);
}

#[test]
fn identity_values_are_kept_and_generated_columns_are_computed() {
    let pair = Pair::streaming(
        "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY (START 500) PRIMARY KEY, w int, sq int GENERATED ALWAYS AS (w * w) STORED);
         CREATE TABLE aside (k int PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, v int);
         CREATE TABLE only_id (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
         CREATE TABLE derived (w int, k int GENERATED ALWAYS AS (w + 1) STORED PRIMARY KEY)",
    );
    if pair.major() >= 18 {
        pair.source.sql("ALTER PUBLICATION pub SET (publish_generated_columns = stored)");
    } else if pair.via != Via::Plugin {
        // Before 18, pgoutput cannot send a generated key.
        pair.source.sql("ALTER TABLE derived REPLICA IDENTITY FULL");
    }
    pair.source.each(
        "INSERT INTO t (w) VALUES (2), (3)
         UPDATE t SET w = 4 WHERE id = 500
         UPDATE t SET id = DEFAULT WHERE id = 501
         INSERT INTO aside (k) SELECT generate_series(1, 600); INSERT INTO only_id DEFAULT VALUES; INSERT INTO derived SELECT generate_series(1, 600)
         UPDATE aside SET v = 1; UPDATE aside SET n = DEFAULT WHERE k < 50; UPDATE only_id SET id = DEFAULT
         UPDATE derived SET w = -w WHERE w < 40; DELETE FROM derived WHERE w > 500",
    );
    assert!(!pair.catch_up().mentions("no row"));
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY id"), ["500|4|16", "502|3|9"]);
    pair.assert_equal();
}

#[test]
fn virtual_columns_are_left_to_the_target_and_work_in_filters() {
    let pair = Pair::new("");
    if !pair.needs(18) {
        return;
    }
    pair.both("CREATE TABLE t (w int, twice int GENERATED ALWAYS AS (w * 2) VIRTUAL)");
    pair.publish_as("FOR TABLE t WHERE (twice > 4) WITH (publish = 'insert')");
    pair.source.sql("INSERT INTO t VALUES (1), (3)");
    pair.run("").succeeded();
    pair.source.sql("INSERT INTO t VALUES (2), (4)");
    pair.run("").succeeded();
    assert_eq!(pair.target.rows("SELECT * FROM t ORDER BY w"), ["3|6", "4|8"]);
}

#[test]
fn tables_of_no_columns_and_of_1600_columns_arrive() {
    let list = |item: &dyn Fn(usize) -> String| (1..1600).map(item).collect::<Vec<_>>().join(", ");
    let pair = Pair::new(&format!(
        "CREATE TABLE none (); CREATE TABLE wide (id int PRIMARY KEY, {})",
        list(&|n| format!("c{n} int2"))
    ));
    let fill = |ids: &str| {
        let values = list(&|n| format!("nullif((g * {n}) % 7, 0)"));
        pair.source.sql(&format!(
            "INSERT INTO none SELECT FROM generate_series({ids}); INSERT INTO wide SELECT g, {values} FROM generate_series({ids}) g"
        ));
    };
    fill("1, 40");
    pair.publish();
    pair.run("").succeeded();
    fill("41, 80");
    pair.source.each(
        "UPDATE wide SET c1599 = 9
         ALTER TABLE wide REPLICA IDENTITY FULL; ALTER TABLE none REPLICA IDENTITY FULL
         UPDATE wide SET c1 = 8 WHERE id = 3; DELETE FROM wide WHERE id = 4; DELETE FROM none WHERE ctid = '(0,1)'",
    );
    pair.run("").succeeded();
    assert_eq!(pair.target.count("none"), 79);
    pair.assert_equal();
    pair.pgmi("verify").succeeded();
}

#[test]
fn any_identifier_works_in_copy_stream_verify_and_resync() {
    let table = r#""Eu.West"."a""b, c'; --\""#;
    let pair = Pair::new("");
    pair.source.sql(&format!(
        r#"CREATE SCHEMA "Eu.West"; CREATE TABLE {table} ("order" int PRIMARY KEY, "Ünï $1 %s" text, U&"x\000Ay" int, t int, s int);
           CREATE PUBLICATION "It's,Mine" FOR TABLE {table}; INSERT INTO {table} VALUES (1, 'q', 2)"#
    ));
    let run = |publication: &str| {
        Process::spawn(pair.command("run --copy-schema --until now --publication").arg(publication))
            .wait()
    };
    run("It's").failed(&["no publication"]);
    run(r#""It's,Mine""#).succeeded();
    pair.source.sql(&format!(
        r#"INSERT INTO {table} VALUES (2, 'r', 3), (3, 's', 4); UPDATE {table} SET "order" = 5 WHERE "order" = 1;
           DELETE FROM {table} WHERE "order" = 2; INSERT INTO {table} SELECT generate_series(100, 999); UPDATE {table} SET s = 1"#
    ));
    run("It's,Mine").succeeded();
    assert_eq!(
        pair.target.rows(&format!("SELECT * FROM {table} ORDER BY 1 LIMIT 2")),
        ["3|s|4|NULL|1", "5|q|2|NULL|1"]
    );
    pair.pgmi("verify").succeeded();
    pair.target.sql(&format!("DELETE FROM {table}"));
    Process::spawn(pair.command("resync").arg(table)).wait().succeeded();
    pair.assert_equal();
}
