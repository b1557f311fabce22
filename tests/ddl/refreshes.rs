//! Materialized views on a replica.

use crate::ddl::replay::FLAGS;
use crate::support::*;

const VIEWS: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
    CREATE FUNCTION read_later() RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT n FROM public.total); END';
    CREATE MATERIALIZED VIEW copied AS SELECT read_later() AS n WITH NO DATA; CREATE MATERIALIZED VIEW never AS TABLE t WITH NO DATA;
    CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n FROM t; CREATE UNIQUE INDEX ON total (n); REFRESH MATERIALIZED VIEW copied";
const FILLED: &str = "SELECT matviewname FROM pg_matviews WHERE ispopulated ORDER BY 1";

#[test]
fn views_are_filled_after_the_first_copy_and_follow_the_sources_refreshes() {
    let pair = Pair::new("");
    pair.source.sql(VIEWS);
    pair.publish_as("FOR ALL TABLES");
    pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows(FILLED), ["copied", "total"]);
    assert_eq!(pair.target.value("TABLE copied"), "1");
    pair.source.each(
        "INSERT INTO t VALUES (2)\nREFRESH MATERIALIZED VIEW CONCURRENTLY total\nALTER MATERIALIZED VIEW total RENAME TO sum\n\
         CREATE MATERIALIZED VIEW late AS TABLE t\nREFRESH MATERIALIZED VIEW never; REFRESH MATERIALIZED VIEW never WITH NO DATA",
    );
    let output = pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows(FILLED), ["copied", "late", "sum"], "{output:?}");
    assert_eq!(
        pair.target.value("SELECT (TABLE sum), (TABLE copied), count(*) FROM late"),
        "2|1|2"
    );
    assert!(!pair.run(FLAGS).succeeded().mentions("refreshed"));
}

#[test]
fn a_slow_refresh_holds_up_neither_rows_nor_ddl_and_outlasts_a_kill() {
    let pair = Pair::new(GATE);
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); CREATE MATERIALIZED VIEW m AS SELECT id FROM t WHERE public.gate()");
    pair.publish_as("FOR ALL TABLES");
    pair.run(FLAGS).succeeded();
    let gate = pair.target.close_gate();
    let client = pair.start(FLAGS);
    pair.source.sql("REFRESH MATERIALIZED VIEW m");
    for change in [
        "INSERT INTO t VALUES (2)",
        "ALTER TABLE t ADD n int",
        "TRUNCATE t; INSERT INTO t VALUES (3)",
    ] {
        pair.target.wait_at_gate();
        pair.source.sql(change);
        pair.settle();
    }
    drop((client, gate));
    pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows("TABLE m"), ["3"]);
}

#[test]
fn a_refresh_that_fails_is_a_warning() {
    let pair = Pair::new("");
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); CREATE MATERIALIZED VIEW m AS SELECT 1 / id AS n FROM t; INSERT INTO t VALUES (0)");
    pair.publish_as("FOR ALL TABLES");
    pair.run("--copy-schema").succeeded().says(&["cannot refresh public.m", "division by zero"]);
    assert_eq!(pair.target.count("t"), 2);
}
