//! What `--copy-schema` carries, and that the copied code does not act on the migration.

use std::process::Command;

use pgmi_harness::{Cluster, Role};

use crate::support::*;

const CHECK: &str = "check --publication pub --copy-schema";
const EQUAL: &str = "the schemas are equal";

fn script(database: &Db, tools: &Cluster) -> String {
    let mut command = Command::new(tools.install.bin_dir.join("pg_dump"));
    command.args([
        "--schema-only",
        "--no-publications",
        "--exclude-schema=pgmi",
        &database.conninfo,
    ]);
    Process::spawn(&mut command).wait().succeeded().stdout
}

/// An older server prints many definitions in its own way, so its dump goes through the target's server first.
fn dump_of_source(pair: &Pair) -> Vec<String> {
    let server = &pair.target_server;
    if pair.major() >= 14 {
        return dump(&pair.source, server);
    }
    let script = script(&pair.source, server);
    let restored = Db::create(server, "restored", "");
    restored.sql(
        &script
            .lines()
            .filter(|line| {
                !line.starts_with("\\restrict ") && !line.starts_with("\\unrestrict ")
                    || line.ends_with("';")
            })
            .collect::<Vec<_>>()
            .join("\n"),
    );
    let lines = dump(&restored, server);
    Db::remove(server, "restored");
    lines
}

/// By the newer server's pg_dump, without what names a version or pgmi's own objects.
fn dump(database: &Db, tools: &Cluster) -> Vec<String> {
    let script = script(database, tools);
    let is_kept = |line: &&str| {
        !["--", "\\restrict", "\\unrestrict"].iter().any(|start| line.starts_with(start))
            && !line.is_empty()
            && !line.contains("pgmi_output")
            && !line.contains(" SET (pg_attver=")
    };
    script.lines().filter(is_kept).map(str::to_owned).collect()
}

#[track_caller]
pub fn assert_same_dumps(pair: &Pair) {
    let mut source = dump_of_source(pair);
    let mut target = dump(&pair.target, &pair.target_server);
    // NOT NULL has a name only from 18 on, and a partition that is created there takes its parent's.
    for line in source.iter_mut().chain(&mut target).filter(|_| pair.major() < 18) {
        if let (Some(start), Some(end)) = (line.find(" CONSTRAINT "), line.find(" NOT NULL"))
            && line.get(start..end).is_some_and(|name| name.contains("_not_null"))
        {
            line.replace_range(start..end, "");
        }
    }
    if pair.major() != pair.target_server.install.major {
        for lines in [&mut source, &mut target] {
            // From 15 on, a table's sequences become unlogged with it.
            lines.iter_mut().for_each(|line| {
                *line = line.replace("CREATE UNLOGGED SEQUENCE", "CREATE SEQUENCE")
            });
            lines.retain(|line| line.trim() != "LOGGED" && line.trim() != "UNLOGGED");
            // Early releases of 11 to 13 do not pass ENABLE ALWAYS on to a partition's trigger, and the target does.
            lines.retain(|line| pair.major() >= 14 || !line.contains(" ENABLE TRIGGER "));
            // That is how 14 makes a database, and it is not copied.
            lines.retain(|line| line != "ALTER SCHEMA public OWNER TO postgres;");
            // From 16 on, a view of one table prints its columns without the table's name.
            for line in lines.iter_mut().filter(|line| line.starts_with(" SELECT ")) {
                if let Some((_, column)) = line.split_once('.') {
                    *line = format!(" SELECT {column}");
                }
            }
        }
    }
    let only_in = |a: &[String], b: &[String]| -> Vec<String> {
        a.iter().filter(|line| !b.contains(line)).cloned().collect()
    };
    assert_eq!(only_in(&source, &target), only_in(&target, &source));
    assert_eq!(source, target);
}

fn with_every_object() -> Pair {
    let pair = Pair::new("CREATE ROLE keeper; CREATE ROLE reader");
    pair.source.sql(&pair.for_version(include_str!("every_object.sql")));
    pair.publish_as("FOR ALL TABLES");
    pair
}

fn migrate(pair: &Pair) -> Output {
    pair.pgmi(CHECK).succeeded();
    pair.run("--copy-schema").succeeded();
    pair.pgmi("cutover --no-fence").succeeded()
}

#[test]
fn with_an_object_of_every_kind_the_dumps_are_equal_after_cutover() {
    let pair = with_every_object();
    let untouched = dump(&pair.target, &pair.target_server);
    pair.pgmi(CHECK).succeeded();
    assert_eq!(dump(&pair.target, &pair.target_server), untouched);
    pair.run("--copy-schema").succeeded();
    // The states that wait for the cutover are no difference.
    pair.pgmi("verify").succeeded().says(&[EQUAL]);
    pair.pgmi("cutover --no-fence").succeeded().says(&[EQUAL]);
    assert_same_dumps(&pair);
    pair.assert_equal();
}

#[test]
fn a_schema_copy_that_is_killed_after_each_of_its_transactions_ends_whole() {
    let pair = with_every_object();
    // So many objects take several transactions.
    pair.source.sql(&(0..250).map(|n| format!("CREATE SEQUENCE app.s{n};")).collect::<String>());
    let mut kills = 0;
    loop {
        let mut command =
            pair.command_from("failpoints", "run --publication pub --copy-schema --until now");
        let end = Process::spawn(command.env("FAILPOINTS", "after-ddl=return")).wait();
        if end.code.is_some() {
            end.succeeded();
            break;
        }
        kills += 1;
        assert!(kills < 100, "the runs make no progress");
        if kills % 2 == 1 && kills < 8 {
            pair.source.sql(&format!(
                "CREATE TABLE app.gained{kills} (id int PRIMARY KEY REFERENCES app.parent)"
            ));
        }
    }
    assert!(kills > 5, "{kills}");
    pair.pgmi("cutover --no-fence").succeeded().says(&[EQUAL]);
    assert_same_dumps(&pair);
    pair.assert_equal();
}

#[test]
fn the_databases_settings_grants_and_comment_move_and_the_rest_is_named() {
    let pair = Pair::new("CREATE ROLE app");
    pair.source.sql(
        "CREATE SCHEMA \"My App\"; CREATE TABLE \"My App\".t (id int PRIMARY KEY); CREATE PUBLICATION audit;
         ALTER DATABASE postgres SET search_path = \"My App\", \"$user\", public; COMMENT ON DATABASE postgres IS 'it''s ours';
         ALTER DATABASE postgres SET app.motto = 'a=b, c'; ALTER ROLE app IN DATABASE postgres SET work_mem = '9MB';
         ALTER ROLE app IN DATABASE postgres SET default_transaction_read_only = on;
         REVOKE ALL ON DATABASE postgres FROM PUBLIC; GRANT CONNECT ON DATABASE postgres TO app",
    );
    pair.publish_as("FOR ALL TABLES");
    let stays = ["publication(s) audit", "default_transaction_read_only"];
    pair.pgmi(CHECK).succeeded().says(&stays);
    pair.run("--copy-schema").succeeded();
    pair.target.sql(&pair.pgmi("cutover --no-fence").exited(1).fix_of("lacks the setting"));
    pair.pgmi("cutover --no-fence").succeeded().says(&stays[..1]);
    let properties = "SELECT unnest(setconfig) FROM pg_db_role_setting UNION ALL \
        SELECT concat(shobj_description(oid, 'pg_database'), datacl) FROM pg_database WHERE datname = 'postgres' ORDER BY 1";
    assert_eq!(pair.target.rows(properties), pair.source.rows(properties));
    assert_eq!(pair.target.count("t"), 0);
}

#[test]
fn backslashes_and_bytes_that_are_not_utf8_arrive_as_they_are() {
    let mut pair = Pair::new("");
    let options = "TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C'";
    (pair.source, pair.target) = (
        Db::create(&pair.source_server, "old", options),
        Db::create(&pair.target_server, "old", options),
    );
    pair.source.sql(
        r"CREATE TABLE t (id int PRIMARY KEY, path text DEFAULT 'C:\tmp'); CREATE INDEX ON t (id) WHERE path ~ '\d';
          COMMENT ON TABLE t IS E'caf\351 \\n'; ALTER DATABASE old SET standard_conforming_strings = off",
    );
    pair.publish();
    migrate(&pair).says(&[EQUAL]);
    let facts = "SELECT md5(obj_description('t'::regclass)), pg_get_expr(adbin, adrelid), pg_get_indexdef('t_id_idx'::regclass) \
                 FROM pg_attrdef WHERE adrelid = 't'::regclass";
    assert_eq!(pair.target.rows(facts), pair.source.rows(facts));
}

#[test]
fn an_extensions_tables_get_the_sources_rows_but_a_users_row_on_the_target_is_not_removed() {
    // As CREATE EXTENSION leaves it, with a row of its own.
    let extension = "CREATE EXTENSION citext; CREATE TABLE units (id int PRIMARY KEY); INSERT INTO units VALUES (1);
        ALTER EXTENSION citext ADD TABLE units;
        UPDATE pg_extension SET extconfig = ARRAY['units'::regclass], extcondition = '{WHERE id > 100}' WHERE extname = 'citext'";
    let pair = Pair::new(extension);
    pair.source.sql("INSERT INTO units VALUES (2), (101)");
    pair.target.sql("INSERT INTO units VALUES (102)");
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi(CHECK).failed(&["did not put there"]);
    pair.run("--copy-schema").failed(&["did not put there"]);
    pair.target.sql("DELETE FROM units WHERE id = 102");
    migrate(&pair);
    assert_eq!(pair.target.rows("TABLE units ORDER BY 1"), ["1", "2", "101"]);
}

pub const ENUM_HASH: &str = "CREATE TYPE mood AS ENUM ('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h');
    CREATE TABLE t (day int, m mood, n int, PRIMARY KEY (day, m)) PARTITION BY LIST (day);
    CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t_rest PARTITION OF t DEFAULT PARTITION BY HASH (m);
    CREATE TABLE h0 PARTITION OF t_rest FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE h1 PARTITION OF t_rest FOR VALUES WITH (MODULUS 2, REMAINDER 1)";
pub const MOODS: &str = "INSERT INTO t SELECT day, m, 0 FROM generate_series(1, 3) day, unnest(enum_range(NULL::mood)) m";

#[test]
fn hash_partitions_on_an_enum_are_copied_and_streamed_through_their_parent() {
    if !needs_plugin() {
        return;
    }
    let pair = Pair::new("");
    pair.source.sql(&format!("{ENUM_HASH}; {MOODS}"));
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi(CHECK).succeeded();
    pair.run("--copy-schema").succeeded().says(&["copied public.t_1", "copied public.t_rest"]);
    assert_ne!(
        pair.source.rows("TABLE h0 ORDER BY 1, 2"),
        pair.target.rows("TABLE h0 ORDER BY 1, 2")
    );
    pair.source.each(
        "UPDATE t SET n = 1, day = day + 10 WHERE m < 'e'\nDELETE FROM t WHERE m = 'h'\n\
         INSERT INTO t SELECT 7, m FROM unnest(enum_range(NULL::mood)) m",
    );
    // The subscription remembers it, also without the flag.
    assert!(!pair.run("").succeeded().mentions("no row"));
    pair.assert_equal();
    pair.source.sql(&format!("TRUNCATE t; {MOODS}"));
    pair.pgmi("cutover --no-fence").succeeded().says(&[EQUAL]);
    pair.assert_equal();
}

#[test]
fn without_copy_schema_check_names_hash_partitions_on_an_enum() {
    let pair = Pair::new("");
    pair.target.sql("CREATE TYPE takes_oids AS ENUM ('x')");
    pair.both(ENUM_HASH);
    pair.source.sql(MOODS);
    pair.publish();
    pair.source
        .sql(&pair.pgmi("check --publication pub").failed(&["hash of an enum"]).fixes("source"));
    pair.pgmi("check --publication pub").succeeded();
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn a_check_that_reads_another_table_waits_for_the_cutover() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE colours (name text PRIMARY KEY); INSERT INTO colours SELECT 'c' || generate_series(1, 5000);
         CREATE FUNCTION known(t text) RETURNS bool LANGUAGE sql STABLE AS 'SELECT EXISTS (SELECT FROM colours WHERE name = t)';
         CREATE TABLE paints (id int PRIMARY KEY, colour text CHECK (known(colour))) PARTITION BY HASH (id);
         CREATE TABLE all_paints PARTITION OF paints FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         COMMENT ON CONSTRAINT paints_colour_check ON paints IS 'kept'; INSERT INTO paints VALUES (1, 'c1')",
    );
    pair.publish_as("FOR ALL TABLES");
    pair.run("--copy-schema").succeeded();
    pair.source.sql("INSERT INTO paints VALUES (2, 'c2'); INSERT INTO colours VALUES ('new'); INSERT INTO paints VALUES (3, 'new')");
    pair.pgmi("verify").succeeded().says(&[EQUAL]);
    pair.pgmi("cutover --no-fence").succeeded().says(&[EQUAL]);
    assert_same_dumps(&pair);
}

#[test]
fn copied_triggers_write_nothing_until_the_cutover_or_drop() {
    for last in
        [&["cutover --dry-run", "cutover --no-fence", "cutover --no-fence", "drop"][..], &["drop"]]
    {
        let pair = Pair::new("");
        pair.source.sql(
            "CREATE TABLE t (id int PRIMARY KEY, p int REFERENCES t); CREATE TABLE audit (what text);
             CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit VALUES (tg_name); RETURN NEW; END';
             CREATE FUNCTION log() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit VALUES (tg_tag); END';
             CREATE TRIGGER always AFTER INSERT ON t FOR EACH ROW EXECUTE PROCEDURE note(); ALTER TABLE t ENABLE ALWAYS TRIGGER always;
             CREATE TRIGGER replica AFTER INSERT ON t FOR EACH ROW EXECUTE PROCEDURE note(); ALTER TABLE t ENABLE REPLICA TRIGGER replica;
             CREATE MATERIALIZED VIEW m AS SELECT 1 AS n; CREATE EVENT TRIGGER log ON ddl_command_end EXECUTE PROCEDURE log();
             CREATE EVENT TRIGGER log_always ON ddl_command_start EXECUTE PROCEDURE log(); ALTER EVENT TRIGGER log_always ENABLE ALWAYS",
        );
        pair.publish_as("FOR ALL TABLES");
        pair.run("--copy-schema").succeeded();
        pair.source
            .each("INSERT INTO t VALUES (1)\nCREATE TABLE later (id int PRIMARY KEY REFERENCES t)");
        pair.run("--copy-schema").succeeded();
        last.iter().for_each(|command| drop(pair.pgmi(command).succeeded()));

        pair.assert_equal();
        assert_same_dumps(&pair);
    }
}

#[test]
fn no_constraint_is_created_before_the_backlog_has_made_the_rows_satisfy_it() {
    let pair = Pair::new("");
    pair.source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, e text); INSERT INTO t VALUES (1, 'a'), (2, 'a')",
    );
    pair.publish_as("FOR ALL TABLES");
    pair.run("--copy-schema").succeeded();
    pair.source.each(
        "INSERT INTO t VALUES (3, 'a'), (-1, 'b')\nDELETE FROM t WHERE id <> 1\nCREATE UNIQUE INDEX ON t (e)\n\
         ALTER TABLE t ADD CHECK (id > 0) NOT VALID\nCREATE TABLE n (e text REFERENCES t (e))",
    );
    pair.run("--copy-schema").succeeded();
    pair.assert_equal();
    assert_same_dumps(&pair);
}

#[test]
fn more_tables_than_one_transaction_can_lock_are_checked_and_created() {
    let target = start_cluster(
        Role::Target,
        "max_locks_per_transaction = 40\nmax_connections = 20\nmax_prepared_transactions = 0",
    );
    let pair = Pair::of(start_cluster(Role::Source, ""), target, "");
    let table = |n: u32| {
        format!(
            "CREATE TABLE t{n} (id serial PRIMARY KEY, p int REFERENCES t{}, s text)\n",
            n.saturating_sub(1)
        )
    };
    pair.source.each(&(0..1200).map(table).collect::<String>());
    // The dump does not know that this index needs the inner function.
    pair.source.sql(
        "CREATE FUNCTION inner_f(s text) RETURNS text IMMUTABLE RETURN s || 'x';
         CREATE FUNCTION outer_f(s text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT public.inner_f(s)';
         CREATE INDEX ON t7 (outer_f(s))",
    );
    pair.publish_as("FOR ALL TABLES");
    pair.pgmi(CHECK).succeeded();
    pair.run("--copy-schema").succeeded();
    assert_eq!(pair.target.count("pg_constraint WHERE contype = 'f'"), 1200);
}
