//! The shapes of ordinary traffic, which `traffic.sql` and two more files of its form define.

use anyhow::{Context, Result};
use postgres::Client;

use crate::choices::Scenario;

const FILES: [(Scenario, &str); 3] = [
    (Scenario::Traffic, include_str!("../traffic.sql")),
    (Scenario::LargeTables, include_str!("../large_tables.sql")),
    (Scenario::SlowIndex, include_str!("../slow_index.sql")),
];
const EVENTS: &str = "CREATE TABLE events (id uuid, account int, kind text); \
    INSERT INTO events SELECT md5('old' || g)::uuid, abs(hashint4(g)) % :n, 'view' FROM generate_series(1, 2 * :n) g; \
    ALTER TABLE events ADD PRIMARY KEY (id); CREATE INDEX ON events (account)";
const ORDERS: &str = "CREATE TABLE orders (id int, quantity int, reference text); \
    INSERT INTO orders SELECT g, g % 10, md5(g::text) FROM generate_series(1, :n) g";

pub struct Traffic {
    pub scenario: Scenario,
    pub name: &'static str,
    pub size: u64,
    set_up: String,
    changes: String,
}

fn shapes() -> impl Iterator<Item = (Scenario, &'static str, &'static str)> {
    FILES.into_iter().flat_map(|(scenario, file)| {
        let shapes = file.split("\n-- shape ").skip(1).filter_map(|shape| shape.split_once('\n'));
        shapes.map(move |(name, text)| (scenario, name, text))
    })
}

pub fn names() -> Vec<&'static str> {
    shapes().map(|(_, name, _)| name).collect()
}

impl Traffic {
    /// The large tables have `rows`, and the others `changes`.
    pub fn all(changes: u64, rows: u64) -> impl Iterator<Item = Self> {
        shapes().map(move |(scenario, name, text)| {
            let size = if scenario == Scenario::LargeTables { rows } else { changes };
            let text = text
                .replace(":orders", ORDERS)
                .replace(":events", EVENTS)
                .replace(":n", &size.to_string());
            let (set_up, changes) = text.split_once("-- changes").unwrap_or((&text, ""));
            Self { scenario, name, size, set_up: set_up.to_owned(), changes: changes.to_owned() }
        })
    }

    pub fn set_up(&self, client: &mut Client, is_source: bool) -> Result<()> {
        for query in
            self.set_up.split("\n\n").filter(|query| !(is_source && query.starts_with("-- target")))
        {
            client.batch_execute(query).with_context(|| format!("cannot set up {}", self.name))?;
        }
        Ok(client.batch_execute("VACUUM ANALYZE")?)
    }

    pub fn write(&self, client: &mut Client, connect: impl Fn() -> Result<Client>) -> Result<()> {
        client.batch_execute("SET synchronous_commit = off")?;
        let mut sessions: Vec<Client> = Vec::new();
        for query in self.changes.split("\n\n") {
            let count = query.strip_prefix("-- ").and_then(|rest| rest.split_once(" sessions\n"));
            let Some((count, query)) = count else {
                client.batch_execute(query).with_context(|| format!("cannot run {}", self.name))?;
                continue;
            };
            for session in 0..count.parse()? {
                if session == sessions.len() {
                    sessions.push(connect()?);
                }
                sessions[session]
                    .batch_execute(&query.replace(":session", &session.to_string()))?;
            }
        }
        Ok(())
    }
}
