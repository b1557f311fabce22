//! How long an application cannot write during a fenced cutover.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::servers::{Database, value};

const RETRY: Duration = Duration::from_millis(1);

/// Runs `cutover` under a writer that never stops, and that moves to the target once it is told to. Returns the
/// time from the source's last acknowledgement to the target's first.
pub fn time_pause(mut cutover: Command, source: &Database, target: &Database) -> Result<Duration> {
    // The cutover compares the schemas, and a new database's schema public differs between 14 and 15.
    for database in [source, target] {
        database.execute(
            "ALTER SCHEMA public OWNER TO pg_database_owner; GRANT ALL ON SCHEMA public TO PUBLIC",
        )?;
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| write(source, target, &is_over));
        let outcome = cutover.stdout(Stdio::piped()).spawn().and_then(|mut child| {
            for line in
                child.stdout.take().into_iter().flat_map(|output| BufReader::new(output).lines())
            {
                is_over.fetch_or(line?.starts_with("cutover complete"), Relaxed);
            }
            child.wait()
        });
        is_over.store(true, Relaxed);
        ensure!(outcome?.success(), "pgmi cutover failed");
        writer.join().map_err(|_| anyhow!("the writer failed"))?
    })
}

fn write(source: &Database, target: &Database, is_over: &AtomicBool) -> Result<Duration> {
    const INSERT: &str = "INSERT INTO pgmi_bench_marker VALUES ($1)";
    let (mut old, mut acknowledged, mut last) = (source.connect()?, Vec::new(), None);
    for n in (1..i32::MAX).take_while(|_| !is_over.load(Relaxed)) {
        if old.execute(INSERT, &[&n]).is_ok() {
            acknowledged.push(n);
            last = Some(Instant::now());
            continue;
        }
        thread::sleep(RETRY);
        if old.is_closed() {
            old = source.connect()?;
        }
    }
    let mut new = target.connect()?;
    new.execute(INSERT, &[&-1])?;
    let pause = last.context("the writer wrote nothing")?.elapsed();
    let lost = new.execute(
        "SELECT unnest($1::int[]) EXCEPT SELECT n FROM pgmi_bench_marker",
        &[&acknowledged],
    )?;
    ensure!(lost == 0, "the target lacks {lost} acknowledged row(s)");
    let size = value(&mut new, "SELECT pg_size_pretty(pg_database_size(current_database()))")?;
    eprintln!("the target has {size}, with all {} acknowledged rows", acknowledged.len());
    Ok(pause)
}
