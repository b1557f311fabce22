-- The rarer kinds of object. Each is a `head`, the functions that `words` name, and a `tail`.
WITH chosen AS MATERIALIZED (CHOSEN), described (catalog, oid, head, words, functions, tail) AS (
    -- The columns of a collation differ between versions.
    SELECT tableoid, oid, format('CREATE COLLATION %s (provider = %s, deterministic = %s%s%s)', regcollation(c.oid),
            CASE collprovider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END, collisdeterministic::text,
            CASE collprovider WHEN 'c' THEN format(', lc_collate = %L, lc_ctype = %L', collcollate, collctype)
                ELSE format(', locale = %L', coalesce(fields->>'colllocale', fields->>'colliculocale', collcollate::text)) END,
            ', rules = ' || quote_literal(fields->>'collicurules')),
        NULL::text[], NULL::oid[], ''
    FROM pg_collation c, to_jsonb(c) AS fields WHERE oid = ANY (($1->>'pg_collation')::oid[])
    UNION ALL
    SELECT tableoid, oid, format('CREATE %sCONVERSION %s.%I FOR %L TO %L FROM %s', CASE WHEN condefault THEN 'DEFAULT ' END, connamespace::regnamespace,
        conname, pg_encoding_to_char(conforencoding), pg_encoding_to_char(contoencoding), substring(conproc::regprocedure::text, BEFORE_ARGUMENTS)), NULL, NULL, ''
    FROM pg_conversion WHERE oid = ANY (($1->>'pg_conversion')::oid[])
    UNION ALL
    SELECT tableoid, oid, concat('CREATE OPERATOR ', oprnamespace::regnamespace, '.', oprname, ' (rightarg = ', oprright::regtype,
            ', leftarg = ' || nullif(oprleft, 0)::regtype, CASE WHEN oprcanmerge THEN ', merges' END, CASE WHEN oprcanhash THEN ', hashes' END,
            (SELECT format(', commutator = OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator WHERE oid = o.oprcom),
            (SELECT format(', negator = OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator WHERE oid = o.oprnegate)),
        '{function, restrict, join}', ARRAY[oprcode, oprrest, oprjoin]::oid[], ')'
    FROM pg_operator o WHERE oid = ANY (($1->>'pg_operator')::oid[]) AND oprcode <> 0
    UNION ALL
    SELECT tableoid, oid, 'CREATE OPERATOR FAMILY ' || (pg_identify_object(tableoid, oid, 0)).identity, NULL, NULL, ''
    FROM pg_opfamily WHERE oid = ANY (($1->>'pg_opfamily')::oid[])
    UNION ALL
    SELECT tableoid, oid, format('CREATE TEXT SEARCH PARSER %s.%I (start = %s', prsnamespace::regnamespace, prsname,
        substring(prsstart::regprocedure::text, BEFORE_ARGUMENTS)), '{gettoken, end, lextypes, headline}', ARRAY[prstoken, prsend, prslextype, prsheadline]::oid[], ')'
    FROM pg_ts_parser WHERE oid = ANY (($1->>'pg_ts_parser')::oid[])
    UNION ALL
    SELECT tableoid, oid, format('CREATE TEXT SEARCH TEMPLATE %s.%I (lexize = %s', tmplnamespace::regnamespace, tmplname,
        substring(tmpllexize::regprocedure::text, BEFORE_ARGUMENTS)), '{init}', ARRAY[tmplinit]::oid[], ')'
    FROM pg_ts_template WHERE oid = ANY (($1->>'pg_ts_template')::oid[])
    UNION ALL
    SELECT tableoid, oid, format('CREATE TEXT SEARCH DICTIONARY %s (template = %s%s)', oid::regdictionary,
        (pg_identify_object('pg_ts_template'::regclass, dicttemplate, 0)).identity, ', ' || dictinitoption), NULL, NULL, ''
    FROM pg_ts_dict WHERE oid = ANY (($1->>'pg_ts_dict')::oid[])
    UNION ALL
    SELECT tableoid, oid, format('CREATE TEXT SEARCH CONFIGURATION %s (parser = %s)', oid::regconfig,
        (pg_identify_object('pg_ts_parser'::regclass, cfgparser, 0)).identity), NULL, NULL, ''
    FROM pg_ts_config WHERE oid = ANY (($1->>'pg_ts_config')::oid[])
    UNION ALL
    SELECT tableoid, oid, concat('CREATE ', CASE WHEN lanpltrusted THEN 'TRUSTED ' END, 'LANGUAGE ', quote_ident(lanname), ' HANDLER ', lanplcallfoid::regproc,
        ' INLINE ' || nullif(laninline, 0)::regproc, ' VALIDATOR ' || nullif(lanvalidator, 0)::regproc), NULL, NULL, ''
    FROM pg_language WHERE oid = ANY (($1->>'pg_language')::oid[])
    UNION ALL
    SELECT tableoid, oid, format('CREATE ACCESS METHOD %I TYPE %s HANDLER %s', amname, CASE amtype WHEN 'i' THEN 'INDEX' ELSE 'TABLE' END, amhandler), NULL, NULL, ''
    FROM pg_am WHERE oid = ANY (($1->>'pg_am')::oid[])
    UNION ALL
    SELECT tableoid, oid, concat('CREATE FOREIGN DATA WRAPPER ', quote_ident(fdwname), ' HANDLER ' || nullif(fdwhandler, 0)::regproc,
        ' VALIDATOR ' || nullif(fdwvalidator, 0)::regproc), NULL, NULL, ''
    FROM pg_foreign_data_wrapper WHERE oid = ANY (($1->>'pg_foreign_data_wrapper')::oid[])
    UNION ALL
    SELECT tableoid, oid, concat('CREATE SERVER ', quote_ident(srvname), ' TYPE ' || quote_literal(srvtype), ' VERSION ' || quote_literal(srvversion),
        ' FOREIGN DATA WRAPPER ', (SELECT quote_ident(fdwname) FROM pg_foreign_data_wrapper WHERE oid = srvfdw)), NULL, NULL, ''
    FROM pg_foreign_server WHERE oid = ANY (($1->>'pg_foreign_server')::oid[])
    UNION ALL
    SELECT tableoid, oid, concat('CREATE EVENT TRIGGER ', quote_ident(evtname), ' ON ', evtevent,
        ' WHEN TAG IN (' || (SELECT string_agg(quote_literal(tag), ', ') FROM unnest(evttags) AS tag) || ')', ' EXECUTE FUNCTION ', evtfoid::regprocedure), NULL, NULL, ''
    FROM pg_event_trigger WHERE oid = ANY (($1->>'pg_event_trigger')::oid[])
    UNION ALL
    SELECT tableoid, oid, concat('CREATE CAST (', castsource::regtype, ' AS ', casttarget::regtype, ') ',
        CASE castmethod WHEN 'f' THEN 'WITH FUNCTION ' || castfunc::regprocedure WHEN 'i' THEN 'WITH INOUT' ELSE 'WITHOUT FUNCTION' END,
        CASE castcontext WHEN 'a' THEN ' AS ASSIGNMENT' WHEN 'i' THEN ' AS IMPLICIT' END), NULL, NULL, ''
    FROM pg_cast WHERE oid = ANY (($1->>'pg_cast')::oid[])
    UNION ALL
    SELECT tableoid, oid, format('CREATE TRANSFORM FOR %s LANGUAGE %I (%s)', trftype::regtype, (SELECT lanname FROM pg_language WHERE oid = trflang),
        concat_ws(', ', 'FROM SQL WITH FUNCTION ' || nullif(trffromsql::oid, 0)::regprocedure,
            'TO SQL WITH FUNCTION ' || nullif(trftosql::oid, 0)::regprocedure)), NULL, NULL, ''
    FROM pg_transform WHERE oid = ANY (($1->>'pg_transform')::oid[])
), member AS MATERIALIZED (
    -- Those of a family. One that a class cannot do without is that class's.
    SELECT family, word, clause, (SELECT refobjid FROM pg_depend WHERE classid = catalog AND objid = id AND refclassid = 'pg_opclass'::regclass) AS class
    FROM (
        SELECT tableoid, oid, amopfamily, format('OPERATOR %s (%s, %s)', amopstrategy, amoplefttype::regtype, amoprighttype::regtype),
            concat('OPERATOR ', amopstrategy, ' ', amopopr::regoperator, (
                SELECT format(' FOR ORDER BY %s.%I', opfnamespace::regnamespace, opfname) FROM pg_opfamily WHERE oid = amopsortfamily))
        FROM pg_amop WHERE amopfamily = ANY (ARRAY(SELECT opcfamily FROM pg_opclass WHERE oid = ANY (($1->>'pg_opclass')::oid[])) || ($1->>'pg_opfamily')::oid[])
        UNION ALL
        SELECT tableoid, oid, amprocfamily, word, concat(word, ' ', amproc::regprocedure)
        FROM pg_amproc, format('FUNCTION %s (%s, %s)', amprocnum, amproclefttype::regtype, amprocrighttype::regtype) AS word
        WHERE amprocfamily = ANY (ARRAY(SELECT opcfamily FROM pg_opclass WHERE oid = ANY (($1->>'pg_opclass')::oid[])) || ($1->>'pg_opfamily')::oid[])
    ) AS m (catalog, id, family, word, clause)
), whole (catalog, oid, definition) AS (
    SELECT catalog, oid, concat(head, (
        SELECT string_agg(format(', %s = %s', word, substring(id::regprocedure::text, BEFORE_ARGUMENTS)), '')
        FROM unnest(words, functions) AS f (word, id) WHERE id <> 0), tail)
    FROM described
    UNION ALL
    SELECT tableoid, oid, format('CREATE OPERATOR CLASS %s.%I%s FOR TYPE %s USING %I FAMILY %s AS %s', opcnamespace::regnamespace, opcname,
        CASE WHEN opcdefault THEN ' DEFAULT' END, opcintype::regtype, (SELECT amname FROM pg_am WHERE oid = opcmethod),
        (SELECT format('%s.%I', opfnamespace::regnamespace, opfname) FROM pg_opfamily WHERE oid = opcfamily),
        concat_ws(', ', (SELECT string_agg(clause, ', ' ORDER BY word COLLATE "C") FROM member WHERE class = c.oid),
            'STORAGE ' || coalesce(nullif(opckeytype, 0), opcintype)::regtype))
    FROM pg_opclass c WHERE oid = ANY (($1->>'pg_opclass')::oid[])
)
(
    SELECT type AS kind, substr(key, length(type) + 2) AS name, NULL AS parent, definition, NULL AS shape, definition || ';' AS create,
        format('DROP %s;', subject) AS drop, NULL AS undo, NULL AS redo, false AS is_default, NULL::xid AS written_by
    FROM whole JOIN chosen USING (catalog, oid), LATERAL (SELECT (pg_identify_object(catalog, oid, 0)).type) AS t ORDER BY oid
)
UNION ALL
SELECT 'member', concat(word, ' of ', key), key, clause, NULL, format('ALTER %s ADD %s;', subject, clause), format('ALTER %s DROP %s;', subject, word),
    NULL, NULL, false, NULL
FROM member JOIN chosen ON catalog = 'pg_opfamily'::regclass AND oid = family WHERE class IS NULL
UNION ALL
SELECT 'mapping', concat('for ', alias, ' of ', key), key, dictionaries, NULL, format('ALTER %s ADD MAPPING FOR %I WITH %s;', subject, alias, dictionaries),
    format('ALTER %s DROP MAPPING FOR %I;', subject, alias), NULL, NULL, false, NULL
FROM chosen, LATERAL (
    SELECT alias, string_agg(mapdict::regdictionary::text, ', ' ORDER BY mapseqno) AS dictionaries
    FROM pg_ts_config c JOIN pg_ts_config_map ON mapcfg = c.oid JOIN ts_token_type(cfgparser) ON tokid = maptokentype
    WHERE c.oid = chosen.oid AND catalog = c.tableoid GROUP BY alias) AS m
UNION ALL
SELECT 'option', format('%I of %s', option_name, key), key, option_value, NULL, format('ALTER %s OPTIONS (ADD %I %L);', subject, option_name, option_value),
    format('ALTER %s OPTIONS (DROP %I);', subject, option_name), NULL, NULL, false, NULL
FROM chosen, LATERAL (
    SELECT fdwoptions FROM pg_foreign_data_wrapper WHERE oid = chosen.oid AND catalog = tableoid
    UNION ALL SELECT srvoptions FROM pg_foreign_server WHERE oid = chosen.oid AND catalog = tableoid) AS o (options), pg_options_to_table(options)
UNION ALL
-- Its options hold a password, which few roles may read and no message may show.
SELECT 'user mapping', mapping, key, '', NULL, NULL, format('DROP USER MAPPING %s;', mapping), NULL, NULL, false, NULL
FROM chosen, LATERAL (
    SELECT format('FOR %s SERVER %I', coalesce(nullif(umuser, 0)::regrole::text, 'PUBLIC'), srvname) FROM pg_user_mappings
    WHERE srvid = chosen.oid AND catalog = 'pg_foreign_server'::regclass) AS m (mapping)
UNION ALL
-- Those that only the target has do no harm, since pgmi gives each new object the source's grants.
SELECT 'default privileges', lower(verb) || ' ' || concat_ws(' ', scope, 'on', lower(kinds), 'for', role, CASE WHEN is_grantable THEN 'with grant option' END), NULL, privileges, NULL,
    format('ALTER DEFAULT PRIVILEGES %s %s %s ON %s %s %s%s;', scope, verb, privileges, kinds, CASE verb WHEN 'REVOKE' THEN 'FROM' ELSE 'TO' END, role,
        CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), NULL, '', NULL, false, NULL
FROM pg_default_acl, LATERAL (
    SELECT concat('FOR ROLE ', defaclrole::regrole, ' IN SCHEMA ' || nullif(defaclnamespace, 0)::regnamespace) AS scope,
        CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS' WHEN 'T' THEN 'TYPES'
            WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END AS kinds,
        CASE defaclnamespace WHEN 0 THEN acldefault(translate(defaclobjtype::text, 'S', 's')::"char", defaclrole) END AS built_in
) AS parts, LATERAL (
    SELECT verb, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS role, is_grantable,
        string_agg(privilege_type, ', ' ORDER BY privilege_type) AS privileges
    FROM (
        (SELECT 'GRANT', * FROM aclexplode(nullif(defaclacl, '{}')) EXCEPT SELECT 'GRANT', * FROM aclexplode(built_in))
        UNION ALL (SELECT 'REVOKE', * FROM aclexplode(built_in) EXCEPT SELECT 'REVOKE', grantor, grantee, privilege_type, false FROM aclexplode(nullif(defaclacl, '{}')))
    ) AS changes (verb, grantor, grantee, privilege_type, is_grantable) WHERE privilege_type <> 'MAINTAIN' GROUP BY 1, 2, 3
) AS changed
WHERE oid = ANY (($1->>'pg_default_acl')::oid[])
