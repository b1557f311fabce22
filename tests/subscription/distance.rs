//! Every command works with a server far from the client.

use std::time::Duration;

use pgmi_harness::Role;

use crate::ddl::replay::FLAGS;
use crate::support::*;

const ROUND_TRIP: Duration = Duration::from_millis(300);

fn far_pair(is_source_far: bool, round_trip: Duration) -> (Pair, pgmi_harness::Link) {
    let mut pair = Pair::of(start_cluster(Role::Source, ""), start_cluster(Role::Source, ""), "");
    pair.source.sql("CREATE TABLE t (id serial PRIMARY KEY, n int); INSERT INTO t (n) SELECT generate_series(1, 100)");
    pair.publish_as("FOR ALL TABLES");
    let link = match is_source_far {
        true => Pair::delayed_link(&pair.source_server, &mut pair.source, round_trip),
        false => Pair::delayed_link(&pair.target_server, &mut pair.target, round_trip),
    };
    (pair, link)
}

fn migrate(is_source_far: bool, round_trip: Duration) {
    let (pair, _link) = far_pair(is_source_far, round_trip);
    pair.pgmi(&format!("check --publication pub {FLAGS}")).succeeded();
    let mut client = pair.start(FLAGS);
    pair.settle_or_exit(&mut client);
    let writer =
        Writer::start(&pair.source, "INSERT INTO t (n) SELECT 0 FROM pg_sleep(0.05) RETURNING id");
    pair.source.sql("ALTER TABLE t ADD note text");
    pair.pgmi("status").succeeded().says(&["streaming"]);
    pair.target.sql("UPDATE t SET n = -1 WHERE id = 1");
    pair.pgmi("verify t --repair").succeeded().says(&["repaired"]);
    pair.pgmi("resync t").succeeded();
    pair.pgmi("cutover --fence --reverse").succeeded();
    client.wait().succeeded();
    writer.assert_all_in(&pair.target, "t");
    pair.assert_equal();
    pair.pgmi("rollback").succeeded();
    pair.pgmi("drop").succeeded();
}

/// With no client running, each command does the replicating itself.
fn repair_and_skip(is_source_far: bool) {
    let (pair, _link) = far_pair(is_source_far, ROUND_TRIP);
    pair.run("--copy-schema").succeeded();
    pair.target.sql("INSERT INTO t VALUES (101, 0)");
    pair.source.sql("INSERT INTO t (n) VALUES (1), (2)");
    pair.pgmi(&format!("skip --lsn {}", pair.run("").exited(1).commit_lsn())).succeeded();
    pair.pgmi("verify --repair").succeeded().says(&["repaired"]);
    pair.assert_equal();
}

#[test]
fn a_migration_works_with_the_target_100_ms_away() {
    migrate(false, Duration::from_millis(100));
}

#[test]
#[ignore = "it waits for thousands of round trips"]
fn a_migration_works_with_the_target_300_ms_away() {
    migrate(false, ROUND_TRIP);
}

#[test]
#[ignore = "it waits for thousands of round trips"]
fn a_migration_works_with_the_source_300_ms_away() {
    migrate(true, ROUND_TRIP);
}

#[test]
#[ignore = "it waits for thousands of round trips"]
fn commands_that_stand_in_for_the_client_work_with_the_target_300_ms_away() {
    repair_and_skip(false);
}

#[test]
#[ignore = "it waits for thousands of round trips"]
fn commands_that_stand_in_for_the_client_work_with_the_source_300_ms_away() {
    repair_and_skip(true);
}
