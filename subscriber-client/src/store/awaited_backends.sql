-- What the backends $1 are doing. For one that waits for a lock, it names the session at the head of the queue, since the
-- others in it wait too.
SELECT wait_event_type, wait_event, wait_event_type = 'Client' IS TRUE AND WAITS_FOR_WORKER AS waits_for_worker,
    CASE WHEN holder IS NOT NULL THEN (
        SELECT json_build_object('pid', nullif(holder, 0), 'role', min(usename::text),
            'open_seconds', greatest(extract(epoch FROM now() - min(xact_start))::int8, CASE WHEN min(xact_start) IS NOT NULL THEN 0 END))
        FROM pg_stat_activity WHERE pid = holder
    ) END AS blocker,
    -- The lock on a row is one on its writer's transaction. The row is then in a table that both sessions have locked.
    CASE WHEN holder IS NOT NULL THEN (
        WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE pid IN (own.pid, holder))
        SELECT relation::regclass::text FROM locks JOIN pg_class c ON c.oid = relation
        WHERE pid = own.pid AND (NOT granted OR locktype = 'tuple'
            OR relkind = 'r' AND c.oid >= 16384 AND relation IN (SELECT relation FROM locks WHERE pid = holder))
        ORDER BY granted, locktype <> 'tuple' LIMIT 1
    ) END AS "table"
FROM pg_stat_activity own, LATERAL (
    SELECT CASE WHEN wait_event_type = 'Lock' THEN (
        WITH RECURSIVE queue (pid, depth) AS (
            SELECT (pg_blocking_pids(own.pid))[1], 1
            UNION ALL
            SELECT (pg_blocking_pids(pid))[1], depth + 1 FROM queue WHERE pid <> 0 AND depth < 8)
        SELECT pid FROM queue WHERE pid <> own.pid ORDER BY depth DESC LIMIT 1
    ) END AS holder OFFSET 0
) AS head
WHERE own.pid = ANY ($1::int4[])
