-- Switches the capture on. Triggers fire in the order of their names. Only an extension's start is recorded, since writing at
-- that point would fail DROP INDEX CONCURRENTLY.
CREATE EVENT TRIGGER "!pgmi_ddl_1_session" ON ddl_command_end EXECUTE PROCEDURE pgmi_ddl.note_session();
CREATE EVENT TRIGGER "!pgmi_ddl_2_end" ON ddl_command_end EXECUTE PROCEDURE pgmi_ddl.capture();
CREATE EVENT TRIGGER "!pgmi_ddl_drop" ON sql_drop EXECUTE PROCEDURE pgmi_ddl.capture();
CREATE EVENT TRIGGER "!pgmi_ddl_rewrite" ON table_rewrite EXECUTE PROCEDURE pgmi_ddl.capture();
CREATE EVENT TRIGGER "!pgmi_ddl_start" ON ddl_command_start WHEN TAG IN ('CREATE EXTENSION', 'ALTER EXTENSION')
    EXECUTE PROCEDURE pgmi_ddl.capture();
ALTER EVENT TRIGGER "!pgmi_ddl_1_session" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_2_end" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_drop" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_rewrite" ENABLE ALWAYS;
ALTER EVENT TRIGGER "!pgmi_ddl_start" ENABLE ALWAYS;
