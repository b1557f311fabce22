-- The settings that a session starts with. $1 has the names of those that pgmi's session has changed since, and $2 those of custom
-- settings. $3 is an object with the values in the configuration files, or null if the role may not read those.
-- The statement was parsed under pgmi's search_path, and the resets end with it.
WITH of_database AS (
    SELECT lower(key) AS key, substr(setting, length(key) + 2) AS value
    FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) AS setting, split_part(setting, '=', 1) AS key
    WHERE datname = current_database() AND setrole = 0
), own AS MATERIALIZED (
    SELECT shown.* FROM (SELECT count(set_config(name, NULL, true)) AS resets FROM unnest($1::text[]) AS name) AS earlier, LATERAL (
        SELECT name, category, source, boot_val, current_setting(name) AS value FROM pg_settings
        WHERE resets >= 0 AND NOT ({is_of_host}) OFFSET 0) AS shown
), settings AS (
    SELECT name AS key, category, source IN ('configuration file', 'command line') AS is_chosen,
        CASE WHEN source NOT IN ('user', 'database user', 'client', 'session') THEN own.value ELSE coalesce(
            (SELECT value FROM of_database WHERE key = lower(name)), $3::jsonb->>lower(name),
            CASE WHEN $3::jsonb <> 'null' THEN boot_val END) END AS value
    FROM own
    UNION ALL
    SELECT name, NULL, true, coalesce(current_setting(name, true), '') FROM unnest($2::text[]) AS name
        WHERE name NOT IN (SELECT lower(name) FROM pg_settings)
)
SELECT key AS name, value, ({value_in_sql}) AS value_in_sql, category, is_chosen,
    lower(key) IN (SELECT key FROM of_database) AS is_of_database
FROM settings ORDER BY 1
