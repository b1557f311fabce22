//! Large objects, unlogged tables and tables with no key.

use super::rig::Servers;
use crate::support::*;

const MIGRATE: &str = "migrate --until now";

#[test]
fn large_objects_arrive_with_their_later_writes_and_only_those_are_copied_again() {
    let servers = Servers::new(
        "CREATE ROLE ann; SELECT lo_from_bytea(g, int4send(g)) FROM generate_series(1, 1200) AS g; SELECT lo_create(4000000000)
         SELECT lo_from_bytea(2000, convert_to(repeat('ab', 1 << 19), 'UTF8')); SELECT lo_put(lo_create(2001), 3 << 20, 'after a hole')
         CREATE TABLE refs AS SELECT lo_create(0) AS body FROM generate_series(1, 3000); SELECT lo_unlink(body) FROM refs",
    );
    let Pair { source, target, .. } = &servers.pair;
    servers.catch_up("").says(&["copied 1203 large object(s)"]);
    source.sql(
        "SELECT lo_put(1, 2, 'x'), lo_unlink(2), lo_truncate(lo_open(2000, 131072), 5), lo_unlink(3), lo_from_bytea(3, 'another'), lo_from_bytea(5000, 'new');
         ALTER LARGE OBJECT 4 OWNER TO ann; GRANT SELECT ON LARGE OBJECT 5 TO PUBLIC; GRANT UPDATE ON LARGE OBJECT 5 TO ann WITH GRANT OPTION; COMMENT ON LARGE OBJECT 6 IS 'it''s'",
    );
    source.sql("VACUUM FULL pg_largeobject");
    servers.catch_up("").says(&["copied 8 large object(s)"]);

    target.sql("SELECT lo_put(7, 0, 'wrong')");
    servers.pgmi("verify").failed(&["large objects: 1,202 equal, 0 not yet copied, 1 different"]);
    servers.pgmi("cutover --fence").succeeded();
    servers.pgmi("drop").succeeded();
    servers.assert_same_dumps();
    assert_eq!(target.value("SELECT lo_create(0) > max(body) FROM refs"), "t");
    let error = source.open("SET ROLE ann").error("SELECT lo_from_bytea(0, 'too late')");
    assert!(error.contains("read-only") || error.contains("permission denied"), "{error}");
    servers.pgmi("cutover --abort").succeeded();
    source.sql("SET ROLE ann; SELECT lo_from_bytea(0, 'welcome again')");
}

#[test]
fn the_target_s_own_large_objects_and_rows_stay() {
    let servers = Servers::new("CREATE TABLE t (id int); SELECT lo_from_bytea(1, 'moved')");
    if !servers.pair.needs(11) {
        return;
    }
    let Pair { source, target, .. } = &servers.pair;
    target.sql("SELECT lo_from_bytea(2, 'own')");
    servers.pgmi(MIGRATE).succeeded();
    source.sql("SELECT lo_from_bytea(2, 'clash')");
    servers
        .pgmi("cutover --fence")
        .failed(&["large object 2 that pgmi did not write", "were not blocked"]);
    source.sql("SELECT lo_unlink(2); CREATE UNLOGGED TABLE u (n int); INSERT INTO u VALUES (1)");
    servers.pgmi(&format!("{MIGRATE} --leave-behind unlogged")).succeeded();
    servers
        .pgmi("cutover --fence")
        .succeeded()
        .says(&["stayed behind: the rows of unlogged table(s) public.u"]);
    assert_eq!(
        target.value("SELECT lo_get(1) = 'moved' AND lo_get(2) = 'own' AND NOT EXISTS (TABLE u)"),
        "t"
    );
}

#[test]
fn unlogged_tables_arrive_exactly_and_fail_no_ddl() {
    let servers = Servers::new(
        "CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app; CREATE TYPE mood AS ENUM ('ok')
         SET ROLE app; CREATE FUNCTION is_app() RETURNS bool LANGUAGE sql IMMUTABLE AS $$ SELECT current_user = 'app' $$; CREATE FUNCTION loud() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END'
         CREATE UNLOGGED TABLE u (id int GENERATED ALWAYS AS IDENTITY, f float8, t text, b bytea, m mood[], j json, CHECK (id > 0 AND is_app()))
         ALTER TABLE u ADD twice int GENERATED ALWAYS AS (id * 2) STORED -- from 12
         INSERT INTO u (f, t, b, m, j) SELECT 1.0 / g, (ARRAY[NULL, '', E'\"a\\\\b,\\n)', 'é'])[g % 4 + 1], '\\x00ff', '{ok}', '{\"a\":  1}' FROM generate_series(1, 20000) AS g
         CREATE TRIGGER loud BEFORE INSERT ON u EXECUTE PROCEDURE loud(); ALTER TABLE u ENABLE ALWAYS TRIGGER loud, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY
         CREATE UNLOGGED TABLE doubles AS SELECT 1 AS n FROM generate_series(1, 3); CREATE UNLOGGED TABLE to_log AS SELECT 1 AS n; CREATE UNLOGGED TABLE to_drop AS SELECT 1 AS n
         CREATE TABLE to_unlog AS SELECT 1 AS n; CREATE UNLOGGED TABLE no_columns (); INSERT INTO no_columns DEFAULT VALUES",
    );
    let source = &servers.pair.source;
    servers.catch_up("").says(&["and 20006 unlogged row(s)"]);
    source.sql("DELETE FROM u WHERE id = 5; DELETE FROM doubles WHERE ctid <> '(0,1)'");
    if servers.pair.major() >= 11 {
        source.each(
            "ALTER TABLE doubles ADD UNIQUE (n)
             ALTER TABLE to_log SET LOGGED; UPDATE to_log SET n = 2
             DROP TABLE to_drop
             DO $$ BEGIN ALTER TABLE public.\"to_unlog\" SET UNLOGGED; END $$; UPDATE to_unlog SET n = 3",
        );
    }
    let again = servers.catch_up("");
    let rows: u64 = again
        .stderr
        .split(" unlogged row(s)")
        .next()
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(rows < 100, "{rows} rows were copied again");
    servers.go_there_and_back("DELETE FROM u WHERE id < 100; UPDATE to_unlog SET n = 4");
    servers.pgmi("drop").succeeded();
    servers.assert_same_dumps();
}

#[test]
fn no_statement_fails_for_want_of_a_key_and_both_servers_end_with_the_original_identity() {
    let servers = Servers::new(
        "CREATE TABLE plain AS SELECT 1 AS n; CREATE TABLE mute (id int PRIMARY KEY); ALTER TABLE mute REPLICA IDENTITY NOTHING
         CREATE TABLE keyed (id int PRIMARY KEY); INSERT INTO keyed VALUES (1); CREATE TABLE chosen (n int)
         CREATE TYPE mood AS ENUM ('ok', 'bad'); CREATE TABLE moods (m mood, n int) PARTITION BY HASH (m) -- from 13
         CREATE TABLE moods_0 PARTITION OF moods FOR VALUES WITH (MODULUS 1, REMAINDER 0) -- from 13
         CREATE TABLE moods (m text, n int) -- before 13
         INSERT INTO moods VALUES ('ok', 0)",
    );
    if !servers.pair.needs(11) {
        return;
    }
    let Pair { source, target, .. } = &servers.pair;
    let mut client = servers.spawn("migrate --all-databases");
    client.wait_for_log("streaming from");
    client.stop();
    source.each(
        "UPDATE plain SET n = 2; DELETE FROM mute; UPDATE moods SET n = 1
         ALTER TABLE keyed DROP CONSTRAINT keyed_pkey; UPDATE keyed SET id = 2
         CREATE TABLE fresh (n int); INSERT INTO fresh VALUES (1), (2); UPDATE fresh SET n = 3 WHERE n = 1; DELETE FROM fresh WHERE n = 2
         SELECT 1 AS n INTO made; UPDATE made SET n = 2
         ALTER TABLE chosen REPLICA IDENTITY FULL
         CREATE TABLE plain_new AS SELECT n + 1 AS n FROM plain; DROP TABLE plain; ALTER TABLE plain_new RENAME TO plain
         SET session_replication_role = replica; CREATE TABLE quiet AS SELECT 1 AS n; UPDATE quiet SET n = 2",
    );
    if servers.pair.major() >= 18 {
        source.each(
            "CREATE TABLE virtual (n int, twice int GENERATED ALWAYS AS (n * 2)); INSERT INTO virtual VALUES (1); UPDATE virtual SET n = 2
             ALTER TABLE fresh ADD twice int GENERATED ALWAYS AS (n * 2); UPDATE fresh SET n = 4",
        );
    }
    servers.catch_up("");
    let identities = "SELECT string_agg(relname || ' ' || relreplident::text, ', ' ORDER BY relname) FROM pg_class \
        WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND relreplident <> 'd'";
    assert_eq!(target.value(identities), "chosen f, mute n");
    servers.pgmi("verify").succeeded().says(&["the schemas are equal"]);
    servers.go_there_and_back(
        "UPDATE plain SET n = 9; CREATE TABLE newer AS SELECT 1 AS n; UPDATE newer SET n = 2",
    );
    servers.pgmi("drop").succeeded();
    assert_eq!([source.value(identities), target.value(identities)], ["chosen f, mute n"; 2]);
    servers.assert_same_dumps();
}

#[test]
fn the_user_s_rows_in_an_extension_s_tables_move() {
    let servers = Servers::new(
        "CREATE EXTENSION citext; CREATE TABLE whole (id int PRIMARY KEY); CREATE TABLE part (id int PRIMARY KEY); INSERT INTO part VALUES (1)",
    );
    // These stand in for what the script of an extension does.
    let adopt = "ALTER EXTENSION citext ADD TABLE whole; ALTER EXTENSION citext ADD TABLE part;
        UPDATE pg_extension SET extconfig = ARRAY['whole'::regclass, 'part'::regclass]::oid[], extcondition = ARRAY['', 'WHERE id > 9'] WHERE extname = 'citext'";
    servers.pair.target.sql("CREATE EXTENSION citext; CREATE TABLE whole (id int PRIMARY KEY); CREATE TABLE part (id int PRIMARY KEY); INSERT INTO part VALUES (2)");
    servers.pair.both(adopt);
    servers.pair.source.sql("INSERT INTO whole VALUES (5); INSERT INTO part VALUES (10)");
    servers.pgmi(MIGRATE).succeeded();
    servers.pair.source.sql("INSERT INTO whole VALUES (6); INSERT INTO part VALUES (11)");
    servers.pgmi("cutover --fence").succeeded();
    assert_eq!(
        servers.pair.target.rows("TABLE whole UNION TABLE part ORDER BY 1"),
        ["2", "5", "6", "10", "11"]
    );
}

#[test]
fn a_table_that_is_made_from_a_query_arrives_whole_whatever_follows_it() {
    let servers = Servers::new("CREATE TABLE lines (kind int); INSERT INTO lines VALUES (1), (2)");
    if !servers.pair.needs(11) {
        return;
    }
    servers.catch_up("");
    servers.pair.source.each(
        "CREATE TABLE brief AS TABLE lines; UPDATE brief SET kind = -kind
         DROP TABLE brief
         CREATE TABLE kinds AS TABLE lines; ALTER TABLE kinds ADD PRIMARY KEY (kind); ALTER TABLE lines ADD FOREIGN KEY (kind) REFERENCES kinds
         ALTER TABLE kinds ADD name text; UPDATE kinds SET name = 'k' || kind; ALTER TABLE kinds ALTER name SET NOT NULL
         CREATE TABLE days (day int) PARTITION BY LIST (day); CREATE TABLE first_day AS SELECT 1 AS day; ALTER TABLE days ATTACH PARTITION first_day DEFAULT",
    );
    let log = servers.catch_up("");
    assert!(!log.mentions("found no row"), "{}", log.stderr);
    servers.pgmi("cutover --fence").succeeded();
    servers.pgmi("drop").succeeded();
    servers.assert_same_dumps();
}
