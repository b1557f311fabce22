-- Those of these 32-bit transaction IDs that rolled back, or whose status is no longer known. Each is
-- widened to the nearest 64-bit one. A commit that waits for a standby is still "in progress", and waiting
-- for it could deadlock, since pgmi may be that standby.
SELECT json_build_array(xid, status)
FROM (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8 AS now OFFSET 0) AS next,
    unnest($1::int8[]) AS xid,
    pg_xact_status((now + ((xid - now + 2147483648) & 4294967295) - 2147483648)::text::xid8) AS status
WHERE status IS NULL OR status = 'aborted'
