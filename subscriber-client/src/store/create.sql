CREATE TABLE pgmi.version (version int PRIMARY KEY);
INSERT INTO pgmi.version VALUES (3);

CREATE TABLE pgmi.subscription (
    slot text PRIMARY KEY,
    system_id text,               -- NULL after resync --all: the next session takes the source as it is
    timeline int NOT NULL,
    from_standby boolean NOT NULL,
    lsn pg_lsn NOT NULL,          -- every commit before this is applied
    applied_lsn pg_lsn NOT NULL DEFAULT '0/0',  -- the end of the last commit that had changes
    source_time timestamptz,      -- the target has all that the source had at this time
    prepared text[] NOT NULL DEFAULT '{}',      -- prepared transactions that belong to applied_lsn
    skip_lsn pg_lsn,
    settings jsonb NOT NULL,
    conflicts bigint NOT NULL DEFAULT 0,
    missing_rows bigint NOT NULL DEFAULT 0,
    last_error text,
    last_error_at timestamptz,
    schema_lsn pg_lsn,            -- constraints wait until the stream is here; NULL until the schema is planned
    -- The commits that pgmi skip has named, since a queue may hold them after the position has passed.
    skipped_lsns pg_lsn[] NOT NULL DEFAULT '{}',
    -- For --ddl. A skipped statement is its transaction's commit LSN, a space and its number.
    ddl_statements bigint NOT NULL DEFAULT 0,
    skipped_statements text[] NOT NULL DEFAULT '{}',
    cutover text,                 -- its phase
    cutover_lsn pg_lsn,           -- the drain point, if it had no fence
    id uuid NOT NULL DEFAULT gen_random_uuid(),  -- by which the source knows whose slot it is
    checked_xid xid8,             -- table_state shows every rewrite by a source transaction before this
    schema_drift text[],          -- how the schemas differed when they were last compared
    known_indexes text[],         -- the source's valid indexes then, and those that DDL has made since
    due_refreshes jsonb NOT NULL DEFAULT '{}'    -- the materialized views to refresh, by their OIDs here
);

-- A table is known by its OID on the source, and tied to one table here.
CREATE TABLE pgmi.table_state (
    slot text,
    schema_name text NOT NULL,
    table_name text NOT NULL,
    state text NOT NULL,
    copy_lsn pg_lsn,              -- commits before this are part of the copy
    source jsonb NOT NULL,
    note text,                    -- which of its changes the user has given up, until it is repaired
    source_oid oid,               -- not generated, which from 18 on would fail under a publication of all tables
    is_published boolean NOT NULL DEFAULT true,
    target regclass,              -- NULL until the table's next run finds or creates it
    common_name jsonb,            -- the last name that both had; NULL means the source's name
    to_compare text,              -- the gap for which it is compared, or copied in place
    history jsonb,                -- the names that it and its columns have given up
    PRIMARY KEY (slot, source_oid)
);

-- Each script of --copy-schema makes one object.
CREATE TABLE pgmi.deferred_ddl (
    slot text,
    id int,
    stage text NOT NULL,
    source_oid oid,
    script text NOT NULL,
    object jsonb,                 -- its kind, schema, name and owner
    is_optional boolean NOT NULL DEFAULT false,  -- if it fails, that is only a warning
    -- pgmi runs these scripts, so a member of pg_write_all_data must not write one. It lacks this privilege.
    CONSTRAINT is_written_by_pgmi CHECK (has_table_privilege('pgmi.deferred_ddl', 'TRUNCATE')),
    PRIMARY KEY (slot, id)
);
CREATE INDEX ON pgmi.deferred_ddl (slot, source_oid);

CREATE TABLE pgmi.hold (
    slot text,
    pid int,
    lsn pg_lsn NOT NULL,
    is_seen boolean NOT NULL DEFAULT false,
    PRIMARY KEY (slot, pid)
);
