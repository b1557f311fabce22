-- Turns the tables of version 1 into those of version 2.
UPDATE pgmi.version SET version = 2;

ALTER TABLE pgmi.table_state
    ADD source_oid oid,
    ADD is_published boolean NOT NULL DEFAULT true,
    ADD target regclass,
    ADD common_name jsonb,
    ADD to_compare text;

UPDATE pgmi.table_state SET source_oid = (source->>'oid')::oid, is_published = source->'memberships' IS DISTINCT FROM '[]';

-- Version 1 could keep a table under an old name too, and after a new source, under another's OID.
DELETE FROM pgmi.table_state WHERE ctid NOT IN (
    SELECT DISTINCT ON (slot, source_oid) ctid FROM pgmi.table_state
    ORDER BY slot, source_oid, is_published DESC);

ALTER TABLE pgmi.table_state DROP CONSTRAINT table_state_pkey, ADD PRIMARY KEY (slot, source_oid);

-- Version 1 marked the indexes that a copy had dropped by a negative id.
UPDATE pgmi.deferred_ddl SET stage = 'index' WHERE id < 0;

ALTER TABLE pgmi.deferred_ddl
    ADD object jsonb,
    ADD is_optional boolean NOT NULL DEFAULT false;
CREATE INDEX ON pgmi.deferred_ddl (slot, source_oid);

ALTER TABLE pgmi.subscription
    ADD schema_lsn pg_lsn,
    ADD skipped_lsns pg_lsn[] NOT NULL DEFAULT '{}',
    ADD ddl_statements bigint NOT NULL DEFAULT 0,
    ADD skipped_statements text[] NOT NULL DEFAULT '{}',
    ADD cutover text,
    ADD cutover_lsn pg_lsn;
UPDATE pgmi.subscription s SET schema_lsn = '0/0' WHERE settings->'copy_schema' = 'true'
    AND NOT EXISTS (SELECT FROM pgmi.table_state WHERE slot = s.slot AND state = 'new');
