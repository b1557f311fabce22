//! Sets for the tables of Citus, where those differ from the ones in `set_statements`.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::sql::{Merge, RelationMapping, RowSet};
use pgmi_wire::Cell;

use crate::target::pipeline::Expect;
use crate::target::set_sender::{self, Answer, MAX_PARAMETERS};
use crate::target::writer::Writer;

pub fn merge_into_shards(
    writer: &mut Writer,
    mapping: &RelationMapping,
    Merge { store, merge }: &Merge,
    rows: &[&[Cell]],
) -> Result<()> {
    let most = if store.takes_arrays(mapping) {
        usize::MAX
    } else {
        MAX_PARAMETERS / store.body.parameters.len()
    };
    log::debug!("merging {} rows into the shards of {}", rows.len(), mapping.table.name);
    rows.chunks(most).try_for_each(|piece| {
        set_sender::send_set(writer, mapping, None, store, piece, Answer::OneRow)?;
        writer.queue_query(merge.into(), Expect::Anything)?;
        writer.queue_query(
            bind!("SELECT WHERE pg_catalog.current_setting('pgmi.set') = $1::text", piece.len()),
            Expect::Rows(1),
        )
    })
}

/// Citus refuses a join on `ctid`, so the version ids are a condition.
pub fn delete_from_shards(
    writer: &mut Writer,
    mapping: &RelationMapping,
    rows: &RowSet,
) -> Result<()> {
    let table = &mapping.table;
    let count = rows.rows().len();
    if count == 0 {
        return Ok(());
    }
    if !table.dialect.has_one_copy_of_each_row() {
        return Err(Error::unexpected_rows());
    }
    let version_ids = rows.rows().filter_map(|row| match row[mapping.note_cell()] {
        Cell::Value(version_id) => str::from_utf8(version_id).ok(),
        _ => None,
    });
    writer.prepare_for(mapping)?;
    let delete = format!("DELETE FROM {} t WHERE {}", table.own_rows(), table.is_at(version_ids));
    writer.queue_query(bind!(delete), Expect::Rows(count as u64))
}
