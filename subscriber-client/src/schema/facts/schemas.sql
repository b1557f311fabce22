-- Schemas and extensions.
SELECT 'schema' AS kind, name, NULL AS parent, '' AS definition, NULL AS shape, format('CREATE SCHEMA %s;', name) AS create,
    format('DROP SCHEMA %s;', name) AS drop, NULL AS undo, NULL AS redo, false AS is_default, NULL::xid AS written_by
FROM pg_namespace, quote_ident(nspname) AS name WHERE oid = ANY (($1->>'pg_namespace')::oid[])
UNION ALL
SELECT 'extension', name, NULL, '', NULL, format('CREATE EXTENSION %s SCHEMA %s;', name, extnamespace::regnamespace), NULL, NULL, NULL, false, NULL
FROM pg_extension, quote_ident(extname) AS name WHERE oid = ANY (($1->>'pg_extension')::oid[])
