-- Types, and the parts of domains.
WITH own AS MATERIALIZED (
    SELECT oid, typtype, typbasetype, typtypmod, typrelid, typnotnull, typdefaultbin, oid::regtype::text AS name,
        concat_ws(' ', typlen, typbyval, typalign, typstorage, typcategory, typispreferred, typdelim, typelem::regtype, typdefault,
            ARRAY[typinput, typoutput, typreceive, typsend, typmodin, typmodout, typanalyze]::oid[]::regprocedure[]) AS as_base_type,
        -- A range from a server before 14 gets a multirange of this name.
        format('%s.%I', typnamespace::regnamespace, CASE WHEN typname ~ 'range' THEN regexp_replace(typname, 'range', 'multirange')
            ELSE typname || '_multirange' END::name) AS usual_multirange, (
        SELECT ' COLLATE ' || regcollation(t.typcollation) FROM pg_type WHERE oid = t.typbasetype AND typcollation <> t.typcollation) AS collates
    FROM pg_type t WHERE oid = ANY (($1->>'pg_type')::oid[]) ORDER BY oid
)
SELECT 'type' AS kind, name, NULL AS parent, definition, NULL AS shape,
    CASE WHEN typtype <> 'b' THEN concat('CREATE ', CASE typtype WHEN 'd' THEN 'DOMAIN ' ELSE 'TYPE ' END, name, definition, ';') END AS create,
    format('DROP TYPE %s;', name) AS drop, CASE typtype WHEN 'e' THEN '' END AS undo, additions AS redo, false AS is_default, NULL::xid AS written_by
FROM own, LATERAL (
    SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) AS labels,
        string_agg(format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L%s;', name, enumlabel, ' BEFORE ' || quote_literal(next)), ' '
            ORDER BY enumsortorder DESC) AS additions
    FROM (SELECT *, lead(enumlabel) OVER (ORDER BY enumsortorder) AS next FROM pg_enum WHERE enumtypid = own.oid) AS e
) AS enum, LATERAL (
    SELECT CASE typtype
        WHEN 'e' THEN format(' AS ENUM (%s)', labels)
        WHEN 'd' THEN concat(' AS ', format_type(typbasetype, typtypmod), collates)
        WHEN 'c' THEN (
            SELECT format(' AS (%s)', string_agg(concat(c.name, ' ', type), ', ' ORDER BY attnum))
            FROM (COLUMNS WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped) AS c)
        WHEN 'r' THEN (
            SELECT concat(' AS RANGE (subtype = ', rngsubtype::regtype, ', multirange_type_name = ' || nullif(rngmultitypid::regtype::text, usual_multirange),
                (SELECT format(', subtype_opclass = %s.%I', opcnamespace::regnamespace, opcname) FROM pg_opclass WHERE oid = rngsubopc AND NOT opcdefault),
                ', collation = ' || regcollation(nullif(rngcollation, 0)),
                ', canonical = ' || substring(nullif(rngcanonical::oid, 0)::regprocedure::text, BEFORE_ARGUMENTS),
                ', subtype_diff = ' || substring(nullif(rngsubdiff::oid, 0)::regprocedure::text, BEFORE_ARGUMENTS), ')')
            FROM pg_range WHERE rngtypid = own.oid)
        WHEN 'b' THEN as_base_type
        ELSE '' END AS definition OFFSET 0
) AS described
UNION ALL
SELECT 'domain default', 'of ' || name, 'type ' || name, expression, NULL, format('ALTER DOMAIN %s SET DEFAULT %s;', name, expression),
    format('ALTER DOMAIN %s DROP DEFAULT;', name), '', NULL, false, NULL
FROM own, pg_get_expr(typdefaultbin, 0) AS expression WHERE typtype = 'd' AND expression IS NOT NULL
UNION ALL
SELECT 'NOT NULL constraint', 'on ' || name, 'type ' || name, '', NULL, format('ALTER DOMAIN %s SET NOT NULL;', name),
    format('ALTER DOMAIN %s DROP NOT NULL;', name), NULL, NULL, false, NULL
FROM own WHERE typnotnull
UNION ALL
SELECT 'constraint', format('%I on %s', conname, name), 'type ' || name, definition, NULL,
    format('ALTER DOMAIN %s ADD CONSTRAINT %I %s;', name, conname, definition), format('ALTER DOMAIN %s DROP CONSTRAINT %I;', name, conname),
    NULL, NULL, false, written_by
FROM own, LATERAL (
    SELECT conname, pg_get_constraintdef(oid, true) AS definition, xmin AS written_by FROM pg_constraint
    WHERE contypid = own.oid AND contype <> 'n' OFFSET 0) AS c
