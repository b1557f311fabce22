//! A server of three databases with every kind of data, there and back in the README's commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pgmi_harness::{Cluster, connect};

use super::rig::Servers;
use crate::support::*;

pub const DATABASES: [&str; 3] = ["shop", "files", "postgres"];

pub fn three_databases(old_settings: &str, new_settings: &str) -> Servers {
    with_three_databases(Servers::with(old_settings, new_settings, ""))
}

pub fn with_three_databases(servers: Servers) -> Servers {
    servers.pair.source.each(
        "CREATE ROLE readers; CREATE ROLE shop LOGIN PASSWORD 'invented'; COMMENT ON ROLE shop IS 'the application'
         CREATE ROLE analyst LOGIN IN ROLE readers CONNECTION LIMIT 5 VALID UNTIL '2040-01-01 00:00+00'; ALTER ROLE analyst SET work_mem = '33MB'
         CREATE DATABASE shop OWNER shop CONNECTION LIMIT 70
         CREATE DATABASE files ENCODING 'LATIN1' TEMPLATE template0
         ALTER DATABASE shop SET TimeZone = 'Asia/Tokyo'; ALTER ROLE analyst IN DATABASE shop SET search_path = reports, public
         REVOKE CONNECT ON DATABASE files FROM PUBLIC; GRANT CONNECT ON DATABASE files TO readers; COMMENT ON DATABASE files IS 'documents'
         CREATE TABLE events (id bigserial PRIMARY KEY, at timestamptz DEFAULT now())",
    );
    servers.old("shop").sql(
        "SET ROLE shop; CREATE SCHEMA reports; CREATE TABLE orders (id serial PRIMARY KEY, total numeric); INSERT INTO orders (total) SELECT generate_series(1, 3000);
         CREATE TABLE tally (name text, n int); INSERT INTO tally VALUES ('visits', 0);
         CREATE UNLOGGED TABLE carts (id serial PRIMARY KEY, order_id int REFERENCES orders, items int CHECK (items >= 0)); INSERT INTO carts (order_id, items) SELECT g, 0 FROM generate_series(1, 500) g;
         CREATE TABLE visits (day int, n int) PARTITION BY LIST (day); CREATE TABLE visits_first PARTITION OF visits FOR VALUES IN (0);
         CREATE MATERIALIZED VIEW reports.takings AS SELECT count(*) > 0 AS any_order FROM orders; GRANT SELECT ON orders TO readers",
    );
    servers.old("files").sql(
        "CREATE TABLE docs (id serial PRIMARY KEY, body oid, title text); INSERT INTO docs (body, title) SELECT lo_from_bytea(0, int4send(g)), 'é' || g FROM generate_series(1, 300) g;
         SELECT lo_from_bytea(777, 'shared'); ALTER LARGE OBJECT 777 OWNER TO shop; GRANT SELECT ON LARGE OBJECT 777 TO readers; COMMENT ON LARGE OBJECT 777 IS 'logo'",
    );
    servers
}

/// Each returns the id of a row that it has added to the table that follows it.
const WRITES: [(&str, &str, &str); 3] = [
    (
        "shop",
        "UPDATE tally SET n = n + 1; UPDATE carts SET items = items + 1 WHERE id = (SELECT (random() * 500)::int); INSERT INTO visits VALUES (0, 0);
         UPDATE visits SET n = 1 WHERE n = 0; INSERT INTO orders (total) VALUES (1) RETURNING id",
        "orders",
    ),
    (
        "files",
        "SELECT lo_put(body, 0, int4send((random() * 1e6)::int)) FROM docs ORDER BY id LIMIT 1; SELECT lo_unlink(body) FROM docs WHERE id = (SELECT max(id) - 9 FROM docs) AND body IN (SELECT oid FROM pg_largeobject_metadata);
         INSERT INTO docs (body) VALUES (lo_from_bytea(0, 'new')) RETURNING id",
        "docs",
    ),
    ("postgres", "INSERT INTO events DEFAULT VALUES RETURNING id", "events"),
];

/// It writes to every database of one server, and changes their schemas and the roles.
pub struct Application {
    writers: Vec<Writer>,
    is_done: Arc<AtomicBool>,
    migrations: JoinHandle<()>,
}

impl Application {
    /// `counter` numbers the migrations, which are `rest` apart. The writers rest for a twentieth of that.
    pub fn start(server: &Cluster, counter: &Arc<AtomicU64>, rest: Duration) -> Self {
        let writers = WRITES
            .iter()
            .map(|(name, statements, _)| {
                Writer::start(
                    &Db::on(server, name),
                    &format!("SELECT pg_sleep({}); {statements}", rest.as_secs_f64() / 20.0),
                )
            })
            .collect();
        let is_done = Arc::new(AtomicBool::new(false));
        let (conninfo, counter, own) = (server.conninfo("shop"), counter.clone(), is_done.clone());
        let follows_ddl = server.install.major >= 11;
        let migrations = thread::spawn(move || {
            while !own.load(Relaxed) {
                let statements = migration(counter.fetch_add(1, Relaxed), follows_ddl);
                // A crash or a fence may fail it.
                drop(connect(&conninfo).map(|mut client| client.batch_execute(&statements)));
                thread::sleep(rest);
            }
        });
        Self { writers, is_done, migrations }
    }

    pub fn stop_migrations(&self) {
        self.is_done.store(true, Relaxed);
        wait("the migrations to end", || self.migrations.is_finished());
    }

    /// Demands that the server has every row that was acknowledged, and that only a fence or a crash has failed a statement.
    #[track_caller]
    pub fn assert_all_on(self, server: &Cluster) {
        self.stop_migrations();
        for (writer, (name, _, table)) in self.writers.into_iter().zip(WRITES) {
            let errors = writer.assert_all_in(&Db::on(server, name), table);
            let is_of_publication =
                |error: &&String| error.contains("replica identity") || error.contains("deadlock");
            assert_eq!(errors.iter().find(is_of_publication), None);
        }
    }
}

/// Where pgmi does not follow DDL, only a role changes.
fn migration(number: u64, follows_ddl: bool) -> String {
    if !follows_ddl {
        return format!("ALTER ROLE shop PASSWORD 'rotated {number}'");
    }
    let n = number / 7;
    match number % 7 {
        0 => format!(
            "SET ROLE shop; CREATE TABLE notes_{n} (n int); INSERT INTO notes_{n} VALUES (1), (1); UPDATE notes_{n} SET n = 2"
        ),
        1 => format!(
            "CREATE ROLE clerk_{n} LOGIN PASSWORD 'first' IN ROLE readers; GRANT SELECT ON orders TO clerk_{n}"
        ),
        2 => format!(
            "ALTER TABLE notes_{n} ADD body text DEFAULT 'none'; DELETE FROM notes_{n} WHERE ctid = (SELECT min(ctid) FROM notes_{n})"
        ),
        3 => format!(
            "SET ROLE shop; CREATE UNLOGGED TABLE scratch_{n} AS SELECT generate_series(1, 20) AS n"
        ),
        4 => format!(
            "ALTER ROLE shop PASSWORD 'rotated {n}'; ALTER ROLE clerk_{n} NOLOGIN; REVOKE readers FROM clerk_{n}"
        ),
        5 => format!(
            "SET ROLE shop; CREATE TABLE copy_{n} AS SELECT id FROM orders LIMIT 10; UPDATE copy_{n} SET id = -id"
        ),
        _ => format!("DROP TABLE IF EXISTS notes_{0}, scratch_{0}, copy_{0}", n.wrapping_sub(1)),
    }
}

fn run_migrations(server: &Cluster, counter: &Arc<AtomicU64>) -> Application {
    let goal = counter.load(Relaxed) + 14;
    let application = Application::start(server, counter, Duration::from_millis(150));
    wait("some migrations", || counter.load(Relaxed) >= goal);
    application.stop_migrations();
    application
}

#[test]
fn a_whole_server_moves_under_writes_and_ddl() {
    let servers = three_databases("", "");
    let mut client = servers.spawn("migrate --all-databases");
    client.wait_for_log("created slot");
    let application = run_migrations(servers.both()[0], &Arc::default());
    servers.pgmi("cutover --fence").succeeded().says(&["database shop: ", "cutover complete"]);
    assert_eq!(servers.takes_writes(&DATABASES), [[false; 3], [true; 3]]);
    application.assert_all_on(servers.both()[1]);
    let log = client.wait().succeeded().says(&[
        "database files:",
        "large object(s) are copied ahead",
        "public.tally",
        "nothing more to replicate",
    ]);
    assert!(!log.mentions("something else changed"), "{}", log.stderr);
    servers.pgmi("drop").succeeded();
    servers.assert_clean(Some(0));
    servers.assert_same_dumps();

    servers.pgmi("cutover --abort").succeeded().says(&["the fence is lifted"]);
    assert_eq!(servers.takes_writes(&DATABASES), [[true; 3]; 2]);
    servers.assert_clean(None);
}

#[test]
fn a_whole_server_goes_there_and_back() {
    let servers = three_databases("", "");
    if !servers.pair.needs(14) {
        return;
    }
    let [old, new] = servers.both();
    let counter = Arc::default();
    let mut client = servers.spawn("migrate --all-databases --metrics 127.0.0.1:0");
    client.wait_for_log("database shop: streaming from");
    Db::create(old, "late", "").sql("CREATE TABLE t AS SELECT generate_series(1, 100) AS n");
    let application = run_migrations(old, &counter);
    client.wait_for_log("database late: streaming from");
    servers.pgmi("status").succeeded().says(&[
        "client        running",
        " shop (",
        " late (1 table(s)",
    ]);
    let metrics = client.http("/metrics");
    assert_eq!(
        [
            metrics.matches("# TYPE pgmi_healthy ").count(),
            metrics.matches("pgmi_healthy{slot=\"s_").count()
        ],
        [1, 4],
        "{metrics}"
    );
    servers
        .pgmi("verify")
        .succeeded()
        .says(&["4 database(s) equal, 0 different", "public.carts is not streamed"]);
    servers
        .pgmi("cutover --dry-run --reverse")
        .succeeded()
        .says(&["writes would be paused for about"]);
    servers.pgmi("cutover --fence --reverse").succeeded();
    application.assert_all_on(new);

    client.wait_for_log("keeps the old server in step");
    Db::create(new, "later", "")
        .sql("CREATE TABLE t AS SELECT lo_from_bytea(0, 'only here') AS body");
    let application = run_migrations(new, &counter);
    servers.old("shop").wait_for(&format!(
        "(SELECT max(id) FROM orders) >= {}",
        servers.new_one("shop").value("SELECT max(id) FROM orders")
    ));
    servers.pgmi("status").succeeded().says(&["the way back from a cutover"]);
    servers.pgmi("drop").failed(&["--with-reverse"]);
    servers.pgmi("rollback").succeeded().says(&["rollback complete"]);
    assert_eq!(servers.takes_writes(&["shop", "late", "later"]), [[true; 3], [false; 3]]);
    application.assert_all_on(old);
    client.wait().succeeded();
    let advice = "pgmi cutover --abort --slot s_reverse, with that server as --source";
    let dropped = servers.pgmi("drop").succeeded().stdout;
    assert_eq!(dropped.matches(advice).count(), 5, "{dropped}");
    servers.assert_clean(Some(1));
    servers.assert_same_dumps();
    let mut abort = servers.pair.command_from("release", "cutover --abort --slot s_reverse");
    abort.env("PGMI_SOURCE", &servers.pair.target.for_pgmi);
    abort.env("PGMI_TARGET", &servers.pair.source.for_pgmi);
    Process::spawn(&mut abort).wait().succeeded().says(&["the fence is lifted"]);
    assert_eq!(servers.takes_writes(&["shop", "late", "later"]), [[true; 3]; 2]);
}

#[test]
fn drop_ends_a_migrate_that_has_turned_round_and_no_other() {
    let servers = three_databases("", "");
    if !servers.pair.needs(14) {
        return;
    }
    let mut client = servers.spawn("migrate --all-databases");
    client.wait_for_log("streaming from");
    servers.pgmi("migrate --all-databases").failed(&["already running"]);
    servers.pgmi("drop").failed(&["still running"]);
    servers.pgmi("cutover --fence --reverse").succeeded();
    client.wait_for_log("keeps the old server in step");
    servers.pgmi("drop --with-reverse").succeeded();
    client.wait().succeeded();
    servers.assert_clean(Some(0));
    servers.assert_same_dumps();
}

#[test]
fn one_database_moves_under_another_name_with_the_roles_that_it_uses() {
    let mut servers = three_databases("", "");
    if !servers.pair.needs(14) {
        return;
    }
    servers.pair.source.sql("CREATE ROLE unrelated");
    servers.pair.source = servers.old("shop");
    servers.pair.target = servers.new_one("store");
    servers.pgmi("migrate --until now").succeeded().says(&["is created on the target"]);
    servers.old("shop").sql("UPDATE tally SET n = 5; UPDATE carts SET items = 3");
    servers.pgmi("resync orders").succeeded();
    servers.pgmi("status").succeeded().says(&["streaming   public.orders"]);
    servers.pgmi("cutover --fence --reverse").succeeded();
    servers.pair.target.sql("UPDATE tally SET n = 6; DELETE FROM carts WHERE id > 7");
    servers.pgmi("migrate --until now").succeeded();
    assert_eq!(
        servers.pair.source.value("SELECT (SELECT n FROM tally), count(*), sum(items) FROM carts"),
        "6|7|21"
    );
    servers.pgmi("drop --with-reverse").succeeded();
    assert_eq!(
        servers.pair.target.rows("SELECT rolname FROM pg_roles WHERE oid >= 16384 ORDER BY 1"),
        ["analyst", "readers", "shop"]
    );
    assert_eq!(servers.takes_writes(&["postgres"])[0], [true]);
    servers.assert_clean(Some(0));
}

#[test]
fn a_database_that_stops_holds_up_no_other_and_one_that_is_left_out_leaves() {
    let servers = Servers::new("CREATE DATABASE a\nCREATE DATABASE b");
    for name in ["a", "b"] {
        servers.old(name).sql("CREATE TABLE t (id int PRIMARY KEY)");
    }
    servers.catch_up("");
    servers.new_one("a").sql("INSERT INTO t VALUES (1)");
    servers.old("a").sql("INSERT INTO t VALUES (1)");
    let mut client = servers.spawn("migrate");
    client.wait_for_log("The other databases go on");
    servers.old("b").sql("INSERT INTO t VALUES (2)");
    servers.new_one("b").wait_for("EXISTS (TABLE t)");
    servers.pgmi("status --check").failed(&["database a: no client is running", "duplicate key"]);
    client.stop();
    servers.pgmi("migrate --until now").failed(&["database a: ", "duplicate key"]);

    servers.catch_up("--exclude-database A").says(&["database a is left out now"]);
    servers.pair.source.sql("DROP DATABASE b");
    servers.catch_up("").says(&["database b is gone from the source"]);
    servers.pgmi("cutover --fence").succeeded();
    assert_eq!(servers.takes_writes(&["a", "postgres"])[0], [true, false]);
    servers.pgmi("drop").succeeded();
    servers.assert_clean(Some(0));
}

#[test]
fn each_server_can_be_cleaned_alone() {
    let servers = three_databases("", "");
    servers.catch_up("");
    servers.pgmi("drop --source-only").succeeded();
    servers.pgmi("drop --target-only").succeeded();
    servers.assert_clean(None);
    assert_eq!(
        servers.old("shop").value("SELECT relreplident FROM pg_class WHERE relname = 'tally'"),
        "d"
    );
}
