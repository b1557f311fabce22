//! The tables that the publications send now, by the same rules as the plugin's.

use pgmi_wire::internal::{STATE_SCHEMA, STATE_TABLES, parse_names};
use pgmi_wire::{Column, Relation};
use serde::Deserialize;

use crate::model::error::{Error, Result};
use crate::model::fingerprint::{Fingerprint, Partition};
use crate::model::sql::{self, TableName};
use crate::pg::types::{self, Type, Types};
use crate::pg::{Connection, Reply, as_json};

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct SourceColumn {
    number: i16,
    pub name: String,
    pub type_oid: u32,
    pub type_name: String,
    generated: String,
    pub is_key: bool,
    altered_with_table: bool,
    computes_values: bool,
}

impl SourceColumn {
    pub fn is_generated(&self) -> bool {
        !self.generated.is_empty()
    }
}

#[derive(Debug, Clone)]
pub struct SourceTable {
    pub name: TableName,
    pub is_partitioned: bool,
    /// The published columns.
    pub columns: Vec<SourceColumn>,
    pub fingerprint: Fingerprint,
    /// The rows of `pg_publication_rel` whose filters a row may pass. Empty if all rows are sent.
    pub(super) filter_rows: Vec<u32>,
}

impl SourceTable {
    /// A column whose values an ALTER TABLE has computed since `earlier`. Those are not in the WAL
    /// that logical decoding reads.
    pub fn rewritten_column(&self, earlier: &Fingerprint) -> Option<&str> {
        let was_rewritten = |column: &&SourceColumn| {
            self.fingerprint.filenode != earlier.filenode
                && column.altered_with_table
                && (column.number <= earlier.last_column || column.computes_values)
        };
        self.columns.iter().find(was_rewritten).map(|column| column.name.as_str())
    }

    /// The table as the stream would describe its inserts.
    pub fn relation(&self, types: &Types) -> Relation {
        let mut relation = Relation::default();
        relation.oid = self.fingerprint.oid;
        (relation.schema, relation.name) = (self.name.schema.clone(), self.name.name.clone());
        for source in &self.columns {
            let mut column = Column::default();
            (column.name, column.type_name) = (source.name.clone(), source.type_name.clone());
            column.type_shape = types.get(&source.type_oid).map(Type::shape).unwrap_or_default();
            column.key = source.is_key;
            relation.text |= column.type_shape.is_empty();
            relation.columns.push(column);
        }
        relation
    }
}

/// One catalog row by which a publication covers a table or one of its ancestors.
#[derive(Deserialize)]
struct Coverage {
    publication: u32,
    membership: String,
    is_own: bool,
    is_whole: bool,
    via_root: bool,
    actions: String,
    stored_generated: bool,
    filter: Option<String>,
    filter_row: Option<u32>,
    column_list: Option<Vec<i16>>,
}

#[derive(Deserialize)]
struct Listed {
    oid: u32,
    name: TableName,
    is_partitioned: bool,
    filenode: u32,
    coverage: Vec<Coverage>,
    partitions: Vec<Partition>,
    columns: Vec<SourceColumn>,
}

impl Listed {
    fn resolve(self) -> Result<SourceTable> {
        let (mut filters, mut lists, mut choices) = (Vec::new(), Vec::new(), Vec::new());
        for rows in self.coverage.chunk_by(|a, b| a.publication == b.publication) {
            if self.is_partitioned && !rows[0].via_root {
                continue;
            }
            let mut own = rows.iter().filter(|row| row.is_own);
            let terms = own.clone().next().filter(|_| own.all(|row| !row.is_whole));
            let list = terms.and_then(|terms| terms.column_list.clone());
            let is_sent = |column: &&SourceColumn| match (&list, column.generated.as_str()) {
                (Some(list), _) => list.contains(&column.number),
                (None, "") => true,
                (None, generated) => {
                    generated == "s" && (rows[0].stored_generated || column.is_key)
                }
            };
            choices.push(self.columns.iter().filter(is_sent).cloned().collect::<Vec<_>>());
            filters.push(terms.and_then(|terms| terms.filter.as_deref().zip(terms.filter_row)));
            lists.push(list);
        }
        choices.dedup();
        if choices.len() > 1 {
            return Err(Error::stop(
                format!("the publications have different column lists for {}", self.name),
                "give them the same list, or name only one of them in --publication",
            ));
        }
        let filters: Option<Vec<(&str, u32)>> = filters.into_iter().collect();
        let filter_rows = filters.iter().flatten().map(|(_, row)| *row).collect();
        let is_published =
            |action: &char| self.coverage.iter().any(|row| row.actions.contains(*action));
        let fingerprint = Fingerprint {
            oid: self.oid,
            memberships: self.coverage.iter().map(|row| row.membership.clone()).collect(),
            actions: "iudt".chars().filter(is_published).collect(),
            filter: filters
                .map(|all| sql::join(all.iter().map(|(one, _)| format!("({one})")), " OR ")),
            column_list: lists.pop().flatten(),
            partitions: self.partitions,
            filenode: self.filenode,
            last_column: self.columns.last().map_or(0, |column| column.number),
        };
        let columns = choices.pop().unwrap_or_default();
        Ok(SourceTable {
            name: self.name,
            is_partitioned: self.is_partitioned,
            columns,
            fingerprint,
            filter_rows,
        })
    }
}

#[derive(Debug, Clone)]
pub struct PublishedTables {
    pub publications: Vec<String>,
    pub tables: Vec<SourceTable>,
    pub types: Types,
}

impl PublishedTables {
    /// Reads the listing in one round trip. Each of `arguments` is a list of names as in SQL, or
    /// else one publication's exact name.
    pub fn read(source: &mut Connection, arguments: &[String]) -> Result<Self> {
        let replies = source.run(&Self::request(source.major_version(), arguments))?;
        Self::resolve(source, arguments, &replies)
    }

    /// The first half of `read`, for a caller who sends it along with other statements.
    pub fn request(major: i32, arguments: &[String]) -> String {
        Self::statements(major, &names_in(arguments))
    }

    /// The second half of `read`. The request's replies are the last of `replies`.
    pub fn resolve(
        source: &mut Connection,
        arguments: &[String],
        replies: &[Reply],
    ) -> Result<Self> {
        let (existing, published) = Self::parse(names_in(arguments), replies)?;
        let Some(missing) = published.publications.iter().find(|name| !existing.contains(name))
        else {
            return Ok(published);
        };
        let exact: Vec<String> = (arguments.iter())
            .flat_map(
                |a| if existing.contains(a) { vec![a.as_str()] } else { a.split(',').collect() },
            )
            .map(str::to_owned)
            .collect();
        if exact.iter().all(|name| existing.contains(name)) {
            let replies = source.run(&Self::statements(source.major_version(), &exact))?;
            return Ok(Self::parse(exact, &replies)?.1);
        }
        let others = match existing.as_slice() {
            [] => String::new(),
            names => format!(" (it has {})", sql::list(names.iter().map(|name| sql::pretty(name)))),
        };
        let missing = sql::pretty(missing);
        Err(Error::stop(
            format!("the source's database has no publication {missing}{others}"),
            format!("on the source, run: CREATE PUBLICATION {missing} FOR ALL TABLES;"),
        ))
    }

    pub fn names(&self) -> impl Iterator<Item = &TableName> {
        self.tables.iter().map(|table| &table.name)
    }

    /// The arguments that name exactly these publications.
    pub fn arguments(&self) -> Vec<String> {
        self.publications.iter().map(|name| sql::pretty(name)).collect()
    }

    /// The queries of a listing, for a caller who sends them along with others.
    pub fn statements(major: i32, publications: &[String]) -> String {
        let tables = format!(
            include_str!("published_tables.sql"),
            publications = sql::text_array(publications),
            stored_generated = if major >= 18 { "pubgencols = 's'" } else { "false" },
            schemas = schema_memberships(major),
            filter_and_list = if major >= 15 { "prqual, prattrs::int2[]" } else { "NULL, NULL" },
            state_schema = sql::literal(STATE_SCHEMA),
            state_tables = sql::text_array(STATE_TABLES),
        );
        let types = types::query(
            "SELECT atttypid FROM pg_attribute JOIN pg_class c ON c.oid = attrelid \
             WHERE attrelid >= 16384 AND relkind IN ('r', 'p') AND attnum > 0 AND NOT attisdropped",
        );
        format!(
            "SELECT coalesce(json_agg(pubname ORDER BY pubname), '[]') FROM pg_publication; {}; {}",
            as_json(&tables),
            as_json(&types)
        )
    }

    /// From replies that end with those to `statements`. Also gives all the source's publications.
    pub fn parse(publications: Vec<String>, replies: &[Reply]) -> Result<(Vec<String>, Self)> {
        let [.., existing, tables, types] = replies else {
            return Err(Error::unexpected("too few results"));
        };
        let tables = tables.json()?.into_iter().map(Listed::resolve).collect::<Result<_>>()?;
        Ok((existing.json()?, Self { publications, tables, types: types::by_oid(types.json()?) }))
    }

    /// Whether `self` differs from `earlier` in a way that the target's state must learn of.
    pub fn outdates(&self, earlier: &Self) -> bool {
        let matters = |(now, then): (&SourceTable, &SourceTable)| {
            now.name != then.name
                || now.rewritten_column(&then.fingerprint).is_some()
                || !now.fingerprint.has_terms_of(&then.fingerprint)
        };
        self.tables.len() != earlier.tables.len()
            || self.tables.iter().zip(&earlier.tables).any(matters)
    }
}

/// `pg_publication_namespace`, or an empty stand-in for it on 14.
pub(super) fn schema_memberships(major: i32) -> &'static str {
    match major {
        15.. => "pg_publication_namespace",
        _ => "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid WHERE false)",
    }
}

fn names_in(arguments: &[String]) -> Vec<String> {
    let names =
        |argument: &String| parse_names(argument).unwrap_or_else(|_| vec![argument.clone()]);
    arguments.iter().flat_map(names).collect()
}
