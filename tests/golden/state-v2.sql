-- Version 2 of a target's state, stopped in the middle of a copy.
CREATE SCHEMA pgmi;
CREATE TABLE pgmi.version (version int PRIMARY KEY);
INSERT INTO pgmi.version VALUES (2);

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
    last_error_at timestamptz
);

CREATE TABLE pgmi.table_state (
    slot text,
    schema_name text,
    table_name text,
    state text NOT NULL,
    copy_lsn pg_lsn,
    source jsonb NOT NULL,
    note text,
    source_oid oid GENERATED ALWAYS AS ((source->>'oid')::oid) STORED,
    is_published boolean NOT NULL DEFAULT true,
    target regclass,
    common_name jsonb,
    to_compare text,
    PRIMARY KEY (slot, source_oid)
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

INSERT INTO pgmi.subscription VALUES (
    's', ':system_id', 1, false, ':lsn', ':lsn', '2026-01-01 00:00+00', '{}', NULL,
    '{"publications": ["pub"], "no_copy": false, "copy_schema": false, "on_conflict": "stop", "copy_jobs": 1}',
    3, 0, 'an old error', '2026-01-01 00:00+00'
);
INSERT INTO pgmi.table_state VALUES
    ('s', 'public', 't', 'ready', ':lsn',
     '{"oid": :t_oid, "memberships": [{"row": "table :t_membership", "attachments": ""}], "actions": "iudt",
       "row_filter": "none", "column_list": null, "partitions": [],
       "storage": {"filenode": :t_oid, "toast_table": null, "tablespace": 0, "is_from_truncate": false}}',
     NULL, DEFAULT, true, 't', NULL, 'rewritten'),
    ('s', 'public', 'half', 'copying', NULL,
     '{"oid": :half_oid, "memberships": [{"row": "table 1", "attachments": ""}], "actions": "iudt",
       "row_filter": "none", "column_list": null, "partitions": [],
       "storage": {"filenode": :half_oid, "toast_table": null, "tablespace": 0, "is_from_truncate": false}}',
     NULL, DEFAULT, true, 'half', NULL, NULL);
INSERT INTO pgmi.deferred_ddl VALUES ('s', 0, 'table', :half_oid, 'CREATE INDEX half_id ON public.half (id);');
