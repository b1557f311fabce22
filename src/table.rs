//! All that is needed to send one table's changes, read from the catalogs once.

use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES};
use pgmi_wire::{Identity, Relation};
use pgrx::pg_sys::{self, FormData_pg_attribute as Attribute, Oid};
use pgrx::{PgSqlErrorCode, ereport};

use crate::catalog::{self, OpenRelation, name_bytes};
use crate::filter::RowFilter;
use crate::invalidation::Dependencies;
use crate::memory::Context;
use crate::options::{Options, printable};
use crate::publication::{Actions, Published, Terms};
use crate::values::{ColumnReader, Columns, Origin};

pub struct Table {
    /// As the stream describes it: under the root's name, for a partition published through it.
    pub relation: Relation,
    pub actions: Actions,
    pub keeps_order: bool,
    pub readers: Vec<ColumnReader>,
    pub key_readers: Vec<ColumnReader>,
    pub filter: Option<RowFilter>,
    /// The indexes of the attributes that can be TOASTed.
    pub varlenas: Vec<usize>,
}

impl Table {
    /// `None` for a table of pgmi's own state. What must outlive the call goes into `memory`.
    pub fn load(
        oid: Oid,
        published: &Published,
        options: &Options,
        dependencies: &mut Dependencies,
        memory: &Context,
    ) -> Option<Self> {
        let changed = OpenRelation::open(oid);
        let named = OpenRelation::open(published.as_relation);
        let schema = catalog::schema_name(named.class().relnamespace);
        let name = name_bytes(&named.class().relname).to_vec();
        if schema == STATE_SCHEMA.as_bytes() && STATE_TABLES.iter().any(|t| t.as_bytes() == name) {
            return None;
        }

        let (stored, attributes) = (changed.attributes(), named.attributes());
        let sources: Vec<Option<usize>> = attributes.iter().map(|a| find(a, &stored)).collect();
        let key: Vec<usize> = changed.identity_key().iter().map(|&n| n as usize - 1).collect();
        let candidates: Vec<(usize, Attribute)> = sources
            .iter()
            .zip(attributes)
            .filter_map(|(source, a)| Some(((*source)?, a)))
            .collect();
        let sent = sent_columns(&candidates, &published.terms, &key, &name);

        let _in_table_memory = memory.enter();
        let text = options.wants_text(&schema, &name);
        let mut columns = Columns::new(&sent, Origin::Wal, text, dependencies);
        let mut relation = Relation::default();
        let sends_key = key.iter().all(|index| sent.iter().any(|(source, _)| source == index));
        if changed.class().relreplident as u8 == pg_sys::REPLICA_IDENTITY_FULL {
            relation.identity = Identity::Full;
        } else if !key.is_empty() && sends_key {
            relation.identity = Identity::Key;
        }
        let mut key_readers = Vec::new();
        for (index, (source, _)) in sent.iter().enumerate() {
            if relation.identity == Identity::Full || (sends_key && key.contains(source)) {
                columns.described[index].key = true;
                key_readers.push(columns.readers[index]);
            }
        }
        relation.oid = published.as_relation.to_u32();
        relation.schema = catalog::to_utf8(&schema);
        relation.name = catalog::to_utf8(&name);
        relation.text = columns.text;
        relation.columns = columns.described;
        let is_varlena = |&index: &usize| stored[index].attlen == -1 && !stored[index].attisdropped;
        Some(Self {
            relation,
            actions: published.actions,
            keeps_order: options.wants_order(&schema, &name),
            readers: columns.readers,
            key_readers,
            filter: RowFilter::prepare(&published.terms, &named, &sources),
            varlenas: (0..stored.len()).filter(is_varlena).collect(),
        })
    }
}

/// A partition may order its columns differently from its root, so they are matched by name.
fn find(wanted: &Attribute, stored: &[Attribute]) -> Option<usize> {
    let matches = |attribute: &Attribute| {
        !attribute.attisdropped && name_bytes(&attribute.attname) == name_bytes(&wanted.attname)
    };
    let same_place = wanted.attnum as usize - 1;
    if wanted.attisdropped {
        None
    } else if stored.get(same_place).is_some_and(matches) {
        Some(same_place)
    } else {
        stored.iter().position(matches)
    }
}

fn sent_columns(
    candidates: &[(usize, Attribute)],
    terms: &[Terms],
    key: &[usize],
    table: &[u8],
) -> Vec<(usize, Attribute)> {
    let is_sent = |terms: &Terms, (source, attribute): &(usize, Attribute)| {
        match (&terms.column_list, attribute.attgenerated as u8) {
            (Some(list), _) => list.contains(&attribute.attnum),
            (None, 0) => true,
            // Without its generated key, an update could not name its row.
            (None, pg_sys::ATTRIBUTE_GENERATED_STORED) => {
                terms.stored_generated || key.contains(source)
            }
            (None, _) => false,
        }
    };
    let is_agreed = |column: &&(usize, Attribute)| {
        let senders = terms.iter().filter(|terms| is_sent(terms, column)).count();
        if senders != 0 && senders != terms.len() {
            ereport!(
                ERROR,
                PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
                format!(
                    "the publications have different column lists for table \"{}\"; \
                     give them the same list, or subscribe to only one of them",
                    printable(table)
                )
            );
        }
        senders != 0
    };
    candidates.iter().filter(is_agreed).copied().collect()
}
