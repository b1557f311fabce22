//! The shapes of ordinary traffic, which `traffic.sql` defines.

use anyhow::{Context, Result};
use postgres::Client;

const SHAPES: &str = include_str!("../traffic.sql");
const ORDERS: &str = "CREATE TABLE orders (id int, quantity int, reference text); \
    INSERT INTO orders SELECT g, g % 10, md5(g::text) FROM generate_series(1, :n) g";

pub struct Traffic {
    pub name: &'static str,
    set_up: String,
    changes: String,
}

fn shapes() -> impl Iterator<Item = (&'static str, &'static str)> {
    SHAPES.split("\n-- shape ").skip(1).filter_map(|shape| shape.split_once('\n'))
}

pub fn names() -> Vec<&'static str> {
    shapes().map(|(name, _)| name).collect()
}

impl Traffic {
    pub fn all(changes: u64) -> impl Iterator<Item = Self> {
        shapes().map(move |(name, text)| {
            let text = text.replace(":orders", ORDERS).replace(":n", &changes.to_string());
            let (set_up, changes) = text.split_once("-- changes").unwrap_or((&text, ""));
            Self { name, set_up: set_up.to_owned(), changes: changes.to_owned() }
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
