-- The kind and the name of each object in $1 that is of a kind in $2, and stands for itself. That leaves out the parts
-- of an extension or of another object, inherited columns, and the partitions of the tables in $3.
SELECT json_build_array(type, identity)
FROM json_array_elements($1) AS address,
    LATERAL (SELECT (address->>0)::oid, (address->>1)::oid, (address->>2)::int) AS o (class_id, object_id, number),
    pg_identify_object(class_id, object_id, number)
WHERE type = ANY ($2::text[]) AND identity IS NOT NULL AND schema !~ '^pg_temp'
    AND NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = class_id AND objid = object_id AND objsubid = 0
            AND (deptype IN ('e', 'i') OR deptype = 'a' AND type = 'sequence'))
    AND CASE type
        WHEN 'table column' THEN EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = object_id AND attnum = number AND NOT attisdropped AND attinhcount = 0)
        WHEN 'table' THEN NOT EXISTS (
            SELECT FROM pg_partition_ancestors(object_id) WHERE relid <> object_id AND relid = ANY ($3::oid[]))
        ELSE true END
    AND NOT CASE WHEN class_id = 'pg_class'::regclass THEN {is_shard} ELSE false END
ORDER BY identity
