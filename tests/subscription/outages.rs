//! A running client outlasts whatever passes by itself.

use pgmi_harness::Cluster;

use crate::support::*;

const TABLE: &str = "CREATE TABLE t (n int PRIMARY KEY, v text)";

#[track_caller]
fn assert_goes_on(pair: &Pair, client: &mut Process) {
    pair.source.sql("INSERT INTO t SELECT count(*) FROM t");
    pair.settle_or_exit(client);
    pair.assert_equal();
}

fn restart_as_standby(server: &mut Cluster) {
    server.crash().unwrap();
    let signal = server.data_dir().join("standby.signal");
    std::fs::write(&signal, "").unwrap();
    server.hand_over(&signal).unwrap();
    server.resume().unwrap();
}

#[test]
fn either_server_may_restart_as_a_standby_and_be_promoted() {
    let mut pair = Pair::new(TABLE);
    pair.publish();
    let mut client = pair.start("--ddl");
    assert_goes_on(&pair, &mut client);

    restart_as_standby(&mut pair.target_server);
    client.wait_for_log("the target is in recovery");
    pair.pgmi("check --publication pub")
        .failed(&["the target is in recovery", "name the primary in --target"]);
    pair.target.sql("SELECT pg_promote()");
    assert_goes_on(&pair, &mut client);

    let logged = client.log().len();
    restart_as_standby(&mut pair.source_server);
    wait("the client to meet the standby", || {
        let log = client.log().split_off(logged);
        !client.is_running() || log.contains("is in recovery") || log.contains("streaming from")
    });
    pair.source.sql("SELECT pg_promote()");
    pair.source.sql("ALTER TABLE t ADD later int");
    assert_goes_on(&pair, &mut client);
}

#[test]
fn maintenance_may_shut_the_client_out_in_any_way() {
    let mut pair = Pair::new("CREATE ROLE mover SUPERUSER LOGIN");
    let admins = [pair.source.clone(), pair.target.clone()];
    pair.source = Db::create(&pair.source_server, "shop", "");
    pair.target = Db::create(&pair.target_server, "shop", "");
    pair.both(TABLE);
    pair.publish();
    pair.source.use_role("mover");
    pair.target.use_role("mover");
    let mut client = pair.start("");
    for (admin, close, open, said) in [
        (
            0,
            "ALTER DATABASE shop ALLOW_CONNECTIONS false",
            "ALTER DATABASE shop ALLOW_CONNECTIONS true",
            "source: connection",
        ),
        (
            1,
            "ALTER DATABASE shop ALLOW_CONNECTIONS false",
            "ALTER DATABASE shop ALLOW_CONNECTIONS true",
            "target: connection",
        ),
        (1, "ALTER ROLE mover NOLOGIN", "ALTER ROLE mover LOGIN", "is not permitted to log in"),
    ] {
        admins[admin].each(&format!("{close}\nSELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'mover'"));
        client.wait_for_log(said);
        admins[admin].sql(open);
        assert_goes_on(&pair, &mut client);
    }
    client.stop();
    // The same refusal is a mistake in a connection string that has never worked.
    admins[1].sql("ALTER ROLE mover NOLOGIN");
    pair.pgmi("run --publication pub").failed(&["is not permitted to log in", "LOGIN;"]);
}

#[test]
fn a_failover_standby_that_is_away_only_delays_the_stream() {
    let mut pair = Pair::via(Via::Pgoutput, "", TABLE);
    if !pair.needs(17) {
        return;
    }
    pair.publish();
    pair.source.sql("SELECT pg_create_physical_replication_slot('standby', true)");
    let mut client = pair.start("");
    let set = |pair: &Pair, slots: &str| {
        pair.source.each(&format!(
            "ALTER SYSTEM SET synchronized_standby_slots = '{slots}'\nSELECT pg_reload_conf()"
        ))
    };
    set(&pair, "standby");
    wait("status to name the standby", || {
        pair.source.sql("INSERT INTO t SELECT count(*) FROM t");
        !client.is_running() || pair.status()["waiting_for"]["kind"] == "source_standby"
    });
    assert_eq!(client.log().matches("a server says").count(), 1);
    pair.source_server.stop().unwrap();
    pair.source_server.resume().unwrap();
    set(&pair, "");
    assert_goes_on(&pair, &mut client);
}

#[test]
fn a_slow_link_that_still_carries_bytes_is_not_given_up() {
    let mut pair = Pair::streaming(&format!("{TABLE}; INSERT INTO t VALUES (0)"));
    let link = Pair::link(&pair.target_server, &mut pair.target);
    let client = pair.start("--no-copy");
    link.limit_each(Some(100_000));
    pair.source.sql("UPDATE t SET v = repeat('x', 1500000)");
    pair.settle();
    pair.assert_equal();
    assert_eq!(client.metric("retries_total"), 0.0);
}
