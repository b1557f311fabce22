-- Functions, procedures and aggregates.
SELECT 'function' AS kind, name, NULL AS parent, definition, concat(pg_get_function_arguments(oid), pg_get_function_result(oid)) AS shape,
    rtrim(definition, E'\n') || ';' AS create, format('DROP ROUTINE %s;', name) AS drop, '' AS undo, NULL AS redo, false AS is_default,
    NULL::xid AS written_by
FROM pg_proc p, LATERAL (
    SELECT oid::regprocedure::text AS name, CASE WHEN prokind <> 'a' THEN pg_get_functiondef(oid) ELSE (
        SELECT concat('CREATE OR REPLACE AGGREGATE ', substring(p.oid::regprocedure::text, BEFORE_ARGUMENTS),
            '(', coalesce(nullif(pg_get_function_arguments(p.oid), ''), '*'), ') (stype = ', aggtranstype::regtype,
            ', sspace = ' || nullif(aggtransspace, 0), ', initcond = ' || quote_literal(agginitval),
            ', mstype = ' || nullif(aggmtranstype, 0)::regtype, ', msspace = ' || nullif(aggmtransspace, 0), ', minitcond = ' || quote_literal(aggminitval),
            (SELECT string_agg(format(', %s = %s', word, substring(id::regprocedure::text, BEFORE_ARGUMENTS)), '')
             FROM unnest('{sfunc, finalfunc, combinefunc, serialfunc, deserialfunc, msfunc, minvfunc, mfinalfunc}'::text[], ARRAY[aggtransfn, aggfinalfn,
                 aggcombinefn, aggserialfn, aggdeserialfn, aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[]) AS f (word, id) WHERE id <> 0),
            CASE WHEN aggfinalextra THEN ', finalfunc_extra' END, CASE WHEN aggmfinalextra THEN ', mfinalfunc_extra' END,
            ', finalfunc_modify = ', CASE aggfinalmodify WHEN 'r' THEN 'read_only' WHEN 's' THEN 'shareable' ELSE 'read_write' END,
            ', mfinalfunc_modify = ', CASE aggmfinalmodify WHEN 'r' THEN 'read_only' WHEN 's' THEN 'shareable' ELSE 'read_write' END,
            (SELECT format(', sortop = OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator WHERE oid = aggsortop),
            ', parallel = ', CASE proparallel WHEN 's' THEN 'safe' WHEN 'r' THEN 'restricted' ELSE 'unsafe' END,
            CASE aggkind WHEN 'h' THEN ', hypothetical' END, ')')
        FROM pg_aggregate WHERE aggfnoid = p.oid) END AS definition OFFSET 0
) AS described
WHERE oid = ANY (($1->>'pg_proc')::oid[]) ORDER BY oid
