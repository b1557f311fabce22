//! Whether a run may use its `--map`.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::tables::TableRecord;

use crate::pg::Connection;
use crate::source::PublishedTables;
use crate::store::{SubscriptionRow, deferred};
use crate::target::read_names;

/// The map may differ from the stored one, but no table's rows may get another target table by that.
pub fn check_map(
    map: &NameMap,
    saved: Option<&SubscriptionRow>,
    records: &[TableRecord],
    published: &PublishedTables,
    target: &mut Connection,
) -> Result<()> {
    let earlier = saved.map(|saved| saved.options.map.clone()).unwrap_or_default();
    map.check_matches(&earlier, published.tables.iter().map(|table| &table.name))?;
    let Some(saved) = saved.filter(|_| *map != earlier) else { return Ok(()) };
    if !deferred::of_schema(target, &saved.slot)?.is_empty() {
        return Err(Error::stop(
            "--map cannot be added while statements of --copy-schema wait, since those have the source's names",
            "leave out --map, and rename the tables after the cutover",
        ));
    }
    let is_moved = |record: &&TableRecord| {
        record.is_published && map.apply(&record.name) != earlier.apply(&record.name)
    };
    let targets: Vec<TargetOid> =
        records.iter().filter(is_moved).filter_map(|record| record.target).collect();
    let names = read_names(target, std::iter::empty(), &targets)?;
    for record in records.iter().filter(is_moved) {
        let wanted = map.apply(&record.name);
        if let Some(own) =
            record.target.and_then(|oid| names.name_of(oid)).filter(|&own| *own != *wanted)
        {
            return Err(Error::stop(
                format!(
                    "with this --map, {} would go to the target's {wanted}, but its rows are in {own}",
                    record.name
                ),
                format!(
                    "leave out --map, which keeps the last run's; or first rename {own} to {wanted} on the target"
                ),
            ));
        }
    }
    Ok(())
}
