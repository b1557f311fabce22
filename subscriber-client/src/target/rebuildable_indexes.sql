-- The indexes of a table that can be dropped and built again with nothing lost, and the statements
-- for both. The build finds the table by its OID, since a copy can outlast a rename, and else by its
-- name, as after a restore. An index that is already there, or whose table is gone, is not built.
SELECT
    CASE WHEN k.oid IS NULL THEN format('DROP INDEX %s', index_name)
         ELSE format('ALTER TABLE %s DROP CONSTRAINT %I', table_name, conname) END AS drop,
    format('DO %L', format(
        $$DECLARE own text; space text; BEGIN
        SELECT c.oid::regclass, relnamespace::regnamespace INTO own, space FROM pg_catalog.pg_class c
        WHERE c.oid = coalesce((SELECT oid FROM pg_catalog.pg_class WHERE oid = %L AND reltype = %L), pg_catalog.to_regclass(%L));
        IF own IS NULL OR pg_catalog.to_regclass(space || %L::text) IS NOT NULL THEN RETURN; END IF;
        SET LOCAL default_tablespace = %L; %s SET LOCAL default_tablespace TO DEFAULT; %s END$$,
        t.oid, t.reltype, table_name, format('.%I', i.relname), coalesce(spcname, ''),
        format(on_table, create_on, substr(pg_get_indexdef(indexrelid), length(create_on || table_name) + 1)),
        concat(
            CASE WHEN k.oid IS NOT NULL THEN format(on_table, 'ALTER TABLE ONLY ', format(
                ' ADD CONSTRAINT %I %s USING INDEX %I', conname,
                CASE WHEN indisprimary THEN 'PRIMARY KEY' ELSE 'UNIQUE' END, i.relname)) END,
            CASE WHEN indisclustered THEN format(on_table, 'ALTER TABLE ONLY ', format(' CLUSTER ON %I', i.relname)) END,
            CASE WHEN indisreplident THEN format(
                on_table, 'ALTER TABLE ONLY ', format(' REPLICA IDENTITY USING INDEX %I', i.relname)) END,
            (SELECT format(
                $$EXECUTE 'COMMENT ON INDEX '::text || space || %L::text;$$, format('.%I IS %L', i.relname, description))
             FROM pg_description WHERE classoid = i.tableoid AND objoid = i.oid),
            (SELECT format(on_table, format('COMMENT ON CONSTRAINT %I ON ', conname), format(' IS %L', description))
             FROM pg_description WHERE classoid = k.tableoid AND objoid = k.oid))
    )) AS build
FROM pg_index
JOIN pg_class i ON i.oid = indexrelid
JOIN pg_class t ON t.oid = indrelid
JOIN pg_namespace n ON n.oid = t.relnamespace
CROSS JOIN LATERAL (
    SELECT format('%I.%I', nspname, t.relname) AS table_name, format('%I.%I', nspname, i.relname) AS index_name,
        format('CREATE %sINDEX %I ON ', CASE WHEN indisunique THEN 'UNIQUE ' END, i.relname) AS create_on,
        'EXECUTE %L::text || own || %L::text;' AS on_table
) AS names
LEFT JOIN pg_tablespace s ON s.oid = i.reltablespace
LEFT JOIN pg_constraint k ON conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u')
WHERE indrelid = $1 AND i.relkind = 'i' AND NOT i.relispartition
    -- Building a deferrable one would check rows that a replica's writes do not.
    AND indisvalid AND indimmediate AND NOT indisexclusion
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = i.oid AND attstattarget >= 0)
    -- From 17 on, a build runs the user's functions under another search_path than a write does.
    AND NOT EXISTS (
        SELECT FROM pg_depend
        WHERE classid = i.tableoid AND objid = i.oid AND refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass))
    -- Nothing rests on it, and it belongs to no extension.
    AND NOT EXISTS (
        SELECT FROM (VALUES (i.tableoid, i.oid), (k.tableoid, k.oid)) AS own (class, id)
        WHERE EXISTS (SELECT FROM pg_depend WHERE refclassid = class AND refobjid = id AND deptype <> 'i')
            OR EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype IN ('e', 'x')))
    -- Nothing watches the DDL, or needs the table's replica identity.
    AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled <> 'D')
    AND NOT EXISTS (SELECT FROM pg_publication)
ORDER BY indexrelid
