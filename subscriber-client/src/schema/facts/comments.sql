-- The comments and security labels of the objects and of their parts. An extension's comment comes with its version.
WITH chosen AS MATERIALIZED (CHOSEN), part AS (
    SELECT key, own.* FROM chosen, LATERAL (
        SELECT catalog, oid WHERE catalog <> 'pg_extension'::regclass AND NOT (key = 'schema public' AND $1 ? 'is_whole')
        UNION ALL
        SELECT 'pg_class'::regclass, typrelid FROM pg_type t WHERE t.oid = chosen.oid AND catalog = t.tableoid AND typrelid <> 0
        UNION ALL
        SELECT tableoid, c.oid FROM pg_constraint c WHERE contypid = chosen.oid AND catalog = 'pg_type'::regclass
        UNION ALL
        SELECT * FROM (
            SELECT 'pg_class'::regclass::oid, indexrelid FROM pg_index WHERE indrelid = chosen.oid
            UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE conrelid = chosen.oid AND contype <> 'n'
            UNION ALL SELECT tableoid, oid FROM pg_trigger WHERE tgrelid = chosen.oid AND NOT starts_with(tgname, 'pgmi_fence_')
            UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_class = chosen.oid
            UNION ALL SELECT tableoid, oid FROM pg_policy WHERE polrelid = chosen.oid
            UNION ALL SELECT tableoid, oid FROM pg_statistic_ext WHERE stxrelid = chosen.oid
        ) AS of_relation WHERE catalog = 'pg_class'::regclass OFFSET 0
    ) AS own (catalog, oid)
)
SELECT CASE WHEN provider IS NULL THEN 'comment' ELSE 'security label' END AS kind, concat('for ' || provider || ' ', 'on ', lower(word), ' ', identified) AS name,
    key AS parent, text AS definition, NULL AS shape, format('%s IS %L;', statement, text) AS create, statement || ' IS NULL;' AS drop, '' AS undo,
    NULL AS redo, false AS is_default, written_by
FROM part, LATERAL (
    SELECT objsubid, NULL, description, xmin FROM pg_description WHERE objoid = oid AND classoid = catalog
    UNION ALL SELECT objsubid, quote_ident(provider), label, xmin FROM pg_seclabel WHERE objoid = oid AND classoid = catalog OFFSET 0
) AS said (number, provider, text, written_by), pg_identify_object(catalog, oid, number), LATERAL (
    SELECT CASE WHEN type ~ ' (column|constraint)$' THEN upper(substring(type, '\w+$')) WHEN catalog = 'pg_proc'::regclass THEN 'ROUTINE'
            ELSE upper(replace(replace(type, '-', ' '), ' object', '')) END AS word,
        CASE type WHEN 'transform' THEN substr(key, 11)
            WHEN 'domain constraint' THEN regexp_replace(identity, '^((?:"[^"]*")+|\S+) on ', '\1 on DOMAIN ') ELSE identity END AS identified
) AS named, concat(coalesce('SECURITY LABEL FOR ' || provider, 'COMMENT'), ' ON ', word, ' ', identified) AS statement
