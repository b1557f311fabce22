-- The collations that the user's columns have. With each come some tables whose partition bounds, and
-- some generated columns whose values, may depend on it.
WITH used AS MATERIALIZED (
    SELECT a.* FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid
    WHERE attrelid >= 16384 AND attnum > 0 AND NOT attisdropped AND relkind IN ('r', 'p') AND NOT relispartition
        AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl')
)
SELECT format('%s.%I', collnamespace::regnamespace, collname) AS collation,
    ARRAY(SELECT partrelid::regclass::text FROM pg_partitioned_table
          WHERE partstrat = 'r' AND c.oid = ANY (partcollation) ORDER BY 1 LIMIT 20) AS range_partitioned,
    ARRAY(SELECT format('%s.%I', attrelid::regclass, attname) FROM used
          WHERE attgenerated <> '' AND attrelid IN (SELECT attrelid FROM used WHERE attcollation = c.oid) ORDER BY 1 LIMIT 20) AS generated
FROM pg_collation c WHERE oid IN (SELECT attcollation FROM used) ORDER BY oid
