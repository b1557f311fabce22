CREATE TABLE pgmi.version (version int PRIMARY KEY);
INSERT INTO pgmi.version VALUES (1);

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
    last_error_at timestamptz
);

CREATE TABLE pgmi.table_state (
    slot text,
    schema_name text,
    table_name text,
    state text NOT NULL,
    copy_lsn pg_lsn,              -- commits before this are part of the copy
    source jsonb NOT NULL,
    note text,
    PRIMARY KEY (slot, schema_name, table_name)
);

CREATE TABLE pgmi.deferred_ddl (
    slot text,
    id int,
    stage text NOT NULL,
    source_oid oid,
    script text NOT NULL,
    PRIMARY KEY (slot, id)
);

CREATE TABLE pgmi.hold (
    slot text,
    pid int,
    lsn pg_lsn NOT NULL,
    is_seen boolean NOT NULL DEFAULT false,
    PRIMARY KEY (slot, pid)
);
