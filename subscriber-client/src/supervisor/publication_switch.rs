//! Changing to other publications without a new copy of the tables that are in both.
//!
//! A publication covers only the changes that were made while it existed. So the stream goes on naming the former
//! ones too, up to a point that every transaction from before the switch has passed.

use pgmi_wire::Lsn;
use rustc_hash::FxHashSet;

use super::Supervisor;
use crate::model::error::Result;
use crate::model::gap::Gap;
use crate::model::oid::SourceOid;
use crate::model::options::{Plugin, PublicationLimit, SubscriptionOptions};
use crate::model::table::{TableRecord, TableState};
use crate::pg::Connection;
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

impl Supervisor {
    /// For a stream that resumes at `start`. Returns the records to reconcile in place of the saved ones, if the
    /// publications have changed.
    pub(super) fn switch_publications(
        &mut self,
        (saved, records): (&SubscriptionOptions, &[TableRecord]),
        (start, plugin): (Lsn, Plugin),
        new: &PublishedTables,
        source: &mut Connection,
    ) -> Result<Option<Vec<TableRecord>>> {
        let former = &mut self.options.subscription.former_publications;
        former.clone_from(&saved.former_publications);
        former.retain(|former| former.lsn > start && !new.publications.contains(&former.name));
        let mut left_out = PublishedTables::likely_names(&saved.publications);
        left_out.retain(|name| !new.publications.contains(name));
        if left_out.is_empty() {
            return Ok(None);
        }
        let mut records = records.to_vec();
        let mut read_old = || match PublishedTables::read(source, saved) {
            Err(error) if error.is_fatal() => Ok(None),
            old => old.map(|old| can_overlap(&old, new).then_some(old)),
        };
        let mut overlap = None;
        if read_old()?.is_some() {
            log::info!("the publications change once the source's open transactions have ended");
            let mut replication = ReplicationConnection::open(&self.endpoints.source)?;
            let lsn = slot::temporary_snapshot(&mut replication, plugin, "pgmi_point")?.lsn;
            // Only a reading after the point shows that the former publications have lasted until then.
            overlap = read_old()?.map(|old| (old, lsn));
        }
        let Some((old, lsn)) = overlap else {
            // A state of version 2 cannot tell that the publication which has its row now was renamed.
            if new
                .publications
                .iter()
                .any(|name| !PublishedTables::likely_names(&saved.publications).contains(name))
            {
                records.iter_mut().for_each(|record| {
                    record.source.memberships.retain(|own| own.version.is_some())
                });
            }
            return Ok(Some(records));
        };
        former.extend(left_out.into_iter().map(|name| PublicationLimit { name, lsn }));
        let (before, now) = (old.by_oid(), new.by_oid());
        for record in records.iter_mut().filter(|record| record.is_published) {
            match (before.get(&record.oid()), now.get(&record.oid())) {
                (Some(then), Some(now)) if then.fingerprint.is_published_as(&record.source) => {
                    record.source.memberships.clone_from(&now.fingerprint.memberships);
                }
                // Its changes are still in the stream, and must not be applied.
                (Some(_), None) => {
                    log::info!(
                        "{} is no longer published; its rows stay on the target",
                        record.name
                    );
                    record.is_published = false;
                    if record.state != TableState::New {
                        record.state = record.state.to_copy_again(Gap::Republished);
                    }
                }
                _ => {}
            }
        }
        Ok(Some(records))
    }
}
