SELECT 'CHECK', conbin::text, 0::oid, NULL::int2 FROM pg_catalog.pg_constraint WHERE conrelid = member.oid AND conbin IS NOT NULL
UNION ALL SELECT 'index', pg_catalog.concat(indexprs, indpred), 0, NULL FROM pg_catalog.pg_index
    WHERE indrelid = member.oid AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
UNION ALL SELECT 'partition key', partexprs::text, 0, NULL FROM pg_catalog.pg_partitioned_table
    WHERE partexprs IS NOT NULL AND partrelid = ANY (ARRAY(SELECT relid::oid FROM pg_catalog.pg_partition_ancestors(member.oid)))
UNION ALL SELECT 'default', adbin::text, 0, (
    SELECT attnum FROM pg_catalog.pg_attribute WHERE attrelid = adrelid AND attnum = adnum AND attgenerated = ''::"char")
    FROM pg_catalog.pg_attrdef WHERE adrelid = member.oid
UNION ALL SELECT 'trigger', pg_catalog.concat(tgqual), tgfoid, NULL FROM pg_catalog.pg_trigger
    WHERE tgrelid = member.oid AND tgenabled = ANY ('{R,A}'::"char"[]) AND NOT tgisinternal
UNION ALL SELECT 'rule', ev_action::text, 0, NULL FROM pg_catalog.pg_rewrite WHERE ev_class = member.oid AND ev_enabled = ANY ('{R,A}'::"char"[])
