//! The rows of one statement, and how they become its parameters.

use pgmi_wire::Cell;

use super::access::Access;
use super::copy_format::ArrayBuilder;
use super::count_check::{WRONG_COUNT, counted};
use super::mapping::RelationMapping;
use super::statements::{Parameter, Statement};
use crate::model::sql;

/// Each row has the cells that `RelationMapping::spread` lays out, and then a note in text form.
pub struct RowSet<'a> {
    cells: Vec<Cell<'a>>,
    stride: usize,
    /// Whether the rows must be written in their order.
    pub is_ordered: bool,
}

impl<'a> RowSet<'a> {
    pub fn new(mapping: &RelationMapping) -> Self {
        Self { cells: Vec::new(), stride: mapping.note_cell() + 1, is_ordered: false }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = Cell<'a>>, note: &'a str) {
        self.cells.extend(cells);
        self.cells.push(Cell::Value(note.as_bytes()));
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[Cell<'a>]> + Clone {
        self.cells.chunks(self.stride)
    }
}

/// Where the SQL of a statement for a set reads its rows.
#[derive(Clone, Copy, PartialEq)]
pub enum RowsFrom {
    /// `s`, with the columns `c1`, `c2` and so on.
    S,
    /// The same, with the row's number `n`.
    NumberedS,
    /// The parameters themselves, which is cheaper to plan.
    Arrays,
}

/// The count of rows without which a statement for a set fails on the target.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CountCheck {
    Any,
    EveryRow,
    Exactly(usize),
}

pub struct SetStatement {
    pub body: Statement,
    pub rows_from: RowsFrom,
    /// Its plan is right only with sorts and bitmap scans turned off.
    pub needs_plain_scans: bool,
    /// The pages that are worth prefetching for it.
    pub access: Option<Access>,
}

impl SetStatement {
    /// Arrays are the cheaper form, but there is no array of arrays.
    pub fn takes_arrays(&self, mapping: &RelationMapping) -> bool {
        !mapping.relation.text && self.body.parameters.iter().all(|p| p.array_type != 0)
    }

    /// Whether it can take a `CountCheck`.
    pub fn can_check_count(&self) -> bool {
        self.rows_from != RowsFrom::Arrays
    }

    /// The whole statement and its parameters' types, with an array for each column.
    pub fn with_arrays(&self, check: CountCheck) -> (String, Vec<u32>) {
        let parameters = &self.body.parameters;
        let types = parameters.iter().map(|parameter| parameter.array_type).collect();
        if self.rows_from == RowsFrom::Arrays {
            return (self.body.sql.clone(), types);
        }
        // In a select list, unlike in FROM, unnest leaves composite values whole.
        let columns = (1..=parameters.len()).map(|at| format!("pg_catalog.unnest(${at}) AS c{at}"));
        let number = "pg_catalog.generate_series(0, pg_catalog.cardinality($1) - 1) AS n";
        let number = (self.rows_from == RowsFrom::NumberedS).then(|| number.to_owned());
        let columns = sql::list(columns.chain(number));
        let body = self.after_rows(check, "pg_catalog.cardinality($1)");
        (format!("WITH s AS (SELECT {columns}){body}"), types)
    }

    /// The same, with a parameter for each cell of this many rows.
    pub fn with_values(&self, rows: usize, check: CountCheck) -> (String, Vec<u32>) {
        let width = self.body.parameters.len();
        let names = sql::list((1..=width).map(|at| format!("c{at}")));
        let row = |n: usize| {
            format!("({n}, {})", sql::list((1..=width).map(|at| format!("${}", n * width + at))))
        };
        let values = sql::list((0..rows).map(row));
        let body = self.after_rows(check, &rows.to_string());
        (format!("WITH s (n, {names}) AS (VALUES {values}){body}"), self.body.types().repeat(rows))
    }

    /// What follows the definition of `s`. `rows` is an expression for the size of the set.
    fn after_rows(&self, check: CountCheck, rows: &str) -> String {
        let expected = match check {
            CountCheck::Any => return format!(" {}", self.body.sql),
            CountCheck::EveryRow => rows.to_owned(),
            CountCheck::Exactly(count) => count.to_string(),
        };
        format!(", {}", counted(&self.body.sql, &expected, WRONG_COUNT))
    }

    pub fn arrays<'a>(
        &self,
        rows: impl ExactSizeIterator<Item = &'a [Cell<'a>]>,
    ) -> Vec<ArrayBuilder> {
        let parameters = &self.body.parameters;
        let new = |parameter: &Parameter| ArrayBuilder::new(parameter.value_type, rows.len());
        let mut arrays: Vec<ArrayBuilder> = parameters.iter().map(new).collect();
        for row in rows {
            for (array, parameter) in arrays.iter_mut().zip(parameters) {
                array.push(row[parameter.cell]);
            }
        }
        arrays
    }
}
