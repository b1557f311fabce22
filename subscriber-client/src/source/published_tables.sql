-- The tables that the publications in $1 send; if $2 is not null, only those with these OIDs. This
-- reads the catalogs alone and prints no expression, so it takes no table's lock.
WITH RECURSIVE publication AS MATERIALIZED (
    SELECT oid, xmin AS version, puballtables, pubviaroot, {stored_generated} AS stored_generated,
        concat(CASE WHEN pubinsert THEN 'i' END, CASE WHEN pubupdate THEN 'u' END,
            CASE WHEN pubdelete THEN 'd' END, CASE WHEN pubtruncate THEN 't' END) AS actions
    FROM pg_publication WHERE pubname = ANY ($1::text[])
), lineage (relid, ancestor, namespace, is_partition, attachments, is_routing, is_routed) AS (
    -- A table that routes sends its partitions' rows as its own, whatever the publication says.
    SELECT oid, oid, relnamespace, relispartition, '', {hashes_enum}, false FROM pg_class c
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND oid >= 16384 AND ($2::oid[] IS NULL OR oid = ANY ($2))
        -- This only saves work, since `covered` would leave these out too.
        AND NOT (relispartition AND EXISTS (SELECT FROM publication WHERE puballtables AND pubviaroot))
    UNION ALL
    SELECT relid, parent.oid, relnamespace, relispartition, concat(attachments, ' ', attached), is_routing, is_routed OR routes
    FROM (SELECT * FROM lineage WHERE is_partition) AS child, LATERAL (
        SELECT c.oid, relnamespace, relispartition, i.xmin AS attached, {hashes_enum} AS routes
        FROM pg_inherits i JOIN pg_class c ON c.oid = inhparent WHERE inhrelid = ancestor AND NOT inhdetachpending OFFSET 0
    ) AS parent
), covered AS (
    SELECT relid, bool_or(pubviaroot OR is_routing) AS is_via_root,
        json_agg(json_build_object(
            'publication', p.oid::int8, 'row', kind || member.oid, 'attachments', attachments,
            'version', concat(p.version, CASE WHEN kind = 'schema ' THEN (
                SELECT ' ' || min(xmin::text) FROM pg_depend
                WHERE classid = 'pg_class'::regclass AND objid = ancestor AND refclassid = 'pg_namespace'::regclass) END),
            'exception_count', CASE WHEN kind = 'all ' THEN {exception_count} END,
        'is_filtered', filter IS NOT NULL,
            'is_own', ancestor = relid, 'is_whole', kind <> 'table ', 'via_root', pubviaroot, 'is_routing', is_routing,
            'actions', actions, 'stored_generated', stored_generated, 'column_list', column_list,
            'filter', CASE WHEN filter IS NOT NULL THEN json_build_object(
                'row', member.oid::int8, 'digest', md5(regexp_replace(filter, ':location -?\d+', '', 'g'))) END
        ) ORDER BY p.oid, kind || member.oid, attachments) AS coverage
    FROM lineage, publication p, LATERAL (
        SELECT 'all ', p.oid, NULL::text, NULL::int2[] WHERE puballtables AND NOT EXISTS (
            -- An exception names a partitioned table for all its partitions.
            SELECT FROM pg_publication_rel WHERE {is_exception} AND prpubid = p.oid
            AND prrelid IN (SELECT ancestor UNION ALL SELECT relid FROM pg_partition_ancestors(ancestor)))
        UNION ALL
        SELECT 'schema ', s.oid, NULL, NULL FROM {schemas} s WHERE pnnspid = namespace AND pnpubid = p.oid
        UNION ALL
        SELECT 'table ', r.oid, {filter_and_list} FROM pg_publication_rel r WHERE prrelid = ancestor AND prpubid = p.oid AND NOT {is_exception}
        OFFSET 0
    ) AS member (kind, oid, filter, column_list)
    GROUP BY relid
    HAVING NOT bool_or(pubviaroot AND ancestor <> relid OR is_routed)
), published AS MATERIALIZED (
    SELECT c.*, coverage, CASE WHEN relkind <> 'p' THEN '[]' ELSE (
        WITH RECURSIVE descendant (oid, attached) AS (
            SELECT inhrelid, xmin FROM pg_inherits WHERE inhparent = c.oid
            UNION ALL
            SELECT inhrelid, i.xmin FROM descendant JOIN pg_inherits i ON inhparent = descendant.oid)
        SELECT coalesce(json_agg((
            SELECT json_build_object(
                'oid', m.oid::int8, 'attached', attached::text, 'filenode', m.relfilenode::int8,
                'name', json_build_object(
                    'schema', (SELECT nspname FROM pg_namespace WHERE oid = m.relnamespace), 'name', m.relname),
                -- ATTACH rewrites every column's row, so a column as old as ctid's means PARTITION OF.
                'began_empty', m.relfilenode IN (0, m.oid) AND EXISTS (
                    SELECT FROM pg_attribute a JOIN pg_attribute ctid USING (attrelid)
                    WHERE attrelid = m.oid AND ctid.attnum = -1 AND a.attinhcount > 0
                        AND a.xmin = ctid.xmin AND a.cmin = ctid.cmin))
            FROM pg_class m WHERE m.oid = descendant.oid
        ) ORDER BY oid), '[]') FROM descendant
    ) END AS partitions, CASE WHEN relkind = 'p' THEN (
        SELECT min(prrelid::regclass::text) FROM pg_publication_rel r JOIN publication p ON p.oid = prpubid,
            LATERAL (SELECT {filter_and_list}) AS terms (filter, column_list)
        WHERE NOT pubviaroot AND (filter IS NOT NULL OR column_list IS NOT NULL)
            AND c.oid IN (SELECT relid FROM pg_partition_ancestors(prrelid))
    ) END AS filtered_partition
    FROM covered, LATERAL (
        SELECT oid, xmin AS version, relname, relkind, relfilenode, reltoastrelid, reltablespace, relreplident,
            (SELECT nspname FROM pg_namespace WHERE oid = relnamespace)
        FROM pg_class WHERE oid = relid OFFSET 0
    ) AS c
    WHERE (relkind = 'r' OR is_via_root) AND NOT (nspname = {state_schema} AND relname = ANY ({state_tables}))
        AND (nspname, relname) <> ('pgmi_ddl', 'log') AND NOT {is_excluded}
        -- pg_repack makes and drops these while it rebuilds a table.
        AND NOT (nspname = 'repack' AND relname ~ '^(log|table)_\d+$')
), user_types AS MATERIALIZED (
    SELECT (SELECT sum(hashtextextended(enumlabel, oid::int8)) FROM pg_enum) AS labels, (
        SELECT sum(hashtextextended(concat(attnum, ' ', atttypid), attrelid::int8))
        FROM pg_class JOIN pg_attribute ON attrelid = oid WHERE relkind = 'c') AS attributes
), digested AS MATERIALIZED (
    SELECT *, hashtextextended(concat(oid, ' ', version, nspname, coverage, partitions, filtered_partition, (
        SELECT concat(
            sum(hashtextextended(attname, attnum)), CASE WHEN bool_or(atttypid >= 16384) THEN (SELECT t::text FROM user_types t) END)
        FROM pg_attribute WHERE attrelid = published.oid AND attnum > 0
    ), CASE WHEN relkind = 'p' THEN (
        -- The keys of its partitions decide whether a change names its row.
        SELECT sum(hashtextextended(i.xmin::text, indexrelid::int8)) FROM json_array_elements(partitions) AS p
        JOIN pg_index i ON indrelid = (p->>'oid')::oid AND (indisprimary OR indisreplident)
    ) END), 0) AS digest FROM published
)
