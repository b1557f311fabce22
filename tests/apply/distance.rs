//! A target that is far from the client: commits that do not wait for each other, and inserts without COPY.

use std::thread::sleep;
use std::time::Duration;

use pgmi_harness::Link;

use crate::support::*;

const AHEAD: &str = "sending a commit before";

fn far(schema: &str) -> (Pair, Link) {
    let mut pair = Pair::streaming(schema);
    pair.catch_up();
    let link = Pair::delayed_link(&pair.target_server, &mut pair.target, Duration::from_millis(50));
    (pair, link)
}

fn follow(pair: &Pair) -> Process {
    let mut client = Process::spawn(
        pair.command("run --publication pub --no-copy").env("PGMI_LOG", "pgmi=debug"),
    );
    client.wait_for_log("streaming from");
    client
}

/// Each is too late for the commit of the one before it, and too early for that one's answer.
fn paced(pair: &Pair, transactions: impl Iterator<Item = String>) {
    let mut session = pair.source.session();
    for transaction in transactions {
        session.sql(&transaction);
        sleep(Duration::from_millis(12));
    }
}

#[test]
fn commits_do_not_wait_for_each_other_and_a_missing_row_is_still_noticed() {
    let (pair, _link) = far("CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE numbered (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int);
         INSERT INTO t SELECT g, 0 FROM generate_series(1, 2000) g; INSERT INTO numbered (n) SELECT 0 FROM generate_series(1, 200)");
    let client = follow(&pair);
    let transaction = |n: u32| {
        format!(
            "UPDATE t SET n = n + 1 WHERE id = {n} OR {n} % 2 = 0 AND id % 100 = {n} % 100 AND id > 1000;
             UPDATE numbered SET n = {n} WHERE id = {n}; DELETE FROM t WHERE id = 500 + {n}"
        )
    };
    paced(&pair, (1..=100).map(transaction));
    pair.settle();
    pair.assert_equal();
    assert!(client.log().contains(AHEAD) && !client.log().contains("retrying"), "{}", client.log());

    // An update of one row, a row of a set, a delete, and an update of a table with an identity column each miss.
    for (missing, range) in [
        ("t WHERE id = 111", 101..121),
        ("t WHERE id = 1130", 121..141),
        ("t WHERE id = 650", 141..161),
        ("numbered WHERE id = 170", 161..181),
    ] {
        pair.target.sql(&format!("DELETE FROM {missing}"));
        paced(&pair, range.map(transaction));
        pair.settle();
    }
    assert_eq!(pair.target.value("SELECT missing_rows FROM pgmi.subscription"), "4");
    pair.source.sql("DELETE FROM t WHERE id IN (111, 1130); DELETE FROM numbered WHERE id = 170");
    pair.settle();
    pair.assert_equal();
}

#[test]
fn no_commit_succeeds_behind_one_that_fails() {
    for refusal in [
        "ALTER TABLE t ADD CHECK (id <> 40)",
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN IF NEW.id = 40 THEN RAISE ''not 40''; END IF; RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER r AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse(); ALTER TABLE t ENABLE ALWAYS TRIGGER r",
    ] {
        let (pair, _link) = far("CREATE TABLE t (id int)");
        pair.target.sql(refusal);
        let client = follow(&pair);
        paced(&pair, (1..=80).map(|id| format!("INSERT INTO t VALUES ({id})")));
        client.wait().failed(&[AHEAD, "commit LSN"]);
        assert_eq!(pair.target.value("SELECT count(*), max(id) FROM t"), "39|39");
    }
}

#[test]
fn inserts_are_gathered_by_table_and_only_a_long_load_goes_by_copy() {
    let (pair, _link) = far(
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL); CREATE TABLE lists (id int, items int[]); CREATE TABLE large (id int)",
    );
    pair.target.sql("ALTER DATABASE postgres SET log_statement = mod");
    for n in 0..8 {
        pair.source.sql(&format!(
            "INSERT INTO {} SELECT {n} * 600 + g FROM generate_series(1, 600) g",
            ["a", "b"][n % 2]
        ));
    }
    pair.source.each("INSERT INTO lists SELECT g, ARRAY[g] FROM generate_series(1, 100) g\nINSERT INTO large SELECT generate_series(1, 400000)");
    pair.target.sql("ALTER DATABASE postgres SET log_parameter_max_length = 0");
    pair.catch_up();
    let log = pair.target_server.log();
    let count = |words: &str| log.matches(words).count();
    assert_eq!(
        ["a", "b", "lists"].map(|table| count(&format!("COPY \"public\".\"{table}\""))),
        [0; 3]
    );
    assert!((1..4).contains(&count("INSERT INTO \"public\".\"a\"")));
    assert!(count("COPY \"public\".\"large\"") > 0);
    pair.assert_equal();
}

#[test]
fn the_transactions_of_a_busy_stream_share_commits() {
    let pair = Pair::streaming("CREATE TABLE t (id int, arrived timestamptz)");
    pair.source.sql("ALTER TABLE t DROP arrived");
    pair.target.sql("ALTER TABLE t ALTER arrived SET DEFAULT now()");
    let _client = pair.start("--no-copy");
    pair.source.sql("DO $$ BEGIN FOR i IN 1..400 LOOP INSERT INTO t VALUES (i); COMMIT; PERFORM pg_sleep(0.001); END LOOP; END $$");
    pair.settle();
    pair.assert_equal();
    assert!(pair.target.count("(SELECT DISTINCT arrived FROM t) AS commits") < 200);
}
