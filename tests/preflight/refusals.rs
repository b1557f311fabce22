//! `check` and `run` refuse the targets that cannot keep the promise, and each printed fix runs.

use crate::support::*;

const CHECK: &str = "check --publication pub";

/// Both commands refuse before a row is written, and no longer do once the printed fix has run.
#[track_caller]
fn assert_refused_until_fixed(pair: &Pair, words: &str, fixed: &Db) {
    let fix = pair.pgmi(CHECK).failed(&[words]).fix_of(words);
    assert_eq!(pair.run("").failed(&[words]).fix_of(words), fix);
    assert_eq!(pair.target.count("t"), 0);
    fixed.sql(&fix);
    pair.pgmi(CHECK).succeeded();
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn partitions_whose_keys_do_not_tell_them_apart_are_refused_through_their_root() {
    let pair = Pair::new(
        "CREATE TABLE t (year int, id int) PARTITION BY LIST (year);
         CREATE TABLE t1 PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN (2020);
         CREATE TABLE t2 PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN (2021); ALTER TABLE t REPLICA IDENTITY FULL",
    );
    pair.source.sql("INSERT INTO t VALUES (2020, 7), (2021, 7)");
    pair.publish_as("FOR TABLE t WITH (publish_via_partition_root)");
    assert_refused_until_fixed(&pair, "another partition's row", &pair.source);
    pair.target.sql("TRUNCATE t1");
    pair.source.sql("DELETE FROM t WHERE year = 2020");
    pair.run("").succeeded();
    assert_eq!(pair.target.rows("TABLE t"), ["2021|7"]);
}

#[test]
fn a_table_that_becomes_unlogged_is_refused_and_then_compared() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY)");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.publish();
    pair.run("").succeeded();
    pair.target.sql("ALTER TABLE t SET UNLOGGED; TRUNCATE t");
    assert_refused_until_fixed(&pair, "UNLOGGED", &pair.target);
}

#[test]
fn an_unlogged_table_or_partition_is_refused() {
    for target in [
        "CREATE UNLOGGED TABLE t (id int PRIMARY KEY)",
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE UNLOGGED TABLE \"T 1\" PARTITION OF t DEFAULT",
    ] {
        let pair = Pair::new("");
        pair.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
        pair.target.sql(target);
        pair.publish();
        assert_refused_until_fixed(&pair, "UNLOGGED", &pair.target);
    }
}

#[test]
fn a_generated_column_that_replaces_the_sources_value_is_refused() {
    let generated = "CREATE TABLE t (a int PRIMARY KEY, b int GENERATED ALWAYS AS (a + 2) STORED)";
    let partitioned = generated.replace("TABLE t", "TABLE root")
        + " PARTITION BY LIST (a); CREATE TABLE t PARTITION OF root DEFAULT";
    let mut targets = vec![generated.to_owned(), partitioned];
    if pgmi_harness::Install::for_target().unwrap().major >= 18 {
        targets.push(generated.replace("STORED", "VIRTUAL"));
    }
    for target in targets {
        let pair = Pair::new("");
        pair.source.sql("CREATE TABLE t (a int PRIMARY KEY, b int); INSERT INTO t VALUES (1, 50)");
        pair.target.sql(&target);
        pair.publish();
        assert_refused_until_fixed(&pair, "generated column", &pair.target);
    }
}

#[test]
fn a_column_that_both_sides_generate_is_refused_only_if_they_differ() {
    if !needs_plugin() {
        return;
    }
    let table = "CREATE TABLE t (a int, b int GENERATED ALWAYS AS (a + 2) STORED PRIMARY KEY)";
    let pair = Pair::new(table);
    // From 18 on, the source itself would refuse to update such a table, and check would warn of that.
    pair.publish_as("FOR TABLE t WITH (publish = 'insert')");
    assert!(!pair.pgmi(CHECK).succeeded().mentions("generated"));
    pair.target.sql(&format!("DROP TABLE t; {}", table.replace('2', "3")));
    assert_refused_until_fixed(&pair, "generated column", &pair.target);
}

#[test]
fn foreign_partitions_are_refused() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY, v text)");
    pair.target.sql(&format!(
        "CREATE SCHEMA shard; CREATE TABLE shard.t0 (id int PRIMARY KEY, v text); CREATE EXTENSION postgres_fdw;
         CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}', dbname 'postgres', batch_size '1000');
         CREATE USER MAPPING FOR postgres SERVER s OPTIONS (user 'postgres'); CREATE TABLE t (id int, v text) PARTITION BY RANGE (id);
         CREATE FOREIGN TABLE t0 PARTITION OF t DEFAULT SERVER s OPTIONS (schema_name 'shard');
         CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (-9) TO (0)",
        pair.target_server.port
    ));
    pair.publish();
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.pgmi(CHECK).failed(&["foreign partitions, such as public.t0"]);
    pair.run("").failed(&["foreign partitions, such as public.t0"]);
    assert_eq!(pair.target.count("t"), 0);
}

#[test]
fn the_fixes_for_a_missing_schema_and_for_a_partitions_columns_run() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE SCHEMA \"My app\"; CREATE TABLE \"My app\".a (id int PRIMARY KEY); CREATE TABLE leaf (id int PRIMARY KEY, n int, added text);
         CREATE TYPE tone AS ENUM ('lo'); CREATE TABLE typed (v tone); CREATE TABLE shadowed (n int)",
    );
    pair.target.sql(
        "CREATE TABLE root (id int PRIMARY KEY, n text, extra int NOT NULL) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF root DEFAULT;
         CREATE VIEW shadowed AS SELECT 1 AS n",
    );
    pair.publish();
    let check = pair
        .pgmi(CHECK)
        .failed(&["fix: create it, or add --copy-schema", "another object has its name"]);
    pair.target.sql(&(check.fix_of("no table \"My app\".a") + &check.fix_of("no column added")));
    pair.source.sql("DROP TABLE typed, shadowed");
    let check = pair.pgmi(CHECK).exited(1);
    pair.target
        .sql(&(check.fix_of("NOT NULL with no default") + &check.fix_of("values are converted")));
    let check = pair.pgmi(CHECK).succeeded();
    assert!(!check.mentions("NOT NULL with no default") && !check.mentions("values are converted"));
}

#[test]
fn no_copy_refuses_a_slot_that_was_read_and_warns_of_one_that_was_advanced() {
    let version = if *VIA == Via::Plugin { "format_version" } else { "proto_version" };
    let get = format!(
        "SELECT count(*) FROM pg_logical_slot_get_binary_changes('s', NULL, NULL, 'publication_names', 'pub', '{version}', '1')"
    );
    for (usage, is_used, code) in [
        (get.as_str(), true, 1),
        ("SELECT pg_replication_slot_advance('s', pg_current_wal_lsn())", true, 0),
        ("", false, 0),
    ] {
        let pair = Pair::streaming("CREATE TABLE t (n int)");
        pair.source.each(&format!(
            "INSERT INTO t SELECT generate_series(1, 9)\n{usage}\nINSERT INTO t VALUES (2)"
        ));
        let is_warned = |output: Output| {
            output.mentions("already have been read") || output.mentions("already been read")
        };
        assert_eq!(is_warned(pair.pgmi(&format!("{CHECK} --no-copy")).exited(code)), is_used);
        assert_eq!(is_warned(pair.run("--no-copy").exited(code)), is_used);
        pair.run("--no-copy --adopt-slot").succeeded();
        assert!(!is_warned(pair.catch_up()));
    }
}
