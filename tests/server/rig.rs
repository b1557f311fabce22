use pgmi_harness::{Cluster, Role};

use crate::support::*;

/// Two servers, which pgmi reaches through their databases `postgres`. The move's slot is `s`.
pub struct Servers {
    pub pair: Pair,
}

impl Servers {
    /// Runs each line on the old server.
    pub fn new(lines: &str) -> Self {
        Self::with("", "", lines)
    }

    pub fn with(old_settings: &str, new_settings: &str, lines: &str) -> Self {
        let pair = Pair::of(
            start_cluster(Role::Source, old_settings),
            start_cluster(Role::Target, new_settings),
            "",
        );
        pair.source.each(&pair.for_version(lines));
        Self { pair }
    }

    pub fn old(&self, database: &str) -> Db {
        Db::on(&self.pair.source_server, database)
    }

    pub fn new_one(&self, database: &str) -> Db {
        Db::on(&self.pair.target_server, database)
    }

    pub fn both(&self) -> [&Cluster; 2] {
        [&self.pair.source_server, &self.pair.target_server]
    }

    pub fn spawn_failing(&self, points: &str, arguments: &str) -> Process {
        let mut command = self
            .pair
            .command_from(if points.is_empty() { "release" } else { "failpoints" }, arguments);
        Process::spawn(command.env("FAILPOINTS", points))
    }

    pub fn spawn(&self, arguments: &str) -> Process {
        self.spawn_failing("", arguments)
    }

    pub fn pgmi(&self, arguments: &str) -> Output {
        self.spawn(arguments).wait()
    }

    /// Cuts over. If the source is new enough for a way back, it then runs these statements on the target, and rolls back.
    #[track_caller]
    pub fn go_there_and_back(&self, statements: &str) {
        self.pgmi(&format!("cutover --fence {}", self.pair.reverse_flag())).succeeded();
        if self.pair.major() >= 14 {
            self.pair.target.sql(statements);
            self.pgmi("rollback").succeeded();
        }
    }

    /// Moves all databases as they are now.
    #[track_caller]
    pub fn catch_up(&self, flags: &str) -> Output {
        self.pgmi(&format!("migrate --all-databases --until now {flags}")).succeeded()
    }

    /// Whether each of these databases takes writes, on the old server and on the new one.
    pub fn takes_writes(&self, databases: &[&str]) -> [Vec<bool>; 2] {
        let takes = |server: &Cluster, name: &str| {
            Db::on(server, name).value("SHOW default_transaction_read_only") == "off"
        };
        self.both().map(|server| databases.iter().map(|name| takes(server, name)).collect())
    }

    /// Demands that neither server has anything of pgmi's, but for the fences on the one that is `fenced`.
    #[track_caller]
    pub fn assert_clean(&self, fenced: Option<usize>) {
        for (side, server) in self.both().into_iter().enumerate() {
            let home = Db::on(server, "postgres");
            assert_eq!(home.rows("SELECT slot_name FROM pg_replication_slots UNION ALL SELECT datname FROM pg_database WHERE datname ~ 'pgmi'"), [""; 0]);
            for name in home.rows("SELECT datname FROM pg_database WHERE NOT datistemplate") {
                let mut left = Db::on(server, &name).rows(
                    "SELECT pubname FROM pg_publication UNION ALL SELECT evtname FROM pg_event_trigger UNION ALL SELECT extname FROM pg_extension WHERE extname ~ 'pgmi'
                     UNION ALL SELECT nspname FROM pg_namespace WHERE nspname ~ 'pgmi'
                     UNION ALL SELECT relname FROM pg_class WHERE relnamespace::regnamespace::text ~ 'pgmi'
                     UNION ALL SELECT proname FROM pg_proc WHERE pronamespace::regnamespace::text ~ 'pgmi'",
                );
                left.retain(|object| {
                    fenced != Some(side) || object != "pgmi" && !object.starts_with("fence_")
                });
                assert_eq!(left, [""; 0], "in {name} on side {side}");
            }
        }
    }
}
