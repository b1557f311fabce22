-- The CHECK constraints that call a function of the user's which may read a table. Rows satisfy them only
-- in the order in which the source wrote them.
SELECT c.oid::int8, conrelid::int8 AS table, conname AS name, coninhcount > 0 AS is_inherited, convalidated AS is_valid,
    format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I;', conrelid::regclass, conname) AS drop,
    format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(c.oid, true)) AS add,
    (SELECT format('COMMENT ON CONSTRAINT %I ON %s IS %L;', conname, conrelid::regclass, description)
     FROM pg_description WHERE classoid = c.tableoid AND objoid = c.oid) AS comment
FROM pg_constraint c
WHERE contype = 'c' AND conrelid >= 16384 AND EXISTS (
    SELECT FROM pg_depend d JOIN pg_proc p ON refclassid = p.tableoid AND refobjid = p.oid
    WHERE classid = c.tableoid AND objid = c.oid
        AND (provolatile <> 'i' OR prosrc ~* '\mfrom\M' OR prosqlbody::text LIKE '%RANGETBLENTRY%')
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')
    OFFSET 0)
