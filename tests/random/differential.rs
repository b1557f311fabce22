//! Random schemas and random transactions, streamed in small blocks, must end equal, with no crash
//! of a server. A target may be distant, and have columns, rows and triggers of its own.
//! The seeds draw prefetch, sorted loads, pipelined commits and shared traffic.
//! `PGMI_SEEDS` sets how many seeds run, and `PGMI_FIRST_SEED` where they start.

use std::time::Duration;

use postgres::error::SqlState;
use rand::prelude::*;

use crate::random::differential_target::{FIRST_RESIDENT, OwnData};
use crate::support::*;

/// A type, and its value for the integer `k`.
const KINDS: [(&str, &str); 16] = [
    ("int2", "k % 30000"),
    ("int8", "k::int8 * k"),
    ("float8", "k / 7.0"),
    ("numeric", "round(k / 3.0, k % 5)"),
    ("bool", "k % 3 = 0"),
    ("text", "'item ' || k % 50"),
    ("text", "CASE WHEN k % 97 = 0 THEN repeat(md5(k::text), 400) ELSE md5(k::text) END"),
    ("char(12)", "k"),
    ("bytea", "CASE WHEN k % 389 = 0 THEN repeat(md5(k::text), 9000) ELSE k::text END"),
    ("timestamptz", "'2031-02-03+00'::timestamptz + k * interval '1.5 s'"),
    ("interval", "k * interval '1 day 1 s'"),
    ("uuid", "md5(k::text)"),
    ("jsonb", "json_build_object('k', k)::text"),
    ("int[]", "ARRAY[k, NULL]"),
    ("tone", "(ARRAY['lo', 'hi'])[1 + k % 2]"),
    ("regclass", "'pg_class'"),
];

#[derive(Clone)]
struct Table {
    name: String,
    /// Each column's name and kind.
    columns: Vec<(String, usize)>,
    filter: Option<&'static str>,
    /// Its column list leaves out the column `secret`, and pins the others.
    has_column_list: bool,
}

impl Table {
    fn publication_entry(&self) -> String {
        let columns: String = self.columns.iter().map(|(name, _)| format!(", {name}")).collect();
        let list = if self.has_column_list { format!("(id{columns})") } else { String::new() };
        let filter = self.filter.map(|filter| format!("WHERE ({filter})")).unwrap_or_default();
        format!("{} {list} {filter}", self.name)
    }

    /// Takes from the source what the target was never meant to get.
    fn remove_unpublished(&self) -> String {
        let (name, filter) = (&self.name, self.filter.unwrap_or("true"));
        format!("DELETE FROM {name} WHERE NOT ({filter}); ALTER TABLE {name} DROP IF EXISTS secret")
    }
}

struct Generator {
    random: StdRng,
    /// Makes names and keys unique.
    counter: u32,
    tables: Vec<Table>,
    /// The source's major version.
    major: u32,
    may_truncate: bool,
    via_root: bool,
}

impl Generator {
    fn fresh(&mut self, count: u32) -> u32 {
        self.counter += count;
        self.counter - count + 1
    }

    fn column(&mut self) -> (String, usize) {
        (format!("c{}", self.fresh(1)), self.random.random_range(0..KINDS.len()))
    }

    fn value(&mut self, kind: usize, key: &str) -> String {
        let ((name, value), salt) = (KINDS[kind], self.random.random_range(0..1000));
        let nulls = [2, 11, 100_000].choose(&mut self.random).unwrap();
        format!(
            "(SELECT CASE WHEN k % {nulls} <> 1 THEN ({value})::{name} END FROM (SELECT abs({key}) + {salt}) s (k))"
        )
    }

    /// The statements for the source and for the target, which may order and partition differently.
    fn create(&mut self) -> [String; 2] {
        let name = format!("t{}", self.fresh(1));
        let mut columns: Vec<_> =
            (0..self.random.random_range(0..6)).map(|_| self.column()).collect();
        // Most tables start with an integer, whose type can change.
        columns.iter_mut().take(1).for_each(|(_, kind)| *kind %= 2);
        let (key, after) = *[
            ("PRIMARY KEY", ""),
            ("PRIMARY KEY", ""),
            ("PRIMARY KEY", "CREATE UNIQUE INDEX ON TBL ((id + 1));"),
            ("NOT NULL", "CREATE UNIQUE INDEX TBL_key ON TBL (id); ALTER TABLE TBL REPLICA IDENTITY USING INDEX TBL_key;"),
            ("", "CREATE INDEX ON TBL (id); ALTER TABLE TBL REPLICA IDENTITY FULL;"),
        ]
        .choose(&mut self.random)
        .unwrap();
        let mut parts: Vec<String> =
            columns.iter().map(|(column, kind)| format!("{column} {}", KINDS[*kind].0)).collect();
        parts.push(format!("id int {key}"));
        let is_full = after.contains("FULL");
        let is_partitioned =
            (after.is_empty() || is_full) && self.random.random_bool(0.4) && self.major >= 11;
        let can_filter = self.major >= 15 && (self.via_root || !is_partitioned);
        let has_column_list = can_filter && !is_full && self.random.random_bool(0.3);
        // Only under FULL does a row that moves into a filter always have its large values.
        let filter = if is_full { "id % 3 = 1 OR id < -2000" } else { "id % 3 <> 0" };
        let filter = (can_filter && self.random.random_bool(0.4)).then_some(filter);
        let secret = if has_column_list { "secret int2 DEFAULT 555, " } else { "" };
        let mut source = format!("CREATE TABLE TBL ({secret}{}); {after}", parts.join(", "));
        if is_partitioned {
            source = partitioned(&source, if self.via_root { 3 } else { 2 });
        }
        for (column, _) in
            columns.iter().filter(|(_, kind)| ["text", "bytea"].contains(&KINDS[*kind].0))
        {
            source += &format!(
                "ALTER TABLE TBL ALTER {column} SET STORAGE {};",
                ["EXTERNAL", "EXTENDED"].choose(&mut self.random).unwrap()
            );
        }
        parts.shuffle(&mut self.random);
        let mut target = format!("CREATE TABLE TBL ({}); {after}", parts.join(", "));
        match self.random.random_range(0..6) {
            _ if is_partitioned && !self.via_root => target = partitioned(&target, 2),
            0 => target = target.replace("id int", "id int8"),
            1 if after.is_empty() || is_full => target = partitioned(&target, 2),
            _ => {}
        }
        self.tables.push(Table { name: name.clone(), columns, filter, has_column_list });
        [source, target].map(|statements| statements.replace("TBL", &name))
    }

    /// For the last table, which these statements have made on the target.
    fn distribute(&mut self, statements: &str) -> String {
        let name = &self.tables.last().unwrap().name;
        let (can_be_sharded, is_partitioned) =
            (!statements.contains("id + 1"), statements.contains("PARTITION"));
        match self.random.random_range(0..8) {
            0 => String::new(),
            1 => format!("SELECT citus_add_local_table_to_metadata('{name}')"),
            kind if !is_partitioned && (kind == 2 || !can_be_sharded) => {
                format!("SELECT create_reference_table('{name}')")
            }
            3 => format!("SELECT create_distributed_table('{name}', NULL)"),
            _ => format!("SELECT create_distributed_table('{name}', 'id')"),
        }
    }

    fn change(&mut self, table: &Table) -> String {
        let name = &table.name;
        let rows = *[1, 1, 3, 20, 150, 900].choose(&mut self.random).unwrap();
        let picked = format!(
            "id IN (SELECT id FROM {name} WHERE id < {FIRST_RESIDENT} ORDER BY hashint4(id + {}) LIMIT {rows})",
            self.random.random_range(0..3)
        );
        let values: Vec<String> = table
            .columns
            .iter()
            .map(|(_, kind)| format!(", {}", self.value(*kind, "id")))
            .collect();
        let names: String = table.columns.iter().map(|(column, _)| format!(", {column}")).collect();
        let insert = format!("INSERT INTO {name} (id{names}) SELECT id{} FROM", values.concat());
        match self.random.random_range(0..46) {
            0..16 => {
                let first = self.fresh(rows);
                format!("{insert} generate_series({first}, {}) id", first + rows - 1)
            }
            16..28 => {
                let changed =
                    table.columns.iter().zip(&values).filter(|_| self.random.random_bool(0.4));
                let assignments: String = changed
                    .map(|((column, _), value)| format!(", {column} = {}", &value[2..]))
                    .collect();
                format!("UPDATE {name} SET id = id{assignments} WHERE {picked}")
            }
            28..31 => format!("UPDATE {name} SET id = -id WHERE {picked}"),
            31..36 => format!("DELETE FROM {name} WHERE {picked}"),
            36..39 => format!(
                "WITH gone AS (DELETE FROM {name} WHERE {picked} RETURNING id) {insert} gone"
            ),
            39..45 => format!(
                "DO $$ DECLARE key int; BEGIN FOR key IN SELECT id FROM {name} WHERE {picked} LIMIT 100 LOOP
                    UPDATE {name} SET id = id WHERE id = key; DELETE FROM {name} WHERE id = key;
                    {insert} (SELECT key WHERE key % 4 > 0) AS again (id); UPDATE {name} SET id = id WHERE id = key;
                 END LOOP; END $$"
            ),
            _ if self.may_truncate => format!("TRUNCATE {name}"),
_ => format!("DELETE FROM {name} WHERE id < {FIRST_RESIDENT}"),
        }
    }

    /// The target gets a new column or a wider type first, and keeps a dropped column.
    fn alter(&mut self, index: usize, target: &mut Session) -> String {
        let table = &self.tables[index];
        let name = table.name.clone();
        if table.has_column_list {
            return format!("ALTER TABLE {name} ALTER secret TYPE text");
        }
        let integers = table.columns.iter().filter(|(_, kind)| *kind < 2);
        if self.random.random_bool(0.5)
            && let Some((column, _)) = integers.choose(&mut self.random)
        {
            // Each of these rewrites the table, and leaves the text of every value as it was. A
            // column always gets the same one, since the source may roll its change back.
            let wider = ["int8", "numeric", "text"][column[1..].parse::<usize>().unwrap() % 3];
            let statement = format!("ALTER TABLE {name} ALTER {column} TYPE {wider}");
            alter_target(target, &statement);
            return statement;
        }
        if self.random.random_bool(0.4)
            && let Some((column, _)) = self.tables[index].columns.pop()
        {
            return format!("ALTER TABLE {name} DROP {column}");
        }
        let (column, kind) = self.column();
        let default = if KINDS[kind].0 == "int2" { "DEFAULT 7" } else { "" };
        let statement = format!("ALTER TABLE {name} ADD {column} {} {default}", KINDS[kind].0);
        alter_target(target, &statement);
        self.tables[index].columns.push((column, kind));
        statement
    }
}

/// An ALTER locks a parent and then its partitions, and apply may take them in the other order.
fn alter_target(target: &mut Session, statement: &str) {
    while let Err(error) = target.try_rows(statement) {
        assert_eq!(error.code(), Some(&SqlState::T_R_DEADLOCK_DETECTED), "{error:?}");
    }
}

/// Turns the statements for a table into those for one with this many hash partitions.
fn partitioned(statements: &str, count: u32) -> String {
    let mut statements = statements.replacen("); ", ") PARTITION BY HASH (id); ", 1);
    let identity = if statements.contains("FULL") { "FULL" } else { "DEFAULT" };
    for n in 0..count {
        statements += &format!(
            "CREATE TABLE TBL_{n} PARTITION OF TBL FOR VALUES WITH (MODULUS {count}, REMAINDER {n});
             ALTER TABLE TBL_{n} REPLICA IDENTITY {identity};"
        );
    }
    statements
}

/// Shows that pgoutput fails on the same WAL with no pgmi at all, and then follows the stop's fix.
fn start_over(pair: &Pair, stop: Output) -> Output {
    let stop = stop.failed(&["rolled back to a savepoint", "resync --all"]);
    pair.source.wait_for("(SELECT NOT bool_or(active) FROM pg_replication_slots)");
    let mut witness = pair.source.session();
    let slot = match pair.via {
        Via::Plugin => witness.value("SELECT slot_name FROM pg_copy_logical_replication_slot('s', 'witness', true, 'pgoutput')"),
        _ => "s".to_owned(),
    };
    let peek = &format!(
        "SELECT FROM pg_logical_slot_peek_binary_changes('{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', 'pub')"
    );
    assert_eq!(witness.try_rows(peek).unwrap_err().code(), Some(&SqlState::INTERNAL_ERROR));
    pair.source.sql(&stop.fixes("source"));
    pair.pgmi("resync --all").succeeded()
}

/// Returns the client's log, or `None` if the source could not decode its WAL.
fn check_seed(pair: &mut Pair, seed: u64) -> Option<String> {
    let database = format!("seed{seed}");
    (pair.source, pair.target) =
        (Db::create(&pair.source_server, &database, ""), pair.create_target(&database));
    pair.both("CREATE TYPE tone AS ENUM ('lo', 'hi')");
    let mut random = StdRng::seed_from_u64(seed);
    let major = pair.major();
    let via_root = random.random_bool(0.5) && major >= 13;
    // 10 sends no TRUNCATE, and pgmi would not replace the rows of a table that has others beside them.
    let has_own_data = major >= 11 || seed % 4 < 2;
    let may_truncate = major >= 11 || !has_own_data;
    let mut generator =
        Generator { random, counter: 0, tables: Vec::new(), major, may_truncate, via_root };
    // Each session has tables of its own, so their transactions interleave without waiting.
    let (mut sessions, mut target) =
        ([pair.source.session(), pair.source.session()], pair.target.session());
    for _ in 0..4 {
        let [on_source, on_target] = generator.create();
        sessions[0].sql(&on_source);
        target.sql(&on_target);
        if pair.is_citus() {
            target.sql(&generator.distribute(&on_target));
        }
    }
    pair.both("CREATE TABLE scattered (id uuid PRIMARY KEY, n int)");
    let entries: Vec<String> = generator.tables.iter().map(Table::publication_entry).collect();
    pair.publish_as(&match major {
        13.. => {
            format!("FOR TABLE scattered, {} {}", entries.join(", "), pair.with_via_root(via_root))
        }
        _ => "FOR ALL TABLES".to_owned(),
    });
    let flags = format!(
        "--compression {} --apply-jobs {}",
        ["zstd", "lz4", "none"][seed as usize % 3],
        [1, 1, 3, 2][seed as usize % 4]
    );
    // These draws have a generator of their own, so that they do not change a seed's traffic.
    let mut random = StdRng::seed_from_u64(!seed);
    let names = generator.tables.iter().filter(|_| has_own_data).map(|table| table.name.as_str());
    let own = OwnData::draw(pair, names, &mut random, || drop(pair.run(&flags).succeeded()));
    let is_far = !pair.is_citus() && (random.random_bool(0.15) || seed.is_multiple_of(8));
    let _link = is_far.then(|| {
        let round_trip = Duration::from_millis(random.random_range(if seed.is_multiple_of(8) {
            25..40
        } else {
            5..40
        }));
        Pair::delayed_link(&pair.target_server, &mut pair.target, round_trip)
    });
    let prefetches = random.random_bool(0.6);
    let spawn = |more: &str| {
        let arguments = format!("run --publication pub {flags} {more}");
        if prefetches {
            pair.prefetching(&arguments)
        } else {
            Process::spawn(pair.command(&arguments).env("PGMI_LOG", "pgmi=debug"))
        }
    };
    let mut live = seed.is_multiple_of(2).then(|| spawn(""));
    live.iter_mut().for_each(|client| client.wait_for_log("streaming from"));
    // For each session, its tables' columns at BEGIN and at each savepoint.
    let mut saved: [Vec<Vec<Table>>; 2] = Default::default();
    for _ in 0..160 {
        let who = generator.random.random_range(0..2);
        let (own, stack) = (2 * who..2 * who + 2, &mut saved[who]);
        let index = generator.random.random_range(own.clone());
        let mut undo = |tables: Vec<Table>| generator.tables[own.clone()].clone_from_slice(&tables);
        let statement = match (generator.random.random_range(0..100), stack.len()) {
            (0..30, 0) | (0..10, _) => {
                stack.push(generator.tables[own].to_vec());
                if stack.len() == 1 { "BEGIN" } else { "SAVEPOINT s" }.to_owned()
            }
            (10..16, 2..) => {
                undo(stack.pop().unwrap());
                "ROLLBACK TO s; RELEASE s".to_owned()
            }
            (16..20, 2..) => {
                stack.pop();
                "RELEASE s".to_owned()
            }
            (20..22, 1..) => {
                undo(std::mem::take(stack).swap_remove(0));
                "ROLLBACK".to_owned()
            }
            (22..32, 1..) => {
                stack.clear();
                "COMMIT".to_owned()
            }
            (32..38, _) => generator.alter(index, &mut target),
            _ => generator.change(&generator.tables[index].clone()),
        };
        sessions[who].sql(&statement);
    }
    for session in &mut sessions {
        session.sql("COMMIT");
    }
    pair.source.sql(&format!(
        "INSERT INTO scattered SELECT md5(g || ' {seed}')::uuid, g FROM generate_series(1, 9000) g"
    ));
    // Small transactions follow. They come one by one if the client runs, and else it finds them together.
    if let Some(client) = &mut live {
        let mark = pair.source.value("SELECT pg_logical_emit_message(true, 'pgmi', '')");
        wait("the load", || {
            !client.is_running()
                || pair.target.count(&format!("pgmi.subscription WHERE lsn >= '{mark}'")) == 1
        });
    }
    for n in 0..30 {
        sessions[0].sql(&format!("UPDATE scattered SET n = -n WHERE n % 1000 = {n}"));
        std::thread::sleep(Duration::from_millis(if live.is_some() { 10 } else { 0 }));
    }
    // A commit follows an unanswered one only between the client's other work, so this seed goes on until it has.
    if let Some(client) = live.as_mut().filter(|_| is_far && seed.is_multiple_of(8)) {
        wait("a pipelined commit", || {
            sessions[0].sql("INSERT INTO scattered VALUES (md5(random()::text)::uuid, 0)");
            !client.is_running() || client.log().contains(FAST_PATHS[2])
        });
    }
    let output = match live {
        Some(client) => {
            pair.settle();
            client.stop()
        }
        None => spawn("--until now").wait(),
    };
    let was_decoded = !output.mentions("PostgreSQL cannot decode");
    let output = if was_decoded { output.succeeded() } else { start_over(pair, output) };
    assert!(!output.mentions("no row"), "{output:?}");
    let log = output.stderr;
    pair.assert_no_crash();
    pair.pgmi("drop").succeeded();
    pair.source.sql("DROP PUBLICATION pub");
    if was_decoded {
        own.check_and_remove(pair);
    }
    generator.tables.iter().for_each(|table| pair.source.sql(&table.remove_unpublished()));
    pair.assert_equal();
    Db::remove(&pair.source_server, &database);
    pair.drop_target(&database);
    was_decoded.then_some(log)
}

fn check_seeds(mut pair: Pair) {
    let mut taken = [0; FAST_PATHS.len()];
    let mut count = 0;
    for log in seeds(8).filter_map(|seed| check_seed(&mut pair, seed)) {
        count += 1;
        taken
            .iter_mut()
            .zip(FAST_PATHS)
            .for_each(|(taken, words)| *taken += u32::from(log.contains(words)));
    }
    eprintln!("of {count} seeds, {taken:?} took {FAST_PATHS:?}");
    assert!(count < 8 || pair.is_citus() || !taken.contains(&0));
}

#[test]
fn random_schemas_and_transactions_end_equal() {
    check_seeds(Pair::with(SMALL_BLOCKS, ""));
}

#[test]
fn wal_that_the_source_cannot_decode_is_a_stop_whose_fix_works() {
    let mut pair = Pair::with(SMALL_BLOCKS, "");
    if pair.needs(14) && check_seed(&mut pair, 147).is_some() {
        skip("this server decodes the WAL on which 18.6 fails");
    }
}

#[test]
fn random_schemas_and_transactions_end_equal_on_citus() {
    Pair::with_citus(SMALL_BLOCKS, "").into_iter().for_each(check_seeds);
}
