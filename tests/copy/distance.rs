//! A first copy over a long link: how many jobs it takes, and what it does in few round trips.

use std::time::Duration;

use crate::support::*;

const ROUND_TRIP: Duration = Duration::from_millis(10);

fn small_tables(count: u32) -> String {
    format!(
        "DO $$ BEGIN FOR i IN 1..{count} LOOP EXECUTE format('
            CREATE TABLE t%s (id serial PRIMARY KEY, n int CHECK (n > 0)); INSERT INTO t%1$s (n) SELECT generate_series(1, 20);
            ALTER SEQUENCE t%1$s_id_seq INCREMENT %1$s; CREATE VIEW v%1$s AS SELECT n + %1$s AS é FROM t%1$s;
            CREATE FUNCTION f%1$s() RETURNS int LANGUAGE sql AS ''SELECT %1$s''', i);
         END LOOP; END $$"
    )
}

fn copy_schema(pair: &Pair, flags: &str) -> Output {
    let mut command =
        pair.command(&format!("run --publication pub --until now --copy-schema {flags}"));
    Process::spawn(command.env("PGMI_LOG", "pgmi=debug").env("PGOPTIONS", "-c work_mem=5MB")).wait()
}

fn schema_of(pair: &Pair, database: &Db) -> Vec<String> {
    let mut dump = pair.target_server.tool("pg_dump");
    dump.args([
        "--schema-only",
        "--schema=public",
        "--no-publications",
        "--dbname",
        &database.conninfo,
    ]);
    let is_statement = |line: &&str| !line.starts_with(['-', '\\']);
    Process::spawn(&mut dump)
        .wait()
        .succeeded()
        .stdout
        .lines()
        .filter(is_statement)
        .map(str::to_owned)
        .collect()
}

#[test]
fn pg_dump_gets_the_same_schema_from_answers_that_were_asked_in_advance() {
    let mut pair = Pair::new("");
    pair.source.sql(&small_tables(90));
    pair.both("ALTER DATABASE postgres SET max_parallel_workers = 8");
    pair.publish();
    let _link = Pair::delayed_link(&pair.source_server, &mut pair.source, ROUND_TRIP);
    pair.source.sql("ALTER DATABASE postgres SET log_statement = 'all'");
    let output = copy_schema(&pair, "").succeeded().says(&["copying with 4 job(s)"]);
    assert!(!output.mentions("connects to the source itself"), "{}", output.stderr);
    // What pg_dump has asked for itself comes as a simple query, and what is asked in advance does not.
    let log = pair.source_server.log();
    let count =
        |how: &str| log.matches(&format!("{how}: SELECT pg_catalog.pg_get_viewdef")).count();
    assert!(
        count("statement") < 10 && count("<unnamed>") > 80,
        "{} and {}",
        count("statement"),
        count("<unnamed>")
    );
    assert_eq!(schema_of(&pair, &pair.target), schema_of(&pair, &pair.source));
    pair.assert_equal();
}

#[test]
fn scripts_run_together_on_a_distant_target_and_one_that_fails_is_named() {
    let mut pair = Pair::new("");
    pair.source.sql(&small_tables(45));
    pair.source.sql("CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n'; CREATE UNIQUE INDEX once ON t20 (twice(n))");
    pair.target.sql("CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n / 2'; ALTER DATABASE postgres SET log_statement = 'all'");
    pair.publish();
    let _link = Pair::delayed_link(&pair.target_server, &mut pair.target, ROUND_TRIP);
    copy_schema(&pair, "--copy-jobs 1").failed(&["copying with 1 job(s)", "once"]);
    let alone = pair.target_server.log().matches("statement: SAVEPOINT script").count();
    assert!(alone < 60, "{alone}");
    pair.target.sql(
        "CREATE OR REPLACE FUNCTION twice(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n'",
    );
    copy_schema(&pair, "").succeeded();
    assert_eq!(schema_of(&pair, &pair.target), schema_of(&pair, &pair.source));
    pair.assert_equal();
}
