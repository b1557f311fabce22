//! A table keeps its identity: through renames on either side, each row reaches its own table.

use crate::support::*;

const TABLES: &str = "CREATE SCHEMA app; CREATE TABLE a (n int); CREATE TABLE b (n int)";
const ROTATE: &str = "ALTER TABLE a RENAME TO old; CREATE TABLE a (n int)";
const SWAP: &str =
    "ALTER TABLE a RENAME TO x; ALTER TABLE b RENAME TO a; ALTER TABLE x RENAME TO b";
/// Each migration, and whether it makes a new table.
const MIGRATIONS: [(&str, bool); 6] = [
    ("ALTER TABLE a RENAME TO \"it's \"\"C\"\"\"", false),
    ("ALTER TABLE a SET SCHEMA app", false),
    ("ALTER TABLE a SET SCHEMA app; ALTER TABLE app.a RENAME TO b", false),
    ("ALTER SCHEMA public RENAME TO other", false),
    (SWAP, false),
    (ROTATE, true),
];
/// Gives each table a row that no other gets.
const WRITE: &str = "DO $$ DECLARE t regclass; BEGIN
    FOR t IN SELECT oid FROM pg_class WHERE relkind = 'r' AND oid >= 16384 LOOP
        EXECUTE format('INSERT INTO %s VALUES (%s)', t, t::oid::int * 1000 + txid_current() % 1000); END LOOP; END $$";

fn copied() -> Pair {
    let pair = Pair::new(TABLES);
    pair.publish_as("FOR ALL TABLES");
    pair.source.sql(WRITE);
    pair.run("").succeeded();
    pair
}

fn migrate_source(pair: &Pair, migration: &str) {
    for statements in [WRITE, migration, WRITE] {
        pair.source.sql(statements);
    }
}

#[test]
fn a_backlog_reaches_its_own_tables_after_a_migration_on_both_sides() {
    for (migration, is_new) in MIGRATIONS {
        let pair = copied();
        migrate_source(&pair, migration);
        pair.target.sql(migration);
        let output = pair.run("").succeeded().says(&[if is_new {
            "copied 1 rows"
        } else {
            "copied 0 rows"
        }]);
        assert!(!output.mentions("warning"), "{output:?}");
        pair.assert_equal();
    }
}

#[test]
fn after_a_migration_on_the_source_alone_the_printed_statements_complete_it() {
    for (migration, is_new) in MIGRATIONS {
        let pair = copied();
        migrate_source(&pair, migration);
        let output = pair.run("");
        if is_new {
            pair.pgmi("check --publication pub").failed(&["RENAME TO"]);
            pair.target.sql(
                &output.failed(&["holds the rows of a table that was renamed"]).fixes("target"),
            );
        } else {
            pair.pgmi("status").succeeded().says(&["its rows go to the target's public.a"]);
            pair.pgmi("verify").failed(&["its rows are in the target's public.a"]);
            pair.target.sql(&output.succeeded().fix_of("after a rename on one side"));
            pair.assert_equal();
        }
        assert!(!pair.run("").succeeded().mentions("warning"));
        pair.assert_equal();
        pair.pgmi("verify").succeeded();
    }
}

#[test]
fn copy_schema_does_not_create_a_renamed_table_a_second_time() {
    for (migration, _) in MIGRATIONS {
        let pair = copied();
        migrate_source(&pair, migration);
        let stop = pair.run("--copy-schema").exited(1);
        assert_eq!(pair.target.tables(), ["public.a", "public.b"]);
        pair.target.sql(&stop.fixes("target"));
        pair.run("--copy-schema").succeeded();
        pair.assert_equal();
    }
}

#[test]
fn a_running_client_follows_a_migration_whichever_side_has_it_first() {
    for (migration, is_new) in MIGRATIONS {
        for is_source_first in [true, false] {
            let pair = copied();
            let client = pair.start("");
            pair.source.sql(WRITE);
            pair.settle();
            let [first, second] = if is_source_first {
                [&pair.source, &pair.target]
            } else {
                [&pair.target, &pair.source]
            };
            for side in [first, second] {
                side.sql(migration);
                pair.source.sql(WRITE);
                // A rotation is not complete until the other side has it too.
                if !is_new {
                    pair.settle();
                }
            }
            pair.pgmi("verify").succeeded();
            pair.assert_equal();
            assert_eq!(client.stop().stderr.matches("streaming from").count(), 1, "{migration}");
        }
    }
}

#[test]
fn an_empty_table_that_takes_the_name_on_the_target_is_copied() {
    for replacement in [ROTATE, "DROP TABLE a; CREATE TABLE a (n int)"] {
        let pair = copied();
        let mut client = pair.start("");
        pair.target.sql(replacement);
        pair.source.sql(WRITE);
        client
            .wait_for_log("warning: the target has another table named public.a, so it is copied");
        pair.pgmi("verify").succeeded();
        pair.assert_equal();
    }
}

#[test]
fn a_filled_table_that_takes_the_name_on_the_target_is_compared_and_never_emptied() {
    for (rows, is_equal) in [("TABLE old", true), ("VALUES (-1)", false)] {
        let pair = copied();
        pair.target.sql(&format!("{ROTATE}; INSERT INTO a {rows}"));
        pair.source.sql(WRITE);
        pair.run("")
            .exited(i32::from(!is_equal))
            .says(&["the earlier one, now public.old, gets no more rows"]);
        assert_eq!((pair.target.count("a"), pair.target.count("old")), (2, 1));
        assert_eq!(pair.pgmi("status").succeeded().mentions("pgmi resync public.a"), !is_equal);
    }
}

#[test]
fn a_table_that_copy_schema_creates_again_is_copied() {
    let pair = copied();
    pair.target.sql("DROP TABLE a");
    pair.pgmi("status").succeeded().says(&["public.a (its target table was dropped)"]);
    pair.run("--copy-schema").succeeded().says(&["copied 1 rows"]);
    pair.assert_equal();
}

#[test]
fn the_backlog_of_a_table_that_was_replaced_stays_out_of_its_successor() {
    for on_target in ["", "DROP TABLE a; CREATE TABLE a (n int)"] {
        let pair = copied();
        for _ in 0..2 {
            migrate_source(&pair, "DROP TABLE a; CREATE TABLE a (n int)");
        }
        pair.target.sql(on_target);
        pair.run("").succeeded();
        pair.assert_equal();
        assert_eq!(pair.pgmi("status").succeeded().stdout.matches("public.a").count(), 1);
    }
}

#[test]
fn a_dump_of_the_target_keeps_each_table_s_identity() {
    let mut pair = copied();
    migrate_source(&pair, SWAP);
    pair.run("").succeeded();
    let restored = Db::create(&pair.target_server, "restored", "");
    let dump = Process::spawn(
        pair.target_server.tool("pg_dump").args(["--inserts", &pair.target.conninfo]),
    )
    .wait()
    .succeeded()
    .stdout;
    restored
        .sql(&dump.lines().filter(|line| !line.starts_with('\\')).collect::<Vec<_>>().join("\n"));
    pair.target = restored;
    pair.source.sql(WRITE);
    pair.run("").failed(&["--adopt-slot"]);
    pair.run("--adopt-slot").succeeded().says(&["copied 0 rows"]);
    pair.target.sql(SWAP);
    pair.assert_equal();
}
