//! Changing to other publications without a new copy of the tables that are in both.
//!
//! A publication covers only the changes that were made while it existed. So the stream goes on naming the former
//! ones too, up to a point that every transaction from before the switch has passed.

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::{Plugin, PublicationLimit, SubscriptionOptions};
use pgmi_core::tables::{TableEvent, Transition};
use pgmi_wire::Lsn;
use rustc_hash::FxHashSet;

use super::listing;
use crate::pg::{Connection, Server};
use crate::source::{PublishedTables, ReplicationConnection, slot};

/// Whether a stream that names both sends each table of `new` as `new` alone would.
fn can_overlap(old: &PublishedTables, new: &PublishedTables) -> bool {
    let listed = new.by_oid();
    let members: FxHashSet<SourceOid> =
        new.tables.iter().flat_map(|table| table.fingerprint.oids()).collect();
    let is_harmless =
        old.tables.iter().map(|table| &table.fingerprint).all(|then| match listed.get(&then.oid) {
            Some(now) => {
                now.fingerprint.actions == then.actions && now.fingerprint.selects_as(then)
            }
            None => !then.oids().any(|oid| members.contains(&oid)),
        });
    is_harmless && old.tables.iter().any(|table| listed.contains_key(&table.oid()))
}

pub(super) struct PublicationSwitch<'a> {
    pub saved: &'a SubscriptionOptions,
    /// Where the stream resumes.
    pub start: Lsn,
    pub new: &'a PublishedTables,
}

/// Returns a point that every transaction which is open now has passed.
pub(super) fn wait_for_point(source: &Server, plugin: Plugin) -> Result<Lsn> {
    log::info!("the publications change once the source's open transactions have ended");
    Ok(slot::temporary_snapshot(&mut ReplicationConnection::open(source)?, plugin, "pgmi_point")?
        .lsn)
}

impl PublicationSwitch<'_> {
    /// Returns the publications that the stream has to go on naming.
    pub fn apply_to(
        &self,
        transition: &mut Transition,
        source: &mut Connection,
        find_point: impl FnOnce() -> Result<Lsn>,
    ) -> Result<Vec<PublicationLimit>> {
        let mut former = self.saved.former_publications.clone();
        former.retain(|former| {
            former.lsn > self.start && !self.new.publications.contains(&former.name)
        });
        let mut left_out = PublishedTables::likely_names(&self.saved.publications);
        left_out.retain(|name| !self.new.publications.contains(name));
        if left_out.is_empty() || self.read_overlapping(source)?.is_none() {
            return Ok(former);
        }
        let lsn = find_point()?;
        // Only a reading after the point shows that the former publications have lasted until then.
        if let Some(old) = self.read_overlapping(source)? {
            former.extend(left_out.into_iter().map(|name| PublicationLimit { name, lsn }));
            transition.then(TableEvent::PublicationsSwitched {
                former: &listing::as_events(&old),
                new: &listing::as_events(self.new),
            });
        }
        Ok(former)
    }

    fn read_overlapping(&self, source: &mut Connection) -> Result<Option<PublishedTables>> {
        match PublishedTables::read(source, self.saved) {
            Err(error) if error.is_fatal() => Ok(None),
            old => old.map(|old| can_overlap(&old, self.new).then_some(old)),
        }
    }
}
