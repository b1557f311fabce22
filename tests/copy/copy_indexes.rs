//! Indexes that are dropped for the load of a first copy. They always come back as they were.

use crate::support::*;

pub const EVERY_KIND: &str = r#"SET allow_in_place_tablespaces = on
    CREATE TABLESPACE far LOCATION ''
    ALTER TABLE t ADD PRIMARY KEY (n) INCLUDE (a) WITH (fillfactor = 70) USING INDEX TABLESPACE far
    ALTER TABLE t ADD CONSTRAINT "it's ""Ü"" $$ %s" UNIQUE (a, n)
    CREATE INDEX ordered ON t (a DESC NULLS LAST, h COLLATE "POSIX" text_pattern_ops)
    CREATE INDEX hashed ON t USING hash (b)
    CREATE UNIQUE INDEX referenced ON t (a); CREATE TABLE child (a int REFERENCES t (a))
    CREATE UNIQUE INDEX identity ON t (b); ALTER TABLE t REPLICA IDENTITY USING INDEX identity
    CREATE INDEX clustered ON t (a); ALTER TABLE t CLUSTER ON clustered
    CREATE INDEX described ON t (a); COMMENT ON INDEX described IS 'why'
    ALTER TABLE t ADD CONSTRAINT noted UNIQUE (b, n); COMMENT ON CONSTRAINT noted ON t IS 'why'
    CREATE INDEX owned ON t (a); ALTER INDEX owned DEPENDS ON EXTENSION plpgsql
    CREATE INDEX ON t ((a + 1)); CREATE INDEX ON t (a) WHERE b > 0
    CREATE INDEX analyzed ON t ((b + 1)); ALTER INDEX analyzed ALTER 1 SET STATISTICS 5
    CREATE FUNCTION own(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1'; CREATE INDEX ON t (own(a))
    ALTER TABLE t ADD UNIQUE (b, a) DEFERRABLE, ADD EXCLUDE (a WITH =)
    ALTER DATABASE postgres SET default_tablespace = far"#;
/// Those of them that can be built again.
pub const REBUILT: [&str; 10] = [
    "clustered",
    "described",
    "hashed",
    "identity",
    r#"it's "Ü" $$ %s"#,
    "noted",
    "ordered",
    "t_a_idx",
    "t_expr_idx",
    "t_pkey",
];

/// The source's `t` is large enough for that to pay.
fn with_target(statements: &str) -> Pair {
    let pair = Pair::new("CREATE TABLE t (n int NOT NULL, a int NOT NULL, b int NOT NULL, h text)");
    pair.source
        .sql("INSERT INTO t SELECT g, g, g, repeat('x', 1000) FROM generate_series(1, 9000) g");
    pair.target.each(statements);
    pair.publish();
    pair
}

/// All that pg_dump says of the user's objects.
pub fn schema(pair: &Pair) -> Vec<String> {
    let mut dump = pair.target_server.tool("pg_dump");
    dump.args(["--schema-only", "--exclude-schema=pgmi", &pair.target.conninfo]);
    let dump = Process::spawn(&mut dump).wait().succeeded().stdout;
    dump.lines().filter(|line| !line.contains("restrict ")).map(str::to_owned).collect()
}

pub fn indexes_since(pair: &Pair, oid: &str) -> Vec<String> {
    pair.target.rows(&format!(
        "SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid \
         WHERE indrelid = 't'::regclass AND c.oid > {oid} ORDER BY 1"
    ))
}

pub fn newest_oid(pair: &Pair) -> String {
    pair.target.value("SELECT max(oid) FROM pg_class")
}

#[test]
fn indexes_are_built_after_the_rows_unless_something_would_be_lost() {
    let pair = with_target(EVERY_KIND);
    let (before, oid) = (schema(&pair), newest_oid(&pair));
    pair.run("").succeeded().says(&["dropped 10 index(es) of public.t for the load"]);
    assert_eq!(schema(&pair), before);
    assert_eq!(indexes_since(&pair, &oid), REBUILT);
    assert_eq!(pair.target.count("pgmi.deferred_ddl"), 0);
    pair.assert_equal();
}

#[test]
fn the_stream_resolves_a_conflict_in_an_index_that_was_built_again() {
    let pair = with_target("CREATE UNIQUE INDEX ON t (n)");
    let mut client = pair.start("--on-conflict overwrite");
    client.wait_for_log("for the load");
    pair.target.sql("INSERT INTO t VALUES (0, 1, 1)");
    pair.source.sql("INSERT INTO t VALUES (0, 2, 2)");
    pair.settle();
    pair.assert_equal();
}

#[test]
fn indexes_stay_in_place_wherever_their_absence_could_be_felt() {
    const WATCH: &str = "CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END'; \
                         CREATE EVENT TRIGGER watch ON sql_drop EXECUTE FUNCTION watch()";
    for (in_use, statements) in [
        (false, "ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t"),
        (true, ""),
        (false, "CREATE PUBLICATION onward FOR TABLE t"),
        (false, WATCH),
        (false, "CREATE VIEW v AS SELECT n, a FROM t GROUP BY n"),
    ] {
        let pair = with_target(&format!("ALTER TABLE t ADD PRIMARY KEY (n)\n{statements}"));
        let oid = newest_oid(&pair);
        let reader = in_use.then(|| pair.target.open("BEGIN; TABLE t"));
        pair.run("").succeeded();
        drop(reader);
        pair.pgmi("resync t").succeeded();
        assert!(indexes_since(&pair, &oid).is_empty(), "{statements}");
        pair.assert_equal();
    }
}

#[test]
fn a_role_that_could_not_build_an_index_again_leaves_it() {
    let mut pair = with_target(
        "ALTER TABLE t ADD PRIMARY KEY (n); CREATE ROLE loader LOGIN; ALTER TABLE t OWNER TO loader
         REVOKE CREATE ON SCHEMA public FROM PUBLIC; GRANT CREATE ON DATABASE postgres TO loader",
    );
    if pair.target_server.install.major == 14 {
        pair.target.use_role("loader");
        pair.run("").failed(&["only a superuser"]);
        return;
    }
    pair.target.sql("GRANT SET ON PARAMETER session_replication_role TO loader");
    pair.target.use_role("loader");
    let before = schema(&pair);
    assert!(!pair.run("").succeeded().mentions("for the load"));
    assert_eq!(schema(&pair), before);
    pair.assert_equal();
}

#[test]
fn rows_that_break_a_unique_index_leave_the_table_empty_with_its_indexes() {
    let pair =
        with_target("ALTER TABLE t ADD PRIMARY KEY (n); CREATE UNIQUE INDEX strict ON t (a)");
    pair.source.sql("INSERT INTO t VALUES (0, 1, 0)");
    let before = schema(&pair);
    pair.run("").failed(&["cannot copy public.t", "\"strict\"", "23505", "change that index"]);
    assert_eq!((schema(&pair), pair.target.count("t")), (before, 0));
    pair.target.sql("DROP INDEX strict");
    pair.run("").succeeded();
    pair.assert_equal();
}

#[test]
fn indexes_come_back_with_the_next_run_or_drop_after_a_kill() {
    for next in ["run --publication pub --until now", "drop"] {
        let pair = with_target(&format!(
            "{GATE}; ALTER TABLE t ADD PRIMARY KEY (n), ADD CHECK (n <> 9000 OR public.gate())"
        ));
        let (before, gate) = (schema(&pair), pair.target.close_gate());
        let client = pair.spawn("");
        pair.target.wait_at_gate();
        assert_eq!(pair.target.count("pg_indexes WHERE tablename = 't'"), 0);
        drop((client, gate));
        pair.pgmi(next).succeeded();
        assert_eq!(schema(&pair), before, "{next}");
        if next.starts_with("run") {
            pair.assert_equal();
        }
    }
}
