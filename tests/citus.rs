//! A Citus coordinator as the target. The seeded tests have their own variants for it.

use crate::support::*;

/// Tables with each kind of key, of which `country` is referred to.
const TABLES: &str = "CREATE TYPE mood AS ENUM ('ok', 'sad'); CREATE TABLE country (id int PRIMARY KEY, s text);
    CREATE TABLE orders (id int8 PRIMARY KEY, n int REFERENCES country, s text, m mood, a int[]);
    CREATE TABLE tags (id varchar(20) PRIMARY KEY, n int, s text, m mood DEFAULT 'sad', f float8 DEFAULT 0.1::float8 + 0.2, at timestamptz DEFAULT now());
    CREATE TABLE numbered (id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, s text);
    CREATE TABLE log (id int, n int, s text); ALTER TABLE log REPLICA IDENTITY FULL;
    CREATE TABLE notes (id int, n int, s text); ALTER TABLE notes REPLICA IDENTITY FULL;
    CREATE TABLE items (id int PRIMARY KEY, n int NOT NULL, s text); CREATE TABLE pairs (id int, n int, s text, PRIMARY KEY (n, id));
    CREATE TABLE own (id int PRIMARY KEY, n int, s text)";
const NAMES: [&str; 8] = ["pairs", "orders", "tags", "numbered", "log", "notes", "items", "own"];

fn cluster() -> Option<Pair> {
    let pair = Pair::with_citus(SMALL_BLOCKS, TABLES)?;
    pair.target.each(
        "SELECT create_reference_table('country'), create_reference_table('notes')
         ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (n, id)
         SELECT create_distributed_table('items', 'n')
         SELECT create_distributed_table(name, 'id') FROM unnest('{pairs,orders,tags,numbered,log}'::regclass[]) AS name",
    );
    pair.source.sql("INSERT INTO country SELECT generate_series(0, 9)");
    fill(&pair, 1, 3000);
    pair.publish();
    Some(pair)
}

fn fill(pair: &Pair, first: u32, last: u32) {
    for name in NAMES {
        let id = if ["log", "notes"].contains(&name) { "g / 2" } else { "g" };
        pair.source.sql(&format!(
            "INSERT INTO {name} (id, n, s) OVERRIDING SYSTEM VALUE SELECT {id}, {id} % 5, 'x' FROM generate_series({first}, {last}) g"
        ));
    }
}

/// Runs it on each table that is not `numbered`, whose key cannot be assigned.
fn on_each(pair: &Pair, statement: &str) {
    for name in NAMES.iter().filter(|&&name| name != "numbered" || !statement.contains("SET id")) {
        pair.source.sql(&statement.replace("TBL", name));
    }
}

/// Also on each copy of a reference table.
#[track_caller]
fn assert_equal_everywhere(pair: &Pair) {
    pair.assert_equal();
    for worker in &pair.workers {
        pair.source.assert_same(
            &Db::on(worker, "postgres"),
            &["public.notes".into(), "public.country".into()],
        );
    }
}

#[test]
fn every_change_reaches_distributed_reference_and_local_tables() {
    let Some(pair) = cluster() else { return };

    pair.run("").succeeded();
    // The copies of a reference table now have their rows in different places.
    Db::on(&pair.workers[0], "postgres").sql(
        "SET citus.override_table_visibility = off; SET citus.enable_manual_changes_to_shards = on;
         DO $$ BEGIN EXECUTE (SELECT format('UPDATE notes_%s SET s = s WHERE id < 99', shardid) FROM pg_dist_shard WHERE logicalrelid = 'notes'::regclass); END $$",
    );
    let run = || {
        pair.target.sql("ALTER DATABASE postgres SET extra_float_digits = 0");
        let output = Process::spawn(
            pair.command("run --publication pub --until now").env("PGMI_LOG", "pgmi=debug"),
        )
        .wait()
        .succeeded();
        assert!(
            !output.mentions("retrying") && !output.mentions("again from its spool"),
            "{}",
            output.stderr
        );
        pair.target.sql("ALTER DATABASE postgres RESET ALL");
        assert_equal_everywhere(&pair);
        output
    };
    fill(&pair, 3002, 6000);
    pair.source.sql(r#"UPDATE orders SET m = 'sad', a = '{1,NULL}', s = 'a"\{ NULL' WHERE id < 900; UPDATE tags SET s = (ARRAY['a"\{''', 'NULL', '', NULL])[n]"#);
    run().says(&["merging"]);
    for rows in [
        "ctid = (SELECT min(ctid) FROM TBL WHERE id::int = 7)",
        "id::int % 100 = 1",
        "id::int % 7 = 2",
    ] {
        on_each(&pair, &format!("UPDATE TBL SET s = 'y', n = n + 1 WHERE {rows}"));
        run();
        on_each(&pair, &format!("UPDATE TBL SET id = id::int + 700000 WHERE {rows}"));
        pair.source.sql("SELECT setval('numbered_id_seq', max(id)) FROM numbered; UPDATE numbered SET id = DEFAULT WHERE id % 90 = 5");
        run();
        on_each(&pair, &format!("DELETE FROM TBL WHERE {}", rows.replace("= 7)", "= 8)")));
        run();
    }
    pair.source.sql("INSERT INTO orders (id, n) VALUES (0, 0); TRUNCATE country, orders, log, own; INSERT INTO log VALUES (1)");
    run();
    assert_eq!(pair.target.value("SELECT conflicts, missing_rows FROM pgmi.subscription"), "0|0");
}

#[test]
fn a_row_that_moves_to_another_shard_keeps_what_the_source_did_not_send() {
    let Some(pair) = Pair::with_citus(
        "",
        "CREATE TABLE t (id int PRIMARY KEY, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
    ) else {
        return;
    };
    pair.source.sql("INSERT INTO t SELECT g, repeat(g::text, 3000) FROM generate_series(1, 40) g");
    pair.target.sql("ALTER TABLE t ADD own int, ALTER id TYPE int8");
    pair.publish();
    let mut client = pair.start("");
    // It is distributed under the running client.
    pair.source.sql("DELETE FROM t WHERE id = 1");
    pair.settle();
    pair.target.sql("SELECT create_distributed_table('t', 'id'); UPDATE t SET own = id");
    pair.source.sql("UPDATE t SET id = -id");
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
    assert_eq!(pair.target.count("t WHERE own = -id"), 39);

    pair.both("CREATE TABLE u (id int)");
    pair.source.sql("INSERT INTO u VALUES (1); ALTER PUBLICATION pub ADD TABLE u");
    client.wait_for_log("copied public.u");
    pair.source.sql("INSERT INTO u VALUES (2)");
    pair.settle();
    pair.target.sql("SELECT create_distributed_table('u', 'id')");
    pair.source.sql("TRUNCATE u");
    pair.settle_or_exit(&mut client);
    assert_eq!(pair.target.count("u"), 0);
}

#[test]
fn a_node_that_crashes_between_the_phases_of_a_commit_loses_and_doubles_nothing() {
    let Some(mut pair) =
        Pair::with_citus("", "CREATE TABLE t (id int, n int); ALTER TABLE t REPLICA IDENTITY FULL")
    else {
        return;
    };
    pair.target.sql("SELECT create_distributed_table('t', 'id', shard_count => 1)");
    pair.publish();
    let mut client = pair.start("");
    let port = pair.target.value("SELECT nodeport FROM pg_dist_shard_placement");
    let at = pair.workers.iter().position(|worker| worker.port.to_string() == port).unwrap();
    let worker = Db::on(&pair.workers[at], "postgres");
    for (id, crashes_worker) in [(1, true), (2, false)] {
        // While this session has the lock, the coordinator cannot record the first phase.
        let holder = pair.target.open("BEGIN; LOCK pg_dist_transaction");
        pair.source.sql(&format!("INSERT INTO t VALUES ({id}, 0)"));
        pair.target.wait_for("EXISTS (SELECT FROM pg_locks WHERE relation = 'pg_dist_transaction'::regclass AND mode = 'RowExclusiveLock' AND NOT granted)");
        assert_eq!(pair.target.count(&format!("t WHERE id = {id}")), 0);
        // A standby that does not exist then holds the commit up after it is durable.
        pair.target
            .each("ALTER SYSTEM SET synchronous_standby_names = nobody\nSELECT pg_reload_conf()");
        wait("the setting", || pair.target.value("SHOW synchronous_standby_names") == "nobody");
        std::thread::sleep(std::time::Duration::from_millis(200));
        drop(holder);
        pair.target.wait_for("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query = 'COMMIT')");
        assert_eq!(worker.count("pg_prepared_xacts"), 1);
        pair.source.sql(&format!("UPDATE t SET n = 1 WHERE id = {id}"));
        pair.target.sql("ALTER SYSTEM RESET synchronous_standby_names");
        let server = if crashes_worker { &mut pair.workers[at] } else { &mut pair.target_server };
        server.crash().unwrap();
        server.resume().unwrap();
        pair.target.sql("SELECT pg_reload_conf()");
        pair.settle_or_exit(&mut client);
        worker.wait_for("NOT EXISTS (TABLE pg_prepared_xacts)");
        assert_eq!(pair.target.rows(&format!("SELECT n FROM t WHERE id = {id}")), ["1"]);
    }
    assert_eq!(pair.target.value("SELECT missing_rows FROM pgmi.subscription"), "0");
}

#[test]
fn a_copy_resumes_and_resync_verify_repair_and_cutover_work_for_a_role_that_is_no_superuser() {
    let Some(mut pair) = cluster() else { return };
    pair.target.each(
        "CREATE ROLE mover LOGIN\nGRANT CREATE ON DATABASE postgres TO mover\nGRANT ALL ON ALL TABLES IN SCHEMA public TO mover
         GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO mover
         SET citus.enable_ddl_propagation = off; GRANT SET ON PARAMETER session_replication_role TO mover",
    );
    pair.target.use_role("mover");
    let checked = pair.pgmi("check --publication pub --apply-jobs 2").failed(&[
        "runs Citus",
        "2 worker(s)",
        "may not apply changes as a replica on 127.0.0.1",
        "--apply-jobs 2 cannot work",
        "public.items is distributed by n, which is not in the source's key",
    ]);
    pair.target.sql(&checked.fixes("target"));
    pair.target.sql(&checked.fix_of("prepared transactions"));
    pair.pgmi("check --publication pub").succeeded();

    pair.source
        .sql("INSERT INTO pairs SELECT g, 0, md5(g::text) FROM generate_series(10000, 150000) g");
    let mut killed = pair.command_from("failpoints", "run --publication pub --until now");
    assert_eq!(
        Process::spawn(killed.env("FAILPOINTS", "after-copy-chunk=13*off->return")).wait().code,
        None
    );
    pair.source.sql(
        "UPDATE pairs SET id = -id WHERE id % 1000 = 0; DELETE FROM pairs WHERE id % 1000 = 1",
    );
    let mut client = pair.start("");
    client.wait_for_log("the copy of public.pairs resumes");
    pair.settle();
    pair.pgmi("resync country orders log").succeeded();

    for name in NAMES {
        pair.target.sql(&format!("SET session_replication_role = replica; DELETE FROM {name} WHERE id::int = 10; UPDATE {name} SET s = 'z' WHERE id::int = 11"));
    }
    pair.target.sql("INSERT INTO log VALUES (12, 2, 'x'); INSERT INTO notes VALUES (12, 2, 'x')");
    let writer = pair.source.clone();
    std::thread::scope(|scope| {
        let verify = scope.spawn(|| {
            pair.pgmi("verify --jobs 2")
                .failed(&["1 table(s) equal, 8 different", "missing    (id)=(10)"])
        });
        while !verify.is_finished() {
            writer.sql("UPDATE country SET s = random()::text; UPDATE orders SET s = random() WHERE id BETWEEN 100 AND 120");
        }
    });
    pair.pgmi("verify --repair").succeeded().says(&["8 repaired"]);
    assert_equal_everywhere(&pair);

    pair.pgmi("cutover --fence --reverse").failed(&["in shards", "leave out --reverse"]);
    // From 18 on, the shard move has also renamed a NOT NULL constraint.
    let differ = format!("the schemas differ in {} place(s)", 1 + u32::from(pair.major() >= 18));
    pair.pgmi("cutover --fence").failed(&[&differ, "items_pkey"]);
    pair.source.sql("SELECT setval('numbered_id_seq', 5000)");
    pair.pgmi("cutover --fence --ignore-schema").succeeded();
    client.wait().succeeded();
    assert_eq!(pair.target.value("INSERT INTO numbered DEFAULT VALUES RETURNING id"), "5001");
    pair.pgmi("drop").succeeded();
}

#[test]
fn verify_compares_a_table_again_whose_shard_moves_meanwhile() {
    let Some(pair) = Pair::with_citus("", "CREATE TABLE t (id int PRIMARY KEY)") else { return };
    pair.target.sql("SELECT create_distributed_table('t', 'id')");
    pair.source.sql("INSERT INTO t SELECT generate_series(1, 100)");
    pair.publish();
    let _client = pair.start("");

    std::thread::scope(|scope| {
        let moves = scope
            .spawn(|| (0..6).for_each(|_| pair.target.sql(&Pair::shard_move("t", "block_writes"))));
        while !moves.is_finished() {
            let output = pair.pgmi("verify");
            assert!(output.code == Some(0) || output.mentions("NOT COMPARED"), "{output:?}");
        }
    });
}

#[test]
fn ddl_reaches_the_shards_and_one_that_citus_refuses_is_a_stop() {
    let Some(pair) = Pair::with_citus("", "") else { return };
    pair.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE INDEX ON t (n); CREATE TABLE u (id int); INSERT INTO t VALUES (1, -1), (2, 2);
         ALTER TABLE t ADD CHECK (n > 0) NOT VALID",
    );
    pair.target.sql("CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE u (id int); SELECT create_distributed_table('t', 'id'), create_distributed_table('u', 'id')");
    pair.publish_as("FOR ALL TABLES");
    let mut client = pair.start("--ddl --copy-schema");
    pair.source.each(
        "INSERT INTO t VALUES (3, 3); ALTER TABLE t ADD s text DEFAULT 'a'; UPDATE t SET s = 'b' WHERE id = 2; CREATE TYPE mood AS ENUM ('ok')
         DROP TABLE u\nCREATE TABLE v (id int PRIMARY KEY); INSERT INTO v VALUES (1)\nALTER TABLE t ADD r float8 DEFAULT random()",
    );
    client.wait_for_log("so it has to be copied again");
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
    pair.pgmi("verify").succeeded().says(&["the schemas are equal"]);
    assert_eq!(pair.target.count("pg_dist_shard"), 4);

    pair.source.each("CREATE UNIQUE INDEX ON t (n)\nINSERT INTO t VALUES (4, 4)");
    let stop = client.wait().failed(&["CREATE INDEX", "non-partition columns", "--statement 1"]);
    pair.pgmi(&format!("skip --lsn {} --statement 1", stop.commit_lsn())).succeeded();
    pair.run("--ddl").succeeded();
    pair.assert_equal();
}

#[test]
fn emptying_a_local_table_fires_none_of_its_ordinary_triggers() {
    let tables = "CREATE TABLE t (id int PRIMARY KEY)";
    let Some(pair) = Pair::with_citus("", tables) else { return };
    pair.target.each(
        "SELECT citus_add_local_table_to_metadata('t'); CREATE TABLE fired (operation text)
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.fired VALUES (TG_OP); RETURN NULL; END $$
         CREATE TRIGGER note AFTER TRUNCATE OR DELETE ON t EXECUTE FUNCTION note()",
    );
    pair.publish();
    let mut client = pair.start("--ddl");
    for change in ["TRUNCATE t", "ALTER TABLE t ADD r float8 DEFAULT random()"] {
        pair.source.each(&format!("INSERT INTO t VALUES (1)\n{change}\nINSERT INTO t VALUES (-1)"));
        if change.starts_with("ALTER") {
            client.wait_for_log("so it has to be copied again");
        }
        pair.settle_or_exit(&mut client);
        pair.assert_equal();
        assert_eq!(pair.target.count("fired"), 0, "{change}");
        pair.source.sql("DELETE FROM t");
    }
}

#[test]
fn a_conflict_in_an_expression_index_of_a_reference_table_is_skipped_on_every_node() {
    let tables = "CREATE TABLE first (id int); CREATE TABLE t (id int PRIMARY KEY, u int);
        INSERT INTO t SELECT g, g FROM generate_series(1, 20) g";
    let Some(pair) = Pair::with_citus("", tables) else { return };
    pair.target.each("CREATE UNIQUE INDEX ON t (abs(u))\nSELECT create_reference_table('t'), create_reference_table('first')");
    pair.publish();
    pair.create_slot();
    // The insert opens the workers' transactions. Then the values that rows have only in passing make
    // pgmi read the index's expression, before the set fails.
    pair.source.sql(
        "INSERT INTO first VALUES (1); UPDATE t SET u = u + 100 WHERE id > 10; UPDATE t SET u = 100 - u WHERE id > 10;
         UPDATE t SET u = 30 WHERE id = 3; UPDATE t SET u = -30 WHERE id = 1",
    );
    pair.run("--no-copy --on-conflict skip").succeeded().says(&["key (id)=(1) hit a conflict"]);
    let query = "SELECT string_agg(u::text, ' ' ORDER BY id) FROM t WHERE id IN (1, 2, 3, 20)";
    for node in pair.target_nodes() {
        assert_eq!(Db::on(node, "postgres").value(query), "1 2 30 -20");
    }
}

#[test]
fn check_names_what_cannot_work() {
    let Some(mut pair) = Pair::with_citus(
        "",
        "CREATE TABLE t (id int); CREATE TABLE u (id int); ALTER TABLE u REPLICA IDENTITY FULL",
    ) else {
        return;
    };
    pair.target.sql(
        "SELECT create_distributed_table('t', 'id', 'range'); ALTER TABLE u ADD tenant int DEFAULT 1; SELECT create_distributed_table('u', 'tenant')",
    );
    pair.publish();
    pair.pgmi("check --publication pub")
        .failed(&["public.t is distributed by range", "tenant, which the source does not send"]);
    pair.run("").failed(&["public.t is distributed by range"]);
    let coordinator = std::mem::replace(&mut pair.target, Db::on(&pair.workers[0], "postgres"));
    pair.pgmi("check --publication pub").failed(&["point --target at the coordinator"]);
    pair.target = coordinator;
    pair.workers[1].stop().unwrap();
    pair.pgmi("check --publication pub").failed(&["cannot reach its worker"]);
}

#[test]
fn a_long_statement_on_a_worker_is_waited_for_and_a_dead_link_is_not() {
    let Some(mut pair) = Pair::with_citus("", "CREATE TABLE t (id int PRIMARY KEY, n int)") else {
        return;
    };
    pair.target.each(
        "SELECT create_distributed_table('t', 'id')
         CREATE FUNCTION slow(n int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(n); RETURN true; END'
         ALTER TABLE t ADD CHECK (slow(n))",
    );
    pair.source.sql("INSERT INTO t VALUES (1, 0)");
    pair.publish();
    let link = Pair::link(&pair.target_server, &mut pair.target);
    let mut client = pair.start("");
    pair.source.sql("UPDATE t SET n = 15");
    wait("status to blame the target", || pair.status()["waiting_for"]["kind"] == "target_cpu");
    pair.settle();
    assert_eq!(client.metric("retries_total"), 0.0);
    link.freeze();
    pair.source.sql("UPDATE t SET n = 0");
    client.wait_for_log("the link to the target timed out");
    pair.settle();
    pair.assert_equal();
}
