-- A type with no class of its own takes that of a type which it is binary-coercible to, as varchar
-- takes text's.
SELECT DISTINCT ON (type_oid) type_oid::int8,
    format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) AS operator,
    format_type(opcintype, -1) AS operand
FROM pg_opclass
JOIN pg_am m ON m.oid = opcmethod
JOIN pg_type t ON t.oid = opcintype
JOIN pg_amop ON amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
JOIN pg_operator o ON o.oid = amopopr,
LATERAL (
    SELECT opcintype
    UNION ALL
    SELECT castsource FROM pg_cast WHERE casttarget = opcintype AND castmethod = 'b' AND castcontext = 'i'
) AS served (type_oid)
WHERE type_oid = ANY ($1::oid[]) AND opcdefault AND typtype <> 'p' AND (amname, amopstrategy) IN (('btree', 3), ('hash', 1))
ORDER BY type_oid, amname, type_oid <> opcintype, NOT typispreferred
