BEGIN
    IF pg_catalog.to_regclass('pg_temp.pgmi_outcome') IS NOT NULL THEN
        RETURN;
    END IF;
    -- Nothing else outlasts a restricted operation. It holds a count of rows, -1 for a wrong count, or -2 if nothing ran.
    CREATE TEMPORARY SEQUENCE pgmi_outcome MINVALUE -2;

    -- A server may keep the functions on settings from ordinary roles.
    CREATE FUNCTION pg_temp.pgmi_calls() RETURNS pg_catalog.text[] LANGUAGE plpgsql SECURITY DEFINER AS $$
    BEGIN
        PERFORM pg_catalog.set_config('search_path', pg_catalog.current_setting('pgmi.path'), true);
        RETURN ARRAY(SELECT pg_catalog.current_setting(pg_catalog.concat('pgmi.call_', n))
            FROM pg_catalog.generate_series(1, pg_catalog.current_setting('pgmi.calls')::pg_catalog.int4) AS n);
    END $$;

-- Each call is the count of rows that it must have, if any, a colon, and its statement. A dash in place of the
    -- count marks one that only goes with the others, and runs even after a wrong count.
    CREATE FUNCTION pg_temp.pgmi_restricted() RETURNS pg_catalog.bool LANGUAGE plpgsql AS $$
    DECLARE
        call pg_catalog.text;
        expected pg_catalog.text;
        count pg_catalog.int8 := 0;
    BEGIN
        FOREACH call IN ARRAY pg_temp.pgmi_calls() LOOP
            expected := pg_catalog.split_part(call, ':', 1);
            CONTINUE WHEN count < 0 AND expected <> '-';
            EXECUTE pg_catalog.substr(call, pg_catalog.length(expected) + 2);
            CONTINUE WHEN expected = '-';
            GET DIAGNOSTICS count = ROW_COUNT;
            IF expected NOT IN ('', count::pg_catalog.text) THEN
                count := -1;
            END IF;
        END LOOP;
        RETURN pg_catalog.setval('pg_temp.pgmi_outcome', count) IS NULL;
    END $$;

    -- An index takes only a function that claims to be immutable.
    CREATE FUNCTION pg_temp.pgmi_predicate(pg_catalog.int4) RETURNS pg_catalog.bool LANGUAGE plpgsql IMMUTABLE
    AS 'BEGIN RETURN pg_temp.pgmi_restricted(); END';

    CREATE FUNCTION pg_temp.pgmi_run_as(role pg_catalog.oid, calls pg_catalog.int4, path pg_catalog.text) RETURNS pg_catalog.int8
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        entrance text := 'pg_temp.pgmi_as_' || role;
        objects int8;
    BEGIN
        PERFORM set_config('pgmi.path', path, true);
        IF to_regclass(entrance) IS NULL THEN
            PERFORM set_config('pgmi.calls', '0', true);
            EXECUTE format('CREATE TABLE %1$s USING heap AS SELECT 1 AS n; ALTER TABLE %1$s ALTER n SET STATISTICS 0; '
                'CREATE INDEX ON %1$s (n) WHERE pg_temp.pgmi_predicate(n); ALTER TABLE %1$s OWNER TO %2$s', entrance, role::regrole);
        END IF;
        objects := count(*) FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema();
        PERFORM set_config('pgmi.calls', calls::text, true), setval('pg_temp.pgmi_outcome', -2);
        EXECUTE 'ANALYZE ' || entrance;
        -- The server refuses a temporary table there, but not a temporary type, which would hide a built-in one from pgmi.
        IF objects <> count(*) FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema() THEN
            RAISE insufficient_privilege USING MESSAGE = format('code of role %s has created a temporary object', role::regrole);
        END IF;
        IF currval('pg_temp.pgmi_outcome') = -2 THEN
            RAISE insufficient_privilege USING MESSAGE = format('cannot run a statement as role %s', role::regrole);
        END IF;
        -- The next role must not read these.
        PERFORM set_config('pgmi.call_' || n, '', true) FROM generate_series(1, calls) AS n;
        RETURN currval('pg_temp.pgmi_outcome');
    END $$;

    GRANT UPDATE ON pg_temp.pgmi_outcome TO PUBLIC;
    GRANT EXECUTE ON FUNCTION pg_temp.pgmi_calls, pg_temp.pgmi_restricted, pg_temp.pgmi_predicate TO PUBLIC;
END
