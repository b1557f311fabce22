//! The state that released versions left on targets must stay usable. Never edit a file in
//! `golden/`; a new version of the state adds one.

use crate::support::*;

const VERSION_1: &str = include_str!("../golden/state-v1.sql");
const VERSION_2: &str = include_str!("../golden/state-v2.sql");
const VERSION_3: &str = include_str!("../golden/state-v3.sql");

fn stopped_in_mid_copy(state: &str) -> Pair {
    let pair =
        Pair::streaming("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE half (id int)");
    pair.source.sql("INSERT INTO t VALUES (1, 'applied'); INSERT INTO half VALUES (1), (2)");
    pair.target.sql("INSERT INTO t VALUES (1, 'applied'); INSERT INTO half VALUES (1)");
    // The golden state belongs to this source once its identifiers are filled in.
    let facts = [
        (":system_id", "SELECT system_identifier FROM pg_control_system()"),
        (":lsn", "SELECT pg_current_wal_lsn()"),
        (":t_oid", "SELECT 't'::regclass::oid"),
        (":t_membership", "SELECT oid FROM pg_publication_rel WHERE prrelid = 't'::regclass"),
        (":half_membership", "SELECT oid FROM pg_publication_rel WHERE prrelid = 'half'::regclass"),
        (":publication_xmin", "SELECT xmin FROM pg_publication"),
        (":half_oid", "SELECT 'half'::regclass::oid"),
    ];
    pair.target.sql(&facts.iter().fold(state.to_owned(), |state, (name, query)| {
        state.replace(name, &pair.source.value(query))
    }));
    pair.source.sql("INSERT INTO t VALUES (2, 'new')");
    pair
}

#[test]
fn a_state_of_each_version_resumes_where_it_stopped() {
    for state in [VERSION_1, VERSION_2, VERSION_3] {
        let pair = stopped_in_mid_copy(state);
        pair.pgmi("status").succeeded().says(&[
            "streaming   public.t",
            // Version 1 did not record how far a copy was.
            if state == VERSION_1 { "waiting     public.half" } else { "copying     public.half" },
            "3 resolved",
            "an old error",
        ]);
        pair.pgmi("cutover --no-fence --ignore-schema").succeeded().says(&["copying 1 table(s)"]);
        pair.assert_equal();
        assert_eq!(pair.target.count("pg_indexes WHERE indexname = 'half_id'"), 1);
        assert_eq!(pair.target.rows("TABLE pgmi.version"), ["3"]);
    }
}

#[test]
fn a_migrated_state_has_the_tables_of_a_new_one() {
    let (migrated, new) =
        (stopped_in_mid_copy(VERSION_1), Pair::streaming("CREATE TABLE t (n int)"));
    let [migrated, new] = [migrated, new].map(|pair| {
        pair.run("").succeeded();
        pair.target.rows(
            "SELECT concat_ws(' ', relname, attnum, attname, atttypid::regtype, attnotnull, attstorage, attgenerated,
                    pg_get_expr(adbin, adrelid), pg_get_indexdef(c.oid))
             FROM pg_class c JOIN pg_attribute ON attrelid = c.oid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
             WHERE relnamespace = 'pgmi'::regnamespace AND attnum > 0 ORDER BY 1",
        )
    });
    assert!(new.len() > 50);
    assert_eq!(migrated, new);
}

#[test]
fn a_role_that_may_not_migrate_the_state_is_told_how_it_can() {
    let mut pair = stopped_in_mid_copy(VERSION_1);
    if pair.target_server.install.major == 14 {
        return skip("on 14, only a superuser can apply changes");
    }
    pair.target.sql(
        "CREATE ROLE former; CREATE ROLE mover LOGIN; ALTER TABLE pgmi.table_state OWNER TO former;
         GRANT SET ON PARAMETER session_replication_role TO mover; GRANT ALL ON SCHEMA pgmi, public TO mover;
         GRANT ALL ON ALL TABLES IN SCHEMA pgmi, public TO mover; ALTER TABLE half OWNER TO mover",
    );
    pair.target.use_role("mover");
    let stop = pair.run("").failed(&["need a migration"]);
    assert_eq!(pair.target.rows("TABLE pgmi.version"), ["1"]);
    pair.target.sql(&stop.fixes("target"));
    pair.run("").succeeded();
    assert_eq!(
        pair.target.value("SELECT has_table_privilege('former', 'pgmi.queue', 'INSERT')"),
        "t"
    );
    pair.assert_equal();
}

#[test]
fn a_newer_state_is_refused_by_name() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    pair.catch_up();
    pair.target.sql("UPDATE pgmi.version SET version = 4");
    for command in ["run --publication pub", "check --publication pub", "status", "verify", "drop"]
    {
        pair.pgmi(command).failed(&["schema has version 4", "upgrade pgmi"]);
    }
    assert_eq!(pair.source.count("pg_replication_slots"), 1);
}

#[test]
fn after_a_plain_cutover_of_an_earlier_release_nothing_more_is_written() {
    let pair = stopped_in_mid_copy(VERSION_2);
    pair.target.sql("UPDATE pgmi.subscription SET cutover = 'complete', cutover_lsn = lsn");
    for command in [
        "run --publication pub --until now",
        "verify --repair",
        "resync --all",
        "cutover --dry-run",
    ] {
        pair.pgmi(command).failed(&["has finished the subscription"]);
    }
    pair.pgmi("drop").failed(&["has changed since the cutover", "public.t was written to"]);
    assert_eq!((pair.target.count("t"), pair.target.count("half")), (1, 1));
}
