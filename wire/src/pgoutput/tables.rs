//! The tables that pgoutput has described, and the relations of pgmi's stream that stand for them.

use rustc_hash::{FxHashMap, FxHashSet};

use super::message::{Description, RowChange};
use super::transcoder::{Form, Source, Stop};
use crate::buffers::{Buffers, Destination};
use crate::error::Error;
use crate::names::{STATE_SCHEMA, STATE_TABLES};
use crate::{Cell, Column, Identity, Layout, Operation, Relation};

/// A type's OID on the source, with the length or precision that a column gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ColumnType {
    pub oid: u32,
    pub modifier: i32,
}

/// As in `Column`. A type that has been dropped has an empty shape.
#[derive(Debug, Clone, Default)]
pub struct TypeFacts {
    pub name: String,
    pub shape: String,
}

pub(super) struct Table {
    pub relation: Relation,
    /// One of pgmi's state tables, which are never replicated.
    pub is_left_out: bool,
    keeps_order: bool,
    /// Made at its first change, since partitions are described too and never have one.
    destination: Option<Destination>,
    /// A later description has a higher number.
    number: u64,
}

pub(super) struct Tables {
    form: Form,
    ordered: FxHashSet<(String, String)>,
    general: FxHashMap<u32, Table>,
    /// By transaction. What a streamed one has described holds for the others only from its commit on.
    streamed: FxHashMap<u32, FxHashMap<u32, Table>>,
    descriptions: u64,
    /// By root, the partitions that log less of an old row than the root's identity promises.
    short_partitions: FxHashMap<u32, FxHashSet<u32>>,
}

impl Tables {
    pub fn new(form: Form, ordered: FxHashSet<(String, String)>) -> Self {
        Self {
            form,
            ordered,
            general: FxHashMap::default(),
            streamed: FxHashMap::default(),
            descriptions: 0,
            short_partitions: FxHashMap::default(),
        }
    }

    /// `block` is the transaction whose block is open.
    pub fn describe<S: Source>(
        &mut self,
        described: &Description,
        block: Option<u32>,
        source: &mut S,
    ) -> Result<(), Stop<S::Error>> {
        let relation = self.relation(described, source).map_err(Stop::Source)?;
        self.descriptions += 1;
        let table = Table {
            is_left_out: relation.schema == STATE_SCHEMA
                && STATE_TABLES.contains(&relation.name.as_str()),
            keeps_order: self.ordered.contains(&(relation.schema.clone(), relation.name.clone())),
            destination: None,
            number: self.descriptions,
            relation,
        };
        let tables = block.map_or(&mut self.general, |xid| self.streamed.entry(xid).or_default());
        tables.insert(described.oid, table);
        Ok(())
    }

    pub fn get(&mut self, oid: u32, block: Option<u32>) -> Result<&mut Table, Error> {
        let own = block.and_then(|xid| self.streamed.get_mut(&xid)?.get_mut(&oid));
        own.or_else(|| self.general.get_mut(&oid))
            .ok_or(Error::Corrupt("a change names a relation that was not described"))
    }

    /// The server does not describe these tables again after the commit.
    pub fn commit(&mut self, xid: u32) {
        for (oid, table) in self.streamed.remove(&xid).unwrap_or_default() {
            if self.general.get(&oid).is_none_or(|general| general.number < table.number) {
                self.general.insert(oid, table);
            }
        }
    }

    pub fn abort(&mut self, xid: u32) {
        self.streamed.remove(&xid);
    }

    /// An old row is labelled by the root's identity, but logged by the partition's.
    pub fn note_partition(
        &mut self,
        root: u32,
        partition: u32,
        block: Option<u32>,
    ) -> Result<(), Error> {
        let logged = self.get(partition, block)?.relation.clone();
        let promised = &self.get(root, block)?.relation;
        let is_logged = |key: &Column| logged.key_columns().any(|own| own.name == key.name);
        let is_enough = logged.identity == Identity::Full
            || promised.identity != Identity::Full && promised.key_columns().all(is_logged);
        let short = self.short_partitions.entry(root).or_default();
        if is_enough {
            short.remove(&partition)
        } else {
            short.insert(partition)
        };
        Ok(())
    }

    /// No message says which partition a row is of, so one such partition spoils all of the root's.
    pub fn has_short_partition(&self, root: u32) -> bool {
        self.short_partitions.get(&root).is_some_and(|short| !short.is_empty())
    }

    fn relation<S: Source>(
        &self,
        described: &Description,
        source: &mut S,
    ) -> Result<Relation, S::Error> {
        let kinds: Vec<ColumnType> = described.columns.iter().map(|column| column.kind).collect();
        let (mut columns, text) = (Vec::new(), self.form == Form::Text);
        for (column, facts) in described.columns.iter().zip(source.types(&kinds)?) {
            columns.push(Column {
                name: source.to_utf8(&column.name)?,
                layout: if text { Layout::Bytes } else { Layout::of_shape(&facts.shape) },
                type_name: facts.name,
                type_shape: facts.shape,
                key: column.is_key || described.is_identity_full,
            });
        }
        let identity = match columns.iter().any(|column| column.key) {
            _ if described.is_identity_full => Identity::Full,
            true => Identity::Key,
            false => Identity::Nothing,
        };
        let (schema, name) = (source.to_utf8(&described.schema)?, source.to_utf8(&described.name)?);
        Ok(Relation { oid: described.oid, schema, name, identity, text, columns })
    }
}

impl Table {
    /// Fails unless the change's rows can be pushed to this relation's columns.
    pub fn check<E>(&self, change: &RowChange) -> Result<(), Stop<E>> {
        let Relation { columns, text, .. } = &self.relation;
        for tuple in change.tuples() {
            if tuple.columns != columns.len() || *text && tuple.has_binary {
                return Err(Error::Corrupt("a row does not fit its relation").into());
            }
            if !text && tuple.has_text {
                return Err(self.needs_text(None));
            }
            let is_misfit =
                |(cell, column): (Cell, &Column)| match (cell, column.layout.int_width()) {
                    (Cell::Value(value), Some(width)) => value.len() != width,
                    _ => false,
                };
            if tuple.cells().zip(columns).any(is_misfit) {
                return Err(Error::Corrupt("a value does not have its type's size").into());
            }
        }
        if self.destination.is_none()
            && !text
            && let Some(column) = columns.iter().find(|column| column.type_shape.is_empty())
        {
            return Err(self.needs_text(Some(column)));
        }
        Ok(())
    }

    /// Whether the source has logged what the identity needs to find the change's row.
    pub fn names_its_row(&self, change: &RowChange) -> bool {
        change.operation == Operation::Insert
            || self.relation.identity != Identity::Full
            || change.is_old_whole
    }

    pub fn destination(&mut self, buffers: &mut Buffers) -> Destination {
        *self
            .destination
            .get_or_insert_with(|| buffers.destination(&self.relation, self.keeps_order))
    }

    /// The table's id in the stream, for a change that has no rows.
    pub fn relation_id(&self, buffers: &mut Buffers) -> u32 {
        buffers.destination(&self.relation, self.keeps_order).relation_id
    }

    /// The same table with no identity, on which a reader cannot take one row for another.
    pub fn without_identity(&self) -> Self {
        let mut relation = Relation { identity: Identity::Nothing, ..self.relation.clone() };
        relation.columns.iter_mut().for_each(|column| column.key = false);
        Self { relation, destination: None, ..*self }
    }

    fn needs_text<E>(&self, column: Option<&Column>) -> Stop<E> {
        let Relation { schema, name, .. } = &self.relation;
        Stop::NeedsText {
            schema: schema.clone(),
            table: name.clone(),
            column: column.map(|c| c.name.clone()),
        }
    }
}
