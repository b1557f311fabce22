//! The rows and values that a DDL statement must not take from the target, and keeping count of pgmi's.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::options::{LeftBehind, SubscriptionOptions};
use pgmi_core::model::sql::{self, TableName};
use pgmi_core::model::tally::Growth;
use pgmi_core::sql::{MemberKind, TargetTable};
use pgmi_core::tables::{TableRecord, TableSet};

use super::before::Before;
use super::command::Command;
use super::{outcome, own_objects};
use crate::pg::Transaction;
use crate::source::{Unpublished, leftovers};
use crate::store::row_counts;
use crate::target::emptying::empty_each;
use crate::target::{count_rows, find_empty};

/// Counting the rows of a larger partition would hold up the stream, so its root's count is given up instead.
const MAX_COUNTED_BYTES: u64 = 128 << 20;

fn has_foreign_partition(table: &TargetTable) -> bool {
    table.family.iter().any(|member| member.kind == MemberKind::Foreign)
}

/// DDL takes no rows from a foreign partition, whose server need not even be in reach.
fn count_stored_rows(table: &TargetTable, target: &mut Transaction) -> Result<u64> {
    if !has_foreign_partition(table) {
        return count_rows(table, target);
    }
    let local = table.family.iter().filter(|member| member.kind == MemberKind::Ordinary);
    let counts = local.map(|member| format!(" + (SELECT count(*) FROM ONLY {})", member.name));
    target.query(&format!("SELECT 0{}", counts.collect::<String>()))?.get(0)
}

/// A move fills some tables beside the stream. Their rows are older than the statement, and could fail it. Nobody reads
/// them yet, so they are emptied, and filled again later.
pub(super) fn empty_unstreamed(
    tables: &[TargetOid],
    (slot, options): (&str, &SubscriptionOptions),
    target: &mut Transaction,
) -> Result<()> {
    if options.part_of.is_none() || tables.is_empty() {
        return Ok(());
    }
    let query = format!(
        "SELECT oid::int8 FROM pg_class c WHERE oid = ANY ($1) AND relkind = 'r' AND {} \
             AND NOT EXISTS (SELECT FROM pg_extension WHERE c.oid = ANY (extconfig))",
        leftovers::is_unstreamed(options)
    );
    for table in target.column::<TargetOid>(bind!(query, tables))? {
        if options.takes_back(LeftBehind::Unlogged)
            || row_counts::written_rows(target, slot, table)?.is_some()
        {
            empty_each(&[table], target)?;
            target.execute(row_counts::grow_one(slot, table, Growth::to(0)))?;
        }
    }
    Ok(())
}

/// The tables are as the transaction has left them so far.
pub(super) struct OwnRows<'a> {
    pub tables: &'a TableSet,
    pub slot: &'a str,
    pub find_unpublished: &'a dyn Fn(&TableName) -> Result<Option<Unpublished>>,
}

impl OwnRows<'_> {
    /// Fails if the statement drops a table or a column that holds more than the source has sent.
    pub(super) fn check_dropped_rows(
        &self,
        command: &Command,
        target: &mut Transaction,
    ) -> Result<()> {
        let mut dropped = Vec::new();
        for object in &command.drops.objects {
            let found =
                object.table.as_ref().map(|name| outcome::find(name, target)).transpose()?;
            dropped.extend(found.flatten().map(|table| (table, object.kind == "table")));
        }
        dropped.dedup();
        for &(oid, is_whole) in &dropped {
            let Some(table) = outcome::describe(oid, target)? else { continue };
            let ancestors = outcome::ancestors(oid, target)?;
            self.check_own_rows(&table, &ancestors, target)?;
            let Some(record) = self.tables.of_target(oid).filter(|_| is_whole) else { continue };
            if record.is_published {
                self.check_no_stand_in(
                    [Some(&record.name), record.history.former_name.as_ref()],
                    oid,
                    target,
                )?;
            }
            // A partition's columns last as long as its parent does.
            let keeps_columns = ancestors.iter().any(|&above| !dropped.contains(&(above, true)));
            let Some(sent) = record.source.columns.as_ref().filter(|_| !keeps_columns) else {
                continue;
            };
            let own = table.own_columns(|name| sent.iter().any(|column| column.name == name));
            let own = sql::list(
                own.map(|column| format!("{}.{}", table.name, sql::pretty(&column.name))),
            );
            if !own.is_empty() {
                return Err(own_objects::refusal(&format!(
                    "column {own}, which only the target has"
                )));
            }
        }
        Ok(())
    }

    /// A published table is the source's to drop, as it is the source's to truncate.
    fn check_own_rows(
        &self,
        table: &TargetTable,
        ancestors: &[TargetOid],
        target: &mut Transaction,
    ) -> Result<()> {
        let record = self.tables.of_target(table.oid);
        if record.is_some_and(|record| record.is_published && record.source.unlisted.is_none()) {
            return Ok(());
        }
        let family = outcome::family(&[table.oid], &[], target)?;
        let counts = row_counts::load(target, self.slot, &family)?;
        let is_followed =
            |oid: &TargetOid| counts.contains_key(oid) || self.tables.of_target(*oid).is_some();
        // Each row is judged once, with the highest table that pgmi has written it to.
        let is_of_extension = "EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = $1 AND deptype = 'e')";
        if ancestors.iter().any(is_followed)
            || table.is_partitioned && !is_followed(&table.oid)
            || target.holds(bind!(is_of_extension, table.oid))?
        {
            return Ok(());
        }
        let members = family
            .iter()
            .filter(|&oid| is_followed(oid) && (table.is_partitioned || *oid == table.oid));
        let written: Option<u64> = members.map(|oid| counts.get(oid)?.written_rows()).sum();
        let Some(written) = written else { return Ok(()) };
        match count_stored_rows(table, target)?.saturating_sub(written) {
            0 => Ok(()),
            own => Err(own_objects::refusal(&format!(
                "the values in {own} row(s) of {} that did not come from the source",
                table.name
            ))),
        }
    }

    /// Fails if one of these names, which a table with rows gives up or has given up, is that of a table on the
    /// source that is not published. The target would then have an empty table in its place.
    pub(super) fn check_no_stand_in<'n>(
        &self,
        names: impl IntoIterator<Item = Option<&'n TableName>>,
        table: TargetOid,
        target: &mut Transaction,
    ) -> Result<()> {
        for name in names.into_iter().flatten() {
            let Some(found) = (self.find_unpublished)(name)? else { continue };
            // One whose rows the target has by now leaves the publication only later in the stream.
            let has_rows = |record: &TableRecord| {
                record.is_published
                    && record.source.unlisted.is_none()
                    && found.family.contains(&record.oid())
            };
            if self.tables.records().iter().any(has_rows) {
                continue;
            }
            let described = outcome::describe(table, target)?;
            // The probe leaves the user's path set.
            let is_empty = match described.as_ref().filter(|table| has_foreign_partition(table)) {
                Some(table) => count_stored_rows(table, target)? == 0,
                None => !find_empty(target, described.as_slice())?.is_empty(),
            };
            target.execute("SET LOCAL search_path = ''")?;
            if !is_empty {
                return Err(Error::stop(
                    format!(
                        "the source has replaced {name} by a table that is not published, so the target's would be empty"
                    ),
                    found.fix,
                ));
            }
        }
        Ok(())
    }

    /// Call it before the statement runs. A partition's rows count for the published table that it is under.
    pub(super) fn count_moved_rows(
        &self,
        command: &Command,
        before: &Before,
        target: &mut Transaction,
    ) -> Result<()> {
        let slot = self.slot;
        if let Some(partition) = before.partition.filter(|_| command.kind.attaches_partition) {
            let rows = row_counts::written_rows(target, slot, partition)?.unwrap_or(0);
            let below = outcome::family(&[partition], &[], target)?;
            for &root in before
                .concerned
                .iter()
                .filter(|&&table| !below.contains(&table) && self.tables.of_target(table).is_some())
            {
                target.execute(row_counts::grow_one(slot, root, Growth::by(rows as i64)))?;
            }
            return Ok(());
        }
        let mut leaving: Vec<TargetOid> = before.partition.into_iter().collect();
        for object in command.drops.objects.iter().filter(|object| object.kind == "table") {
            leaving.extend(
                object
                    .table
                    .as_ref()
                    .map(|name| outcome::find(name, target))
                    .transpose()?
                    .flatten(),
            );
        }
        for &partition in &leaving {
            let mut roots = outcome::ancestors(partition, target)?;
            if roots.iter().any(|above| leaving.contains(above)) {
                continue;
            }
            // A table that only the stream has shown may get its rows through its partitions' own records.
            let has_own_rows = self
                .tables
                .of_target(partition)
                .is_some_and(|record| record.source.unlisted.is_none())
                || row_counts::written_rows(target, slot, partition)?.is_some_and(|rows| rows > 0)
                    && roots.iter().all(|&root| {
                        self.tables
                            .of_target(root)
                            .is_none_or(|record| record.source.unlisted.is_some())
                    });
            roots.retain(|&root| self.tables.of_target(root).is_some());
            if roots.is_empty() || has_own_rows {
                continue;
            }
            let is_small =
                "(SELECT sum(pg_relation_size(relid)) FROM pg_partition_tree($1::oid)) <= $2";
            let table = outcome::describe(partition, target)?
                .filter(|table| table.dialect.stores_rows_in_relation());
            match table {
                Some(table) if target.holds(bind!(is_small, partition, MAX_COUNTED_BYTES))? => {
                    let rows = count_stored_rows(&table, target)?;
                    let taken = roots.iter().map(|&root| (root, Growth::by(-(rows as i64))));
                    target.execute(row_counts::grow(
                        slot,
                        &taken.chain([(partition, Growth::to(rows))]).collect(),
                    ))?;
                }
                _ => row_counts::forget(target, slot, &[&roots[..], &[partition]].concat())?,
            }
        }
        Ok(())
    }
}
