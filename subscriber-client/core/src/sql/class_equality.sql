-- The equality of a B-tree or hash operator class, under a collation.
SELECT json_build_object(
    'operator', operators[CASE cardinality(operators) WHEN 1 THEN 1 ELSE 3 END],
    'ordering', CASE WHEN cardinality(operators) = 5 THEN
        json_build_object('less', operators[1], 'at_most', operators[2], 'at_least', operators[4], 'greater', operators[5]) END,
    'operand', (SELECT format_type(oid, -1) FROM pg_type WHERE oid = opcintype AND typtype <> 'p'),
    'collation', {collation})
FROM pg_opclass class, LATERAL (
    SELECT ARRAY (
        SELECT (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator WHERE oid = amopopr)
        FROM pg_amop WHERE amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
        ORDER BY amopstrategy) OFFSET 0
) AS by_strategy (operators)
WHERE class.oid = {class}
