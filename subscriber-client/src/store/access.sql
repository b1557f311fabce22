-- The statements that bring the access to the tables in $1 up to date.
WITH queue AS (
    SELECT *, EXISTS (SELECT FROM aclexplode(relacl) WHERE grantee = 'pg_database_owner'::regrole) AS is_shared,
        EXISTS (SELECT FROM aclexplode(relacl) WHERE grantee NOT IN (relowner, 'pg_database_owner'::regrole)) AS has_other_users
    FROM pg_class WHERE oid = 'pgmi.queue'::regclass AND pg_has_role(relowner, 'USAGE')
), owner AS (
    SELECT r.* FROM pg_roles r JOIN pg_database ON datdba = r.oid WHERE datname = current_database()
), others AS (
    SELECT coalesce(bool_or(relrowsecurity), false) AS have_row_security,
        coalesce(bool_and(has_table_privilege(owner.oid, c.oid, 'SELECT') AND (NOT relrowsecurity OR rolbypassrls
            OR NOT relforcerowsecurity AND pg_has_role(owner.oid, relowner, 'USAGE'))), true) AS are_readable
    FROM pg_class c, owner
    WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't' AND relnamespace <> 'pgmi'::regnamespace
), wanted AS (
    SELECT queue.*, have_row_security, are_readable AND NOT pg_has_role(owner.oid, relowner, 'USAGE') AS should_be_shared
    FROM queue, owner, others
)
SELECT format(CASE WHEN should_be_shared
    THEN 'GRANT USAGE ON SCHEMA pgmi TO pg_database_owner; GRANT SELECT ON %s TO pg_database_owner;'
    ELSE 'REVOKE ALL ON %s FROM pg_database_owner;' END, $1::text)
FROM wanted WHERE should_be_shared <> is_shared
UNION ALL
-- A member of pg_read_all_data must not find in the queue what row security hides from it in a table.
SELECT format('ALTER TABLE pgmi.queue %s ROW LEVEL SECURITY;', CASE WHEN relrowsecurity THEN 'DISABLE' ELSE 'ENABLE' END)
FROM wanted WHERE relrowsecurity <> (have_row_security AND NOT should_be_shared AND NOT has_other_users)
