-- A type with no class of its own takes that of a type which it is binary-coercible to, as varchar
-- takes text's. A B-tree class (method 403) comes before a hash class (405).
SELECT id::int8 AS type_oid, found.* FROM unnest($1::oid[]) AS id, LATERAL (
    SELECT format_type(opcintype, -1) AS operand, (
        SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator WHERE oid = amopopr
    ) AS operator
    FROM pg_opclass,
        LATERAL (SELECT typtype, typispreferred FROM pg_type WHERE oid = opcintype OFFSET 0) AS t,
        LATERAL (
            SELECT amopopr FROM pg_amop
            WHERE amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
                AND amopstrategy = CASE opcmethod WHEN 403 THEN 3 ELSE 1 END OFFSET 0) AS equality
    WHERE opcdefault AND opcmethod IN (403, 405) AND typtype <> 'p' AND opcintype = ANY (
        id || ARRAY (SELECT casttarget FROM pg_cast WHERE castsource = id AND castmethod = 'b' AND castcontext = 'i'))
    ORDER BY opcmethod, opcintype <> id, NOT typispreferred LIMIT 1
) AS found
