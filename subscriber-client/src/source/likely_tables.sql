-- A quick guess at the tables that the publications in $1 send. It may miss some, or have too many.
SELECT (SELECT nspname FROM pg_namespace WHERE oid = relnamespace) AS schema, relname AS name
FROM pg_publication p, LATERAL (
    SELECT relnamespace, relname FROM pg_class
    WHERE puballtables AND oid >= 16384
        AND CASE WHEN pubviaroot THEN relkind IN ('r', 'p') AND NOT relispartition ELSE relkind = 'r' END
    UNION ALL
    SELECT relnamespace, relname FROM pg_publication_rel JOIN pg_class c ON c.oid = prrelid WHERE prpubid = p.oid
    OFFSET 0
) AS c
WHERE pubname = ANY ($1::text[])
