CREATE OR REPLACE FUNCTION pgmi_ddl.words_of(query text) RETURNS name[] LANGUAGE sql IMMUTABLE AS $$
SELECT ARRAY(
    SELECT DISTINCT coalesce(replace(hit[1], '""', '"'), translate(hit[2], 'ABCDEFGHIJKLMNOPQRSTUVWXYZ', 'abcdefghijklmnopqrstuvwxyz'))::name
    FROM regexp_matches(query, '"((?:[^"]|"")+)"|([^\s,.()";=+*/<>|:-]+)', 'g') AS hit) $$;

-- It takes what the queries for facts take, and the one topic that is wanted, if not all are.
CREATE OR REPLACE FUNCTION pgmi_ddl.read_facts(jsonb, text) RETURNS jsonb LANGUAGE plpgsql AS $read$
DECLARE
    facts jsonb := '[]';
BEGIN
READING_FACTS
    RETURN facts;
END $read$;

-- The objects that the statement has touched, or whose parts it has. The flag says that it has created the object.
CREATE OR REPLACE FUNCTION pgmi_ddl.touched_objects(tag text, query text, attached oid)
RETURNS TABLE (of_catalog oid, id oid, is_new bool) LANGUAGE plpgsql AS $$
DECLARE
    words name[];
BEGIN
    IF tag NOT IN ('GRANT', 'REVOKE') THEN
        RETURN QUERY
        SELECT coalesce(whole.catalog, classid), coalesce(whole.oid, objid), whole.oid IS NULL AND command_tag ~ '^(CREATE|SELECT) '
        FROM pg_event_trigger_ddl_commands() LEFT JOIN LATERAL (
            SELECT 'pg_class'::regclass::oid, indrelid FROM pg_index WHERE classid = 'pg_class'::regclass AND indexrelid = objid
            UNION ALL SELECT 'pg_class'::regclass, tgrelid FROM pg_trigger WHERE classid = tableoid AND oid = objid
            UNION ALL SELECT 'pg_class'::regclass, polrelid FROM pg_policy WHERE classid = tableoid AND oid = objid
            UNION ALL SELECT 'pg_class'::regclass, ev_class FROM pg_rewrite WHERE classid = tableoid AND oid = objid
            UNION ALL SELECT 'pg_class'::regclass, stxrelid FROM pg_statistic_ext WHERE classid = tableoid AND oid = objid
            UNION ALL SELECT CASE conrelid WHEN 0 THEN 'pg_type' ELSE 'pg_class' END::regclass, greatest(conrelid, contypid) FROM pg_constraint
                WHERE classid = tableoid AND oid = objid
            UNION ALL SELECT 'pg_type'::regclass, reltype FROM pg_class WHERE classid = tableoid AND oid = objid AND relkind = 'c'
        ) AS whole (catalog, oid) ON true
        WHERE classid <> 'pg_extension'::regclass AND NOT in_extension
            -- The sequence of an identity column is described with its table.
            AND NOT (object_type = 'sequence' AND EXISTS (
                SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid = pg_event_trigger_ddl_commands.objid AND deptype = 'i'))
        UNION ALL
        SELECT 'pg_class'::regclass, attached, false WHERE attached IS NOT NULL;
        RETURN;
    END IF;
    -- Its event names no object, but it has rewritten the row of each.
    words := pgmi_ddl.words_of(query);
    RETURN QUERY
    SELECT catalog, o.oid, false FROM (ALL_OBJECTS) AS o WHERE name = ANY (words) AND (IS_RECENT
        OR catalog = 'pg_class'::regclass AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = o.oid AND attacl IS NOT NULL AND IS_RECENT OFFSET 0));
    IF words @> '{all, in, schema}' THEN
        RETURN QUERY
        SELECT catalog, o.oid, false FROM (ALL_OBJECTS) AS o WHERE catalog IN ('pg_class'::regclass, 'pg_proc'::regclass)
            AND namespace = ANY (ARRAY(SELECT oid FROM pg_namespace WHERE nspname = ANY (words))) AND IS_RECENT;
    END IF;
END $$;

-- The settings with a dot in their name that the statement reads, by itself or through functions. The server cannot list those.
CREATE OR REPLACE FUNCTION pgmi_ddl.custom_settings(query text) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        WITH RECURSIVE code (body) AS (
            SELECT query COLLATE "C"
            UNION
            SELECT called FROM code, unnest(pgmi_ddl.words_of(body)) AS word, LATERAL (
                SELECT coalesce(pg_get_function_sqlbody(oid), prosrc) FROM pg_proc WHERE proname = word AND oid >= 16384 OFFSET 0) AS f (called)
        ), custom AS MATERIALIZED (
            SELECT DISTINCT lower(hit[1]) AS key FROM code, regexp_matches(body, 'current_setting\s*\(\s*''+(\w+(?:\.\w+)+)''', 'gi') AS hit
            WHERE NOT EXISTS (SELECT FROM pg_settings WHERE lower(name) = lower(hit[1]))
        )
        SELECT jsonb_object_agg(key, value) FROM custom, current_setting(key, true) AS value WHERE value IS NOT NULL);
END $$;

-- What the target has to have after the statement, and what it may need to get there.
CREATE OR REPLACE FUNCTION pgmi_ddl.describe_outcome(tag text, query text, attached oid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET lc_monetary = 'C' SET lock_timeout = '50ms' AS $$
DECLARE
    topic text := CASE WHEN tag IN ('GRANT', 'REVOKE') THEN 'access' WHEN tag IN ('COMMENT', 'SECURITY LABEL') THEN 'comments' END;
    outcome jsonb;
    chosen jsonb;
    sequence regclass;
    last int8;
BEGIN
    WITH touched AS MATERIALIZED (
        SELECT of_catalog::regclass AS catalog, id, is_new, o.name, identity, (SELECT nspname FROM pg_namespace WHERE oid = namespace) AS in_schema
        FROM (SELECT of_catalog, id, bool_or(is_new) AS is_new FROM pgmi_ddl.touched_objects(tag, query, attached) GROUP BY 1, 2) AS t,
            LATERAL (SELECT name, namespace FROM (ALL_OBJECTS) AS o WHERE catalog = of_catalog AND oid = id OFFSET 0) AS o,
            pg_identify_object(of_catalog, id, 0)
        WHERE NOT pgmi_ddl.is_left_out(type, schema, identity)
    )
    SELECT jsonb_build_object('topic', topic, 'are_new', coalesce(bool_and(is_new), false), 'objects',
            coalesce(jsonb_agg(jsonb_build_object('catalog', catalog, 'name', name, 'identity', identity, 'schema', in_schema)), '[]')),
        (SELECT jsonb_object_agg(catalog, oids) FROM (SELECT catalog, array_agg(id)::text AS oids FROM touched GROUP BY 1) AS by_catalog)
    INTO outcome, chosen FROM touched;
    IF chosen IS NULL OR tag = 'REFRESH MATERIALIZED VIEW' THEN
        RETURN outcome;
    END IF;
    -- Printing a definition locks the tables that it reads. The statement did not need those locks, so it neither waits for them nor keeps them.
    BEGIN
        outcome := outcome || jsonb_build_object('facts', pgmi_ddl.read_facts(chosen, topic));
        IF tag IN ('ALTER SEQUENCE', 'ALTER TABLE') AND query ~* '\m(minvalue|maxvalue|as|type)\M' THEN
            FOR sequence IN SELECT objid FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'ALTER SEQUENCE' AND has_table_privilege(objid, 'SELECT') LOOP
                EXECUTE format('SELECT last_value FROM %s', sequence) INTO last;
                outcome := outcome || jsonb_build_object('positions', coalesce(outcome->'positions', '[]') || jsonb_build_array(jsonb_build_array(sequence, last)));
            END LOOP;
        END IF;
        IF tag = 'ALTER TABLE' AND query ~* '\m(default|using|check)\M.*\(' THEN
            outcome := outcome || jsonb_strip_nulls(jsonb_build_object('settings', pgmi_ddl.custom_settings(query)));
            IF query ~* 'pg_temp' THEN
                outcome := outcome || jsonb_strip_nulls(jsonb_build_object('temporary', (
                    SELECT pgmi_ddl.read_facts(jsonb_object_agg(catalog, oids), NULL) FROM (
                        SELECT classid::regclass AS catalog, array_agg(objid)::text AS oids FROM pg_depend
                        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema() GROUP BY 1) AS by_catalog)));
            END IF;
        END IF;
        RAISE no_data_found;
    EXCEPTION WHEN no_data_found OR lock_not_available OR deadlock_detected THEN
    END;
    RETURN outcome;
END $$;
