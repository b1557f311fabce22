DECLARE
    fence oid := {function}::regprocedure;
    id oid;
BEGIN
    FOREACH id IN ARRAY ARRAY[{tables}]::oid[] LOOP
        BEGIN
            SET LOCAL synchronous_commit = off;
            -- Writers do not queue behind this lock, and autovacuum gives way to it.
            BEGIN
                SET LOCAL lock_timeout = '2s';
                EXECUTE format('LOCK ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', id::regclass);
            EXCEPTION WHEN insufficient_privilege THEN
            END;
            SET LOCAL lock_timeout = '100ms';
            -- In a restored database, the trigger has the name that it had in the dumped one.
            EXECUTE format({statement}, id::regclass, coalesce(
                (SELECT min(tgname::text) FROM pg_trigger WHERE tgrelid = id AND tgfoid = fence), {prefix} || fence), fence::regprocedure);
        -- A table that has been dropped prints as a number.
        EXCEPTION WHEN lock_not_available OR deadlock_detected OR insufficient_privilege OR undefined_table OR syntax_error THEN
        END;
        {commit}
    END LOOP;
END
