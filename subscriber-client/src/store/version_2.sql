-- Migrates version 1, which a new target also gets first. Nothing is taken away, so that a client of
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

-- Each script of --copy-schema makes one object.
ALTER TABLE pgmi.deferred_ddl
    ADD object jsonb,             -- its kind, schema, name and owner
    ADD is_optional boolean NOT NULL DEFAULT false;  -- if it fails, that is only a warning
CREATE INDEX ON pgmi.deferred_ddl (slot, source_oid);

-- Constraints wait until the stream is here. NULL until the schema has been planned once.
ALTER TABLE pgmi.subscription ADD schema_lsn pg_lsn;
UPDATE pgmi.subscription s SET schema_lsn = '0/0' WHERE settings->'copy_schema' = 'true'
    AND NOT EXISTS (SELECT FROM pgmi.table_state WHERE slot = s.slot AND state = 'new');

-- The commits that pgmi skip has named, since a queue may hold them after the position has passed.
ALTER TABLE pgmi.subscription ADD skipped_lsns pg_lsn[] NOT NULL DEFAULT '{}';

-- For --ddl. A skipped statement is its transaction's commit LSN, a space and its number.
ALTER TABLE pgmi.subscription
    ADD ddl_statements bigint NOT NULL DEFAULT 0,
    ADD skipped_statements text[] NOT NULL DEFAULT '{}';

-- A copy that has begun. Its table's state is 'copying'.
CREATE TABLE pgmi.table_sync (
    slot text,
    source_oid oid,
    target regclass NOT NULL,
    snapshot_lsn pg_lsn NOT NULL, -- the copied ranges show the source as it was here
    source jsonb NOT NULL,        -- as in table_state, at that snapshot
    blocks jsonb NOT NULL,        -- the ranges that the table had then
    progress jsonb,               -- for pgmi status alone
    PRIMARY KEY (slot, source_oid)
);

-- Each row commits with the rows of its blocks.
CREATE TABLE pgmi.copied_range (
    slot text,
    source_oid oid,
    relation oid,                 -- the table, or one of its partitions
    first_block bigint,
    end_block bigint NOT NULL,
    PRIMARY KEY (slot, source_oid, relation, first_block)
);

-- The changes to tables that are being copied. They commit with the position.
CREATE TABLE pgmi.queue (
    slot text,
    source_oid oid,
    lsn pg_lsn,                   -- of its first commit
    part int,
    last_lsn pg_lsn NOT NULL,
    source_time timestamptz NOT NULL,      -- of its first commit
    begins_with_truncate boolean NOT NULL, -- no TRUNCATE stands anywhere else in it
    frames bytea NOT NULL,        -- a whole stream, as docs/format.md has it, with no STREAM_START
    PRIMARY KEY (slot, source_oid, lsn, part)
);
ALTER TABLE pgmi.queue ALTER frames SET STORAGE EXTERNAL;
