//! `--apply-jobs` on ordinary traffic.

use crate::support::*;

/// The target's default notes which connection has inserted a row, and its CHECK which has updated one.
const SCHEMA: &str = "CREATE TABLE keyed (id int PRIMARY KEY, n int); CREATE TABLE log (n int);
    CREATE TABLE coded (id int PRIMARY KEY, code int UNIQUE);
    INSERT INTO keyed SELECT g, 0 FROM generate_series(1, 500) g; INSERT INTO coded SELECT g, g FROM generate_series(1, 500) g";
const TRAFFIC: &str = "DO $$ BEGIN FOR i IN 1..1000 LOOP
    UPDATE keyed SET n = n + i WHERE id = 1 + i % 500; INSERT INTO log VALUES (i); UPDATE coded SET code = -i WHERE id = 1 + i % 500;
    COMMIT; END LOOP; END $$";

/// The most transactions of the target that have written a table's rows in one commit group.
fn writers(pair: &Pair, table: &str) -> u64 {
    pair.target.count(&format!("(SELECT DISTINCT xmin::text FROM {table}) t"))
}

fn run_with_jobs(pair: &Pair) -> Output {
    let mut command = pair.command("run --publication pub --until now --no-copy --apply-jobs 3");
    Process::spawn(command.env("PGMI_LOG", "pgmi=debug")).wait().succeeded()
}

#[test]
fn small_transactions_are_shared_by_key_and_by_table() {
    let pair = Pair::streaming(SCHEMA);
    pair.source.sql(TRAFFIC);
    let output = run_with_jobs(&pair).says(&["among 3 connection(s)"]);
    assert!(!output.mentions("again on one connection"), "{}", output.stderr);
    assert!(writers(&pair, "keyed") >= 3 && writers(&pair, "log") >= 3);
    pair.assert_equal();
    assert_eq!(pair.target.count("pg_prepared_xacts"), 0);
}

#[test]
fn a_shared_group_that_misses_a_row_is_written_again_and_a_trigger_keeps_it_on_one_connection() {
    let pair = Pair::streaming(SCHEMA);
    pair.target.sql("DELETE FROM keyed WHERE id % 10 = 0");
    pair.source.sql(TRAFFIC);
    run_with_jobs(&pair).says(&["again on one connection"]);
    assert_eq!((pair.target.count("keyed"), pair.target.count("log")), (450, 1000));
    pair.source.sql("DELETE FROM keyed WHERE id % 10 = 0");
    pair.catch_up();

    pair.target.sql(
        "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TRIGGER w BEFORE INSERT ON log FOR EACH ROW EXECUTE FUNCTION pass(); ALTER TABLE log ENABLE ALWAYS TRIGGER w",
    );
    pair.source.sql(&TRAFFIC.replace("-i", "-1000 - i"));
    assert!(!run_with_jobs(&pair).mentions("changes among"));
    pair.assert_equal();
}

#[test]
fn a_crash_at_any_step_of_a_shared_commit_loses_and_doubles_nothing() {
    let pair = Pair::streaming(SCHEMA);
    pair.catch_up();
    for (round, point) in
        ["after-prepare", "after-send-commit", "after-commit", "after-commit-prepared"]
            .into_iter()
            .enumerate()
    {
        pair.source.sql(&TRAFFIC.replace("-i", &format!("-{round}000 - i")));
        let arguments = "run --publication pub --until now --no-copy --apply-jobs 3";
        assert_eq!(
            pair.failing(&format!("{point}=return"), arguments).wait().code,
            None,
            "{point}"
        );
        pair.catch_up();
        pair.assert_equal();
    }
    assert_eq!(pair.target.count("pg_prepared_xacts"), 0);
}
