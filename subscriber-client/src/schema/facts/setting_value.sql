-- The `value` of the setting `key`, as SET takes it. Each element of a list of names is a literal of its own.
CASE WHEN lower(key) ~ '^(search_path|temp_tablespaces|\w+_libraries)$' THEN coalesce((
        SELECT string_agg(quote_literal(coalesce(replace(part[1], '""', '"'), lower(part[2]))), ', ')
        FROM regexp_matches(value, '"((?:[^"]|"")*)"|([^,\s"]+)', 'g') AS part), '''''')
    ELSE quote_literal(value) END
