//! Looking at each pair of tables once, for what to warn of and what to ask of the stream.

use super::Supervisor;
use super::session::Inspected;
use super::table_list::TableList;
use crate::model::error::Result;
use crate::model::options::StreamOption;
use crate::pg::Connection;
use crate::schema::warnings::{self, TablePair};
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
        let mut new: Vec<_> =
            tables.iter().filter_map(|(table, record)| Some((table, record.target?))).collect();
        new.retain(|&(table, target)| inspected.insert((table.oid(), target)));
        catalog.load(control, new.iter().map(|&(_, target)| target))?;
        let mut pairs = Vec::new();
        for (source, target) in
            new.into_iter().filter_map(|(table, target)| Some((table, catalog.get(target)?)))
        {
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
        warnings::find(&pairs, source, control)?
            .into_iter()
            .for_each(|warning| self.warn_once(warning));
        if let Err(error) = warnings::check_apply_jobs(self.options.apply_jobs, &pairs) {
            log::warn!("going on with one job: {error}");
            self.options.apply_jobs = 1;
        }
        Ok(())
    }
}
