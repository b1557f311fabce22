//! `--ddl`: what fires no event trigger.

use crate::ddl::capture::following;
use crate::ddl::replay::FLAGS;
use crate::support::*;

const INDEXES: &str = "SELECT indexrelid::regclass::text, indisclustered FROM pg_index WHERE indrelid = 't'::regclass ORDER BY 1";

#[test]
fn a_running_client_stops_when_a_trigger_is_disabled_or_gone() {
    let pair = following("");
    for (statement, words) in [
        ("ALTER EVENT TRIGGER \"!pgmi_ddl_drop\" DISABLE", "is disabled or dropped"),
        ("DROP EVENT TRIGGER \"!pgmi_ddl_rewrite\"", "is disabled or dropped"),
    ] {
        let client = pair.start(FLAGS);
        pair.source.sql(statement);
        client.wait().failed(&[words, "DDL may have been missed"]);
        pair.source.sql("ALTER EVENT TRIGGER \"!pgmi_ddl_drop\" ENABLE ALWAYS");
    }
}

#[test]
fn a_running_client_shows_drift_until_it_is_mended() {
    let pair = following("CREATE ROLE app; CREATE ROLE heir");
    pair.source.sql("ALTER TABLE t OWNER TO app");
    let mut client = pair
        .failing("drift=return", &format!("run --publication pub {FLAGS} --metrics 127.0.0.1:0"));
    pair.source.sql("REASSIGN OWNED BY app TO heir");
    client.wait_for_log("the schemas have drifted apart");
    wait("the status", || pair.pgmi("status").mentions("the owner of table public.t"));
    assert_eq!(client.metric("schema_differences"), 1.0);
    pair.pgmi("status --json").says(&["\"schema_differences\""]);
    pair.target.sql("REASSIGN OWNED BY app TO heir");
    wait("no drift", || !pair.pgmi("status").mentions("schema drift"));
    assert_eq!(client.metric("schema_differences"), 0.0);
}

#[test]
fn a_mended_index_and_the_mark_of_cluster_arrive_but_an_index_that_the_target_has_dropped_does_not()
{
    let pair = following("");
    pair.source.sql("ALTER TABLE t ADD n int; CREATE INDEX unwanted ON t (n); INSERT INTO t VALUES (1, 1), (2, 1)");
    let mut session = pair.source.session();
    for name in ["mended", "attached"] {
        assert!(
            session
                .error(&format!("CREATE UNIQUE INDEX CONCURRENTLY {name} ON t (n)"))
                .starts_with("23505")
        );
    }
    pair.run(FLAGS).succeeded();
    pair.target.sql("DROP INDEX unwanted");
    pair.source.each(
        "DELETE FROM t WHERE id = 2\nREINDEX INDEX CONCURRENTLY mended\nREINDEX INDEX CONCURRENTLY unwanted\nREINDEX INDEX attached\n\
         ALTER TABLE t ADD UNIQUE USING INDEX attached\nCLUSTER t USING t_pkey",
    );
    pair.run(FLAGS).succeeded();
    assert_eq!(pair.target.rows(INDEXES), ["attached|f", "mended|f", "t_pkey|t"]);
    pair.pgmi("status").says(&["schema drift  the target lacks index public.unwanted"]);
}

#[test]
fn the_cutover_sets_the_mark_of_cluster_and_a_policy_that_only_the_target_has_fails_verify() {
    let pair = Pair::new("");
    pair.source
        .sql("CREATE TABLE t (id int PRIMARY KEY); CREATE POLICY everyone ON t USING (true)");
    pair.publish_as("FOR ALL TABLES");
    pair.run("--copy-schema").succeeded();
    pair.source.sql("DROP POLICY everyone ON t");
    pair.pgmi("verify").exited(1).says(&["only the target has policy everyone on public.t"]);
    pair.target.sql("DROP POLICY everyone ON t");
    pair.source.sql("CLUSTER t USING t_pkey");
    pair.pgmi("cutover --dry-run").succeeded();
    assert_eq!(pair.target.rows(INDEXES), ["t_pkey|f"]);
    pair.pgmi("cutover --no-fence").succeeded();
    assert_eq!(pair.target.rows(INDEXES), ["t_pkey|t"]);
}
