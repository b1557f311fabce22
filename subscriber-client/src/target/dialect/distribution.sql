SELECT json_build_array(logicalrelid::oid::int8, CASE
    WHEN partmethod = 'n' THEN to_json(CASE WHEN repmodel = 't' THEN 'reference' WHEN colocationid = 0 THEN 'local' ELSE 'one_shard' END)
    WHEN partmethod <> 'h' OR EXISTS (SELECT FROM pg_dist_colocation c WHERE c.colocationid = p.colocationid AND replicationfactor > 1)
        THEN to_json('unsupported'::text)
    ELSE json_build_object('by_column', column_to_column_name(logicalrelid, partkey)) END)
FROM pg_dist_partition p WHERE logicalrelid = ANY ($1::oid[])
