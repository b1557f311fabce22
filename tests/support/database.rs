use pgmi_harness::{Cluster, connect};
use postgres::{Client, SimpleQueryMessage};

use super::wait;

/// In a CHECK, this holds a copy up on the target while the gate is closed.
pub const GATE: &str = "CREATE FUNCTION gate() RETURNS bool LANGUAGE sql AS 'SELECT pg_advisory_xact_lock_shared(1) IS NOT NULL'";

/// A session that stays open.
pub struct Session(pub Client);

impl Session {
    /// The rows of all the statements, with `|` between cells.
    pub fn try_rows(&mut self, statements: &str) -> Result<Vec<String>, postgres::Error> {
        // A backend sends its error before it releases its locks and its slot. The test must not
        // go on in another session until it has. If the connection is gone, the error says so.
        let messages = self.0.simple_query(statements);
        let messages = messages.inspect_err(|_| drop(self.0.check_connection()))?;
        let rows = messages.into_iter().filter_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some(
                (0..row.len())
                    .map(|at| row.get(at).unwrap_or("NULL"))
                    .collect::<Vec<_>>()
                    .join("|"),
            )
        });
        Ok(rows.collect())
    }

    #[track_caller]
    pub fn rows(&mut self, statements: &str) -> Vec<String> {
        match self.try_rows(statements) {
            Ok(rows) => rows,
            Err(error) => panic!("{:.2000}\nin: {statements:.2000}", describe(&error)),
        }
    }

    #[track_caller]
    pub fn sql(&mut self, statements: &str) {
        self.rows(statements);
    }

    #[track_caller]
    pub fn value(&mut self, statements: &str) -> String {
        self.rows(statements).pop().unwrap_or_default()
    }

    #[track_caller]
    pub fn error(&mut self, statements: &str) -> String {
        describe(&self.try_rows(statements).expect_err(statements))
    }
}

fn describe(error: &postgres::Error) -> String {
    error
        .as_db_error()
        .map_or(error.to_string(), |error| format!("{} {error}", error.code().code()))
}

/// A database. Each call opens a session of its own, so a restart does not matter.
#[derive(Clone)]
pub struct Db {
    pub conninfo: String,
    /// What the client is given.
    pub for_pgmi: String,
}

impl Db {
    pub fn on(server: &Cluster, name: &str) -> Self {
        Self { conninfo: server.conninfo(name), for_pgmi: server.conninfo(name) }
    }

    pub fn create(server: &Cluster, name: &str, options: &str) -> Self {
        Self::on(server, "postgres").sql(&format!("CREATE DATABASE {name} {options}"));
        Self::on(server, name)
    }

    /// Ends the sessions in a database, and drops it.
    pub fn remove(server: &Cluster, name: &str) {
        Self::on(server, "postgres").each(&format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'\nDROP DATABASE {name}"
        ));
    }

    /// Has the client connect as this role.
    pub fn use_role(&mut self, role: &str) {
        self.for_pgmi = format!("{} user={role}", self.conninfo);
    }

    #[track_caller]
    pub fn session(&self) -> Session {
        Session(connect(&self.conninfo).unwrap())
    }

    /// A session that has run these statements, which usually begin a transaction.
    #[track_caller]
    pub fn open(&self, statements: &str) -> Session {
        let mut session = self.session();
        session.sql(statements);
        session
    }

    /// Runs the statements as one transaction, unless they say otherwise.
    #[track_caller]
    pub fn sql(&self, statements: &str) {
        self.open(statements);
    }

    /// Runs each line as a transaction of its own.
    #[track_caller]
    pub fn each(&self, lines: &str) {
        let mut session = self.session();
        for line in lines.lines() {
            session.sql(line);
        }
    }

    #[track_caller]
    pub fn rows(&self, query: &str) -> Vec<String> {
        self.session().rows(query)
    }

    #[track_caller]
    pub fn value(&self, query: &str) -> String {
        self.session().value(query)
    }

    #[track_caller]
    pub fn count(&self, rows: &str) -> u64 {
        self.value(&format!("SELECT count(*) FROM {rows}")).parse().unwrap()
    }

    /// Errors count as not yet: the server may be starting, or the table may not exist.
    #[track_caller]
    pub fn wait_for(&self, condition: &str) {
        let mut session = None;
        wait(condition, || {
            session = session.take().or_else(|| connect(&self.conninfo).ok().map(Session));
            let rows =
                session.as_mut().map(|session| session.try_rows(&format!("SELECT {condition}")));
            session.take_if(|session| session.0.is_closed());
            rows.is_some_and(|rows| rows.is_ok_and(|rows| rows == ["t"]))
        });
    }

    /// `GATE` stays closed until the session is dropped.
    pub fn close_gate(&self) -> Session {
        self.open("SELECT pg_advisory_lock(1)")
    }

    pub fn wait_at_gate(&self) {
        self.wait_for("EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted)");
    }

    /// The user's tables, without partitions.
    pub fn tables(&self) -> Vec<String> {
        self.rows(
            "SET search_path = ''; SELECT oid::regclass FROM pg_class WHERE relkind IN ('r', 'p') AND oid >= 16384 \
             AND NOT relispartition AND relpersistence = 'p' AND relnamespace::regnamespace::text NOT IN ('pgmi', 'pgmi_ddl') ORDER BY oid",
        )
    }

    /// Compares rows as text, which tells 0 from -0 and 2.5 from 2.50, and counts duplicates.
    #[track_caller]
    pub fn assert_same(&self, other: &Self, tables: &[String]) {
        let settings = "SET DateStyle = ISO; SET IntervalStyle = postgres; SET TimeZone = UTC; \
                        SET extra_float_digits = 3; SET bytea_output = hex; SET search_path = ''";
        let mut sessions = [self.open(settings), other.open(settings)];
        for table in tables {
            let columns = sessions[0].value(&format!(
                "SELECT coalesce(string_agg(quote_ident(attname), ', '), '') FROM pg_attribute \
                 WHERE attrelid = '{}'::regclass AND attnum > 0 AND NOT attisdropped",
                table.replace('\'', "''")
            ));
            let rows = format!("SELECT ROW({columns})::text AS r FROM {table}");
            let digest = format!(
                "SELECT count(*), sum(('x' || left(md5(r), 16))::bit(64)::int8) FROM ({rows}) t"
            );
            let [here, there] = sessions.each_mut().map(|session| session.value(&digest));
            if here != there && !has_same_rows_as_parsed(&mut sessions, table, &columns) {
                let [here, there] =
                    sessions.each_mut().map(|session| session.rows(&format!("{rows} ORDER BY 1")));
                let first = here.iter().zip(&there).find(|(a, b)| a != b);
                let first = first.map(|(a, b)| format!("{a:.600}\n{b:.600}")).unwrap_or_default();
                assert!(
                    here == there,
                    "{table} has {} and {} rows:\n{first}",
                    here.len(),
                    there.len()
                );
            }
        }
    }
}

/// A server before 12 prints floats with more digits. So the newer server reads the older one's values, and prints them again.
fn has_same_rows_as_parsed(sessions: &mut [Session; 2], table: &str, columns: &str) -> bool {
    let is_old = sessions.each_mut().map(|session| session.value("SELECT 0.1::float8") != "0.1");
    let (old, new) = match (is_old, sessions) {
        ([true, false], [old, new]) | ([false, true], [new, old]) => (old, new),
        _ => return false,
    };
    let rows = old.rows(&format!("SELECT ROW({columns})::text FROM {table}"));
    new.sql(&format!("BEGIN READ WRITE; SET LOCAL session_replication_role = replica; CREATE TEMPORARY TABLE shape AS SELECT {columns} FROM {table} LIMIT 0"));
    let query = format!(
        "SELECT ARRAY(SELECT r::pg_temp.shape::text FROM unnest($1::text[]) AS r ORDER BY 1) = ARRAY(SELECT ROW({columns})::text FROM {table} ORDER BY 1)"
    );
    let is_same = new.0.query_one(&query, &[&rows]).unwrap().get(0);
    new.sql("ROLLBACK");
    is_same
}
