//! A whole migration off a server that has no file of pgmi's, with roles that are no superusers.

use crate::support::*;

fn migrate(via: Via) {
    let mut pair = Pair::via(via, SMALL_BLOCKS, "CREATE ROLE mover LOGIN REPLICATION");
    let owned = "OWNER mover";
    (pair.source, pair.target) = (
        Db::create(&pair.source_server, "shop", owned),
        Db::create(&pair.target_server, "shop", owned),
    );
    pair.source.use_role("mover");
    // On 14, only a superuser may act as a replica.
    if pair.target_server.install.major >= 15 {
        pair.target.sql("GRANT SET ON PARAMETER session_replication_role TO mover");
        pair.target.use_role("mover");
    }
    let mut app = pair.source.open(
        "SET ROLE mover; CREATE TABLE orders (id serial PRIMARY KEY, note text); CREATE INDEX ON orders (note);
         INSERT INTO orders (note) SELECT md5(g::text) FROM generate_series(1, 60000) g;
         CREATE PUBLICATION pub FOR TABLE orders",
    );
    // A service has its main user create event triggers.
    pair.source.sql(&pair.pgmi("capture-sql").succeeded().stdout);
    let flags = "--copy-schema --ddl";
    pair.pgmi(&format!("check --publication pub {flags}")).succeeded();

    let mut killed = pair.command_from("failpoints", &format!("run --publication pub {flags}"));
    assert_eq!(
        Process::spawn(killed.env("FAILPOINTS", "after-copy-chunk=2*off->return")).wait().code,
        None
    );
    app.sql(
        "UPDATE orders SET id = -id WHERE id % 1000 = 1; DELETE FROM orders WHERE id % 1000 = 2",
    );
    let mut client = pair.start(flags);
    client.wait_for_log("resumes at");

    app.sql("BEGIN; ALTER TABLE orders ADD total numeric DEFAULT 1.5; SAVEPOINT s; UPDATE orders SET total = 2 WHERE id < 5000; COMMIT");
    app.sql("CREATE TABLE lines AS SELECT id FROM orders LIMIT 10; ALTER PUBLICATION pub ADD TABLE lines");
    pair.pgmi("verify").succeeded();
    pair.target.sql("DELETE FROM orders WHERE id = 7");
    pair.pgmi("verify").exited(1);
    pair.pgmi("verify --repair").succeeded();
    pair.pgmi("resync orders").succeeded();
    app.sql("INSERT INTO orders (note) VALUES ('last')");
    pair.pgmi("cutover --dry-run").succeeded();
    pair.pgmi("cutover --fence").succeeded();
    client.wait().succeeded();
    pair.pgmi("drop").succeeded();
    pair.assert_equal();
    assert_eq!(pair.target.value("SELECT nextval('orders_id_seq')"), "60002");
    assert_eq!(pair.source.count("pg_replication_slots"), 0);
}

#[test]
fn a_whole_migration_needs_nothing_installed() {
    migrate(Via::Pgoutput);
}

#[test]
fn a_whole_migration_goes_through_a_relay() {
    migrate(Via::Relay);
}
