-- Follows published_tables.sql.
SELECT oid::int8, json_build_object('schema', nspname, 'name', relname) AS name, digest,
    relkind = 'p' AS is_partitioned, coverage, partitions,
    json_build_object(
        'filenode', relfilenode::int8, 'toast_table', nullif(reltoastrelid, 0)::int8, 'tablespace', reltablespace::int8,
        'is_from_truncate', EXISTS (
            SELECT FROM pg_index WHERE indrelid = t.oid
                AND (SELECT relfilenode::int8 FROM pg_class WHERE oid = indexrelid) = t.relfilenode::int8 + 1)
    ) AS storage,
    coalesce((
        SELECT json_agg(json_build_object(
            'number', attnum, 'name', attname, 'type_oid', atttypid::int8,
            'type_name', format_type(atttypid, atttypmod), 'generated', attgenerated,
            'is_key', EXISTS (
                SELECT FROM pg_index
                WHERE indrelid = t.oid AND indimmediate AND attnum = ANY (indkey[:indnkeyatts - 1])
                    AND (indisreplident OR indisprimary AND relreplident = 'd'))
        ) ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped
    ), '[]') AS columns
FROM digested t
