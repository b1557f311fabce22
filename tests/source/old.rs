//! What only a source of 10 to 13 has. Each test says that it was skipped on another version.

use crate::support::*;

/// `None` unless the source is older than this version.
fn before(major: u32, schema: &str) -> Option<Pair> {
    let pair = Pair::new("");
    if pair.major() >= major {
        skip(&format!("it needs a source before PostgreSQL {major}"));
        return None;
    }
    // From 15 on, a new database lacks this grant, and a cutover would name that as a difference.
    pair.source.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC");
    pair.both(schema);
    Some(pair)
}

#[test]
fn a_truncate_that_was_not_sent_is_found_and_followed() {
    let schema = "CREATE TABLE keyed (id int PRIMARY KEY, v text); CREATE TABLE bare (n int); CREATE TABLE vacuumed (n int)";
    let Some(pair) = before(11, schema) else { return };
    let fill = |value: &str, rows: u32| {
        format!(
            "INSERT INTO keyed SELECT g, '{value}' FROM generate_series(1, {rows}) g; INSERT INTO bare SELECT generate_series(1, {rows})"
        )
    };
    pair.source.sql(&format!("{}; INSERT INTO vacuumed VALUES (1)", fill("first", 900)));
    pair.publish();
    pair.run("").succeeded();

    pair.source
        .each(&format!("TRUNCATE keyed, bare; {}\nVACUUM FULL vacuumed", fill("second", 500)));
    let output = pair.run("").succeeded().says(&["TRUNCATE on PostgreSQL 10"]);
    assert!(!output.mentions("vacuumed has to be"), "{output:?}");
    pair.assert_equal();

    // The new rows meet the old ones' keys before the next reading of the catalog.
    let mut client = pair.start("");
    pair.source.sql(&format!("TRUNCATE keyed, bare; {}", fill("third", 100)));
    pair.target.wait_for("(SELECT count(*) = 100 FROM bare) AND (SELECT count(*) = 100 AND min(v) = 'third' FROM keyed)");
    pair.settle_or_exit(&mut client);
    pair.source.sql("TRUNCATE keyed");
    pair.pgmi("cutover --fence").succeeded();
    pair.assert_equal();
}

#[test]
fn a_truncate_that_was_not_sent_takes_no_row_of_another_writer() {
    let Some(pair) = before(
        11,
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE archive (id int PRIMARY KEY)",
    ) else {
        return;
    };
    pair.source.sql("INSERT INTO t VALUES (1); INSERT INTO archive VALUES (1); CREATE PUBLICATION inserts FOR TABLE archive WITH (publish = 'insert')");
    pair.publish_as("FOR TABLE t");
    let run = || pair.pgmi("run --publication pub,inserts --until now");
    run().succeeded();
    pair.source.sql("TRUNCATE archive");
    run().succeeded();
    pair.target.sql("INSERT INTO t VALUES (2)");
    pair.source.sql("TRUNCATE t");
    run().failed(&["another writer's", "pgmi resync public.t"]);
    assert_eq!(pair.target.rows("TABLE t UNION ALL TABLE archive ORDER BY 1"), ["1", "1", "2"]);
}

const LARGE_ROWS: u64 = 400_000;

fn with_large_table() -> Option<Pair> {
    let pair = before(14, "CREATE TABLE t (id int PRIMARY KEY, v text)")?;
    // The hole is longer than the blocks of one commit.
    pair.source.each(&format!(
        "INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, {LARGE_ROWS} + 100000) g\nDELETE FROM t WHERE id BETWEEN 200001 AND 300000"
    ));
    pair.publish();
    Some(pair)
}

/// How many rows sequential scans of `t` have read, once that is at least this many.
fn rows_scanned(pair: &Pair, at_least: u64) -> u64 {
    let query = "SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 't'";
    pair.source.wait_for(&format!("({query}) >= {at_least} AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgmi')"));
    // The collector writes its file at most twice a second.
    pair.source.value(&format!("SELECT pg_sleep(0.6); {query}")).parse().unwrap()
}

#[test]
fn a_first_copy_scans_its_table_once() {
    let Some(pair) = with_large_table() else { return };
    let before = rows_scanned(&pair, 0);
    pair.run("--copy-jobs 3").succeeded();
    assert_eq!(rows_scanned(&pair, before + LARGE_ROWS) - before, LARGE_ROWS);
    pair.assert_equal();
}

#[test]
fn a_scan_that_was_killed_resumes_at_its_last_commit() {
    let Some(pair) = with_large_table() else { return };
    let killed =
        pair.failing("after-copy-chunk=9*off->return", "run --publication pub --until now").wait();
    assert_eq!(killed.code, None);
    let kept = pair.target.count("t");
    assert!((1..LARGE_ROWS).contains(&kept), "{kept}");
    pair.source
        .sql("UPDATE t SET v = 'changed' WHERE id % 1000 = 0; DELETE FROM t WHERE id % 1000 = 1");
    pair.run("").succeeded().says(&["the copy of public.t resumes at"]);
    pair.assert_equal();
}

#[test]
fn a_scan_gives_way_to_ddl_and_goes_on() {
    let Some(pair) = with_large_table() else { return };
    let client = pair.spawn("--until now --max-rate 6M");
    pair.target.wait_for("EXISTS (TABLE t)");
    pair.source.sql("SET lock_timeout = '3s'; LOCK t");
    assert!(pair.target.count("t") < LARGE_ROWS);
    client.wait().succeeded().says(&["has to wait"]);
    pair.assert_equal();
}

#[test]
fn floats_arrive_unchanged_and_differ_only_if_a_bit_does() {
    let schema = "CREATE TYPE reading AS (label text, low real, high float8[]); CREATE TYPE span AS RANGE (subtype = float8); CREATE DOMAIN share AS real;
        CREATE TABLE keyed (id float8 PRIMARY KEY, r real, d share, list real[], own reading[], s span, p point, c circle, shape polygon);
        CREATE TABLE whole (LIKE keyed); ALTER TABLE whole REPLICA IDENTITY FULL; CREATE TABLE wider (id int PRIMARY KEY, f float8, r real)";
    let Some(pair) = before(12, schema) else { return };
    pair.target.sql("ALTER TABLE wider ALTER f TYPE numeric, ALTER r TYPE float8");
    let rows = |first: u32| {
        format!(
            "WITH added AS (INSERT INTO keyed SELECT g / 10.0, f, f, ARRAY[f, NULL], ARRAY[('0.10', f, ARRAY[f])::reading, NULL], span(0.1, g), point(f, 0.1), \
             circle(point(0.3, f), 0.7), polygon(box(point(0, 0.1), point(1.1, g))) \
             FROM generate_series({first}, {first} + 299) g, CAST((ARRAY[(g / 7.0)::text, '0.1', '-0', 'NaN', '1e-30', NULL])[1 + g % 6] AS float8) AS f RETURNING *) \
             INSERT INTO whole TABLE added; INSERT INTO wider SELECT g, g / 10.0, g / 10.0 FROM generate_series({first}, {first} + 9) g"
        )
    };
    pair.source.sql(&rows(1));
    pair.publish();
    pair.run("").succeeded();
    pair.source.each(&format!(
        "{}\nUPDATE keyed SET r = 'Infinity'::real - 'Infinity' WHERE id = 0.3\nUPDATE whole SET id = -id WHERE id < 2\nDELETE FROM whole WHERE id > 50",
        rows(301)
    ));
    assert!(!pair.run("").succeeded().mentions("no row"));
    let tables = ["public.keyed".to_owned(), "public.whole".to_owned()];
    pair.source.assert_same(&pair.target, &tables);
    pair.pgmi("verify").says(&["3 table(s) equal"]);

    for change in [
        "id = 0.7000000000000001",
        "d = 0.10000001",
        "list[1] = 0.10000001",
        "own[1].high[1] = 0.10000000000000002",
        "own[1].label = '0.1'",
        "s = span(0.10000000000000002, 7)",
        "p[1] = 0.10000000000000002",
    ] {
        pair.target.sql(&format!("UPDATE keyed SET {change} WHERE id = 0.7"));
        pair.pgmi("verify keyed").failed(&["DIFFERENT"]);
        pair.pgmi("verify keyed --repair");
        pair.source.assert_same(&pair.target, &tables);
    }
}

#[test]
fn with_oids_is_a_stop_whose_fix_works() {
    let Some(pair) = before(12, "") else { return };
    pair.source.sql("CREATE TABLE \"Parent\" (id int PRIMARY KEY) WITH OIDS; CREATE TABLE child () INHERITS (\"Parent\"); INSERT INTO child VALUES (1)");
    pair.pgmi("migrate --dry-run").failed(&["public.\"Parent\" is WITH OIDS"]);
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi("check --publication pub --copy-schema").failed(&["SET WITHOUT OIDS"]);
    let stop = pair.run("--copy-schema").failed(&["is WITH OIDS"]);
    assert_eq!(pair.source.count("pg_replication_slots"), 0);
    pair.source.sql(&stop.fixes("source"));
    pair.run("--copy-schema").succeeded();
    pair.source.sql("ALTER TABLE child SET WITH OIDS");
    pair.pgmi("cutover --fence").failed(&["public.child is WITH OIDS"]);
}

#[test]
fn a_table_that_is_hashed_by_an_enum_is_refused_where_it_cannot_be_routed() {
    let Some(pair) = before(13, "").filter(|pair| pair.needs(11)) else { return };
    pair.source.sql(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE moods (m mood) PARTITION BY HASH (m); CREATE TABLE other (n int);
         CREATE TABLE moods_0 PARTITION OF moods FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
    );
    pair.pgmi("migrate --until now").failed(&["--exclude-table public.moods"]);
    pair.pgmi("migrate --until now --exclude-table public.moods").succeeded();
}

#[test]
fn the_source_s_own_pg_dump_is_not_taken() {
    let Some(pair) = before(14, "") else { return };
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY)");
    pair.publish();
    let mut command = pair.command("run --publication pub --copy-schema --until now");
    let output = Process::spawn(command.env("PATH", &pair.source_server.install.bin_dir)).wait();
    // pgmi also looks where packages put it.
    match (14..=19).any(|major| {
        std::path::Path::new(&format!("/usr/lib/postgresql/{major}/bin/pg_dump")).exists()
    }) {
        true => output.succeeded(),
        false => output.failed(&["needs pg_dump 14 or later"]),
    };
}

#[test]
fn a_way_back_is_refused_from_the_start_and_before_the_fence() {
    let Some(pair) = before(14, "CREATE TABLE t (id int PRIMARY KEY)") else { return };
    const WHY: &str = "pgmi writes only to 14 or later";
    pair.pgmi("migrate --dry-run").succeeded().says(&["--reverse will not be possible", WHY]);
    pair.publish();
    let check =
        pair.pgmi("check --publication pub").succeeded().says(&["--reverse is not possible", WHY]);
    assert!(!check.mentions("pgmi_output"), "{check:?}");
    pair.run("").succeeded();
    let mut application = pair.source.session();
    pair.pgmi("cutover --fence --reverse").failed(&[WHY]);
    application.sql("INSERT INTO t VALUES (1)");
    pair.swapped("other", "run --publication pub --until now").wait().failed(&[WHY, "swapped"]);
    pair.pgmi("cutover --fence").succeeded();
    pair.assert_equal();
}

#[test]
fn on_10_ddl_is_refused_and_stops_a_move_until_the_target_has_it_too() {
    let Some(pair) = before(11, "") else { return };
    pair.source.sql("CREATE TABLE t (id int PRIMARY KEY, n int)");
    pair.pgmi("migrate --ddl --dry-run").failed(&["--ddl needs 11 or later"]);
    let mut client = Process::spawn(&mut pair.command("migrate"));
    client.wait_for_log("streaming from");
    const DDL: &str = "CREATE INDEX by_n ON public.t USING btree (n);";
    pair.source.sql(DDL);
    client.wait().failed(&["let all DDL wait", "the target lacks index public.by_n", DDL]);
    pair.pgmi("migrate --until now").failed(&["the schema has changed"]);
    pair.target.sql(DDL);
    pair.pgmi("migrate --until now").succeeded();
    pair.pgmi("cutover --fence").succeeded();
}

#[test]
fn a_role_that_is_no_superuser_gets_fixes_that_work_there() {
    let Some(mut pair) = before(14, "").filter(|pair| pair.needs(11)) else { return };
    pair.source.sql("CREATE ROLE mover LOGIN REPLICATION; CREATE SCHEMA own; CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE own.u (); GRANT SELECT ON t TO mover");
    pair.publish_as("FOR TABLE t");
    pair.source.use_role("mover");
    let run = || pair.run("--copy-schema --ddl --no-acl");
    let version = format!("--source-version {}", pair.major());
    run().failed(&[&version]);
    pair.source.sql(&pair.pgmi(&format!("capture-sql {version}")).succeeded().stdout);
    pair.source.sql(&run().failed(&["may not read own.u"]).fixes("source"));
    run().succeeded();
    pair.source.sql("ALTER TABLE t ADD n int; INSERT INTO t VALUES (1, 2)");
    run().succeeded();
    assert_eq!(pair.target.rows("TABLE t"), ["1|2"]);
}

#[test]
fn a_slot_whose_maker_died_before_it_saved_anything_is_taken_up_again() {
    let Some(pair) = before(14, "CREATE TABLE t (id serial PRIMARY KEY)") else { return };
    pair.publish();
    // The slot has to wait for this transaction, so its WAL spans as much as that of a slot that was read.
    let mut writer = pair.source.open("BEGIN; INSERT INTO t DEFAULT VALUES");
    let doomed = pair.failing("after-create-slot=return", "run --publication pub");
    pair.source.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    writer.sql("COMMIT");
    assert_eq!(doomed.wait().code, None);
    assert_eq!(
        pair.source.count("pg_replication_slots WHERE confirmed_flush_lsn - restart_lsn > 96"),
        1
    );
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_fence_goes_up_and_down_beside_a_publication_of_all_tables() {
    let Some(pair) = before(12, "CREATE TABLE t (id int PRIMARY KEY)") else { return };
    pair.source.sql("SELECT lo_create(0)");
    pair.publish_as("FOR ALL TABLES");
    pair.run("").succeeded();
    let cutover = "cutover --fence --leave-behind large-objects";
    assert_eq!(pair.failing("cutover-fenced=return", cutover).wait().code, None);
    pair.pgmi("cutover --abort").succeeded().says(&["the fence is lifted"]);
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.pgmi(cutover).succeeded();
    pair.assert_equal();
}
