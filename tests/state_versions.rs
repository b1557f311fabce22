//! The state that released versions left on targets must stay usable. Never edit a file in
//! `golden/`; a new version of the state adds one.

use crate::support::*;

#[test]
fn a_version_1_state_resumes_where_it_stopped() {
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
        (":half_oid", "SELECT 'half'::regclass::oid"),
    ];
    let state = include_str!("golden/state-v1.sql").to_owned();
    pair.target.sql(
        &facts
            .iter()
            .fold(state, |state, (name, query)| state.replace(name, &pair.source.value(query))),
    );
    pair.source.sql("INSERT INTO t VALUES (2, 'new')");
    pair.pgmi("status").succeeded().says(&[
        "streaming   public.t",
        "copying     public.half",
        "3 resolved",
        "an old error",
    ]);
    pair.pgmi("cutover").succeeded().says(&["copying 1 table(s)"]);
    pair.assert_equal();
    assert_eq!(pair.target.count("pg_indexes WHERE indexname = 'half_id'"), 1);
}

#[test]
fn a_newer_state_is_refused_by_name() {
    let pair = Pair::streaming("CREATE TABLE t (n int)");
    pair.catch_up();
    pair.target.sql("UPDATE pgmi.version SET version = 3");
    for command in ["run --publication pub", "check --publication pub", "status", "verify", "drop"]
    {
        pair.pgmi(command).failed(&["schema has version 3", "upgrade pgmi"]);
    }
    assert_eq!(pair.source.count("pg_replication_slots"), 1);
}
