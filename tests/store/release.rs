//! Upgrading from an earlier release: the state that its client leaves, also after a kill in every phase.
//! `make test-release` builds it; otherwise these are skipped.

use std::path::PathBuf;
use std::process::Command;

use pgmi_harness::target_dir;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const SCHEMA: &str = "CREATE TABLE big (id int PRIMARY KEY, v text); CREATE TABLE log (n int);
    CREATE TABLE child (id int PRIMARY KEY REFERENCES big, n numeric); CREATE INDEX ON child (n);
    CREATE TABLE root (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE leaf PARTITION OF root FOR VALUES FROM (0) TO (1000000); CREATE TABLE leaving (n int)";
const TRAFFIC: &str = "INSERT INTO log SELECT generate_series(1, 5000)
    INSERT INTO root SELECT coalesce(max(id), 0) + 1 FROM root; UPDATE big SET v = md5(v) WHERE id % 100 = 0
    DELETE FROM child WHERE id = (SELECT min(id) FROM child); UPDATE child SET n = n + 0.5";

struct Release {
    dir: PathBuf,
    pair: Pair,
}

impl Release {
    /// The target has the schema only if `flags` has no `--copy-schema`.
    fn new(flags: &str) -> Option<Self> {
        let Some(dir) = std::env::var_os("PGMI_RELEASE") else {
            skip("it needs the last release, which make test-release builds");
            return None;
        };
        let pair =
            Pair::with(SMALL_BLOCKS, if flags.contains("--copy-schema") { "" } else { SCHEMA });
        if flags.contains("--copy-schema") {
            pair.source.sql(SCHEMA);
        }
        pair.source.sql(
            "INSERT INTO big SELECT g, repeat('x', 1000) FROM generate_series(1, 9000) g;
             INSERT INTO child SELECT g, g FROM generate_series(1, 100) g",
        );
        let filter = if pair.major() >= 15 { "WHERE (id > 0)" } else { "" };
        pair.publish_as(&format!(
            "FOR TABLE big, log, child {filter}, root, leaving WITH (publish_via_partition_root)"
        ));
        Some(Self { dir: dir.into(), pair })
    }

    fn command(&self, arguments: &str) -> Command {
        self.pair.command_at(&self.dir.join("pgmi"), arguments)
    }

    fn pgmi(&self, arguments: &str) -> Output {
        Process::spawn(&mut self.command(arguments)).wait()
    }

    /// Whether it is 0.1, whose plugin has only format 1 and whose state has version 1.
    fn is_first(&self) -> bool {
        self.pgmi("--version").mentions(" 0.1.")
    }

    fn run(&self, flags: &str) -> Output {
        self.pgmi(&format!("run --publication pub --until now {flags}"))
    }

    fn crash_at(&self, point: &str, flags: &str) {
        let mut command = self.command(&format!("run --publication pub --until now {flags}"));
        let setting =
            if point.contains('=') { format!("{point}return") } else { format!("{point}=return") };
        let output = Process::spawn(command.env("FAILPOINTS", setting)).wait();
        assert_eq!(output.code, None, "{point} was not reached: {output:?}");
    }

    /// The crash point after a part of `big` has committed. Release 0.2 copies the four small tables first.
    fn after_some_rows(&self) -> &'static str {
        if self.is_first() { "after-copy-part" } else { "after-copy-chunk=6*off->" }
    }

    fn install_plugin(&self) {
        let plugin = self.dir.join(format!("pgmi_output-{}.so", self.pair.major()));
        self.pair.source_server.replace_plugin(&plugin).unwrap();
    }

    fn upgrade_plugin(&self) {
        let plugin = target_dir().join(format!("plugin/{}/pgmi_output.so", self.pair.major()));
        self.pair.source_server.replace_plugin(&plugin).unwrap();
    }

    /// The release has cut over with a fence, and has kept a way back.
    fn after_cutover() -> Option<Self> {
        let release = Self::new("")?;
        if release.is_first() {
            skip("release 0.1 has no fence and no way back");
            return None;
        }
        release.pair.source.sql("ALTER PUBLICATION pub SET TABLE big, log, child, root, leaving");
        release.run("").succeeded();
        release.pgmi("cutover --fence --reverse").succeeded();
        Some(release)
    }

    /// This tree's client goes on from what the release left, and ends with all rows and indexes.
    #[track_caller]
    fn upgrade(&self, flags: &str) -> Output {
        let pair = &self.pair;
        pair.source.each(TRAFFIC);
        let output = pair.run(flags).succeeded();
        pair.assert_equal();
        let objects = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' UNION ALL \
                       SELECT conname FROM pg_constraint WHERE contype = 'f' ORDER BY 1";
        assert_eq!(pair.target.rows(objects), pair.source.rows(objects));
        assert_eq!(pair.target.rows("TABLE pgmi.version"), ["3"]);
        assert_eq!(
            pair.target.count("pgmi.deferred_ddl") + pair.target.count("pg_prepared_xacts"),
            0
        );
        pair.pgmi("verify").succeeded();
        output
    }
}

#[test]
fn a_plugin_or_a_relay_that_is_too_old_is_a_stop_that_an_upgrade_ends() {
    let Some(release) = Release::new("--copy-schema") else { return };
    let pair = &release.pair;
    release.install_plugin();
    release.run("--copy-schema").succeeded();
    pair.source.each(TRAFFIC);
    if release.is_first() {
        pair.run("").failed(&["pgmi_output is too old", "install this release's plugin"]);
    } else {
        let relay = format!("'{}' relay", release.dir.join("pgmi").display());
        let mut run = pair.command("run --publication pub --until now");
        Process::spawn(run.env("PGMI_RELAY", relay))
            .wait()
            .failed(&["speaks version 1", "on the relay's host"]);
    }
    release.upgrade_plugin();
    release.upgrade("").says(&["copied 0 rows"]);
    pair.assert_no_crash();
}

#[test]
fn a_first_copy_that_was_killed_is_finished() {
    for flags in ["--copy-jobs 2", "--copy-jobs 2 --copy-schema"] {
        for has_rows in [false, true] {
            let Some(release) = Release::new(flags) else { return };
            release.pair.target.sql("ALTER TABLE IF EXISTS child DROP CONSTRAINT child_id_fkey");
            if !flags.contains("--copy-schema") {
                release.pair.source.sql("ALTER TABLE child DROP CONSTRAINT child_id_fkey");
            }
            release.crash_at(
                if has_rows { release.after_some_rows() } else { "after-create-slot" },
                flags,
            );
            if has_rows {
                assert_ne!(release.pair.target.count("pgmi.deferred_ddl"), 0);
            }
            release.upgrade(flags);
        }
    }
}

#[test]
fn drop_puts_back_the_indexes_of_a_copy_that_was_killed() {
    let Some(release) = Release::new("") else { return };
    release.pair.target.sql("ALTER TABLE child DROP CONSTRAINT child_id_fkey");
    release.crash_at(release.after_some_rows(), "--copy-jobs 2");
    let key = "pg_indexes WHERE indexname = 'big_pkey'";
    assert_eq!(release.pair.target.count(key), 0);
    release.pair.pgmi("drop").succeeded();
    assert_eq!(release.pair.target.count(key), 1);
}

#[test]
fn foreign_keys_that_waited_for_the_stream_are_created() {
    let Some(release) = Release::new("--copy-schema") else { return };
    // With a slot that is older than the copy, the keys have to wait until the stream has caught up.
    release.pair.create_slot();
    release.pair.source.each(TRAFFIC);
    release.crash_at("after-receive", "--copy-schema");
    assert_eq!(release.pair.target.count("pgmi.deferred_ddl WHERE stage = 'catch_up'"), 1);
    // Release 0.2 streams beside its copy, which has then not ended yet.
    assert!(release.upgrade("--copy-schema").mentions("copied 0 rows") || !release.is_first());
}

#[test]
fn a_stream_that_was_killed_at_any_step_goes_on_with_no_copy() {
    for point in [
        "after-receive",
        "before-commit",
        "after-commit",
        "before-acknowledge",
        "after-prepare",
        "after-commit-prepared",
    ] {
        let Some(release) = Release::new("") else { return };
        release.run("").succeeded();
        release.pair.source.each(&format!("ALTER PUBLICATION pub DROP TABLE leaving\n{TRAFFIC}"));
        release.crash_at(point, if point.contains("prepare") { "--apply-jobs 3" } else { "" });
        let output = release.upgrade("").says(&["copied 0 rows"]);
        assert!(!output.mentions("warning") && !output.mentions("compared"), "{output:?}");
    }
}

#[test]
fn a_resync_that_was_killed_is_finished() {
    for (tables, loses_slot) in [("big log", false), ("--all", false), ("--all", true)] {
        let Some(release) = Release::new("") else { return };
        let pair = &release.pair;
        release.run("").succeeded();
        pair.target.sql("INSERT INTO log VALUES (-1)");
        if loses_slot {
            pair.source.wait_for("(SELECT NOT active FROM pg_replication_slots)");
            pair.source.sql("SELECT pg_drop_replication_slot('s')");
        }
        // The new snapshot waits for this transaction.
        let writer = pair.source.open("BEGIN; INSERT INTO log VALUES (0)");
        let resync = Process::spawn(&mut release.command(&format!("resync {tables}")));
        pair.source.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
        resync.signal(Signal::KILL);
        drop((resync, writer));
        if tables != "--all" {
            // The release did not record who had asked for the copy, and the row may be another writer's.
            pair.run("").failed(&[
                "1 row(s) on the target may be another writer's",
                "pgmi resync public.log",
            ]);
            pair.pgmi("resync log").succeeded();
        }
        release.upgrade("");
    }
}

#[test]
fn beside_a_released_client_commands_only_read_its_state() {
    let Some(release) = Release::new("") else { return };
    let pair = &release.pair;
    let mut client = Process::spawn(&mut release.command("run --publication pub"));
    client.wait_for_log("streaming from");
    pair.source.each(TRAFFIC);
    let version = pair.target.value("TABLE pgmi.version");
    pair.pgmi("check --publication pub").succeeded();
    for command in ["verify", "resync log", "cutover --fence"] {
        pair.pgmi(command).failed(&["a client of an earlier release is running"]);
    }
    assert_eq!(pair.target.value("TABLE pgmi.version"), version);
    let status =
        |output: Output| serde_json::from_str::<Value>(&output.succeeded().stdout).unwrap();
    let (old, new) = (status(release.pgmi("status --json")), status(pair.pgmi("status --json")));
    assert!(old.as_object().unwrap().keys().all(|key| new.get(key).is_some()));
    assert_eq!(old["tables"], new["tables"]);

    // A verify that is killed leaves its request for a pause behind.
    let writer = pair.source.open("BEGIN; INSERT INTO log VALUES (0)");
    let verify = Process::spawn(&mut release.command("verify"));
    pair.target.wait_for("EXISTS (SELECT FROM pgmi.hold)");
    drop((verify, client, writer));
    release.upgrade("").says(&["copied 0 rows"]);
    release.run("").failed(&["version 3", "upgrade pgmi"]);
}

#[test]
fn ddl_between_the_last_released_run_and_the_upgrade_is_seen() {
    let Some(release) = Release::new("") else { return };
    let pair = &release.pair;
    pair.source.each(TRAFFIC);
    release.run("").succeeded();
    pair.source.each("INSERT INTO leaving VALUES (1)\nALTER TABLE log ALTER n TYPE int USING n * 2\nGRANT SELECT ON log TO PUBLIC");
    pair.both("ALTER TABLE leaving RENAME TO staying");
    // The release did not count the rows that it wrote, so those that the source no longer has may be another writer's.
    pair.run("").failed(&["public.log was rewritten", "pgmi resync public.log"]);
    pair.pgmi("resync log").succeeded().says(&["copying 1 table(s)", "copied public.log"]);
    release.upgrade("");
}

#[test]
fn the_fence_and_the_way_back_of_the_release_take_a_rollback() {
    let Some(release) = Release::after_cutover() else { return };
    let pair = &release.pair;
    pair.target.each(TRAFFIC);
    pair.pgmi("rollback").succeeded();
    pair.assert_equal();
    pair.pgmi("drop").succeeded();
    pair.source.each(TRAFFIC);
    assert_eq!(pair.source.count("pg_namespace WHERE nspname = 'pgmi'"), 0);
}

const WRITE: &str = "UPDATE big SET v = md5(v) WHERE id = (SELECT 2 + floor(random() * 8000)); INSERT INTO log VALUES (1);
    INSERT INTO root SELECT coalesce(max(id), 0) + 1 FROM root RETURNING id";
/// A new copy would write this row again.
const UNTOUCHED: &str = "SELECT xmin, ctid FROM big WHERE id = 1";

/// Stops the release's client, and starts this tree's in its place, as the manual says.
fn replace_client(release: &Release, mut old: Process, new: impl FnOnce() -> Process) -> Process {
    old.wait_for_log("streaming from");
    old.stop();
    release.upgrade_plugin();
    let mut client = new();
    client.wait_for_log("streaming from");
    client
}

#[test]
fn a_subscription_is_upgraded_under_writes_and_ddl_with_no_new_copy() {
    let Some(release) = Release::new("--copy-schema") else { return };
    let pair = &release.pair;
    let flags = if release.is_first() { "--copy-schema" } else { "--copy-schema --ddl" };
    let alter = |column: &str| {
        if !release.is_first() {
            pair.source.sql(&format!("ALTER TABLE big ADD {column} int DEFAULT 1"));
        }
    };
    release.install_plugin();
    release.run(flags).succeeded();
    let (before, writer) = (pair.target.value(UNTOUCHED), Writer::start(&pair.source, WRITE));
    let old = Process::spawn(&mut release.command(&format!("run --publication pub {flags}")));
    alter("under_old");
    pair.settle_stream();
    let client = replace_client(&release, old, || {
        alter("in_between");
        pair.spawn(flags)
    });
    alter("under_new");
    writer.wait_for_more();
    pair.pgmi("verify").succeeded();
    let writer = writer.stop();
    pair.settle();
    assert_eq!(writer.assert_all_in(&pair.target, "root"), [""; 0]);
    pair.assert_equal();
    assert_eq!(pair.target.value(UNTOUCHED), before);
    client.stop().says(&["copied 0 rows"]);
}

#[test]
fn a_copy_that_is_upgraded_under_writes_goes_on() {
    let Some(release) = Release::new("--copy-schema") else { return };
    let pair = &release.pair;
    let writer = Writer::start(&pair.source, WRITE);
    release.crash_at(release.after_some_rows(), "--copy-schema");
    writer.wait_for_more();
    let output = pair.run("--copy-schema").succeeded();
    // Release 0.1 did not record which rows of an unfinished table it had copied.
    assert!(release.is_first() || output.mentions("the copy of public.big resumes"), "{output:?}");
    let writer = writer.stop();
    release.upgrade("").says(&["copied 0 rows"]);
    assert_eq!(writer.assert_all_in(&pair.target, "root"), [""; 0]);
}

#[test]
fn a_running_way_back_is_upgraded_under_writes_and_takes_a_rollback() {
    let Some(release) = Release::after_cutover() else { return };
    let pair = &release.pair;
    let (before, writer) = (pair.source.value(UNTOUCHED), Writer::start(&pair.target, WRITE));
    let arguments = "run --slot s_reverse --publication s_reverse --no-copy";
    let mut old = release.command(arguments);
    old.env("PGMI_SOURCE", &pair.target.for_pgmi).env("PGMI_TARGET", &pair.source.for_pgmi);
    let client =
        replace_client(&release, Process::spawn(&mut old), || pair.swapped("s_reverse", arguments));
    writer.wait_for_more();
    pair.pgmi("rollback").succeeded();
    client.wait().succeeded().says(&["copied 0 rows"]);
    writer.assert_all_in(&pair.source, "root");
    pair.assert_equal();
    assert_eq!(pair.source.value(UNTOUCHED), before);
}
