//! `pgmi check`, and the same mistakes when they reach `pgmi run`. Each names its fix.

use std::os::unix::fs::PermissionsExt;

use pgmi_harness::Role;

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text)";
const CHECK: &str = "check --publication pub";

#[track_caller]
fn both_fail(pair: &Pair, words: &[&str]) -> Output {
    pair.run("").failed(words);
    pair.pgmi(CHECK).failed(words)
}

#[test]
fn a_good_pair_passes_with_warnings_and_nothing_is_changed() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::new(TABLE);
    pair.source.sql(
        "CREATE TABLE keyless (n int); CREATE UNLOGGED TABLE cache AS SELECT 1 AS n; CREATE TABLE private AS SELECT 1 AS n;
         SELECT lo_create(0); CREATE PUBLICATION pub FOR TABLE t, keyless",
    );
    pair.pgmi(CHECK).failed(&["no table public.keyless"]);
    let _open = pair.source.open("BEGIN; SELECT txid_current()");
    pair.pgmi("check --publication pub --copy-schema").succeeded().says(&[
        "public.keyless has no replica identity",
        "no pgmi_output extension",
        "max_slot_wal_keep_size",
        "unlogged table(s) public.cache",
        "unpublished table(s) public.private",
        "1 large object",
        "with 6 warning(s)",
    ]);
    assert_eq!(
        pair.source.count("pg_replication_slots")
            + pair.target.count("pg_namespace WHERE nspname = 'pgmi'"),
        0
    );
}

#[test]
fn a_missing_publication_table_or_column_comes_with_the_statement_that_makes_it() {
    let pair = Pair::new("");
    pair.source.sql(TABLE);
    pair.source.sql(&both_fail(&pair, &["no publication pub"]).fixes("source"));
    pair.target.sql(&both_fail(&pair, &["no table public.t"]).fixes("target"));
    pair.target.sql("ALTER TABLE t DROP v");
    pair.target.sql(&both_fail(&pair, &["public.t has no column v"]).fixes("target"));
    pair.target.sql("INSERT INTO t VALUES (1)");
    assert!(!both_fail(&pair, &["did not put there", "--no-copy"]).mentions("TRUNCATE"));
    pair.target.sql("DELETE FROM t");
    assert_eq!(pair.source.count("pg_replication_slots"), 0);
    pair.target.sql("ALTER TABLE t ALTER id TYPE int2, ADD needed int NOT NULL");
    pair.target.sql(
        &pair.pgmi(CHECK).failed(&["needed", "integer on the source and smallint"]).fixes("target"),
    );
    pair.pgmi(CHECK).succeeded();
}

#[test]
fn the_sources_settings_are_checked() {
    let mut pair = Pair::with("wal_level = replica", TABLE);
    pair.source.sql("SET client_min_messages = error; CREATE PUBLICATION pub FOR TABLE t");
    both_fail(&pair, &["wal_level = logical"]);
    let mut restart = |settings: &str| {
        pair.source_server.stop().unwrap();
        pair.source_server.configure(settings).unwrap();
        pair.source_server.resume().unwrap();
    };
    restart("wal_level = logical\nmax_replication_slots = 1\nmax_wal_senders = 1");
    pair.source.sql("SELECT pg_create_physical_replication_slot('taken')");
    both_fail(&pair, &["max_replication_slots"]);
    pair.pgmi("check --publication pub --slot taken").failed(&["is a physical slot"]);
    pair.source.sql("SELECT pg_drop_replication_slot('taken')");
    let _client = pair.start("--no-copy");
    pair.pgmi("check --publication pub --slot second").failed(&["no free WAL sender"]);
}

#[test]
fn a_missing_or_unlisted_plugin_is_named() {
    let pair = Pair::of(start_cluster(Role::Bare, ""), start_cluster(Role::Target, ""), TABLE);
    let both_fail = |pair: &Pair, words: &[&str]| {
        pair.run("--plugin pgmi_output").failed(words);
        pair.pgmi(&format!("{CHECK} --plugin pgmi_output")).failed(words)
    };
    pair.source.sql("CREATE PUBLICATION pub FOR TABLE t");
    if pair.source.count("pg_settings WHERE name = 'output_plugin_libraries'") == 1 {
        pair.source.each("ALTER SYSTEM SET output_plugin_libraries = pgoutput, test_decoding\nSELECT pg_reload_conf()");
        pair.source.wait_for("current_setting('output_plugin_libraries') !~ 'pgmi'");
        let fix = both_fail(&pair, &["'pgoutput', 'test_decoding', 'pgmi_output'"]).fixes("source");
        pair.source.each(&fix.replace("; ", ";\n"));
        pair.source.wait_for("current_setting('output_plugin_libraries') ~ 'pgmi'");
    }
    both_fail(&pair, &["install the plugin", "make install"]);
}

#[test]
fn the_grants_that_check_names_are_enough_for_a_whole_migration() {
    let mut pair = Pair::new("CREATE ROLE mover LOGIN; CREATE TABLE t (id serial PRIMARY KEY)");
    pair.source.sql("INSERT INTO t DEFAULT VALUES");
    pair.publish();
    pair.source.use_role("mover");
    if pair.target_server.install.major >= 15 {
        pair.target.use_role("mover");
        let fixes = pair
            .pgmi(CHECK)
            .failed(&["session_replication_role", "CREATE ON DATABASE", "privilege on public.t"])
            .fixes("target");
        pair.target.sql(&fixes);
    }
    pair.source
        .sql(&pair.pgmi(CHECK).failed(&["REPLICATION", "may not read public.t"]).fixes("source"));
    pair.pgmi(CHECK).succeeded();
    pair.run("").succeeded();
    pair.source.each("INSERT INTO t DEFAULT VALUES\nDELETE FROM t WHERE id = 1");
    pair.source.sql(
        &pair
            .pgmi("cutover --no-fence --ignore-schema")
            .failed(&["SELECT ON ALL SEQUENCES"])
            .fixes("source"),
    );
    pair.target.sql("GRANT UPDATE ON ALL SEQUENCES IN SCHEMA public TO mover");
    for command in ["resync t", "cutover --no-fence --ignore-schema", "status", "drop"] {
        pair.pgmi(command).succeeded();
    }
    pair.assert_equal();
}

#[test]
fn copy_schema_names_a_missing_extension_and_an_old_pg_dump() {
    let pair = Pair::new(TABLE);
    pair.publish();
    pair.source.sql("CREATE EXTENSION citext; UPDATE pg_extension SET extname = 'rare' WHERE extname = 'citext'");
    pair.pgmi("check --publication pub --copy-schema").failed(&["extension rare"]);

    let old = pair.source_server.dir().join("pg_dump");
    std::fs::write(&old, "#!/bin/sh\necho 'pg_dump (PostgreSQL) 13.4'\n").unwrap();
    std::fs::set_permissions(&old, std::fs::Permissions::from_mode(0o755)).unwrap();
    let output = Process::spawn(
        pair.command("check --publication pub --copy-schema").env("PATH", pair.source_server.dir()),
    )
    .wait();
    // A pg_dump in its packaged place is found even when the PATH has an older one.
    let is_packaged = (pair.major().max(14)..=19).any(|major| {
        std::path::Path::new(&format!("/usr/lib/postgresql/{major}/bin/pg_dump")).exists()
    });
    output.says(&[if is_packaged { "ok       pg_dump" } else { "there is only pg_dump 13" }]);
}
