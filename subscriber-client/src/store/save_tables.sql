INSERT INTO pgmi.table_state AS old
    (slot, schema_name, table_name, state, copy_lsn, source, is_published, target, common_name, to_compare, history, source_oid)
SELECT $1, name->>'schema', name->>'name', state, copy_lsn, source, is_published, target, common_name, to_compare, history,
    (source->>'oid')::oid
FROM jsonb_to_recordset($2) AS t (
    name jsonb, state text, copy_lsn pg_lsn, source jsonb, is_published boolean, target oid,
    common_name jsonb, to_compare text, history jsonb)
ON CONFLICT (slot, source_oid) DO UPDATE SET
    state = CASE old.state WHEN 'stale' THEN 'stale' ELSE excluded.state END,
    to_compare = CASE old.state WHEN 'stale' THEN old.to_compare ELSE excluded.to_compare END,
    (schema_name, table_name, copy_lsn, source, is_published, target, common_name, history) = (
        excluded.schema_name, excluded.table_name, excluded.copy_lsn, excluded.source,
        excluded.is_published, excluded.target, excluded.common_name, excluded.history)
