//! `pgmi verify`: compares each published table with its target, at one consistent point.

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use rustc_hash::FxHashMap;

use super::{say, schema_differences};
use crate::model::error::{Error, Result};
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql;
use crate::source::PublishedTables;
use crate::supervisor::stand_in::{Client, covers};
use crate::tablesync::{Comparison, ConsistentPoint, PauseLimit};
use crate::target::Catalog;

const ATTEMPTS: usize = 5;

pub fn verify(client: &mut Client) -> Result<bool> {
    let is_equal = compare_rows(client)?;
    schema_differences::warn(client).map(|()| is_equal)
}

pub fn compare_rows(client: &mut Client) -> Result<bool> {
    let (mut point, published) = make_point(client)?;
    let mut catalog = Catalog::new(point.source.major_version());
    // The application will look for a table by its name, so that is the one to compare.
    let named =
        catalog.find_named(&mut point.target, published.tables.iter().map(|table| &table.name))?;
    let recorded: FxHashMap<SourceOid, TargetOid> =
        point.records.iter().filter_map(|record| Some((record.oid(), record.target?))).collect();
    let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} tables  comparing {wide_msg}");
    let bar = ProgressBar::new(published.tables.len() as u64);
    let bar = client
        .terminal
        .add(bar.with_style(style.unwrap_or(ProgressStyle::default_bar()).progress_chars("=> ")));
    let (mut equal, mut different, mut renamed) = (0, Vec::new(), 0);
    for table in &published.tables {
        let name = &table.name;
        bar.set_message(name.to_string());
        let own = recorded
            .get(&table.oid())
            .map(|&oid| catalog.find(&mut point.target, oid))
            .transpose()?
            .flatten();
        let comparison = match (own, named.get(name)) {
            (Some(own), _) if own.name != *name => {
                renamed += 1;
                bar.suspend(|| {
                    say(format!(
                        "DIFFERENT       {name}: its rows are in the target's {}",
                        own.name
                    ))
                });
                continue;
            }
            _ if !table.fingerprint.publishes_all_actions() => Comparison::NotComparable {
                why: "its publications leave out some kinds of change".into(),
            },
            (_, None) => Comparison::Different { how: "the target has no such table".into() },
            (_, Some(copy)) => point
                .compare(table, &published.types, copy)
                .map_err(|error| error.context(format!("cannot compare {name}")))?,
        };
        let line = match comparison {
            Comparison::Equal { rows } => {
                equal += 1;
                format!("equal           {name}: {} rows", HumanCount(rows))
            }
            Comparison::NotComparable { why } => format!("not comparable  {name}: {why}"),
            Comparison::Different { how } => {
                different.push(sql::shell_word(name));
                format!("DIFFERENT       {name}: {how}")
            }
        };
        bar.suspend(|| say(line));
        bar.inc(1);
    }
    bar.finish_and_clear();
    say(format!(
        "at {}: {equal} table(s) equal, {} different",
        point.lsn,
        different.len() + renamed
    ));
    if renamed > 0 {
        say("pgmi check prints the statements that give the target's tables the source's names");
    }
    if !different.is_empty() {
        say(format!("to copy them again: pgmi resync {}", different.join(" ")));
    }
    Ok(different.is_empty() && renamed == 0)
}

/// A point at which no table waits for a copy, and the tables that are published at it.
fn make_point(client: &mut Client) -> Result<(ConsistentPoint, PublishedTables)> {
    let endpoints = client.endpoints.clone();
    for _ in 0..ATTEMPTS {
        client.drain(&mut endpoints.source.connect()?)?;
        if let Some(mut point) = ConsistentPoint::make(&endpoints, client, PauseLimit::Unlimited)? {
            let published = client.published(&mut point.source)?;
            if covers(&point.records, &published, point.lsn) {
                return Ok((point, published));
            }
        }
    }
    Err(Error::stop(
        "the published tables kept changing",
        "run the command again once DDL has stopped",
    ))
}
