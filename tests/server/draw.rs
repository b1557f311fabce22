//! The features that one seed of the combined test draws, and the data that they need.

use std::time::Duration;

use pgmi_harness::{Link, Role};
use rand::prelude::*;

use super::rig::Servers;
use super::whole::with_three_databases;
use crate::random::whole_migration::draw_installs;
use crate::support::*;

const EXCLUSIONS: &str = "--exclude-database scratch --exclude-schema audit --exclude-table log_*";
const SCHEMA: &str = "CREATE SCHEMA audit; CREATE TABLE audit.trail (n int); CREATE TABLE log_app (id serial PRIMARY KEY, n int);
    CREATE TABLE ledger (id bigserial PRIMARY KEY, account int, hash text); CREATE INDEX ON ledger (hash);
    INSERT INTO ledger (account, hash) SELECT g % 100, md5(g::text) FROM generate_series(1, 15000) g";
/// It is large enough to be loaded by COPY, prefetched for, and shared among jobs.
const LOAD: &str = "SELECT pg_sleep(0.8); INSERT INTO ledger (account, hash) SELECT g % 100, md5(random()::text) FROM generate_series(1, 700) g;
    UPDATE ledger SET account = account + 1 WHERE id IN (SELECT id FROM ledger WHERE hash > (SELECT md5(random()::text)) ORDER BY hash LIMIT 200);
    DELETE FROM ledger WHERE id IN (SELECT id FROM ledger WHERE account < 1000 ORDER BY id LIMIT 700)";
const TO_EXCLUDED: &str = "INSERT INTO log_app (n) VALUES (1); INSERT INTO audit.trail (n) VALUES (1); UPDATE audit.trail SET n = 2 WHERE n = 1;";
const EXCLUDABLE: &str = "SELECT oid::regclass FROM pg_class WHERE relkind = 'r' AND (relname ~ '^log_' OR relname = 'trail')";

#[derive(Debug)]
pub struct Features {
    via: Via,
    pub round_trip_to_target: Duration,
    pub prefetches: bool,
    pub apply_jobs: u32,
    excludes: bool,
}

/// Returns the links through which pgmi reaches the old and the new server too.
pub fn draw(random: &mut StdRng) -> (Features, Servers, [Link; 2]) {
    let [old, new] = draw_installs(random);
    let via = *[Via::Plugin, Via::Pgoutput, Via::Relay].choose(random).unwrap();
    let features = Features {
        via: if via == Via::Plugin && !old.has_plugin() { Via::Relay } else { via },
        round_trip_to_target: Duration::from_millis(*[0, 3].choose(random).unwrap()),
        prefetches: random.random(),
        apply_jobs: random.random_range(1..=3),
        excludes: random.random(),
    };
    eprintln!("{} into {}, {features:?}", old.major, new.major);
    let role = if features.via == Via::Plugin { Role::Source } else { Role::Managed };
    let [source, target] = [(&old, role), (&new, Role::Target)].map(|(install, role)| {
        start_cluster_of(install, role, &format!("{SMALL_BLOCKS}\nmax_connections = 120"))
    });
    let mut servers = with_three_databases(Servers {
        pair: Pair { via: features.via, ..Pair::of(source, target, "") },
    });
    servers.old("shop").sql(SCHEMA);
    Db::create(servers.both()[0], "scratch", "").sql("CREATE TABLE t AS SELECT 1 AS n");
    let pair = &mut servers.pair;
    let links = [
        Pair::link(&pair.source_server, &mut pair.source),
        Pair::delayed_link(&pair.target_server, &mut pair.target, features.round_trip_to_target),
    ];
    (features, servers, links)
}

impl Features {
    pub fn migrate(&self, servers: &Servers) -> Process {
        let exclusions = if self.excludes { EXCLUSIONS } else { "" };
        let arguments =
            format!("migrate --all-databases --apply-jobs {} {exclusions}", self.apply_jobs);
        let mut command = servers
            .pair
            .command_from(if self.prefetches { "failpoints" } else { "release" }, &arguments);
        Process::spawn(command.env("FAILPOINTS", "prefetch=return").env("PGMI_LOG", "pgmi=debug"))
    }

    /// A writer of large transactions on this side. They also change what may be excluded, where that exists.
    pub fn start_load(&self, servers: &Servers, side: usize) -> Writer {
        let others = if side == 0 || !self.excludes { TO_EXCLUDED } else { "" };
        Writer::start(
            &Db::on(servers.both()[side], "shop"),
            &format!("{LOAD}; {others} INSERT INTO ledger (account) VALUES (1000000) RETURNING id"),
        )
    }

    /// DDL on the old server, on what may be excluded.
    pub fn alter_excludable(&self, servers: &Servers, number: u32) {
        if servers.pair.major() >= 11 {
            servers.old("shop").sql(&format!("CREATE TABLE log_{number} AS SELECT 1 AS n; ALTER TABLE audit.trail ADD c{number} int"));
        }
    }

    /// Demands that only the old server has what was excluded. It then removes that there, so that the dumps can be compared.
    #[track_caller]
    pub fn assert_and_remove_excluded(&self, servers: &Servers) {
        if !self.excludes {
            return;
        }
        assert_eq!(servers.new_one("shop").rows(EXCLUDABLE), [""; 0]);
        assert_eq!(servers.pair.target.count("pg_database WHERE datname = 'scratch'"), 0);
        let shop = servers.old("shop");
        assert!(shop.count("log_app") > 0 && shop.count("log_app") == shop.count("audit.trail"));
        shop.sql(&format!("DROP TABLE {}; DROP SCHEMA audit", shop.rows(EXCLUDABLE).join(", ")));
        Db::remove(servers.both()[0], "scratch");
    }
}
