//! `--map`: other names on the target.

use pgmi_harness::Role;
use serde_json::{Value, json};

use crate::support::*;

const SHOP: &str = "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE customers (id serial PRIMARY KEY, name text UNIQUE, m mood DEFAULT 'ok');
    CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE, CHECK (id > 0));
    CREATE INDEX ON orders (customer) WHERE customer > 0; CREATE SEQUENCE tickets;
    CREATE TABLE events (day int, PRIMARY KEY (day)) PARTITION BY LIST (day); CREATE TABLE events_0 PARTITION OF events DEFAULT;
    CREATE INDEX ON events ((day + 1)); CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM orders";

fn sell(name: &str, count: u32) -> String {
    format!(
        "WITH new AS (INSERT INTO customers (name) SELECT '{name}' || nextval('tickets') FROM generate_series(1, {count}) RETURNING id)
         INSERT INTO orders (customer) TABLE new"
    )
}

#[track_caller]
fn assert_mapped(pair: &Pair, schema: &str) {
    for table in ["customers", "orders"] {
        assert_eq!(
            pair.source.rows(&format!("TABLE {table} ORDER BY 1")),
            pair.target.rows(&format!("TABLE {schema}.{table} ORDER BY 1"))
        );
    }
}

#[test]
fn two_sources_with_the_same_names_move_into_two_schemas_and_one_comes_back() {
    let mut pair = Pair::new("");
    let second = start_cluster(Role::Source, "");
    let sources = [("eu", pair.source.clone(), 700), ("us", Db::on(&second, "postgres"), 30)];
    let mut clients = Vec::new();
    for (schema, source, count) in &sources {
        pair.source = source.clone();
        source.sql(&format!("{SHOP}; {}", sell(schema, *count)));
        pair.target.sql(&format!("CREATE SCHEMA {schema}; SET search_path = {schema}; {SHOP}"));
        pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
        pair.pgmi(&format!("check --publication pub --slot {schema} --map public={schema}"))
            .succeeded();
        clients.push(pair.start(&format!("--slot {schema} --map public={schema}")));
    }
    for ((schema, source, count), client) in sources.iter().zip(clients) {
        pair.source = source.clone();
        source.sql(&format!(
            "{}; DELETE FROM customers WHERE id = 2; UPDATE customers SET name = 'x' WHERE id = 3",
            sell(schema, 5)
        ));
        pair.pgmi(&format!("resync --slot {schema} orders")).succeeded();
        pair.target.sql(&format!("UPDATE {schema}.customers SET name = 'wrong' WHERE id = 1"));
        pair.pgmi(&format!("verify --slot {schema} --repair"))
            .succeeded()
            .says(&["1 repaired", "the schemas are equal"]);
        let status: Value = serde_json::from_str(
            &pair.pgmi(&format!("status --json --slot {schema}")).succeeded().stdout,
        )
        .unwrap();
        let table = &status["tables"][0];
        assert_eq!(
            (&table["mapped_to"], &table["note"]),
            (&json!({ "schema": schema, "name": "customers" }), &Value::Null)
        );

        let reverse = if *schema == "us" { "--reverse" } else { "" };
        pair.pgmi(&format!("cutover --fence --slot {schema} {reverse}")).succeeded();
        client.wait().succeeded();
        assert_mapped(&pair, schema);
        pair.target.sql(&format!("SET search_path = {schema}; {}", sell(schema, 1)));
        let last = count + 6;
        assert_eq!(
            pair.target.value(&format!("SET search_path = {schema}; SELECT id, name, (TABLE totals) FROM customers ORDER BY id DESC LIMIT 1")),
            format!("{last}|{schema}{last}|{}", count + 4)
        );
    }
    pair.swapped("us_reverse", "cutover --fence").wait().succeeded();
    assert_mapped(&pair, "us");
    assert_eq!(
        pair.source.value("SELECT nextval('customers_id_seq'), nextval('tickets')"),
        "37|37"
    );
}

#[test]
fn a_table_can_have_a_name_of_its_own_and_the_map_is_remembered() {
    let pair =
        Pair::new("CREATE TABLE a (id serial PRIMARY KEY); CREATE TABLE b (id serial PRIMARY KEY)");
    pair.source.sql("CREATE TABLE \"c=1\" (id int PRIMARY KEY); INSERT INTO a VALUES (1); INSERT INTO b VALUES (2); INSERT INTO \"c=1\" VALUES (3)");
    pair.publish_as("FOR ALL TABLES");
    let map = r#"--map public.a=public.b --map public.b=public.a --map public."c=1"="X'"."y;""#;
    let refused = pair
        .run(map)
        .failed(&[r#"the target has no table "X'"."y;""#, "an existing table with --map"]);
    pair.target.sql(&refused.fixes("target"));
    pair.run(map).succeeded();
    pair.source.sql(
        "TRUNCATE a; INSERT INTO a VALUES (4); UPDATE b SET id = 5; SELECT setval('a_id_seq', 40)",
    );
    assert!(!pair.run("").succeeded().mentions("warning"));
    assert_eq!(pair.target.value(r#"SELECT (TABLE b), (TABLE a), (TABLE "X'"."y;")"#), "4|5|3");
    pair.pgmi("status").succeeded().says(&["public.a as public.b"]);

    pair.run("--map public.a=public.b --map public.b=public.a")
        .failed(&["its rows are in", "leave out --map"]);
    pair.run("--ddl").failed(&["--ddl cannot be combined with --map"]);
    pair.target.sql("ALTER TABLE \"X'\".\"y;\" SET SCHEMA public; ALTER TABLE \"y;\" RENAME TO c");
    pair.pgmi("verify").failed(&["its rows are in the target's public.c"]);
    pair.run("--map public.a=public.b --map public.b=public.a --map public.\"c=1\"=public.c")
        .succeeded();

    pair.source.sql("ALTER TABLE a ADD CHECK (id > 0); CREATE UNIQUE INDEX ON b ((id + 1)); ALTER TABLE \"c=1\" ALTER id SET DEFAULT 7");
    pair.target.sql("CREATE INDEX extra ON c (id)");
    let refused = pair.pgmi("cutover --fence").failed(&["the schemas differ in 4 place(s)"]);
    for words in ["CHECK", "unique index", "DEFAULT", "only the target"] {
        pair.target.sql(&refused.fix_of(words));
    }
    pair.pgmi("cutover --fence").succeeded();
    assert_eq!(pair.target.value("SELECT nextval('b_id_seq'), nextval('a_id_seq')"), "41|1");
}

#[test]
fn a_map_that_cannot_work_is_refused_before_anything_is_made() {
    let pair = Pair::new(
        "CREATE SCHEMA x; CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE x.t (id int PRIMARY KEY)",
    );
    pair.publish_as("FOR ALL TABLES");
    for (flags, words) in [
        ("--map public=x", "both public.t and x.t would go to the target's x.t"),
        ("--map pubic=y", "--map pubic=y matches no published table"),
        ("--map x.u=x.v", "matches no published table"),
        ("--map x=y --map x=z", "map the same name"),
        ("--map x=y --copy-schema", "scratch database"),
        ("--map x=y --ddl", "run each migration on the target"),
    ] {
        pair.run(flags).failed(&[words]);
        pair.pgmi(&format!("check --publication pub {flags}")).failed(&[words]);
    }
    pair.run("--map x.t=y").exited(2).says(&["SCHEMA.TABLE=SCHEMA.TABLE"]);
    assert_eq!(
        (
            pair.source.count("pg_replication_slots"),
            pair.target.count("pg_namespace WHERE nspname = 'pgmi'")
        ),
        (0, 0)
    );
}

#[test]
fn a_table_that_is_published_later_is_mapped_too_or_stops_the_run_if_its_name_is_taken() {
    let pair = Pair::new("CREATE SCHEMA x");
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY)");
    pair.target.sql("CREATE TABLE x.t (id int PRIMARY KEY); CREATE TABLE x.u (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)");
    pair.publish_as("FOR ALL TABLES");
    let mut client = pair.start("--map public=x");
    pair.source.sql("CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)");
    client.wait_for_log("copied public.u");
    assert_eq!((pair.target.count("x.u"), pair.target.count("u")), (1, 0));
    pair.source.sql("CREATE TABLE x.u (id int PRIMARY KEY); INSERT INTO x.u VALUES (2)");
    client.wait().failed(&["both public.u and x.u"]);
    pair.run("--map public=x --map x=public").succeeded();
    assert_eq!(pair.target.value("SELECT (TABLE x.u), (TABLE u)"), "1|2");
}
