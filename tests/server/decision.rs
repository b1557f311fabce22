//! One row decides for all databases.

use super::rig::Servers;
use super::whole::{DATABASES, three_databases};
use crate::support::*;

fn killed_at(servers: &Servers, point: &str, command: &str) {
    assert_eq!(
        servers.spawn_failing(&format!("cutover-{point}=return"), command).wait().code,
        None
    );
}

fn finished(servers: &Servers) -> [u64; 3] {
    DATABASES
        .map(|name| servers.new_one(name).count("pgmi.subscription WHERE cutover = 'finished'"))
}

#[test]
fn before_the_decision_all_go_back_and_after_it_all_go_on() {
    let mut servers = three_databases("", "");
    servers.catch_up("");
    killed_at(&servers, "committing", "cutover --fence --reverse");
    servers.pgmi("status").succeeded().says(&["has begun; if it was killed"]);
    servers.pgmi("drop").failed(&["is running, or was killed"]);
    servers.pgmi("cutover --abort").succeeded().says(&["the fence is lifted"]);
    assert_eq!(
        (servers.takes_writes(&DATABASES), finished(&servers)),
        ([vec![true; 3], vec![true; 3]], [0; 3])
    );

    servers.old("shop").sql("UPDATE carts SET items = 9");
    killed_at(&servers, "decided", "cutover --fence");
    assert_eq!(finished(&servers), [0; 3]);
    // The crash empties the unlogged table.
    servers.pair.target_server.crash().unwrap();
    servers.pair.target_server.resume().unwrap();
    servers.pgmi("status").succeeded().says(&["decided, but not finished"]);
    servers.pgmi("cutover --abort").failed(&["it has finished"]);
    assert_eq!(
        (servers.takes_writes(&DATABASES), finished(&servers)),
        ([vec![false; 3], vec![true; 3]], [1; 3])
    );
    servers.pgmi("cutover --fence").succeeded();
    servers.pgmi("drop").succeeded();
    servers.assert_same_dumps();
}

#[test]
fn one_database_that_cannot_be_stopped_leaves_all_on_the_source() {
    let servers = three_databases("", "");
    servers.catch_up("");
    let hook = "--on-pause=true";
    let attempt = servers.spawn_failing(
        "cutover-paused=1*return(stop)",
        &format!("cutover --fence --max-pause 1h {hook}"),
    );
    attempt.wait_until_suspended();
    Db::create(servers.both()[0], "sudden", "");
    attempt.signal(rustix::process::Signal::CONT);
    attempt.wait().failed(&["has not yet begun with database sudden", "the fence is lifted"]);
    assert_eq!(
        (servers.takes_writes(&DATABASES), finished(&servers)),
        ([vec![true; 3], vec![true; 3]], [0; 3])
    );
    servers.pgmi("cutover --fence").failed(&["has not yet begun with database sudden"]);

    let slot = servers.new_one("shop").value("SELECT slot FROM pgmi.subscription");
    let mut alone = servers.pair.command(&format!("cutover --fence --slot {slot}"));
    alone
        .env("PGMI_SOURCE", servers.old("shop").for_pgmi)
        .env("PGMI_TARGET", servers.new_one("shop").for_pgmi);
    Process::spawn(&mut alone).wait().failed(&["whose databases change sides together"]);
}

#[test]
fn the_move_is_found_from_any_of_its_databases_and_a_cutover_needs_no_fence() {
    let mut servers = three_databases("", "");
    servers.catch_up("--exclude-database postgres");
    servers.pair.target = servers.new_one("files");
    let status: serde_json::Value =
        serde_json::from_str(&servers.pgmi("status --json").succeeded().stdout).unwrap();
    assert_eq!(
        [&status["databases"][0]["database"], &status["databases"][1]["database"]],
        ["files", "shop"]
    );
    servers.pgmi("resync docs").succeeded();
    servers.pgmi("cutover --no-fence").succeeded();
    servers.old("files").sql("SELECT lo_put(777, 0, 'late')");
    servers.pgmi("drop").failed(&["database files: ", "a large object was written to"]);
    assert_eq!(servers.pair.source.count("pg_replication_slots"), 2);
}
