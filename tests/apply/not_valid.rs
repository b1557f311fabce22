//! Old rows that break a NOT VALID constraint are copied and updated, and the constraint stays.

use crate::support::*;

const CONSTRAINTS: &str = "SELECT conrelid::regclass, conname, pg_get_constraintdef(oid), convalidated, conislocal, \
    obj_description(oid) FROM pg_constraint WHERE connamespace = 'public'::regnamespace ORDER BY conrelid::regclass::text, conname";
const TABLE: &str = "CREATE DOMAIN small AS int; CREATE TABLE t (id int PRIMARY KEY, n int, d small, a small[], v int)";
const ROWS: &str =
    "INSERT INTO t VALUES (1, -1, 1, '{}'), (2, 2, 99, '{}'), (3, 3, 3, '{99}'), (4, 4, 4, '{}')";
const ADD: &str = "ALTER TABLE t ADD CONSTRAINT positive CHECK (n > 0) NOT VALID; COMMENT ON CONSTRAINT positive ON t IS 'it''s old';
    ALTER DOMAIN small ADD CONSTRAINT \"Under ten\" CHECK (VALUE < 10) NOT VALID; COMMENT ON CONSTRAINT \"Under ten\" ON DOMAIN small IS 'too'";

#[test]
fn they_are_copied_again_and_updated_and_the_constraints_stay_as_they_were() {
    for identity in ["DEFAULT", "FULL"] {
        let pair = Pair::new(TABLE);
        pair.source.sql(&format!("ALTER TABLE t REPLICA IDENTITY {identity}; {ROWS}"));
        pair.both(ADD);
        let before = pair.target.rows(CONSTRAINTS);
        pair.publish();
        pair.run("--copy-jobs 2").succeeded();
        pair.pgmi("resync t").succeeded();
        pair.source.each("UPDATE t SET v = 1 WHERE id > 1\nUPDATE t SET n = 1 WHERE id = 1\nDELETE FROM t WHERE id = 3");
        pair.run("").succeeded();
        pair.assert_equal();
        assert_eq!(pair.target.rows(CONSTRAINTS), before);
    }
}

#[test]
fn one_that_only_the_target_has_lets_old_rows_change_and_refuses_new_ones() {
    for bad in [
        "INSERT INTO t VALUES (5, -5)",
        "UPDATE t SET n = -4 WHERE id = 4",
        "UPDATE t SET d = 44 WHERE id = 4",
    ] {
        let pair = Pair::new(&format!("{TABLE}; {ROWS}"));
        pair.target.sql(ADD);
        let before = pair.target.rows(CONSTRAINTS);
        pair.publish();
        pair.catch_up();
        pair.source.each(&format!("UPDATE t SET v = 1\nUPDATE t SET v = 2; {bad}"));
        pair.run("--no-copy").failed(&["23514"]);
        assert_eq!(pair.target.value("SELECT count(*), sum(v) FROM t"), "4|4");
        assert_eq!(pair.target.rows(CONSTRAINTS), before);
    }
}

#[test]
fn an_inherited_one_keeps_its_state_on_every_partition() {
    for options in ["", "WITH (publish_via_partition_root)"] {
        let pair = Pair::new(
            "CREATE TABLE t (id int PRIMARY KEY, n int, m int) PARTITION BY RANGE (id); CREATE TABLE old PARTITION OF t FOR VALUES FROM (0) TO (10)",
        );
        pair.source.sql("INSERT INTO t VALUES (1, -1, NULL)");
        pair.both(
            "ALTER TABLE t ADD CHECK (n > 0) NOT VALID; ALTER TABLE old ADD CHECK (n <> -1) NOT VALID;
             CREATE TABLE new PARTITION OF t FOR VALUES FROM (10) TO (20)",
        );
        if pair.major() >= 18 && pair.target_server.install.major >= 18 {
            pair.both("ALTER TABLE t ADD CONSTRAINT has_m NOT NULL m NOT VALID");
        }
        pair.source.sql("INSERT INTO t VALUES (11, 1, 1)");
        let before = pair.target.rows(CONSTRAINTS);
        pair.publish_as(&format!("FOR TABLE t {options}"));
        pair.run("--copy-jobs 2").succeeded();
        pair.pgmi("resync --all").succeeded();
        pair.assert_equal();
        assert_eq!(pair.target.rows(CONSTRAINTS), before);
    }
}

#[test]
fn a_role_that_cannot_drop_it_is_refused_before_the_table_is_emptied() {
    for constraint in ADD.lines() {
        let mut pair = Pair::new(&format!("{TABLE}; {ROWS}"));
        if pair.target_server.install.major < 15 {
            return skip("on 14, only a superuser can apply changes");
        }
        pair.target.sql(&format!(
            "{constraint}; CREATE ROLE mover LOGIN; CREATE ROLE owner; ALTER TABLE t OWNER TO owner; ALTER DOMAIN small OWNER TO owner;
             GRANT ALL ON t TO mover; GRANT ALL ON DATABASE postgres TO mover; GRANT SET ON PARAMETER session_replication_role TO mover"
        ));
        pair.target.use_role("mover");
        pair.publish();
        pair.catch_up();
        let refusal = pair.pgmi("resync t").failed(&["NOT VALID"]);
        pair.catch_up();
        pair.assert_equal();
        pair.target.sql(&refusal.fixes("target"));
        pair.pgmi("resync t").succeeded();
        pair.assert_equal();
    }
}
