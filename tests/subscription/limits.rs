//! Work that outgrows a buffer or a disk.

use std::process::Command;

use crate::support::*;

fn check_large(values: u64, tables: u64, largest: u64) {
    let pair = Pair::with(
        "max_locks_per_transaction = 256",
        "CREATE TABLE t (id int PRIMARY KEY, b bytea)",
    );
    pair.both(&format!("DO $$ BEGIN FOR i IN 1..{tables} LOOP EXECUTE format('CREATE TABLE t_%s (n int)', i); COMMIT; END LOOP; END $$"));
    pair.publish();
    let _client = pair.start("");
    pair.source.each(&format!(
        "INSERT INTO t SELECT g, convert_to(repeat(md5(g::text), 65536), 'UTF8') FROM generate_series(1, {values}) g
         DO $$ BEGIN FOR i IN 1..{tables} LOOP EXECUTE format('INSERT INTO t_%s VALUES (1)', i); END LOOP; END $$
         INSERT INTO t VALUES (0, convert_to(repeat('z', {largest}), 'UTF8'))"
    ));
    let digest = "SELECT id, md5(b) FROM t ORDER BY id";
    let expected = pair.source.rows(digest);
    pair.settle();
    assert_eq!(pair.target.rows(digest), expected);
    pair.source.assert_same(&pair.target, &pair.source.tables()[1..]);
    pair.pgmi("resync t").succeeded();
    assert_eq!(pair.target.rows(digest), expected);
    pair.pgmi("verify").succeeded();
}

#[test]
fn large_values_and_many_tables_arrive() {
    check_large(40, 300, 70_000_000);
}

#[test]
#[ignore = "slow"]
fn a_transaction_past_a_gigabyte_5000_tables_and_a_600_megabyte_value_arrive() {
    check_large(700, 5000, 600_000_000);
}

/// A transaction that does not compress, so that it outgrows the spool's memory.
fn with_large_backlog() -> Pair {
    let pair =
        Pair::streaming("CREATE EXTENSION pgcrypto; CREATE TABLE t (id int PRIMARY KEY, b bytea)");
    pair.source.sql("INSERT INTO t SELECT g, gen_random_bytes(1000) FROM generate_series(1, 45000) g; DELETE FROM t WHERE id = 1");
    pair
}

#[test]
fn a_full_spool_is_a_clear_stop_that_loses_nothing() {
    let pair = with_large_backlog();
    pair.run("--no-copy --spool-dir /nonexistent").failed(&["/nonexistent", "--spool-dir"]);
    let dir = tempfile::tempdir().unwrap();
    let arguments = format!(
        "run --publication pub --no-copy --until now --apply-jobs 2 --spool-dir {}",
        dir.path().display()
    );
    // A limit on the size of files fails a write as a full disk does.
    let (client, mut limited) = (pair.command(&arguments), Command::new("sh"));
    limited
        .args(["-c", "ulimit -f 2048; exec \"$@\"", "sh"])
        .arg(client.get_program())
        .args(client.get_args());
    limited.envs(client.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Process::spawn(&mut limited).wait().failed(&["cannot use the spool", "nothing is lost"]);
    assert_eq!(pair.target.count("t"), 0);
    pair.pgmi(&arguments).succeeded();
    pair.assert_equal();
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn a_full_disk_on_the_target_is_a_clear_stop_that_loses_nothing() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    let file =
        pair.target_server.data_dir().join(pair.target.value("SELECT pg_relation_filepath('t')"));
    std::fs::remove_file(&file).unwrap();
    std::os::unix::fs::symlink("/dev/full", &file).unwrap();
    pair.source.sql("INSERT INTO t VALUES (1)");
    let stop = pair
        .pgmi("run --publication pub --no-copy")
        .failed(&["53100", "free disk space on the target"]);
    assert!(!stop.mentions("pgmi skip"), "{stop:?}");
    pair.target.sql("DROP TABLE t; CREATE TABLE t (n int)");
    pair.catch_up();
    pair.assert_equal();
}
