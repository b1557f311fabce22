-- The objects in $1. The key is that of an object's own fact, and the subject is how a statement names it.
SELECT o.*, CASE catalog
        WHEN 'pg_proc'::regclass THEN 'function ' || o.oid::regprocedure
        WHEN 'pg_type'::regclass THEN 'type ' || o.oid::regtype
        -- Versions word a transform's identity differently.
        ELSE concat(type, ' ', regexp_replace(identity, '^(for .*) on (language \S+)$', '\1 \2')) END AS key,
    CASE catalog
        WHEN 'pg_proc'::regclass THEN 'ROUTINE ' || o.oid::regprocedure
        ELSE concat(upper(replace(type, '-', ' ')), ' ', regexp_replace(identity, '^(for .*) on (language \S+)$', '\1 \2')) END AS subject
FROM jsonb_each_text($1 - 'is_whole') AS wanted (of_catalog, oids), unnest(oids::oid[]) AS id,
    LATERAL (SELECT * FROM (OBJECTS) AS o WHERE oid = id AND catalog = of_catalog::regclass OFFSET 0) AS o,
    pg_identify_object(catalog, o.oid, 0)
