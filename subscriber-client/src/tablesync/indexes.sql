-- The indexes of a table that can be dropped and built again with nothing lost, and the statements
-- for both. An index that is already there, or whose table is gone, is not built.
SELECT
    CASE WHEN k.oid IS NULL THEN format('DROP INDEX %s', indexrelid::regclass)
         ELSE format('ALTER TABLE %s DROP CONSTRAINT %I', indrelid::regclass, conname) END AS drop,
    format('DO %L', format(
        'BEGIN IF to_regclass(%L) IS NOT NULL AND to_regclass(%L) IS NULL THEN '
        'SET LOCAL default_tablespace = %L; %s; %s END IF; END',
        indrelid::regclass, indexrelid::regclass, coalesce(spcname, ''), pg_get_indexdef(indexrelid),
        CASE WHEN k.oid IS NOT NULL THEN format(
            'ALTER TABLE ONLY %s ADD CONSTRAINT %I %s USING INDEX %I;', indrelid::regclass, conname,
            CASE WHEN indisprimary THEN 'PRIMARY KEY' ELSE 'UNIQUE' END, i.relname) END
    )) AS build
FROM pg_index
JOIN pg_class i ON i.oid = indexrelid
LEFT JOIN pg_tablespace s ON s.oid = i.reltablespace
LEFT JOIN pg_constraint k ON conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u')
WHERE indrelid = $1 AND i.relkind = 'i' AND NOT i.relispartition
    AND indisvalid AND indimmediate AND indexprs IS NULL AND indpred IS NULL
    AND NOT (indisexclusion OR indisclustered OR indisreplident)
    -- It has no comment, nothing rests on it, and it belongs to no extension.
    AND NOT EXISTS (
        SELECT FROM (VALUES (i.tableoid, i.oid), (k.tableoid, k.oid)) AS own (class, id)
        WHERE EXISTS (SELECT FROM pg_description WHERE classoid = class AND objoid = id)
            OR EXISTS (SELECT FROM pg_depend WHERE refclassid = class AND refobjid = id AND deptype <> 'i')
            OR EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype IN ('e', 'x')))
    -- Nothing watches the DDL, or needs the table's replica identity.
    AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled <> 'D')
    AND NOT EXISTS (SELECT FROM pg_publication)
ORDER BY indexrelid
