-- The tables with a column whose type is built from the type $1, or from the row type of a table in $2. An array, a
-- domain and a range each depend on the type inside them, and a row type's relation on the types of its columns.
WITH RECURSIVE user_of (type, relation) AS (
    SELECT $1::oid, NULL::oid UNION SELECT reltype, NULL FROM pg_class WHERE oid = ANY ($2::oid[])
    UNION
    SELECT next.* FROM user_of, LATERAL (
        SELECT classid, objid, objsubid FROM pg_depend WHERE refclassid = 'pg_type'::regclass AND refobjid = type OFFSET 0
    ) AS dependent, LATERAL (
        SELECT objid, NULL::oid WHERE classid = 'pg_type'::regclass
        UNION ALL
        SELECT reltype, oid FROM pg_class WHERE oid = objid AND classid = 'pg_class'::regclass AND objsubid > 0
    ) AS next
)
SELECT relation::int8 FROM user_of WHERE relation IS NOT NULL
