//! Random traffic on every kind of key and index, applied as sets, must end as it does when each change
//! is applied alone: with the same rows, the same counts and the same reports. A replica trigger forces
//! that on a second target. Both targets are damaged in the same way, or else must equal the source.

use rand::prelude::*;

use crate::support::*;

const COLUMNS: &str = "(id int NOT NULL, u int, v numeric, big text, list int[])";

/// A name, what follows the columns, what the target then does differently, and whether rows that only
/// the target has may be in a change's way.
const TABLES: [(&str, &str, &str, bool); 12] = [
    ("few", "; ALTER TABLE TBL ADD PRIMARY KEY (id), DROP list", "", true),
    ("plain", "; ALTER TABLE TBL ADD PRIMARY KEY (id), DROP list", "", true),
    ("two", "; ALTER TABLE TBL ADD PRIMARY KEY (id), ADD UNIQUE (u), DROP list", "", true),
    (
        "partial",
        "; ALTER TABLE TBL ADD PRIMARY KEY (id); CREATE UNIQUE INDEX ON TBL (abs(u)) WHERE id % 5 > 0",
        "",
        true,
    ),
    (
        "texts",
        "; ALTER TABLE TBL ADD PRIMARY KEY (id), ADD UNIQUE (u)",
        "ALTER TABLE TBL ALTER id TYPE int8",
        true,
    ),
    ("excluding", "; ALTER TABLE TBL ADD PRIMARY KEY (id), ADD EXCLUDE (u WITH =)", "", false),
    (
        "unindexed",
        "; ALTER TABLE TBL ADD PRIMARY KEY (id)",
        "ALTER TABLE TBL DROP CONSTRAINT TBL_pkey",
        false,
    ),
    (
        "full_key",
        "; ALTER TABLE TBL ADD PRIMARY KEY (id), REPLICA IDENTITY FULL; CREATE INDEX ON TBL (u, id)",
        "",
        true,
    ),
    ("full_bare", "; ALTER TABLE TBL REPLICA IDENTITY FULL, DROP list", "", true),
    ("full_index", "; ALTER TABLE TBL REPLICA IDENTITY FULL; CREATE INDEX ON TBL (u, v)", "", true),
    (
        "full_parts",
        "; ALTER TABLE TBL REPLICA IDENTITY FULL, DROP list",
        "PARTITIONS CREATE INDEX ON TBL_0 USING hash (id)",
        true,
    ),
    (
        "parts",
        "; ALTER TABLE TBL ADD PRIMARY KEY (id), DROP list",
        "PARTITIONS ALTER TABLE TBL ADD PRIMARY KEY (id)",
        true,
    ),
];

const PARTITIONS: &str = "DROP TABLE TBL; CREATE TABLE TBL (id int NOT NULL, u int, v numeric, big text) PARTITION BY RANGE (id);
    CREATE TABLE TBL_0 PARTITION OF TBL DEFAULT;
    DO $$ BEGIN FOR i IN 1..64 LOOP
        EXECUTE format('CREATE TABLE TBL_%s PARTITION OF TBL FOR VALUES FROM (%s) TO (%s)', i, i * 2, i * 2 + 2);
    END LOOP; END $$;";

/// Few keys and values, so that changes meet. Without a key, rows come in identical pairs.
const TRAFFIC: &str = "CREATE FUNCTION traffic(name text, steps int, keys int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE a int; b int; x int; statement text;
BEGIN FOR step IN 1..steps LOOP
    a := 1 + floor(random() * keys); b := 1 + floor(random() * keys); x := floor(random() * 2 * keys);
    statement := (ARRAY[
        'INSERT INTO %1$s (id, u, v) VALUES (%2$s, nullif(%4$s, 0), round(1, %3$s %% 3))',
        'INSERT INTO %1$s (id, u, v, big) VALUES (%2$s, %4$s, 2, repeat(md5(''%3$s''), 80))',
        'INSERT INTO %1$s SELECT * FROM %1$s WHERE id = %2$s LIMIT 1',
        'UPDATE %1$s SET v = v + 1 WHERE id = %2$s',
        'UPDATE %1$s SET v = %3$s WHERE id = 1',
        'UPDATE %1$s SET u = %4$s WHERE id = %2$s',
        'UPDATE %1$s SET big = repeat(md5(''%4$s''), 80) WHERE id = %2$s',
        'UPDATE %1$s SET id = %3$s WHERE id = %2$s',
        'UPDATE %1$s SET u = -1000 - u WHERE id = %2$s; UPDATE %1$s SET u = (SELECT -1000 - min(u) FROM %1$s WHERE id = %2$s) WHERE id = %3$s;
         UPDATE %1$s SET u = %4$s WHERE id = %2$s',
        'UPDATE %1$s SET v = v + 0.5 WHERE id BETWEEN %2$s AND %2$s + 20',
        'DELETE FROM %1$s WHERE ctid = (SELECT min(ctid) FROM %1$s WHERE id = %2$s)',
        'DELETE FROM %1$s WHERE id = %2$s; INSERT INTO %1$s (id, u) VALUES (%2$s, %4$s)'
    ])[1 + floor(random() * 12)];
    BEGIN
        EXECUTE format(statement, name, a, b, x);
    EXCEPTION WHEN unique_violation OR exclusion_violation THEN
    END;
    
END LOOP; END $$";

/// The reports of those transactions that had few enough for all to be named.
fn reports(output: &Output) -> Vec<&str> {
    let lines = || output.stderr.lines().filter_map(|line| Some(line.split_once("warning: ")?.1));
    let lsn = |line: &str| {
        line.split_once("commit LSN ").map(|(_, lsn)| lsn.trim_end_matches(')').to_owned())
    };
    let long: Vec<_> = lines().filter(|line| line.contains("more such rows")).map(lsn).collect();
    let mut lines: Vec<&str> = lines()
        .filter(|line| {
            lsn(line).is_some() && (line.contains("more such") || !long.contains(&lsn(line)))
        })
        .collect();
    lines.sort();
    lines
}

fn check_seed(pair: &mut Pair, seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let policy = [None, Some("stop"), Some("skip"), Some("overwrite")][seed as usize % 4];
    let keys = *[30, 120].choose(&mut random).unwrap();
    pair.source = Db::create(&pair.source_server, "seed", "");
    let targets = [pair.create_target("sets"), Db::create(&pair.target_server, "rows", "")];
    let (mut schema, mut differences, mut rows, mut damage, mut triggers) = Default::default();
    let add = |text: &mut String, name: &str, statements: &str| {
        *text += &format!("{};", statements.replace("TBL", name))
    };
    for (name, rest, on_target, has_strangers) in TABLES {
        add(
            &mut schema,
            name,
            &format!(
                "CREATE TABLE TBL {COLUMNS} {rest}; ALTER TABLE TBL ALTER big SET STORAGE EXTERNAL"
            ),
        );
        add(&mut differences, name, &on_target.replace("PARTITIONS", PARTITIONS));
        add(
            &mut rows,
            name,
            &format!(
                "INSERT INTO TBL (id, u, v, big) SELECT g, g, 1, repeat('x', g % 2 * 2500) FROM generate_series(1, {keys} / 2) g"
            ),
        );
        if policy.is_some() {
            add(
                &mut damage,
                name,
                &format!("DELETE FROM TBL WHERE id % 7 = {}", random.random_range(0..7)),
            );
        }
        if has_strangers && policy.is_some_and(|policy| policy != "stop") {
            add(
                &mut damage,
                name,
                &format!(
                    "INSERT INTO TBL (id, u) SELECT g + {keys} * 3 / 4, g + {keys} FROM generate_series(1, {keys} / 2, 3) g"
                ),
            );
        }
        add(
            &mut triggers,
            name,
            "CREATE TRIGGER pass AFTER TRUNCATE ON TBL EXECUTE PROCEDURE pass(); ALTER TABLE TBL ENABLE REPLICA TRIGGER pass",
        );
    }
    pair.source.sql(&format!("{schema} {rows} {TRAFFIC}"));
    targets
        .iter()
        .for_each(|target| target.sql(&format!("{schema} {differences} {rows} {damage}")));
    for (name, rest, ..) in TABLES.iter().filter(|_| pair.is_citus()) {
        let is_sharded = !rest.contains("UNIQUE")
            && !rest.contains("EXCLUDE")
            && (name.contains("parts") || !seed.is_multiple_of(5));
        targets[0].sql(&match is_sharded {
            true => format!("SELECT create_distributed_table('{name}', 'id', shard_count => 2)"),
            false => format!("SELECT create_reference_table('{name}')"),
        });
    }
    targets[1].sql(&format!("CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'; {triggers}"));
    pair.publish();
    pair.source.sql(&format!("SELECT pg_create_logical_replication_slot(name, '{}') FROM unnest(ARRAY['sets', 'rows']) AS name", pair.plugin()));

    let mut session =
        pair.source.open(&format!("SELECT setseed({})", random.random_range(0.0..1.0)));
    // These few changes make one statement on a target of version 18.
    session.sql(&format!(
        "UPDATE few SET big = 'short' WHERE id <= 3 + (SELECT random() * 10); DELETE FROM few WHERE random() < 0.1 AND id > 3;
         INSERT INTO few (id, u) SELECT {keys} * 3 / 4 + g, g FROM generate_series(1, 3 + (random() * 10)::int) g"
    ));
    for (name, ..) in TABLES.iter().filter(|(name, ..)| *name != "few") {
        let per_commit: usize = *[1, 7, 1000].choose(&mut random).unwrap();
        for steps in [(); 150].chunks(per_commit) {
            session.sql(&format!("SELECT traffic('{name}', {}, {keys})", steps.len()));
        }
    }
    let reloaded = ["two", "partial", "full_index"].choose(&mut random).unwrap();
    // 10 sends no TRUNCATE, which stops a subscription that has --no-copy.
    let reloads = policy.is_none() && pair.major() >= 11;
    if reloads {
        session.sql(&format!(
            "TRUNCATE {reloaded}; INSERT INTO {reloaded} (id, u, v) SELECT g, g, g FROM generate_series(10, 17000) g;
             UPDATE {reloaded} SET v = 0 WHERE id < 40"
        ));
    }
    let outputs = [0, 1].map(|at| {
        pair.target = targets[at].clone();
        let (slot, policy) = (["sets", "rows"][at], policy.unwrap_or("stop"));
        let mut run = pair.command(&format!(
            "run --publication pub --until now --no-copy --slot {slot} --on-conflict {policy}"
        ));
        Process::spawn(run.env("PGMI_LOG", "pgmi=debug")).wait().succeeded()
    });

    let tables = pair.source.tables();
    if policy.is_none() { &pair.source } else { &targets[1] }.assert_same(&targets[0], &tables);
    let counts = targets
        .each_ref()
        .map(|target| target.value("SELECT conflicts, missing_rows FROM pgmi.subscription"));
    assert_eq!(counts[0], counts[1]);
    assert_eq!(reports(&outputs[0]), reports(&outputs[1]));
    assert!(!outputs[1].mentions("found by"));
    let mut paths =
        vec!["found by UniqueKey with 1 other", "found by WholeRow", "by one scan", "by an index"];
    match policy {
        None if pair.is_citus() || !reloads => {}
        None => paths.extend(["after its rows", "retrying with a lookup"]),
        Some("stop") => paths.push("found no row"),
        Some(_) => paths.push("hit a conflict"),
    }
    // On a damaged target, a plan may be left with no update. Values that come as text take another way.
    if policy.is_none()
        && !pair.is_citus()
        && pair.target_server.install.major >= 18
        && pair.via == Via::Plugin
    {
        paths.push("by ON CONFLICT");
    }
    if pair.is_citus() && seed.is_multiple_of(5) {
        paths.retain(|&path| path != "by one scan");
    }
    let [as_sets, _] = outputs;
    let as_sets = as_sets.says(&paths);
    eprintln!(
        "{} conflicts and missing rows, {} serial retries",
        counts[0],
        as_sets.stderr.matches("one transaction at a time").count()
    );
    pair.assert_no_crash();
    drop(session);
    pair.source.wait_for("(SELECT NOT bool_or(active) FROM pg_replication_slots)");
    Db::remove(&pair.source_server, "seed");
    Db::remove(&pair.target_server, "rows");
    pair.drop_target("sets");
}

fn check_seeds(mut pair: Pair) {
    seeds(8).for_each(|seed| check_seed(&mut pair, seed));
}

#[test]
fn sets_end_as_single_changes_do() {
    check_seeds(Pair::new(""));
}

#[test]
fn sets_end_as_single_changes_do_on_citus() {
    Pair::with_citus("", "").into_iter().for_each(check_seeds);
}
