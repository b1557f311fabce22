-- Owners and grants. In a comparison of whole databases, those of schema public are among the database's facts.
WITH chosen AS MATERIALIZED (CHOSEN), securable (label, subject, parent, columns, owner, acl, owned) AS (
    SELECT key, regexp_replace(subject, '^((MATERIALIZED )?VIEW|FOREIGN TABLE|(SERVER)) ', CASE WHEN subject ~ '^SERVER ' THEN 'FOREIGN SERVER ' ELSE 'TABLE ' END),
        key, NULL, owner, acl, subject
    FROM chosen WHERE owner IS NOT NULL AND NOT (key = 'schema public' AND $1 ? 'is_whole')
    UNION ALL
    SELECT format('column %s.%I', oid::regclass, attname), 'TABLE ' || oid::regclass, key, format('(%I)', attname), owner, attacl, NULL
    FROM chosen, LATERAL (
        SELECT attname, attacl FROM pg_attribute WHERE catalog = 'pg_class'::regclass AND attrelid = oid AND attacl IS NOT NULL AND NOT attisdropped OFFSET 0) AS a
)
SELECT 'owner' AS kind, 'of ' || label AS name, parent, owner::regrole::text AS definition, NULL AS shape,
    format('ALTER %s OWNER TO %s;', owned, owner::regrole) AS create, NULL AS drop, '' AS undo, NULL AS redo, false AS is_default, NULL::xid AS written_by
FROM securable WHERE owned IS NOT NULL
UNION ALL
GRANTS
