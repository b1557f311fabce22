-- The objects that stand for themselves, and are no part of a relation or a domain. Those with no name have an empty one.
SELECT tableoid AS catalog, oid, xmin, relname AS name, relnamespace AS namespace, relowner AS owner, relacl AS acl FROM pg_class
WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'f')
UNION ALL SELECT tableoid, oid, xmin, proname, pronamespace, proowner, coalesce(proacl, acldefault('f', proowner)) FROM pg_proc
UNION ALL SELECT tableoid, oid, xmin, typname, typnamespace, typowner, coalesce(typacl, acldefault('T', typowner)) FROM pg_type
UNION ALL SELECT tableoid, oid, xmin, nspname, oid, nspowner, nspacl FROM pg_namespace
UNION ALL SELECT tableoid, oid, xmin, extname, NULL, NULL, NULL FROM pg_extension
UNION ALL SELECT tableoid, oid, xmin, collname, collnamespace, collowner, NULL FROM pg_collation
UNION ALL SELECT tableoid, oid, xmin, conname, connamespace, conowner, NULL FROM pg_conversion
UNION ALL SELECT tableoid, oid, xmin, oprname, oprnamespace, oprowner, NULL FROM pg_operator
UNION ALL SELECT tableoid, oid, xmin, opfname, opfnamespace, opfowner, NULL FROM pg_opfamily
UNION ALL SELECT tableoid, oid, xmin, opcname, opcnamespace, opcowner, NULL FROM pg_opclass
UNION ALL SELECT tableoid, oid, xmin, prsname, prsnamespace, NULL, NULL FROM pg_ts_parser
UNION ALL SELECT tableoid, oid, xmin, tmplname, tmplnamespace, NULL, NULL FROM pg_ts_template
UNION ALL SELECT tableoid, oid, xmin, dictname, dictnamespace, dictowner, NULL FROM pg_ts_dict
UNION ALL SELECT tableoid, oid, xmin, cfgname, cfgnamespace, cfgowner, NULL FROM pg_ts_config
UNION ALL SELECT tableoid, oid, xmin, lanname, NULL, lanowner, coalesce(lanacl, acldefault('l', lanowner)) FROM pg_language
UNION ALL SELECT tableoid, oid, xmin, amname, NULL, NULL, NULL FROM pg_am
UNION ALL SELECT tableoid, oid, xmin, fdwname, NULL, fdwowner, fdwacl FROM pg_foreign_data_wrapper
UNION ALL SELECT tableoid, oid, xmin, srvname, NULL, srvowner, srvacl FROM pg_foreign_server
UNION ALL SELECT tableoid, oid, xmin, evtname, NULL, NULL, NULL FROM pg_event_trigger
UNION ALL SELECT tableoid, oid, xmin, '', NULL, NULL, NULL FROM pg_cast
UNION ALL SELECT tableoid, oid, xmin, '', NULL, NULL, NULL FROM pg_transform
UNION ALL SELECT tableoid, oid, xmin, '', nullif(defaclnamespace, 0), NULL, NULL FROM pg_default_acl
