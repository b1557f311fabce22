-- The size of each of these tables, or of its partitions. One that is locked is not measured, since that
-- would wait for it. A table that was never analyzed is taken to have rows of about 100 bytes.
WITH RECURSIVE member (oid) AS (
    SELECT unnest($1::oid[])
    UNION
    SELECT inhrelid FROM member JOIN pg_inherits ON inhparent = member.oid
    WHERE (SELECT relkind FROM pg_class WHERE oid = member.oid) = 'p'
), locked AS MATERIALIZED (
    SELECT relation FROM pg_locks WHERE locktype = 'relation' AND mode = 'AccessExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)
SELECT c.oid::int8, is_locked, blocks,
    blocks * block_size + toast_bytes AS bytes,
    (blocks * CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages ELSE 80 END)::int8 AS rows,
    relpages > 0 AND reltuples > 0 OR blocks = 0 AS has_statistics,
    relkind = 'r' AND relam = coalesce((SELECT oid FROM pg_am WHERE amname = 'heap'), 0) AS is_heap,
    coalesce(has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
        AND NOT row_security_active(c.oid), false) AS is_readable
FROM pg_class c,
LATERAL (SELECT current_setting('block_size')::int8 AS block_size, c.oid IN (TABLE locked) AS is_locked OFFSET 0) AS facts,
LATERAL (
    SELECT coalesce(CASE WHEN NOT is_locked THEN pg_relation_size(c.oid) END, 0) / block_size AS blocks,
        coalesce(CASE WHEN NOT is_locked THEN pg_relation_size(nullif(reltoastrelid, 0)) END, 0) AS toast_bytes
    OFFSET 0
) AS sizes
WHERE c.oid = ANY (ARRAY(TABLE member)) AND relkind <> 'p'
