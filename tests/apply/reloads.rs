//! A table that one transaction truncates and loads gets its indexes after its rows.

use crate::copy::copy_indexes::{EVERY_KIND, REBUILT, indexes_since, newest_oid, schema};
use crate::support::*;

const RELOAD: &str =
    "TRUNCATE t; INSERT INTO t SELECT g, g, g, 'new' FROM generate_series(1, 20000) g";

fn with_target(statements: &str) -> Pair {
    let pair = Pair::streaming(
        "CREATE TABLE t (n int NOT NULL, a int NOT NULL, b int NOT NULL, h text); INSERT INTO t VALUES (0, 0, 0)",
    );
    pair.source.sql("ALTER TABLE t REPLICA IDENTITY FULL");
    pair.target.each(statements);
    pair
}

#[test]
fn indexes_keep_every_property_and_are_there_for_the_updates_that_follow() {
    let pair = with_target(&format!("{EVERY_KIND}\nDROP TABLE child; DROP INDEX referenced"));
    let (before, oid) = (schema(&pair), newest_oid(&pair));
    pair.source.sql(&format!("{RELOAD}; UPDATE t SET h = 'newer' WHERE n < 100"));
    pair.catch_up();
    assert_eq!(schema(&pair), before);
    assert_eq!(indexes_since(&pair, &oid), REBUILT);
    pair.assert_equal();
}

#[test]
fn a_kill_or_a_rollback_in_the_middle_leaves_the_old_rows_and_indexes() {
    let pair = with_target(&format!(
        "{GATE}; ALTER TABLE t ADD PRIMARY KEY (n), ADD CHECK (n <> 19000 OR public.gate())"
    ));
    let (before, oid, gate) = (schema(&pair), newest_oid(&pair), pair.target.close_gate());
    pair.source.sql(RELOAD);
    let client = pair.start("--no-copy");
    pair.target.wait_at_gate();
    drop((client, gate));
    assert_eq!(
        (pair.target.count("t"), schema(&pair), indexes_since(&pair, &oid).len()),
        (1, before.clone(), 0)
    );

    let client = pair.start("--no-copy");
    pair.settle();
    let mut session = pair.source.open("BEGIN; TRUNCATE t; INSERT INTO t SELECT g, 0, 0, md5(g::text) FROM generate_series(1, 150000) g");
    pair.target.wait_for("EXISTS (SELECT FROM pg_locks WHERE relation = 't'::regclass AND mode = 'AccessExclusiveLock')");
    // A reader does not wait for the source's transaction.
    assert_eq!(pair.target.count("t"), 20_000);
    session.sql("ROLLBACK");
    pair.settle();
    assert_eq!((schema(&pair), client.metric("early_rollbacks_total")), (before, 1.0));
    pair.assert_equal();
}

#[test]
fn a_row_that_breaks_a_unique_index_is_named_or_resolved() {
    let pair = with_target("ALTER TABLE t ADD PRIMARY KEY (n), ADD UNIQUE (a)");
    let before = schema(&pair);
    pair.source.sql(&format!("{RELOAD}; INSERT INTO t VALUES (-1, 5, 0)"));
    pair.run("--no-copy").failed(&["(-1,5,0,)", "23505"]);
    assert_eq!((pair.target.count("t"), schema(&pair)), (1, before.clone()));
    pair.run("--no-copy --on-conflict skip").succeeded().says(&["1 conflicts resolved"]);
    assert_eq!((pair.target.count("t"), schema(&pair)), (20_000, before));
}

#[test]
fn a_role_that_does_not_own_the_table_loads_it_with_its_indexes() {
    let mut pair = with_target("ALTER TABLE t ADD PRIMARY KEY (n)");
    if pair.target_server.install.major < 15 {
        return skip("it needs a target on PostgreSQL 15");
    }
    pair.target.sql(
        "CREATE ROLE loader LOGIN; GRANT ALL ON t TO loader; GRANT CREATE ON DATABASE postgres TO loader;
         GRANT SET ON PARAMETER session_replication_role TO loader",
    );
    pair.target.use_role("loader");
    let oid = newest_oid(&pair);
    pair.source.sql(RELOAD);
    pair.catch_up();
    assert!(indexes_since(&pair, &oid).is_empty());
    pair.assert_equal();
}
