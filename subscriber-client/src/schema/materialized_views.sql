-- All materialized views, each after those that the catalog shows it to read.
WITH RECURSIVE reads (view, is_populated, relation) AS (
    SELECT oid, relispopulated, oid FROM pg_class WHERE relkind = 'm' AND NOT {is_excluded}
    UNION
    SELECT view, is_populated, refobjid FROM reads JOIN pg_rewrite r ON ev_class = relation
    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass
)
SELECT {name} AS name, is_populated, view IN (SELECT relation FROM reads WHERE is_populated) AS is_needed
FROM reads GROUP BY view, is_populated ORDER BY count(*), view::regclass::text
