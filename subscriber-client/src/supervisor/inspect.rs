//! Looking at each pair of tables once, for what to refuse and what to ask of the stream.

use super::session::Inspected;
use super::{Supervisor, TableList};
use crate::model::error::Result;
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::StreamOption;
use crate::pg::Connection;
use crate::schema::refusals::{self, TablePair};
use crate::source::SourceTable;
use crate::store::{Subscription, tables};
use crate::tablesync::find_mapping;
use crate::target::Catalog;

impl Supervisor {
    pub(super) fn inspect(
        &mut self,
        tables: &TableList,
        inspected: &mut Inspected,
        catalog: &mut Catalog,
        source: &mut Connection,
        control: &mut Connection,
    ) -> Result<()> {
        let is_new = |table: &SourceTable, target: Option<TargetOid>| {
            inspected.get(&table.oid()) != Some(&(target, table.digest))
        };
        let refusals = tables.find_refusals(catalog, source, control, is_new)?;
        let refused: Vec<SourceOid> = refusals.iter().map(|&(table, _)| table).collect();
        if let Some((_, error)) = refusals.into_iter().next() {
            // Such a table may already have lost rows, which the fix does not bring back.
            if Subscription::load(control, &self.endpoints.slot)?.is_some() {
                crate::store::schema::migrate(control)?;
                tables::mark_to_compare(
                    control,
                    &self.endpoints.slot,
                    &refused,
                    Gap::TargetWasUnfit,
                )?;
            }
            return Err(error);
        }
        if self.has_saved_state {
            crate::store::access::adjust(control)?;
        }
        let mut pairs = Vec::new();
        for (source, record) in tables.iter() {
            let seen = (record.target, source.digest);
            if inspected.insert(source.oid(), seen) == Some(seen) {
                continue;
            }
            let Some(target) = record.target.and_then(|target| catalog.get(target)) else {
                continue;
            };
            pairs.push(TablePair { source, target });
            // Apply would find these out too, but only at the cost of a new stream.
            if target.observes_order() {
                self.stream_options.add(StreamOption::Ordered(source.name.clone()));
            }
            if find_mapping(source, &tables.published.types, target)
                .is_some_and(|mapping| mapping.relation.text)
            {
                self.stream_options.add(StreamOption::Text(source.name.clone()));
            }
        }
        if let Err(error) = refusals::check_apply_jobs(self.options.apply_jobs, &pairs) {
            log::warn!("going on with one job: {error}");
            self.options.apply_jobs = 1;
        }
        Ok(())
    }
}
