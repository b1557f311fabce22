-- Follows published_tables.sql. A table is one row, so that its parts are of one snapshot.
SELECT oid, nspname AS schema, relname AS name, digest, relkind = 'p' AS is_partitioned, coverage, partitions,
    relfilenode AS filenode, nullif(reltoastrelid, 0) AS toast_table, reltablespace AS tablespace, {sends_truncate} AS sends_truncate, indexes.*, (
        SELECT json_agg(json_build_array(attnum, attname, atttypid::int8, format_type(atttypid, atttypmod), attgenerated))
        FROM pg_attribute WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped
    ) AS columns,
    (
        -- A partitioned table keeps these on its leaves.
        SELECT json_object_agg(attname, (attmissingval::text::text[])[1] ORDER BY attrelid DESC) FROM pg_attribute
        WHERE attrelid = ANY (members) AND attnum > 0 AND atthasmissing
    ) AS old_rows_values,
    CASE WHEN relkind = 'p' THEN (
        SELECT min(format('ALTER TABLE %s DETACH PARTITION %s FINALIZE;', inhparent::regclass, inhrelid::regclass))
        FROM pg_inherits WHERE inhparent = ANY (members) AND inhdetachpending
    ) END AS pending_detach, filtered_partition
FROM digested t, LATERAL (
    SELECT CASE WHEN relkind = 'p' THEN ARRAY(SELECT (p->>'oid')::oid FROM json_array_elements(partitions) AS p) END || t.oid OFFSET 0
) AS own (members), LATERAL (
    SELECT bool_or((SELECT relfilenode::int8 FROM pg_class WHERE oid = indexrelid) = t.relfilenode::int8 + 1) AS is_from_truncate,
        to_json(min(indkey[:indnkeyatts - 1]) FILTER (
            WHERE {is_identity_index})) AS key
    FROM pg_index WHERE indrelid = t.oid
) AS indexes
