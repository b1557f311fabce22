-- The blocks of a table or of each of its partitions, and the bytes of one block with its share of the TOAST table. Only
-- the heap can read a range of blocks on its own, and only from 14 on. Any other table counts as one block.
SELECT coalesce(pg_catalog.json_agg(pg_catalog.json_build_array(blocks, bytes / greatest(blocks, 1::int8))), '[]')
FROM (
    SELECT pg_catalog.pg_relation_size(oid) + coalesce(pg_catalog.pg_relation_size(nullif(reltoastrelid, 0::oid)), 0) AS bytes,
        CASE WHEN {has_range_scans} AND pg_catalog.bool_and(relam = 2::oid) OVER ()
            THEN pg_catalog.pg_relation_size(oid) / pg_catalog.current_setting('block_size')::int8 ELSE 1 END AS blocks
    FROM pg_catalog.pg_class
    WHERE relkind = 'r'::"char" AND oid IN (SELECT {oid}::oid UNION SELECT relid::oid FROM pg_catalog.pg_partition_tree({oid}::oid))
) AS relation
