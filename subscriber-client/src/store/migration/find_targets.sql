-- Version 1 knew a target table only by its name, which the source's table may have changed since. If the target has
-- tables of both names, the rows may be in either. The one of the present name is then copied if it is empty, and
-- compared if it is not.
DECLARE
    own record;
    is_empty bool;
BEGIN
    FOR own IN
        SELECT t.ctid, (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relkind IN ('r', 'p') AND ARRAY[nspname::text, relname::text] = parse_ident(pair->>1)) AS present,
            (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relkind IN ('r', 'p') AND (nspname, relname) = (schema_name::name, table_name::name)) AS former
        FROM pgmi.table_state t JOIN jsonb_array_elements(current_setting('pgmi.names')::jsonb) AS pair ON source_oid = (pair->>0)::oid
        WHERE slot = current_setting('pgmi.slot') AND target IS NULL AND state <> 'new'
            AND slot NOT IN (SELECT slot FROM pgmi.subscription WHERE settings ? 'map')
    LOOP
        IF own.present <> own.former THEN
            EXECUTE format('SELECT NOT EXISTS (SELECT FROM %s)', own.present::regclass) INTO is_empty;
            UPDATE pgmi.table_state SET target = own.present,
                state = CASE WHEN (is_empty OR state <> 'ready') AND copy_lsn IS NOT NULL THEN 'new' ELSE state END, to_compare = 'renamed_unseen'
            WHERE ctid = own.ctid;
        ELSE
            UPDATE pgmi.table_state SET target = coalesce(own.present, own.former) WHERE ctid = own.ctid;
        END IF;
    END LOOP;
END
