SELECT pg_catalog.json_build_object('schema', (SELECT nspname FROM pg_namespace WHERE oid = defaclnamespace),
    'kind', CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'ROUTINES' WHEN 'T' THEN 'TYPES' ELSE 'SCHEMAS' END,
    'grantee', (SELECT rolname FROM pg_roles WHERE oid = grantee), 'privilege', privilege_type, 'is_grantable', is_grantable, 'is_added', is_added)
FROM pg_default_acl, LATERAL (
    SELECT CASE WHEN defaclnamespace = 0 THEN acldefault(translate(defaclobjtype::text, 'S', 's')::"char", defaclrole) END
) AS built_in (acl), LATERAL (
    SELECT grantee, privilege_type, is_grantable, bool_or(is_own) AS is_added FROM (
        SELECT *, true AS is_own FROM aclexplode(nullif(defaclacl, '{}')) UNION ALL SELECT *, false FROM aclexplode(acl)
    ) AS each GROUP BY 1, 2, 3 HAVING count(*) = 1
) AS difference
WHERE defaclrole = (SELECT oid FROM pg_roles WHERE rolname = CREATING_ROLE) AND grantee <> defaclrole AND defaclobjtype <> 'L'
