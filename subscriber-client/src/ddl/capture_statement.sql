-- The next statement from character `start` on that fires event triggers, by the rules that psql has for splitting a query
-- string. `words` is its text in lower case, without what is quoted, commented or in parentheses. A nested text is
-- the first frame of a call stack, which ends at a double quote that the next frame follows.
CREATE OR REPLACE FUNCTION pgmi_ddl.next_statement(query text, start int, is_nested bool, has_standard_strings bool,
    OUT statement text, OUT words text, OUT next int) LANGUAGE plpgsql AS $$
DECLARE
    shared CONSTANT text := 'database|tablespace|role|event trigger|system|group|parameter';
    size int := 2048;
    part text; is_last_part bool; atom text; previous text; mode text; tag text; has_escapes bool; is_other bool; is_end bool;
    place int; done int; skip_to int; first int; last int; last_before int; depth int; comments int;
BEGIN
    -- A query string may have megabytes, so only a part of it is looked at, which grows if no statement ends in it.
    LOOP
        part := substr(query, start, size);
        is_last_part := length(part) < size;
        place := 0; done := 0; skip_to := 0; depth := 0; first := NULL; last := 0;
        mode := ''; previous := ''; words := ''; is_other := false; has_escapes := false;
        FOR atom IN
            SELECT hit[1] FROM regexp_matches(part, '[^;''"$()/*\\\n\r-]+|.', 'g') AS hit UNION ALL SELECT '' WHERE is_last_part
        LOOP
            place := place + length(atom);
            CONTINUE WHEN place <= skip_to AND atom <> '';
            is_end := mode IN ('', 'line') AND (atom = '' OR is_nested AND atom = '"' AND (
                substr(part, place + 1, 5) ~ '^\n(PL/|SQL )' OR is_last_part AND place = length(part)));
            IF is_end OR atom = ';' AND mode = '' AND depth = 0
                AND (words !~* '^\s*create\M.*\mbegin\s+atomic\M' OR words ~* '(;|atomic)\s*end\s*$')
            THEN
                words := lower(btrim(regexp_replace(words, '\s+', ' ', 'g')));
                IF words ~ ('^(create|alter|drop) (?!(' || shared || '|user(?! mapping))\M)|^(refresh|import) ')
                    OR words ~ '^(grant|revoke|comment|security)\M.*\mon\M' AND words !~ ('\mon (' || shared || ')\M(?! ?(to\M|from\M|,|\.))')
                    OR words ~ '^(select|with)\M.*(?<!insert |merge )\minto\M'
                THEN
                    statement := substr(part, first, last - first + 1);
                    next := CASE WHEN is_end THEN length(query) + 1 ELSE start + place END;
                    RETURN;
                END IF;
                EXIT WHEN is_end;
                done := place; first := NULL; words := ''; is_other := false;
            ELSIF mode = 'line' THEN
                mode := CASE WHEN atom IN (E'\n', E'\r') THEN '' ELSE mode END;
            ELSIF mode = 'block' THEN
                IF previous || atom IN ('/*', '*/') THEN
                    comments := comments + CASE atom WHEN '*' THEN 1 ELSE -1 END;
                    mode := CASE comments WHEN 0 THEN '' ELSE mode END;
                    atom := ' ';
                END IF;
            ELSIF mode <> '' THEN
                IF atom = mode THEN
                    mode := ''; last := place;
                ELSIF atom = '\' AND mode = '''' AND has_escapes THEN
                    skip_to := place + 1;
                END IF;
            ELSIF previous || atom IN ('--', '/*') THEN
                mode := CASE atom WHEN '-' THEN 'line' ELSE 'block' END;
                comments := 1; last := last_before; first := nullif(first, place - 1); atom := ' ';
                words := CASE WHEN depth = 0 AND NOT is_other THEN left(words, -1) || ' ' ELSE words END;
            ELSE
                tag := NULL;
                IF atom = '$' AND previous !~ '[^\x01-\x23\x25-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]$' THEN
                    tag := substring(substr(part, place, 200),
                        '^\$(?:[^\x01-\x40\x5b-\x5e\x60\x7b-\x7f][^\x01-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]*)?\$');
                END IF;
                IF atom = '''' THEN
                    -- A string that goes on after a doubled quote, or in a later line, does so with the same escapes.
                    has_escapes := NOT has_standard_strings OR previous ~* '(^|\W)e$' OR has_escapes;
                ELSIF atom ~ '\S' AND atom NOT IN ('-', '/') THEN
                    has_escapes := false;
                END IF;
                IF atom ~ '\S' THEN
                    first := coalesce(first, place - length(ltrim(atom, E' \t\f\013')) + 1);
                    last_before := last; last := place;
                END IF;
                IF tag IS NOT NULL THEN
                    skip_to := strpos(substr(part, place + length(tag)), tag);
                    EXIT WHEN skip_to = 0;
                    skip_to := place + 2 * length(tag) + skip_to - 2;
                    last := skip_to; atom := '''';
                ELSIF atom IN ('''', '"') THEN
                    mode := atom;
                END IF;
                IF depth = 0 AND NOT is_other THEN
                    words := words || CASE WHEN atom IN ('''', '"') THEN ' ? ' WHEN atom = '(' THEN ' ' ELSE atom END;
                    is_other := words ~* '^\s*(insert|update|delete|merge|values)\s';
                END IF;
                depth := greatest(0, depth + CASE atom WHEN '(' THEN 1 WHEN ')' THEN -1 ELSE 0 END);
            END IF;
            previous := atom;
        END LOOP;
        IF is_last_part OR is_end THEN
            words := NULL;
            RETURN;
        END IF;
        start := start + done;
        size := CASE WHEN done = 0 THEN size * 4 ELSE size END;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgmi_ddl.has_tag(words text, tag text) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
SELECT coalesce(words ~ CASE WHEN tag = 'SELECT INTO' THEN '\minto\M'
    ELSE concat('^', lower(split_part(tag, ' ', 1)), '\M', '(.*?\m' || lower(nullif(split_part(tag, ' ', 2), '')) || '\M)') END, false) $$;

-- Where the next statement begins in each text of several that a function is running. Such a text cannot roll back a part
-- of itself, so after an error its row is gone together with all its work. The row is deleted with the last statement.
CREATE UNLOGGED TABLE IF NOT EXISTS pgmi_ddl.running (xid int8, text_id int8, next int, PRIMARY KEY (xid, text_id),
    CONSTRAINT is_written_by_pgmi CHECK (has_table_privilege('pgmi_ddl.running', 'TRUNCATE')));

-- The body of the function in the first frame, if that is written in SQL and no other of its name can be meant.
CREATE OR REPLACE FUNCTION pgmi_ddl.running_body(tag text, frames text) RETURNS text LANGUAGE sql STABLE AS $$
SELECT (
    SELECT min(prosrc) FROM pg_proc JOIN pg_language l ON l.oid = prolang
    WHERE proname = substring(split_part(frames, E'\n', 1), '^SQL function "(.*)" statement \d+$')::name AND lanname = 'sql'
        AND prosrc ~* concat('\m', split_part(tag, ' ', 1), '\M')
    HAVING count(DISTINCT prosrc) = 1) $$;

-- The statement that is ending, without the rest of its query string, which may hold a password or rows that are not
-- published. NULL if it cannot be told for certain.
CREATE OR REPLACE FUNCTION pgmi_ddl.find_statement(tag text, frames text, has_standard_strings bool) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    is_nested bool := coalesce(starts_with(frames, 'SQL statement "'), false);
    query text := CASE WHEN frames IS NULL THEN current_query() WHEN is_nested THEN substr(frames, 16) ELSE pgmi_ddl.running_body(tag, frames) END;
    id int8 := hashtextextended(concat(regexp_replace(frames, '^(SQL function "[^\n]*" statement )\d+', '\1'), statement_timestamp()), 0);
    start int := 1;
    own_row tid;
    hit record;
    agreeing text[];
BEGIN
    IF query IS NULL OR frames IS NULL AND length(query) < 100000 AND query !~ ';\s*\S|--|/\*' THEN
        RETURN (query);
    END IF;
    IF frames IS NULL THEN
        BEGIN
            IF currval('pgmi_ddl.top_text') = id THEN
                start := currval('pgmi_ddl.top_count');
            END IF;
        EXCEPTION WHEN object_not_in_prerequisite_state THEN
        END;
        SELECT * INTO hit FROM pgmi_ddl.next_statement(query, start, is_nested, has_standard_strings);
        PERFORM setval('pgmi_ddl.top_text', id), setval('pgmi_ddl.top_count', coalesce(hit.next, start));
    ELSE
        SELECT * INTO hit FROM pgmi_ddl.next_statement(query, 1, is_nested, has_standard_strings);
        IF hit.next <= length(query) AND (pgmi_ddl.next_statement(query, hit.next, is_nested, has_standard_strings)).statement IS NOT NULL THEN
            -- A SELECT would make serializable transactions depend on each other.
            INSERT INTO pgmi_ddl.running AS r VALUES (txid_current(), id, 1) ON CONFLICT (xid, text_id) DO UPDATE SET next = r.next
            RETURNING r.next, r.ctid INTO start, own_row;
            SELECT * INTO hit FROM pgmi_ddl.next_statement(query, start, is_nested, has_standard_strings);
            IF (pgmi_ddl.next_statement(query, hit.next, is_nested, has_standard_strings)).statement IS NULL THEN
                DELETE FROM pgmi_ddl.running WHERE ctid = own_row;
            ELSE
                UPDATE pgmi_ddl.running SET next = hit.next WHERE ctid = own_row;
            END IF;
        END IF;
    END IF;
    IF pgmi_ddl.has_tag(hit.words, tag) THEN
        RETURN hit.statement;
    END IF;
    start := 1;
    LOOP
        SELECT * INTO hit FROM pgmi_ddl.next_statement(query, start, is_nested, has_standard_strings);
        EXIT WHEN hit.statement IS NULL OR cardinality(agreeing) > 1;
        agreeing := CASE WHEN pgmi_ddl.has_tag(hit.words, tag) THEN agreeing || hit.statement ELSE agreeing END;
        start := hit.next;
    END LOOP;
    RETURN CASE WHEN cardinality(agreeing) = 1 THEN agreeing[1] END;
END $$;
