//! Looking at each pair of tables once, for what to refuse and what to ask of the stream.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::options::StreamOption;
use pgmi_core::tables::{TableRecord, TableSet};
use rustc_hash::FxHashMap;

use super::findings::Findings;
use super::listed_tables::ListedTables;
use crate::pg::Connection;
use crate::schema::find_mapping;
use crate::schema::refusals::{self, TablePair};
use crate::source::{PublishedTables, SourceTable};
use crate::target::Catalog;

pub struct Inspection {
    apply_jobs: usize,
    /// Each table that has passed, with its target and its digest then.
    seen: FxHashMap<SourceOid, (Option<TargetOid>, i64)>,
    needed: Vec<StreamOption>,
    against_parallel_apply: Option<Error>,
}

impl Inspection {
    pub fn new(apply_jobs: usize) -> Self {
        Self {
            apply_jobs,
            seen: FxHashMap::default(),
            needed: Vec::new(),
            against_parallel_apply: None,
        }
    }

    fn is_new(&self, table: &SourceTable, record: &TableRecord) -> bool {
        self.seen.get(&table.oid()) != Some(&(record.target, table.digest))
    }

    pub fn has_new_pairs(&self, listed: ListedTables) -> bool {
        listed.iter().any(|(table, record)| self.is_new(table, record))
    }

    /// The options that the tables so far need. Apply would find these out too, but only at the cost of a new stream.
    pub fn take_needed_options(&mut self) -> Vec<StreamOption> {
        std::mem::take(&mut self.needed)
    }

    /// Why the tables so far cannot be written by several jobs.
    pub fn take_objection_to_jobs(&mut self) -> Option<Error> {
        self.against_parallel_apply.take()
    }

    pub fn check(
        &mut self,
        published: &PublishedTables,
        tables: &TableSet,
        catalog: &mut Catalog,
        source: &mut Connection,
        target: &mut Connection,
        findings: &mut Findings,
    ) -> Result<()> {
        let Some(listed) = ListedTables::of(published, tables) else {
            // The source's catalog is ahead of the target, so only the target's own tables can be judged.
            catalog.load(target, tables.published().filter_map(|record| record.target))?;
            let refusal = |record: &TableRecord| {
                Some((record.oid(), refusals::of_target(catalog.get(record.target?)?)?))
            };
            return findings.refuse(tables.published().filter_map(refusal).collect());
        };
        let new: Vec<(&SourceTable, &TableRecord)> =
            listed.iter().filter(|(table, record)| self.is_new(table, record)).collect();
        catalog.load(target, new.iter().filter_map(|(_, record)| record.target))?;
        let sources: Vec<&SourceTable> = new.iter().map(|&(table, _)| table).collect();
        let pairs: Vec<TablePair> = new
            .iter()
            .filter_map(|&(source, record)| {
                Some(TablePair { source, target: catalog.get(record.target?)? })
            })
            .collect();
        findings.refuse(refusals::find((&sources, &pairs), &published.types, source, target)?)?;

        self.seen
            .extend(new.iter().map(|(table, record)| (table.oid(), (record.target, table.digest))));
        for &(source, record) in &new {
            let Some(target) = record.target.and_then(|target| catalog.get(target)) else {
                continue;
            };
            if target.observes_order() {
                self.needed.push(StreamOption::Ordered(source.name.clone()));
            }
            if find_mapping(source, &published.types, target)
                .is_some_and(|mapping| mapping.relation.text)
            {
                self.needed.push(StreamOption::Text(source.name.clone()));
            }
        }
        self.against_parallel_apply = refusals::check_apply_jobs(self.apply_jobs, &pairs).err();
        Ok(())
    }
}
