WITH RECURSIVE part (root, oid, modifier, path) AS (
    SELECT DISTINCT oid, oid, -1, ARRAY[]::int[] FROM ({oids}) AS wanted (oid)
    UNION ALL
    SELECT part.root, child.oid, child.modifier, part.path || child.place
    FROM part
    JOIN pg_type t ON t.oid = part.oid,
    LATERAL (
        SELECT t.typbasetype, t.typtypmod, 0 WHERE t.typtype = 'd'
        UNION ALL
        SELECT t.typelem, part.modifier, 0
        WHERE t.typtype = 'b' AND typsubscript = 'array_subscript_handler'::regproc
        UNION ALL
        SELECT rngsubtype, -1, 0 FROM pg_range WHERE t.typtype = 'r' AND rngtypid = t.oid
        UNION ALL
        SELECT rngtypid, -1, 0 FROM pg_range WHERE t.typtype = 'm' AND rngmultitypid = t.oid
        UNION ALL
        SELECT atttypid, atttypmod, attnum FROM pg_attribute
        WHERE t.typtype = 'c' AND attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
    ) AS child (oid, modifier, place)
)
SELECT root::int8 AS oid,
    (SELECT typarray::int8 FROM pg_type WHERE oid = root) AS array_oid,
    bool_and(
        typsend::oid <> 0 AND typreceive::oid <> 0 AND typtype <> 'p'
        AND NOT (t.oid < 10000 AND typname = ANY ({text_only}))
    ) AS is_portable,
    array_agg(CASE
        WHEN typtype = 'e' THEN 'enum'
        WHEN typtype = 'r' THEN 'range'
        WHEN typtype = 'm' THEN 'multirange'
        WHEN typtype = 'c' THEN 'record/' || (
            SELECT count(*) FROM pg_attribute
            WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
        WHEN typsubscript = 'array_subscript_handler'::regproc THEN 'array'
        WHEN t.oid < 10000 THEN typname::text
        ELSE 'extension/' || typname
    END ORDER BY path) FILTER (WHERE typtype <> 'd') AS parts,
    (array_agg(json_build_object(
        'oid', t.oid::int8, 'array_oid', typarray::int8, 'name', format_type(t.oid, -1),
        'with_modifier', format_type(t.oid, modifier)
    ) ORDER BY path) FILTER (WHERE typtype <> 'd'))[1] AS base,
    coalesce(array_agg(t.oid::int8) FILTER (WHERE typtype = 'd'), '{{}}') AS domains,
    coalesce(array_agg(t.oid::int8) FILTER (
        WHERE typtype IN ('b', 'p') AND NOT typsubscript = 'array_subscript_handler'::regproc
    ), '{{}}') AS scalars,
    array_agg(CASE WHEN modifier <> -1 THEN format_type(t.oid, modifier) END ORDER BY path)
        FILTER (WHERE typtype <> 'd') AS modifiers,
    json_agg(CASE typtype
        WHEN 'e' THEN ARRAY(
            SELECT json_build_array(e.oid::int8, hashtextextended(enumlabel, e.oid::int8)) FROM pg_enum e WHERE enumtypid = t.oid)
        ELSE ARRAY(
            SELECT json_build_array(0, hashtextextended(concat(attnum, ' ', atttypid), 0)) FROM pg_attribute
            WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
    END) FILTER (WHERE typtype IN ('e', 'c')) AS members
FROM part
JOIN pg_type t ON t.oid = part.oid
GROUP BY root
