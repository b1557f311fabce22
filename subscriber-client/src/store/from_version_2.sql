-- Turns the tables of version 2 into those of create.sql.
UPDATE pgmi.version SET version = 3;

ALTER TABLE pgmi.subscription
    ADD id uuid NOT NULL DEFAULT gen_random_uuid(),
    ADD checked_xid xid8;

ALTER TABLE pgmi.table_state ADD history jsonb;
ALTER TABLE pgmi.deferred_ddl ADD CONSTRAINT is_written_by_pgmi CHECK (has_table_privilege('pgmi.deferred_ddl', 'TRUNCATE'));

-- Version 2 did not record who had asked for a copy. One that has not begun is made in place, which destroys
-- nothing, unless pgmi resync --all has asked for it.
UPDATE pgmi.table_state t SET to_compare = CASE
    WHEN copy_lsn IS NOT NULL AND EXISTS (SELECT FROM pgmi.subscription WHERE slot = t.slot AND system_id IS NOT NULL)
        AND (state = 'stale' OR NOT EXISTS (SELECT FROM pgmi.table_sync WHERE slot = t.slot AND source_oid = t.source_oid))
    THEN 'copy_restarted' END
WHERE state <> 'ready';
