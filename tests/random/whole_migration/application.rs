//! The schema, and an application that never stops writing to it.

use crate::support::*;

pub const SCHEMA: &str = "CREATE TYPE kind AS ENUM ('debit', 'credit');
    CREATE TABLE acknowledged (id int8 PRIMARY KEY, n serial UNIQUE);
    CREATE TABLE accounts (id int PRIMARY KEY, owner text UNIQUE, balance numeric CHECK (balance > -1e9));
    CREATE TABLE counters (id int PRIMARY KEY, n int8); CREATE TABLE log (n int, note text); ALTER TABLE log REPLICA IDENTITY FULL;
    CREATE TABLE ledger (id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY, account int REFERENCES accounts, kind kind); CREATE INDEX ON ledger (account);
    CREATE TABLE events (id bigserial, day int, PRIMARY KEY (day, id)) PARTITION BY LIST (day); -- from 11
    CREATE TABLE events (id bigserial, day int) PARTITION BY LIST (day); -- before 11
    CREATE TABLE events_0 PARTITION OF events FOR VALUES IN (0);
    CREATE TABLE bulk (id bigserial PRIMARY KEY, hash text); CREATE TABLE documents (id int PRIMARY KEY, title text, body text);
    ALTER TABLE documents ALTER body SET STORAGE EXTERNAL;
    CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM accounts;
    INSERT INTO accounts SELECT g, 'owner ' || g, 100 FROM generate_series(0, 499) g;
    INSERT INTO bulk (hash) SELECT md5(g::text) FROM generate_series(1, 60000) g;
    INSERT INTO documents SELECT g, g, repeat(md5(g::text), 100) FROM generate_series(1, 200) g";

/// Each statement picks its own rows. Account 0 and the first ten documents are left to the repair.
const SMALL: &str = "SELECT pg_sleep(0.01);
    UPDATE accounts SET balance = balance + 1 WHERE id = (SELECT 1 + floor(random() * 499));
    INSERT INTO ledger (account, kind) VALUES (floor(random() * 500), 'debit');
    INSERT INTO counters VALUES (random() * 20, 1) ON CONFLICT (id) DO UPDATE SET n = counters.n + 1;
    INSERT INTO log (n) VALUES (random() * 30); DELETE FROM log WHERE n = (SELECT floor(random() * 90));
    UPDATE documents SET id = -id, title = random() WHERE abs(id) = (SELECT 11 + floor(random() * 190));
    INSERT INTO events (day) VALUES (0)";
const LARGE: &str = "SELECT pg_sleep(0.3); BEGIN; INSERT INTO bulk (hash) SELECT md5(g::text) FROM generate_series(1, 1200) g;
    SAVEPOINT s; DELETE FROM bulk WHERE id > (SELECT max(id) - 700 FROM bulk); ROLLBACK TO s;
    UPDATE bulk SET hash = upper(hash) WHERE id IN (SELECT id FROM bulk ORDER BY id DESC LIMIT 300);
    DELETE FROM bulk WHERE id IN (SELECT id FROM bulk ORDER BY id LIMIT 1200)";
const ACKNOWLEDGE: &str = "INSERT INTO acknowledged (id) VALUES (random() * 9e18) RETURNING id";

pub struct Application([Writer; 2]);

impl Application {
    pub fn start(database: &Db) -> Self {
        Self(
            [format!("{SMALL}; {ACKNOWLEDGE}"), format!("{LARGE}; {ACKNOWLEDGE}; COMMIT")]
                .map(|transaction| Writer::start(database, &transaction)),
        )
    }

    /// It ends the application. A sequence that was set too low shows as a duplicate.
    #[track_caller]
    pub fn assert_all_in(self, database: &Db) {
        let errors = self.0.map(|writer| writer.assert_all_in(database, "acknowledged")).concat();
        assert_eq!(errors.iter().find(|error| error.contains("duplicate key")), None);
    }
}
