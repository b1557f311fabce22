-- Records each DDL statement as a row of pgmi_ddl.log, which reaches pgmi in its place among the other
-- rows. A row is deleted right after its insert, so the table stays empty.
CREATE SCHEMA pgmi_ddl;
COMMENT ON SCHEMA pgmi_ddl IS 'Captures DDL for pgmi run --ddl. pgmi drop removes it.';

-- A row whose depth is not 0 stays while an extension's script runs.
CREATE TABLE pgmi_ddl.log (xid int8, depth int, event bytea NOT NULL, PRIMARY KEY (xid, depth));


-- After setval, currval is private to the session and outlives a rollback. These two hold the id of the client's query
-- string, and where its next statement begins. nextval would change the session's lastval().
CREATE SEQUENCE pgmi_ddl.top_text MINVALUE -9223372036854775808;
CREATE SEQUENCE pgmi_ddl.top_count;
-- It changes with each statement that is recorded.
CREATE SEQUENCE pgmi_ddl.last_change;
