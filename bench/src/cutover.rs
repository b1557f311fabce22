//! How long an application cannot write during a fenced cutover.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use pgmi_harness::{Pooler, connect};

use crate::servers::{Database, Servers, value};

const RETRY: Duration = Duration::from_millis(1);

/// Runs `cutover` under a writer that waits for `rest` after each commit, and moves to the target once it is told to. Returns the
/// time from the source's last acknowledgement to the target's first.
pub fn time_pause(
    mut cutover: Command,
    source: &str,
    target: &str,
    rest: Duration,
) -> Result<Duration> {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| write(source, target, rest, &is_over));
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

/// The cutover compares the schemas, and a new database's schema public differs between 14 and 15.
pub fn make_alike(source: &Database, target: &Database) -> Result<()> {
    let statements =
        "ALTER SCHEMA public OWNER TO pg_database_owner; GRANT ALL ON SCHEMA public TO PUBLIC";
    source.execute(statements).and_then(|()| target.execute(statements))
}

/// Runs `cutover` with the hooks of the manual, under a writer behind PgBouncer. Returns the time of its slowest
/// statement, none of which may fail.
pub fn time_longest_wait(
    mut cutover: Command,
    (source, target): (&Database, &Database),
    servers: &Servers,
) -> Result<Duration> {
    const SLOW_VIEW: &str = "CREATE MATERIALIZED VIEW slow AS SELECT pg_sleep(5)::text";
    make_alike(source, target)?;
    source.execute(SLOW_VIEW)?;
    target.execute(&format!("{SLOW_VIEW} WITH NO DATA"))?;
    let (old, new) = servers
        .source
        .cluster
        .as_ref()
        .zip(servers.target.cluster.as_ref())
        .context("no clusters")?;
    let pooler = Pooler::start(old, &source.name, "pool_mode = transaction")?;
    let console = format!(
        "'{}' -Xq '{}' -c",
        old.install.bin_dir.join("psql").display(),
        pooler.conninfo("pgbouncer")
    );
    let repoint = format!(
        "sed -i 's/^shop = .*/shop = {}/' '{}'",
        new.conninfo(&target.name),
        pooler.settings_file.display()
    );
    cutover.args(["--on-pause", &format!("{console} 'PAUSE shop'")]);
    cutover.args(["--on-switch", &format!("{repoint} && {console} RELOAD")]);
    cutover.args(["--on-resume", &format!("{console} 'RESUME shop'")]);

    let (mut client, is_over) = (connect(&pooler.conninfo("shop"))?, AtomicBool::new(false));
    let (count, longest) = thread::scope(|scope| {
        let writer = scope.spawn(|| -> Result<(i32, Duration)> {
            let (mut count, mut longest) = (0, Duration::ZERO);
            while !is_over.load(Relaxed) {
                count += 1;
                let began = Instant::now();
                client.batch_execute(&format!("INSERT INTO pgmi_bench_marker VALUES ({count})"))?;
                longest = longest.max(began.elapsed());
            }
            Ok((count, longest))
        });
        let output = cutover.stderr(Stdio::inherit()).output();
        is_over.store(true, Relaxed);
        let output = output?;
        ensure!(output.status.success(), "pgmi cutover failed");
        let said = String::from_utf8_lossy(&output.stdout);
        said.lines()
            .filter(|line| line.contains("paused"))
            .for_each(|line| eprintln!("pgmi says: {line}"));
        writer.join().map_err(|_| anyhow!("the writer failed"))?
    })?;
    let found =
        value(&mut target.connect()?, "SELECT count(*)::text FROM pgmi_bench_marker WHERE n > 0")?;
    ensure!(found == count.to_string(), "the target has {found} of {count} acknowledged rows");
    Ok(longest)
}

fn write(source: &str, target: &str, rest: Duration, is_over: &AtomicBool) -> Result<Duration> {
    const INSERT: &str = "INSERT INTO pgmi_bench_marker VALUES ($1)";
    let (mut old, mut acknowledged, mut last) = (connect(source)?, Vec::new(), None);
    for n in (1..i32::MAX).take_while(|_| !is_over.load(Relaxed)) {
        if old.execute(INSERT, &[&n]).is_ok() {
            acknowledged.push(n);
            last = Some(Instant::now());
            thread::sleep(rest);
            continue;
        }
        thread::sleep(RETRY);
        if old.is_closed() {
            old = connect(source)?;
        }
    }
    let mut new = connect(target)?;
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
