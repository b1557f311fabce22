-- Follows published_tables.sql. A table is one row, so that its parts are of one snapshot.
SELECT oid, nspname AS schema, relname AS name, digest, relkind = 'p' AS is_partitioned, coverage, partitions,
    relfilenode AS filenode, nullif(reltoastrelid, 0) AS toast_table, reltablespace AS tablespace, indexes.*, (
        SELECT json_agg(json_build_array(attnum, attname, atttypid::int8, format_type(atttypid, atttypmod), attgenerated))
        FROM pg_attribute WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped
    ) AS columns
FROM digested t, LATERAL (
    SELECT bool_or((SELECT relfilenode::int8 FROM pg_class WHERE oid = indexrelid) = t.relfilenode::int8 + 1) AS is_from_truncate,
        to_json(min(indkey[:indnkeyatts - 1]) FILTER (
            WHERE indimmediate AND (indisreplident AND relreplident = 'i' OR indisprimary AND relreplident = 'd'))) AS key
    FROM pg_index WHERE indrelid = t.oid
) AS indexes
