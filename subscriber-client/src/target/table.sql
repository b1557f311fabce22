-- Reads the catalogs alone, so that it takes no table's lock.
SELECT c.oid::int8, json_build_object('schema', nspname, 'name', c.relname) AS name, {name_digest} AS name_digest,
    c.relkind = 'p' AS is_partitioned,
    CASE WHEN c.relispartition THEN (
        WITH RECURSIVE ancestor (oid, level) AS (
            SELECT c.oid, 0
            UNION ALL
            SELECT inhparent, level + 1 FROM ancestor JOIN pg_inherits ON inhrelid = ancestor.oid)
        SELECT oid::regclass FROM ancestor ORDER BY level DESC LIMIT 1
    ) END AS partition_root,
    (
        WITH RECURSIVE family (oid) AS (
            SELECT c.oid
            UNION ALL
            SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid WHERE c.relkind = 'p')
        SELECT json_agg(json_build_object(
            'name', m.oid::regclass, 'kind', m.relkind, 'is_unlogged', m.relpersistence = 'u',
            'has_triggers', EXISTS (SELECT FROM pg_trigger WHERE tgrelid = m.oid AND tgenabled IN ('R', 'A')),
            'has_rules', EXISTS (SELECT FROM pg_rewrite WHERE ev_class = m.oid AND ev_enabled IN ('R', 'A')),
            'has_not_valid', EXISTS (
                SELECT FROM pg_constraint WHERE conrelid = m.oid AND contype IN ('c', 'n') AND NOT convalidated),
            'has_own_key', m.oid <> c.oid AND EXISTS (
                SELECT FROM pg_index
                WHERE indrelid = m.oid AND (indisunique OR indisexclusion)
                    AND NOT (SELECT relispartition FROM pg_class WHERE oid = indexrelid)),
            'generated', ARRAY (
                SELECT attname FROM pg_attribute WHERE attrelid = m.oid AND attnum > 0 AND attgenerated <> ''),
            'partition_key', ARRAY (
                SELECT (SELECT attname FROM pg_attribute WHERE attrelid = m.oid AND attnum = number)
                FROM pg_partitioned_table, unnest(partattrs) AS number WHERE partrelid = m.oid),
            'identity_key', (
                SELECT ARRAY (
                    SELECT attname FROM pg_attribute
                    WHERE attrelid = m.oid AND attnum = ANY (indkey[:indnkeyatts - 1]))
                FROM pg_index WHERE indrelid = m.oid AND indimmediate AND (indisreplident OR indisprimary)
                ORDER BY indisreplident DESC LIMIT 1)
        )) FROM family JOIN pg_class m USING (oid)
    ) AS family,
    coalesce((
        SELECT json_agg(json_build_object(
            'name', attname, 'type_oid', atttypid::int8, 'type_name', format_type(atttypid, atttypmod),
            'is_generated', attgenerated <> '', 'is_virtual', attgenerated = 'v',
            'is_always_identity', attidentity = 'a',
            'needs_value', attnotnull AND NOT atthasdef AND attidentity = '',
            'is_deterministic', coalesce(
                (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true),
            'is_indexed', EXISTS (
                SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY (indkey[:indnkeyatts - 1]))
        ) ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    ), '[]') AS columns,
    coalesce((
        SELECT json_agg(json_build_object(
            'is_immediate', indimmediate, 'is_identity', indisreplident OR indisprimary,
            'keys', CASE WHEN indexprs IS NULL AND indpred IS NULL AND indisvalid AND NOT indisexclusion
            THEN ARRAY (
                SELECT json_build_object(
                    'column', (SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = indkey[k]),
                    'equality', ({index_equality}))
                FROM generate_series(0, indnkeyatts - 1) AS k) END
        ) ORDER BY indisreplident DESC, indisprimary DESC, indexrelid)
        FROM pg_index i WHERE indrelid = c.oid AND (indisunique OR indisexclusion)
    ), '[]') AS unique_indexes
FROM unnest($1::oid[]) AS wanted (id), LATERAL (
    SELECT oid, relname, relkind, relispartition, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace)
    FROM pg_class WHERE oid = wanted.id OFFSET 0
) AS c
WHERE c.relkind IN ('r', 'p')
