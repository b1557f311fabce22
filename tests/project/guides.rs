//! The commands of the tutorial and of the upgrade guide, run as they are written.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use pgmi_harness::{Install, target_dir};
use rustix::process::{Pid, Signal, kill_process_group};

use super::manual::page;
use crate::server::whole::{Application, three_databases};
use crate::support::*;

const TUTORIAL_DIR: &str = "/tmp/pgmi-tutorial";

/// The text of all blocks in this language.
fn blocks(page: &str, language: &str) -> String {
    let opening = format!("```{language}\n");
    page.split(&opening).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// Ends what a failed script has left in the background.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

/// Runs them in one shell, which stops at the first failure.
fn run(mut bash: Command, commands: &str) -> String {
    let shell =
        Process::spawn(bash.args(["-ec", &format!("exec 2>&1\n{commands}")]).process_group(0));
    let _group = Group(Pid::from_raw(shell.pid() as i32).unwrap());
    shell.wait().succeeded().stdout
}

/// Numbers, positions and sizes differ from run to run.
fn without_numbers(text: &str) -> String {
    let word = |word: &str| match word.trim_end_matches(',') {
        "B" | "KiB" | "MiB" => "SIZE".to_owned(),
        _ if word.contains(|c: char| c.is_ascii_digit()) => {
            word.replace(|c: char| c.is_ascii_hexdigit() || ",.".contains(c), "")
        }
        _ => word.to_owned(),
    };
    text.split_whitespace().map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_tutorial_works_and_prints_what_it_and_the_readme_show() {
    let install = Install::for_target().unwrap();
    // It only lends its folder and its user, since root cannot run a server.
    let host = start_cluster(pgmi_harness::Role::Bare, "");
    let client = host.dir().join("pgmi");
    assert!(
        Command::new("cp")
            .arg(target_dir().join("release/pgmi"))
            .arg(client)
            .status()
            .unwrap()
            .success()
    );
    let dir = host.dir().join("tutorial").display().to_string();
    let mut bash = host.as_owner(Path::new("bash"));
    bash.env(
        "PATH",
        format!("{}:{}:/usr/bin:/bin", host.dir().display(), install.bin_dir.display()),
    );

    let tutorial = page("docs/tutorial.md");
    let stop = format!(
        "trap 'for server in {dir}/old {dir}/new; do pg_ctl stop -m immediate -D $server || true; done' EXIT"
    );
    let output =
        run(bash, &format!("{stop}\n{}", blocks(&tutorial, "sh").replace(TUTORIAL_DIR, &dir)))
            .replace(&dir, TUTORIAL_DIR);
    assert!(!Path::new(&dir).exists());

    let printed = without_numbers(&output);
    let shown = blocks(&tutorial, "text") + &blocks(&page("README.md"), "console");
    for line in shown.lines().filter(|line| !line.starts_with("$ ")) {
        assert!(printed.contains(&without_numbers(line)), "{line:?} is not in:\n{output}");
    }
}

#[test]
fn the_upgrade_guide_moves_a_server_under_writes() {
    let servers = three_databases("", "");
    if !servers.pair.needs(14) {
        return;
    }
    let [old, new] = servers.both();
    let application =
        Application::start(old, &Default::default(), std::time::Duration::from_millis(400));
    application.stop_migrations();
    let commands = blocks(&page("docs/upgrade.md"), "sh")
        .replace("host=old.example.com", &format!("host=127.0.0.1 port={}", old.port))
        .replace("host=new.example.com", &format!("host=127.0.0.1 port={}", new.port));
    let dir = tempfile::tempdir().unwrap();
    let mut bash = servers.pair.command_at(Path::new("bash"), "");
    let client = format!("PATH={}:$PATH", target_dir().join("release").display());
    bash.current_dir(&dir);
    let output = run(bash, &format!("{client}\n{commands}\nwait $!"));

    assert!(
        output.contains("ready for pgmi migrate") && output.contains("cutover complete"),
        "{output}"
    );
    application.assert_all_on(new);
    servers.assert_clean(Some(0));
    servers.assert_same_dumps();
}
