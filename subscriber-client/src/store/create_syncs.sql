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
