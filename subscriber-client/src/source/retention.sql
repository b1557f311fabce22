-- A slot keeps the WAL from the start of the oldest open transaction that has written. On a busy server there always is
-- such a one, so it is named only if it is old, by the clock or beside the slot's own horizon.
SELECT CASE WHEN restart_lsn IS NOT NULL THEN greatest({wal_end} - restart_lsn, 0)::int8 END AS retained_wal_bytes,
    CASE WHEN safe < 0 THEN 0 ELSE safe END AS safe_wal_bytes,
    (SELECT wait_event FROM pg_stat_get_activity(active_pid) WHERE active_pid IS NOT NULL) AS sender_event,
    CASE WHEN confirmed_flush_lsn - restart_lsn > 1e6 THEN (
        SELECT json_build_object('pid', pid, 'gid', gid, 'role', role, 'database', database,
            'open_seconds', abs(extract(epoch FROM now() - began))::int8)
        FROM (
            SELECT pid, NULL, usename, datname, backend_xid, xact_start FROM pg_stat_activity WHERE backend_xid IS NOT NULL
            UNION ALL
            SELECT NULL, gid, owner, database, transaction, prepared FROM pg_prepared_xacts
        ) AS writer (pid, gid, role, database, xid, began)
        WHERE began < now() - interval '20 s' OR 2 * age(xid)::int8 >= age(catalog_xmin)
        ORDER BY age(xid) DESC LIMIT 1
    ) END AS slot_held_by
FROM pg_replication_slots s, CAST(to_json(s)->>'safe_wal_size' AS int8) AS safe WHERE slot_name = {slot}
