//! Updates that are written as INSERT ... ON CONFLICT must do just what an UPDATE does.

use crate::support::*;

const USED: &str = "by ON CONFLICT";

/// `None` on a target with no RETURNING old.
fn pair(schema: &str) -> Option<Pair> {
    let pair = Pair::streaming(schema);
    let is_new_enough = pair.target_server.install.major >= 18;
    if !is_new_enough {
        skip("it needs a target of version 18");
    }
    is_new_enough.then_some(pair)
}

/// A busy machine can make the target look distant, and pgmi then prefers two statements.
#[track_caller]
fn run(pair: &Pair, flags: &str) -> Output {
    let arguments = format!("run --publication pub --until now --no-copy {flags}");
    let mut run = pair.command_from("failpoints", &arguments);
    Process::spawn(run.env("FAILPOINTS", "near=return").env("PGMI_LOG", "pgmi=debug")).wait()
}

/// Rows 1 to 4000 in `old`, which on the target has 40 partitions. One has its columns in another order.
fn partitioned(strategy: &str, bounds: &str) -> Option<Pair> {
    let pair = pair("CREATE TABLE old (id int PRIMARY KEY, excluded int, v text)")?;
    pair.target.sql(&format!(
        "DROP TABLE old; CREATE TABLE old (id int PRIMARY KEY, excluded int, v text) PARTITION BY {strategy} (id);
         CREATE TABLE old_0 (v text, gone int, excluded int, id int NOT NULL); ALTER TABLE old_0 DROP gone;
         DO $$ BEGIN FOR i IN 0..39 LOOP
             EXECUTE format('CREATE TABLE IF NOT EXISTS old_%s (LIKE old)', i);
             EXECUTE format('ALTER TABLE old ATTACH PARTITION old_%s FOR VALUES ', i) || {bounds};
         END LOOP; END $$"
    ));
    pair.source.sql("INSERT INTO old SELECT g, 0, 'old' FROM generate_series(1, 4000) g");
    pair.catch_up();
    Some(pair)
}

const RANGES: &str = "format('FROM (%s) TO (%s)', i * 100 + 1, i * 100 + 101)";

#[test]
fn updates_are_routed_to_their_partitions() {
    for (strategy, bounds) in
        [("RANGE", RANGES), ("HASH", "format('WITH (MODULUS 40, REMAINDER %s)', i)")]
    {
        let Some(pair) = partitioned(strategy, bounds) else { return };
        pair.source.sql("UPDATE old SET excluded = id, v = nullif(id % 3, 0) WHERE id % 10 = 0");
        let output = run(&pair, "").succeeded().says(&["400 updates and 0 inserts"]);
        assert!(!output.mentions("retrying"), "{output:?}");
        pair.assert_equal();
    }
}

#[test]
fn a_routed_update_does_not_insert_a_missing_row() {
    for (damage, missing) in [("DELETE FROM old WHERE id = 50", 1), ("DROP TABLE old_7", 10)] {
        let Some(pair) = partitioned("RANGE", RANGES) else { return };
        pair.target.sql(damage);
        let rows = pair.target.count("old");
        pair.source.sql("UPDATE old SET v = 'new' WHERE id % 10 = 0");
        let output = run(&pair, "").succeeded().says(&[USED, "found no row"]);
        assert!(!output.mentions("one transaction at a time"), "{output:?}");
        assert_eq!(pair.target.count("old"), rows);
        assert_eq!(pair.target.count("old WHERE v = 'new'"), 400 - missing);
        assert_eq!(
            pair.target.value("SELECT missing_rows FROM pgmi.subscription"),
            missing.to_string()
        );
    }
}

const FEW_CHANGES: &str =
    "UPDATE t SET v = 'new'; INSERT INTO t (id, v) VALUES (4, 'new'), (5, 'new')";

fn with_three_rows(schema: &str) -> Option<Pair> {
    let pair = pair(schema)?;
    pair.source.sql("INSERT INTO t (id, v) VALUES (1, 'old'), (2, 'old'), (3, 'old')");
    pair.catch_up();
    Some(pair)
}

#[test]
fn a_missing_row_and_a_conflict_in_one_statement_do_not_cancel_out() {
    let Some(pair) = with_three_rows("CREATE TABLE t (id int PRIMARY KEY, v text)") else { return };
    pair.target.sql("UPDATE t SET id = 5, v = 'mine' WHERE id = 2");
    pair.source.sql(FEW_CHANGES);
    let rows = || pair.target.value("SELECT string_agg(id || v, ' ' ORDER BY id) FROM t");
    run(&pair, "").failed(&["3 updates and 2 inserts", "(id)=(5)", "23505"]);
    assert_eq!(rows(), "1old 3old 5mine");
    run(&pair, "--on-conflict skip").succeeded();
    assert_eq!(rows(), "1new 3new 4new 5mine");
    assert_eq!(pair.target.value("SELECT conflicts, missing_rows FROM pgmi.subscription"), "1|1");
}

#[test]
fn it_is_not_used_where_it_would_do_more_than_an_update() {
    for (columns, on_target, is_used) in [
        ("", "", true),
        (", twice int GENERATED ALWAYS AS (2 * id) STORED", "", true),
        (", n int GENERATED ALWAYS AS IDENTITY", "", false),
        ("", "ALTER TABLE t ADD own serial", false),
        ("", "ALTER TABLE t ADD UNIQUE (id) DEFERRABLE", false),
    ] {
        let Some(pair) =
            with_three_rows(&format!("CREATE TABLE t (id int PRIMARY KEY, v text {columns})"))
        else {
            return;
        };
        pair.target.sql(on_target);
        pair.source.sql(FEW_CHANGES);
        let output = run(&pair, "").succeeded();
        assert_eq!(
            (output.mentions(USED), output.mentions("retrying")),
            (is_used, false),
            "{output:?}"
        );
        if on_target.contains("serial") {
            assert_eq!(pair.target.value("SELECT max(own) FROM t"), "5");
            pair.target.sql("ALTER TABLE t DROP own");
        }
        pair.assert_equal();
    }
}

#[test]
fn an_unchanged_toasted_value_and_a_changed_key_are_left_to_update() {
    for change in
        ["UPDATE t SET big = repeat('x', 9000) WHERE id = 1", "UPDATE t SET id = 9 WHERE id = 1"]
    {
        let schema = "CREATE TABLE t (id int PRIMARY KEY, v text, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL";
        let Some(pair) = with_three_rows(schema) else { return };
        pair.source.sql(change);
        if change.contains("big") {
            pair.catch_up();
        }
        pair.source.sql(FEW_CHANGES);
        let output = run(&pair, "").succeeded().says(&["writing"]);
        assert!(!output.mentions(USED), "{output:?}");
        pair.assert_equal();
    }
}

#[test]
fn a_key_that_the_target_drops_meanwhile_does_not_stop_the_client() {
    let Some(pair) = with_three_rows("CREATE TABLE t (id int PRIMARY KEY, v text)") else { return };
    let _client = pair.start("--no-copy");
    pair.source.sql("UPDATE t SET v = 'seen'");
    pair.settle();
    pair.target.sql("ALTER TABLE t DROP CONSTRAINT t_pkey");
    pair.source.sql(FEW_CHANGES);
    pair.settle();
    pair.assert_equal();
}
