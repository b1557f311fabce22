//! The SQL that changes one row, or a set of rows.

use pgmi_wire::{Cell, Identity};

use super::Route;
use crate::sql::{self, ident};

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
    /// Locks the table, and returns the OIDs of its columns' types.
    Guard,
}

/// Types whose `=` is true only for values that are the same in every way.
const EXACT_SHAPES: [&str; 12] = [
    "bool",
    "int2",
    "int4",
    "int8",
    "oid",
    "uuid",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "bytea",
    "enum",
];

pub struct Statement {
    pub sql: String,
    /// For each parameter, its index among the cells that `Route::spread` lays out.
    pub cells: Vec<usize>,
    pub types: Vec<u32>,
}

struct Builder<'a> {
    route: &'a Route,
    /// A row of the kind that the statement is for. Only which cells are unchanged matters.
    row: &'a [Cell<'a>],
    is_set: bool,
    cells: Vec<usize>,
    types: Vec<u32>,
}

/// An index's key expressions and predicate, as the catalog prints them.
#[derive(serde::Deserialize)]
pub struct IndexTerms {
    pub expressions: Vec<String>,
    pub predicate: String,
    pub nulls_collide: bool,
}

impl Statement {
    pub fn new(route: &Route, kind: Kind, row: &[Cell]) -> Self {
        let is_set = matches!(kind, Kind::UpdateSet | Kind::DeleteSet);
        let mut builder = Builder { route, row, is_set, cells: Vec::new(), types: Vec::new() };
        let table = route.table.own_rows();
        let sql = match kind {
            Kind::Insert => builder.insert(),
            Kind::InsertIfNew => builder.insert() + " ON CONFLICT DO NOTHING",
            Kind::Update | Kind::UpdateSet => builder.update(),
            Kind::Delete | Kind::DeleteSet => {
                let found = builder.find_row();
                format!("DELETE FROM {table} t {} WHERE {found}", builder.set_source("USING"))
            }
            Kind::ShowKey => {
                let values: Vec<String> =
                    builder.keys().map(|(_, cell)| builder.value(cell)).collect();
                format!("SELECT left(ROW({})::text, 200)", sql::list(values))
            }
            Kind::Guard => {
                let types = route.assigned().map(|at| format!("pg_typeof(t.{})", builder.name(at)));
                format!(
                    "SELECT array_to_string(ARRAY[{}]::oid[], ' ') FROM (SELECT) AS one LEFT JOIN ONLY {} t ON false",
                    sql::list(types),
                    route.table.name.quoted()
                )
            }
        };
        Self { sql, cells: builder.cells, types: builder.types }
    }

    /// Deletes the rows, other than the one with this key, that a unique index has in the way of
    /// this row's new values.
    pub fn make_way(route: &Route, row: &[Cell], indexes: &[IndexTerms]) -> Self {
        let mut builder =
            Builder { route, row, is_set: false, cells: Vec::new(), types: Vec::new() };
        let table = route.table.own_rows();
        let has_key = route.relation.identity != Identity::Nothing;
        let own = if has_key { builder.find_row() } else { "false".to_owned() };
        let columns = route.table.columns.iter().map(|column| {
            let name = ident(&column.name);
            let sent = (0..route.width()).find(|&at| route.column(at).name == column.name);
            match sent.filter(|&at| row[at] != Cell::Unchanged) {
                Some(at) => format!("{}::{} AS {name}", builder.value(at), column.type_name),
                None => format!("(SELECT {name} FROM {table} t WHERE {own} LIMIT 1) AS {name}"),
            }
        });
        let new_row = sql::list(columns);
        let collisions =
            indexes.iter().map(|IndexTerms { expressions, predicate, nulls_collide }| {
                let equals = if *nulls_collide { "IS NOT DISTINCT FROM" } else { "=" };
                let same =
                    expressions.iter().map(|e| format!("({e}) {equals} (SELECT {e} FROM new_row)"));
                format!(
                    "({} AND ({predicate}) AND (SELECT {predicate} FROM new_row))",
                    sql::join(same, " AND ")
                )
            });
        let sql = format!(
            "WITH new_row AS (SELECT {new_row}) DELETE FROM {table} t WHERE ({}) AND ({own}) IS NOT TRUE",
            sql::join(collisions.chain(["false".to_owned()]), " OR ")
        );
        Self { sql, cells: builder.cells, types: builder.types }
    }
}

impl<'a> Builder<'a> {
    fn name(&self, column: usize) -> String {
        ident(&self.route.column(column).name)
    }

    /// Each key column, with the cell that holds its old value.
    fn keys(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        self.route.keys.iter().copied().zip(self.route.width()..)
    }

    /// The expression for a cell, which becomes a parameter on its first use.
    fn value(&mut self, cell: usize) -> String {
        let place = self.cells.iter().position(|&used| used == cell).unwrap_or_else(|| {
            let column = self.route.column_of_cell(cell);
            self.cells.push(cell);
            self.types.push(if self.is_set { column.type_info.array_oid } else { column.type_oid });
            self.cells.len() - 1
        });
        format!("{}{}", if self.is_set { "s.c" } else { "$" }, place + 1)
    }

    /// In a select list, unlike in FROM, unnest leaves composite values whole.
    fn set_source(&self, keyword: &str) -> String {
        let arrays = (1..=self.cells.len()).map(|place| format!("unnest(${place}) AS c{place}"));
        if self.is_set {
            format!("{keyword} (SELECT {}) s", sql::list(arrays))
        } else {
            String::new()
        }
    }

    fn insert(&mut self) -> String {
        let (route, table) = (self.route, self.route.table.name.quoted());
        if route.assigned().next().is_none() {
            return format!("INSERT INTO {table} DEFAULT VALUES");
        }
        let names = sql::list(route.assigned().map(|index| self.name(index)));
        let values = sql::list(route.assigned().map(|index| self.value(index)));
        format!("INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({values})")
    }

    /// The cast rounds the value as storing it did. Operators are defined on base types.
    fn equal(&mut self, column: usize, cell: usize) -> String {
        let target = self.route.column(column);
        let base =
            target.type_info.base.as_ref().map(|base| format!("::{base}")).unwrap_or_default();
        let (equals, kind) = (&target.type_info.equals, &target.type_name);
        format!("t.{}{base} {equals} {}::{kind}{base}", self.name(column), self.value(cell))
    }

    /// The condition that picks the changed row, and only one of several equal rows.
    fn find_row(&mut self) -> String {
        if self.route.relation.identity != Identity::Full {
            return sql::join(self.keys().map(|(column, cell)| self.equal(column, cell)), " AND ");
        }
        let (mut conditions, mut stored, mut sent) = (Vec::new(), Vec::new(), Vec::new());
        for (column, cell) in self.keys() {
            let (target, name, value) =
                (self.route.column(column), self.name(column), self.value(cell));
            let is_exact = EXACT_SHAPES.contains(&target.type_info.shape.as_str());
            if is_exact || target.is_indexed {
                let equal = self.equal(column, cell);
                conditions.push(format!("({equal} OR t.{name} IS NULL AND {value} IS NULL)"));
            }
            // Text tells 2.5 from 2.50 and 0 from -0, and works for types that have no equality.
            if !is_exact {
                stored.push(format!("t.{name}"));
                sent.push(format!("{value}::{}", target.type_name));
            }
        }
        let (stored, sent) = (sql::list(stored), sql::list(sent));
        conditions.push(format!("ROW({stored})::text COLLATE \"C\" = ROW({sent})::text"));
        let place = if self.route.table.is_partitioned { "t.tableoid, t.ctid" } else { "t.ctid" };
        let (table, conditions) = (self.route.table.own_rows(), sql::join(conditions, " AND "));
        format!("({place}) = (SELECT {place} FROM {table} t WHERE {conditions} LIMIT 1)")
    }

    fn update(&mut self) -> String {
        let (route, table) = (self.route, self.route.table.own_rows());
        let found = self.find_row();
        // A set holds no key changes.
        let is_sent = |&at: &usize| {
            self.row[at] != Cell::Unchanged && !(self.is_set && route.keys.contains(&at))
        };
        let (fixed, free): (Vec<usize>, Vec<usize>) =
            route.assigned().filter(is_sent).partition(|&at| route.column(at).is_always_identity);
        let assignments =
            sql::list(free.iter().map(|&at| format!("{} = {}", self.name(at), self.value(at))));
        let same = sql::join(fixed.iter().map(|&at| self.equal(at, at)), " AND ");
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
            route.table.columns.iter().filter(|column| !column.is_generated).collect();
        let values = sql::list(stored.iter().map(|column| {
            let sent = fixed.iter().chain(&free).find(|&&at| route.column(at).name == column.name);
            sent.map_or_else(|| ident(&column.name), |&at| self.value(at))
        }));
        format!(
            "WITH kept AS ({kept}), \
             gone AS (DELETE FROM {table} t WHERE {found} AND NOT ({same}) RETURNING *), \
             added AS (INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {values} FROM gone RETURNING 1) \
             SELECT FROM kept UNION ALL SELECT FROM added",
            route.table.name.quoted(),
            sql::list(stored.iter().map(|column| ident(&column.name))),
        )
    }
}
