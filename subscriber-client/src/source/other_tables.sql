-- The user's tables that are not in $1. $2 and $3 name pgmi's state tables. An extension's table counts only if the
-- extension keeps the user's rows in it. A standby cannot tell whether an unlogged table has rows.
SELECT c.oid::int8, json_build_object('schema', nspname, 'name', relname) AS name, relpersistence = 'u' AS is_unlogged,
    is_hidden OR coalesce(pg_relation_size(c.oid), 0) > 0 AS has_blocks,
    NOT is_hidden AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
        AND NOT row_security_active(c.oid) AS may_read,
    -- A clause that names another table may need the extension's search_path, so all rows count then.
    CASE WHEN condition !~* '\mfrom\M' THEN condition ELSE '' END AS condition
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
    LATERAL (SELECT relpersistence = 'u' AND pg_is_in_recovery()) AS standby (is_hidden),
    LATERAL (SELECT (SELECT extcondition[array_position(extconfig, c.oid)] FROM pg_extension WHERE c.oid = ANY (extconfig))) AS own (condition)
WHERE relkind = 'r' AND relpersistence <> 't' AND c.oid IN (SELECT oid FROM pg_class WHERE oid >= 16384 EXCEPT SELECT unnest($1::oid[]))
    AND nspname NOT IN ('pgmi_ddl', 'information_schema') AND NOT (nspname = $2 AND relname = ANY ($3))
    AND (condition IS NOT NULL OR NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e'))
