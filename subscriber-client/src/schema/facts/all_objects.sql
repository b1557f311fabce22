-- The user's objects, in the form that the queries for facts take. Members of an extension or of another object are left out.
SELECT coalesce(jsonb_object_agg(catalog, oids), '{{}}') || '{{"is_whole": true}}' FROM (
    SELECT catalog::regclass, array_agg(o.oid)::text AS oids FROM ({objects}) AS o LEFT JOIN pg_namespace n ON n.oid = namespace
    WHERE (o.oid >= 16384 OR catalog IN ('pg_namespace'::regclass, 'pg_extension'::regclass))
        AND coalesce(nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'pgmi', 'pgmi_ddl'), true)
        AND NOT (nspname IS NOT DISTINCT FROM 'repack' AND EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_repack'))
        AND NOT (catalog = 'pg_extension'::regclass AND name = 'pgmi_output')
        AND NOT (catalog = 'pg_event_trigger'::regclass AND name ~ '^(!pgmi_ddl|pgmi_publish)_')
        AND (catalog, o.oid) NOT IN ({left_out})
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = catalog AND objid = o.oid AND objsubid = 0 AND deptype IN ('e', 'i') OFFSET 0)
    GROUP BY catalog
) AS found
