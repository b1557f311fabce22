-- Migrates version 1, which a new target also gets first. Columns are only added, so that a client of
-- version 1 that is running for another slot can go on until it reconnects.
UPDATE pgmi.version SET version = 2;

-- A table is known by its OID on the source, and tied to one table here.
ALTER TABLE pgmi.table_state
    ADD source_oid oid GENERATED ALWAYS AS ((source->>'oid')::oid) STORED,
    ADD is_published boolean NOT NULL DEFAULT true,
    ADD target regclass,          -- NULL until the table's next run finds or creates it
    ADD common_name jsonb,        -- the last name that both had; NULL means the source's name
    ADD to_compare text;          -- why a streaming table waits for a comparison

UPDATE pgmi.table_state SET is_published = false WHERE source->'memberships' = '[]';

-- Version 1 could keep a table under an old name too, and after a new source, under another's OID.
DELETE FROM pgmi.table_state WHERE ctid NOT IN (
    SELECT DISTINCT ON (slot, source_oid) ctid FROM pgmi.table_state
    ORDER BY slot, source_oid, is_published DESC);

ALTER TABLE pgmi.table_state DROP CONSTRAINT table_state_pkey, ADD PRIMARY KEY (slot, source_oid);

-- Version 1 marked the indexes that a copy had dropped by a negative id.
UPDATE pgmi.deferred_ddl SET stage = 'index' WHERE id < 0;
