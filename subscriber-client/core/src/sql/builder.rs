//! Building a statement, and collecting the parameters that it uses.

use pgmi_wire::Cell;

use super::access::Access;
use super::mapping::RelationMapping;
use super::row_set::{RowsFrom, SetStatement};
use super::statements::{Parameter, Statement, TEXT_ARRAY_OID, TEXT_OID};
use crate::model::sql::ident;

pub struct Builder<'a> {
    mapping: &'a RelationMapping,
    /// A row of the kind that the statement is for. Only which cells are unchanged matters.
    row: &'a [Cell<'a>],
    is_set: bool,
    needs_plain_scans: bool,
    parameters: Vec<Parameter>,
}

impl<'a> Builder<'a> {
    pub fn for_row(mapping: &'a RelationMapping, row: &'a [Cell<'a>]) -> Self {
        Self { mapping, row, is_set: false, needs_plain_scans: false, parameters: Vec::new() }
    }

    pub fn for_set(mapping: &'a RelationMapping, row: &'a [Cell<'a>]) -> Self {
        Self { is_set: true, ..Self::for_row(mapping, row) }
    }

    pub fn finish_set(
        self,
        sql: String,
        rows_from: RowsFrom,
        access: Option<Access>,
    ) -> SetStatement {
        SetStatement {
            access,
            needs_plain_scans: self.needs_plain_scans,
            rows_from,
            body: self.finish(sql),
        }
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
        self.parameter(Parameter { cell, value_type, array_type })
    }

    /// A cell of a relation in text form, or a set's note, as that text.
    pub fn text(&mut self, cell: usize) -> String {
        self.parameter(Parameter { cell, value_type: TEXT_OID, array_type: TEXT_ARRAY_OID })
    }

    /// In a statement for a set that goes as arrays: the parameter that has all rows' cells.
    pub fn array(&mut self, cell: usize) -> String {
        self.value(cell).replace("s.c", "$")
    }

    /// The types of the parameters so far, with no length or precision. `None` if one has no array type.
    pub fn type_names(&self) -> Option<Vec<&'a str>> {
        let name = |parameter: &Parameter| match (
            parameter.value_type,
            &self.mapping.column_of_cell(parameter.cell).type_info.base,
        ) {
            (TEXT_OID, _) => Some("text"),
            (_, base) => (base.array_oid != 0).then_some(base.name.as_str()),
        };
        self.parameters.iter().map(name).collect()
    }

    fn parameter(&mut self, wanted: Parameter) -> String {
        let index = self.parameters.iter().position(|&used| used == wanted).unwrap_or_else(|| {
            self.parameters.push(wanted);
            self.parameters.len() - 1
        });
        format!("{}{}", if self.is_set { "s.c" } else { "$" }, index + 1)
    }

    pub fn mapping(&self) -> &'a RelationMapping {
        self.mapping
    }

    pub fn row(&self) -> &'a [Cell<'a>] {
        self.row
    }

    /// The statement relies on plain index scans, so the planner must not choose another way.
    pub fn require_plain_scans(&mut self) {
        self.needs_plain_scans = true;
    }
}
