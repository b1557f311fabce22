//! Stops at a value that a narrower column would change.

use pgmi_core::model::error::{Error, Remedy, Result};
use pgmi_core::model::settings::ValueSetting;
use pgmi_core::model::sql::pretty;
use pgmi_core::sql::{ArrayBuilder, RelationMapping, TEXT_ARRAY_OID, TEXT_OID};
use pgmi_wire::Cell;

use super::pipeline::Expect;
use super::writer::Writer;

/// Call it before these rows are written. Each row begins with its new cells.
pub fn check_values<'a, C: Iterator<Item = Cell<'a>>>(
    writer: &mut Writer,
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
        writer.fix_settings(&ValueSetting::ALL)?;
        let prepared = writer.pipeline().prepare_once((query, vec![TEXT_ARRAY_OID]))?;
        writer.pipeline().send(&prepared.name, &[Some(&array.0)], true, Expect::Anything)?;
        let changed = writer.finish()?;
        if changed.rows > 0 {
            let (sent, stored): (String, String) = (changed.get(0)?, changed.get(1)?);
            return Err(Error::fatal(format!(
                    "the target's column {}.{} is {}, and would change the value {sent:?} to {stored:?}",
                    mapping.table.name,
                    pretty(&column.name),
                    column.type_name
                )).with_remedy(Remedy::WidenColumn(*at)));
        }
    }
    Ok(())
}
