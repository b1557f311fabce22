-- The expressions, triggers and rules that writing to the tables in $1 can run, if an untrusted role has a hand in one.
-- A role is trusted if it can act as the current one anyway. If $2 is true, only a superuser is. It takes no lock.
WITH RECURSIVE untrusted AS MATERIALIZED (
    SELECT oid FROM pg_roles WHERE NOT CASE WHEN $2 THEN rolsuper ELSE pg_has_role(oid, current_user, 'MEMBER') END
), member (root, owner, oid, holder, is_forced) AS (
    SELECT id, relowner, id, relowner, relrowsecurity AND relforcerowsecurity FROM unnest($1::oid[]) AS id,
        LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) AS c
    WHERE relowner IN (TABLE untrusted) OR EXISTS (
        SELECT FROM pg_shdepend WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND deptype = 'o' AND refobjid IN (TABLE untrusted))
    UNION ALL
    SELECT root, owner, c.oid, relowner, false FROM member,
        LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = member.oid OFFSET 0) AS child,
        LATERAL (SELECT oid, relowner FROM pg_class WHERE oid = inhrelid AND relispartition OFFSET 0) AS c
), part (root, number, oid, is_nested) AS (
    SELECT root, attnum, atttypid, false FROM member, LATERAL (
        SELECT * FROM pg_attribute WHERE attrelid = root AND attnum > 0 AND atttypid >= 16384 OFFSET 0) AS a
    WHERE member.oid = root
    UNION
    SELECT root, number, child.oid, is_nested OR typtype <> 'd' FROM part,
        LATERAL (SELECT oid, typtype, typbasetype, typelem, typrelid FROM pg_type WHERE oid = part.oid OFFSET 0) AS t, LATERAL (
            SELECT typbasetype UNION ALL SELECT typelem
            UNION ALL SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid
            UNION ALL SELECT rngtypid FROM pg_range WHERE typtype = 'm' AND rngmultitypid = t.oid
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
        ) AS child (oid)
    WHERE child.oid >= 16384
), piece AS (
    SELECT root, holder, own.*, NULL::int2 AS nested_in FROM member, LATERAL ({of_table}) AS own (kind, tree, function, default_of)
    UNION ALL
    SELECT root, typowner, own.*, CASE WHEN is_nested THEN number END FROM part,
        LATERAL (SELECT oid, typowner, typdefaultbin FROM pg_type WHERE oid = part.oid OFFSET 0) AS t, LATERAL (
            SELECT 'domain', conbin::text, 0::oid, NULL::int2 FROM pg_constraint WHERE contypid = t.oid AND conbin IS NOT NULL
            UNION ALL SELECT 'default', typdefaultbin::text, 0, number WHERE typdefaultbin IS NOT NULL AND NOT is_nested
            UNION ALL SELECT 'range', '', rngsubdiff, NULL FROM pg_range WHERE rngtypid = t.oid
        ) AS own
), judged AS (
    SELECT piece.*, holder IN (TABLE untrusted) AND (kind IN ('trigger', 'rule') OR calls.has_effects
        -- These are a cast to a domain, a cast through the text of a user's type, and CURRENT_USER.
        OR tree ~ '\{{(COERCETODOMAIN |COERCEVIAIO .*:resulttype \d{{5}}|SQLVALUEFUNCTION :op (9|10|11) )') AS is_of_holder, calls.*
    FROM piece, LATERAL (
        SELECT coalesce(bool_or(NOT {is_harmless} OR proowner IN (TABLE untrusted)), false) AS has_effects,
            coalesce(bool_or(proowner IN (TABLE untrusted)), false) AS is_of_callee,
            json_agg(json_build_array(proowner::int8, 'function ' || p.oid::regprocedure))
                FILTER (WHERE proowner IN (TABLE untrusted) AND NOT prosecdef) AS callees
        FROM (SELECT found[1]::oid FROM regexp_matches(tree, ':(?:funcid|opfuncid) (\d+)', 'g') AS found UNION SELECT function) AS called (id),
            LATERAL (SELECT oid, proname, proowner, provolatile, prosecdef FROM pg_proc WHERE oid = id OFFSET 0) AS p
    ) AS calls
)
SELECT root::int8 AS table, owner::int8, owner::regrole AS owner_name, pg_has_role(owner, 'USAGE') AS may_act_as_owner,
    is_forced AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = owner) AS forces_row_security,
    owner IN (TABLE untrusted) AS is_owner_untrusted, coalesce(hashes, '{{}}') AS known, coalesce(pieces, '[]') AS pieces,
    ARRAY(SELECT oid::int8 FROM member AS own WHERE own.root = member.root AND NOT is_large) AS members, coalesce(domains, '{{}}') AS domains
FROM member JOIN (SELECT root, count(*) > {max_members} AS is_large FROM member GROUP BY root) AS family USING (root)
LEFT JOIN (SELECT root, array_agg(DISTINCT oid::int8) AS domains FROM part
    WHERE (SELECT typtype = 'd' AND typowner IN (TABLE untrusted) FROM pg_type WHERE oid = part.oid) GROUP BY root) AS types USING (root)
LEFT JOIN (
    SELECT root, array_agg(DISTINCT hashtext(concat(tree, function))) AS hashes, json_agg(json_build_object(
        'kind', kind, 'default_of', default_of, 'nested_in', nested_in, 'stranger', (
            SELECT json_build_array((author->>0)::oid::regrole, author->>1) FROM (
                SELECT json_array_elements(callees) UNION ALL SELECT json_build_array(holder::int8, 'a ' || kind) WHERE is_of_holder
            ) AS authors (author)
            WHERE NOT pg_has_role((author->>0)::oid, (SELECT relowner FROM pg_class WHERE oid = root), 'MEMBER') LIMIT 1)
    )) FILTER (WHERE is_of_holder OR is_of_callee) AS pieces
    FROM judged GROUP BY root
) AS code USING (root)
WHERE member.oid = root
