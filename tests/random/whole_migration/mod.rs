//! A whole migration with drawn options: the copy, streaming, a repair, a fenced cutover and a rollback, while an
//! application writes, a DBA works, and everything is killed and crashed.
//!
//! `PGMI_FAULTS` sets how many faults there are, and `PGMI_FIRST_SEED` which. `PGMI_PG_CONFIGS` lists the servers
//! that versions are drawn from, whose plugins must have been built.

mod application;
mod dba;
mod faults;

use pgmi_harness::{Install, Link, Role};
use rand::prelude::*;

use self::application::Application;
use crate::schema::schema_objects::assert_same_dumps;
use crate::support::*;

const STREAMING_FAULTS: u64 = 12;
const REVERSE_FAULTS: u64 = 3;
const CUTOVER_FAULTS: u64 = 2;
/// The repair is killed once.
const FAULTS_PER_SEED: u64 = STREAMING_FAULTS + 1 + REVERSE_FAULTS + 2 * CUTOVER_FAULTS;

/// All that pgmi may have made in a database or on its server.
const LEFTOVERS: &str = "SELECT 'slot ' || slot_name FROM pg_replication_slots UNION ALL SELECT gid FROM pg_prepared_xacts
    UNION ALL SELECT nspname FROM pg_namespace WHERE nspname LIKE 'pgmi%' UNION ALL SELECT evtname FROM pg_event_trigger
    UNION ALL SELECT pubname FROM pg_publication WHERE pubname <> 'pub' UNION ALL SELECT tgname FROM pg_trigger WHERE tgname LIKE 'pgmi%'
    UNION ALL SELECT proname FROM pg_proc WHERE proname LIKE 'pgmi%' AND proname <> 'pgmi_export'
    UNION ALL SELECT setconfig::text FROM pg_db_role_setting
    UNION ALL SELECT query FROM pg_stat_activity WHERE application_name = 'pgmi'";

const MISHAPS: &str = "SELECT conflicts, missing_rows FROM pgmi.subscription";

struct Migration {
    /// The client, and the commands that a DBA has left running. They end before the servers.
    client: Option<Process>,
    commands: Vec<Process>,
    long_transaction: Option<Session>,
    links: [Link; 2],
    pair: Pair,
    random: StdRng,
    has_ddl: bool,
    /// The publication lists its tables, and at first filters one.
    lists_tables: bool,
    /// The servers have changed their roles.
    is_reversed: bool,
    /// Makes names unique.
    counter: u32,
    partitions: Vec<u32>,
}

pub fn draw_installs(random: &mut StdRng) -> [Install; 2] {
    let listed = std::env::var("PGMI_PG_CONFIGS").unwrap_or_default();
    let listed: Vec<&str> = listed.split_whitespace().collect();
    let [Some(one), Some(other)] = [(); 2].map(|()| listed.choose(random)) else {
        return [Install::for_source().unwrap(), Install::for_target().unwrap()];
    };
    let mut installs = [one, other].map(|path| Install::from_pg_config(path).unwrap());
    installs.sort_by_key(|install| install.major);
    if installs[1].major < 14 {
        installs[1] = Install::for_target().unwrap();
    }
    installs
}

impl Migration {
    fn draw(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let via =
            *[Via::Plugin, Via::Plugin, Via::Pgoutput, Via::Relay].choose(&mut random).unwrap();
        let [has_ddl, lists_tables, via_root]: [bool; 3] = random.random();
        let [old, new] = draw_installs(&mut random);
        let via = if via == Via::Plugin && !old.has_plugin() { Via::Pgoutput } else { via };
        let has_ddl = has_ddl && old.major >= 11;
        let lists_tables = lists_tables && old.major >= 13;
        eprintln!(
            "seed {seed}: {} into {}, {via:?}, ddl {has_ddl}, listed tables {lists_tables}, via root {via_root}",
            old.major, new.major
        );
        let role = if via == Via::Plugin { Role::Source } else { Role::Managed };
        let servers = [(&old, role), (&new, Role::Target)]
            .map(|(install, role)| start_cluster_of(install, role, SMALL_BLOCKS));
        let [source, target] = servers;
        let mut pair = Pair { via, ..Pair::of(source, target, "") };
        pair.source.sql(&pair.for_version(application::SCHEMA));
        let filter = if old.major >= 15 { "WHERE (id % 3 > 0)" } else { "" };
        let tables = match lists_tables {
            true => format!(
                "TABLE acknowledged, accounts, counters, log, events, bulk, documents, ledger {filter}"
            ),
            false => "ALL TABLES".to_owned(),
        };
        pair.publish_as(&format!("FOR {tables} {}", pair.with_via_root(via_root)));
        let links = [
            Pair::link(&pair.source_server, &mut pair.source),
            Pair::link(&pair.target_server, &mut pair.target),
        ];
        Self {
            client: None,
            commands: Vec::new(),
            long_transaction: None,
            links,
            pair,
            random,
            has_ddl,
            lists_tables,
            is_reversed: false,
            counter: 0,
            partitions: Vec::new(),
        }
    }

    /// The database that the application writes to, and the one that follows it.
    fn databases(&self) -> [&Db; 2] {
        if self.is_reversed {
            [&self.pair.target, &self.pair.source]
        } else {
            [&self.pair.source, &self.pair.target]
        }
    }

    /// A command for the subscription that is live, which dies at `crash_point` if there is one.
    fn spawn(&self, arguments: &str, crash_point: Option<&str>) -> Process {
        let mut command = self
            .pair
            .command_from(if crash_point.is_some() { "failpoints" } else { "release" }, arguments);
        let [primary, follower] = self.databases();
        command.env("PGMI_SOURCE", &primary.for_pgmi).env("PGMI_TARGET", &follower.for_pgmi);
        command.env("PGMI_SLOT", if self.is_reversed { "s_reverse" } else { "s" });
        Process::spawn(
            command.envs(crash_point.map(|point| ("FAILPOINTS", format!("{point}=return")))),
        )
    }

    fn run_arguments(&mut self) -> String {
        let scope = match (self.is_reversed, self.has_ddl) {
            (true, _) => "s_reverse --no-copy",
            (false, true) => "pub --copy-schema --ddl",
            (false, false) => "pub --copy-schema",
        };
        let [copy_jobs, apply_jobs] = [(); 2].map(|()| self.random.random_range(1..=3));
        let compression = ["zstd", "lz4", "none"].choose(&mut self.random).unwrap();
        format!(
            "run --publication {scope} --copy-jobs {copy_jobs} --apply-jobs {apply_jobs} --compression {compression}"
        )
    }

    fn start_client(&mut self) {
        let arguments = self.run_arguments();
        self.client = Some(self.spawn(&arguments, None));
    }

    /// Waits until every table streams and has caught up.
    fn settle(&mut self) {
        self.end_long_transaction();
        let [primary, follower] = self.databases();
        let mark = primary.value("SELECT pg_logical_emit_message(true, 'pgmi', '')");
        let is_settled = format!(
            "SELECT lsn >= '{mark}' AND (SELECT bool_and(state = 'ready') FROM pgmi.table_state WHERE is_published) \
             FROM pgmi.subscription WHERE cutover IS DISTINCT FROM 'finished'"
        );
        let (mut session, client) = (follower.session(), self.client.as_mut().unwrap());
        wait("the client to settle", || {
            assert!(client.is_running());
            session.try_rows(&is_settled).is_ok_and(|rows| rows == ["t"])
        });
    }

    fn repair(&mut self) {
        self.settle();
        // Beside a row of another writer's, a table that has to be copied again would stop the client.
        wait("the comparisons", || !self.spawn("status", None).wait().mentions("not yet compared"));
        self.settle();
        self.stop_commands();
        dba::insist(
            &self.pair.target,
            "SET session_replication_role = replica; UPDATE documents SET title = 'wrong' WHERE id = 1; DELETE FROM documents WHERE id = 2;
             UPDATE accounts SET owner = 'wrong' WHERE id = 0; INSERT INTO log VALUES (-1, 'wrong')",
        );
        let killed = self.spawn("verify --repair", None);
        self.pause(1500);
        drop(killed);
        self.spawn("verify --repair --jobs 2", None).wait().succeeded();
    }

    fn cut_over(&mut self) {
        self.settle();
        self.stop_commands();
        let arguments = &format!(
            "cutover --fence {}",
            if self.is_reversed { "" } else { self.pair.reverse_flag() }
        );
        for _ in 0..CUTOVER_FAULTS {
            self.disturb_cutover(arguments);
        }
        self.spawn(arguments, None).wait().succeeded();
        self.client.take().unwrap().wait().succeeded();
        self.pair.assert_equal();
        self.is_reversed ^= true;
    }

    fn assert_nothing_left(&self) {
        let pair = &self.pair;
        pair.pgmi("drop").succeeded();
        let abort = "cutover --abort";
        if self.is_reversed { pair.pgmi(abort) } else { pair.swapped("s_reverse", abort).wait() }
            .succeeded()
            .says(&["the fence is lifted"]);
        for database in [&pair.source, &pair.target] {
            // A backend takes a moment to notice that its client has gone.
            let _ = pgmi_harness::wait_until("", std::time::Duration::from_secs(5), || {
                Ok(database.rows(LEFTOVERS).is_empty())
            });
            assert_eq!(database.rows(LEFTOVERS), [""; 0]);
        }
    }
}

fn check_seed(seed: u64) {
    let mut migration = Migration::draw(seed);
    let on_old = Application::start(&migration.pair.source);
    migration.start_client();
    for _ in 0..STREAMING_FAULTS {
        migration.work_as_dba();
        migration.cause_fault();
    }
    migration.publish_all_rows();
    migration.repair();
    migration.cut_over();
    on_old.assert_all_in(&migration.pair.target);

    if migration.pair.major() >= 14 {
        let on_new = Application::start(&migration.pair.target);
        migration.start_client();
        for _ in 0..REVERSE_FAULTS {
            migration.work_as_dba();
            migration.cause_fault();
        }
        migration.cut_over();
        on_new.assert_all_in(&migration.pair.source);
        assert_eq!(migration.pair.source.value(MISHAPS), "0|0");
    }

    let pair = &migration.pair;
    assert_eq!(pair.target.value(MISHAPS), "0|0");
    migration.assert_nothing_left();
    assert_same_dumps(pair);
    pair.assert_no_crash();
    Application::start(&pair.source).assert_all_in(&pair.source);
}

#[test]
fn a_whole_migration_and_its_rollback_lose_no_acknowledged_write() {
    let (faults, first) = (setting("PGMI_FAULTS", FAULTS_PER_SEED), setting("PGMI_FIRST_SEED", 0));
    for seed in first..first + faults.div_ceil(FAULTS_PER_SEED) {
        let outcome = std::panic::catch_unwind(|| check_seed(seed));
        assert!(outcome.is_ok(), "seed {seed} has failed; PGMI_FIRST_SEED={seed} draws it again");
    }
}
