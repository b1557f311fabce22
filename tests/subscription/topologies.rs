//! More than one subscription, and sources that are not plain primaries.

use pgmi_harness::Role;

use crate::support::*;

#[test]
fn a_target_can_be_a_source_and_its_state_stays_behind() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY)");
    pair.publish_as("FOR ALL TABLES");
    pair.source.sql("INSERT INTO t VALUES (1)");
    let _first = pair.start("");
    pair.target.sql("CREATE PUBLICATION pub FOR ALL TABLES");
    let last_server = start_cluster(Role::Target, "");
    let last = Db::on(&last_server, "postgres");
    let onward = |arguments: &str| {
        let mut command = pair.command(arguments);
        let path = format!("{}:/usr/bin", last_server.install.bin_dir.display());
        command
            .env("PGMI_SOURCE", &pair.target.conninfo)
            .env("PGMI_TARGET", &last.conninfo)
            .env("PGMI_SLOT", "onward");
        Process::spawn(command.env("PATH", path)).wait().succeeded()
    };
    onward("run --publication pub --copy-schema --until now");
    pair.source
        .each("INSERT INTO t SELECT generate_series(2, 20000)\nDELETE FROM t WHERE id % 3 = 0");
    pair.settle();
    assert!(!onward("verify").mentions("pgmi.subscription"));
    pair.source.assert_same(&last, &["public.t".into()]);
    assert_eq!(last.rows("SELECT slot FROM pgmi.subscription"), ["onward"]);
}

#[test]
fn several_subscriptions_share_one_target() {
    let pair = Pair::new("CREATE TABLE a (n int); CREATE TABLE b (n int)");
    pair.publish_as("FOR TABLE a");
    pair.source.sql("CREATE PUBLICATION second FOR TABLE b; CREATE PUBLICATION again FOR TABLE a");
    let mut clients = [
        pair.spawn(""),
        Process::spawn(&mut pair.command("run --publication second --slot second")),
    ];
    clients.iter_mut().for_each(|client| client.wait_for_log("streaming from"));
    pair.source
        .each("INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)\nINSERT INTO b VALUES (3)");
    pair.target.wait_for("(SELECT count(*) FROM a) + (SELECT count(*) FROM b) = 3");
    drop(clients);
    pair.pgmi("drop --slot second").succeeded();
    pair.pgmi("run --publication again --slot again --no-copy --until now").succeeded();
    pair.pgmi("resync a").failed(&["another subscription also fills it"]);
    pair.pgmi("verify").succeeded();
    pair.assert_equal();
}

#[test]
fn source_and_target_may_be_two_databases_of_one_server_but_not_the_same_one() {
    let mut pair = Pair::new("CREATE TABLE t (n int)");
    pair.publish();
    pair.source.sql("INSERT INTO t VALUES (1)");
    pair.target = pair.source.clone();
    pair.run("--no-copy").failed(&["the same database"]);
    pair.target = Db::create(&pair.source_server, "copy", "");
    pair.run("--copy-schema").succeeded();
    pair.source.sql("INSERT INTO t VALUES (2)");
    pair.pgmi("cutover --no-fence").succeeded();
    pair.assert_equal();
}

#[test]
fn a_standby_can_be_the_source_from_16_on() {
    let mut pair = Pair::with("hot_standby_feedback = on", "CREATE TABLE t (n int)");
    if !pair.needs(16) {
        return;
    }
    pair.publish();
    pair.source.sql("INSERT INTO t VALUES (1)");
    let mut standby = pair.source_server.base_backup(true).unwrap();
    standby.resume().unwrap();
    pair.source.for_pgmi = standby.conninfo("postgres");
    let mut first = pair.spawn("--until now");
    // A standby's slot waits for the primary to log its running transactions.
    wait("the first copy", || {
        !pair.source.value("SELECT pg_log_standby_snapshot()").is_empty() && !first.is_running()
    });
    first.wait().succeeded();
    pair.source.sql("INSERT INTO t VALUES (2)");
    Db::on(&standby, "postgres").wait_for("(SELECT count(*) = 2 FROM t)");
    pair.run("").succeeded();
    pair.assert_equal();
}
