//! `pgmi verify`: digests of each table, made on each server at one consistent point.

use std::thread;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use pgmi_wire::Lsn;

use super::say;
use crate::model::error::{Error, Result, joined};
use crate::model::sql::{self, ident};
use crate::pg::Connection;
use crate::pg::settings::{self, Scope};
use crate::source::{PublishedTables, ReplicationConnection, RowFilters, SourceTable, slot};
use crate::store::{Subscription, pause, prepared, tables};
use crate::supervisor::stand_in::{Client, covers};
use crate::target::{Catalog, TargetTable};

/// Both servers, each in a transaction that sees the same source transactions.
struct Point {
    lsn: Lsn,
    source: Connection,
    target: Connection,
    published: PublishedTables,
}

const ATTEMPTS: usize = 5;

pub fn verify(client: &mut Client) -> Result<bool> {
    let mut attempts = (0..ATTEMPTS).filter_map(|_| pin(client).transpose());
    let mut point = attempts.next().ok_or_else(|| {
        Error::stop(
            "the published tables kept changing shape",
            "run the command again once DDL has stopped",
        )
    })??;
    let mut catalog = Catalog::new(point.source.major_version());
    catalog.load(&mut point.target, point.published.names())?;
    let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} tables  comparing {wide_msg}");
    let bar = ProgressBar::new(point.published.tables.len() as u64);
    let bar = client
        .terminal
        .add(bar.with_style(style.unwrap_or(ProgressStyle::default_bar()).progress_chars("=> ")));
    let (mut equal, mut different) = (0, Vec::new());
    for table in point.published.tables.clone() {
        bar.set_message(table.name.to_string());
        let outcome = compare(&table, catalog.get(&table.name).map(AsRef::as_ref), &mut point);
        let line = match outcome
            .map_err(|error| error.while_doing(format!("cannot compare {}", table.name)))?
        {
            Outcome::Equal(rows) => {
                equal += 1;
                format!("equal           {}: {} rows", table.name, HumanCount(rows))
            }
            Outcome::NotComparable => {
                format!(
                    "not comparable  {}: its publications leave out some kinds of change",
                    table.name
                )
            }
            Outcome::Different(how) => {
                different.push(sql::shell_word(&table.name));
                format!("DIFFERENT       {}: {how}", table.name)
            }
        };
        bar.suspend(|| say(line));
        bar.inc(1);
    }
    bar.finish_and_clear();
    say(format!("at {}: {equal} table(s) equal, {} different", point.lsn, different.len()));
    if !different.is_empty() {
        say(format!("to copy them again: pgmi resync {}", different.join(" ")));
    }
    Ok(different.is_empty())
}

/// Pauses the client, takes a snapshot of the source, has the client apply exactly up to it, and
/// takes one of the target. `None` if a table had to be copied meanwhile.
fn pin(client: &mut Client) -> Result<Option<Point>> {
    let (endpoints, name) = (client.endpoints.clone(), client.endpoints.slot.clone());
    let (mut source, mut target) = (endpoints.source.connect()?, endpoints.target.connect()?);
    client.drain(&mut source)?;
    let mut exporter = ReplicationConnection::open(&endpoints.source)?;
    pause::post(&mut client.target, &name, Lsn(0))?;
    client.wait_until("pause", |client| pause::is_seen(&mut client.target, &name))?;
    let snapshot = slot::temporary_snapshot(&mut exporter, "pgmi_verify")?;
    snapshot.import(&mut source)?;
    drop(exporter);
    pause::post(&mut client.target, &name, snapshot.lsn)?;
    client.wait_until("reach the snapshot", |client| {
        let state = client.state()?;
        Ok(state.lsn >= snapshot.lsn && prepared::are_settled(&mut client.target, &state.prepared)?)
    })?;
    target.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")?;
    let (state, states) =
        (Subscription::require(&mut target, &name)?, tables::load(&mut target, &name)?);
    client.step_down();
    pause::release(&mut client.target, &name)?;
    let published = client.list(&mut source)?;
    let is_exact = state.applied_lsn <= snapshot.lsn && covers(&states, &published, snapshot.lsn);
    Ok(is_exact.then_some(Point { lsn: snapshot.lsn, source, target, published }))
}

enum Outcome {
    Equal(u64),
    Different(String),
    NotComparable,
}

fn compare(table: &SourceTable, copy: Option<&TargetTable>, point: &mut Point) -> Result<Outcome> {
    if !table.fingerprint.publishes_all_actions() {
        return Ok(Outcome::NotComparable);
    }
    let Some(copy) = copy else {
        return Ok(Outcome::Different("the target has no such table".into()));
    };
    let (mut on_source, mut on_target) = (Vec::new(), Vec::new());
    for column in &table.columns {
        let Some(twin) = copy.columns.iter().find(|twin| twin.name == column.name) else {
            return Ok(Outcome::Different(format!(
                "the target has no column {}",
                sql::pretty(&column.name)
            )));
        };
        let name = ident(&column.name);
        // Where the types differ, the source's value is compared as the target's type prints it.
        const FIRST_USER_OID: u32 = 10_000;
        let value = if twin.type_name != column.type_name && twin.type_oid < FIRST_USER_OID {
            format!("{}::{}", sql::printed(&name), twin.type_name)
        } else {
            name.clone()
        };
        // The text of a large bytea would pass the server's limit on one value.
        let shrink = |value: String| {
            if twin.type_name == "bytea" { format!("pg_catalog.md5({value})") } else { value }
        };
        on_source.push(shrink(value));
        on_target.push(shrink(name));
    }
    let encodings = [point.source.database_encoding(), point.target.database_encoding()];
    let converts =
        encodings[0] != encodings[1] && !encodings.iter().any(|name| name == "SQL_ASCII");
    let filter = RowFilters::read(&[table], &mut point.source)?.condition(table)?;
    // That condition rules out a parallel scan, so only a table that can hold a name gets it.
    let is_portable =
        |oid: u32| point.published.types.get(&oid).is_some_and(|kind| kind.is_portable);
    let may_print_names = !table.columns.iter().all(|column| is_portable(column.type_oid))
        || copy.columns.iter().any(|column| !column.type_info.is_portable);
    let names = if may_print_names { settings::PRINTS_QUALIFIED_NAMES } else { "true" };
    let source_rows =
        format!("{} WHERE {filter} AND {names}", table.name.own_rows(table.is_partitioned));
    let target_rows = format!("{} WHERE {names}", copy.own_rows());
    let (here, there) = thread::scope(|scope| {
        let there = scope.spawn(|| digest(&mut point.target, &on_target, &target_rows, converts));
        (digest(&mut point.source, &on_source, &source_rows, converts), joined(there.join()))
    });
    Ok(match (here?, there?) {
        (here, there) if here == there => Outcome::Equal(here.0),
        ((here, _), (there, _)) if here == there => Outcome::Different(format!(
            "both have {} rows, but their values differ",
            HumanCount(here)
        )),
        ((here, _), (there, _)) => Outcome::Different(format!(
            "the source has {} rows and the target {}",
            HumanCount(here),
            HumanCount(there)
        )),
    })
}

/// The row count, and a sum of row hashes: it ignores order and counts duplicates.
fn digest(
    server: &mut Connection,
    values: &[String],
    rows: &str,
    converts: bool,
) -> Result<(u64, String)> {
    let text = format!("ROW({})::text", sql::list(values));
    let text = if converts { format!("pg_catalog.convert_to({text}, 'UTF8')") } else { text };
    let replies = server.run(&format!(
        "SELECT {}; SELECT pg_catalog.count(*), \
         pg_catalog.sum(('x'::text || pg_catalog.left(pg_catalog.md5({text}), 16))::bit(64)::int8) FROM {rows}; \
         SET LOCAL search_path = ''",
        settings::user_search_path(Scope::Transaction)
    ))?;
    let reply = replies.get(1).ok_or_else(|| Error::unexpected("too few results"))?;
    Ok((reply.get(0)?, reply.get(1)?))
}
