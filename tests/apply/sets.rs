//! What changes cost the target when they are written as sets, counted in rows and scans.

use crate::support::*;

fn repeat(times: u32, body: &str) -> String {
    format!("DO $$ BEGIN FOR i IN 1..{times} LOOP {body} END LOOP; END $$")
}

/// Catches up with no serial retry, and waits for the target's statistics.
#[track_caller]
fn catch_up(pair: &Pair, flags: &str) -> Output {
    let mut run = pair.command(&format!("run --publication pub --until now --no-copy {flags}"));
    let output = Process::spawn(run.env("PGMI_LOG", "pgmi=debug")).wait().succeeded();
    assert!(!output.mentions("one transaction at a time"), "{output:?}");
    pair.target
        .wait_for("NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgmi')");
    // On 14 a collector takes the counts in their order, so they are all there once a later reset shows.
    let now = pair.target.value("SELECT now()");
    pair.target.sql("SELECT pg_stat_reset_single_table_counters('pgmi.subscription'::regclass)");
    pair.target.wait_for(&format!(
        "(SELECT stats_reset > '{now}' FROM pg_stat_database WHERE datname = current_database())"
    ));
    output
}

fn sum(pair: &Pair, what: &str, view: &str, table: &str) -> u64 {
    let query =
        format!("SELECT coalesce(sum({what}), 0) FROM {view} WHERE relname ~ '^{table}(_\\d+)?$'");
    pair.target.value(&query).parse().unwrap()
}

#[test]
fn a_row_that_changes_again_and_again_costs_a_few_writes() {
    let pair = Pair::streaming(
        "CREATE TABLE one (id int PRIMARY KEY, n int); CREATE TABLE two (id int PRIMARY KEY, n int UNIQUE);
         CREATE TABLE whole (id int, n int); ALTER TABLE whole REPLICA IDENTITY FULL;
         CREATE TABLE again (id int PRIMARY KEY, n int UNIQUE)",
    );
    let tables = ["one", "two", "whole", "again"];
    tables.iter().for_each(|table| pair.source.sql(&format!("INSERT INTO {table} VALUES (1, 0)")));
    pair.catch_up();
    let changes = "UPDATE one SET n = i; UPDATE two SET n = i; UPDATE whole SET n = i;
                   DELETE FROM again; INSERT INTO again VALUES (1, i);";
    pair.source.sql(&repeat(3000, changes));
    pair.source
        .open("SET synchronous_commit = off")
        .sql(&repeat(3000, &format!("{changes} COMMIT;")));
    catch_up(&pair, "").says(&["collapsed"]);
    for table in tables {
        let writes = sum(&pair, "n_tup_ins + n_tup_upd + n_tup_del", "pg_stat_user_tables", table);
        assert!((2..100).contains(&writes), "{table}: {writes}");
    }
    pair.assert_equal();
}

#[test]
fn a_row_that_came_and_went_still_meets_the_targets_own() {
    let pair = Pair::streaming(
        "CREATE TABLE t (id int PRIMARY KEY, name text); CREATE UNIQUE INDEX ON t (lower(name))",
    );
    pair.source.sql(&repeat(50, "INSERT INTO t VALUES (i, 'n' || i); DELETE FROM t WHERE id = i;"));
    for (row, key) in [("(7, 'mine')", "(id)=(7)"), ("(100, 'N9')", "(id)=(9)")] {
        pair.target.sql(&format!("TRUNCATE t; INSERT INTO t VALUES {row}"));
        pair.run("--no-copy").failed(&[key, "23505"]);
        assert_eq!(pair.target.count("t"), 1);
    }
}

#[test]
fn identity_full_uses_any_index_and_otherwise_one_scan() {
    let indexes = [
        ("pair", "CREATE UNIQUE INDEX ON pair (b, a)"),
        ("plain", "CREATE INDEX ON plain (k, a)"),
        ("hashed", "CREATE INDEX ON hashed USING hash (k)"),
        ("parted", "DROP TABLE parted; CREATE TABLE parted (a int, b int, k text) PARTITION BY LIST (b);
                    CREATE TABLE parted_1 PARTITION OF parted DEFAULT; CREATE INDEX ON parted_1 (k)"),
        ("bare", ""),
    ];
    let pair = Pair::new("");
    for (table, index) in indexes {
        pair.both(&format!(
            "CREATE TABLE {table} (a int, b int, k text); ALTER TABLE {table} REPLICA IDENTITY FULL"
        ));
        pair.target.sql(index);
        pair.both(&format!("INSERT INTO {table} SELECT g, g % 3, nullif('k' || g, 'k50') FROM generate_series(1, 5000) g"));
    }
    pair.publish();
    pair.create_slot();
    for (table, _) in indexes {
        pair.source.sql(&format!(
            "UPDATE {table} SET b = 7 WHERE a % 50 = 0; DELETE FROM {table} WHERE a % 50 = 1"
        ));
    }
    catch_up(&pair, "");
    for (table, _) in indexes {
        let read =
            sum(&pair, "seq_tup_read + coalesce(idx_tup_fetch, 0)", "pg_stat_user_tables", table);
        // A hash index has no NULLs, so that one row takes a scan.
        let scans = u64::from(["bare", "hashed"].contains(&table));
        assert!((scans * 5000..scans * 5000 + 500).contains(&read) && read > 0, "{table}: {read}");
    }
    pair.assert_equal();
}

#[test]
fn statistics_of_one_row_do_not_make_a_set_quadratic() {
    let pair = Pair::streaming(
        "CREATE TABLE single (id uuid PRIMARY KEY, g int, n int); CREATE TABLE listed (id int[] PRIMARY KEY, g int, n int);
         CREATE TABLE rival (id int, g int, n int, PRIMARY KEY (g, id), UNIQUE (g, n, id)); CREATE INDEX ON rival (g);
         CREATE TABLE parted (id int PRIMARY KEY, g int, n int)",
    );
    pair.target.sql(&format!(
        "DROP TABLE parted; CREATE TABLE parted (id int PRIMARY KEY, g int, n int) PARTITION BY RANGE (id); {}",
        repeat(70, "EXECUTE format('CREATE TABLE parted_%s PARTITION OF parted FOR VALUES FROM (%s) TO (%s)', i, i * 1e4 - 1e4, i * 1e4);")
    ));
    let tables = [
        ("single", "md5(g::text)::uuid"),
        ("listed", "ARRAY[g]"),
        ("rival", "g"),
        ("parted", "g * 10"),
    ];
    for (table, key) in tables {
        let fill = |rows| {
            format!("INSERT INTO {table} SELECT {key}, 0, 0 FROM generate_series(1, {rows}) g")
        };
        pair.target.each(&format!(
            "{}\nDELETE FROM {table} WHERE ctid <> (SELECT max(ctid) FROM {table})\nVACUUM ANALYZE {table}\nDELETE FROM {table}",
            fill(900)
        ));
        pair.source.sql(&fill(3000));
    }
    catch_up(&pair, "");
    for (table, _) in tables {
        pair.source.sql(&format!(
            "UPDATE {table} SET n = 1; DELETE FROM {table} WHERE md5(id::text) < '8'"
        ));
    }
    catch_up(&pair, "");
    for (table, _) in tables {
        let read = sum(&pair, "idx_tup_read", "pg_stat_user_indexes", table)
            + sum(&pair, "seq_tup_read", "pg_stat_user_tables", table);
        assert!((3000..40_000).contains(&read), "{table}: {read}");
    }
    pair.assert_equal();
}

#[test]
fn conflicts_and_missing_rows_are_resolved_with_no_serial_retry() {
    for (policy, kept, counts) in
        [("skip", "1000|1900", "1000|100"), ("overwrite", "0|3000", "1000|100")]
    {
        let pair = Pair::streaming("CREATE TABLE t (id int PRIMARY KEY, u int UNIQUE, v text)");
        pair.source.sql("INSERT INTO t SELECT g, g, 'old' FROM generate_series(1, 1000) g");
        pair.catch_up();
        pair.target.sql(
            "DELETE FROM t WHERE id % 10 = 0; INSERT INTO t SELECT g, g, 'local' FROM generate_series(1001, 1500) g;
             INSERT INTO t SELECT -g, g, 'local' FROM generate_series(1501, 2000) g",
        );
        pair.source.sql(&repeat(1000, "UPDATE t SET v = 'source' WHERE id = i; COMMIT;"));
        pair.source.sql("INSERT INTO t SELECT g, g, 'source' FROM generate_series(1001, 3000) g");
        let output = catch_up(&pair, &format!("--on-conflict {policy}")).says(&[
            "UPDATE on public.t with key (id)=(990) found no row",
            "INSERT on public.t with key (id)=(1010) hit a conflict",
            "and 990 more such rows",
        ]);
        assert_eq!(output.stderr.matches("found no row on the target").count(), 100);
        assert_eq!(pair.target.value("SELECT count(*) FILTER (WHERE v = 'local'), count(*) FILTER (WHERE v = 'source') FROM t"), kept);
        assert_eq!(
            pair.target.value("SELECT conflicts, missing_rows FROM pgmi.subscription"),
            counts
        );
    }
}

#[test]
fn a_conflict_is_found_although_a_later_change_of_the_set_would_clear_it() {
    let take = "UPDATE t SET u = -1 WHERE id = 900";
    for (takes_value, clears_it) in [
        (take, "UPDATE t SET v = 1 WHERE id = 10"),
        (take, "DELETE FROM t WHERE id = 10"),
        ("INSERT INTO t VALUES (2000, -1)", "UPDATE t SET v = 1 WHERE id = 10"),
    ] {
        let pair = Pair::streaming("CREATE TABLE t (id int PRIMARY KEY, u int UNIQUE, v int)");
        pair.source.sql("INSERT INTO t SELECT g, g FROM generate_series(1, 1000) g");
        pair.catch_up();
        pair.target.sql("UPDATE t SET u = -1 WHERE id = 10");
        pair.source.sql(&format!(
            "UPDATE t SET v = 1 WHERE id BETWEEN 11 AND 899; {takes_value}; {clears_it}"
        ));
        catch_up(&pair, "--on-conflict skip").says(&["hit a conflict"]);
        assert_eq!(pair.target.value("SELECT conflicts FROM pgmi.subscription"), "1");
        assert_eq!(pair.target.count("t WHERE u = -1"), 0);
    }
}

#[test]
fn a_replica_trigger_sees_every_earlier_change_and_leaves_other_tables_their_sets() {
    let pair = Pair::streaming(
        "CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (n int); CREATE TABLE watched (n int); INSERT INTO a VALUES (1, 0)",
    );
    pair.target.sql(
        "CREATE TABLE seen (n int, a int, b int8);
         CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN INSERT INTO seen SELECT NEW.n, a.n, (SELECT count(*) FROM b) FROM a; RETURN NEW; END';
         CREATE TRIGGER look BEFORE INSERT ON watched FOR EACH ROW EXECUTE FUNCTION look();
         ALTER TABLE watched ENABLE REPLICA TRIGGER look",
    );
    pair.source.sql(&repeat(1000, "UPDATE a SET n = i; INSERT INTO b VALUES (i); INSERT INTO watched SELECT i WHERE i % 300 = 0;"));
    catch_up(&pair, "");
    assert_eq!(pair.target.rows("TABLE seen"), ["300|300|300", "600|600|600", "900|900|900"]);
    assert_eq!(sum(&pair, "n_tup_upd", "pg_stat_user_tables", "a"), 4);
    pair.assert_equal();
}

#[test]
fn more_tables_than_prepared_statements_take_turns() {
    let pair = Pair::new("");
    pair.both(&repeat(
        1100,
        "EXECUTE format('CREATE TABLE t_%s (id int PRIMARY KEY, n int)', i); COMMIT;",
    ));
    pair.publish_as("FOR ALL TABLES");
    pair.create_slot();
    let client = pair.start("--no-copy");
    for round in 0..3 {
        pair.source.sql(&repeat(
            1100,
            &format!("EXECUTE format('INSERT INTO t_%s VALUES ({round}, 0); UPDATE t_%1$s SET n = 1 WHERE id = 0', i); COMMIT;"),
        ));
        pair.settle();
    }
    assert_eq!(client.metric("replays_total") + client.metric("missing_rows_total"), 0.0);
    pair.source.assert_same(&pair.target, &[1, 555, 1100].map(|n| format!("public.t_{n}")));
    assert_eq!(client.metric("updated_rows_total"), 3300.0);
}

/// Pairs of rows swap their unique values, each by way of the value 0.
fn swaps() -> Pair {
    let pair = Pair::new(
        "CREATE TABLE t (id int PRIMARY KEY, v int UNIQUE); INSERT INTO t SELECT g, g FROM generate_series(1, 12000) g",
    );
    pair.publish();
    pair.create_slot();
    pair.source.each(
        "SET synchronous_commit = off
         DO $$ BEGIN FOR i IN 1..6000 LOOP UPDATE t SET v = 0 WHERE id = 2 * i; UPDATE t SET v = 2 * i WHERE id = 2 * i - 1; \
            UPDATE t SET v = 2 * i - 1 WHERE id = 2 * i; COMMIT; END LOOP; END $$",
    );
    pair
}

#[test]
fn swaps_of_unique_values_are_written_in_one_round() {
    let pair = swaps();
    let mut run = pair.command("run --publication pub --until now --no-copy");
    let output = Process::spawn(run.env("PGMI_LOG", "pgmi=debug")).wait().succeeded();
    pair.assert_equal();
    let writes: Vec<&str> =
        output.stderr.lines().filter(|line| line.contains("round(s)")).collect();
    assert!(
        !writes.is_empty() && writes.iter().all(|line| line.contains(" in 1 round")),
        "{writes:?}"
    );
}

#[test]
fn swaps_keep_the_targets_own_columns_and_do_not_write_one_value_without_bound_in_one_commit() {
    let pair = swaps();
    pair.target.sql("ALTER TABLE t ADD own int; UPDATE t SET own = id");
    pair.catch_up();
    pair.assert_equal();
    assert_eq!(pair.target.count("t WHERE own = id"), 12000);
    assert_eq!(
        pair.target.count("(SELECT FROM t GROUP BY xmin::text HAVING count(*) > 4200) q"),
        0
    );
}
