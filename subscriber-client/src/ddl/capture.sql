-- The functions that record DDL. A later release replaces them in place.
SET LOCAL client_min_messages = warning;

FINDING_STATEMENTS
HOLDING_EVENTS

CREATE OR REPLACE FUNCTION pgmi_ddl.write(event json, at_depth int DEFAULT 0) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    written tid;
BEGIN
    IF at_depth = 0 AND current_setting('pgmi_ddl.is_holding', true) = 'on' THEN
        -- pgmi knows an open transaction with DDL by this lock.
        LOCK pgmi_ddl.log IN ROW EXCLUSIVE MODE;
        INSERT INTO pgmi_ddl.held SELECT count(*), NULL, write.event, pgmi_ddl.count_changes() FROM pgmi_ddl.held;
    ELSE
        INSERT INTO pgmi_ddl.log VALUES (txid_current(), at_depth,
            convert_to(event::text, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END))
        RETURNING ctid INTO written;
        IF at_depth = 0 THEN
            DELETE FROM pgmi_ddl.log WHERE ctid = written;
        END IF;
    END IF;
    PERFORM setval('pgmi_ddl.last_change', (extract(epoch FROM clock_timestamp()) * 1e6)::int8);
END $$;

-- A temporary table's trigger or policy has no schema of its own.
CREATE OR REPLACE FUNCTION pgmi_ddl.is_left_out(kind text, schema text, identity text) RETURNS bool LANGUAGE sql STABLE
AS $$ SELECT coalesce(CASE
    -- pg_repack builds a copy of a table there, and swaps their files with no DDL.
    WHEN schema = 'repack' OR kind = 'trigger' AND starts_with(identity, 'repack_trigger on ')
        THEN EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_repack')
    WHEN kind = 'schema' THEN identity IN ('pgmi', 'pgmi_ddl')
    WHEN kind = 'trigger' AND starts_with(identity, 'pgmi_fence_') THEN true
    WHEN schema IS NOT NULL THEN schema ~ '^(pg_temp(_\d+)?|pgmi|pgmi_ddl)$'
    ELSE identity ~ '^([^" ]+|("[^"]*")+) on (pg_temp(_\d+)?|pgmi|pgmi_ddl)\.' END, false) $$;

-- The server drops such an object when the session ends, and fires no trigger then.
CREATE OR REPLACE FUNCTION pgmi_ddl.needs_temporary(catalog oid, id oid) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    RETURN pg_my_temp_schema() <> 0 AND EXISTS (
        WITH RECURSIVE needed (class, object) AS (
            SELECT catalog, id
            UNION
            SELECT d.* FROM needed, LATERAL (
                SELECT refclassid, refobjid FROM pg_depend WHERE classid = class AND objid = object AND objsubid = 0 AND deptype IN ('n', 'i') OFFSET 0) AS d
        )
        SELECT FROM needed WHERE class = 'pg_namespace'::regclass AND object = pg_my_temp_schema());
END $$;

DESCRIBING_OUTCOMES
CREATE OR REPLACE FUNCTION pgmi_ddl.describe_table(id oid, is_created bool, is_altered bool) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_build_object(
            'oid', c.oid::int8, 'name', json_build_object('schema', nspname, 'name', relname),
            'is_created', is_created, 'is_altered', is_altered, 'is_logged', relpersistence = 'p',
            'bound', pg_get_expr(relpartbound, c.oid),
            'options', CASE WHEN is_created THEN concat(
                (SELECT ' USING ' || quote_ident(amname) FROM pg_am WHERE oid = relam),
                (SELECT ' WITH (' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')'
                 FROM pg_options_to_table(reloptions))) END,
            -- Those that this transaction has added or changed.
            'columns', ARRAY(
                SELECT json_build_object(
                    'name', attname, 'type', format_type(atttypid, atttypmod), 'is_generated', attgenerated <> '',
                    'collation', (SELECT regcollation(attcollation)::text FROM pg_type WHERE oid = atttypid AND typcollation <> attcollation),
                    'old_rows_value', CASE WHEN NOT is_created THEN (OLD_ROWS_VALUE) END)
                FROM pg_attribute a
                WHERE (is_created OR is_altered) AND attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND age(a.xmin) <= 0
                ORDER BY attnum))
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = id AND relkind IN ('r', 'p'));
END $$;

-- What the names in a GRANT or a REVOKE stand for.
CREATE OR REPLACE FUNCTION pgmi_ddl.describe_grant(query text, path name[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    words name[] := pgmi_ddl.words_of(query);
    kind text := lower(substring(query, '(?i)\m(tables|sequences|functions|procedures|routines)\M.*\min\M'));
BEGIN
    RETURN json_build_object(
        'schemas', (SELECT coalesce(json_object_agg(relname, nspname), '{}') FROM (
            SELECT DISTINCT ON (relname) relname, nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relname = ANY (words) AND (nspname = ANY (path) OR n.oid = pg_my_temp_schema())
            ORDER BY relname, array_position(path, nspname) NULLS FIRST) AS found),
        'members', ARRAY(
            SELECT json_build_array(nspname, name) FROM pg_namespace n, LATERAL (
                SELECT format('%I.%I', nspname, relname) FROM pg_class WHERE relnamespace = n.oid
                    AND (kind = 'tables' AND relkind IN ('r', 'p', 'v', 'm', 'f') OR kind = 'sequences' AND relkind = 'S')
                UNION ALL
                SELECT oid::regprocedure::text FROM pg_proc WHERE pronamespace = n.oid
                    AND (kind = 'routines' OR kind = CASE prokind WHEN 'p' THEN 'procedures' ELSE 'functions' END)
            ) AS own (name) WHERE kind IS NOT NULL AND nspname = ANY (words)));
END $$;

-- What the statement that is ending has touched. NULL if that is nothing which is replicated.
CREATE OR REPLACE FUNCTION pgmi_ddl.describe_objects(tag text, query text, path name[], role name) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    command record;
    other oid;
    tables json[] := '{}';
    facts jsonb;
BEGIN
    FOR command IN
        SELECT DISTINCT ON (classid, objid) classid, objid, object_type, command_tag
        FROM pg_event_trigger_ddl_commands() WITH ORDINALITY
        WHERE NOT pgmi_ddl.is_left_out(object_type, schema_name, object_identity) AND NOT pgmi_ddl.needs_temporary(classid, objid)
        ORDER BY classid, objid, ordinality
    LOOP
        facts := coalesce(facts, '{}');
        other := NULL;
        CASE command.classid::regclass::text
        WHEN 'pg_class' THEN
            IF command.object_type = 'index' THEN
                SELECT indrelid INTO other FROM pg_index WHERE indexrelid = command.objid;
                facts := facts || jsonb_build_object('index', (SELECT relname FROM pg_class WHERE oid = command.objid));
            ELSIF command.command_tag = 'CREATE VIEW' THEN
                -- OR REPLACE leaves a view's row type as it is.
                facts := facts || jsonb_build_object('new_view', (
                    SELECT oid::regtype::text FROM pg_type WHERE typrelid = command.objid AND IS_RECENT));
            ELSE
                tables := tables || pgmi_ddl.describe_table(command.objid,
                    command.command_tag IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO'), tag LIKE 'ALTER %');
            END IF;
        WHEN 'pg_trigger' THEN SELECT tgrelid INTO other FROM pg_trigger WHERE oid = command.objid;
        WHEN 'pg_policy' THEN SELECT polrelid INTO other FROM pg_policy WHERE oid = command.objid;
        WHEN 'pg_rewrite' THEN SELECT ev_class INTO other FROM pg_rewrite WHERE oid = command.objid;
        WHEN 'pg_constraint' THEN SELECT conrelid INTO other FROM pg_constraint WHERE oid = command.objid;
        WHEN 'pg_statistic_ext' THEN SELECT stxrelid INTO other FROM pg_statistic_ext WHERE oid = command.objid;
        WHEN 'pg_extension' THEN
            facts := facts || (SELECT jsonb_build_object('extension', extname, 'version', extversion) FROM pg_extension WHERE oid = command.objid);
        ELSE NULL;
        END CASE;
        IF other IS NOT NULL AND tag NOT IN ('CREATE TABLE', 'ALTER TABLE') THEN
            tables := tables || pgmi_ddl.describe_table(other, false, false);
        END IF;
        -- ATTACH and DETACH name only the parent.
        IF tag = 'ALTER TABLE' AND command.object_type = 'table' THEN
            SELECT inhrelid INTO other FROM pg_inherits WHERE inhparent = command.objid AND IS_RECENT
                AND (SELECT relname FROM pg_class WHERE oid = inhrelid) = ANY (pgmi_ddl.words_of(query))
            ORDER BY age(xmin), cmin::text::int8 DESC LIMIT 1;
            IF FOUND THEN
                facts := facts || jsonb_build_object('last_attached', pgmi_ddl.describe_table(other, false, false),
                    'is_attached_empty', (SELECT relkind = 'r' AND pg_relation_size(oid) = 0 FROM pg_class WHERE oid = other));
            END IF;
        END IF;
    END LOOP;
    IF tag IN ('GRANT', 'REVOKE') THEN
        facts := facts || jsonb_build_object('granted', pgmi_ddl.describe_grant(query, path));
    ELSIF facts IS NOT NULL AND tag ~ '^(CREATE|SELECT|IMPORT|ALTER TABLE|ALTER EXTENSION)' THEN
        facts := facts || jsonb_build_object('default_privileges', ARRAY(DEFAULT_PRIVILEGES));
    END IF;
    -- Such a statement has a transaction to itself, and may leave a CHECK on the partition.
    IF tag = 'ALTER TABLE' AND length(query) < 10000 AND query ~* 'detach.*(concurrently|finalize)' THEN
        facts := facts || jsonb_build_object('checks', ARRAY(
            SELECT json_build_array(conrelid::regclass, conname, pg_get_constraintdef(oid)) FROM pg_constraint
            WHERE contype = 'c' AND conrelid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock')));
    END IF;
    IF facts IS NOT NULL THEN
        facts := facts || jsonb_build_object('outcome', pgmi_ddl.describe_outcome(tag, query,
            CASE WHEN query ~* '\mattach\M' THEN (facts->'last_attached'->>'oid')::oid END));
    END IF;
    -- A transaction that commits before this one may give a name another meaning.
    IF cardinality(path) > 1 THEN
        query := left(query, 8192);
        facts := facts || jsonb_build_object(
            'schema', (SELECT schema_name FROM pg_event_trigger_ddl_commands() LIMIT 1),
            'found_later', ARRAY(
                SELECT json_build_object('schema', path[place], 'name', relname) FROM (
                    SELECT relname, min(array_position(path, nspname)) AS place
                    FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                    WHERE relname = ANY (regexp_split_to_array(query || ' ' || lower(query), '\W+')::name[]) GROUP BY relname
                ) AS found WHERE place > 1));
    END IF;
    RETURN facts || jsonb_build_object('tables', ARRAY(SELECT t FROM unnest(tables) AS t WHERE t IS NOT NULL));
END $$;

-- The capture cannot see who ran the statement, or under which settings. The second of these functions runs as that
-- role right before it, and replaces whatever the role has put into the setting. It leaves all that it can to the first,
-- since the role may lack the right to call a built-in function.
CREATE OR REPLACE FUNCTION pgmi_ddl.store_session(role name, path name[]) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('pgmi_ddl.session', json_build_object('role', role, 'login', session_user, 'path', path,
        'is_superuser', (SELECT rolsuper FROM pg_roles WHERE rolname = role), 'settings', json_strip_nulls(json_build_object(SETTINGS)))::text, true);
END $$;

CREATE OR REPLACE FUNCTION pgmi_ddl.note_session() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgmi_ddl.store_session(current_user, pg_catalog.current_schemas(false));
EXCEPTION WHEN OTHERS THEN
    SET LOCAL pgmi_ddl.session = '';
END $$;

-- Any role can set pgmi_ddl.in_extension, .has_dropped and .is_holding. They only spare work: a wrong
-- value cannot put other words or another role into a row.
CREATE OR REPLACE FUNCTION pgmi_ddl.capture() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on SET quote_all_identifiers = off
SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres SET TimeZone = GMT SET extra_float_digits = 3 SET bytea_output = hex
SET array_nulls = on SET row_security = on SET jit = off SET enable_seqscan = off AS $$
DECLARE
    extensions int := 0;
    frames text;
    level int;
    session json;
    query text;
    facts jsonb;
BEGIN
    IF current_setting('pgmi_ddl.in_extension', true) = 'on' THEN
        SELECT count(*) INTO extensions FROM pgmi_ddl.log WHERE xid = txid_current();
    END IF;
    IF tg_event = 'ddl_command_start' THEN
        PERFORM pgmi_ddl.write('{"event": "extension_start"}', extensions + 1), set_config('pgmi_ddl.in_extension', 'on', true);
        RETURN;
    END IF;
    IF tg_event = 'ddl_command_end' AND tg_tag IN ('CREATE EXTENSION', 'ALTER EXTENSION') AND extensions > 0 THEN
        DELETE FROM pgmi_ddl.log WHERE xid = txid_current() AND depth = extensions;
        extensions := extensions - 1;
    END IF;
    IF extensions > 0 THEN
        RETURN;
    END IF;

    -- The first frame is this function's own. A statement that runs inside another has more of them.
    GET DIAGNOSTICS frames = PG_CONTEXT;
    frames := substr(frames, nullif(strpos(frames, E'\n'), 0) + 1);
    level := coalesce(length(frames), 0);
    IF tg_event = 'table_rewrite' THEN
        PERFORM pgmi_ddl.write(json_build_object(
            'event', 'rewrite', 'level', level, 'oid', c.oid::int8, 'name', json_build_object('schema', nspname, 'name', relname),
            'reason', pg_event_trigger_table_rewrite_reason(), 'is_empty', pg_relation_size(c.oid) = 0))
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid = pg_event_trigger_table_rewrite_oid() AND relkind = 'r' AND NOT pgmi_ddl.is_left_out('table', nspname, NULL);
        RETURN;
    END IF;
    IF tg_event = 'sql_drop' THEN
        PERFORM pgmi_ddl.await_publication(object_name) FROM pg_event_trigger_dropped_objects() WHERE object_type = 'publication';
        PERFORM pgmi_ddl.write(json_build_object('event', 'drop', 'level', level, 'is_complete', true, 'has_others', has_others, 'objects', objects)),
            set_config('pgmi_ddl.has_dropped', concat(current_setting('pgmi_ddl.has_dropped', true), '(', level, ')'), true)
        FROM (
            SELECT bool_or(is_left_out AND original) AS has_others, json_agg(json_build_object(
                'kind', object_type, 'oid', objid::int8, 'identity', object_identity, 'is_named', original,
                'schema', CASE object_type WHEN 'schema' THEN object_name ELSE schema_name END,
                'table', CASE WHEN object_type IN ('table', 'table column')
                    THEN json_build_object('schema', address_names[1], 'name', address_names[2]) END
            )) FILTER (WHERE NOT is_left_out AND (original OR object_type IN (GUARDED_KINDS))) AS objects
            FROM pg_event_trigger_dropped_objects(),
                LATERAL (SELECT is_temporary OR pgmi_ddl.is_left_out(object_type, schema_name, object_identity)) AS o (is_left_out)
        ) AS dropped WHERE objects IS NOT NULL;
        RETURN;
    END IF;

    -- It changes no definition, and fires triggers only from 17 on.
    IF tg_tag = 'REINDEX' THEN
        RETURN;
    END IF;
    -- An upgrade of this function is followed by the grants on pgmi's own objects.
    IF tg_tag IN ('GRANT', 'REVOKE') AND (SELECT xmin::text::int8 FROM pg_proc WHERE oid = 'pgmi_ddl.capture'::regproc) = mod(txid_current(), 4294967296) THEN
        RETURN;
    END IF;
    -- A fault here must stop pgmi, and not the application.
    BEGIN
        session := nullif(current_setting('pgmi_ddl.session', true), '')::json;
        query := pgmi_ddl.find_statement(tg_tag, frames, session->'settings'->>'standard_conforming_strings' IS DISTINCT FROM 'off');
        facts := pgmi_ddl.describe_objects(tg_tag, coalesce(query, ''), ARRAY(SELECT json_array_elements_text(session->'path')), session->>'role');
        IF session IS NULL AND facts IS NOT NULL THEN
            RAISE 'its role may not call current_schemas';
        END IF;
        IF tg_tag = 'ALTER PUBLICATION' AND query ~* '\mrename\s+to\M' THEN
            PERFORM pgmi_ddl.await_publication((parse_ident(regexp_replace(query, '^\s*alter\s+publication', '', 'i'), false))[1]);
        END IF;
    EXCEPTION WHEN OTHERS THEN
        facts := jsonb_build_object('failure', SQLERRM);
    END;
    IF facts IS NULL AND strpos(concat(current_setting('pgmi_ddl.has_dropped', true)), concat('(', level, ')')) = 0
        AND tg_tag NOT IN ('CREATE EXTENSION', 'ALTER EXTENSION', 'DROP OWNED')
    THEN
        RETURN;
    END IF;
    PERFORM pgmi_ddl.write(json_build_object(
        'event', 'statement', 'level', level, 'xid', txid_current(), 'tag', tg_tag, 'facts', facts,
        'session', coalesce(session, '{"role": "", "path": [], "settings": {}}'), 'is_nested', false, 'place', 1, 'text_id', '',
        -- pgmi does not run the text of these, which may have a password or values in it.
        'text', CASE WHEN tg_tag !~ 'SUBSCRIPTION|PUBLICATION|TABLE AS|SELECT INTO' THEN coalesce(query, '') ELSE '' END));
    PERFORM set_config('pgmi_ddl.has_dropped', replace(concat(current_setting('pgmi_ddl.has_dropped', true)), concat('(', level, ')'), ''), true);
    IF current_setting('pgmi_ddl.is_holding', true) = 'on' THEN
        PERFORM pgmi_ddl.release_events()
        WHERE NOT EXISTS (SELECT FROM pgmi_ddl.held WHERE awaited NOT IN (SELECT pubname FROM pg_publication));
    END IF;
END $$;

-- pgmi reads the frames of PG_CONTEXT in English.
DO $$
BEGIN
    ALTER FUNCTION pgmi_ddl.capture SET lc_messages = 'C';
EXCEPTION WHEN insufficient_privilege THEN
END $$;

DROP FUNCTION IF EXISTS pgmi_ddl.count_statement, pgmi_ddl.describe_objects(text, text, name[]);

-- A member of pg_write_all_data lacks this privilege. Row security would keep it out too, but would fail a pg_dump.
ALTER TABLE pgmi_ddl.log DISABLE ROW LEVEL SECURITY, DROP CONSTRAINT IF EXISTS is_written_by_pgmi,
    ADD CONSTRAINT is_written_by_pgmi CHECK (has_table_privilege('pgmi_ddl.log', 'TRUNCATE'));
DO $$
DECLARE
    statement text;
BEGIN
    -- Default privileges may have opened these to other roles.
    FOR statement IN
        SELECT DISTINCT format('REVOKE ALL ON SCHEMA pgmi_ddl FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA pgmi_ddl FROM %1$s; '
            'REVOKE ALL ON ALL SEQUENCES IN SCHEMA pgmi_ddl FROM %1$s; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pgmi_ddl FROM %1$s', role)
        FROM (SELECT 'PUBLIC' UNION SELECT grantee::regrole::text FROM pg_default_acl, aclexplode(nullif(defaclacl, '{}'))
              WHERE grantee NOT IN (0, (SELECT nspowner FROM pg_namespace WHERE nspname = 'pgmi_ddl'))) AS roles (role)
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
-- No row of these tables is ever committed, and anybody's pg_dump has to read them.
GRANT USAGE ON SCHEMA pgmi_ddl TO PUBLIC;
GRANT SELECT ON ALL TABLES IN SCHEMA pgmi_ddl TO PUBLIC;
GRANT SELECT ON ALL SEQUENCES IN SCHEMA pgmi_ddl TO PUBLIC;
GRANT EXECUTE ON FUNCTION pgmi_ddl.store_session TO PUBLIC;

COMMENT ON FUNCTION pgmi_ddl.capture IS VERSION;
