-- The large objects with the OIDs in $1. `properties` has the statements that give one its owner, grants and comment.
-- Its `content` is read only if it is in $2. $3 is the role that creates it, and $4 and $5 ask for owners and grants.
SELECT m.oid::int8 AS id, size, CASE WHEN m.oid = ANY ($2::oid[]) THEN ({content}) END AS content, concat(
    CASE WHEN $4 AND pg_get_userbyid(lomowner) <> $3 THEN format('ALTER LARGE OBJECT %s OWNER TO %s;', m.oid, lomowner::regrole) END,
    CASE WHEN $5 AND lomacl <> acldefault('L', lomowner) THEN concat(
        CASE WHEN $4 THEN format('REVOKE ALL ON LARGE OBJECT %s FROM %s;', m.oid, lomowner::regrole) END,
        (SELECT string_agg(statement, '' ORDER BY statement COLLATE "C") FROM (
            SELECT format('GRANT %s ON LARGE OBJECT %s TO %s%s;', privilege_type, m.oid, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                CASE WHEN bool_or(is_grantable) THEN ' WITH GRANT OPTION' END) AS statement
            FROM aclexplode(nullif(lomacl, '{{}}')) WHERE $4 OR grantee <> lomowner GROUP BY privilege_type, grantee) AS grants)) END,
    (SELECT format('COMMENT ON LARGE OBJECT %s IS %L;', m.oid, description) FROM pg_description
     WHERE objoid = m.oid AND classoid = 'pg_largeobject'::regclass)) AS properties
FROM pg_largeobject_metadata m, {size} WHERE m.oid = ANY ($1::oid[])
