-- The properties of the database and of schema public, as facts. $1 is the name of the target's database.
WITH db AS (
    SELECT oid, datdba, datacl, datconnlimit, format('DATABASE %I', $1::text) AS subject FROM pg_database WHERE datname = current_database()
), securable (label, subject, parent, columns, owner, acl) AS (
    SELECT 'the database', subject, NULL, NULL, datdba, coalesce(datacl, acldefault('d', datdba)) FROM db
    UNION ALL
    SELECT 'schema public', 'SCHEMA public', NULL, NULL, nspowner, coalesce(nspacl, acldefault('n', nspowner))
    FROM pg_namespace WHERE nspname = 'public'
)
SELECT 'owner' AS kind, 'of ' || label AS name, NULL AS parent, owner::regrole::text AS definition, NULL AS shape,
    format('ALTER %s OWNER TO %s;', subject, owner::regrole) AS create, NULL AS drop, '' AS undo, NULL AS redo,
    -- Whoever made the server owns its first databases, which says nothing of the application.
    -- Before 15, that role also owns every database's schema public.
    owner = 10 AND (label = 'the database' OR NOT {is_of_database_owner}) AS is_default, NULL::xid AS written_by
FROM securable
UNION ALL
SELECT 'setting', concat(key, ' for role ' || role), NULL, value, NULL,
    format('ALTER %s SET %I = %s;', concat('ROLE ' || role || ' IN ', subject), key, ({value_in_sql})),
    format('ALTER %s RESET %I;', concat('ROLE ' || role || ' IN ', subject), key), '', NULL, false, NULL
FROM db, pg_db_role_setting, unnest(setconfig) AS setting, LATERAL (
    SELECT nullif(setrole, 0)::regrole::text AS role, split_part(setting, '=', 1) AS key,
        substr(setting, strpos(setting, '=') + 1) AS value) AS parts
-- A fence sets this one.
WHERE setdatabase = db.oid AND NOT (key = 'default_transaction_read_only' AND role IS NULL AND EXISTS (
    SELECT FROM pg_proc WHERE pronamespace = to_regnamespace('pgmi') AND starts_with(proname, 'fence_')))
UNION ALL
-- A limit of zero is how many people stop the writes before a cutover.
SELECT 'connection limit', 'of the database', NULL, datconnlimit::text, NULL, format('ALTER %s CONNECTION LIMIT %s;', subject, datconnlimit),
    NULL, '', NULL, false, NULL
FROM db WHERE datconnlimit > 0
UNION ALL
SELECT 'comment', 'on the database', NULL, description, NULL, format('COMMENT ON %s IS %L;', subject, description),
    NULL, '', NULL, false, NULL
FROM db, shobj_description(db.oid, 'pg_database') AS description
WHERE description <> 'default administrative connection database'
UNION ALL
-- pg_dump has this only from 15 on.
SELECT 'comment', 'on schema public', NULL, description, NULL, format('COMMENT ON SCHEMA public IS %L;', description), NULL, '', NULL, false, NULL
FROM obj_description(to_regnamespace('public'), 'pg_namespace') AS description WHERE description <> 'standard public schema'
UNION ALL
