//! The reference names all that the program has, its messages are real, and the manual's links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgmi_harness::target_dir;
use serde_json::Value;

use crate::support::*;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
}

#[track_caller]
fn assert_named<'a>(page: &str, names: impl Iterator<Item = &'a str>) {
    let text = fs::read_to_string(root().join("docs").join(page)).unwrap();
    let (named, missing): (Vec<_>, Vec<_>) =
        names.partition(|name| words(&text).any(|word| word == *name));
    assert!(!named.is_empty() && missing.is_empty(), "{page} lacks {missing:?}");
}

pub fn page(path: &str) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

#[test]
fn the_reference_of_the_commands_is_their_help() {
    let mut script = Command::new(root().join("scripts/reference.sh"));
    let made =
        Process::spawn(script.arg(target_dir().join("release/pgmi"))).wait().succeeded().stdout;
    assert!(made.contains("## pgmi cutover") && made.contains("--max-pause"));
    assert!(
        made == page("docs/commands.md"),
        "docs/commands.md is out of date; run make reference"
    );
}

/// All of the client's code, with each string on one line.
fn code_in(dir: &Path) -> String {
    let of_entry = |path: PathBuf| match path.is_dir() {
        true => code_in(&path),
        false => fs::read_to_string(path).unwrap().split("\\\n").map(str::trim_start).collect(),
    };
    fs::read_dir(dir).unwrap().map(|entry| of_entry(entry.unwrap().path())).collect()
}

#[test]
fn troubleshooting_has_real_messages_in_alphabetical_order() {
    let (code, text) =
        (code_in(&root().join("subscriber-client")), page("docs/troubleshooting.md"));
    let messages: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("## ")).collect();
    assert!(messages.len() > 10 && messages.is_sorted_by_key(|message| message.to_lowercase()));
    for part in messages.iter().flat_map(|message| message.split('…')) {
        let words = part.trim_matches([' ', ':', ',']);
        assert!(code.contains(words), "no message has {words:?}");
    }
}

#[test]
fn every_status_field_and_metric_is_in_the_reference() {
    let (pair, _gate) = crate::copy::sync::gated("");
    pair.publish();
    let mut client = pair.spawn("--ddl");
    client.wait_for_log("rows/s");

    let status: Value =
        serde_json::from_str(&pair.pgmi("status --json").succeeded().stdout).unwrap();
    for object in [&status, &status["tables"][0], &status["tables"][0]["sync"]] {
        assert_named("status.md", object.as_object().unwrap().keys().map(String::as_str));
    }
    let metrics = client.http("/metrics");
    assert!(metrics.contains("pgmi_sync_phase{"), "{metrics}");
    let names = metrics.lines().filter_map(|line| words(line.strip_prefix("pgmi_")?).next());
    assert_named("status.md", names);
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    kept.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let docs = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages: Vec<PathBuf> =
        docs.chain(["README.md", "CHANGELOG.md"].map(|name| root().join(name))).collect();
    for page in pages.iter().filter(|page| page.extension().is_some_and(|end| end == "md")) {
        let text = fs::read_to_string(page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let linked = fs::read_to_string(file).unwrap_or_default();
            let mut headings = linked.lines().filter(|line| line.starts_with('#')).map(anchor);
            assert!(
                !linked.is_empty() && (wanted.is_empty() || headings.any(|found| found == wanted)),
                "{} has the dead link {link}",
                page.display()
            );
        }
    }
}
