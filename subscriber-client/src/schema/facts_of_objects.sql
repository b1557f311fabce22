-- The user's objects, as facts for compare.rs, in an order in which they can be created. The parts that a
-- partition inherits are left to its parent. $1 is not used, and $2 is whether owners count. Expressions
-- are printed without needless parentheses, since those change when a definition is dumped and restored.
WITH space AS MATERIALIZED (
    SELECT * FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'pgmi', 'pgmi_ddl') AND $1::text IS NOT NULL
), foreign_object AS MATERIALIZED (
    SELECT classid::int8 << 32 | objid::int8 FROM pg_depend WHERE deptype = 'e'
), rel AS MATERIALIZED (
    SELECT c.*, word, c.oid::regclass::text AS name, lower(word) || ' ' || c.oid::regclass AS key
    FROM pg_class c, LATERAL (SELECT CASE relkind
        WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'S' THEN 'SEQUENCE' WHEN 'f' THEN 'FOREIGN TABLE' ELSE 'TABLE' END) AS w (word)
    WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'f') AND relnamespace IN (SELECT oid FROM space)
        AND c.tableoid::int8 << 32 | c.oid::int8 NOT IN (TABLE foreign_object)
        -- The sequence of an identity column comes and goes with it.
        AND (relkind <> 'S' OR NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'i' OFFSET 0))
    ORDER BY relispartition, c.oid
), routine AS MATERIALIZED (
    SELECT p.*, oid::regprocedure::text AS name FROM pg_proc p
    WHERE oid >= 16384 AND pronamespace IN (SELECT oid FROM space) AND prokind IN ('f', 'p')
        AND tableoid::int8 << 32 | oid::int8 NOT IN (TABLE foreign_object)
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'i' OFFSET 0)
    ORDER BY oid
), kind AS MATERIALIZED (
    SELECT t.*, oid::regtype::text AS name FROM pg_type t
    WHERE oid >= 16384 AND typtype IN ('e', 'd') AND typnamespace IN (SELECT oid FROM space)
        AND tableoid::int8 << 32 | oid::int8 NOT IN (TABLE foreign_object)
    ORDER BY oid
), col AS MATERIALIZED (
    SELECT rel.name AS table_name, key, relispartition, relkind, relowner, c.*
    FROM rel, LATERAL ({columns} WHERE attrelid = rel.oid AND attnum > 0 AND NOT attisdropped OFFSET 0) AS c
    WHERE relkind <> 'S'
), own_col AS (
    SELECT *, format('%s.%s', table_name, name) AS full_name, format('ALTER TABLE %s ALTER COLUMN %s', table_name, name) AS alter
    FROM col WHERE relkind IN ('r', 'p', 'f') AND NOT relispartition AND is_local
), securable (label, subject, parent, columns, owner, acl, owned) AS (
    SELECT key, CASE relkind WHEN 'S' THEN word ELSE 'TABLE' END || ' ' || name, key, NULL, relowner, relacl, word || ' ' || name FROM rel
    UNION ALL
    SELECT format('column %s.%s', table_name, name), 'TABLE ' || table_name, key, format('(%s)', name), relowner, attacl, NULL
    FROM col WHERE attacl IS NOT NULL
    UNION ALL
    SELECT 'function ' || name, 'ROUTINE ' || name, 'function ' || name, NULL, proowner, coalesce(proacl, acldefault('f', proowner)),
        'ROUTINE ' || name FROM routine
    UNION ALL
    SELECT 'type ' || name, 'TYPE ' || name, 'type ' || name, NULL, typowner, coalesce(typacl, acldefault('T', typowner)),
        'TYPE ' || name FROM kind
    UNION ALL
    SELECT 'schema ' || name, 'SCHEMA ' || name, 'schema ' || name, NULL, nspowner, nspacl, 'SCHEMA ' || name
    FROM space, quote_ident(nspname) AS name WHERE nspname <> 'public' AND 2615::int8 << 32 | oid::int8 NOT IN (TABLE foreign_object)
)
SELECT 'schema' AS kind, name, NULL AS parent, '' AS definition, NULL AS shape, format('CREATE SCHEMA %s;', name) AS create,
    format('DROP SCHEMA %s;', name) AS drop, NULL AS undo, NULL AS redo, false AS is_default
FROM space, quote_ident(nspname) AS name WHERE 2615::int8 << 32 | oid::int8 NOT IN (TABLE foreign_object)
UNION ALL
SELECT 'extension', name, NULL, '', NULL, format('CREATE EXTENSION %s SCHEMA %s;', name, extnamespace::regnamespace), NULL, NULL, NULL, false
FROM pg_extension, quote_ident(extname) AS name WHERE extname <> 'pgmi_output'
UNION ALL
SELECT 'type', name, NULL, coalesce(labels, format_type(typbasetype, typtypmod)), NULL,
    CASE typtype WHEN 'e' THEN format('CREATE TYPE %s AS ENUM (%s);', name, labels) ELSE concat(
        format('CREATE DOMAIN %s AS %s', name, format_type(typbasetype, typtypmod)), ' DEFAULT ' || pg_get_expr(typdefaultbin, 0),
        CASE WHEN typnotnull THEN ' NOT NULL' END, ';') END,
    format('DROP TYPE %s;', name), CASE typtype WHEN 'e' THEN '' END, additions, false
FROM kind, LATERAL (
    SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) AS labels,
        string_agg(format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L%s;', name, enumlabel, ' BEFORE ' || quote_literal(next)), ' '
            ORDER BY enumsortorder DESC) AS additions
    FROM (SELECT *, lead(enumlabel) OVER (ORDER BY enumsortorder) AS next FROM pg_enum WHERE enumtypid = kind.oid) AS e
) AS enum
UNION ALL
SELECT 'sequence', name, NULL, options, NULL, format('CREATE SEQUENCE %s %s;', name, options), format('DROP SEQUENCE IF EXISTS %s;', name),
    '', format('ALTER SEQUENCE %s %s;', name, options), false
FROM rel, LATERAL (
    SELECT format('AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s %sCYCLE', seqtypid::regtype, seqincrement, seqmin, seqmax,
        seqstart, CASE WHEN NOT seqcycle THEN 'NO ' END) AS options FROM pg_sequence WHERE seqrelid = rel.oid OFFSET 0) AS s
WHERE relkind = 'S'
UNION ALL
SELECT 'function', name, NULL, definition, pg_get_function_arguments(oid) || pg_get_function_result(oid), rtrim(definition, E'\n') || ';',
    format('DROP ROUTINE %s;', name), '', NULL, false
FROM routine, pg_get_functiondef(oid) AS definition
UNION ALL
SELECT lower(word), name, NULL, concat(parent, ' ', bound), CASE WHEN relispartition THEN 'partition' END,
    concat('CREATE ', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END, word, ' ', name,
        coalesce(' PARTITION OF ' || parent || ' ' || bound, ' (' || coalesce(columns, '') || ')'),
        ' PARTITION BY ' || CASE relkind WHEN 'p' THEN pg_get_partkeydef(oid) END,
        (SELECT concat(' SERVER ', quote_ident(srvname), ' OPTIONS (' || (
            SELECT string_agg(format('%I %L', option_name, option_value), ', ') FROM pg_options_to_table(ftoptions)) || ')')
         FROM pg_foreign_table JOIN pg_foreign_server s ON s.oid = ftserver WHERE relkind = 'f' AND ftrelid = rel.oid), ';'),
    format('DROP %s %s;', word, name), coalesce('ALTER TABLE ' || parent || ' DETACH PARTITION ' || name || ';', ''),
    coalesce('ALTER TABLE ' || parent || ' ATTACH PARTITION ' || name || ' ' || bound || ';', ''), false
FROM rel, LATERAL (
    SELECT (SELECT inhparent::regclass::text FROM pg_inherits WHERE relispartition AND inhrelid = rel.oid) AS parent,
        pg_get_expr(relpartbound, oid) AS bound,
        (SELECT string_agg(definition, ', ' ORDER BY attnum)
         FROM ({columns} WHERE attrelid = rel.oid AND attnum > 0 AND NOT attisdropped) AS c) AS columns
    OFFSET 0) AS parts
WHERE relkind IN ('r', 'p', 'f')
UNION ALL
SELECT 'column', full_name, key, type, NULL, format('ALTER TABLE %s ADD COLUMN %s;', table_name, definition),
    format('ALTER TABLE %s DROP COLUMN %s;', table_name, name), '',
    format('%s TYPE %s%s;', alter, type, CASE WHEN generation IS NULL THEN format(' USING %s::%s', name, type_name) END), false
FROM own_col
UNION ALL
SELECT 'NOT NULL', 'on ' || full_name, 'column ' || full_name, '', NULL, alter || ' SET NOT NULL;', alter || ' DROP NOT NULL;', NULL, NULL, false
FROM own_col WHERE is_required
UNION ALL
SELECT 'DEFAULT', 'of ' || full_name, 'column ' || full_name, coalesce(expression, identity), NULL,
    alter || coalesce(' SET DEFAULT ' || expression, ' ADD ' || identity) || ';',
    alter || CASE WHEN identity IS NULL THEN ' DROP DEFAULT;' ELSE ' DROP IDENTITY;' END, NULL, NULL, false
FROM own_col WHERE coalesce(expression, identity) IS NOT NULL
UNION ALL
SELECT 'index', indexrelid::regclass::text, key, definition || indisvalid, NULL, replace(definition, ' ON ONLY ', ' ON ') || ';',
    -- pg_dump leaves out the index that a failed concurrent build has left, too.
    format('DROP INDEX %s;', indexrelid::regclass), NULL, NULL, NOT indisvalid AND relkind <> 'p'
FROM rel, LATERAL (
    SELECT *, pg_get_indexdef(indexrelid, 0, true) AS definition FROM pg_index WHERE indrelid = rel.oid
        AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = indexrelid OFFSET 0)
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = indrelid AND conindid = indexrelid AND contype <> 'f' OFFSET 0)
    OFFSET 0) AS i
UNION ALL (
    SELECT 'constraint', format('%I on %s', conname, name), key, definition, NULL,
        format('ALTER %s ADD CONSTRAINT %I %s;', subject, conname, definition), format('ALTER %s DROP CONSTRAINT %I;', subject, conname),
        NULL, NULL, false
    FROM (
        SELECT name, key, 'TABLE ' || name AS subject, c.*
        FROM rel, LATERAL (SELECT * FROM pg_constraint WHERE conrelid = rel.oid OFFSET 0) AS c
        UNION ALL
        SELECT name, 'type ' || name, 'DOMAIN ' || name, c.*
        FROM kind, LATERAL (SELECT * FROM pg_constraint WHERE contypid = kind.oid OFFSET 0) AS c
    ) AS c, pg_get_constraintdef(c.oid, true) AS definition
    WHERE contype NOT IN ('n', 't') AND conparentid = 0 AND conislocal
    ORDER BY contype = 'f', c.oid
)
UNION ALL
SELECT lower(word), name, NULL, concat(options, E'\n', query),
    (SELECT string_agg(concat(attname, ' ', format_type(atttypid, atttypmod)), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = rel.oid AND attnum > 0),
    format('CREATE %s%s %s%s AS%s', CASE relkind WHEN 'v' THEN 'OR REPLACE ' END, word, name, options, query),
    format('DROP %s %s;', word, name), CASE relkind WHEN 'v' THEN '' END, NULL, false
FROM rel, LATERAL (SELECT ' WITH (' || array_to_string(reloptions, ', ') || ')' AS options, pg_get_viewdef(oid) AS query OFFSET 0) AS v
WHERE relkind IN ('v', 'm')
UNION ALL
SELECT lower(word), format('%I on %s', code.name, rel.name), key, definition, NULL, definition,
    format('DROP %s %I ON %s;', code.word, code.name, rel.name), NULL, NULL, false
FROM (SELECT oid, name, key FROM rel) AS rel, LATERAL (
    SELECT 'TRIGGER', tgname, pg_get_triggerdef(oid, true) || ';' FROM pg_trigger WHERE tgrelid = rel.oid AND NOT tgisinternal AND tgparentid = 0
        AND NOT starts_with(tgname, 'pgmi_fence_')
    UNION ALL
    SELECT 'RULE', rulename, pg_get_ruledef(oid, true) FROM pg_rewrite WHERE ev_class = rel.oid AND rulename <> '_RETURN'
    UNION ALL
    SELECT 'POLICY', polname, concat(format('CREATE POLICY %I ON %s', polname, rel.name), CASE WHEN NOT polpermissive THEN ' AS RESTRICTIVE' END,
        ' FOR ', CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
        ' TO ', (SELECT string_agg(name, ', ' ORDER BY name COLLATE "C") FROM unnest(polroles) AS role,
                 coalesce(nullif(role, 0)::regrole::text, 'PUBLIC') AS name),
        ' USING (' || pg_get_expr(polqual, polrelid, true) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid, true) || ')', ';')
    FROM pg_policy WHERE polrelid = rel.oid OFFSET 0
) AS code (word, name, definition)
UNION ALL
SELECT 'state', format('of trigger %I on %s', tgname, name), format('trigger %I on %s', tgname, name), tgenabled::text, NULL,
    format('ALTER TABLE %s %s TRIGGER %I;', name,
        CASE tgenabled WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'DISABLE' END, tgname),
    format('ALTER TABLE %s ENABLE TRIGGER %I;', name, tgname), '', NULL, false
FROM rel, LATERAL (SELECT * FROM pg_trigger WHERE tgrelid = rel.oid AND NOT tgisinternal AND tgparentid = 0 OFFSET 0) AS t
WHERE tgenabled <> 'O'
UNION ALL
SELECT 'row security', 'on ' || name, key, relforcerowsecurity::text, NULL,
    format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY, %sFORCE ROW LEVEL SECURITY;', name, CASE WHEN NOT relforcerowsecurity THEN 'NO ' END),
    format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY;', name), '', NULL, false
FROM rel WHERE relrowsecurity
UNION ALL
SELECT 'event trigger', name, NULL, definition, NULL, definition, format('DROP EVENT TRIGGER %s;', name), NULL, NULL, false
FROM pg_event_trigger e, quote_ident(evtname) AS name, concat('CREATE EVENT TRIGGER ', name, ' ON ', evtevent,
    ' WHEN TAG IN (' || (SELECT string_agg(quote_literal(tag), ', ') FROM unnest(evttags) AS tag) || ')',
    ' EXECUTE FUNCTION ', evtfoid::regprocedure, ';') AS definition
WHERE evtname !~ '^(!pgmi_ddl|pgmi_way_back)_' AND e.tableoid::int8 << 32 | e.oid::int8 NOT IN (TABLE foreign_object)
UNION ALL
SELECT 'owner', 'of ' || label, parent, owner::regrole::text, NULL, format('ALTER %s OWNER TO %s;', owned, owner::regrole), NULL, '', NULL, false
FROM securable WHERE $2 AND owned IS NOT NULL
UNION ALL
