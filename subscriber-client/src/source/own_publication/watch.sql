-- The body of the event triggers' function. A fault here must not fail the application's DDL.
DECLARE
    locked oid[];
    frames text;
    found_table record;
    statement text;
BEGIN
    -- This keeps the function's own statements from calling it again.
    IF current_setting('pgmi.is_mending', true) = 'on' THEN
        RETURN;
    END IF;
    PERFORM set_config('pgmi.is_mending', 'on', true);
    IF tg_event = 'ddl_command_start' THEN
        -- A table that a publication lists cannot become unlogged, and an identity that the user sets is no longer pgmi's
        -- to restore. This event names no table, so the statement's text has to.
        GET DIAGNOSTICS frames = PG_CONTEXT;
        FOR found_table IN
            SELECT c.oid::regclass AS name, bool_or(hit[2] ~* '^set') AS leaves
            FROM unnest(string_to_array(concat(current_query(), ';', frames), ';')) AS part,
                regexp_matches(part, '\malter\s+table\s+(?:if\s+exists\s+)?(?:only\s+)?((?:"[^"]*"|[^\s";])+)\s.*\m(set\s+unlogged|replica\s+identity)\M', 'i') AS hit,
                parse_ident(hit[1], false) AS words, pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relname = words[cardinality(words)]::name AND nspname = coalesce(words[cardinality(words) - 1]::name, nspname)
                AND pg_has_role(session_user, relowner, 'MEMBER') GROUP BY 1
        LOOP
            FOR statement IN
                SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, found_table.name) FROM pg_publication_rel
                JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = found_table.name AND pubname = {name} AND found_table.leaves
                UNION ALL
                SELECT concat(CASE WHEN found_table.leaves THEN format('ALTER TABLE %s REPLICA IDENTITY %s; ', found_table.name, former) END,
                    format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, found_table.name))
                FROM ({given_full}) AS given WHERE id = found_table.name
            LOOP
                EXECUTE statement;
            END LOOP;
        END LOOP;
    ELSE
        locked := ARRAY(SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode IN ('AccessExclusiveLock', 'ShareUpdateExclusiveLock'));
        FOR found_table IN SELECT oid::oid::regclass AS name FROM ({unlisted}) AS unlisted WHERE can_be_added LOOP
            EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', {name}, found_table.name);
        END LOOP;
        {mend};
    END IF;
    PERFORM set_config('pgmi.is_mending', '', true);
EXCEPTION WHEN OTHERS THEN
    RAISE LOG 'pgmi has not brought its publication up to date: %', SQLERRM;
END
