-- Relations and their parts, in an order in which they can be created. The parts that a partition inherits are left to its
-- parent. Expressions are printed without needless parentheses, since those change when a definition is dumped and restored.
WITH rel AS MATERIALIZED (
    SELECT c.oid, relkind, relispartition, relpartbound, relpersistence, relam, reloftype, reloptions, reltoastrelid, relreplident,
        relrowsecurity, relforcerowsecurity, word, c.oid::regclass::text AS name, lower(word) || ' ' || c.oid::regclass AS key, format('ALTER %s %s', word, c.oid::regclass) AS alter
    FROM pg_class c, LATERAL (SELECT CASE relkind
        WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'S' THEN 'SEQUENCE' WHEN 'f' THEN 'FOREIGN TABLE' ELSE 'TABLE' END) AS w (word)
    WHERE oid = ANY (($1->>'pg_class')::oid[]) ORDER BY relispartition, c.oid
), col AS MATERIALIZED (
    SELECT rel.oid AS relid, rel.name AS table_name, key, c.*, is_local AND NOT relispartition AND relkind IN ('r', 'p', 'f') AS is_own,
        format('%s.%s', rel.name, c.name) AS full_name, format('ALTER TABLE %s ALTER COLUMN %s', rel.name, c.name) AS alter
    FROM rel, LATERAL (COLUMNS WHERE attrelid = rel.oid AND attnum > 0 AND NOT attisdropped OFFSET 0) AS c WHERE relkind <> 'S'
), ind AS MATERIALIZED (
    SELECT key, relkind, rel.name AS table_name, i.* FROM rel, LATERAL (
        SELECT *, xmin AS written_by, indexrelid::regclass::text AS name,
            EXISTS (SELECT FROM pg_constraint WHERE conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u', 'x')) AS is_of_constraint
        FROM pg_index WHERE indrelid = rel.oid OFFSET 0) AS i
)
SELECT 'sequence' AS kind, name, NULL AS parent, options AS definition, NULL AS shape, format('CREATE SEQUENCE %s %s;', name, options) AS create,
    format('DROP SEQUENCE IF EXISTS %s;', name) AS drop, '' AS undo, format('%s %s;', alter, options) AS redo, false AS is_default, NULL::xid AS written_by
FROM rel, LATERAL (
    SELECT format('AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE', seqtypid::regtype, seqincrement, seqmin, seqmax,
        seqstart, seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END) AS options FROM pg_sequence WHERE seqrelid = rel.oid OFFSET 0) AS s
WHERE relkind = 'S'
UNION ALL
SELECT lower(word), name, NULL, concat(parent, ' ', bound), CASE WHEN relispartition THEN 'partition' END,
    concat('CREATE ', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END, word, ' ', name,
        coalesce(' PARTITION OF ' || parent || ' ' || bound, concat(' (', columns, ')', ' INHERITS (' || parents || ')')),
        ' PARTITION BY ' || CASE relkind WHEN 'p' THEN pg_get_partkeydef(oid) END,
        (SELECT ' SERVER ' || quote_ident(srvname) FROM pg_foreign_table JOIN pg_foreign_server s ON s.oid = ftserver WHERE relkind = 'f' AND ftrelid = rel.oid), ';'),
    format('DROP %s %s;', word, name), coalesce('ALTER TABLE ' || parent || ' DETACH PARTITION ' || name || ';', ''),
    coalesce('ALTER TABLE ' || parent || ' ATTACH PARTITION ' || name || ' ' || bound || ';', ''), false, NULL
FROM rel, LATERAL (
    SELECT string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno) AS parents FROM pg_inherits WHERE inhrelid = rel.oid
) AS above, LATERAL (
    SELECT CASE WHEN relispartition THEN parents END AS parent, pg_get_expr(relpartbound, oid) AS bound,
        (SELECT string_agg(definition, ', ' ORDER BY attnum)
         FROM (COLUMNS WHERE attrelid = rel.oid AND attnum > 0 AND NOT attisdropped AND attislocal) AS c) AS columns
    OFFSET 0) AS parts
WHERE relkind IN ('r', 'p', 'f')
UNION ALL
SELECT 'partition key', 'of ' || name, key, pg_get_partkeydef(oid), NULL, NULL, '', NULL, NULL, false, NULL FROM rel WHERE relkind = 'p'
UNION ALL
SELECT 'column', full_name, key, type, NULL, format('ALTER TABLE %s ADD COLUMN %s;', table_name, definition),
    format('ALTER TABLE %s DROP COLUMN %s;', table_name, name), '',
    format('%s TYPE %s%s;', alter, type, CASE WHEN generation IS NULL THEN format(' USING %s::%s', name, type_name) END), false, NULL
FROM col WHERE is_own
UNION ALL
SELECT 'generation', 'of ' || full_name, 'column ' || full_name, generation, NULL, NULL, alter || ' DROP EXPRESSION;', NULL, NULL, false, NULL
FROM col WHERE is_own AND generation IS NOT NULL
UNION ALL
SELECT 'NOT NULL', 'on ' || full_name, 'column ' || full_name, '', NULL, alter || ' SET NOT NULL;', alter || ' DROP NOT NULL;', NULL, NULL, false, NULL
FROM col WHERE is_own AND is_required
UNION ALL
-- It has a name from 18 on.
SELECT 'name', 'of NOT NULL on ' || full_name, 'NOT NULL on ' || full_name, conname, NULL, NULL, NULL,
    format('ALTER TABLE %s RENAME CONSTRAINT %I TO pgmi_renamed;', table_name, conname),
    format('ALTER TABLE %s RENAME CONSTRAINT pgmi_renamed TO %I;', table_name, conname), false, NULL
FROM col, LATERAL (SELECT conname::text FROM pg_constraint WHERE conrelid = relid AND contype = 'n' AND conkey[1] = attnum AND coninhcount = 0 OFFSET 0) AS c
WHERE is_own AND is_required
UNION ALL
SELECT 'DEFAULT', 'of ' || full_name, 'column ' || full_name, coalesce(expression, identity), NULL,
    alter || coalesce(' SET DEFAULT ' || expression, ' ADD ' || identity) || ';',
    alter || CASE WHEN identity IS NULL THEN ' DROP DEFAULT;' ELSE ' DROP IDENTITY;' END, NULL, NULL, false, NULL
FROM col WHERE is_own AND coalesce(expression, identity) IS NOT NULL
UNION ALL
SELECT 'identity', 'of ' || full_name, 'DEFAULT of ' || full_name, options, NULL, format('%s %s;', alter, options), NULL, '', NULL, false, NULL
FROM col, LATERAL (
    SELECT format('SET INCREMENT %s SET MINVALUE %s SET MAXVALUE %s SET START %s SET CACHE %s SET %sCYCLE', seqincrement, seqmin, seqmax, seqstart,
        seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END) AS options
    FROM pg_depend JOIN pg_sequence ON seqrelid = objid
    WHERE refclassid = 'pg_class'::regclass AND refobjid = relid AND refobjsubid = attnum AND classid = refclassid AND deptype = 'i' OFFSET 0) AS s
WHERE is_own AND identity IS NOT NULL
UNION ALL
SELECT lower(word), name, NULL, concat(options, E'\n', query),
    (SELECT string_agg(concat(attname, ' ', format_type(atttypid, atttypmod)), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = rel.oid AND attnum > 0),
    format('CREATE %s%s %s%s AS%s', CASE relkind WHEN 'v' THEN 'OR REPLACE ' END, word, name, options, query),
    format('DROP %s %s;', word, name), CASE relkind WHEN 'v' THEN '' END, NULL, false, NULL
FROM rel, LATERAL (
    SELECT (SELECT ' WITH (' || string_agg(option, ', ' ORDER BY option COLLATE "C") || ')' FROM unnest(reloptions) AS option WHERE relkind = 'v') AS options,
        pg_get_viewdef(oid) AS query OFFSET 0) AS v
WHERE relkind IN ('v', 'm')
UNION ALL
SELECT 'index', name, key, definition || indisvalid, NULL, replace(definition, ' ON ONLY ', ' ON ') || ';',
    -- pg_dump leaves out the index that a failed concurrent build has left, too.
    format('DROP INDEX %s;', name), NULL, NULL, NOT indisvalid AND relkind <> 'p', written_by
FROM ind, pg_get_indexdef(indexrelid, 0, true) AS definition
WHERE NOT is_of_constraint AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = indexrelid OFFSET 0)
UNION ALL (
    SELECT 'constraint', format('%I on %s', conname, name), key, definition, NULL,
        format('ALTER TABLE %s ADD CONSTRAINT %I %s;', name, conname, definition), format('ALTER TABLE %s DROP CONSTRAINT %I;', name, conname),
        NULL, NULL, false, written_by
    FROM rel, LATERAL (
        SELECT oid, conname, contype, xmin AS written_by, pg_get_constraintdef(oid, true) AS definition FROM pg_constraint
        WHERE conrelid = rel.oid AND contype NOT IN ('n', 't') AND conparentid = 0 AND conislocal OFFSET 0) AS c
    ORDER BY contype = 'f', c.oid
)
UNION ALL
SELECT lower(word), format('%I on %s', code.name, rel.name), key, definition, NULL, definition,
    format('DROP %s %I ON %s;', code.word, code.name, rel.name), NULL, NULL, false, written_by
FROM (SELECT oid, name, key FROM rel) AS rel, LATERAL (
    SELECT 'TRIGGER', tgname, pg_get_triggerdef(oid, true) || ';', xmin FROM pg_trigger WHERE tgrelid = rel.oid AND NOT tgisinternal AND tgparentid = 0
        AND NOT starts_with(tgname, 'pgmi_fence_') AND tgname <> 'repack_trigger'
    UNION ALL
    SELECT 'RULE', rulename, pg_get_ruledef(oid, true), xmin FROM pg_rewrite WHERE ev_class = rel.oid AND rulename <> '_RETURN'
    UNION ALL
    SELECT 'POLICY', polname, concat(format('CREATE POLICY %I ON %s', polname, rel.name), CASE WHEN NOT polpermissive THEN ' AS RESTRICTIVE' END,
        ' FOR ', CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
        ' TO ', (SELECT string_agg(name, ', ' ORDER BY name COLLATE "C") FROM unnest(polroles) AS role,
                 coalesce(nullif(role, 0)::regrole::text, 'PUBLIC') AS name),
        ' USING (' || pg_get_expr(polqual, polrelid, true) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid, true) || ')', ';'), xmin
    FROM pg_policy WHERE polrelid = rel.oid OFFSET 0
) AS code (word, name, definition, written_by)
UNION ALL
SELECT 'state', 'of ' || code_key, code_key, state::text, NULL,
    format('ALTER TABLE %s %s %s %I;', rel.name, CASE state WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'DISABLE' END, code.word, code.name),
    format('ALTER TABLE %s ENABLE %s %I;', rel.name, code.word, code.name), '', NULL, false, NULL
FROM rel, LATERAL (
    SELECT 'TRIGGER', tgname, tgenabled FROM pg_trigger WHERE tgrelid = rel.oid AND NOT tgisinternal AND tgparentid = 0
        AND NOT starts_with(tgname, 'pgmi_fence_') AND tgname <> 'repack_trigger'
    UNION ALL SELECT 'RULE', rulename, ev_enabled FROM pg_rewrite WHERE ev_class = rel.oid OFFSET 0
) AS code (word, name, state), format('%s %I on %s', lower(code.word), code.name, rel.name) AS code_key
WHERE state <> 'O'
UNION ALL
-- The trigger that a partition inherits has a state of its own, and versions differ in how they pass the parent's on. What counts is
-- whether it fires for the application, which is the same while ALWAYS and REPLICA wait for the cutover.
SELECT 'inherited state', format('of trigger %I on %s', tgname, name), key, (tgenabled IN ('O', 'A'))::text, NULL, NULL, NULL, '',
    format('ALTER TABLE ONLY %s %s TRIGGER %I;', name,
        CASE tgenabled WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' WHEN 'O' THEN 'ENABLE' ELSE 'DISABLE' END, tgname), false, NULL
FROM rel, LATERAL (
    SELECT tgname, tgenabled FROM pg_trigger WHERE tgrelid = rel.oid AND tgparentid <> 0 AND NOT starts_with(tgname, 'pgmi_fence_')
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = tgconstraint AND contype <> 't') OFFSET 0) AS t
WHERE relispartition
UNION ALL
SELECT 'row security', 'on ' || name, key, concat(relrowsecurity, relforcerowsecurity), NULL,
    format('ALTER TABLE %s %s ROW LEVEL SECURITY, %sFORCE ROW LEVEL SECURITY;', name, CASE WHEN relrowsecurity THEN 'ENABLE' ELSE 'DISABLE' END,
        CASE WHEN NOT relforcerowsecurity THEN 'NO ' END),
    format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY, NO FORCE ROW LEVEL SECURITY;', name), '', NULL, false, NULL
FROM rel WHERE relrowsecurity OR relforcerowsecurity
UNION ALL
SELECT 'statistics object', own.name, key, definition, NULL, definition, format('DROP STATISTICS %s;', own.name), NULL, NULL, false, written_by
FROM rel, LATERAL (
    SELECT format('%s.%I', stxnamespace::regnamespace, stxname) AS name, xmin AS written_by, concat(pg_get_statisticsobjdef(oid), ';',
        format(' ALTER STATISTICS %s.%I SET STATISTICS ', stxnamespace::regnamespace, stxname) || nullif(stxstattarget, -1) || ';') AS definition
    FROM pg_statistic_ext WHERE stxrelid = rel.oid OFFSET 0) AS own
UNION ALL
-- The rest are properties, each with the clause that sets it and the one that resets it.
SELECT kind, concat_ws(' ', own, 'of', subject), parent, sets, NULL, format('%s %s;', alter, sets), format('%s %s;', alter, resets), undo, NULL, is_default, NULL
FROM (
    SELECT key, key, alter, own.* FROM rel, LATERAL (
        SELECT 'persistence', NULL, 'SET UNLOGGED', 'SET LOGGED', '', false WHERE relpersistence = 'u' AND relkind IN ('r', 'S')
        UNION ALL
        SELECT 'access method', NULL, format('SET ACCESS METHOD %I', amname), 'SET ACCESS METHOD heap', '', false FROM pg_am WHERE oid = relam AND amname <> 'heap'
        UNION ALL
        SELECT 'row type', NULL, 'OF ' || reloftype::regtype, 'NOT OF', '', false WHERE reloftype <> 0
        UNION ALL
        SELECT 'inheritance', 'from ' || inhparent::regclass, 'INHERIT ' || inhparent::regclass, 'NO INHERIT ' || inhparent::regclass, '', false
        FROM pg_inherits WHERE inhrelid = rel.oid AND NOT relispartition
        UNION ALL
        SELECT 'owning column', NULL, format('OWNED BY %s.%I', refobjid::regclass, attname), 'OWNED BY NONE', '', false
        FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
        WHERE relkind = 'S' AND classid = 'pg_class'::regclass AND objid = rel.oid AND refclassid = classid AND deptype = 'a'
        UNION ALL
        -- One that pgmi has changed for its publication counts as it was. The target may have its own for a publication there.
        SELECT 'replica identity', NULL, 'REPLICA IDENTITY ' || identity, 'REPLICA IDENTITY DEFAULT', '', true
        FROM (SELECT CASE relreplident WHEN 'n' THEN 'NOTHING' WHEN 'f' THEN
            coalesce((SELECT min(former) FROM (GIVEN_FULL) AS given WHERE id = rel.oid), 'FULL') END) AS own (identity)
        WHERE relkind IN ('r', 'p') AND identity <> 'DEFAULT'
        UNION ALL
        SELECT 'option', prefix || option_name, format('SET (%s%I = %L)', prefix, option_name, option_value), format('RESET (%s%I)', prefix, option_name), '', false
        FROM (SELECT '', reloptions WHERE relkind <> 'v' UNION ALL SELECT 'toast.', t.reloptions FROM pg_class t WHERE t.oid = rel.reltoastrelid) AS o (prefix, options),
            pg_options_to_table(options)
        UNION ALL
        SELECT 'option', option_name, format('OPTIONS (ADD %I %L)', option_name, option_value), format('OPTIONS (DROP %I)', option_name), NULL, false
        FROM pg_foreign_table, pg_options_to_table(ftoptions) WHERE relkind = 'f' AND ftrelid = rel.oid
    ) AS own
    UNION ALL
    SELECT key, key, 'ALTER TABLE ' || table_name, own.* FROM ind, LATERAL (SELECT quote_ident(relname) FROM pg_class WHERE oid = indexrelid OFFSET 0) AS i (bare), LATERAL (
        SELECT 'CLUSTER mark', NULL, 'CLUSTER ON ' || bare, 'SET WITHOUT CLUSTER', '', false WHERE indisclustered
        UNION ALL SELECT 'replica identity', NULL, 'REPLICA IDENTITY USING INDEX ' || bare, 'REPLICA IDENTITY DEFAULT', '', false WHERE indisreplident
    ) AS own
    WHERE indisclustered OR indisreplident
    UNION ALL
    SELECT 'index ' || name, key, 'ALTER INDEX ' || name, own.* FROM ind, LATERAL (
        SELECT 'option', option_name, format('SET (%I = %L)', option_name, option_value), format('RESET (%I)', option_name), '', false
        FROM pg_class, pg_options_to_table(reloptions) WHERE oid = indexrelid AND is_of_constraint
        UNION ALL
        SELECT 'statistics target', attnum::text, format('ALTER COLUMN %s SET STATISTICS %s', attnum, attstattarget),
            format('ALTER COLUMN %s SET STATISTICS -1', attnum), '', false
        FROM pg_attribute WHERE attrelid = indexrelid AND indexprs IS NOT NULL AND attstattarget >= 0
    ) AS own
    UNION ALL
    SELECT 'column ' || full_name, CASE WHEN is_own THEN 'column ' || full_name ELSE key END,
        format('ALTER TABLE ONLY %s ALTER COLUMN %s', table_name, name), own.*
    FROM col, LATERAL (SELECT * FROM pg_attribute WHERE attrelid = relid AND attnum = col.attnum OFFSET 0) AS a, LATERAL (
        SELECT 'statistics target', NULL, 'SET STATISTICS ' || attstattarget, 'SET STATISTICS -1', '', false WHERE attstattarget >= 0
        UNION ALL
        SELECT 'storage', NULL, 'SET STORAGE ' || words[strpos('pemx', attstorage::text)], 'SET STORAGE ' || words[strpos('pemx', typstorage::text)], '', false
        FROM pg_type, CAST('{PLAIN, EXTERNAL, MAIN, EXTENDED}' AS text[]) AS words WHERE oid = atttypid AND typstorage <> attstorage
        UNION ALL
        SELECT 'compression', NULL, 'SET COMPRESSION ' || CASE attcompression WHEN 'l' THEN 'lz4' ELSE 'pglz' END, 'SET COMPRESSION default', '', false
        WHERE attcompression <> ''
        UNION ALL
        SELECT 'option', option_name, format('SET (%I = %L)', option_name, option_value), format('RESET (%I)', option_name), '', false
        -- Some minor releases keep a version of their own there.
        FROM pg_options_to_table(attoptions) WHERE attoptions IS NOT NULL AND option_name <> 'pg_attver'
        UNION ALL
        SELECT 'option', option_name, format('OPTIONS (ADD %I %L)', option_name, option_value), format('OPTIONS (DROP %I)', option_name), NULL, false
        FROM pg_options_to_table(attfdwoptions) WHERE attfdwoptions IS NOT NULL
        UNION ALL
        -- The column of a view or of a child has these where it differs from what it would inherit.
        SELECT own.* FROM (
            SELECT coalesce(bool_or(is_required), false), min(expression) FROM pg_inherits,
                LATERAL (COLUMNS WHERE attrelid = inhparent AND attname = a.attname OFFSET 0) AS c WHERE inhrelid = relid
        ) AS inherited (was_required, former), LATERAL (
            SELECT 'own NOT NULL', NULL, 'SET NOT NULL', 'DROP NOT NULL', '', false WHERE is_required AND NOT was_required
            UNION ALL
            SELECT 'own DEFAULT', NULL, coalesce('SET DEFAULT ' || expression, 'DROP DEFAULT'), coalesce('SET DEFAULT ' || former, 'DROP DEFAULT'), '', false
            WHERE expression IS DISTINCT FROM former
        ) AS own WHERE NOT is_own
    ) AS own
) AS property (subject, parent, alter, kind, own, sets, resets, undo, is_default)
