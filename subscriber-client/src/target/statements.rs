//! The SQL that changes one row. It runs under the user's `search_path`.

use pgmi_wire::Cell;

use super::RelationMapping;
use super::row_lookup::Precision;
use super::row_set::{RowsFrom, SetStatement};
use crate::model::sql::{self, ident, literal};

pub(super) const TEXT_OID: u32 = 25;
pub(super) const TEXT_ARRAY_OID: u32 = 1009;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Insert,
    /// Changes no row if a unique index is in the way.
    InsertIfNew,
    Update,
    /// An update as a delete and an insert, which Citus needs to move a row to another shard.
    Replace,
    Delete,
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
    /// The array of that type, or 0 if it has none.
    pub array_type: u32,
}

pub(super) struct Builder<'a> {
    pub mapping: &'a RelationMapping,
    /// A row of the kind that the statement is for. Only which cells are unchanged matters.
    pub row: &'a [Cell<'a>],
    is_set: bool,
    pub needs_plain_scans: bool,
    parameters: Vec<Parameter>,
}

impl Statement {
    pub fn new(mapping: &RelationMapping, kind: Kind, row: &[Cell]) -> Self {
        let mut builder = Builder::for_row(mapping, row);
        let table = mapping.table.own_rows();
        let sql = match kind {
            Kind::Insert => builder.insert(),
            Kind::InsertIfNew => builder.insert() + " ON CONFLICT DO NOTHING",
            Kind::Update => builder.update(),
            Kind::Replace => builder.replace(),
            Kind::Delete => {
                format!("DELETE FROM {table} t WHERE {}", builder.find_row(Precision::AsSent))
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
            // Citus would run the query below on a worker, whose types have other OIDs. The writer has locked the table.
            Kind::Guard if mapping.table.is_of_citus() => format!(
                "SELECT pg_catalog.array_to_string(ARRAY[{}]::oid[], ' ')",
                sql::list(mapping.assigned().map(|at| format!(
                    "pg_catalog.pg_typeof((NULL::{}).{})",
                    mapping.table.name.quoted(),
                    builder.name(at)
                )))
            ),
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

    /// The types in which pgmi's own role can take the parameters without running any code.
    pub fn harmless_types(&self, mapping: &RelationMapping) -> Vec<u32> {
        let harmless = |parameter: &Parameter| {
            let column = mapping.column_of_cell(parameter.cell);
            let is_text =
                parameter.value_type == TEXT_OID || mapping.table.runs_code_on_input(column);
            if is_text { TEXT_OID } else { column.type_info.base.oid }
        };
        self.parameters.iter().map(harmless).collect()
    }

    /// A statement that stores this one, with its values as literals, for a restricted operation. It takes two more
    /// parameters: the setting to store it in, and what comes before it there.
    pub fn stored_for_later(&self, mapping: &RelationMapping) -> (String, Vec<u32>) {
        let (count, mut parts) = (self.parameters.len(), Vec::new());
        let (mut text, mut quote, mut characters) =
            (String::new(), None, self.sql.chars().peekable());
        while let Some(character) = characters.next() {
            if character != '$'
                || quote.is_some()
                || !characters.peek().is_some_and(char::is_ascii_digit)
            {
                if matches!(character, '\'' | '"') && quote.is_none_or(|open| open == character) {
                    quote = quote.xor(Some(character));
                }
                text.push(character);
                continue;
            }
            let number: String =
                std::iter::from_fn(|| characters.next_if(char::is_ascii_digit)).collect();
            let parameter = number
                .parse()
                .ok()
                .and_then(|number: usize| self.parameters.get(number.checked_sub(1)?));
            let kind = parameter
                .filter(|parameter| parameter.value_type != TEXT_OID)
                .map_or("text", |parameter| {
                    mapping.column_of_cell(parameter.cell).type_info.base.name.as_str()
                });
            parts.push(format!("{}, pg_catalog.format('%L', ${number})", literal(text + "(")));
            text = format!("::{kind})");
        }
        parts.push(literal(text));
        let sql = format!(
            "SELECT FROM pg_catalog.set_config(${}, pg_catalog.array_to_string(ARRAY[${}, {}], ''), true)",
            count + 1,
            count + 2,
            sql::list(parts)
        );
        (sql, self.harmless_types(mapping).into_iter().chain([TEXT_OID; 2]).collect())
    }

    pub fn types(&self) -> Vec<u32> {
        self.parameters.iter().map(|parameter| parameter.value_type).collect()
    }
}

/// The values of these parameters in a row.
pub(super) fn values<'a>(
    parameters: &[Parameter],
    cells: &[Cell<'a>],
) -> impl Iterator<Item = Option<&'a [u8]>> {
    parameters.iter().map(|parameter| {
        if let Cell::Value(value) = cells[parameter.cell] { Some(value) } else { None }
    })
}

impl<'a> Builder<'a> {
    pub fn for_row(mapping: &'a RelationMapping, row: &'a [Cell<'a>]) -> Self {
        Self { mapping, row, is_set: false, needs_plain_scans: false, parameters: Vec::new() }
    }

    pub fn for_set(mapping: &'a RelationMapping, row: &'a [Cell<'a>]) -> Self {
        Self { is_set: true, ..Self::for_row(mapping, row) }
    }

    pub fn finish_set(self, sql: String, rows_from: RowsFrom) -> SetStatement {
        SetStatement {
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
        let place = self.parameters.iter().position(|&used| used == wanted).unwrap_or_else(|| {
            self.parameters.push(wanted);
            self.parameters.len() - 1
        });
        format!("{}{}", if self.is_set { "s.c" } else { "$" }, place + 1)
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
            mapping.table.columns.iter().filter(|c| !c.is_generated && !mapping.table.is_fixed(c));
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
        let is_sent = |&at: &usize| self.row[at] != Cell::Unchanged;
        let (fixed, free): (Vec<usize>, Vec<usize>) = mapping
            .assigned()
            .filter(is_sent)
            .partition(|&at| mapping.table.is_fixed(mapping.column(at)));
        let assignments =
            sql::list(free.iter().map(|&at| format!("{} = {}", self.name(at), self.value(at))));
        let update = |condition: &str, returning: &str| match assignments.as_str() {
            "" => format!("SELECT FROM {table} t WHERE {condition}"),
            _ => format!("UPDATE {table} t SET {assignments} WHERE {condition} {returning}"),
        };
        // Under Citus, the writer has chosen `Kind::Replace` if one of them may have changed.
        if fixed.is_empty() || mapping.table.is_of_citus() {
            return update(&found, "");
        }
        // SQL cannot assign to such an identity column, so a row whose value changed is replaced.
        let same = sql::join(
            fixed.iter().map(|&at| format!("t.{} = {}", self.name(at), self.value(at))),
            " AND ",
        );
        format!(
            "WITH kept AS ({}), gone AS (DELETE FROM {table} t WHERE {found} AND NOT ({same}) RETURNING *), \
             added AS ({} RETURNING 1) SELECT FROM kept UNION ALL SELECT FROM added",
            update(&format!("{found} AND {same}"), "RETURNING 1"),
            self.insert_again(),
        )
    }

    /// Without RETURNING, Citus would insert by a COPY, whose errors lose their SQLSTATE.
    fn replace(&mut self) -> String {
        let (table, found) = (self.mapping.table.own_rows(), self.find_row(Precision::AsSent));
        format!(
            "WITH gone AS (DELETE FROM {table} t WHERE {found} RETURNING *) {} RETURNING 1",
            self.insert_again()
        )
    }

    /// Inserts the rows of `gone` with the values that were sent.
    fn insert_again(&mut self) -> String {
        let mapping = self.mapping;
        let stored = || mapping.table.columns.iter().filter(|column| !column.is_generated);
        let values = sql::list(stored().map(|column| {
            let sent = mapping.cell_of(&column.name).filter(|&at| self.row[at] != Cell::Unchanged);
            sent.map_or_else(|| ident(&column.name), |at| self.value(at))
        }));
        let names = sql::list(stored().map(|column| ident(&column.name)));
        format!(
            "INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM gone",
            mapping.table.name.quoted()
        )
    }
}
