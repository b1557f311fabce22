-- Turns the tables of version 2 into those of create.sql.
UPDATE pgmi.version SET version = 3;

ALTER TABLE pgmi.subscription
    ADD id uuid NOT NULL DEFAULT gen_random_uuid(),
    ADD checked_xid xid8,
    ADD schema_drift text[],
    ADD known_indexes text[],
    ADD due_refreshes jsonb NOT NULL DEFAULT '{}';

ALTER TABLE pgmi.table_state ADD history jsonb;
ALTER TABLE pgmi.deferred_ddl ADD CONSTRAINT is_written_by_pgmi CHECK (has_table_privilege('pgmi.deferred_ddl', 'TRUNCATE'));

-- Version 2 did not record who had asked for a copy. One that has not begun is made in place, which destroys
-- nothing, unless pgmi resync --all has asked for it.
UPDATE pgmi.table_state t SET to_compare = CASE
    WHEN copy_lsn IS NOT NULL AND EXISTS (SELECT FROM pgmi.subscription WHERE slot = t.slot AND system_id IS NOT NULL)
        AND (state = 'stale' OR NOT EXISTS (SELECT FROM pgmi.table_sync WHERE slot = t.slot AND source_oid = t.source_oid))
    THEN 'copy_restarted' END
WHERE state <> 'ready';

-- A fingerprint of version 1 may have outlasted the migration to version 2. facts.rs fills in what is unknown.
CREATE FUNCTION pgmi.migrate_fingerprint(old jsonb) RETURNS jsonb LANGUAGE sql RETURN (old - 'filter' - 'filenode') || jsonb_build_object(
    'is_partial', true, 'columns', NULL,
    'memberships', ARRAY(
        SELECT '{"attachments": "?", "version": "?", "actions": "", "is_filtered": false}'
            || CASE jsonb_typeof(own) WHEN 'string' THEN jsonb_build_object('row', own) ELSE jsonb_strip_nulls(own) END
        FROM jsonb_array_elements(old->'memberships') AS own),
    'row_filter', CASE WHEN old->>'filter' IS NOT NULL OR old->>'row_filter' = 'unrecorded' THEN '{"digest": "?"}'
        ELSE coalesce(old->'row_filter', '"none"') END,
    'partitions', ARRAY(SELECT '{"filenode": 4294967295}' || jsonb_strip_nulls(own) FROM jsonb_array_elements(old->'partitions') AS own),
    'storage', coalesce(old->'storage', jsonb_build_object('filenode', old->'filenode', 'tablespace', 0, 'is_from_truncate', false)));
UPDATE pgmi.table_state SET source = pgmi.migrate_fingerprint(source);
UPDATE pgmi.table_sync SET source = pgmi.migrate_fingerprint(source);
DROP FUNCTION pgmi.migrate_fingerprint;
