//! `pgmi cutover --fence`.

use rustix::process::Signal;

use crate::support::*;

/// Schema public has another owner and other grants on 14, which would refuse a cutover from there.
pub const TABLE: &str =
    "ALTER SCHEMA public OWNER TO postgres; GRANT ALL ON SCHEMA public TO PUBLIC;
    CREATE TABLE t (id serial PRIMARY KEY, v text)";
pub const INSERT: &str = "INSERT INTO t DEFAULT VALUES RETURNING id";
/// As some drivers write it.
pub const INSERT_ANYWAY: &str =
    "BEGIN READ WRITE; INSERT INTO t DEFAULT VALUES RETURNING id; COMMIT";

#[track_caller]
pub fn assert_fenced(database: &Db) {
    for statements in [INSERT, INSERT_ANYWAY, "CREATE TABLE other ()"] {
        assert!(database.session().error(statements).starts_with("25006"));
    }
}

/// Nothing of a fence or of a way back is left.
#[track_caller]
fn assert_undone(pair: &Pair) {
    pair.source.sql(INSERT);
    for left in [
        "pg_trigger WHERE NOT tgisinternal",
        "pg_db_role_setting",
        "pg_namespace WHERE nspname = 'pgmi'",
    ] {
        assert_eq!(pair.source.count(left), 0, "{left}");
    }
    assert_eq!(pair.target.count("pg_publication") + pair.target.count("pg_replication_slots"), 0);
}

#[test]
fn no_acknowledged_write_is_lost_and_no_later_one_is_taken() {
    let mut pair = Pair::new("");
    pair.source.sql(&format!(
        "{TABLE}; CREATE MATERIALIZED VIEW m AS SELECT count(*) FROM t; CREATE TABLE parted (n int) PARTITION BY LIST (n);
         CREATE TABLE leaf PARTITION OF parted DEFAULT; CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TRIGGER own BEFORE INSERT ON t FOR EACH ROW EXECUTE PROCEDURE f(); ALTER TABLE t ENABLE ALWAYS TRIGGER own"
    ));
    pair.publish();
    let client = pair.start("--copy-schema --ddl");
    let writers = [INSERT, INSERT_ANYWAY].map(|insert| Writer::start(&pair.source, insert));
    let mut pooled = pair.source.session();
    pair.pgmi("cutover --fence").succeeded().says(&[
        "equal           public.t",
        "writes were paused for",
        "cutover complete",
    ]);
    client.wait().succeeded().says(&["a cutover has finished the subscription"]);
    assert!(pooled.try_rows(INSERT).is_err());
    assert_fenced(&pair.source);
    for write in ["INSERT INTO parted VALUES (1)", "TRUNCATE leaf"] {
        assert!(
            pair.source
                .session()
                .error(&format!("BEGIN READ WRITE; {write}"))
                .contains("has moved")
        );
    }
    for writer in writers {
        writer.assert_all_in(&pair.target, "t");
    }
    pair.assert_equal();
    assert_eq!(pair.target.rows("SELECT tgname, tgenabled FROM pg_trigger"), ["own|A"]);
    assert_eq!(
        pair.target.value("SELECT count > 0, nextval('t_id_seq') > (SELECT max(id) FROM t) FROM m"),
        "t|t"
    );
    assert_eq!(pair.source.count("pg_replication_slots"), 0);

    for command in [
        "run --publication pub",
        "check --publication pub",
        "verify --repair",
        "resync --all",
        "cutover --abort",
    ] {
        pair.pgmi(command).failed(&["finished"]);
    }
    pair.pgmi("status").succeeded().says(&["the target is the primary"]);
    pair.pgmi("cutover --fence").succeeded();
    pair.pgmi("cutover --fence --reverse").failed(&["not kept for a way back"]);
    pair.pgmi("drop").succeeded().says(&["stays read-only"]);
    assert_fenced(&pair.source);
    // A copy of the schema leaves the fence behind.
    pair.target = Db::create(&pair.target_server, "again", "");
    pair.run("--copy-schema").succeeded();
    pair.target.sql("INSERT INTO t VALUES (-1)");
    assert_eq!(pair.target.rows("SELECT tgname FROM pg_trigger"), ["own"]);
    pair.pgmi("cutover --fence").failed(&["the fence of an earlier cutover"]);
    pair.pgmi("cutover --abort").succeeded().says(&["the fence is lifted"]);
    pair.source.sql(INSERT);
}

#[test]
fn a_difference_refuses_it_before_any_write_is_blocked() {
    let pair = Pair::streaming(TABLE);
    let _client = pair.start("--no-copy");
    let mut application = pair.source.session();
    pair.target.sql("INSERT INTO t VALUES (-1); CREATE INDEX ON t (v)");
    pair.pgmi("cutover --fence --no-verify")
        .failed(&["the schemas differ in 1 place", "were not blocked"]);
    pair.pgmi("cutover --fence --ignore-schema")
        .failed(&["extra      (id)=(-1)", "were not blocked"]);
    application.sql(INSERT);
    assert_undone(&pair);
    pair.pgmi("cutover --fence --ignore-schema --no-verify").succeeded();
}

#[test]
fn a_table_whose_rows_the_stream_has_missed_is_compared_even_without_verify() {
    let pair = Pair::streaming(TABLE);
    pair.source.sql(INSERT);
    pair.catch_up();
    pair.source.sql("ALTER TABLE t ALTER v TYPE text USING 'computed'");
    pair.pgmi("cutover --fence --no-verify").failed(&["their values differ", "were not blocked"]);
}

#[test]
fn an_open_transaction_is_ended_and_a_prepared_one_is_waited_for() {
    let pair = Pair::streaming(TABLE);
    let _client = pair.start("--no-copy");
    pair.source.sql(&format!("BEGIN; {INSERT}; PREPARE TRANSACTION 'old'"));
    pair.pgmi("cutover --fence --no-verify --max-pause 1s")
        .failed(&["prepared transaction 'old'", "were not blocked"]);
    pair.source.sql("COMMIT PREPARED 'old'");

    let [mut open, mut late] = [(); 2].map(|()| pair.source.open(&format!("BEGIN; {INSERT}")));
    // The transaction is prepared after the last look before the fence.
    let mut slow = pair.command_from("failpoints", "cutover --fence --no-verify --max-pause 5m");
    let cutover = Process::spawn(slow.env("FAILPOINTS", "cutover-prepared=sleep(2000)"));
    pair.source.wait_for("to_regnamespace('pgmi') IS NOT NULL");
    late.sql("PREPARE TRANSACTION 'late'");
    pair.source.wait_for("EXISTS (SELECT FROM pg_db_role_setting)");
    wait("the session to be ended", || open.try_rows("SELECT").is_err());
    pair.source.sql("COMMIT PREPARED 'late'");
    cutover.wait().succeeded();
    assert_eq!(pair.target.rows("SELECT id FROM t ORDER BY 1"), ["1", "3"]);
    assert_fenced(&pair.source);
}

#[test]
fn a_drain_that_does_not_end_or_a_signal_lifts_the_fence() {
    let mut pair = Pair::streaming(TABLE);
    pair.source.for_pgmi += " target_session_attrs=read-write";
    let _client = pair.start("--no-copy");
    for (flags, words) in [
        ("--max-pause 3s", "waiting for the target to catch up"),
        ("--max-pause 5m", "interrupted"),
    ] {
        let mut slow = pair
            .command_from("failpoints", &format!("cutover --fence --reverse --no-verify {flags}"));
        let mut cutover = Process::spawn(slow.env("FAILPOINTS", "cutover-fenced=sleep(1000)"));
        pair.source.wait_for("EXISTS (SELECT FROM pg_db_role_setting)");
        // The client cannot store its position.
        let lock = pair.target.open("BEGIN; SELECT FROM pgmi.subscription FOR SHARE");
        if words == "interrupted" {
            assert!(cutover.is_running());
            cutover.signal(Signal::INT);
        }
        pair.source.wait_for("NOT EXISTS (SELECT FROM pg_db_role_setting)");
        drop(lock);
        cutover.wait().failed(&[words, "the fence is lifted"]);
        assert_undone(&pair);
    }
    pair.settle();
    pair.assert_equal();
}

#[test]
fn a_long_transaction_or_a_target_that_stands_still_is_named_before_the_fence() {
    let pairs = [(); 2].map(|()| Pair::streaming(TABLE));
    let _clients = pairs.each_ref().map(|pair| pair.start("--no-copy"));
    let mut open = pairs[0].source.open(&format!("BEGIN; {INSERT}"));
    let _lock = pairs[1].target.open("BEGIN; LOCK t");
    pairs[1].source.sql(INSERT);
    let [first, second] =
        pairs.each_ref().map(|pair| Process::spawn(&mut pair.command("cutover --fence")));
    let process = format!("process {}", open.value("SELECT pg_backend_pid()"));
    first.wait().failed(&["a snapshot has waited 30s", &process, "were not blocked"]);
    second.wait().failed(&["has not moved for 30s", "were not blocked"]);
    open.sql("COMMIT");
}

pub const PHASES: [&str; 9] = [
    "preparing",
    "reverse-slot",
    "prepared",
    "paused",
    "fenced",
    "drained",
    "finishing",
    "committing",
    "finished",
];

fn kill_at(pair: &Pair, phase: &str) {
    let mut command = pair.command_from("failpoints", "cutover --fence --reverse --no-verify");
    let output =
        Process::spawn(command.env("FAILPOINTS", format!("cutover-{phase}=return"))).wait();
    assert_eq!(output.code, None, "{phase} was not reached: {output:?}");
}

#[test]
fn a_kill_in_each_phase_is_undone_by_abort() {
    let pair = Pair::streaming(TABLE);
    let mut client = pair.start("--no-copy");
    let writer = Writer::start(&pair.source, INSERT);
    for phase in &PHASES[..8] {
        kill_at(&pair, phase);
        pair.pgmi("cutover --no-fence").failed(&["--abort"]);
        if *phase == "finishing" {
            pair.swapped("s_reverse", "run --publication s_reverse --no-copy")
                .wait()
                .failed(&["loop"]);
        }
        pair.pgmi("cutover --abort").succeeded().says(&["is undone"]);
        assert_undone(&pair);
        writer.wait_for_more();
    }
    pair.pgmi("cutover --abort").succeeded().says(&["no cutover to undo"]);
    writer.assert_all_in(&pair.source, "t");
    pair.settle_or_exit(&mut client);
    pair.assert_equal();
}

#[test]
fn a_kill_in_each_phase_is_followed_by_a_second_run() {
    for phase in PHASES {
        let pair = Pair::streaming(TABLE);
        pair.catch_up();
        let writer = Writer::start(&pair.source, INSERT_ANYWAY);
        kill_at(&pair, phase);
        pair.pgmi("cutover --fence --reverse").succeeded().says(&["cutover complete"]);
        assert_fenced(&pair.source);
        writer.assert_all_in(&pair.target, "t");
        assert_eq!(pair.source.count("pg_replication_slots"), 0);
        pair.target.sql(INSERT);
        pair.swapped("s_reverse", "run --publication s_reverse --until now").wait().succeeded();
        pair.assert_equal();
    }
}

#[test]
fn an_owner_who_is_no_superuser_is_told_what_is_lacking() {
    let mut pair = Pair::streaming(&format!(
        "{TABLE}; CREATE ROLE mover LOGIN REPLICATION; CREATE ROLE app LOGIN; GRANT ALL ON t, t_id_seq TO app; GRANT SELECT ON t, t_id_seq TO mover"
    ));
    pair.source.use_role("mover");
    let _client = pair.start("--no-copy");
    let as_app =
        Db { conninfo: format!("{} user=app", pair.source.conninfo), ..pair.source.clone() };
    let writer = Writer::start(&as_app, INSERT_ANYWAY);
    let cutover = "cutover --fence --ignore-schema";
    pair.source.sql(&pair.pgmi(cutover).failed(&["cannot block writes"]).fixes("source"));
    pair.source
        .sql(&pair.pgmi(cutover).failed(&["may neither end the sessions of app"]).fixes("source"));
    let mut superuser = pair.source.session();
    pair.pgmi(cutover).succeeded();
    assert!(superuser.error(INSERT).contains("has moved"));
    writer.assert_all_in(&pair.target, "t");
}

#[test]
fn a_writer_that_the_fence_cannot_stop_is_noticed() {
    let pair = Pair::streaming(TABLE);
    let _client = pair.start("--no-copy");
    let mut slow = pair.command_from("failpoints", "cutover --fence --max-pause 5m");
    let cutover = Process::spawn(slow.env("FAILPOINTS", "cutover-drained=sleep(2000)"));
    let _writer = Writer::start(
        &pair.source,
        &format!("SET session_replication_role = replica; COMMIT; {INSERT_ANYWAY}"),
    );
    cutover.wait().failed(&["although the fence was up", "the fence is lifted"]);
}

#[test]
fn an_attempt_that_wakes_after_another_has_finished_leaves_the_fence_up() {
    for phase in ["preparing", "paused", "fenced", "committing"] {
        let mut pair = Pair::streaming(TABLE);
        let _client = pair.start("--no-copy");
        let first = pair.suspended_at(phase, "cutover --fence --reverse --max-pause 5m");
        pair.target_server.crash().unwrap();
        pair.target_server.resume().unwrap();
        pair.pgmi("cutover --fence --reverse").succeeded();
        first.signal(Signal::INT);
        first.signal(Signal::CONT);
        assert!(!first.wait().mentions("takes writes again"));
        assert_fenced(&pair.source);
        assert_eq!(pair.target.count("pg_replication_slots"), 1);
    }
}

#[test]
fn abort_ends_a_suspended_attempt_and_every_read_only_session() {
    let mut pair = Pair::streaming(TABLE);
    pair.catch_up();
    let first = pair.suspended_at("committing", "cutover --fence --max-pause 5m");
    pair.pgmi("cutover --fence").failed(&["another pgmi cutover is running", "--abort"]);
    // Over a slow link, many sessions begin between any two of its statements.
    let _link = Pair::delayed_link(
        &pair.source_server,
        &mut pair.source,
        std::time::Duration::from_millis(60),
    );
    let (mut abort, mut pool) = (Process::spawn(&mut pair.command("cutover --abort")), Vec::new());
    while abort.is_running()
        && pair.source.session().try_rows("SELECT 1 / count(*) FROM pg_db_role_setting").is_ok()
    {
        pool.extend(pgmi_harness::connect(&pair.source.conninfo).ok().map(Session));
        pool.drain(..pool.len().saturating_sub(20));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    abort.wait().succeeded().says(&["the fence is lifted"]);
    assert_eq!(pool.len(), 20);
    assert!(
        pool.iter_mut().all(|session| session.try_rows("SHOW transaction_read_only").ok()
            != Some(vec!["on".into()]))
    );
    first.signal(Signal::CONT);
    first.wait().exited(1);
    assert_undone(&pair);
}

#[test]
fn abort_gets_in_whatever_asks_for_a_writable_session() {
    let pair = Pair::streaming(TABLE);
    pair.catch_up();
    let services = pair.source_server.dir().join("services");
    std::fs::write(&services, "[rw]\ntarget_session_attrs=read-write\noptions=-c work_mem=5MB\n")
        .unwrap();
    for variable in [("PGTARGETSESSIONATTRS", "read-write"), ("PGSERVICE", "rw")] {
        kill_at(&pair, "fenced");
        let mut abort = pair.command("cutover --abort");
        Process::spawn(abort.env("PGSERVICEFILE", &services).env(variable.0, variable.1))
            .wait()
            .succeeded();
        assert_undone(&pair);
    }
    if !pair.needs(17) {
        return;
    }
    kill_at(&pair, "fenced");
    pair.source.sql(
        "BEGIN READ WRITE; CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.t DEFAULT VALUES; END';
         CREATE EVENT TRIGGER note ON login EXECUTE PROCEDURE note(); COMMIT",
    );
    assert!(pgmi_harness::connect(&pair.source.conninfo).is_err());
    pair.pgmi("cutover --abort").succeeded();
    assert_undone(&pair);
}

#[test]
fn a_restored_dump_of_the_old_server_takes_writes_and_can_be_moved() {
    let mut pair = Pair::streaming(TABLE);
    pair.catch_up();
    pair.pgmi("cutover --fence").succeeded();
    pair.pgmi("drop").succeeded();
    let (file, old) = (pair.source_server.dir().join("dump"), pair.source.clone());
    Process::spawn(
        pair.source_server.tool("pg_dump").args(["-Fc", &old.conninfo, "-f"]).arg(&file),
    )
    .wait()
    .succeeded();
    let admin = Db::on(&pair.source_server, "template1");
    admin.sql("CREATE DATABASE restored TEMPLATE template0");
    (pair.source, pair.target) =
        (Db::on(&pair.source_server, "restored"), Db::create(&pair.target_server, "again", ""));
    Process::spawn(
        pair.source_server.tool("pg_restore").args(["-d", &pair.source.conninfo]).arg(&file),
    )
    .wait()
    .succeeded();
    assert_eq!(pair.source.count("pg_trigger"), 1);
    pair.source.sql(INSERT);
    assert_fenced(&old);
    pair.run("--copy-schema").succeeded();
    kill_at(&pair, "fenced");
    assert_fenced(&pair.source);
    pair.pgmi("cutover --abort").succeeded();
    assert_eq!(pair.source.count("pg_trigger"), 0);
}
