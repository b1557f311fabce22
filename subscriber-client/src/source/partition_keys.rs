//! Tables under `publish_via_partition_root` whose replica identity is unique only within a partition.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::TableName;

use super::description::SourceTable;
use super::replica_identity::IS_IDENTITY_INDEX;
use crate::pg::Connection;

/// Each such table that publishes updates or deletes, with the partitions at fault.
pub fn keys_unique_per_partition(
    tables: &[&SourceTable],
    source: &mut Connection,
) -> Result<Vec<(TableName, Vec<String>)>> {
    let roots = (tables.iter())
        .filter(|table| table.is_partitioned && table.fingerprint.actions.contains(['u', 'd']));
    if roots.clone().next().is_none() {
        return Ok(Vec::new());
    }
    // An expression in a partition key counts as a column that no index has.
    let found: Vec<(SourceOid, Vec<String>)> = source.column(bind!(
        format!("WITH RECURSIVE tree (root, oid, partition_key) AS ( \
            SELECT oid, oid, ARRAY[]::name[] FROM unnest($1::oid[]) AS oid \
            UNION ALL \
            SELECT root, inhrelid, keys FROM tree, LATERAL (SELECT partition_key || ARRAY( \
                SELECT coalesce((SELECT attname FROM pg_attribute WHERE attrelid = partrelid AND attnum = number), '') \
                FROM unnest(partattrs) AS number) FROM pg_partitioned_table WHERE partrelid = tree.oid OFFSET 0) AS own (keys) \
            JOIN LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.oid OFFSET 0) AS child ON true) \
         SELECT json_build_array(root::int8, array_agg(oid::regclass ORDER BY oid)) \
         FROM tree JOIN pg_class USING (oid) \
         JOIN pg_index ON indrelid = oid AND {IS_IDENTITY_INDEX} \
         WHERE relkind = 'r' AND NOT partition_key <@ ARRAY( \
            SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey[:indnkeyatts - 1])) \
         GROUP BY root"),
        roots.clone().map(|table| table.fingerprint.oid).collect::<Vec<_>>()
    ))?;
    let named = found.into_iter().filter_map(|(oid, partitions)| {
        Some((roots.clone().find(|table| table.fingerprint.oid == oid)?.name.clone(), partitions))
    });
    Ok(named.collect())
}
