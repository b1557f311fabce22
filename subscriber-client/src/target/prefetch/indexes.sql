-- The indexes of a table in which the place of a new entry can be looked up, and whether its updates tend to be HOT.
WITH RECURSIVE member AS (
    SELECT oid, relkind FROM pg_class WHERE oid = $1
    UNION ALL
    SELECT c.oid, c.relkind FROM member m JOIN pg_inherits ON inhparent = m.oid JOIN pg_class c ON c.oid = inhrelid
    WHERE m.relkind = 'p'
), described AS (
    SELECT indrelid, indclass::oid[] AS classes, indcollation::oid[] AS collations,
        ARRAY (SELECT pg_get_indexdef(indexrelid, k, false) FROM generate_series(1, indnkeyatts) AS k) AS expressions,
        pg_get_expr(indpred, indrelid) AS predicate
    FROM member m JOIN pg_index ON indrelid = m.oid JOIN pg_class c ON c.oid = indexrelid
    -- The access methods are B-tree and hash. Column 0 in an expression is the whole row.
    WHERE relam IN (403, 405) AND indisvalid AND (indrelid = $1 OR NOT relispartition)
        AND concat(indexprs, indpred) NOT LIKE '%:varattno 0 %'
), common AS (
    SELECT classes, collations, expressions, predicate FROM described GROUP BY 1, 2, 3, 4
    HAVING bool_or(indrelid = $1) OR count(DISTINCT indrelid) = (SELECT count(*) FROM member WHERE relkind <> 'p')
)
SELECT
    ARRAY (
        SELECT json_build_object('predicate', predicate, 'keys', ARRAY (
            SELECT json_build_object('expression', expressions[k + 1], 'equality', ({equality}))
            FROM generate_series(0, cardinality(expressions) - 1) AS k))
        FROM common
    ) AS indexes,
    coalesce((
        SELECT sum(pg_stat_get_tuples_hot_updated(oid)) > 0.9 * (100 + sum(pg_stat_get_tuples_updated(oid))) FROM member
    ), false) AS has_hot_updates
