-- The objects that this transaction has dropped. It has locked each, so no catalog is scanned.
WITH locked AS MATERIALIZED (
    SELECT coalesce(classid, 'pg_class'::regclass) AS class_id, coalesce(objid, relation) AS object_id FROM pg_locks
    WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock' AND locktype IN ('relation', 'object')
)
SELECT json_build_array(class_id::int8, object_id::int8, number) FROM locked, LATERAL (
    SELECT 0 WHERE CASE class_id
        WHEN 'pg_class'::regclass THEN NOT EXISTS (SELECT FROM pg_class WHERE oid = object_id)
        WHEN 'pg_proc'::regclass THEN NOT EXISTS (SELECT FROM pg_proc WHERE oid = object_id)
        WHEN 'pg_type'::regclass THEN NOT EXISTS (SELECT FROM pg_type WHERE oid = object_id) END
    UNION ALL
    SELECT attnum FROM pg_attribute WHERE class_id = 'pg_class'::regclass AND attrelid = object_id AND attisdropped AND age(xmin) <= 0
) AS dropped (number)
