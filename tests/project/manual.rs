//! The reference names all that the program has, and the manual's links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::*;

fn root() -> &'static Path {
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

#[test]
fn every_command_flag_and_variable_is_in_the_reference() {
    let pair = Pair::new("");
    let mut help = pair.pgmi("--help").succeeded().stdout;
    let list = help.split_once("Commands:\n").unwrap().1.split_once("\n\n").unwrap().0.to_owned();
    let commands = list.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for command in commands.filter(|command| !["", "help"].contains(command)) {
        assert_named("commands.md", [command].into_iter());
        help += &pair.pgmi(&format!("{command} --help")).succeeded().stdout;
    }
    let flags = help.lines().filter_map(|line| words(line.strip_prefix("      ")?).next());
    assert_named("commands.md", flags.filter(|word| word.starts_with("--")));
    assert_named("commands.md", words(&help).filter(|word| word.starts_with("PGMI_")));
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
        assert_named("operations.md", object.as_object().unwrap().keys().map(String::as_str));
    }
    let metrics = client.http("/metrics");
    assert!(metrics.contains("pgmi_sync_phase{"), "{metrics}");
    let names = metrics.lines().filter_map(|line| words(line.strip_prefix("pgmi_")?).next());
    assert_named("operations.md", names);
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
