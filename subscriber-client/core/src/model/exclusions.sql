-- The excluded schemas and relations, with their parts and partitions, and the views and foreign keys that need them.
-- Any other object that needs one stays in, and so fails the copy of the schema. A policy must never vanish unasked.
WITH RECURSIVE left_out (catalog, oid) AS (
    SELECT tableoid, oid FROM pg_namespace WHERE ({is_schema}) AND nspname !~ '^(pg_|information_schema$|pgmi$|pgmi_ddl$)'
    UNION
    SELECT c.tableoid, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'S', 'f') AND nspname NOT IN ('pgmi', 'pgmi_ddl') AND ({is_table})
    UNION
    SELECT dependent.* FROM left_out, LATERAL (
        SELECT CASE WHEN ev_class IS NULL THEN classid ELSE 'pg_class'::regclass::oid END, coalesce(ev_class, objid)
        FROM pg_depend d LEFT JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid AND rulename = '_RETURN'
        WHERE refclassid = left_out.catalog AND refobjid = left_out.oid AND objsubid = 0 AND (
            deptype <> 'n' OR refclassid = 'pg_namespace'::regclass OR ev_class IS NOT NULL
            OR classid = 'pg_constraint'::regclass AND EXISTS (SELECT FROM pg_constraint k WHERE k.oid = objid AND contype = 'f'))
        OFFSET 0) AS dependent
)
SELECT catalog, oid FROM left_out
