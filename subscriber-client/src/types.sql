WITH RECURSIVE part (root, oid, path) AS (
    SELECT DISTINCT oid, oid, ARRAY[]::int[] FROM ({oids}) AS wanted (oid)
    UNION ALL
    SELECT part.root, child.oid, part.path || child.place
    FROM part
    JOIN pg_type t ON t.oid = part.oid,
    LATERAL (
        SELECT t.typbasetype, 0 WHERE t.typtype = 'd'
        UNION ALL
        SELECT t.typelem, 0
        WHERE t.typtype = 'b' AND t.typsubscript = 'array_subscript_handler'::regproc
        UNION ALL
        SELECT rngsubtype, 0 FROM pg_range WHERE t.typtype = 'r' AND rngtypid = t.oid
        UNION ALL
        SELECT rngtypid, 0 FROM pg_range WHERE t.typtype = 'm' AND rngmultitypid = t.oid
        UNION ALL
        SELECT atttypid, attnum FROM pg_attribute
        WHERE t.typtype = 'c' AND attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
    ) AS child (oid, place)
), shaped AS (
    SELECT root,
        (array_agg(t.oid ORDER BY path) FILTER (WHERE typtype <> 'd'))[1] AS base,
        bool_and(
            typsend::oid <> 0 AND typreceive::oid <> 0 AND typtype <> 'p'
            AND NOT (t.oid < 10000 AND typname = ANY ({text_only}))
        ) AS is_portable,
        string_agg(CASE
            WHEN typtype = 'd' THEN NULL
            WHEN typtype = 'e' THEN 'enum'
            WHEN typtype = 'r' THEN 'range'
            WHEN typtype = 'm' THEN 'multirange'
            WHEN typtype = 'c' THEN 'record/' || (
                SELECT count(*) FROM pg_attribute
                WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
            WHEN typsubscript = 'array_subscript_handler'::regproc THEN 'array'
            WHEN t.oid < 10000 THEN typname::text
            ELSE 'extension/' || typname
        END, ' ' ORDER BY path) AS shape
    FROM part
    JOIN pg_type t ON t.oid = part.oid
    GROUP BY root
)
SELECT root::int8 AS oid,
    CASE WHEN is_portable THEN shape ELSE '' END AS shape,
    (SELECT typarray::int8 FROM pg_type WHERE oid = root) AS array_oid,
    CASE WHEN base <> root THEN format_type(base, -1) END AS base,
    coalesce((
        SELECT format('OPERATOR(%s.=)', oprnamespace::regnamespace) FROM pg_operator
        WHERE oprname = '=' AND oprleft = base AND oprright = base
        ORDER BY oid LIMIT 1
    ), '=') AS equals
FROM shaped
