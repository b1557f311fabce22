-- The target's sequences for those of the source in $1. A column's own sequence may have another name here,
-- and a column may own several.
SELECT place - 1 AS place, seqrelid::regclass AS name, seqincrement AS increment,
    seqstart AS start, seqmin AS min, seqmax AS max, seqcycle AS cycles,
    has_sequence_privilege(seqrelid, 'SELECT') AS may_read, has_sequence_privilege(seqrelid, 'UPDATE') AS may_set
FROM ROWS FROM (json_to_recordset($1) AS (name text, owner_table text, owner_column text, kind text))
    WITH ORDINALITY AS wanted (name, owner_table, owner_column, kind, place),
LATERAL (
    SELECT (
        SELECT objid FROM pg_attribute JOIN pg_depend ON refobjid = attrelid AND refobjsubid = attnum
        WHERE attrelid = to_regclass(owner_table) AND attname = owner_column::name AND refclassid = 'pg_class'::regclass
            AND classid = refclassid AND deptype IN ('a', 'i') AND (SELECT true FROM pg_sequence WHERE seqrelid = objid)
        ORDER BY objid = to_regclass(name) DESC, deptype::text = kind DESC LIMIT 1
    ) AS owned, to_regclass(name)::oid AS named OFFSET 0
) AS found,
LATERAL (
    SELECT * FROM pg_sequence WHERE seqrelid = ANY (ARRAY[owned, named]) AND (seqrelid = owned OR owned IS NULL OR NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = named AND deptype IN ('a', 'i') OFFSET 0))
    OFFSET 0
) AS twin
