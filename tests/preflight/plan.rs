//! The plan that `check` prints. The benchmark judges its forecast.

use crate::support::*;

#[test]
fn the_plan_has_the_sizes_the_needs_and_a_time_and_runs_no_code_of_the_users() {
    let pair = Pair::new(
        "CREATE SEQUENCE calls; CREATE DOMAIN counted AS int CHECK (nextval('calls') > 0);
         CREATE TABLE big (id int PRIMARY KEY, n counted, name regclass, v text) PARTITION BY RANGE (id);
         CREATE TABLE big_1 PARTITION OF big DEFAULT; CREATE TABLE small (n int); CREATE TABLE empty ()",
    );
    pair.source.sql(
        "INSERT INTO big SELECT g, g, 'big', md5(g::text) FROM generate_series(1, 50000) g;
         INSERT INTO small SELECT generate_series(1, 1000); ANALYZE small",
    );
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    let size: f64 =
        pair.source.value("SELECT pg_relation_size('big_1') / 1048576.0").parse().unwrap();
    let output =
        pair.pgmi("check --publication pub --copy-jobs 2 --max-rate 100k").succeeded().says(&[
            "to copy      3 table(s), about 51,000 rows",
            &format!("largest      public.big: about 50,000 rows, {size:.2} MiB\n"),
            "public.small: about 1,000 rows",
            "source's WAL",
            "for a round trip",
            "with 2 copy job(s)",
            "on the target with the indexes",
            "seconds; the longest step is --max-rate",
            "pgmi timed both links",
        ]);
    let range = output.stdout.split_once("  time ").unwrap().1;
    let [low, high] =
        [0, 2].map(|at| range.split_whitespace().nth(at).unwrap().parse::<f64>().unwrap());
    assert!((low..high).contains(&(size * 10.24)) && high <= 3.0 * low, "{range}");
    assert_eq!(pair.target.value("SELECT is_called FROM calls"), "f");
    assert_eq!(pair.target.count("pg_class WHERE relname LIKE 'pgmi%'"), 0);

    pair.run("").succeeded();
    pair.pgmi("check --publication pub").succeeded().says(&["plan: no table has to be copied"]);
}

#[test]
fn a_role_that_may_not_make_a_trial_still_gets_the_sizes() {
    let mut pair = Pair::new("CREATE TABLE t (n int)");
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.publish();
    pair.target.sql("CREATE ROLE mover LOGIN; REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC");
    pair.target.use_role("mover");
    pair.pgmi("check --publication pub")
        .says(&["1 table(s), about 1 rows", "unknown, since a trial failed"]);
}
