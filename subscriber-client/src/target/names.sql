SELECT oid::int8, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) AS schema, relname AS name
FROM (
    SELECT (
        SELECT oid FROM pg_class
        WHERE relname = t.name AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = t.schema))
    FROM json_to_recordset($1) AS t (schema name, name name)
    UNION
    SELECT unnest($2::oid[])
) AS wanted (id), LATERAL (SELECT oid, relname, relnamespace, relkind FROM pg_class WHERE oid = id OFFSET 0) AS c
WHERE relkind IN ('r', 'p')
