//! One client, left alone for a long time.

use std::time::{Duration, Instant};

use pgmi_harness::Role;

use crate::support::*;

const BETWEEN_RESTARTS: Duration = Duration::from_secs(45);

/// `PGMI_SOAK_SECONDS` sets its length.
#[test]
#[ignore = "slow"]
fn a_client_outlasts_pgbench_ddl_and_restarts_with_flat_memory() {
    let seconds = setting("PGMI_SOAK_SECONDS", 300);
    let settings = "autovacuum = on";
    let mut pair =
        Pair::of(start_cluster(Role::Source, settings), start_cluster(Role::Target, settings), "");
    let pgbench = |pair: &Pair, arguments: &str| {
        Process::spawn(
            pair.source_server
                .tool("pgbench")
                .args(arguments.split(' '))
                .arg(&pair.source.conninfo),
        )
    };
    pgbench(&pair, "--initialize --scale=2").wait().succeeded();
    pair.publish_as("FOR ALL TABLES");
    let mut client = pair.start("--copy-schema --ddl");

    let began = Instant::now();
    let mut memory = Vec::new();
    let mut tables = 0;
    for round in 0.. {
        let traffic = pgbench(&pair, "--no-vacuum --client=2 --rate=200 --time=600");
        let round_began = Instant::now();
        while round_began.elapsed() < BETWEEN_RESTARTS {
            tables += 1;
            pair.source.each(&format!(
                "CREATE TABLE job_{tables} (id int PRIMARY KEY, note text); INSERT INTO job_{tables} SELECT generate_series(1, 100)
                 ALTER TABLE job_{tables} ADD done bool DEFAULT false; UPDATE job_{tables} SET done = id % 2 = 0; CREATE INDEX ON job_{tables} (done)
                 DROP TABLE IF EXISTS job_{}
                 SELECT pg_sleep(1)",
                tables - 5_i32
            ).replace("job_-", "none_"));
        }
        memory.push(client.memory("RssAnon"));
        assert!(client.is_running());
        if began.elapsed().as_secs() >= seconds {
            break;
        }
        let server = if round % 2 == 0 { &mut pair.source_server } else { &mut pair.target_server };
        if round % 4 < 2 { server.stop() } else { server.crash() }.unwrap();
        server.resume().unwrap();
        drop(traffic);
    }
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
    pair.pgmi("verify").succeeded();
    eprintln!(
        "{} s, {} restarts, {tables} tables, {} transactions, {} retries; kB after each round: {memory:?}",
        began.elapsed().as_secs(),
        memory.len() - 1,
        client.metric("transactions_total"),
        client.metric("retries_total"),
    );
    let (first, second) = memory.split_at(memory.len() / 2);
    assert!(*second.iter().max().unwrap() < first.iter().max().unwrap() + (8 << 10));
}
