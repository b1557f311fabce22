-- The roles that the database's catalog names by the kinds of dependency in $1, those in $2, and all their members.
-- Unless $3 asks for all, no other role is read, since one that was made from another database may have a name in another encoding.
WITH RECURSIVE db AS (
    SELECT oid FROM pg_database WHERE datname = current_database()
), named (oid) AS (
    SELECT refobjid FROM pg_shdepend, db
    WHERE refclassid = 'pg_authid'::regclass AND deptype::text = ANY ($1::text[])
        AND (dbid = db.oid OR classid = 'pg_database'::regclass AND objid = db.oid)
        -- These two do not move.
        AND classid NOT IN ('pg_publication'::regclass, 'pg_subscription'::regclass)
    UNION SELECT setrole FROM pg_db_role_setting, db WHERE setdatabase = db.oid
    UNION SELECT oid FROM pg_roles WHERE rolname IN ('pg_read_all_data', 'pg_write_all_data') AND 'a' = ANY ($1::text[])
), memberships AS (
    -- Before 16, a membership has no options but this first one. From 16 on, there is a row for each grantor.
    SELECT member, roleid, bool_or(admin_option) AS admin,
        bool_or(coalesce((to_jsonb(m)->>'inherit_option')::bool, rolinherit)) AS inherit,
        bool_or(coalesce((to_jsonb(m)->>'set_option')::bool, true)) AS set
    FROM pg_auth_members m JOIN pg_roles r ON r.oid = member GROUP BY 1, 2
), chosen (oid) AS (
    SELECT oid FROM pg_roles WHERE oid IN (SELECT oid FROM named) OR rolname = ANY ($2::text[]) OR $3
    UNION SELECT member FROM pg_auth_members JOIN chosen ON chosen.oid = roleid
), groups AS (
    -- Whoever creates a role gets a membership with neither option, which gives none of its rights.
    SELECT member, json_object_agg(pg_get_userbyid(roleid), json_build_object('admin', admin, 'inherit', inherit, 'set', set)) AS member_of
        FROM memberships WHERE (inherit OR set) AND (roleid IN (SELECT oid FROM chosen) OR roleid < 16384) GROUP BY 1
)
SELECT r.oid::int8, rolname AS name, shobj_description(r.oid, 'pg_authid') AS comment, coalesce(({parameters}), '{{}}') AS parameters, r.oid IN (SELECT oid FROM named) AS is_named, r.oid = 10 AS is_bootstrap, rolname = session_user AS is_own,
    array_remove(ARRAY[CASE WHEN rolcanlogin THEN 'LOGIN' END, CASE WHEN rolsuper THEN 'SUPERUSER' END,
        CASE WHEN rolinherit THEN 'INHERIT' END, CASE WHEN rolcreatedb THEN 'CREATEDB' END, CASE WHEN rolcreaterole THEN 'CREATEROLE' END,
        CASE WHEN rolreplication THEN 'REPLICATION' END, CASE WHEN rolbypassrls THEN 'BYPASSRLS' END], NULL) AS attributes,
    nullif(rolconnlimit, -1) AS connection_limit, nullif(rolvaliduntil, 'infinity')::text AS valid_until,
    coalesce((
        SELECT json_object_agg(lower(key), ({value_in_sql}))
        FROM unnest(rolconfig) AS setting, split_part(setting, '=', 1) AS key, substr(setting, length(key) + 2) AS value), '{{}}') AS settings,
    coalesce(member_of, '{{}}') AS member_of, {password} AS password
FROM pg_roles r JOIN chosen USING (oid) LEFT JOIN groups ON member = r.oid
