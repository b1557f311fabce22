-- Version 1 of the capture of DDL, as 0.2 installs it for the slot s.
BEGIN;
SET LOCAL search_path = ''; SET LOCAL standard_conforming_strings = on;
DO $install$ BEGIN IF (SELECT c.oid FROM pg_class c JOIN pg_proc p ON pronamespace = relnamespace AND proowner = relowner JOIN pg_event_trigger ON evtfoid = p.oid WHERE relname = 'log' AND evtname = '!pgmi_ddl_2_end') IS NULL THEN EXECUTE $capture$
-- Records each DDL statement as a row of pgmi_ddl.log, which reaches pgmi in its place among the other
-- rows. A row is deleted right after its insert, so the table stays empty.
CREATE SCHEMA pgmi_ddl;
COMMENT ON SCHEMA pgmi_ddl IS 'Captures DDL for pgmi run --ddl. pgmi drop removes it.';

-- A row whose depth is not 0 stays while an extension's script runs.
CREATE TABLE pgmi_ddl.log (xid int8, depth int, event bytea NOT NULL, PRIMARY KEY (xid, depth));
-- With no policy, this also keeps out pg_write_all_data.
ALTER TABLE pgmi_ddl.log ENABLE ROW LEVEL SECURITY;

-- After setval, currval is private to the session and outlives a rollback. Each pair holds a query
-- string's id, and how many of its statements have run. nextval would change the session's lastval().
CREATE SEQUENCE pgmi_ddl.top_text MINVALUE -9223372036854775808;
CREATE SEQUENCE pgmi_ddl.top_count;
CREATE SEQUENCE pgmi_ddl.nested_text MINVALUE -9223372036854775808;
CREATE SEQUENCE pgmi_ddl.nested_count;
-- It changes with each statement that is recorded.
CREATE SEQUENCE pgmi_ddl.last_change;

CREATE FUNCTION pgmi_ddl.count_statement(of_text regclass, counter regclass, id int8) RETURNS int8 LANGUAGE plpgsql AS $$
DECLARE
    place int8 := 1;
BEGIN
    BEGIN
        IF currval(of_text) = id THEN
            place := currval(counter) + 1;
        END IF;
    EXCEPTION WHEN object_not_in_prerequisite_state THEN
    END;
    PERFORM setval(of_text, id);
    RETURN setval(counter, place);
END $$;

CREATE FUNCTION pgmi_ddl.write(event json, at_depth int DEFAULT 0) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    written tid;
BEGIN
    INSERT INTO pgmi_ddl.log VALUES (pg_current_xact_id()::text::int8, at_depth,
        convert_to(event::text, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END))
    RETURNING ctid INTO written;
    IF at_depth = 0 THEN
        DELETE FROM pgmi_ddl.log WHERE ctid = written;
    END IF;
    PERFORM setval('pgmi_ddl.last_change', (extract(epoch FROM clock_timestamp()) * 1e6)::int8);
END $$;

-- A temporary table's trigger or policy has no schema of its own.
CREATE FUNCTION pgmi_ddl.is_left_out(kind text, schema text, identity text) RETURNS bool LANGUAGE sql IMMUTABLE
RETURN coalesce(CASE
    WHEN kind = 'schema' THEN identity IN ('pgmi', 'pgmi_ddl')
    WHEN kind = 'trigger' AND starts_with(identity, 'pgmi_fence_') THEN true
    WHEN schema IS NOT NULL THEN schema ~ '^(pg_temp(_\d+)?|pgmi|pgmi_ddl)$'
    ELSE identity ~ '^([^" ]+|("[^"]*")+) on (pg_temp(_\d+)?|pgmi|pgmi_ddl)\.' END, false);

CREATE FUNCTION pgmi_ddl.describe_table(id oid, is_created bool, is_altered bool) RETURNS json LANGUAGE plpgsql AS $$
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
                    'collation', (SELECT attcollation::regcollation::text FROM pg_type WHERE oid = atttypid AND typcollation <> attcollation),
                    'old_rows_value', CASE WHEN NOT is_created THEN (WITH RECURSIVE tree (oid) AS ( SELECT a.attrelid UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid) SELECT (attmissingval::text::text[])[1] FROM tree, LATERAL (SELECT * FROM pg_attribute WHERE attrelid = tree.oid AND attname = a.attname OFFSET 0) AS leaf WHERE leaf.atthasmissing LIMIT 1) END)
                FROM pg_attribute a
                WHERE (is_created OR is_altered) AND attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND age(a.xmin) <= 0
                ORDER BY attnum))
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = id AND relkind IN ('r', 'p'));
END $$;

-- What the statement that is ending has touched. NULL if that is nothing which is replicated.
CREATE FUNCTION pgmi_ddl.describe_objects(tag text, query text, path name[]) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    command record;
    other oid;
    tables json[] := '{}';
    facts jsonb;
BEGIN
    FOR command IN
        SELECT DISTINCT ON (classid, objid) classid, objid, object_type, command_tag
        FROM pg_event_trigger_ddl_commands() WITH ORDINALITY
        WHERE NOT pgmi_ddl.is_left_out(object_type, schema_name, object_identity) ORDER BY classid, objid, ordinality
    LOOP
        facts := coalesce(facts, '{}');
        other := NULL;
        CASE command.classid::regclass::text
        WHEN 'pg_class' THEN
            IF command.object_type = 'index' THEN
                SELECT indrelid INTO other FROM pg_index WHERE indexrelid = command.objid;
                facts := facts || jsonb_build_object('index', (SELECT relname FROM pg_class WHERE oid = command.objid));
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
        WHEN 'pg_type' THEN
            IF tag IN ('ALTER TYPE', 'ALTER DOMAIN') THEN
                facts := facts || jsonb_build_object('users_of_type', ARRAY(
                    SELECT DISTINCT objid::int8 FROM pg_type t JOIN pg_depend ON refclassid = t.tableoid AND refobjid IN (t.oid, typarray)
                    WHERE t.oid = command.objid AND classid = 'pg_class'::regclass));
            END IF;
        ELSE NULL;
        END CASE;
        IF other IS NOT NULL AND tag NOT IN ('CREATE TABLE', 'ALTER TABLE') THEN
            tables := tables || pgmi_ddl.describe_table(other, false, false);
        END IF;
        -- ATTACH and DETACH name only the parent.
        IF tag = 'ALTER TABLE' AND command.object_type = 'table' THEN
            SELECT inhrelid INTO other FROM pg_inherits WHERE inhparent = command.objid AND age(xmin) <= 0
            ORDER BY age(xmin), cmin::text::int8 DESC LIMIT 1;
            IF FOUND THEN
                facts := facts || jsonb_build_object('last_attached', pgmi_ddl.describe_table(other, false, false),
                    'is_attached_empty', (SELECT relkind = 'r' AND pg_relation_size(oid) = 0 FROM pg_class WHERE oid = other));
            END IF;
        END IF;
    END LOOP;
    -- Such a statement has a transaction to itself, and may leave a CHECK on the partition.
    IF tag = 'ALTER TABLE' AND length(query) < 10000 AND query ~* 'detach.*(concurrently|finalize)' THEN
        facts := facts || jsonb_build_object('checks', ARRAY(
            SELECT json_build_array(conrelid::regclass, conname, pg_get_constraintdef(oid)) FROM pg_constraint
            WHERE contype = 'c' AND conrelid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock')));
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

-- The next function cannot see who ran the statement, or under which settings. This one runs as that role
-- right before it, and replaces whatever the role has put into the setting. It has the role's
-- search_path, so it names the schema of all that it uses.
CREATE FUNCTION pgmi_ddl.note_session() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.set_config('pgmi_ddl.session', pg_catalog.json_build_object(
        'role', current_user, 'path', pg_catalog.current_schemas(false), 'settings', pg_catalog.json_build_object('TimeZone', pg_catalog.current_setting('TimeZone'), 'DateStyle', pg_catalog.current_setting('DateStyle'), 'IntervalStyle', pg_catalog.current_setting('IntervalStyle'), 'extra_float_digits', pg_catalog.current_setting('extra_float_digits'), 'bytea_output', pg_catalog.current_setting('bytea_output'), 'array_nulls', pg_catalog.current_setting('array_nulls'), 'xmloption', pg_catalog.current_setting('xmloption'), 'standard_conforming_strings', pg_catalog.current_setting('standard_conforming_strings'), 'transform_null_equals', pg_catalog.current_setting('transform_null_equals'), 'check_function_bodies', pg_catalog.current_setting('check_function_bodies'), 'default_table_access_method', pg_catalog.current_setting('default_table_access_method'), 'default_tablespace', pg_catalog.current_setting('default_tablespace'), 'default_toast_compression', pg_catalog.current_setting('default_toast_compression'))
    )::pg_catalog.text, true);
END $$;

-- Any role can set pgmi_ddl.in_extension, .has_dropped and .last_text. They only spare work: a wrong
-- value cannot put other words or another role into a row.
CREATE FUNCTION pgmi_ddl.capture() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on SET quote_all_identifiers = off
SET DateStyle = 'ISO, YMD' SET IntervalStyle = postgres SET TimeZone = UTC SET extra_float_digits = 3 SET bytea_output = hex
SET array_nulls = on SET row_security = on SET jit = off SET enable_seqscan = off AS $$
DECLARE
    extensions int := 0;
    frames text;
    is_nested bool;
    query text;
    text_id text;
    place int8;
    facts jsonb;
BEGIN
    IF current_setting('pgmi_ddl.in_extension', true) = 'on' THEN
        SELECT count(*) INTO extensions FROM pgmi_ddl.log WHERE xid = pg_current_xact_id()::text::int8;
    END IF;
    IF tg_event = 'ddl_command_start' THEN
        PERFORM pgmi_ddl.write('{"event": "extension_start"}', extensions + 1), set_config('pgmi_ddl.in_extension', 'on', true);
        RETURN;
    END IF;
    IF tg_event = 'ddl_command_end' AND tg_tag IN ('CREATE EXTENSION', 'ALTER EXTENSION') AND extensions > 0 THEN
        DELETE FROM pgmi_ddl.log WHERE xid = pg_current_xact_id()::text::int8 AND depth = extensions;
        extensions := extensions - 1;
    END IF;
    IF extensions > 0 THEN
        RETURN;
    END IF;

    IF tg_event = 'table_rewrite' THEN
        PERFORM pgmi_ddl.write(json_build_object(
            'event', 'rewrite', 'oid', c.oid::int8, 'name', json_build_object('schema', nspname, 'name', relname),
            'reason', pg_event_trigger_table_rewrite_reason(), 'is_empty', pg_relation_size(c.oid) = 0))
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid = pg_event_trigger_table_rewrite_oid() AND relkind = 'r' AND NOT pgmi_ddl.is_left_out('table', nspname, NULL);
        RETURN;
    END IF;
    IF tg_event = 'sql_drop' THEN
        PERFORM pgmi_ddl.write(json_build_object('event', 'drop', 'has_others', has_others, 'objects', objects)),
            set_config('pgmi_ddl.has_dropped', 'on', true)
        FROM (
            SELECT bool_or(is_left_out AND original) AS has_others, json_agg(json_build_object(
                'kind', object_type, 'oid', objid::int8, 'identity', object_identity, 'is_named', original,
                'table', CASE WHEN object_type IN ('table', 'table column')
                    THEN json_build_object('schema', address_names[1], 'name', address_names[2]) END
            )) FILTER (WHERE NOT is_left_out AND (original OR object_type IN ('table', 'table column'))) AS objects
            FROM pg_event_trigger_dropped_objects(),
                LATERAL (SELECT is_temporary OR pgmi_ddl.is_left_out(object_type, schema_name, object_identity)) AS o (is_left_out)
        ) AS dropped WHERE objects IS NOT NULL;
        RETURN;
    END IF;

    -- It changes no definition, and fires triggers only from 17 on.
    IF tg_tag = 'REINDEX' THEN
        RETURN;
    END IF;
    -- The first frame is this function's own.
    GET DIAGNOSTICS frames = PG_CONTEXT;
    is_nested := strpos(frames, E'\n') > 0;
    IF is_nested THEN
        query := substr(frames, strpos(frames, E'\n') + 1);
        text_id := encode(sha256(convert_to(query, getdatabaseencoding())), 'hex');
        place := pgmi_ddl.count_statement('pgmi_ddl.nested_text', 'pgmi_ddl.nested_count',
            hashtextextended(text_id || statement_timestamp(), 0));
    ELSE
        query := current_query();
        text_id := (extract(epoch FROM statement_timestamp()) * 1e6)::int8;
        place := pgmi_ddl.count_statement('pgmi_ddl.top_text', 'pgmi_ddl.top_count', text_id::int8);
    END IF;
    -- A fault here must stop pgmi, and not the application.
    BEGIN
        facts := pgmi_ddl.describe_objects(tg_tag, query,
            ARRAY(SELECT json_array_elements_text(current_setting('pgmi_ddl.session')::json->'path')));
    EXCEPTION WHEN OTHERS THEN
        facts := jsonb_build_object('failure', SQLERRM);
    END;
    IF facts IS NULL AND current_setting('pgmi_ddl.has_dropped', true) IS DISTINCT FROM 'on'
        AND tg_tag NOT IN ('CREATE EXTENSION', 'ALTER EXTENSION', 'DROP OWNED')
    THEN
        RETURN;
    END IF;
    PERFORM pgmi_ddl.write(json_build_object(
        'event', 'statement', 'xid', pg_current_xact_id()::text::int8, 'tag', tg_tag, 'facts', facts,
        'session', current_setting('pgmi_ddl.session')::json, 'is_nested', is_nested, 'place', place, 'text_id', text_id,
        'text', CASE WHEN current_setting('pgmi_ddl.last_text', true) IS DISTINCT FROM text_id THEN query END));
    PERFORM set_config('pgmi_ddl.last_text', text_id, true), set_config('pgmi_ddl.has_dropped', '', true);
END $$;

DO $$
DECLARE
    statement text;
BEGIN
    -- Default privileges may have opened these to other roles.
    FOR statement IN
        SELECT DISTINCT format('REVOKE ALL ON SCHEMA pgmi_ddl FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA pgmi_ddl FROM %1$s; '
            'REVOKE ALL ON ALL SEQUENCES IN SCHEMA pgmi_ddl FROM %1$s; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pgmi_ddl FROM %1$s', role)
        FROM (SELECT 'PUBLIC' UNION SELECT grantee::regrole::text FROM pg_default_acl, aclexplode(defaclacl)
              WHERE grantee NOT IN (0, (SELECT oid FROM pg_roles WHERE rolname = current_user))) AS roles (role)
    LOOP
        EXECUTE statement;
    END LOOP;
    -- pgmi reads the frames of PG_CONTEXT in English.
    BEGIN
        ALTER FUNCTION pgmi_ddl.capture SET lc_messages = 'C';
    EXCEPTION WHEN insufficient_privilege THEN
    END;
END $$;
GRANT USAGE ON SCHEMA pgmi_ddl TO PUBLIC;
GRANT SELECT ON pgmi_ddl.last_change TO PUBLIC;

-- Triggers fire in the order of their names. Only an extension's start is recorded, since writing at
-- that point would fail DROP INDEX CONCURRENTLY.
CREATE EVENT TRIGGER "!pgmi_ddl_1_session" ON ddl_command_end EXECUTE FUNCTION pgmi_ddl.note_session();
CREATE EVENT TRIGGER "!pgmi_ddl_2_end" ON ddl_command_end EXECUTE FUNCTION pgmi_ddl.capture();
CREATE EVENT TRIGGER "!pgmi_ddl_drop" ON sql_drop EXECUTE FUNCTION pgmi_ddl.capture();
CREATE EVENT TRIGGER "!pgmi_ddl_rewrite" ON table_rewrite EXECUTE FUNCTION pgmi_ddl.capture();
CREATE EVENT TRIGGER "!pgmi_ddl_start" ON ddl_command_start WHEN TAG IN ('CREATE EXTENSION', 'ALTER EXTENSION')
    EXECUTE FUNCTION pgmi_ddl.capture();
ALTER EVENT TRIGGER "!pgmi_ddl_1_session" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_2_end" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_drop" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_rewrite" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_start" ENABLE ALWAYS;
$capture$; END IF; END $install$;
CREATE PUBLICATION "pgmi_ddl_s" FOR TABLE pgmi_ddl.log WITH (publish = 'insert');
COMMIT;
