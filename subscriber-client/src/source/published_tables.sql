-- Reads the catalogs alone, so that it takes no table's lock and follows the snapshot.
WITH RECURSIVE publication AS (
    SELECT oid, puballtables, pubviaroot, {stored_generated} AS stored_generated,
        concat(CASE WHEN pubinsert THEN 'i' END, CASE WHEN pubupdate THEN 'u' END,
            CASE WHEN pubdelete THEN 'd' END, CASE WHEN pubtruncate THEN 't' END) AS actions
    FROM pg_publication WHERE pubname = ANY ({publications})
), candidate AS (
    SELECT oid, relnamespace FROM pg_class
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND oid >= 16384
), lineage (relid, ancestor, level) AS (
    SELECT oid, oid, 0 FROM candidate
    UNION ALL
    SELECT relid, inhparent, level + 1
    FROM lineage
    JOIN pg_class c ON c.oid = ancestor AND c.relispartition
    JOIN pg_inherits ON inhrelid = ancestor
), member (publication, ancestor, membership, is_whole, filter, column_list) AS (
    SELECT p.oid, c.oid, 'all ' || p.oid, true, NULL::pg_node_tree, NULL::int2[]
    FROM publication p, candidate c WHERE puballtables
    UNION ALL
    SELECT pnpubid, c.oid, 'schema ' || s.oid, true, NULL, NULL
    FROM {schemas} s JOIN candidate c ON relnamespace = pnnspid
    UNION ALL
    SELECT prpubid, prrelid, 'table ' || oid, false, {filter_and_list} FROM pg_publication_rel
), covered AS (
    SELECT relid, bool_or(pubviaroot) AS is_via_root,
        json_agg(json_build_object(
            'publication', p.oid::int8, 'membership', membership, 'is_own', level = 0,
            'is_whole', is_whole, 'via_root', pubviaroot, 'actions', actions,
            'stored_generated', stored_generated, 'column_list', column_list,
            'filter', pg_get_expr(filter, ancestor),
            'filter_row', CASE WHEN NOT is_whole THEN split_part(membership, ' ', 2)::int8 END
        ) ORDER BY p.oid, membership) AS coverage
    FROM lineage JOIN member USING (ancestor) JOIN publication p ON p.oid = member.publication
    GROUP BY relid
    HAVING NOT bool_or(pubviaroot AND level > 0)
), descendant AS (
    -- ATTACH rewrites every column's row, so a column as old as ctid's means PARTITION OF.
    SELECT ancestor AS relid, json_agg(json_build_object(
        'oid', relid::int8, 'attached', i.xmin::text,
        'began_empty', EXISTS (
            SELECT FROM pg_attribute a JOIN pg_attribute ctid USING (attrelid)
            WHERE attrelid = relid AND ctid.attnum = -1 AND a.attinhcount > 0
                AND a.xmin = ctid.xmin AND a.cmin = ctid.cmin)
    ) ORDER BY relid) AS partitions
    FROM lineage JOIN pg_inherits i ON inhrelid = relid
    WHERE level > 0
    GROUP BY ancestor
)
SELECT c.oid::int8, json_build_object('schema', nspname, 'name', relname) AS name,
    relkind = 'p' AS is_partitioned, relfilenode::int8 AS filenode, coverage,
    coalesce(partitions, '[]') AS partitions,
    coalesce((
        SELECT json_agg(json_build_object(
            'number', attnum, 'name', attname, 'type_oid', atttypid::int8,
            'type_name', format_type(atttypid, atttypmod), 'generated', attgenerated,
            'is_key', EXISTS (
                SELECT FROM pg_index
                WHERE indrelid = c.oid AND indimmediate AND attnum = ANY (indkey[:indnkeyatts - 1])
                    AND (indisreplident OR indisprimary AND relreplident = 'd')),
            'altered_with_table', a.xmin = c.xmin,
            'computes_values', (atthasdef OR attidentity <> '') AND NOT atthasmissing
        ) ORDER BY attnum)
        FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    ), '[]') AS columns
FROM covered
JOIN pg_class c ON c.oid = relid
JOIN pg_namespace n ON n.oid = relnamespace
LEFT JOIN descendant USING (relid)
WHERE (relkind = 'r' OR is_via_root) AND NOT (nspname = {state_schema} AND relname = ANY ({state_tables}))
ORDER BY nspname, relname
