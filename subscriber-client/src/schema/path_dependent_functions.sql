-- The functions of indexes and materialized views that seem to name one of the user's objects without its
-- schema, and have no search_path of their own.
WITH called AS MATERIALIZED (
    SELECT DISTINCT p.oid, prosrc FROM pg_depend d JOIN pg_proc p ON refclassid = p.tableoid AND refobjid = p.oid
    WHERE p.oid >= 16384 AND prolang <> ALL (ARRAY(SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal')))
        AND NOT EXISTS (SELECT FROM unnest(proconfig) AS setting WHERE setting LIKE 'search\_path=%')
        AND (classid = 'pg_class'::regclass AND (SELECT relkind FROM pg_class WHERE oid = objid) IN ('i', 'I')
            OR classid = 'pg_rewrite'::regclass
                AND (SELECT relkind FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class WHERE r.oid = objid) = 'm')
)
SELECT oid::regprocedure::text FROM called
WHERE EXISTS (
    SELECT FROM regexp_matches(lower(prosrc), '(?<![.\w])(\w+)\s*\(|(?:\mfrom\s+|\mjoin\s+|::)(\w+)(?![.\w])', 'g') AS m (parts),
        coalesce(parts[1], parts[2]) AS word
    WHERE word IN (SELECT proname FROM pg_proc WHERE oid >= 16384 UNION ALL SELECT typname FROM pg_type WHERE oid >= 16384)
        AND word NOT IN (SELECT proname FROM pg_proc WHERE oid < 16384))
ORDER BY 1
