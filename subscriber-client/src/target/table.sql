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
        SELECT json_agg(json_build_object(
            'name', m.oid::regclass, 'kind', m.relkind, 'is_unlogged', m.relpersistence = 'u',
            'has_triggers', relhastriggers AND EXISTS (
                SELECT FROM pg_trigger WHERE tgrelid = m.oid AND tgenabled IN ('R', 'A')),
            'has_rules', relhasrules AND EXISTS (
                SELECT FROM pg_rewrite WHERE ev_class = m.oid AND ev_enabled IN ('R', 'A')),
            'has_not_valid', EXISTS (
                SELECT FROM pg_constraint WHERE conrelid = m.oid AND contype IN ('c', 'n') AND NOT convalidated),
            'generated', ARRAY (
                SELECT attname FROM pg_attribute WHERE attrelid = m.oid AND attnum > 0 AND attgenerated <> ''),
            'partition_key', CASE WHEN m.relkind <> 'p' THEN ARRAY[]::name[] ELSE ARRAY (
                SELECT (SELECT attname FROM pg_attribute WHERE attrelid = m.oid AND attnum = number)
                FROM pg_partitioned_table, unnest(partattrs) AS number WHERE partrelid = m.oid) END,
            'is_hash_partitioned', m.relkind = 'p' AND EXISTS (
                SELECT FROM pg_partitioned_table WHERE partrelid = m.oid AND partstrat = 'h'),
            'identity_key', CASE WHEN c.relkind = 'p' THEN (
                SELECT ARRAY (
                    SELECT attname FROM pg_attribute
                    WHERE attrelid = m.oid AND attnum = ANY (indkey[:indnkeyatts - 1]))
                FROM pg_index
                WHERE indrelid = m.oid AND indimmediate AND (indisreplident OR indisprimary)
                ORDER BY indisreplident DESC LIMIT 1) END
        )) FROM unnest(members) AS family (oid), LATERAL (
            SELECT oid, relkind, relpersistence, relhastriggers, relhasrules
            FROM pg_class WHERE oid = family.oid OFFSET 0) AS m
    ) AS family,
    coalesce((
        SELECT json_agg(json_build_object(
            'name', attname, 'type_oid', atttypid::int8, 'type_name', format_type(atttypid, atttypmod),
            'is_generated', attgenerated <> '', 'is_virtual', attgenerated = 'v',
            'is_always_identity', attidentity = 'a',
            'needs_value', attnotnull AND NOT atthasdef AND attidentity = '',
            'is_deterministic', attcollation = 0 OR coalesce(
                (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true),
            'collation', nullif(attcollation, 0)::regcollation
        ) ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    ), '[]') AS columns,
    indexes.*
FROM unnest($1::oid[]) AS wanted (id), LATERAL (
    SELECT oid, relname, relkind, relispartition, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace),
        CASE WHEN relkind <> 'p' THEN ARRAY[oid] ELSE ARRAY (
            WITH RECURSIVE family (oid) AS (
                SELECT wanted.id
                UNION ALL
                SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid)
            SELECT oid FROM family) END AS members
    FROM pg_class WHERE oid = wanted.id OFFSET 0
) AS c, LATERAL (
    SELECT coalesce(json_agg(description ORDER BY rank) FILTER (WHERE is_own_unique), '[]') AS unique_indexes,
        coalesce(jsonb_agg(DISTINCT description::jsonb) FILTER (WHERE NOT is_own_unique), '[]') AS other_indexes
    FROM unnest(members) AS family (oid), LATERAL (
        SELECT indrelid = c.oid AND (indisunique OR indisexclusion) AS is_own_unique,
            ROW(NOT indisreplident, NOT indisprimary, indexrelid) AS rank,
            json_build_object(
                'name', (SELECT relname FROM pg_class WHERE oid = indexrelid AND indrelid = c.oid),
                'is_unique', indisunique OR indisexclusion, 'is_immediate', indimmediate,
                'is_identity', indisreplident OR indisprimary,
                'can_be_searched', indisvalid AND NOT indisexclusion AND NOT {nulls_collide},
                'columns', CASE WHEN indexprs IS NULL AND indpred IS NULL THEN ARRAY (
                    SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey[:indnkeyatts - 1])
                ) ELSE ARRAY (
                    SELECT (SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = number)
                    FROM (
                        SELECT number FROM unnest(indkey[:indnkeyatts - 1]) AS number WHERE number <> 0
                        UNION
                        SELECT found[1]::int2 FROM regexp_matches(concat(indexprs, indpred), ':varattno (\d+)', 'g') AS found
                    ) AS used) END,
                'keys', CASE WHEN indexprs IS NULL AND indpred IS NULL AND indisvalid AND NOT indisexclusion
                    AND (SELECT amname IN ('btree', 'hash') FROM pg_am WHERE oid = (
                        SELECT relam FROM pg_class WHERE oid = indexrelid))
                THEN ARRAY (
                    SELECT json_build_object(
                        'column', (SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = indkey[k]),
                        'class', indclass[k]::int8, 'collation', nullif(indcollation[k], 0)::regcollation)
                    FROM generate_series(0, indnkeyatts - 1) AS k) END
            ) AS description
        FROM pg_index i
        WHERE indrelid = family.oid
            AND (indrelid = c.oid OR NOT (SELECT relispartition FROM pg_class WHERE oid = indexrelid))
        OFFSET 0
    ) AS described
) AS indexes
WHERE c.relkind IN ('r', 'p')
