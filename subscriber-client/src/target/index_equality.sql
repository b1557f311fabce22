-- The equality of the B-tree index i at its key column k, counted from 0.
SELECT json_build_object(
    'operator', format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname),
    'operand', (SELECT format_type(oid, -1) FROM pg_type WHERE oid = opcintype AND typtype <> 'p'),
    'collation', nullif(i.indcollation[k], 0)::regcollation)
FROM pg_opclass class
JOIN pg_amop ON amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
JOIN pg_operator o ON o.oid = amopopr
WHERE class.oid = i.indclass[k] AND amopstrategy = 3
