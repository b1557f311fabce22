WITH RECURSIVE wanted AS (
    SELECT c.oid, relkind, json_build_object('schema', nspname, 'name', relname) AS name
    FROM jsonb_to_recordset({names}) AS t (schema name, name name)
    JOIN pg_namespace n ON nspname = t.schema
    JOIN pg_class c ON relnamespace = n.oid AND relname = t.name
    WHERE relkind IN ('r', 'p')
), family (root, oid) AS (
    SELECT oid, oid FROM wanted
    UNION ALL
    SELECT root, inhrelid
    FROM family
    JOIN pg_inherits ON inhparent = family.oid
    JOIN pg_class c ON c.oid = inhrelid AND relispartition
), traits AS (
    SELECT root AS oid,
        bool_or(EXISTS (SELECT FROM pg_trigger WHERE tgrelid = f.oid AND tgenabled IN ('R', 'A')))
            AS has_triggers,
        bool_or(EXISTS (SELECT FROM pg_rewrite WHERE ev_class = f.oid AND ev_enabled IN ('R', 'A')))
            AS has_rules,
        bool_or(f.oid <> root AND EXISTS (
            SELECT FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = f.oid AND (indisunique OR indisexclusion) AND NOT i.relispartition
        )) AS has_partition_keys
    FROM family f
    GROUP BY root
)
SELECT w.oid::int8, name, relkind = 'p' AS is_partitioned, has_triggers, has_rules, has_partition_keys,
    coalesce((
        SELECT json_agg(json_build_object(
            'name', attname, 'type_oid', atttypid::int8, 'type_name', format_type(atttypid, atttypmod),
            'is_generated', attgenerated <> '', 'is_always_identity', attidentity = 'a',
            'needs_value', attnotnull AND NOT atthasdef AND attidentity = '',
            'is_indexed', EXISTS (
                SELECT FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_am m ON m.oid = i.relam
                WHERE indrelid = w.oid AND amname = 'btree' AND attnum = ANY (indkey[:indnkeyatts - 1]))
        ) ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = w.oid AND attnum > 0 AND NOT attisdropped
    ), '[]') AS columns,
    coalesce((
        SELECT json_agg(json_build_object(
            'oid', indexrelid::int8, 'is_exclusion', indisexclusion, 'is_immediate', indimmediate,
            'columns', CASE WHEN indexprs IS NULL AND indpred IS NULL AND indisvalid THEN ARRAY (
                SELECT attname FROM pg_attribute
                WHERE attrelid = w.oid AND attnum = ANY (indkey[:indnkeyatts - 1])) END))
        FROM pg_index WHERE indrelid = w.oid AND (indisunique OR indisexclusion)
    ), '[]') AS unique_indexes
FROM wanted w JOIN traits USING (oid)
