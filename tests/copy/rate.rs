//! `--max-rate`. A busy machine can only make these slower, so just the lower limit of each time is judged here.

use std::time::Instant;

use crate::support::*;

const RATE: f64 = (2 << 20) as f64;

#[test]
fn copies_and_comparisons_keep_to_the_rate_over_all_jobs() {
    let pair = Pair::new(
        "CREATE TABLE parts (n int PRIMARY KEY, v text) PARTITION BY RANGE (n);
         CREATE TABLE few PARTITION OF parts FOR VALUES FROM (0) TO (1000); CREATE TABLE most PARTITION OF parts DEFAULT;
         CREATE TABLE twins (n int, v text); CREATE TABLE empty (n int)",
    );
    pair.source.sql(
        "INSERT INTO parts SELECT g, repeat('x', 400) FROM generate_series(1, 6000) g;
         INSERT INTO twins SELECT g % 100, repeat('x', 400) FROM generate_series(1, 4500) g",
    );
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    let bytes: f64 = pair.source.value("SELECT sum(pg_relation_size(name)) FROM unnest('{few,most,twins}'::regclass[]) AS name").parse().unwrap();
    let is_paced = |arguments: &str| {
        let began = Instant::now();
        pair.pgmi(arguments).succeeded();
        assert!(
            began.elapsed().as_secs_f64() > 0.85 * bytes / RATE,
            "{arguments} took {:?}",
            began.elapsed()
        );
    };
    is_paced("run --publication pub --until now --copy-jobs 3 --max-rate 2M");
    pair.assert_equal();
    is_paced("verify --jobs 3");

    // The ranges of blocks have to add up, also for identical rows that lie in several.
    pair.target.sql(
        "UPDATE parts SET v = '' WHERE n IN (5, 5999); DELETE FROM twins WHERE ctid IN (SELECT ctid FROM twins WHERE n = 7 LIMIT 2)",
    );
    let report = pair
        .pgmi("verify --json --max-rate 8M")
        .exited(1)
        .stdout
        .split_whitespace()
        .collect::<String>();
    assert!(
        report.contains(r#""missing":0,"extra":0,"different":2"#)
            && report.contains(r#""missing":2,"extra":0,"different":0"#),
        "{report}"
    );
    pair.pgmi("verify --repair --max-rate 8M").succeeded();
    pair.assert_equal();
}

#[test]
fn a_table_that_is_copied_in_one_piece_keeps_to_it_too() {
    let pair = Pair::new("CREATE TABLE t (n int, v text)");
    pair.target.sql(
        "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TRIGGER pass BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION pass(); ALTER TABLE t ENABLE REPLICA TRIGGER pass",
    );
    pair.source.sql("INSERT INTO t SELECT g, repeat('x', 1000) FROM generate_series(1, 26000) g");
    pair.publish();
    let began = Instant::now();
    pair.run("--max-rate 8M").succeeded();
    // The last batch, of up to 8 MB, is not waited for.
    assert!(began.elapsed().as_secs_f64() > 2.0, "{:?}", began.elapsed());
    pair.assert_equal();
}
