-- pgoutput looks its publications up at every row, and fails for good if one is missing. So from the moment that a transaction
-- drops or renames a publication which another subscriber reads, its events wait here, until that name is back or it commits.
CREATE UNLOGGED TABLE IF NOT EXISTS pgmi_ddl.held (place int, awaited text, event json, changes numeric,
    CONSTRAINT is_written_by_pgmi CHECK (has_table_privilege('pgmi_ddl.held', 'TRUNCATE')));

CREATE OR REPLACE FUNCTION pgmi_ddl.count_changes() RETURNS numeric LANGUAGE sql AS $$
SELECT (SELECT sum(pg_stat_get_xact_tuples_inserted(oid) + pg_stat_get_xact_tuples_updated(oid) + pg_stat_get_xact_tuples_deleted(oid))
    FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p') $$;

CREATE OR REPLACE FUNCTION pgmi_ddl.await_publication(publication text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (OTHER_READERS) THEN
        PERFORM set_config('pgmi_ddl.is_holding', 'on', true);
        INSERT INTO pgmi_ddl.held (awaited) VALUES (publication);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgmi_ddl.release_events() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now numeric := pgmi_ddl.count_changes();
    own record;
BEGIN
    PERFORM set_config('pgmi_ddl.is_holding', '', true);
    FOR own IN WITH released AS (DELETE FROM pgmi_ddl.held RETURNING *) SELECT * FROM released WHERE event IS NOT NULL ORDER BY place LOOP
        PERFORM pgmi_ddl.write(CASE WHEN own.changes = now THEN own.event ELSE (own.event::jsonb || jsonb_build_object('facts', jsonb_build_object(
            'failure', 'rows changed after it, while the publication of another subscriber was missing')))::json END);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgmi_ddl.release_at_commit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pgmi_ddl.held) THEN
        PERFORM pgmi_ddl.release_events();
    END IF;
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS release ON pgmi_ddl.held;
CREATE CONSTRAINT TRIGGER release AFTER INSERT ON pgmi_ddl.held DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE PROCEDURE pgmi_ddl.release_at_commit();
ALTER TABLE pgmi_ddl.held ENABLE ALWAYS TRIGGER release;
