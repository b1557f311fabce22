//! What the capture of `--ddl` adds to a statement on the source.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::servers::Database;

const ROUNDS: u32 = 25;

/// A migration of a table with a dozen columns, two indexes and a foreign key.
const STATEMENTS: [&str; 8] = [
    "CREATE TABLE orders (id bigserial PRIMARY KEY, marker int REFERENCES pgmi_bench_marker, code text NOT NULL UNIQUE, note text, \
     amount numeric(12, 2) CHECK (amount > 0), state text DEFAULT 'new', a int, b int, c date, d jsonb, made timestamptz DEFAULT now())",
    "ALTER TABLE orders ADD paid timestamptz",
    "CREATE INDEX ON orders (made)",
    "GRANT SELECT ON orders TO PUBLIC",
    "COMMENT ON TABLE orders IS 'Orders'",
    "CREATE VIEW open_orders AS SELECT id, code FROM orders WHERE paid IS NULL",
    "CREATE OR REPLACE FUNCTION twice(n int) RETURNS int LANGUAGE sql RETURN 2 * n",
    "DROP TABLE orders CASCADE",
];

/// The mean over all statements of one session, its first ones included.
fn time_statement(source: &Database) -> Result<Duration> {
    let mut session = source.connect()?;
    let began = Instant::now();
    for _ in 0..ROUNDS {
        STATEMENTS.iter().try_for_each(|statement| session.batch_execute(statement))?;
    }
    Ok(began.elapsed() / (ROUNDS * STATEMENTS.len() as u32))
}

pub fn time_added(mut pgmi: Command, source: &Database) -> Result<Duration> {
    let without = time_statement(source)?;
    let script = pgmi.arg("capture-sql").output()?;
    ensure!(
        script.status.success(),
        "capture-sql failed: {}",
        String::from_utf8_lossy(&script.stderr)
    );
    source.execute(&String::from_utf8(script.stdout)?)?;
    Ok(time_statement(source)?.saturating_sub(without))
}
