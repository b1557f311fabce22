-- Names each user object in some catalogs in a way that holds across servers. A table has one primary
-- key, whatever it is called. For code that would act on replicated rows, it also gives the statement
-- that keeps it from doing so, and the one that gives it its true state. A table whose replica identity
-- pgmi has changed gets the statement that undoes that in place of the first.
SELECT o.catalog::int8, o.oid::int8, owner.relid::int8 AS table,
    ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(owner.relid) WHERE relid <> owner.relid) AS ancestors,
    coalesce(
        (SELECT 'primary key of ' || conrelid::regclass FROM pg_constraint
         WHERE o.catalog = tableoid AND oid = o.oid AND contype = 'p'),
        -- Versions word a transform's identity differently.
        (SELECT concat(trftype::regtype, ' ', lanname) FROM pg_transform t JOIN pg_language l ON l.oid = trflang
         WHERE o.catalog = t.tableoid AND t.oid = o.oid),
        (pg_identify_object(o.catalog, o.oid, 0)).identity) AS identity,
    CASE WHEN fires_early THEN format(alter_state, CASE state WHEN 'A' THEN quiet ELSE 'DISABLE' END) WHEN o.catalog = 'pg_class'::regclass THEN (
        SELECT format('ALTER TABLE ONLY %s REPLICA IDENTITY %s;', id::regclass, former) FROM ({given_full}) AS given
        JOIN pg_class c ON c.oid = id WHERE id = o.oid AND relreplident = 'f' LIMIT 1) END AS suspend,
    CASE WHEN fires_early OR is_inherited THEN format(alter_state, CASE state
        WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' WHEN 'O' THEN 'ENABLE' ELSE 'DISABLE' END) END AS resume
FROM ({rows}) AS o (catalog, oid)
LEFT JOIN LATERAL (
    SELECT indrelid FROM pg_index WHERE o.catalog = 'pg_class'::regclass AND indexrelid = o.oid UNION ALL
    SELECT nullif(conrelid, 0) FROM pg_constraint WHERE o.catalog = tableoid AND oid = o.oid UNION ALL
    SELECT tgrelid FROM pg_trigger WHERE o.catalog = tableoid AND oid = o.oid UNION ALL
    SELECT polrelid FROM pg_policy WHERE o.catalog = tableoid AND oid = o.oid UNION ALL
    SELECT adrelid FROM pg_attrdef WHERE o.catalog = tableoid AND oid = o.oid UNION ALL
    SELECT ev_class FROM pg_rewrite WHERE o.catalog = tableoid AND oid = o.oid OFFSET 0
) AS owner (relid) ON true
LEFT JOIN LATERAL (
    SELECT tgenabled, tgenabled IN ('A', 'R'), tgparentid <> 0, 'ENABLE', 'ALTER TABLE ' || tgrelid::regclass, format('TRIGGER %I', tgname)
    FROM pg_trigger WHERE o.catalog = tableoid AND oid = o.oid UNION ALL
    SELECT ev_enabled, ev_enabled IN ('A', 'R'), false, 'ENABLE', 'ALTER TABLE ' || ev_class::regclass, format('RULE %I', rulename)
    FROM pg_rewrite WHERE o.catalog = tableoid AND oid = o.oid UNION ALL
    SELECT evtenabled, evtenabled IN ('A', 'R') OR evtevent = 'login', false, 'DISABLE', format('ALTER EVENT TRIGGER %I', evtname), NULL
    FROM pg_event_trigger WHERE o.catalog = tableoid AND oid = o.oid OFFSET 0
) AS code (state, fires_early, is_inherited, quiet, before, after) ON true,
LATERAL (SELECT concat_ws(' ', replace(before, '%', '%%'), '%s', replace(after, '%', '%%')) || ';' AS alter_state) AS template
