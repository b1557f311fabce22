-- What it takes to compare and to write the rows of the table $1.
SELECT oid::int8, pg_get_userbyid(relowner) AS owner, coalesce(pg_relation_size(oid), 0) AS bytes, relpersistence = 'u' AS is_unlogged,
    ARRAY(SELECT json_build_object('name', attname, 'is_generated', attgenerated <> '', 'type_oid', atttypid::int8) FROM pg_attribute
          WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns,
    ARRAY(
        SELECT json_build_array(format('ALTER TABLE ONLY %s DISABLE %s;', c.oid::regclass, code),
            format('ALTER TABLE ONLY %s ENABLE %s %s;', c.oid::regclass, CASE state WHEN 'A' THEN 'ALWAYS' ELSE 'REPLICA' END, code))
        FROM (SELECT format('TRIGGER %I', tgname), tgenabled FROM pg_trigger WHERE tgrelid = c.oid
              UNION ALL SELECT format('RULE %I', rulename), ev_enabled FROM pg_rewrite WHERE ev_class = c.oid) AS own (code, state)
        WHERE state IN ('A', 'R')
        UNION ALL
        SELECT json_build_array(format('ALTER TABLE %s NO FORCE ROW LEVEL SECURITY;', c.oid::regclass),
            format('ALTER TABLE %s FORCE ROW LEVEL SECURITY;', c.oid::regclass)) WHERE relforcerowsecurity) AS suspensions
FROM pg_class c WHERE oid = to_regclass($1) AND relkind = 'r'
