//! `check` and `run` name the targets that cannot keep the promise, and each printed fix runs.

use crate::support::*;

const CHECK: &str = "check --publication pub";

/// Both commands warn, and no longer do once the printed fix has run.
#[track_caller]
fn assert_warned_until_fixed(pair: &Pair, words: &str) {
    let fix = pair.pgmi(CHECK).succeeded().says(&[words]).fix_of(words);
    assert_eq!(pair.run("").succeeded().fix_of(words), fix);
    pair.target.sql(&fix);
    assert!(
        !pair.pgmi(CHECK).succeeded().mentions(words) && !pair.run("").succeeded().mentions(words)
    );
}

#[test]
fn an_unlogged_table_or_partition_is_named() {
    for target in [
        "CREATE UNLOGGED TABLE t (id int PRIMARY KEY)",
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE UNLOGGED TABLE \"T 1\" PARTITION OF t DEFAULT",
    ] {
        let pair = Pair::new("");
        pair.source.sql("CREATE TABLE t (id int PRIMARY KEY)");
        pair.target.sql(target);
        pair.publish();
        assert_warned_until_fixed(&pair, "UNLOGGED");
    }
}

#[test]
fn a_generated_column_that_replaces_the_sources_value_is_named() {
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
        assert_warned_until_fixed(&pair, "generated column");
        pair.pgmi("resync t").succeeded();
        pair.assert_equal();
    }
}

#[test]
fn a_column_that_both_sides_generate_is_named_only_if_they_differ() {
    if !needs_plugin() {
        return;
    }
    let table = "CREATE TABLE t (a int, b int GENERATED ALWAYS AS (a + 2) STORED PRIMARY KEY)";
    let pair = Pair::new(table);
    pair.publish();
    assert!(!pair.pgmi(CHECK).succeeded().mentions("generated"));
    pair.target.sql(&format!("DROP TABLE t; {}", table.replace('2', "3")));
    assert_warned_until_fixed(&pair, "generated column");
}

#[test]
fn foreign_partitions_are_named_and_rule_out_apply_jobs() {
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
    let check = pair.pgmi(CHECK).succeeded().says(&["foreign partitions, such as public.t0"]);
    pair.target.sql(&check.fix_of("no index"));
    pair.pgmi(&format!("{CHECK} --apply-jobs 2")).failed(&["--apply-jobs 2 cannot work"]);
    pair.run("").succeeded().says(&["foreign partitions, such as public.t0"]);
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 9000)");
    pair.run("--apply-jobs 2").succeeded().says(&["going on with one job"]);
    pair.assert_equal();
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
    assert!(!pair.pgmi(CHECK).succeeded().mentions("leaf"));
}

#[test]
fn no_copy_warns_of_a_slot_that_was_read_or_advanced_and_not_of_a_new_one() {
    let version = if *VIA == Via::Plugin { "format_version" } else { "proto_version" };
    let get = format!(
        "SELECT count(*) FROM pg_logical_slot_get_binary_changes('s', NULL, NULL, 'publication_names', 'pub', '{version}', '1')"
    );
    for (usage, is_used) in [
        (get.as_str(), true),
        ("SELECT pg_replication_slot_advance('s', pg_current_wal_lsn())", true),
        ("", false),
    ] {
        let pair = Pair::streaming("CREATE TABLE t (n int)");
        pair.source.each(&format!(
            "INSERT INTO t SELECT generate_series(1, 9)\n{usage}\nINSERT INTO t VALUES (2)"
        ));
        let is_warned = |output: Output| {
            output.mentions("already have been read") || output.mentions("already been read")
        };
        assert_eq!(is_warned(pair.pgmi(&format!("{CHECK} --no-copy")).succeeded()), is_used);
        assert_eq!(is_warned(pair.catch_up()), is_used);
        assert!(!is_warned(pair.catch_up()));
    }
}
