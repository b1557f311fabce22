-- One object of every kind that pg_dump writes, but for security labels, which need a provider's library.
-- The roles keeper and reader exist.
ALTER SCHEMA public OWNER TO keeper;
REVOKE ALL ON SCHEMA public FROM PUBLIC;
GRANT USAGE ON SCHEMA public TO reader;
COMMENT ON SCHEMA public IS 'ours';
CREATE SCHEMA app AUTHORIZATION keeper;
CREATE SCHEMA "Odd ""name""";
CREATE EXTENSION citext SCHEMA app;
CREATE EXTENSION pg_buffercache;
GRANT SELECT ON pg_buffercache TO reader;
REVOKE EXECUTE ON FUNCTION pg_sleep(float8) FROM PUBLIC;
GRANT SELECT ON pg_catalog.pg_statistic TO reader;
ALTER DEFAULT PRIVILEGES FOR ROLE keeper IN SCHEMA app GRANT SELECT ON TABLES TO reader;
ALTER DEFAULT PRIVILEGES FOR ROLE keeper REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;

CREATE TYPE app.tone AS ENUM ('lo', 'hi');
CREATE TYPE app.pair AS (a int, b text COLLATE "C");
CREATE TYPE app.span AS RANGE (subtype = float8);
CREATE DOMAIN app.positive AS int DEFAULT 1 CHECK (VALUE > 0);
ALTER DOMAIN app.positive ADD CONSTRAINT small CHECK (VALUE < 1000000) NOT VALID;
CREATE TYPE app.unfinished;
CREATE TYPE app.code;
CREATE FUNCTION app.code_in(cstring) RETURNS app.code LANGUAGE internal IMMUTABLE STRICT AS 'int4in';
CREATE FUNCTION app.code_out(app.code) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS 'int4out';
CREATE TYPE app.code (input = app.code_in, output = app.code_out, like = int4);
CREATE CAST (app.code AS int) WITHOUT FUNCTION;
CREATE COLLATION app.bytes FROM "C";
CREATE CONVERSION app.to_utf8 FOR 'LATIN1' TO 'UTF8' FROM iso8859_1_to_utf8;
CREATE FUNCTION app.handler() RETURNS language_handler LANGUAGE c AS '$libdir/plpgsql', 'plpgsql_call_handler';
CREATE LANGUAGE plcopy HANDLER app.handler;
CREATE TRANSFORM FOR app.code LANGUAGE plcopy (FROM SQL WITH FUNCTION prsd_lextype(internal));
CREATE ACCESS METHOD pile TYPE TABLE HANDLER heap_tableam_handler; -- from 12

CREATE FUNCTION app.same(a int, b int) RETURNS bool LANGUAGE sql IMMUTABLE RETURN a = b; -- from 14
CREATE FUNCTION app.same(a int, b int) RETURNS bool LANGUAGE sql IMMUTABLE AS 'SELECT a = b'; -- before 14
CREATE OPERATOR app.=== (leftarg = int, rightarg = int, procedure = app.same);
CREATE OPERATOR FAMILY app.ints USING hash;
CREATE OPERATOR CLASS app.int_hash FOR TYPE int USING hash FAMILY app.ints AS OPERATOR 1 =, FUNCTION 1 hashint4(int);
CREATE AGGREGATE app.total(int) (sfunc = int4pl, stype = int);
CREATE AGGREGATE app.how_many(*) (sfunc = int8inc, stype = int8, initcond = 0);
CREATE PROCEDURE app.rest(seconds float8 DEFAULT '0.1') LANGUAGE plpgsql AS $$ BEGIN NULL; END $$; -- from 11
CREATE TEXT SEARCH PARSER app.words (start = prsd_start, gettoken = prsd_nexttoken, end = prsd_end, lextypes = prsd_lextype);
CREATE TEXT SEARCH TEMPLATE app.plain (lexize = dsimple_lexize, init = dsimple_init);
CREATE TEXT SEARCH DICTIONARY app.lower (template = app.plain);
CREATE TEXT SEARCH CONFIGURATION app.search (parser = app.words);
ALTER TEXT SEARCH CONFIGURATION app.search ADD MAPPING FOR word WITH app.lower;

CREATE FOREIGN DATA WRAPPER wrapper;
CREATE SERVER far FOREIGN DATA WRAPPER wrapper OPTIONS (host 'nowhere');
CREATE USER MAPPING FOR reader SERVER far OPTIONS (user 'guest');
CREATE USER MAPPING FOR PUBLIC SERVER far;
CREATE FOREIGN TABLE app.remote (id int OPTIONS (column_name 'key')) SERVER far;

CREATE SEQUENCE app.tickets INCREMENT 5;
CREATE TABLE app.parent (
    id serial PRIMARY KEY, name app.citext UNIQUE, tone app.tone DEFAULT 'lo', n app.positive,
    twice int GENERATED ALWAYS AS (id * 2) STORED, -- from 12
    path text COLLATE app.bytes DEFAULT 'C:\tmp', share real DEFAULT '0.1' CHECK (share < '1.1'::float8), spot point DEFAULT '(0.1,1e-7)'
) WITH (fillfactor = 90);
ALTER TABLE app.parent ALTER path SET STORAGE EXTERNAL, ALTER n SET STATISTICS 7, CLUSTER ON parent_pkey;
CREATE TABLE app.child (
    PRIMARY KEY (id, at), FOREIGN KEY (parent) REFERENCES app.parent, -- from 11
    id int GENERATED ALWAYS AS IDENTITY, parent int, at date) PARTITION BY RANGE (at);
CREATE TABLE app.child_2030 PARTITION OF app.child FOR VALUES FROM ('2030-01-01') TO ('2031-01-01');
CREATE TABLE app.child_rest PARTITION OF app.child DEFAULT; -- from 11
CREATE TABLE app.child_rest PARTITION OF app.child FOR VALUES FROM ('2031-01-01') TO (MAXVALUE); -- before 11
CREATE INDEX by_parent ON app.child (parent); -- from 11
CREATE TABLE app.scores (score float8, is_final bool) PARTITION BY RANGE (score);
CREATE TABLE app.scores_low PARTITION OF app.scores FOR VALUES FROM (0.1) TO (0.7) PARTITION BY LIST (is_final);
CREATE TABLE app.scores_final PARTITION OF app.scores_low FOR VALUES IN ('true');
CREATE TABLE app.base (id int NOT NULL, during app.span, EXCLUDE USING gist (during WITH &&));
CREATE TABLE app.heir (extra text) INHERITS (app.base) USING pile; -- from 12
CREATE TABLE app.heir (extra text) INHERITS (app.base); -- before 12
CREATE UNIQUE INDEX heir_id ON app.heir (id);
ALTER TABLE app.heir REPLICA IDENTITY USING INDEX heir_id;
CREATE TABLE app.typed OF app.pair;
CREATE UNLOGGED TABLE "Odd ""name"""."50% 'of'; it" (id int);
CREATE STATISTICS app.together ON tone, n FROM app.parent;
INSERT INTO app.parent (name) SELECT 'n' || g FROM generate_series(1, 500) g;
INSERT INTO app.child (parent, at) SELECT g, date '2030-06-01' + g FROM generate_series(1, 500) g;
INSERT INTO app.heir VALUES (1, '[1,2]', 'x');
ALTER TABLE app.parent ADD CONSTRAINT recent CHECK (id > 5) NOT VALID;

CREATE VIEW app.names WITH (security_barrier) AS
    SELECT p.id, p.name, count(c.at) AS children FROM app.parent p JOIN app.child c ON c.parent = p.id GROUP BY p.id;
CREATE MATERIALIZED VIEW app.totals AS SELECT app.total(c.id) AS total FROM app.child c JOIN app.parent p ON p.id = c.parent;
CREATE INDEX ON app.totals (total);
CREATE FUNCTION app.pass() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
CREATE TRIGGER plain BEFORE UPDATE ON app.parent FOR EACH ROW EXECUTE PROCEDURE app.pass();
CREATE TRIGGER "al%ways" AFTER INSERT ON app.child FOR EACH ROW EXECUTE PROCEDURE app.pass(); -- from 11
ALTER TABLE app.child ENABLE ALWAYS TRIGGER "al%ways"; -- from 11
ALTER TABLE app.child_rest DISABLE TRIGGER "al%ways"; -- from 11
CREATE CONSTRAINT TRIGGER late AFTER INSERT ON app.typed DEFERRABLE FOR EACH ROW EXECUTE PROCEDURE app.pass();
ALTER TABLE app.typed ENABLE REPLICA TRIGGER late;
CREATE RULE tell AS ON DELETE TO app.base DO ALSO NOTIFY gone;
ALTER TABLE app.base ENABLE ALWAYS RULE tell;
ALTER TABLE app.parent ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON app.parent TO reader USING (id > 0);
CREATE FUNCTION app.watch() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN NULL; END $$;
CREATE EVENT TRIGGER watch ON ddl_command_end EXECUTE PROCEDURE app.watch();
ALTER EVENT TRIGGER watch ENABLE ALWAYS;

COMMENT ON TABLE app.parent IS E'two\n\\restrict lines';
COMMENT ON COLUMN app.parent.name IS 'a column';
COMMENT ON INDEX app.by_parent IS 'an index'; -- from 11
COMMENT ON CONSTRAINT child_parent_fkey ON app.child IS 'a key'; -- from 11
COMMENT ON TRIGGER plain ON app.parent IS 'a trigger';
COMMENT ON POLICY own ON app.parent IS 'a policy';
COMMENT ON EXTENSION citext IS 'an extension';
GRANT SELECT (name), INSERT ON app.parent TO reader WITH GRANT OPTION;
GRANT USAGE ON SEQUENCE app.tickets TO reader;
GRANT USAGE ON FOREIGN SERVER far TO reader;
REVOKE USAGE ON TYPE app.tone FROM PUBLIC;

-- Every kind that has an owner gets one who is not pgmi's role.
DO $$ DECLARE object text; BEGIN
    FOREACH object IN ARRAY ARRAY[
        'TYPE app.tone', 'TYPE app.pair', 'TYPE app.span', 'TYPE app.code', 'TYPE app.unfinished', 'DOMAIN app.positive',
        'COLLATION app.bytes', 'CONVERSION app.to_utf8', 'LANGUAGE plcopy', 'FUNCTION app.same',
        'PROCEDURE app.rest', -- from 11
        'OPERATOR app.===(int, int)', 'OPERATOR FAMILY app.ints USING hash', 'OPERATOR CLASS app.int_hash USING hash',
        'AGGREGATE app.total(int)', 'AGGREGATE app.how_many(*)', 'TEXT SEARCH DICTIONARY app.lower',
        'TEXT SEARCH CONFIGURATION app.search', 'SERVER far', 'FOREIGN TABLE app.remote', 'SEQUENCE app.tickets',
        'TABLE app.parent', 'TABLE app.child', 'TABLE app.child_rest', 'STATISTICS app.together', 'VIEW app.names',
        'MATERIALIZED VIEW app.totals', 'TABLE "Odd ""name"""."50% ''of''; it"']
    LOOP
        EXECUTE format('ALTER %s OWNER TO keeper', object);
    END LOOP;
END $$;
GRANT SELECT ON app.child TO keeper;
