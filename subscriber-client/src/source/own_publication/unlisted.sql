-- The user's tables that the publication does not list, by themselves or through a partitioned table.
SELECT oid::int8, {table_name} AS name, relreplident <> 'f' AND NOT {has_key} AS needs_identity, pg_has_role(relowner, 'USAGE') AS is_owned,
    is_wanted, is_wanted AND pg_has_role(relowner, 'USAGE') AS can_be_added
FROM pg_class c, LATERAL (SELECT ARRAY(SELECT relid::oid FROM pg_partition_ancestors(oid) WHERE relispartition) || oid) AS own (lineage),
    LATERAL (SELECT relpersistence = 'p' AND (relkind = 'r' AND ({has_key} OR NOT {has_virtual_column}) OR {is_wanted_root})
        AND NOT lineage && ARRAY[{left_out}]::oid[] AND NOT {is_excluded}) AS wish (is_wanted)
WHERE {only} AND relkind IN ('r', 'p') AND relpersistence <> 't' AND oid >= 16384 AND relnamespace::regnamespace::text <> 'pgmi_ddl'
    AND NOT (relnamespace::regnamespace::text = {state_schema} AND relname = ANY ({state_tables}))
    AND NOT (relnamespace::regnamespace::text = 'repack' AND relname ~ '^(log|table)_\d+$')
    -- An extension's table is the user's if all its rows are.
    AND ({takes_extensions} AND EXISTS (SELECT FROM pg_extension WHERE extcondition[array_position(extconfig, c.oid)] = '')
        OR NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e'))
    AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = ANY (lineage) AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = {name}))
