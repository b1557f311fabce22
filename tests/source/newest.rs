//! What PostgreSQL 19 has changed. Each test says that it was skipped on an earlier version.

use pgmi_harness::Role;

use crate::support::*;

#[test]
fn the_exceptions_of_a_publication_are_not_copied_until_they_end() {
    let pair = Pair::new(
        "CREATE TABLE kept (id int PRIMARY KEY); CREATE TABLE secret (id int PRIMARY KEY);
         CREATE TABLE parts (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parts FOR VALUES IN (1, 2, 3)",
    );
    if !pair.needs(19) {
        return;
    }
    let insert = |id: u32| {
        pair.source.sql(
            &["kept", "secret", "parts"]
                .map(|name| format!("INSERT INTO {name} VALUES ({id});"))
                .concat(),
        )
    };
    let counts = || ["kept", "secret", "parts"].map(|name| pair.target.count(name));
    insert(1);
    pair.publish_as("FOR ALL TABLES EXCEPT (TABLE secret, parts)");
    pair.run("").succeeded();
    insert(2);
    pair.run("").succeeded();
    assert_eq!(counts(), [2, 0, 0]);
    let fix = pair.pgmi("cutover --fence").failed(&["public.secret", "public.part"]);

    pair.source
        .sql(fix.stderr.split_once("on the source, run: ").unwrap().1.lines().next().unwrap());
    pair.run("").succeeded();
    assert_eq!(counts(), [2, 2, 2]);

    // No client sees this exception while it lasts.
    pair.source.each("ALTER PUBLICATION pub SET ALL TABLES EXCEPT (TABLE kept)\nSELECT pg_stat_force_next_flush()");
    insert(3);
    pair.source.sql("ALTER PUBLICATION pub SET ALL TABLES");
    pair.run("").succeeded();
    assert_eq!(counts(), [3, 3, 3]);
}

#[test]
fn wal_level_replica_is_enough_in_both_directions() {
    let [source, target] =
        [Role::Source, Role::Target].map(|role| start_cluster(role, "wal_level = replica"));
    let pair = Pair::of(source, target, "");
    if !pair.needs(19) {
        return;
    }
    pair.source.sql("CREATE TABLE t AS SELECT 1 AS n");
    assert!(!pair.pgmi("migrate --until now").succeeded().mentions("wal_level"));
    pair.pgmi("cutover --fence --reverse").succeeded();
    pair.target.sql("UPDATE t SET n = 2");
    pair.pgmi("rollback").succeeded();
    assert_eq!(pair.source.rows("TABLE t"), ["2"]);
}

#[test]
fn regdatabase_crosses_by_name_and_repack_loses_no_row() {
    let pair = Pair::new("");
    if !pair.needs(19) {
        return;
    }
    pair.target.each("CREATE DATABASE first\nCREATE DATABASE named");
    pair.source.sql("CREATE DATABASE named");
    pair.both("CREATE TABLE t (id int PRIMARY KEY, place regdatabase, v text)");
    let insert = |id: u32| format!("INSERT INTO t VALUES ({id}, 'named', 'x')");
    pair.source.sql(&insert(1));
    pair.publish();
    pair.run("").succeeded();
    pair.source.each(&format!(
        "{}\nREPACK t\n{}\nREPACK (CONCURRENTLY) t\nUPDATE t SET v = 'y'",
        insert(2),
        insert(3)
    ));
    assert!(!pair.run("").succeeded().mentions("copied again"));
    pair.assert_equal();
}

#[test]
fn strings_of_a_source_without_standard_conforming_strings_keep_their_meaning() {
    let source = start_cluster(Role::Source, "");
    if !(11..19).contains(&source.install.major) {
        return skip("it needs a source of 11 to 18");
    }
    source.configure("standard_conforming_strings = off").unwrap();
    let pair = Pair::of(source, start_cluster(Role::Target, ""), "");
    pair.source.sql("SELECT pg_reload_conf()");
    pair.source.wait_for("current_setting('standard_conforming_strings') = 'off'");
    pair.source.sql(r"CREATE TABLE t (id int PRIMARY KEY, a text DEFAULT 'a\\b\'c')");
    pair.publish();
    pair.run("--copy-schema --ddl").succeeded();
    pair.source.sql(r"ALTER TABLE t ADD b text DEFAULT 'd\\e\'f'");
    pair.run("").succeeded();
    assert_eq!(pair.target.rows("INSERT INTO t VALUES (1) RETURNING a, b"), [r"a\b'c|d\e'f"]);
}
