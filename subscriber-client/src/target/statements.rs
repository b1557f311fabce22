//! The SQL that changes one row, or a set of rows. It runs under the user's `search_path`.

use pgmi_wire::Cell;

use super::RelationMapping;
use super::row_lookup::Precision;
use crate::model::sql::{self, ident};

const TEXT_OID: u32 = 25;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Insert,
    /// Changes no row if a unique index is in the way.
    InsertIfNew,
    Update,
    Delete,
    UpdateSet,
    DeleteSet,
    /// Returns the row's key as text.
    ShowKey,
    /// Selects the rows that have the key.
    Find,
    /// Selects the rows that have the key as an INSERT would round it.
    FindRounded,
    /// Fails if the row, as the target has it now, breaks a constraint of the table or of a domain.
    Recheck,
    /// Locks the table, and returns the OIDs of its columns' types.
    Guard,
}

pub struct Statement {
    pub sql: String,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Parameter {
    /// Its index among the cells that `RelationMapping::spread` lays out.
    pub cell: usize,
    /// The type of the cell's value.
    pub value_type: u32,
    /// The same, or the array of it in a statement for a set.
    pub declared_type: u32,
}

pub(super) struct Builder<'a> {
    pub mapping: &'a RelationMapping,
    /// A row of the kind that the statement is for. Only which cells are unchanged matters.
    row: &'a [Cell<'a>],
    is_set: bool,
    parameters: Vec<Parameter>,
}

impl Statement {
    pub fn new(mapping: &RelationMapping, kind: Kind, row: &[Cell]) -> Self {
        let is_set = matches!(kind, Kind::UpdateSet | Kind::DeleteSet);
        let mut builder = Builder { is_set, ..Builder::for_row(mapping, row) };
        let table = mapping.table.own_rows();
        let sql = match kind {
            Kind::Insert => builder.insert(),
            Kind::InsertIfNew => builder.insert() + " ON CONFLICT DO NOTHING",
            Kind::Update | Kind::UpdateSet => builder.update(),
            Kind::Delete | Kind::DeleteSet => {
                let found = builder.find_row(Precision::AsSent);
                format!("DELETE FROM {table} t {} WHERE {found}", builder.set_source("USING"))
            }
            Kind::ShowKey => {
                let cells = mapping.width()..mapping.width() + mapping.keys.len();
                let values = sql::list(cells.map(|cell| builder.value(cell)));
                format!("SELECT pg_catalog.left(ROW({values})::text, 200)")
            }
            Kind::Find => {
                format!("SELECT FROM {table} t WHERE {}", builder.find_row(Precision::AsSent))
            }
            Kind::FindRounded => {
                format!("SELECT FROM {table} t WHERE {}", builder.find_row(Precision::AsStored))
            }
            Kind::Recheck => builder.recheck(),
            Kind::Guard => {
                let types = mapping
                    .assigned()
                    .map(|at| format!("pg_catalog.pg_typeof(t.{})", builder.name(at)));
                format!(
                    "SELECT pg_catalog.array_to_string(ARRAY[{}]::oid[], ' ') \
                     FROM (SELECT) AS one LEFT JOIN ONLY {} t ON false",
                    sql::list(types),
                    mapping.table.name.quoted()
                )
            }
        };
        builder.finish(sql)
    }

    pub fn declared_types(&self) -> Vec<u32> {
        self.parameters.iter().map(|parameter| parameter.declared_type).collect()
    }
}

impl<'a> Builder<'a> {
    pub fn for_row(mapping: &'a RelationMapping, row: &'a [Cell<'a>]) -> Self {
        Self { mapping, row, is_set: false, parameters: Vec::new() }
    }

    pub fn finish(self, sql: String) -> Statement {
        Statement { sql, parameters: self.parameters }
    }

    pub fn name(&self, column: usize) -> String {
        ident(&self.mapping.column(column).name)
    }

    /// The expression for a cell. An old key is read as its base type, since a domain could round
    /// it, or refuse it by a constraint that is newer than the row.
    pub fn value(&mut self, cell: usize) -> String {
        let kind = &self.mapping.column_of_cell(cell).type_info;
        let (value_type, array_type) = if cell < self.mapping.width() {
            (kind.oid, kind.array_oid)
        } else {
            (kind.base.oid, kind.base.array_oid)
        };
        let declared_type = if self.is_set { array_type } else { value_type };
        self.parameter(Parameter { cell, value_type, declared_type })
    }

    /// A cell of a relation in text form, as that text.
    pub fn text(&mut self, cell: usize) -> String {
        self.parameter(Parameter { cell, value_type: TEXT_OID, declared_type: TEXT_OID })
    }

    fn parameter(&mut self, wanted: Parameter) -> String {
        let place = self.parameters.iter().position(|&used| used == wanted).unwrap_or_else(|| {
            self.parameters.push(wanted);
            self.parameters.len() - 1
        });
        format!("{}{}", if self.is_set { "s.c" } else { "$" }, place + 1)
    }

    /// In a select list, unlike in FROM, unnest leaves composite values whole.
    fn set_source(&self, keyword: &str) -> String {
        let arrays = (1..=self.parameters.len())
            .map(|place| format!("pg_catalog.unnest(${place}) AS c{place}"));
        if self.is_set {
            format!("{keyword} (SELECT {}) s", sql::list(arrays))
        } else {
            String::new()
        }
    }

    fn insert(&mut self) -> String {
        let (mapping, table) = (self.mapping, self.mapping.table.name.quoted());
        if mapping.assigned().next().is_none() {
            return format!("INSERT INTO {table} DEFAULT VALUES");
        }
        let names = sql::list(mapping.assigned().map(|index| self.name(index)));
        let values = sql::list(mapping.assigned().map(|index| self.value(index)));
        format!("INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({values})")
    }

    /// Reading a value from its text checks every domain in it, however deep.
    fn recheck(&mut self) -> String {
        let mapping = self.mapping;
        let columns =
            mapping.table.columns.iter().filter(|c| !c.is_generated && !c.is_always_identity);
        let assignments = columns
            .map(|column| format!("{0} = t.{0}::text::{1}", ident(&column.name), column.type_name));
        let found = self.find_row(Precision::AsSent);
        format!(
            "UPDATE {} t SET {} WHERE {found}",
            mapping.table.own_rows(),
            sql::list(assignments)
        )
    }

    fn update(&mut self) -> String {
        let (mapping, table) = (self.mapping, self.mapping.table.own_rows());
        let found = self.find_row(Precision::AsSent);
        // A set holds no key changes.
        let is_sent = |&at: &usize| {
            self.row[at] != Cell::Unchanged && !(self.is_set && mapping.keys.contains(&at))
        };
        let (fixed, free): (Vec<usize>, Vec<usize>) = mapping
            .assigned()
            .filter(is_sent)
            .partition(|&at| mapping.column(at).is_always_identity);
        let assignments =
            sql::list(free.iter().map(|&at| format!("{} = {}", self.name(at), self.value(at))));
        let same = sql::join(
            fixed.iter().map(|&at| format!("t.{} = {}", self.name(at), self.value(at))),
            " AND ",
        );
        let update = |condition: &str, returning: &str| match assignments.as_str() {
            "" => format!("SELECT FROM {table} t {} WHERE {condition}", self.set_source(",")),
            _ => format!(
                "UPDATE {table} t SET {assignments} {} WHERE {condition} {returning}",
                self.set_source("FROM")
            ),
        };
        if fixed.is_empty() {
            return update(&found, "");
        }
        // SQL cannot assign to such an identity column, so a row whose value changed is replaced.
        let kept = update(&format!("{found} AND {same}"), "RETURNING 1");
        let stored: Vec<_> =
            mapping.table.columns.iter().filter(|column| !column.is_generated).collect();
        let values = sql::list(stored.iter().map(|column| {
            let sent =
                fixed.iter().chain(&free).find(|&&at| mapping.column(at).name == column.name);
            sent.map_or_else(|| ident(&column.name), |&at| self.value(at))
        }));
        format!(
            "WITH kept AS ({kept}), \
             gone AS (DELETE FROM {table} t WHERE {found} AND NOT ({same}) RETURNING *), \
             added AS (INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {values} FROM gone RETURNING 1) \
             SELECT FROM kept UNION ALL SELECT FROM added",
            mapping.table.name.quoted(),
            sql::list(stored.iter().map(|column| ident(&column.name))),
        )
    }
}
