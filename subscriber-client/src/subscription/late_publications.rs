//! Under pgoutput, a stream fails for good if it names a publication that did not yet exist at one of its
//! changes. So a publication that may be younger than the slot's backlog is named only from a new
//! snapshot's point on. Its tables lose nothing by that, since their copies come later still.

use pgmi_core::model::error::Result;
use pgmi_core::model::options::{Plugin, PublicationLimit, SubscriptionOptions};
use pgmi_core::model::sql;
use pgmi_wire::Lsn;

use super::stream::publications_to_name;
use crate::ddl::capture;
use crate::pg::{Connection, Endpoints};
use crate::preflight::Continuity;
use crate::source::{PublishedTables, ReplicationConnection, slot};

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

/// A slot of pgoutput that this attempt did not make.
pub(super) struct SlotBacklog<'a> {
    pub start: Lsn,
    pub continuity: Continuity,
    /// The options that the last attempt stored.
    pub saved: Option<&'a SubscriptionOptions>,
    pub is_capture_new: bool,
}

impl SlotBacklog<'_> {
    /// Returns where the stream starts, and the publications that it names only later.
    pub fn place_publications(
        &self,
        endpoints: &Endpoints,
        options: &SubscriptionOptions,
        published: &PublishedTables,
        source: &mut Connection,
    ) -> Result<(Lsn, Vec<PublicationLimit>)> {
        let slot = &endpoints.slot;
        let resumed = self.saved.filter(|_| matches!(self.continuity, Continuity::Resume(_)));
        let copies = match (resumed, self.saved) {
            (Some(_), _) if !options.no_copy => Copies::OfNewTables,
            (None, Some(_)) => Copies::OfAll,
            (None, None) if !options.no_copy && !options.ddl => Copies::OfAll,
            _ => Copies::None,
        };
        let wanted = publications_to_name(published, options, slot);
        let capture = capture::publication(slot);
        let is_capture_new =
            options.ddl && (self.is_capture_new || self.saved.is_some_and(|saved| !saved.ddl));
        let mut known =
            resumed.map_or(Vec::new(), |saved| PublishedTables::likely_names(&saved.publications));
        known.extend((resumed.is_some() && !is_capture_new).then(|| capture.clone()));
        let mut late = resumed.map_or(Vec::new(), |saved| saved.late_publications.clone());
        late.retain(|late| {
            late.lsn > self.start && wanted.contains(&late.name) && known.contains(&late.name)
        });

        let unknown: Vec<String> =
            wanted.iter().filter(|name| !known.contains(name)).cloned().collect();
        let doubtful = slot::younger_publications(source, slot, &unknown)?;
        let names = to_name_later(doubtful, copies, is_capture_new.then_some(&capture));
        if !names.is_empty() {
            log::info!(
                "publication(s) {} may be newer than the slot's backlog, so pgmi follows them only once the source's open transactions have ended",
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
                        slot::temporary_snapshot(
                            &mut ReplicationConnection::open(&endpoints.source)?,
                            Plugin::Pgoutput,
                            "pgmi_point",
                        )?
                        .lsn
                    }
                };
            late.extend(names.into_iter().map(|name| PublicationLimit { name, lsn }));
        }
        // A stream must name at least one publication.
        let skips_backlog = copies == Copies::OfAll
            || late.len() == wanted.len() && options.former_publications.is_empty();
        let first = late.iter().map(|late| late.lsn).min().filter(|_| skips_backlog);
        Ok((first.unwrap_or(self.start), late))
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
