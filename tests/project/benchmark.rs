//! The benchmark and its link work. No time is judged here.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use pgmi_harness::{Install, Link, Role, Shape, connect, target_dir};
use serde_json::Value;

use crate::support::*;

fn bench(arguments: &str, dir: &std::path::Path) -> Command {
    let mut command = Command::new(target_dir().join("release/pgmi-bench"));
    command.current_dir(dir).args(["--runs=1", "--output=out"]).args(arguments.split(' '));
    command
}

fn results(dir: &std::path::Path) -> Vec<Value> {
    let report: Value =
        serde_json::from_str(&fs::read_to_string(dir.join("out/results.json")).unwrap()).unwrap();
    report["results"].as_array().unwrap().clone()
}

#[test]
fn the_link_delays_caps_counts_and_cuts() {
    let server = start_cluster(Role::Source, "");
    let shape = Shape { round_trip: Duration::from_millis(100), bits_per_second: Some(8_000_000) };
    let link = Link::to("127.0.0.1", server.port, shape).unwrap();
    let mut session =
        Session(connect(&format!("host=127.0.0.1 port={} user=postgres", link.port)).unwrap());
    let began = Instant::now();
    session.sql("SELECT repeat('x', 300000)");
    assert!(began.elapsed() >= Duration::from_millis(400));
    assert!((300_000..302_000).contains(&link.bytes()));
    link.cut();
    assert!(session.try_rows("SELECT 1").is_err());
}

#[test]
fn every_scenario_reports_its_figures() {
    let dir = tempfile::tempdir().unwrap();
    let scenarios = [
        "catch-up",
        "first-copy",
        "live",
        "update",
        "delete",
        "pgbench",
        "latency",
        "recovery",
        "reload",
        "cutover",
        "pooler",
        "steady",
        "slow-index",
        "ddl-capture",
    ];
    let arguments = format!(
        "--scenarios {} --workloads bench_copy --rows 2000 --transactions 100 --changes 1000 --scale 1 --peers pgmi --links same-region --forecast",
        scenarios.join(",")
    );
    Process::spawn(&mut bench(&arguments, dir.path()))
        .wait()
        .succeeded()
        .says(&["| bench_copy | 2000 | pgmi |"]);
    let results = results(dir.path());
    assert_eq!(
        results.iter().map(|result| result["scenario"].as_str().unwrap()).collect::<Vec<_>>(),
        scenarios
    );
    for figure in [
        "seconds",
        "wire_bytes",
        "egress_cost",
        "wal_bytes",
        "wal_records",
        "client_memory",
        "recovery_seconds",
        "standby_seconds",
    ] {
        assert!(results[7]["figures"][figure]["median"].as_f64() > Some(0.0), "{figure}");
    }
    let forecast = ["forecast_low", "forecast_high"]
        .map(|end| results[1]["figures"][end]["median"].as_f64().unwrap());
    assert!(0.0 < forecast[0] && forecast[0] < forecast[1], "{forecast:?}");
    assert!(
        fs::read_to_string(dir.path().join("out/catch-up-same-region.svg"))
            .unwrap()
            .contains("bench_copy")
    );
}

#[test]
fn the_target_can_be_far_and_have_a_simulated_disk() {
    let dir = tempfile::tempdir().unwrap();
    let arguments = "--scenarios large-tables,catch-up --workloads events --rows 3000 --peers pgmi --links same-region --far-target --disk simulated";
    Process::spawn(&mut bench(arguments, dir.path()))
        .wait()
        .succeeded()
        .says(&["disk is simulated", "beside the source"]);
    assert_eq!(
        results(dir.path()).len(),
        1 + include_str!("../../bench/large_tables.sql").matches("\n-- shape ").count()
    );
}

#[test]
fn a_whole_database_is_moved_by_pgmi_and_by_its_peers() {
    let dir = tempfile::tempdir().unwrap();
    let arguments =
        "--scenarios move --workloads bench_copy --rows 2000 --peers pg-restore,pgmi --no-bytes";
    Process::spawn(&mut bench(arguments, dir.path())).wait().succeeded();
    let peers: Vec<Value> =
        results(dir.path()).iter().map(|result| result["peer"].clone()).collect();
    assert_eq!(peers, ["pg-restore", "pgmi"]);
}

#[test]
fn a_whole_server_is_moved_with_its_pause_and_its_forecast() {
    let dir = tempfile::tempdir().unwrap();
    let arguments = "--scenarios server --server-shapes large-objects,unlogged --changes 200 --peers pg-restore,pgmi";
    Process::spawn(&mut bench(arguments, dir.path()))
        .wait()
        .succeeded()
        .says(&["Faster than pg-restore"]);
    let results = results(dir.path());
    assert_eq!(
        results.iter().map(|result| result["peer"].clone()).collect::<Vec<_>>(),
        ["pg-restore", "pgmi", "pg-restore", "pgmi"]
    );
    for figure in ["seconds", "client_memory", "forecast_high"] {
        assert!(results[3]["figures"][figure]["median"].is_number(), "{figure}");
    }
}

#[test]
fn every_shape_of_traffic_ends_equal() {
    if !needs_plugin() {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    Process::spawn(&mut bench(
        "--scenarios traffic --changes 1000 --peers pgmi --no-bytes",
        dir.path(),
    ))
    .wait()
    .succeeded();
    assert_eq!(
        results(dir.path()).len(),
        include_str!("../../bench/traffic.sql").matches("\n-- shape ").count()
    );
}

#[test]
fn every_peer_that_is_installed_takes_part() {
    let dir = tempfile::tempdir().unwrap();
    let arguments =
        "--scenarios catch-up --workloads lineitem --rows 5000 --peers all --links same-region";
    Process::spawn(&mut bench(arguments, dir.path())).wait().succeeded();
    let results = results(dir.path());
    let wire_bytes = |peer: &str| {
        let result = results.iter().find(|result| result["peer"] == peer)?;
        result["figures"]["wire_bytes"]["median"].as_f64()
    };
    let sizes = ["pgmi", "pgmi-lz4", "pgmi-none", "native"].map(|peer| wire_bytes(peer).unwrap());
    assert!(sizes.is_sorted(), "{sizes:?}");
    assert!(wire_bytes("plain-native").is_some() && wire_bytes("pgmi-parallel").is_some());
    let installs = [Install::for_source().unwrap(), Install::for_target().unwrap()];
    let has_pglogical = installs.iter().all(|install| install.has_extension("pglogical"));
    assert_eq!(wire_bytes("pglogical").is_some(), has_pglogical);
}

#[test]
fn a_native_subscription_that_keeps_failing_ends_the_benchmark() {
    if Install::for_target().unwrap().major < 15 {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let table =
        "CREATE TABLE t (n int CHECK (current_setting('session_replication_role') = 'origin'))";
    fs::write(dir.path().join("t.sql"), table).unwrap();
    fs::write(dir.path().join("t.csv"), "1\n").unwrap();
    let arguments = "--scenarios catch-up --peers native --table t.sql --csv t.csv";
    Process::spawn(&mut bench(arguments, dir.path())).wait().failed(&["native", "--peers"]);
}

#[test]
fn a_users_csv_runs_on_their_own_servers_and_nothing_is_left_there() {
    if !needs_plugin() {
        return;
    }
    let (pair, dir) = (Pair::new("CREATE TABLE theirs (n int)"), tempfile::tempdir().unwrap());
    fs::write(dir.path().join("trips.sql"), "CREATE TABLE trips (n int PRIMARY KEY, place text)")
        .unwrap();
    fs::write(dir.path().join("trips.csv"), "\u{feff}n;place\r\n1;\"a;b\"\r\n2;NA\r\n").unwrap();
    Process::spawn(Command::new("gzip").arg(dir.path().join("trips.csv"))).wait().succeeded();
    let run = |options: &str| {
        let mut command = bench(
            &format!(
                "--scenarios catch-up --peers floor,plain-native,native,pgmi --table trips.sql --csv trips.csv.gz {options}"
            ),
            dir.path(),
        );
        Process::spawn(command.args([
            "--source",
            &pair.source.conninfo,
            "--target",
            &pair.target.conninfo,
        ]))
        .wait()
    };
    run("--header").failed(&["trips.csv.gz at line 2", "--delimiter"]);
    run("--header --delimiter ; --null NA").succeeded();
    assert_eq!(
        results(dir.path()).iter().map(|result| result["rows"].as_u64()).collect::<Vec<_>>(),
        [Some(2); 4]
    );
    for database in [&pair.source, &pair.target] {
        let objects = ["pg_database", "pg_replication_slots", "pg_subscription", "theirs"]
            .map(|rows| database.count(rows));
        assert_eq!(objects, [3, 0, 0, 0]);
    }
}

#[test]
fn a_citus_cluster_can_be_the_target() {
    if Install::with_citus().unwrap().is_none() {
        return skip("CITUS_PG_CONFIG names no server with Citus");
    }
    let dir = tempfile::tempdir().unwrap();
    let arguments =
        "--citus --scenarios=catch-up,update --workloads=bench_copy --rows=2000 --no-bytes";
    Process::spawn(&mut bench(arguments, dir.path())).wait().succeeded();
    let peers: Vec<Value> =
        results(dir.path()).iter().map(|result| result["peer"].clone()).collect();
    assert_eq!(peers, ["floor", "pgmi", "pgmi"]);
}
