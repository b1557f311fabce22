//! A statement, with the cells that its parameters take.

use pgmi_wire::Cell;

use super::mapping::RelationMapping;
use crate::model::sql::{self, literal};

pub const TEXT_OID: u32 = 25;
pub const TEXT_ARRAY_OID: u32 = 1009;

#[derive(Clone)]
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

impl Statement {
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
        let count = self.parameters.len();
        let mut parts = Vec::new();
        let mut text = String::new();
        let mut quote = None;
        let mut characters = self.sql.chars().peekable();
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
pub fn values<'a>(
    parameters: &[Parameter],
    cells: &[Cell<'a>],
) -> impl Iterator<Item = Option<&'a [u8]>> {
    parameters.iter().map(|parameter| {
        if let Cell::Value(value) = cells[parameter.cell] { Some(value) } else { None }
    })
}
