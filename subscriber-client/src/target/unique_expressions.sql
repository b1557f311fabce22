SELECT
    coalesce((
        SELECT json_agg(json_build_object(
            'name', (SELECT relname FROM pg_class WHERE oid = indexrelid),
            'keys', ARRAY (
                SELECT json_build_object(
                    'expression', pg_get_indexdef(indexrelid, k + 1, false), 'equality', ({equality}))
                FROM generate_series(0, indnkeyatts - 1) AS k),
            'predicate', coalesce(pg_get_expr(indpred, indrelid), 'true'),
            'nulls_collide', coalesce((to_json(i)->>'indnullsnotdistinct')::bool, false)))
        FROM pg_index i WHERE indrelid = $1 AND indisunique AND indimmediate AND NOT indisexclusion
    ), '[]') AS indexes,
    ARRAY (
        SELECT json_build_object(
            'name', attname,
            'generation', CASE WHEN attgenerated <> '' THEN (
                SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum) END)
        FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
    ) AS columns
