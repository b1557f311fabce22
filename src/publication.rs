//! What the named publications send of one table.

use std::ffi::{CString, c_int};

use pgmi_wire::Operation;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use crate::catalog::{self, CacheRow, OpenRelation};
use crate::compat;
use crate::invalidation::Dependencies;
use crate::options::printable;

#[derive(Clone, Copy, Default)]
pub struct Actions {
    insert: bool,
    update: bool,
    delete: bool,
    pub truncate: bool,
}

impl Actions {
    #[inline]
    pub fn includes(self, operation: Operation) -> bool {
        match operation {
            Operation::Insert => self.insert,
            Operation::Update => self.update,
            Operation::Delete => self.delete,
        }
    }

    fn union(self, other: Self) -> Self {
        Self {
            insert: self.insert || other.insert,
            update: self.update || other.update,
            delete: self.delete || other.delete,
            truncate: self.truncate || other.truncate,
        }
    }
}

/// The terms on which one publication sends a table.
pub struct Terms {
    pub actions: Actions,
    /// The row filter, as a serialized node tree.
    pub filter: Option<CString>,
    pub column_list: Option<Vec<i16>>,
    pub stored_generated: bool,
}

pub struct Published {
    /// The table itself, or the ancestor under whose name its changes go.
    pub as_relation: Oid,
    pub actions: Actions,
    /// One for each publication that sends the table as `as_relation`.
    pub terms: Vec<Terms>,
}

impl Published {
    /// Whether the terms can raise an error: by a filter, or by disagreeing on the columns.
    pub fn may_fail(&self) -> bool {
        let differ = |pair: &[Terms]| {
            pair[0].column_list != pair[1].column_list
                || pair[0].stored_generated != pair[1].stored_generated
        };
        self.terms.iter().any(|terms| terms.filter.is_some()) || self.terms.windows(2).any(differ)
    }
}

pub struct Publications {
    names: Vec<CString>,
    warned: Vec<bool>,
    enum_hash_via_root: bool,
}

impl Publications {
    pub fn new(names: Vec<CString>, enum_hash_via_root: bool) -> Self {
        Self { warned: vec![false; names.len()], names, enum_hash_via_root }
    }

    /// `None` if the table is not published.
    pub fn of_table(&mut self, oid: Oid, dependencies: &mut Dependencies) -> Option<Published> {
        dependencies.add_relation(oid);
        let table = OpenRelation::open(oid);
        if !table.is_publishable() {
            return None;
        }
        let mut lineage = vec![oid];
        if table.class().relispartition {
            lineage.extend(catalog::partition_ancestors(oid));
            lineage.iter().for_each(|&ancestor| dependencies.add_relation(ancestor));
        }
        self.resolve(&lineage, table.class().relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE)
    }

    /// `lineage` is the table, then its ancestors from the nearest up.
    fn resolve(&mut self, lineage: &[Oid], is_partitioned: bool) -> Option<Published> {
        let mut senders = Vec::new();
        let is_on = self.enum_hash_via_root;
        let routes = |&table: &Oid| is_on && hashes_enum(table);
        for publication in self.load() {
            let covered = |&table: &Oid| {
                covers_whole(&publication, table) || membership(&publication, table).is_some()
            };
            // A partition's own row filter or column list only holds while it is sent under its own name.
            let is_whole = || {
                let own = terms(&publication, lineage[0]);
                is_partitioned || own.filter.is_none() && own.column_list.is_none()
            };
            match lineage.iter().rposition(covered) {
                Some(highest) if publication.pubviaroot => senders.push((highest, publication)),
                Some(highest)
                    if let Some(level) = lineage[..=highest].iter().rposition(routes)
                        && is_whole() =>
                {
                    senders.push((level, publication));
                }
                Some(_) if !is_partitioned => senders.push((0, publication)),
                _ => {}
            }
        }
        let level = senders.iter().map(|(level, _)| *level).max()?;
        let as_relation = lineage[level];
        Some(Published {
            as_relation,
            actions: senders.iter().map(|(_, sender)| actions(sender)).reduce(Actions::union)?,
            terms: (senders.iter().filter(|(at, _)| *at == level))
                .map(|(_, sender)| terms(sender, as_relation))
                .collect(),
        })
    }

    fn load(&mut self) -> Vec<pg_sys::Publication> {
        let mut found = Vec::new();
        for (name, warned) in self.names.iter().zip(&mut self.warned) {
            // SAFETY: the name is a C string, and the result is null or a whole struct.
            let publication = unsafe { pg_sys::GetPublicationByName(name.as_ptr(), true).as_ref() };
            if publication.is_none() && !*warned {
                pgrx::warning!(
                    "publication \"{}\" did not exist at this point of the WAL, so it counts as empty",
                    printable(name.to_bytes())
                );
            }
            *warned = publication.is_none();
            found.extend(publication.copied());
        }
        found
    }
}

fn actions(publication: &pg_sys::Publication) -> Actions {
    let pg_sys::PublicationActions { pubinsert, pubupdate, pubdelete, pubtruncate } =
        publication.pubactions;
    Actions { insert: pubinsert, update: pubupdate, delete: pubdelete, truncate: pubtruncate }
}

/// Whether the table is published with all tables or with its schema, which cancels its filter.
fn covers_whole(publication: &pg_sys::Publication, table: Oid) -> bool {
    // SAFETY: any OID may be looked up.
    let schema = || unsafe { pg_sys::get_rel_namespace(table) };
    publication.alltables || compat::publishes_schema(publication.oid, schema())
}

/// Whether it is partitioned by the hash of an enum. That is the hash of a label's OID, so on another
/// server a row belongs in another partition.
fn hashes_enum(table: Oid) -> bool {
    let Some(row) = CacheRow::find(SysCacheIdentifier::PARTRELID as c_int, table, Oid::INVALID)
    else {
        return false;
    };
    // The numbers of `partstrat` and `partclass` in `pg_partitioned_table`.
    let (Some(strategy), Some(classes)) = (row.attribute(2), row.attribute(6)) else {
        return false;
    };
    // SAFETY: `partclass` is an oidvector, which is stored plain and holds `dim1` operator classes.
    strategy.value() == usize::from(b'h')
        && unsafe {
            let vector: *const pg_sys::oidvector = classes.cast_mut_ptr();
            let classes = (*vector).values.as_slice((*vector).dim1 as usize);
            classes.iter().any(|&class| pg_sys::get_opclass_input_type(class) == pg_sys::ANYENUMOID)
        }
}

fn membership(publication: &pg_sys::Publication, table: Oid) -> Option<CacheRow> {
    CacheRow::find(SysCacheIdentifier::PUBLICATIONRELMAP as c_int, table, publication.oid)
}

fn terms(publication: &pg_sys::Publication, table: Oid) -> Terms {
    let mut terms = Terms {
        actions: actions(publication),
        filter: None,
        column_list: None,
        stored_generated: compat::publishes_stored_generated(publication),
    };
    if let Some((filter, column_list)) = compat::FILTER_AND_COLUMN_LIST
        && !covers_whole(publication, table)
        && let Some(row) = membership(publication, table)
    {
        // SAFETY: `prqual` is stored as text, and `row` keeps it alive.
        terms.filter = row.attribute(filter).and_then(|datum| unsafe {
            CString::new(catalog::bytes_of(pg_sys::text_to_cstring(datum.cast_mut_ptr()))).ok()
        });
        // SAFETY: `prattrs` is an int2vector, which holds `dim1` values once it is detoasted.
        terms.column_list = row.attribute(column_list).map(|datum| unsafe {
            let vector: *const pg_sys::int2vector =
                pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast();
            (*vector).values.as_slice((*vector).dim1 as usize).to_vec()
        });
    }
    terms
}
