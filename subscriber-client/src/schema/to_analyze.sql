-- What to analyze for the tables in $1 and the materialized views in $2. Autovacuum never analyzes a partitioned table,
-- nor a parent for its children's rows. Extended statistics and indexes on expressions may be newer than the copy.
WITH RECURSIVE above (id) AS (
    SELECT unnest($1::oid[]) UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = id
), wanted AS (
    SELECT c.* FROM pg_class c WHERE oid IN (TABLE above)
        -- Analyzing a partitioned table covers its partitions.
        AND NOT relispartition AND (relkind = 'p' OR relhassubclass
            OR reltuples <= 0 AND pg_relation_size(oid) > 0
            OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = c.oid)
            OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indexprs IS NOT NULL))
    UNION ALL
    SELECT * FROM pg_class WHERE oid = ANY ($2::text[]::regclass[])
)
SELECT oid::regclass AS name, pg_has_role(relowner, 'USAGE')
    OR pg_has_role((SELECT datdba FROM pg_database WHERE datname = current_database()), 'USAGE')
    OR CASE WHEN $3 THEN has_table_privilege(oid, 'MAINTAIN') ELSE false END AS may_analyze
FROM wanted ORDER BY oid
