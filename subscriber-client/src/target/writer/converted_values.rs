//! Stops at a value that a narrower column would change.

use pgmi_wire::Cell;

use super::Writer;
use crate::model::error::{Error, Result};
use crate::model::sql::pretty;
use crate::pg::settings::ValueSetting;
use crate::target::RelationMapping;
use crate::target::copy_format::ArrayBuilder;
use crate::target::pipeline::Expect;
use crate::target::statements::{TEXT_ARRAY_OID, TEXT_OID};

impl Writer {
    /// Call it before these rows are written. Each row begins with its new cells.
    pub fn check_values<'a, C: Iterator<Item = Cell<'a>>>(
        &mut self,
        mapping: &RelationMapping,
        rows: impl Iterator<Item = C> + Clone,
    ) -> Result<()> {
        for (at, conversion) in &mapping.conversions {
            let cells = rows.clone().filter_map(|mut row| row.nth(*at));
            let values: Vec<Cell> = cells.filter(|cell| matches!(cell, Cell::Value(_))).collect();
            if values.is_empty() {
                continue;
            }
            let mut array = ArrayBuilder::new(TEXT_OID, values.len());
            values.into_iter().for_each(|cell| array.push(cell));
            let column = mapping.column(*at);
            let stored = format!("sent::{}", column.stored_type());
            let query = format!(
                "SELECT pg_catalog.left(sent, 100), pg_catalog.left({stored}::text, 100) FROM pg_catalog.unnest($1) AS sent \
                 WHERE {} <> {} LIMIT 1",
                conversion.of_sent("sent", "UTC"),
                conversion.of_stored(&stored)
            );
            self.fix_settings(&ValueSetting::ALL)?;
            let prepared = self.pipeline.prepare_once((query, vec![TEXT_ARRAY_OID]))?;
            self.pipeline.send(&prepared.name, &[Some(&array.0)], true, Expect::Anything)?;
            let changed = self.finish()?;
            if changed.rows > 0 {
                let (sent, stored): (String, String) = (changed.get(0)?, changed.get(1)?);
                return Err(Error::fatal(ChangedValue {
                    cell: *at,
                    message: format!(
                        "the target's column {}.{} is {}, and would change the value {sent:?} to {stored:?}",
                        mapping.table.name,
                        pretty(&column.name),
                        column.type_name
                    ),
                }));
            }
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ChangedValue {
    /// The column's index among the relation's.
    pub cell: usize,
    message: String,
}
