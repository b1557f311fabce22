SELECT id AS table_oid, a.* FROM unnest($1::oid[]) AS id, LATERAL (
    SELECT attnum AS number, attname AS name, atttypid AS type_oid, format_type(atttypid, atttypmod) AS type_name,
        attgenerated <> '' AS is_generated, attgenerated = 'v' AS is_virtual, attidentity = 'a' AS is_always_identity,
        attnotnull AND NOT atthasdef AND attidentity = '' AS needs_value,
        attcollation = 0 OR coalesce(
            (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true) AS is_deterministic,
        nullif(attcollation, 0)::regcollation AS collation
    FROM pg_attribute WHERE attrelid = id AND attnum > 0 AND NOT attisdropped OFFSET 0
) AS a
