//! A copy that was stopped goes on where it was, although the table has changed since.

use crate::copy::sync::gated;
use crate::support::*;

/// Changes keys, moves rows between copied and other blocks, and reuses the space of deleted rows.
const CHANGES: &str = "UPDATE t SET n = n + 100000 WHERE n % 401 = 0
    UPDATE t SET v = v || v WHERE n % 409 = 1
    DELETE FROM t WHERE n % 419 = 2 OR n BETWEEN 200 AND 300
    VACUUM t
    UPDATE t SET n = n - 39000 WHERE n BETWEEN 39200 AND 39300
    INSERT INTO t (n, v) SELECT g, 'new' FROM generate_series(-300, -1) g";

/// Kills a copy of `t` when it has reached the row 30,000.
fn kill_at_gate(pair: &Pair) {
    pair.target.sql(&format!("{GATE}; ALTER TABLE t ADD CHECK (n <> 30000 OR public.gate())"));
    let gate = pair.target.close_gate();
    let client = pair.spawn("");
    pair.target.wait_at_gate();
    drop((client, gate));
}

fn fill(pair: &Pair) {
    pair.source.sql(
        "INSERT INTO t (n, v) SELECT g, repeat(md5(g::text), 4) FROM generate_series(1, 40000) g",
    );
}

fn copied_rows(output: &Output) -> u64 {
    output.stdout.split_whitespace().nth(1).unwrap().replace(',', "").parse().unwrap()
}

#[test]
fn after_a_kill_at_three_quarters_less_than_two_fifths_are_sent_again() {
    let mut pair = Pair::new(
        "CREATE EXTENSION pgcrypto; CREATE TABLE t (n int PRIMARY KEY, v text, toasted bytea)",
    );
    pair.source.sql(
        "INSERT INTO t SELECT g, encode(gen_random_bytes(100), 'hex'), CASE WHEN g % 401 = 0 THEN \
         (SELECT string_agg(gen_random_bytes(1000), '') FROM generate_series(1, 5 + g * 0)) END FROM generate_series(1, 40000) g",
    );
    pair.publish();
    kill_at_gate(&pair);
    pair.source.each(&CHANGES.replace("% 401 = 0", "% 4010 = 0"));
    let link = Pair::link(&pair.source_server, &mut pair.source);
    pair.run("").succeeded().says(&["the copy of public.t resumes at"]);
    pair.assert_equal();
    let resumed = link.bytes();
    pair.pgmi("resync t").succeeded();
    let whole = link.bytes() - resumed;
    assert!(resumed * 5 < whole * 2, "{resumed} of {whole} bytes");
}

#[test]
fn every_kind_of_keyed_table_resumes() {
    const PLAIN: &str = "CREATE TABLE t (n int PRIMARY KEY, v text)";
    const PARTITIONED: &str = "CREATE TABLE t (n int PRIMARY KEY, v text) PARTITION BY RANGE (n);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (MINVALUE) TO (20000); CREATE TABLE high PARTITION OF t DEFAULT";
    const ROOT: &str = "FOR TABLE t WITH (publish_via_partition_root)";
    for (kind, schema, publication) in [
        (
            "identity full",
            "CREATE TABLE t (n int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY FULL",
            "FOR TABLE t",
        ),
        (
            "text form",
            "CREATE TABLE t (n int PRIMARY KEY, v text, x xml DEFAULT '<a/>')",
            "FOR TABLE t",
        ),
        (
            "a key of several types",
            r#"CREATE TYPE e AS ENUM ('a b'); CREATE TABLE t (v text, n int, "k'" text DEFAULT 'Ü{"\,', f float8 DEFAULT 0.1::float8 * 3,
               c char(3) DEFAULT 'a', e e DEFAULT 'a b', a int[] DEFAULT '{1}', t timestamptz DEFAULT now(), PRIMARY KEY ("k'", f, c, e, a, t, n))"#,
            "FOR TABLE t",
        ),
        (
            "an index that stays",
            "CREATE TABLE t (n int PRIMARY KEY, v text); CREATE VIEW v AS SELECT n, v FROM t GROUP BY n",
            "FOR TABLE t",
        ),
        ("no extension", PLAIN, "FOR TABLE t"),
        ("partitions", PARTITIONED, ROOT),
        ("privileges only on the root", PARTITIONED, ROOT),
        ("a row filter", PLAIN, "FOR TABLE t WHERE (n % 5 <> 4)"),
        ("another encoding", "", "FOR TABLE t"),
    ] {
        let mut pair = Pair::new(schema);
        match kind {
            "a row filter" if pair.major() < 15 => continue,
            "another encoding" => {
                pair.source = Db::create(
                    &pair.source_server,
                    "latin",
                    "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0",
                );
                pair.both("CREATE TABLE t (n int, k text DEFAULT 'é', v text, PRIMARY KEY (k, n))");
            }
            "privileges only on the root" => {
                pair.source.sql("CREATE ROLE mover LOGIN REPLICATION; GRANT SELECT ON t TO mover");
                pair.source.use_role("mover");
            }
            _ => {}
        }
        fill(&pair);
        pair.publish_as(publication);
        if kind == "no extension" {
            pair.source.sql("DROP EXTENSION IF EXISTS pgmi_output");
        }
        kill_at_gate(&pair);
        pair.source.each(CHANGES);
        if kind == "partitions" {
            pair.both("CREATE TABLE later PARTITION OF t FOR VALUES FROM (900000) TO (MAXVALUE)");
            pair.source.sql("INSERT INTO t VALUES (900000)");
        }
        let output = pair.run("").succeeded().says(&["the copy of public.t resumes"]);
        assert!(copied_rows(&output) < 26_000, "{kind}: {output:?}");
        pair.pgmi("verify").succeeded().says(&["equal           public.t"]);
    }
}

#[test]
fn a_key_that_the_target_takes_for_another_one_deletes_no_other_row() {
    let pair = Pair::new("CREATE TABLE t (n int, v text, k numeric DEFAULT 1.0)");
    pair.source.sql("CREATE EXTENSION citext; ALTER TABLE t ADD name citext NOT NULL DEFAULT 'a'; CREATE UNIQUE INDEX key ON t (n, name text_ops)");
    pair.target.sql("CREATE EXTENSION citext; ALTER TABLE t ADD name citext");
    pair.source.sql("ALTER TABLE t ALTER n SET NOT NULL, REPLICA IDENTITY USING INDEX key; INSERT INTO t (n, name) VALUES (1, 'A')");
    fill(&pair);
    pair.publish();
    kill_at_gate(&pair);
    pair.source.sql("DELETE FROM t WHERE n = 1 AND name::text = 'A'");
    pair.run("").succeeded().says(&["resumes"]);
    pair.assert_equal();
}

#[test]
fn a_copy_that_cannot_resume_starts_again_and_says_why() {
    const KEYED: &str = "CREATE TABLE t (n int PRIMARY KEY, v text)";
    for (schema, publication, on_source, on_target, why) in [
        ("CREATE TABLE t (n int, v text)", "", "INSERT INTO t VALUES (0)", "", "has no key"),
        (KEYED, "", "VACUUM FULL t", "", "was rewritten"),
        (
            KEYED,
            "WITH (publish = 'insert')",
            "UPDATE t SET v = v || v WHERE n < 99",
            "",
            "leave out some kinds of change",
        ),
        (KEYED, "", "", "TRUNCATE t", "and the target has 0"),
        (
            KEYED,
            "",
            "UPDATE t SET v = '' WHERE n = 1",
            "ALTER TABLE t ALTER n TYPE int8",
            "no key that both servers store alike",
        ),
    ] {
        let pair = Pair::new(schema);
        fill(&pair);
        pair.publish_as(&format!("FOR TABLE t {publication}"));
        kill_at_gate(&pair);
        pair.source.sql(on_source);
        pair.target.sql(on_target);
        pair.run("")
            .succeeded()
            .says(&["the copy of public.t cannot resume, so it starts again", why]);
        pair.assert_equal();
    }
}

#[test]
fn a_table_with_no_key_resumes_if_it_has_not_changed() {
    let pair = Pair::new("CREATE TABLE t (n int, v text)");
    fill(&pair);
    pair.publish();
    kill_at_gate(&pair);
    assert!(copied_rows(&pair.run("").succeeded()) < 14_000);
    pair.assert_equal();
}

#[test]
fn a_replica_trigger_sees_each_row_once_however_often_the_copy_stops() {
    let pair = Pair::new("CREATE TABLE t (n int PRIMARY KEY, v text)");
    pair.target.sql(
        "CREATE TABLE seen (n int); CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS \
         'BEGIN INSERT INTO seen VALUES (NEW.n); RETURN NEW; END';
         CREATE TRIGGER see BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION see(); ALTER TABLE t ENABLE REPLICA TRIGGER see",
    );
    fill(&pair);
    pair.publish();
    kill_at_gate(&pair);
    pair.run("").succeeded();
    assert_eq!(pair.target.count("seen"), 40_000);
}

#[test]
fn a_running_client_resumes_after_a_crash_of_either_server_and_a_rename() {
    for fault in ["source", "target", "rename"] {
        let (mut pair, gate) = gated("");
        // More than can be on its way when the copy stops at the gate.
        pair.source.sql(
            "INSERT INTO big SELECT g, repeat('x', 1500) FROM generate_series(200001, 240000) g",
        );
        pair.publish();
        let mut client = pair.spawn("");
        pair.target.wait_at_gate();
        pair.source.each(&CHANGES.replace(" t", " big").replace("VACUUM big", ""));
        pair.settle_stream();
        if fault == "rename" {
            drop((client, gate));
            pair.both("CREATE SCHEMA far; ALTER TABLE big SET SCHEMA far; ALTER TABLE far.big RENAME TO large");
            client = pair.spawn("");
        } else {
            let server =
                if fault == "source" { &mut pair.source_server } else { &mut pair.target_server };
            if fault == "target" {
                // A crash may take the last chunks with it.
                pair.target.sql("CHECKPOINT");
            }
            server.crash().unwrap();
            server.resume().unwrap();
            drop(gate);
        }
        client.wait_for_log("resumes at");
        pair.settle();
        pair.assert_equal();
        assert_eq!(pair.target.count("pg_constraint WHERE conname = 'big_pkey'"), 1, "{fault}");
    }
}
