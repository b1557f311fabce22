//! The subscription's tables as both servers have them now: reads what `reconcile` needs, and saves
//! what it decides.

use std::borrow::Cow;
use std::sync::Arc;

use pgmi_wire::Lsn;

use super::reconcile::{Published, Reconciled, Rules, match_by_name, reconcile};
use crate::model::error::{Error, Result, Warning};
use crate::model::name_map::NameMap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::options::SubscriptionOptions;
use crate::model::replacement::{Facts, Permission, Refusal, may_replace};
use crate::model::sql::{self, TableName};
use crate::model::table::{CopyMethod, TableRecord, TableState, TargetNames};
use crate::pg::{Connection, Server, Transaction, bind};
use crate::schema::refusals::{self, TablePair};
use crate::schema::renames::Rename;

use crate::schema::{mismatch, renames};
use crate::source::{PublishedTables, SourceTable};
use crate::store::tables;
use crate::tablesync::check_empty;
use crate::target::{Catalog, TargetTable, find_empty, read_names, read_old_rows_values};

pub struct TableList {
    pub published: Arc<PublishedTables>,
    pub names: TargetNames,
    pub rules: Rules,
    pub map: NameMap,
    pub reconciled: Reconciled,
    /// False under `--ddl` while the records are as of another place in the stream than `published`.
    pub is_listed: bool,
}

fn listed(published: &PublishedTables) -> Vec<Published<'_>> {
    published
        .tables
        .iter()
        .map(|table| Published {
            name: &table.name,
            source: &table.fingerprint,
            columns: &table.column_facts,
            is_detaching: table.pending_detach.is_some(),
        })
        .collect()
}

/// The records to go on from after `pgmi resync --all`.
pub fn records_to_start_over(
    saved: &[TableRecord],
    published: &PublishedTables,
) -> Vec<TableRecord> {
    match_by_name(saved, &listed(published))
}

impl TableList {
    /// It changes nothing on the target.
    pub fn read(
        saved: &[TableRecord],
        published: Arc<PublishedTables>,
        options: &SubscriptionOptions,
        catalog: &mut Catalog,
        target: &mut Connection,
    ) -> Result<Self> {
        let (listed, rules, map) = (listed(&published), Rules::of(options), &options.map);
        map.check_distinct(listed.iter().map(|table| table.name))?;
        let mut wanted: Vec<&TableName> = listed.iter().map(|table| table.name).collect();
        wanted.extend(
            saved.iter().filter(|record| record.target.is_none()).map(|record| &record.name),
        );
        if rules.copy_schema {
            let fingerprints = listed
                .iter()
                .map(|table| table.source)
                .chain(saved.iter().map(|record| &record.source));
            wanted.extend(
                fingerprints
                    .flat_map(|table| &table.partitions)
                    .filter_map(|partition| partition.name.as_ref()),
            );
        }
        let recorded: Vec<TargetOid> = saved.iter().filter_map(|record| record.target).collect();
        let wanted: Vec<Cow<TableName>> = wanted.into_iter().map(|name| map.apply(name)).collect();
        let mut names = read_names(target, wanted.iter().map(Cow::as_ref), &recorded)?;
        catalog.keep_if_named(&names);
        let mut reconciled = reconcile(saved, &listed, (&names, map), rules);
        if !reconciled.new_targets.is_empty() || !reconciled.widened.is_empty() {
            names.old_rows_values = read_old_rows_values(target, &reconciled.widened)?;
            catalog.load(target, reconciled.new_targets.iter().copied())?;
            let new_targets: Vec<Arc<TargetTable>> = reconciled
                .new_targets
                .iter()
                .filter_map(|&oid| catalog.get(oid).cloned())
                .collect();
            names.empty = find_empty(target, &new_targets)?;
            reconciled = reconcile(saved, &listed, (&names, map), rules);
        }
        Ok(Self { published, names, rules, map: map.clone(), reconciled, is_listed: true })
    }

    /// The records as they were saved. It is for `--ddl`, under which no name is mapped.
    pub fn unlisted(
        saved: &[TableRecord],
        published: Arc<PublishedTables>,
        options: &SubscriptionOptions,
        target: &mut Connection,
    ) -> Result<Self> {
        let mut records = saved.to_vec();
        let recorded: Vec<TargetOid> = saved.iter().filter_map(|record| record.target).collect();
        let unbound = saved.iter().filter(|record| record.target.is_none() && record.is_published);
        let names = read_names(target, unbound.map(|record| &record.name), &recorded)?;
        // Version 1 of the state knew a target table only by its name.
        for record in
            records.iter_mut().filter(|record| record.target.is_none() && record.is_published)
        {
            record.target = names.named(&record.name);
        }
        let reconciled = Reconciled { records, ..Reconciled::default() };
        let (rules, map) = (Rules::of(options), NameMap::default());
        Ok(Self { published, names, rules, map, reconciled, is_listed: false })
    }

    pub fn records(&self) -> &[TableRecord] {
        &self.reconciled.records
    }

    /// Each published table, with its record.
    pub fn iter(&self) -> impl Iterator<Item = (&SourceTable, &TableRecord)> {
        self.published.tables.iter().map(Arc::as_ref).zip(self.records()).filter(|_| self.is_listed)
    }

    /// The published tables whose target the catalog has loaded.
    pub fn pairs<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = TablePair<'a>> {
        self.iter().filter_map(|(source, record)| {
            Some(TablePair { source, target: catalog.get(record.target?)? })
        })
    }

    pub fn awaits_copy(&self) -> bool {
        self.records().iter().any(TableRecord::awaits_copy)
    }

    /// Until the stream passes this, the tables show different moments of the source.
    pub fn consistent_lsn(&self) -> Lsn {
        self.records().iter().filter_map(|record| record.state.copy_lsn()).max().unwrap_or_default()
    }

    pub fn lacks_target(&self, record: &TableRecord) -> bool {
        record.target.is_none_or(|target| self.names.name_of(target).is_none())
    }

    /// Whether `--copy-schema` has a table or a partition to create, or a new table to give its indexes.
    pub fn needs_schema(&self) -> bool {
        self.rules.copy_schema
            && (self.reconciled.lacks_partition
                || self.iter().any(|(_, r)| {
                    self.lacks_target(r) || r.state == TableState::New && !self.rules.ddl
                }))
    }

    fn rename_statements(&self) -> String {
        renames::statements(&self.reconciled.renames, &self.names)
    }

    /// Says which tables have another name on the target, if any has.
    pub fn rename_warning(&self) -> Option<Warning> {
        let renames = &self.reconciled.renames;
        if renames.is_empty() {
            return None;
        }
        let pairs = renames.iter().map(|Rename { from, to, .. }| match self.map.is_empty() {
            true => format!("the source's {to} is the target's {from}"),
            false => format!("the target's {from} should be {to}"),
        });
        Some(Warning {
            what: format!("{}, after a rename on one side", sql::list(pairs)),
            fix: format!("on the target, run: {}", self.rename_statements()),
        })
    }

    /// Fails if a table's name on the target belongs to another table's rows.
    pub fn check_not_blocked(&self, source: &Server) -> Result<()> {
        let blocked: Vec<&SourceTable> = self
            .iter()
            .map(|(table, _)| table)
            .filter(|table| self.reconciled.blocked.contains(&table.oid()))
            .collect();
        if blocked.is_empty() {
            return Ok(());
        }
        let mut statements = vec![self.rename_statements()];
        if !self.rules.copy_schema {
            statements.extend(blocked.iter().map(|table| {
                mismatch::create_table(&table.relation(&self.published.types), &self.map, source)
            }));
        }
        Err(Error::stop(
            format!(
                "the target has no table for the source's {}: the one of that name holds the rows of a table that was renamed",
                sql::list(blocked.iter().map(|table| &table.name))
            ),
            format!("on the target, run: {}", statements.join(" ")),
        ))
    }

    /// Fails if a table has another name on the target, where a schema copy would create it again.
    pub fn check_names_match(&self) -> Result<()> {
        match self.rename_warning() {
            Some(Warning { what, fix }) => {
                Err(Error::stop(format!("{what}, and --copy-schema does not rename tables"), fix))
            }
            None => Ok(()),
        }
    }

    /// Fails if one of the tables that `is_needed` has no target table.
    pub fn check_have_targets(
        &self,
        is_needed: impl Fn(&TableRecord) -> bool,
        source: &Server,
        target: &mut Connection,
    ) -> Result<()> {
        match self.iter().find(|(_, record)| is_needed(record) && self.lacks_target(record)) {
            Some((table, _)) => Err(mismatch::missing_table(
                &table.relation(&self.published.types),
                &self.map,
                source,
                target,
            )),
            None => Ok(()),
        }
    }

    /// Fails if a table has a gap, and pgmi may not replace its rows.
    pub fn check_may_replace(
        &self,
        slot: &str,
        catalog: &mut Catalog,
        target: &mut Connection,
    ) -> Result<()> {
        let (mut first, mut names) = (None, Vec::new());
        for record in self.records().iter().filter(|record| record.is_published) {
            let TableState::Stale { method: method @ CopyMethod::InPlace(_), .. } = record.state
            else {
                continue;
            };
            let Err(refusal) = self.may_replace(record, method, slot, catalog, target)? else {
                continue;
            };
            if *first.get_or_insert((refusal, method)) == (refusal, method) {
                names.push(&record.name);
            }
        }
        first.map_or(Ok(()), |(refusal, method)| Err(refusal.stop(method, &names)))
    }

    /// What `may_replace` says before the table's rows are compared.
    pub fn may_replace(
        &self,
        record: &TableRecord,
        method: CopyMethod,
        slot: &str,
        catalog: &mut Catalog,
        target: &mut Connection,
    ) -> Result<std::result::Result<Permission, Refusal>> {
        let mut facts = Facts::of(record, self.rules.no_copy);
        if let Some(oid) = record.target {
            catalog.forget(oid);
            facts.alters_rows = catalog.find(target, oid)?.is_some_and(|table| table.alters_rows());
            facts.is_shared = !tables::shared(target, slot, &[oid])?.is_empty();
        }
        Ok(may_replace(method, &facts))
    }

    /// Fails if a partition that the source has detached is still attached on the target, where both it and its root would get its rows.
    pub fn check_detached(&self, target: &mut Connection) -> Result<()> {
        if self.reconciled.detached.is_empty() {
            return Ok(());
        }
        let (partitions, roots): (Vec<TargetOid>, Vec<TargetOid>) =
            self.reconciled.detached.iter().copied().unzip();
        let statements: Vec<String> = target.column(bind!(
        "SELECT format('ALTER TABLE %s DETACH PARTITION %s;', inhparent::regclass, inhrelid::regclass) \
         FROM unnest($1::oid[], $2::oid[]) AS t (partition, root) JOIN pg_inherits ON inhrelid = partition \
         WHERE root IN (SELECT relid FROM pg_partition_ancestors(partition)) AND inhparent <> ALL ($1::oid[])",
        partitions,
        roots
    ))?;
        if statements.is_empty() {
            return Ok(());
        }
        Err(Error::stop(
            "the source has detached a partition and publishes it on its own, and the target still has it attached",
            format!("on the target, run: {}", statements.join(" ")),
        ))
    }

    /// The refusals for the published tables that `is_wanted` with their targets.
    pub fn find_refusals(
        &self,
        catalog: &mut Catalog,
        source: &mut Connection,
        target: &mut Connection,
        is_wanted: impl Fn(&SourceTable, Option<TargetOid>) -> bool,
    ) -> Result<Vec<(SourceOid, Error)>> {
        if !self.is_listed {
            // The source's catalog is ahead of the target, so only the target's own tables can be judged.
            let published = self.records().iter().filter(|record| record.is_published);
            catalog.load(target, published.clone().filter_map(|record| record.target))?;
            let refusal = |record: &TableRecord| {
                Some((record.oid(), refusals::of_target(catalog.get(record.target?)?)?))
            };
            return Ok(published.filter_map(refusal).collect());
        }
        let wanted = || self.iter().filter(|(table, record)| is_wanted(table, record.target));
        catalog.load(target, wanted().filter_map(|(_, record)| record.target))?;
        let tables: Vec<&SourceTable> = wanted().map(|(table, _)| table).collect();
        let pairs: Vec<TablePair> = wanted()
            .filter_map(|(source, record)| {
                Some(TablePair { source, target: catalog.get(record.target?)? })
            })
            .collect();
        refusals::find((&tables, &pairs), &self.published.types, source, target)
    }

    /// Fails if a table that is to get its first copy has rows on the target.
    pub fn check_new_are_empty(
        &self,
        catalog: &mut Catalog,
        target: &mut Connection,
    ) -> Result<()> {
        let new = self.iter().filter(|(_, record)| record.state == TableState::New);
        let oids: Vec<TargetOid> = new.filter_map(|(_, record)| record.target).collect();
        catalog.load(target, oids.iter().copied())?;
        check_empty(
            target,
            &oids.iter().filter_map(|&oid| catalog.get(oid).cloned()).collect::<Vec<_>>(),
        )
        .map(drop)
    }

    /// `saved` is what the target has. Call `announce` once the transaction has committed.
    pub fn save(&self, target: &mut Transaction, slot: &str, saved: &[TableRecord]) -> Result<()> {
        tables::save(target, slot, saved, self.records())
    }

    pub fn announce(&mut self) {
        self.reconciled.notices.drain(..).for_each(|notice| notice.log());
    }

    /// As `save` and `announce`, in a transaction of its own.
    pub fn commit(
        &mut self,
        target: &mut Connection,
        slot: &str,
        saved: &[TableRecord],
    ) -> Result<()> {
        if saved != self.records() {
            let mut target = target.begin()?;
            self.save(&mut target, slot, saved)?;
            target.commit()?;
        }
        self.announce();
        Ok(())
    }
}
