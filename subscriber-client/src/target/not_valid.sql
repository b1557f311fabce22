-- The NOT VALID constraints that a row of one table must pass. An inherited one can be dropped only
-- where it is declared, which drops it from all that table's descendants.
WITH RECURSIVE family (oid) AS (
    SELECT $1::oid
    UNION ALL
    SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid WHERE $2
), up (oid, conrelid, conname, coninhcount) AS (
    SELECT k.oid, conrelid, conname, coninhcount
    FROM family JOIN pg_constraint k ON conrelid = family.oid
    WHERE contype IN ('c', 'n') AND NOT convalidated AND to_json(k)->>'conenforced' IS DISTINCT FROM 'false'
    UNION
    SELECT k.oid, k.conrelid, k.conname, k.coninhcount
    FROM up
    JOIN pg_inherits ON inhrelid = up.conrelid AND up.coninhcount > 0
    JOIN pg_constraint k ON k.conrelid = inhparent AND k.conname = up.conname
), down (oid, conrelid, conname, depth) AS (
    SELECT oid, conrelid, conname, 0 FROM up WHERE coninhcount = 0
    UNION
    SELECT k.oid, k.conrelid, k.conname, depth + 1
    FROM down
    JOIN pg_inherits ON inhparent = down.conrelid
    JOIN pg_constraint k ON k.conrelid = inhrelid AND k.conname = down.conname AND k.coninhcount > 0
), member AS (
    SELECT k.*, depth, 'TABLE ' || conrelid::regclass AS object, conrelid::regclass::text AS comment_on,
        (SELECT relowner FROM pg_class WHERE oid = conrelid) AS owner,
        (SELECT attname FROM pg_attribute WHERE contype = 'n' AND attrelid = conrelid AND attnum = conkey[1])
            AS not_null_column
    FROM (SELECT oid, max(depth) AS depth FROM down GROUP BY oid) AS d JOIN pg_constraint k USING (oid)
    UNION ALL
    SELECT k.*, 0, 'DOMAIN ' || contypid::regtype, 'DOMAIN ' || contypid::regtype,
        (SELECT typowner FROM pg_type WHERE oid = contypid), NULL
    FROM pg_constraint k WHERE contypid = ANY ($3::oid[]) AND NOT convalidated
)
SELECT conname AS name, contypid <> 0 AS is_of_domain, min(not_null_column) AS not_null_column,
    min(CASE WHEN contypid = 0 THEN pg_get_expr(conbin, conrelid) END) AS expression,
    min(pg_get_userbyid(owner)) FILTER (WHERE NOT pg_has_role(owner, 'USAGE')) AS other_owner,
    -- A NOT NULL constraint can have another name on a partition, and would come back with its parent's.
    bool_or(contype = 'n' AND NOT connoinherit AND EXISTS (
        SELECT FROM pg_inherits WHERE inhparent = member.conrelid AND NOT EXISTS (
            SELECT FROM pg_constraint k WHERE k.conrelid = inhrelid AND k.conname = member.conname)
    )) AS has_other_names,
    json_agg(format('ALTER %s DROP CONSTRAINT %I;', object, conname) ORDER BY depth)
        FILTER (WHERE conislocal) AS drop,
    json_agg(json_build_array(
        CASE WHEN conislocal
            THEN format('ALTER %s ADD CONSTRAINT %I %s;', object, conname, pg_get_constraintdef(oid)) END,
        CASE WHEN convalidated THEN format('ALTER %s VALIDATE CONSTRAINT %I;', object, conname) END,
        (SELECT format('COMMENT ON CONSTRAINT %I ON %s IS %L;', conname, comment_on, description)
         FROM pg_description WHERE classoid = 'pg_constraint'::regclass AND objoid = member.oid)
    ) ORDER BY depth) AS restore
FROM member
GROUP BY conname, contypid
ORDER BY conname
