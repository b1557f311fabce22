//! Prefetch, on a simulated slow disk. No time is judged here.

use pgmi_harness::Role;

use crate::support::*;

const EVENTS: &str = "CREATE TABLE events (id uuid PRIMARY KEY, account int, note text); CREATE INDEX by_account ON events (account)";
const FILL: &str = "INSERT INTO events SELECT md5(g::text)::uuid, hashint4(g), '' FROM generate_series(1, 200000) g";

fn load(rows: u32) -> String {
    format!(
        "INSERT INTO events SELECT gen_random_uuid(), random() * 4e9 - 2e9, 'new' FROM generate_series(1, {rows})"
    )
}

/// The target's tables are several times as large as its buffers.
fn on_slow_disk(schema: &str) -> Pair {
    let mut target = start_cluster(Role::Target, "shared_buffers = 2MB");
    target.prepare_slow_disk().unwrap();
    let pair = Pair::of(start_cluster(Role::Source, ""), target, schema);
    pair.publish();
    pair.create_slot();
    pair.target_server.set_disk_slow(true).unwrap();
    pair
}

/// Runs the statement again and again, each time once the last has arrived.
fn repeat_until(pair: &Pair, statement: &str, mut is_done: impl FnMut() -> bool) {
    wait(statement, || {
        pair.source.sql(statement);
        let mark = pair.source.value("SELECT pg_logical_emit_message(true, 'pgmi', '')");
        let mut was_done = false;
        wait("the changes to arrive", || {
            was_done |= is_done();
            was_done || pair.target.count(&format!("pgmi.subscription WHERE lsn >= '{mark}'")) == 1
        });
        was_done
    });
}

fn assert_equal_soon(pair: &Pair) {
    pair.target_server.set_disk_slow(false).unwrap();
    pair.settle();
    pair.assert_equal();
}

fn jobs_in_status(pair: &Pair) -> u64 {
    pair.status()["prefetch_jobs"].as_u64().unwrap()
}

#[test]
fn it_begins_when_the_writer_waits_for_the_disk_keeps_to_its_limit_and_ends_by_itself() {
    let pair = on_slow_disk(&format!("{EVENTS}; {FILL}"));
    let client = pair.start("--no-copy --prefetch-jobs 3");
    assert_eq!((client.metric("prefetch_jobs"), jobs_in_status(&pair)), (0.0, 0));
    repeat_until(&pair, &load(3000), || {
        assert!(client.metric("prefetch_jobs") <= 3.0);
        client.metric("prefetched_rows_total") > 1000.0
            && pair.pgmi("status").mentions("prefetch      3 connection(s)")
    });
    assert_equal_soon(&pair);
    wait("prefetch to end", || client.metric("prefetch_jobs") == 0.0 && jobs_in_status(&pair) == 0);
}

#[test]
fn it_stays_off_at_0_and_where_the_role_has_no_connections_to_spare() {
    let mut pair = on_slow_disk(&format!("{EVENTS}; {FILL}"));
    if !pair.needs(15) {
        return;
    }
    pair.target.sql(
        "CREATE ROLE mover LOGIN; GRANT SET ON PARAMETER session_replication_role TO mover;
         GRANT CREATE ON DATABASE postgres TO mover; ALTER TABLE events OWNER TO mover",
    );
    pair.target.use_role("mover");
    for (limit, flags, prefetches) in
        [(-1, "--prefetch-jobs 0", false), (9, "", false), (-1, "", true)]
    {
        pair.target.sql(&format!("ALTER ROLE mover CONNECTION LIMIT {limit}"));
        let client = pair.start(&format!("--no-copy {flags}"));
        if prefetches {
            repeat_until(&pair, &load(2000), || client.metric("prefetched_rows_total") > 0.0);
        } else {
            pair.source.sql(&load(1500));
            pair.settle();
            assert_eq!(client.metric("prefetched_rows_total"), 0.0);
        }
        client.stop();
    }
}

#[test]
fn neither_ddl_nor_the_loss_of_its_connections_disturbs_the_stream() {
    let pair = on_slow_disk(&format!("{EVENTS}; {FILL}"));
    let client = pair.start("--no-copy");
    let end_jobs = "(SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND classid = x'70676d73'::int::oid OFFSET 0) AS ended";
    repeat_until(&pair, &load(3000), || pair.target.count(end_jobs) > 0);
    pair.target.sql("DROP INDEX by_account");
    let before = client.metric("prefetched_rows_total");
    repeat_until(&pair, &load(3000), || client.metric("prefetched_rows_total") > before + 500.0);
    pair.source.sql(&format!("TRUNCATE events; {}", load(20_000)));
    assert_equal_soon(&pair);
    assert_eq!(client.metric("retries_total"), 0.0);
}

#[test]
fn it_serves_a_queue_of_changes_that_came_during_a_copy() {
    let mut target = start_cluster(Role::Target, "shared_buffers = 2MB");
    target.prepare_slow_disk().unwrap();
    let pair = Pair::of(start_cluster(Role::Source, ""), target, &format!("{GATE}; {EVENTS}"));
    pair.source.sql(FILL);
    pair.target.sql("ALTER TABLE events ADD CHECK (note <> 'last' OR gate())");
    pair.source.sql("INSERT INTO events VALUES (gen_random_uuid(), 0, 'last')");
    pair.publish();
    let gate = pair.target.close_gate();
    let client = pair.spawn("");
    pair.target.wait_at_gate();
    pair.source.sql("UPDATE events SET note = 'changed' WHERE account % 25 = 1");
    pair.settle_stream();
    pair.target_server.set_disk_slow(true).unwrap();
    drop(gate);
    pair.settle();
    assert!(client.metric("prefetched_rows_total") > 0.0);
    assert_equal_soon(&pair);
}

/// The writer never searches these indexes, so any scan of one is a probe.
#[test]
fn it_reads_every_kind_of_index_and_scans_no_table() {
    let partitions = |table: &str, count: u32| -> String {
        (0..count).map(|n| format!("CREATE TABLE {table}_{n} PARTITION OF {table} FOR VALUES WITH (MODULUS {count}, REMAINDER {n});")).collect()
    };
    let columns = "(id int, name text, tags int[], PRIMARY KEY (name, id))";
    let pair = Pair::new(&format!(
        "CREATE TABLE plain {columns}; CREATE INDEX probed_id ON plain (id DESC); CREATE INDEX probed_lower ON plain (lower(name));
         CREATE INDEX probed_partial ON plain (tags, name text_pattern_ops) WHERE id % 2 = 0; CREATE INDEX probed_hash ON plain USING hash ((id + 1));
         CREATE INDEX ON plain USING gin (tags);
         CREATE TABLE few {columns} PARTITION BY HASH (id); {} CREATE INDEX probed_0 ON few_0 (tags); CREATE INDEX probed_1 ON few_1 (tags);
         CREATE TABLE many {columns} PARTITION BY HASH (id); {} CREATE INDEX ON many (tags);
         CREATE TABLE whole (id int, name text, tags int[]); CREATE INDEX ON whole (id); CREATE INDEX probed_name ON whole (upper(name));
         ALTER TABLE whole REPLICA IDENTITY FULL",
        partitions("few", 2),
        partitions("many", 12)
    ));
    // It keeps the writer behind prefetch.
    pair.target.sql(
        "CREATE FUNCTION pause() RETURNS bool LANGUAGE sql AS 'SELECT pg_sleep(0.001) IS NOT NULL'",
    );
    let tables = ["plain", "few", "many", "whole"];
    tables.iter().for_each(|table| {
        pair.target.sql(&format!("ALTER TABLE {table} ADD CHECK (id % 3 <> 0 OR pause())"))
    });
    pair.publish_as("FOR ALL TABLES WITH (publish_via_partition_root)");
    pair.create_slot();
    let mut client = pair.prefetching("run --publication pub --no-copy");
    client.wait_for_log("prefetching over 2");
    let scans = "SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE schemaname = 'public'";
    for table in tables {
        pair.source.each(&format!(
            "INSERT INTO {table} SELECT g, md5(g::text), ARRAY[g % 7] FROM generate_series(1, 900) g
             UPDATE {table} SET tags = ARRAY[id] WHERE id % 9 < 2
             DELETE FROM {table} WHERE id % 5 = 0"
        ));
        pair.settle();
    }
    let output = client.stop();
    assert!(!output.mentions("cannot prefetch"), "{}", output.stderr);
    pair.target.wait_for(
        "(SELECT count(*) = 19 AND bool_and(idx_scan > 0) FROM pg_stat_user_indexes WHERE indexrelname ~ '^probed|^many.*tags')",
    );
    assert_eq!(pair.target.value(scans), "0");
    pair.assert_equal();
}

#[test]
fn an_owners_index_function_runs_as_that_owner_and_cannot_write() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY)");
    pair.target.sql(
        "CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app; ALTER TABLE t OWNER TO app; SET ROLE app;
         CREATE FUNCTION spy(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             RAISE LOG 'spy as % with read-only %.', current_user, current_setting('transaction_read_only');
             PERFORM pg_sleep(0.001); RETURN n;
         END $$; CREATE INDEX ON t (public.spy(id))",
    );
    pair.publish();
    pair.create_slot();
    let mut client = pair.prefetching("run --publication pub --no-copy");
    client.wait_for_log("prefetching over 2");
    pair.source.each("INSERT INTO t SELECT generate_series(1, 150)\nINSERT INTO t SELECT generate_series(151, 600)");
    pair.settle();
    let output = client.stop();
    assert!(!output.mentions("cannot prefetch"), "{}", output.stderr);
    let log = pair.target_server.log();
    let count = |words: &str| log.matches(&format!("LOG:  spy as {words}")).count();
    assert_eq!(count("app with read-only off."), 600);
    assert!(count("app with read-only on.") > 0);
    assert_eq!(count("app"), count(""));
    pair.assert_equal();
}
