//! Comparing a table on both servers, by digests that are made there at one consistent point.

use std::thread;
use std::time::Duration;

use indicatif::HumanCount;
use pgmi_wire::Lsn;

use crate::model::error::{Error, Result, joined};
use crate::model::sql::{self, ident};
use crate::model::table::TableRecord;
use crate::pg::settings::{self, Scope};
use crate::pg::types::Types;
use crate::pg::{Connection, Endpoints};
use crate::source::{ReplicationConnection, RowFilters, SourceInfo, SourceTable, slot};
use crate::store::pause::{self, Pause};
use crate::store::{Subscription, prepared, tables};
use crate::target::TargetTable;

const SLOT_PREFIX: &str = "pgmi_verify";
const FIRST_USER_OID: u32 = 10_000;

/// Someone who waits for apply to do something.
pub trait Waiter {
    /// The connection that asks for the pause. The pause ends with it at the latest.
    fn control(&mut self) -> &mut Connection;

    fn wait_until(
        &mut self,
        what: &str,
        is_done: &mut dyn FnMut(&mut Connection) -> Result<bool>,
    ) -> Result<()>;

    /// Called when apply has reached the point, just before it may go on.
    fn before_release(&mut self) {}
}

/// How long apply may stay paused for the source's open transactions, which a snapshot waits for.
#[derive(Clone, Copy)]
pub enum PauseLimit {
    Unlimited,
    /// Past this, making the point fails with a transient error.
    AtMost(Duration),
}

/// Both servers, each in a transaction that sees the same source transactions.
pub struct ConsistentPoint {
    pub lsn: Lsn,
    pub source: Connection,
    pub target: Connection,
    /// As they were at the point.
    pub records: Vec<TableRecord>,
}

pub enum Comparison {
    Equal { rows: u64 },
    Different { how: String },
    NotComparable { why: String },
}

impl ConsistentPoint {
    /// Pauses apply, takes a snapshot of the source, has apply go exactly up to it, and takes one of
    /// the target. `None` if apply went further, as it does after a copy.
    pub fn make(
        endpoints: &Endpoints,
        waiter: &mut dyn Waiter,
        limit: PauseLimit,
    ) -> Result<Option<Self>> {
        let name = &endpoints.slot;
        let (mut source, mut target) = (endpoints.source.connect()?, endpoints.target.connect()?);
        let plugin = SourceInfo::read(&mut source, name)?.plugin();
        let mut exporter = ReplicationConnection::open(&endpoints.source)?;
        if let PauseLimit::AtMost(_) = limit {
            slot::wait_for_writers(&mut exporter, plugin, SLOT_PREFIX)?;
        }
        pause::request(waiter.control(), name, Pause::Now)?;
        waiter.wait_until("pause", &mut |control| pause::is_seen(control, name))?;
        let snapshot = match limit {
            PauseLimit::Unlimited => slot::temporary_snapshot(&mut exporter, plugin, SLOT_PREFIX)?,
            PauseLimit::AtMost(timeout) => {
                slot::temporary_snapshot_within(&mut exporter, plugin, SLOT_PREFIX, timeout)?
            }
        };
        snapshot.import(&mut source)?;
        drop(exporter);
        pause::request(waiter.control(), name, Pause::At(snapshot.lsn))?;
        waiter.wait_until("reach the snapshot", &mut |control| {
            let state = Subscription::require(control, name)?;
            Ok(state.applied_lsn >= snapshot.lsn
                && prepared::are_settled(control, &state.prepared)?)
        })?;
        target.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")?;
        let (state, records) =
            (Subscription::require(&mut target, name)?, tables::load(&mut target, name)?);
        waiter.before_release();
        pause::release(waiter.control(), name)?;
        if state.last_change_lsn > Some(snapshot.lsn) {
            return Ok(None);
        }
        Ok(Some(Self { lsn: snapshot.lsn, source, target, records }))
    }

    /// The tables are locked only while they are read, and an error leaves the point usable.
    pub fn compare(
        &mut self,
        table: &SourceTable,
        types: &Types,
        copy: &TargetTable,
    ) -> Result<Comparison> {
        self.on_both("SAVEPOINT comparison")?;
        let comparison = self.compare_rows(table, types, copy);
        if comparison.as_ref().is_err_and(|error| !error.is_of_this_transaction()) {
            return comparison;
        }
        self.on_both("ROLLBACK TO comparison; RELEASE comparison")?;
        comparison
    }

    fn on_both(&mut self, statements: &str) -> Result<()> {
        self.source.execute(statements)?;
        self.target.execute(statements).map(drop)
    }

    fn compare_rows(
        &mut self,
        table: &SourceTable,
        types: &Types,
        copy: &TargetTable,
    ) -> Result<Comparison> {
        let (mut on_source, mut on_target) = (Vec::new(), Vec::new());
        for column in &table.columns {
            let Some(twin) = copy.column(&column.name) else {
                return Ok(Comparison::Different {
                    how: format!("the target has no column {}", sql::pretty(&column.name)),
                });
            };
            let name = ident(&column.name);
            // Where the types differ, the source's value is compared as the target's type prints it.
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
        let encodings = [self.source.database_encoding(), self.target.database_encoding()];
        let converts =
            encodings[0] != encodings[1] && !encodings.iter().any(|name| name == "SQL_ASCII");
        let row_text = |values: Vec<String>| {
            let text = format!("ROW({})::text", sql::list(values));
            if converts { format!("pg_catalog.convert_to({text}, 'UTF8')") } else { text }
        };
        let filter = RowFilters::read(&[table], &mut self.source)?.condition(table)?;
        // That condition rules out a parallel scan, so only a table that can hold a name gets it.
        let is_portable = |oid: u32| types.get(&oid).is_some_and(|kind| kind.is_portable);
        let may_print_names = !table.columns.iter().all(|column| is_portable(column.type_oid))
            || copy.columns.iter().any(|column| !column.type_info.is_portable);
        let names = if may_print_names { settings::PRINTS_QUALIFIED_NAMES } else { "true" };
        let source_rows =
            format!("{} WHERE {filter} AND {names}", table.name.own_rows(table.is_partitioned));
        let target_rows = format!("{} WHERE {names}", copy.own_rows());
        let (source_text, target_text) = (row_text(on_source), row_text(on_target));
        let (source, target) = thread::scope(|scope| {
            let target = scope.spawn(|| Digest::of(&mut self.target, &target_text, &target_rows));
            (Digest::of(&mut self.source, &source_text, &source_rows), joined(target.join()))
        });
        let (source, target) = (source?, target?);
        if source == target {
            return Ok(Comparison::Equal { rows: source.rows });
        }
        let how = if source.rows == target.rows {
            format!("both have {} rows, but their values differ", HumanCount(source.rows))
        } else {
            format!(
                "the source has {} rows and the target {}",
                HumanCount(source.rows),
                HumanCount(target.rows)
            )
        };
        Ok(Comparison::Different { how })
    }
}

/// A sum of row hashes ignores the order of the rows, and counts duplicates.
#[derive(PartialEq)]
struct Digest {
    rows: u64,
    sum: String,
}

impl Digest {
    /// It runs under the user's `search_path`, since planning it can inline an index's function.
    fn of(server: &mut Connection, row_text: &str, rows: &str) -> Result<Self> {
        let replies = server.run(&format!(
            "SELECT {}; SELECT pg_catalog.count(*), \
             pg_catalog.sum(('x'::text || pg_catalog.left(pg_catalog.md5({row_text}), 16))::bit(64)::int8) FROM {rows}",
            settings::user_search_path(Scope::Transaction)
        ))?;
        let reply = replies.last().ok_or_else(|| Error::unexpected("too few results"))?;
        Ok(Self { rows: reply.get(0)?, sum: reply.get(1)? })
    }
}
