-- Ends a query that has the table `securable`. The shape is the role. MAINTAIN exists from 17 on.
SELECT 'grants', format('on %s to %s', label, role), parent, privileges, role, statements,
    format('REVOKE ALL %sON %s FROM %s;', columns || ' ', subject, role), NULL, NULL, role = quote_ident(current_user), NULL
FROM securable, LATERAL (
    SELECT role, string_agg(concat(privilege_type, '*' || nullif(is_grantable, false)), ' ' ORDER BY privilege_type) AS privileges,
        concat_ws(' ',
            'GRANT ' || string_agg(concat_ws(' ', privilege_type, columns), ', ') FILTER (WHERE NOT is_grantable)
                || format(' ON %s TO %s;', subject, role),
            'GRANT ' || string_agg(concat_ws(' ', privilege_type, columns), ', ') FILTER (WHERE is_grantable)
                || format(' ON %s TO %s WITH GRANT OPTION;', subject, role)) AS statements
    FROM (
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role, privilege_type,
            bool_or(is_grantable) AS is_grantable
        FROM aclexplode(nullif(acl, '{}')) WHERE grantee <> owner AND privilege_type <> 'MAINTAIN' GROUP BY 1, 2
    ) AS granted GROUP BY role
) AS grants
