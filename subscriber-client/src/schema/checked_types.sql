-- The types whose constants run an ordinary role's code when they are read, that role, and an object that has such a
-- constant without a cast, if any does. A domain's own constant is read as one of its base type.
WITH RECURSIVE checked (id, author, is_nested) AS (
    SELECT t.oid, rolname, false FROM pg_type t JOIN pg_constraint ON contypid = t.oid,
        regexp_matches(conbin::text, ':(?:funcid|opfuncid) (\d+)', 'g') AS found JOIN pg_proc p ON p.oid = found[1]::oid, pg_roles r
    WHERE NOT rolsuper AND (r.oid = proowner OR r.oid = typowner AND NOT {is_harmless})
    UNION
    SELECT parent.id, author, checked.is_nested OR parent.is_nested FROM checked, LATERAL (
        SELECT oid, typtype <> 'd' FROM pg_type WHERE checked.id IN (typelem, typbasetype)
        UNION ALL SELECT unnest(ARRAY[rngtypid, rngmultitypid]), true FROM pg_range WHERE rngsubtype = checked.id
        UNION ALL SELECT reltype, true FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE atttypid = checked.id AND reltype <> 0
    ) AS parent (id, is_nested)
), uses AS (
    SELECT *, (
        SELECT 'aggregate ' || aggfnoid::regprocedure FROM pg_aggregate
        WHERE aggtranstype = id AND agginitval IS NOT NULL OR aggmtranstype = id AND aggminitval IS NOT NULL
        UNION ALL
        SELECT 'table ' || oid::regclass FROM pg_class WHERE is_nested AND relispartition AND strpos(relpartbound::text, format(':consttype %s ', id)) > 0
        LIMIT 1
    ) AS object FROM checked
)
SELECT json_build_array(id::regtype, author, object) FROM uses WHERE is_nested OR object IS NOT NULL
