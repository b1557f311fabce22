-- These tables, each followed sooner or later by its partitions, with a row for each index that matters.
-- It reads the catalogs alone, so that it takes no table's lock.
WITH RECURSIVE member AS (
    SELECT id AS root, c.* FROM unnest($1::oid[]) AS id, LATERAL (
        SELECT oid, relname, relnamespace, relkind, relpersistence, relispartition, relhastriggers, relhasrules
        FROM pg_class WHERE oid = id AND relkind IN ('r', 'p') OFFSET 0) AS c
    UNION ALL
    SELECT root, c.* FROM (SELECT root, oid FROM member WHERE relkind = 'p') AS parent,
        LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = parent.oid OFFSET 0) AS child,
        LATERAL (
            SELECT oid, relname, relnamespace, relkind, relpersistence, relispartition, relhastriggers, relhasrules
            FROM pg_class WHERE oid = inhrelid OFFSET 0) AS c
)
SELECT root, m.oid, nspname AS schema, m.relname AS name, relkind AS kind, relpersistence = 'u' AS is_unlogged,
    -- As TargetTable::NAME_DIGEST.
    CASE WHEN m.oid = root THEN hashtextextended(ARRAY[nspname, m.relname]::text COLLATE "default", 0) END AS name_digest,
    CASE WHEN m.oid = root AND m.relispartition THEN (
        WITH RECURSIVE ancestor (oid, level) AS (
            SELECT m.oid, 0
            UNION ALL
            SELECT inhparent, level + 1 FROM ancestor JOIN pg_inherits ON inhrelid = ancestor.oid)
        SELECT oid::regclass FROM ancestor ORDER BY level DESC LIMIT 1
    ) END AS partition_root,
    -- The bits of tgtype are 1 for each row, 2 for BEFORE and 4 for INSERT.
    CASE WHEN relhastriggers THEN (
        SELECT json_build_object(
            'before_row', bool_or(tgtype & 3 = 3), 'after_insert', bool_or(tgtype & 7 = 5), 'deferrable', bool_or(tgdeferrable))
        FROM pg_trigger WHERE tgrelid = m.oid AND tgenabled IN ('R', 'A') HAVING count(*) > 0
    ) END AS triggers,
    relhasrules AND EXISTS (SELECT FROM pg_rewrite WHERE ev_class = m.oid AND ev_enabled IN ('R', 'A') OFFSET 0) AS has_rules,
    CASE WHEN m.oid = root THEN 0 ELSE (1 + (SELECT count(*) FROM pg_index WHERE indrelid = m.oid))::float8 / (
        SELECT current_setting('max_locks_per_transaction')::int8
            * (current_setting('max_connections')::int8 + current_setting('max_prepared_transactions')::int8)
    ) END AS lock_share,
    -- 3580 is the access method of BRIN.
    EXISTS (SELECT FROM pg_index WHERE indrelid = m.oid
        AND (indisclustered OR (SELECT relam = 3580 FROM pg_class WHERE oid = indexrelid)) OFFSET 0) AS relies_on_row_order,
    EXISTS (SELECT FROM pg_constraint WHERE conrelid = m.oid AND contype IN ('c', 'n') AND NOT convalidated OFFSET 0) AS has_not_valid,
    CASE WHEN m.oid <> root THEN (
        SELECT json_agg(attname) FROM pg_attribute WHERE attrelid = m.oid AND attnum > 0 AND attgenerated <> ''
    ) END AS generated,
    CASE WHEN relkind = 'p' THEN (
        SELECT json_build_object('is_hash', partstrat = 'h', 'columns', ARRAY (
            SELECT (SELECT attname FROM pg_attribute WHERE attrelid = m.oid AND attnum = number)
            FROM unnest(partattrs) AS number))
        FROM pg_partitioned_table WHERE partrelid = m.oid
    ) END AS partition_key,
    i.*
FROM member m
CROSS JOIN LATERAL (SELECT nspname FROM pg_namespace WHERE oid = relnamespace OFFSET 0) AS n
LEFT JOIN LATERAL (
    SELECT indexrelid AS index_oid, relname AS index_name, relispartition AS is_inherited,
        relam IN (403, 405) AS is_btree_or_hash, indisunique AS is_unique, indisexclusion AS is_exclusion,
        indimmediate AS is_immediate, indisreplident AS is_replica_identity, indisprimary AS is_primary,
        indisvalid AS is_valid, {nulls_collide} AS nulls_collide,
        indnkeyatts AS key_count, indkey AS numbers, indclass AS classes,
        CASE WHEN 0 <> ANY (indcollation) THEN to_json(indcollation::oid[]::regcollation[]) END AS collations,
        CASE WHEN indexprs IS NOT NULL OR indpred IS NOT NULL THEN to_json(ARRAY (
            SELECT found[1]::int2 FROM regexp_matches(concat(indexprs, indpred), ':varattno (\d+)', 'g') AS found
        )) END AS in_expressions,
        -- A partition may number its columns in another way than its root.
        CASE WHEN m.oid <> root THEN (
            SELECT json_object_agg(attnum, attname) FROM pg_attribute WHERE attrelid = m.oid AND attnum > 0
                AND (attnum = ANY (indkey) OR indexprs IS NOT NULL OR indpred IS NOT NULL)
        ) END AS column_names
    FROM pg_index, LATERAL (SELECT relname, relam, relispartition FROM pg_class WHERE oid = indexrelid OFFSET 0) AS c
    WHERE indrelid = m.oid AND (m.oid = root OR NOT relispartition OR indisreplident OR indisprimary)
    OFFSET 0
) AS i ON true
