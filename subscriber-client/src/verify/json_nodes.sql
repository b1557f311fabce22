WITH RECURSIVE nodes (path, node) AS (
    SELECT ''::text COLLATE "C", pg_catalog.to_jsonb({value})
    UNION ALL
    SELECT pg_catalog.concat(path, step) COLLATE "C", child FROM nodes, LATERAL (
        SELECT pg_catalog.to_json(key)::text, value
        FROM pg_catalog.jsonb_each(CASE pg_catalog.jsonb_typeof(node) WHEN 'object' THEN node END)
        UNION ALL
        SELECT pg_catalog.concat('/', ordinality), value
        FROM pg_catalog.jsonb_array_elements(CASE pg_catalog.jsonb_typeof(node) WHEN 'array' THEN node END) WITH ORDINALITY
    ) AS children (step, child)
)
SELECT pg_catalog.sum({hash}) FROM nodes, pg_catalog.jsonb_typeof(node) AS kind
