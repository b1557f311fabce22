-- The tables with the schemas in $1 and the names in $2, and those with the OIDs in $3.
SELECT c.oid, schema, name
FROM unnest($1::name[], $2::name[]) AS wanted (schema, name),
    LATERAL (SELECT oid FROM pg_namespace WHERE nspname = schema OFFSET 0) AS n,
    LATERAL (SELECT oid, relkind FROM pg_class WHERE relname = name AND relnamespace = n.oid OFFSET 0) AS c
WHERE relkind IN ('r', 'p')
UNION
SELECT id, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace), relname
FROM unnest($3::oid[]) AS id, LATERAL (SELECT relname, relnamespace, relkind FROM pg_class WHERE oid = id OFFSET 0) AS c
WHERE relkind IN ('r', 'p')
