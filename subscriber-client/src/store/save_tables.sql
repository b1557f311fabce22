INSERT INTO pgmi.table_state AS old
    (slot, schema_name, table_name, state, copy_lsn, source, is_published, target, common_name, to_compare, history, source_oid)
SELECT $1, name->>'schema', name->>'name', state, copy_lsn, source, is_published, target, common_name, to_compare, history,
    (source->>'oid')::oid
FROM jsonb_to_recordset($2) AS t (
    name jsonb, state text, copy_lsn pg_lsn, source jsonb, is_published boolean, target oid,
    common_name jsonb, to_compare text, history jsonb)
ON CONFLICT (slot, source_oid) DO UPDATE SET
    -- A request for a copy stays, unless it is one of those in $3, which the writer has taken.
    state = CASE WHEN old.state = 'stale' AND old.source_oid <> ALL ($3) THEN old.state ELSE excluded.state END,
    to_compare = CASE WHEN old.state = 'stale' AND old.source_oid <> ALL ($3) THEN old.to_compare ELSE excluded.to_compare END,
    note = CASE WHEN excluded.state <> 'copying' THEN old.note END,
    (schema_name, table_name, copy_lsn, source, is_published, target, common_name, history) = (
        excluded.schema_name, excluded.table_name, excluded.copy_lsn, excluded.source,
        excluded.is_published, excluded.target, excluded.common_name, excluded.history)
