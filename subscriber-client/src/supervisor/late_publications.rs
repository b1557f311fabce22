//! Under pgoutput, a stream fails for good if it names a publication that did not yet exist at one of its
//! changes. So a publication that may be younger than the slot's backlog is named only from a new
//! snapshot's point on. Its tables lose nothing by that, since their copies come later still.

use super::Supervisor;
use super::resume::Continuity;
use super::session::Session;
use crate::model::error::Result;
use crate::model::options::{Plugin, PublicationLimit, SubscriptionOptions};
use crate::model::sql;
use crate::source::{PublishedTables, ReplicationConnection, capture, slot};

/// What becomes of the tables of a publication that is new to the stream.
#[derive(Clone, Copy, PartialEq)]
enum Copies {
    /// Every table gets a copy, so the backlog is of no use.
    OfAll,
    OfNewTables,
    None,
}

/// Of the publications that may be too young, those to name later. Without a copy, waiting would lose
/// their changes, so they are named at once and the stream may stop. That of a new DDL log has none.
fn to_name_later(
    mut doubtful: Vec<String>,
    copies: Copies,
    new_capture: Option<&String>,
) -> Vec<String> {
    doubtful.retain(|name| copies != Copies::None || Some(name) == new_capture);
    doubtful
}

impl Supervisor {
    /// For a slot of pgoutput that this session did not make. `saved` is what the last one stored.
    pub(super) fn place_publications(
        &mut self,
        session: &mut Session,
        continuity: Continuity,
        saved: Option<&SubscriptionOptions>,
    ) -> Result<()> {
        let (slot, options) = (&self.endpoints.slot, &self.options.subscription);
        let resumed = saved.filter(|_| matches!(continuity, Continuity::Resume(_)));
        let copies = match (resumed, saved) {
            (Some(_), _) if !options.no_copy => Copies::OfNewTables,
            (None, Some(_)) => Copies::OfAll,
            (None, None) if !options.no_copy && !options.ddl => Copies::OfAll,
            _ => Copies::None,
        };
        let (wanted, capture) = (
            self.publications_to_name(&session.tables.published.publications),
            capture::publication(slot),
        );
        let is_capture_new =
            options.ddl && (session.is_capture_new || saved.is_some_and(|saved| !saved.ddl));
        let mut known =
            resumed.map_or(Vec::new(), |saved| PublishedTables::likely_names(&saved.publications));
        known.extend((resumed.is_some() && !is_capture_new).then(|| capture.clone()));
        let mut late = resumed.map_or(Vec::new(), |saved| saved.late_publications.clone());
        late.retain(|late| {
            late.lsn > session.start_lsn
                && wanted.contains(&late.name)
                && known.contains(&late.name)
        });

        let unknown: Vec<String> =
            wanted.iter().filter(|name| !known.contains(name)).cloned().collect();
        let doubtful = slot::younger_publications(&mut session.source, slot, &unknown)?;
        let names = to_name_later(doubtful, copies, is_capture_new.then_some(&capture));
        if !names.is_empty() {
            log::info!(
                "publication(s) {} may be newer than the slot's backlog, so they count only once the source's open transactions have ended",
                sql::list(names.iter().map(|name| sql::pretty(name)))
            );
            // A publication that takes over from another begins where that one ends.
            let is_new = |former: &&PublicationLimit| {
                resumed.is_some_and(|saved| !saved.former_publications.contains(former))
            };
            let lsn =
                match options.former_publications.iter().find(is_new).filter(|_| !is_capture_new) {
                    Some(former) => former.lsn,
                    None => {
                        let mut replication = ReplicationConnection::open(&self.endpoints.source)?;
                        slot::temporary_snapshot(&mut replication, Plugin::Pgoutput, "pgmi_point")?
                            .lsn
                    }
                };
            late.extend(names.into_iter().map(|name| PublicationLimit { name, lsn }));
        }
        // A stream must name at least one.
        if let Some(first) = late.iter().map(|late| late.lsn).min()
            && (copies == Copies::OfAll
                || late.len() == wanted.len() && options.former_publications.is_empty())
        {
            session.start_lsn = first;
        }
        self.options.subscription.late_publications = late;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubtful_publication_waits_only_where_that_loses_no_row() {
        let names = |names: &str| names.chars().map(String::from).collect::<Vec<_>>();
        for (doubtful, copies, expected) in [
            ("pq", Copies::OfAll, "pq"),
            ("qd", Copies::OfNewTables, "qd"),
            ("q", Copies::None, ""),
            ("qd", Copies::None, "d"),
        ] {
            assert_eq!(
                to_name_later(names(doubtful), copies, Some(&"d".to_owned())),
                names(expected)
            );
        }
    }
}
