//! What one transaction holds that the target has not applied. Reading it uses nothing up.

use std::collections::BTreeMap;

use pgmi_core::model::captured;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::{Plugin, StreamOptions};
use pgmi_core::model::sql::TableName;
use pgmi_wire::internal::Compression;
use pgmi_wire::{Change, Commit, Decoder, Lsn, Message};

use super::stream;
use crate::apply::queued_changes;
use crate::pg::{Connection, Endpoints, TICK};
use crate::preflight::lost_slot;
use crate::source::{
    ChangeStream, Event, PublishedTables, ReplicationConnection, Route, SourceInfo, Walsender, slot,
};
use crate::store::{SubscriptionRow, queue, schema};
use crate::telemetry::Metrics;

const USE_LAST_ERROR: &str = "give the commit LSN from the last error, which pgmi status shows";

#[derive(Default)]
pub struct TableContents {
    /// Inserted, updated and deleted.
    pub rows: [u64; 3],
    pub is_truncated: bool,
}

#[derive(Default)]
pub struct Contents {
    pub tables: BTreeMap<TableName, TableContents>,
    pub has_ddl: bool,
}

impl Contents {
    /// It fails unless such a transaction commits at `lsn`.
    pub fn read(
        endpoints: &Endpoints,
        saved: &SubscriptionRow,
        lsn: Lsn,
        target: &mut Connection,
    ) -> Result<Self> {
        if lsn >= saved.applied_lsn {
            return Self::from_slot(endpoints, saved, lsn);
        }
        let contents: Self = schema::read(target, |target| {
            let mut contents = Self::default();
            queue::for_each_around(target, &saved.slot, lsn, |frames| {
                let own =
                    queued_changes(frames)?.into_iter().filter(|(commit, _)| commit.lsn == lsn);
                own.into_iter().try_for_each(|(commit, changes)| {
                    changes.iter().try_for_each(|change| contents.add(change, Some(&commit)))
                })
            })?;
            Ok(contents)
        })?;
        if contents.is_empty() {
            return Err(Error::stop(
                format!("the target is already past {lsn}, at {}", saved.applied_lsn),
                USE_LAST_ERROR,
            ));
        }
        Ok(contents)
    }

    fn is_empty(&self) -> bool {
        self.tables.is_empty() && !self.has_ddl
    }

    /// A transaction that was streamed needs its `commit`, which says what has rolled back.
    fn add(&mut self, change: &Change, commit: Option<&Commit>) -> Result<()> {
        let is_kept = |xid: u32| commit.is_none_or(|commit| commit.keeps(xid));
        for relation in change.relations() {
            let name = || TableName::of(relation);
            match change {
                _ if captured::is_log(relation) => self.has_ddl = true,
                Change::Truncate(truncate) if is_kept(truncate.xid) => {
                    self.tables.entry(name()).or_default().is_truncated = true
                }
                Change::Truncate(_) => {}
                _ => {
                    let mut changes = change.decode()?;
                    changes.retain_owners(is_kept);
                    if !changes.rows().is_empty() {
                        let rows = &mut self.tables.entry(name()).or_default().rows;
                        changes.iter().for_each(|(operation, _)| rows[operation as usize] += 1);
                    }
                }
            }
        }
        Ok(())
    }

    /// A stream that starts at `lsn` begins with the transaction that commits there, if one does.
    fn from_slot(endpoints: &Endpoints, saved: &SubscriptionRow, lsn: Lsn) -> Result<Self> {
        let not_a_commit = |note: String| {
            Error::stop(
                format!("no transaction with published changes commits at {lsn}{note}"),
                USE_LAST_ERROR,
            )
        };
        let mut source = endpoints.source.connect()?;
        let info = SourceInfo::read(&mut source, &saved.slot)?;
        if info.slot.as_ref().is_none_or(|slot| slot.is_invalid) {
            return Err(lost_slot(&saved.slot));
        }
        if lsn >= info.wal_end {
            return Err(not_a_commit(format!("; the source's WAL ends at {}", info.wal_end)));
        }
        let mut replication = ReplicationConnection::open_for_stream(&endpoints.source).join()?;
        replication.interrupt_by(endpoints.interrupt());
        replication.check_same_server(&info)?;
        let options = StreamOptions {
            is_all_text: info.plugin() == Plugin::Pgoutput,
            whole_until: Some(Lsn(u64::MAX)),
            ..StreamOptions::default()
        };
        let published = PublishedTables::read(&mut source, &saved.options)?;
        let mut request = stream::request(
            &saved.slot,
            (&saved.options, Compression::default(), &options),
            info.plugin(),
            lsn,
            &published,
        );
        if info.slot_reader().is_some() {
            request.slot = slot::temporary_copy(&mut replication, &saved.slot)?;
        }
        let route = (Route::ThisProcess, stream::timeout(&info, 0));
        let feed =
            Walsender::start(replication, &endpoints.source, &request, route, &Metrics::default())?;
        // The source takes this position for none at all, so the slot stays where it is.
        let mut stream = ChangeStream::spawn(feed, Lsn(0), None)?;
        stream.feedback().set_eager(true);

        let mut decoder = Decoder::with_mixed_batches();
        let mut contents = Self::default();
        loop {
            endpoints.interrupt().check()?;
            match stream.next(TICK)? {
                Some(Event::Frames { bytes, .. }) => decoder.push(&bytes),
                Some(Event::Position { lsn: reached, .. }) if reached > lsn => {
                    return Err(not_a_commit(String::new()));
                }
                Some(Event::NeedsOption(_)) => return Err(not_a_commit(String::new())),
                Some(Event::Position { .. }) | None => {}
            }
            while let Some(message) = decoder.next_message()? {
                match message {
                    Message::Change(change) => contents.add(&change, None)?,
                    Message::Commit(_) if contents.is_empty() => {}
                    Message::Commit(commit) if commit.lsn == lsn => return Ok(contents),
                    Message::Commit(commit) => {
                        return Err(not_a_commit(format!("; the next one does at {}", commit.lsn)));
                    }
                    _ => {}
                }
            }
        }
    }
}
