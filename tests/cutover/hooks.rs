//! `--on-pause`, `--on-switch` and `--on-resume`, alone and with PgBouncer.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use crate::cutover::fence::{INSERT, TABLE};
use crate::support::*;

/// Each hook adds its name to a file and then runs its command. Returns the process, and what the file says.
fn with_hooks(
    pair: &Pair,
    mut command: Command,
    hooks: [&str; 3],
) -> (Process, impl Fn() -> String) {
    let file = pair.source_server.dir().join("hooks");
    fs::write(&file, "").unwrap();
    for (name, hook) in ["pause", "switch", "resume"].into_iter().zip(hooks) {
        command
            .arg(format!("--on-{name}"))
            .arg(format!("printf '{name} ' >> '{}'; {hook}", file.display()));
    }
    (Process::spawn(&mut command), move || fs::read_to_string(&file).unwrap())
}

#[test]
fn the_clients_are_always_resumed_and_switched_only_after_the_commit() {
    let pair = Pair::streaming(TABLE);
    let _client = pair.start("--no-copy");
    let check = |arguments: &str, hooks: [&str; 3], code: i32, words: &str, expected: &str| {
        let (cutover, ran) =
            with_hooks(&pair, pair.command(&format!("cutover {arguments}")), hooks);
        let output = cutover.wait().exited(code).says(&[words]);
        assert_eq!(ran(), expected, "{output:?}");
        output
    };
    check("--dry-run", [":"; 3], 0, "as long as the hooks take", "");
    pair.target.sql("CREATE INDEX own ON t (v)");
    check("--fence", [":"; 3], 1, "the schemas differ", "");
    pair.target.sql("DROP INDEX own");
    check("--fence", ["exit 3", ":", ":"], 1, "--on-pause failed: exit status: 3", "pause resume ");
    check(
        "--fence --max-pause 1s",
        ["sleep 600", ":", ":"],
        1,
        "waiting for the command of --on-pause",
        "pause resume ",
    );

    let (cutover, ran) =
        with_hooks(&pair, pair.command("cutover --fence"), ["sleep 600", ":", ":"]);
    wait("the pause", || !ran().is_empty());
    cutover.signal(Signal::INT);
    cutover.wait().failed(&["interrupted"]);
    assert_eq!(ran(), "pause resume ");

    let mut doomed = pair.command_from("failpoints", "cutover --fence");
    doomed.env("FAILPOINTS", "cutover-drained=return");
    assert_eq!(with_hooks(&pair, doomed, [":"; 3]).0.wait().code, None);
    // The source takes this write only if the fence is down by then.
    let write = format!(
        "'{}' -X '{}' -c '{INSERT}'",
        pair.source_server.install.bin_dir.join("psql").display(),
        pair.source.conninfo
    );
    check("--abort", [":", ":", &write], 0, "the fence is lifted", "resume ");

    let output = check(
        "--fence",
        ["sleep 0.5", "false", "sleep 0.5"],
        1,
        "--on-switch failed",
        "pause switch resume ",
    );
    let pause = output.stdout.split_once("paused for ").unwrap().1.split(' ').next().unwrap();
    assert!(
        pause.parse::<f64>().unwrap() >= 1.0 && output.mentions("cutover complete"),
        "{output:?}"
    );
    check("--fence", [":"; 3], 0, "cutover complete", "pause switch resume ");
    assert_eq!(pair.target.count("t"), 1);
}

#[test]
fn behind_pgbouncer_the_manual_s_cutover_and_rollback_fail_no_statement() {
    let pair = Pair::streaming(&format!(
        "{TABLE}; CREATE MATERIALIZED VIEW slow AS SELECT pg_sleep(1)::text"
    ));
    let _client = pair.start("--no-copy");
    let (pooler, pooled) = start_pooler(&pair.source_server, "pool_mode = transaction");
    let manual =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/cutover.md"))
            .unwrap();
    let section = manual.split_once("## Behind PgBouncer").unwrap().1;
    let blocks: Vec<&str> =
        section.split("```sh").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    let run = |block: &str| {
        let script = format!(
            "set -e; pgmi() {{ '{}' \"$@\"; }}\n{}\n{block}",
            pair.command("").get_program().display(),
            blocks[0]
        )
        .replace(
            "-p 6432 pgbouncer",
            &format!("-h 127.0.0.1 -p {} -U postgres pgbouncer", pooler.port),
        )
        .replace("/etc/pgbouncer/pgbouncer.ini", pooler.settings_file.to_str().unwrap())
        .replace("host=old.example.com", &format!("port={}", pair.source_server.port))
        .replace("host=new.example.com", &format!("port={}", pair.target_server.port));
        Process::spawn(pair.command_at(Path::new("sh"), "-c").arg(script)).wait().succeeded()
    };
    let port = |database: &str| {
        Db { conninfo: pooler.conninfo(database), ..pooled.clone() }.value("SHOW port")
    };
    let writers = [(); 3].map(|()| Writer::start(&pooled, INSERT));
    for (block, primary) in [(blocks[1], &pair.target_server), (blocks[2], &pair.source_server)] {
        run(block).says(&[" complete: "]);
        assert_eq!(
            [port("shop"), port("other")],
            [primary.port.to_string(), pair.source_server.port.to_string()]
        );
        writers.iter().for_each(Writer::wait_for_more);
    }
    for writer in writers {
        assert_eq!(writer.assert_all_in(&pair.source, "t"), [""; 0]);
    }
}
