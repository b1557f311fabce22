-- Version 3 of a target's state, stopped in the middle of a copy.
CREATE SCHEMA pgmi;
CREATE TABLE pgmi.version (version int PRIMARY KEY);
INSERT INTO pgmi.version VALUES (3);

CREATE TABLE pgmi.subscription (
    slot text PRIMARY KEY,
    system_id text,
    timeline int NOT NULL,
    from_standby boolean NOT NULL,
    lsn pg_lsn NOT NULL,
    applied_lsn pg_lsn NOT NULL DEFAULT '0/0',
    source_time timestamptz,
    prepared text[] NOT NULL DEFAULT '{}',
    skip_lsn pg_lsn,
    settings jsonb NOT NULL,
    conflicts bigint NOT NULL DEFAULT 0,
    missing_rows bigint NOT NULL DEFAULT 0,
    last_error text,
    last_error_at timestamptz,
    schema_lsn pg_lsn,
    ddl_statements bigint NOT NULL DEFAULT 0,
    skipped_statements text[] NOT NULL DEFAULT '{}',
    skipped_lsns pg_lsn[] NOT NULL DEFAULT '{}',
    cutover text,
    cutover_lsn pg_lsn,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    checked_xid xid8,
    schema_drift text[],
    known_indexes text[],
    due_refreshes jsonb NOT NULL DEFAULT '{}'
);

CREATE TABLE pgmi.table_state (
    slot text,
    schema_name text,
    table_name text,
    state text NOT NULL,
    copy_lsn pg_lsn,
    source jsonb NOT NULL,
    note text,
    source_oid oid,
    is_published boolean NOT NULL DEFAULT true,
    target regclass,
    common_name jsonb,
    to_compare text,
    history jsonb,
    PRIMARY KEY (slot, source_oid)
);

CREATE TABLE pgmi.deferred_ddl (
    slot text,
    id int,
    stage text NOT NULL,
    source_oid oid,
    script text NOT NULL,
    object jsonb,
    is_optional boolean NOT NULL DEFAULT false,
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

CREATE TABLE pgmi.table_sync (
    slot text,
    source_oid oid,
    target regclass NOT NULL,
    snapshot_lsn pg_lsn NOT NULL,
    source jsonb NOT NULL,
    blocks jsonb NOT NULL,
    progress jsonb,
    PRIMARY KEY (slot, source_oid)
);

CREATE TABLE pgmi.copied_range (
    slot text,
    source_oid oid,
    relation oid,
    first_block bigint,
    end_block bigint NOT NULL,
    PRIMARY KEY (slot, source_oid, relation, first_block)
);

CREATE TABLE pgmi.queue (
    slot text,
    source_oid oid,
    lsn pg_lsn,
    part int,
    last_lsn pg_lsn NOT NULL,
    source_time timestamptz NOT NULL,
    begins_with_truncate boolean NOT NULL,
    frames bytea NOT NULL,
    PRIMARY KEY (slot, source_oid, lsn, part)
);

CREATE TABLE pgmi.row_count (
    slot text,
    target regclass,
    base bigint,
    net_inserts bigint NOT NULL,
    PRIMARY KEY (slot, target)
) WITH (fillfactor = 50);

CREATE UNLOGGED TABLE pgmi.activity (
    slot text PRIMARY KEY,
    pid int NOT NULL,
    reported_at timestamptz NOT NULL,
    report jsonb NOT NULL
);

-- The databases that pgmi migrate moves together. Only the database that --target named has the row.
CREATE TABLE pgmi.move (
    slot text PRIMARY KEY,
    outcome text,                 -- NULL while the source is the primary of them all
    settings jsonb NOT NULL
);

-- The large objects that pgmi has written.
CREATE TABLE pgmi.large_object (
    slot text,
    id oid,
    version bigint NOT NULL,      -- a digest that changes with each write on the source; 0 if it is not known
    PRIMARY KEY (slot, id)
);

INSERT INTO pgmi.row_count VALUES ('s', 't', 0, 1), ('s', 'half', 0, 1);
INSERT INTO pgmi.subscription VALUES (
    's', ':system_id', 1, false, ':lsn', ':lsn', '2026-01-01 00:00+00', '{}', NULL,
    '{"publications": ["pub"], "no_copy": false, "copy_schema": false, "on_conflict": "stop", "copy_jobs": 1}',
    3, 0, 'an old error', '2026-01-01 00:00+00'
);
INSERT INTO pgmi.table_state VALUES
    ('s', 'public', 't', 'ready', ':lsn',
     '{"oid": :t_oid, "memberships": [{"row": "table :t_membership", "attachments": "",
       "version": ":publication_xmin", "actions": "iudt", "is_filtered": false}], "actions": "iudt", "columns": null,
       "row_filter": "none", "column_list": null, "partitions": [],
       "storage": {"filenode": :t_oid, "toast_table": null, "tablespace": 0, "is_from_truncate": false}}',
     NULL, :t_oid, true, 't', NULL, 'rewritten'),
    ('s', 'public', 'half', 'copying', NULL,
     '{"oid": :half_oid, "memberships": [{"row": "table :half_membership", "attachments": "",
       "version": ":publication_xmin", "actions": "iudt", "is_filtered": false}], "actions": "iudt", "columns": null,
       "row_filter": "none", "column_list": null, "partitions": [],
       "storage": {"filenode": :half_oid, "toast_table": null, "tablespace": 0, "is_from_truncate": false}}',
     NULL, :half_oid, true, 'half', NULL, NULL);
INSERT INTO pgmi.deferred_ddl VALUES ('s', 0, 'table', :half_oid, 'CREATE INDEX half_id ON public.half (id);');
INSERT INTO pgmi.table_sync SELECT slot, source_oid, target, ':lsn', source,
    '[{"relation": :half_oid, "first": 0, "end": 2}]', '{"phase": "copying", "rows": 1}'
FROM pgmi.table_state WHERE table_name = 'half';
INSERT INTO pgmi.copied_range VALUES ('s', :half_oid, :half_oid, 0, 1);
