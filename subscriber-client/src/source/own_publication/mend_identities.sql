-- Keeps the publication from failing an UPDATE or a DELETE. A published table with no replica identity gets FULL, once
-- it is listed as such. FULL cannot be published with a virtual column, so such a table leaves.
-- pgoutput names a row by the identity of its partitioned table, so that gets FULL if none of its partitions has a key.
DECLARE
    own record;
BEGIN
    FOR own IN
        SELECT c.oid, relreplident, prrelid, prpubid, {has_virtual_column} AS has_virtual_column
        FROM (SELECT oid, relkind, relpersistence, relreplident FROM pg_class c WHERE oid >= 16384 AND relkind IN ('r', 'p') AND {only} AND NOT {has_key} OFFSET 0) AS c,
            LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid)) AS member (id)
            JOIN pg_publication_rel ON prrelid = id JOIN pg_publication p ON p.oid = prpubid
        WHERE pubname = {name} AND relpersistence = 'p' AND CASE WHEN relkind = 'r' THEN true WHEN relreplident = 'f' THEN false ELSE NOT EXISTS (
            SELECT FROM pg_partition_tree(member.id) JOIN pg_class c ON c.oid = relid WHERE {has_key}) END
    LOOP
        IF own.has_virtual_column THEN
            CONTINUE WHEN NOT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = own.prrelid AND prpubid = own.prpubid);
            EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', {name}, own.prrelid::regclass);
        ELSIF own.relreplident <> 'f' THEN
            IF NOT EXISTS (SELECT FROM ({given_full}) AS given WHERE id = own.oid) THEN
                EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s',
                    CASE own.relreplident WHEN 'n' THEN {had_nothing} ELSE {had_default} END, own.oid::regclass);
            END IF;
            EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', own.oid::regclass);
        END IF;
    END LOOP;
END
