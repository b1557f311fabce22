//! A cutover refuses if any of the source's data would stay behind.

use rustix::process::Signal;

use crate::support::*;

const TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, v int, twice int GENERATED ALWAYS AS (v * 2) STORED)";

#[test]
fn each_kind_is_named_by_check_and_refused_until_it_is_accepted() {
    let mut pair = Pair::new("");
    let cases = [
        (14, "TABLE t", "SELECT lo_create(0)", "1 large object(s)", "Large_Objects"),
        (
            14,
            "TABLE t",
            "CREATE UNLOGGED TABLE cache AS SELECT 1",
            "unlogged table(s) public.cache",
            "unlogged",
        ),
        (
            14,
            "TABLE t",
            "CREATE TABLE \"Other\" AS SELECT 1",
            "unpublished table(s) public.\"Other\"",
            "unpublished",
        ),
        (14, "TABLE t WITH (publish = 'insert')", "", "not published for public.t", "unpublished"),
        (15, "TABLE t WHERE (id < 2)", "", "a row filter leaves out of public.t", "unpublished"),
        (15, "TABLE t (id)", "", "a column list leaves out of public.t", "unpublished,unlogged"),
    ];
    for (n, (major, published, more, words, kind)) in cases.into_iter().enumerate() {
        if !pair.needs(major) {
            continue;
        }
        let name = format!("case{n}");
        (pair.source, pair.target) = (
            Db::create(&pair.source_server, &name, ""),
            Db::create(&pair.target_server, &name, ""),
        );
        pair.source.sql(&format!("{TABLE}; INSERT INTO t VALUES (1, 1), (2, 2); {more}"));
        pair.publish_as(&format!("FOR {published}"));
        pair.pgmi("check --publication pub --copy-schema")
            .succeeded()
            .says(&[words, "a cutover would refuse"]);
        pair.run("--copy-schema").succeeded();
        pair.source.sql("DELETE FROM t WHERE id = 1");
        let other_kinds =
            if kind == "Large_Objects" { "unlogged,unpublished" } else { "large-objects" };
        for mode in ["--fence", "--no-fence", "--dry-run"] {
            pair.pgmi(&format!(
                "cutover {mode} --ignore-schema --no-verify --leave-behind {other_kinds}"
            ))
            .failed(&[words, "--leave-behind"]);
        }
        pair.source.sql("INSERT INTO t VALUES (0, 0)");
        pair.pgmi(&format!("cutover --fence --ignore-schema --leave-behind {kind}"))
            .succeeded()
            .says(&["stayed behind: ", words]);
        assert_eq!(pair.target.count("t WHERE id = 0"), 1);
    }
}

#[test]
fn what_holds_no_data_is_no_obstacle_and_the_printed_fixes_move_the_rest() {
    let pair = Pair::new("");
    pair.source.sql(&format!(
        "{TABLE}; CREATE UNLOGGED TABLE cache (n int); CREATE TABLE emptied AS SELECT 1 AS n; DELETE FROM emptied;
         CREATE EXTENSION cube; CREATE TABLE of_extension AS SELECT 1; ALTER EXTENSION cube ADD TABLE of_extension"
    ));
    pair.publish_as(if pair.major() >= 15 { "FOR TABLE t (id, v)" } else { "FOR TABLE t" });
    pair.run("--copy-schema").succeeded();
    pair.pgmi("cutover --dry-run").succeeded();
    pair.source.sql("INSERT INTO cache VALUES (1); INSERT INTO emptied VALUES (2)");
    pair.target.sql("ALTER TABLE cache SET LOGGED");
    for _ in 0..2 {
        let refusal =
            pair.pgmi("cutover --fence").failed(&["would stay behind", "were not blocked"]);
        refusal
            .stderr
            .lines()
            .filter_map(|line| line.split_once("on the source, run: "))
            .for_each(|(_, fix)| pair.source.sql(fix));
    }
    pair.pgmi("cutover --fence --ignore-schema").succeeded();
    assert_eq!(pair.target.value("SELECT * FROM cache, emptied"), "1|2");
}

#[test]
fn data_that_appears_after_the_checks_is_found_behind_the_fence() {
    let pair = Pair::new(&format!("{TABLE}; CREATE UNLOGGED TABLE cache (n int)"));
    pair.publish_as("FOR TABLE t");
    let _client = pair.start("");
    let cutover = pair.suspended_at("prepared", "cutover --fence --ignore-schema");
    pair.source.sql("INSERT INTO cache VALUES (1)");
    cutover.signal(Signal::CONT);
    cutover.wait().failed(&["unlogged table(s) public.cache", "the fence is lifted"]);
    pair.source.sql("DELETE FROM cache");
    pair.pgmi("cutover --fence --ignore-schema").succeeded();
    assert!(
        pair.source
            .session()
            .error("BEGIN READ WRITE; INSERT INTO cache VALUES (2)")
            .contains("has moved")
    );
}
