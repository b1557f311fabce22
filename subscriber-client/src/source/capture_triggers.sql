-- Closes the capture's objects to other roles, and switches it on.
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
