//! What is in flight on a writer's connection: queued statements, or one open COPY. Replies are
//! read as late as they can be, so that the target works while the next rows are prepared.
//!
//! A COMMIT is sent without waiting, unless a reply before it still has to be checked here. The next transaction
//! may follow at once. If the first one then fails, the later ones fail too, since each starts from the position that
//! the one before it has stored.

use std::ffi::{CStr, CString};
use std::iter::repeat_n;
use std::sync::Arc;
use std::time::Duration;

use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::query::Query;
use pgmi_core::model::sql::literal;
use pgmi_core::sql::count_check::WRONG_COUNT;
use pgmi_core::sql::set_lookups::Holders;
use pgmi_core::sql::{
    BINARY_HEADER, BINARY_TRAILER, CountCheck, NEW_CODE, Parameter, Restriction, RowStatement,
    SetWrite, TEXT_OID,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::feed::Feed;
use crate::pg::{Connection, Reply, restricted};
use crate::store::{Advance, BulkWrites};
use crate::telemetry::is_forced;

/// After this many statements, it waits for their replies.
const MAX_QUEUED: usize = 1000;
const MAX_QUEUED_AT_A_DISTANCE: usize = 32_000;
/// libpq buffers whatever the socket does not take, so sending waits for the target after this much.
const MAX_UNSENT_BYTES: usize = 1 << 20;
const MAX_STORED: usize = 200;
const MAX_PREPARED: usize = 2000;
const MAX_USED_ONCE: usize = 16 * MAX_PREPARED;

/// Smaller statements are left to gather in libpq's buffer.
const PROMPT_BYTES: usize = 8 << 10;

/// What is to become of a statement's reply.
#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    Anything,
    /// Any other count is `UnexpectedRows`.
    Rows(u64),
    /// Anything but this many rows of `true` and then this many of `false` is `UnexpectedRows`.
    Flags {
        set: usize,
        clear: usize,
    },
    /// It is kept for `take_kept`.
    Kept,
    /// It is the outcome of a restricted operation, and stands for the reply of its last statement.
    Restricted,
}

/// A statement's text, and the types of its parameters.
pub type Sql = (String, Vec<u32>);

/// What a prepared statement is known by.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum StatementKey {
    /// A mapping, a kind, and the cells that are unchanged.
    Row(u64, RowStatement, Vec<usize>),
    Set(u64, SetKind, CountCheck, Vec<usize>),
    /// A mapping, and the statement's text.
    Probe(u64, Arc<str>),
    Fixed(&'static str),
}

pub struct Prepared {
    pub name: CString,
    pub parameters: Vec<Parameter>,
}

pub struct OpenCopy {
    pub mapping: u64,
    pub bytes: usize,
    is_binary: bool,
}

pub struct Pipeline {
    connection: Connection,
    bulk_writes: BulkWrites,
    prepared: FxHashMap<StatementKey, Arc<Prepared>>,
    /// The statements that have run without a name. Keeping a plan pays only from the second use on.
    used_once: FxHashSet<StatementKey>,
    next_name: u64,
    copy: Option<OpenCopy>,
    /// One for each statement that was queued after the last COMMIT.
    expected: Vec<Expect>,
    /// The commits that were sent and have no answer yet, and those that have succeeded since `take_commits`.
    open_commits: usize,
    commits: usize,
    kept: Vec<Reply>,
    /// The statements that exist only if what is queued succeeds.
    unconfirmed: Vec<StatementKey>,
    unsent_bytes: usize,
    /// The statements that wait in the server's settings, to run as another role before anything else does.
    stored: Option<Stored>,
    feed: Option<Feed>,
}

struct Stored {
    restriction: Restriction,
    calls: usize,
    bytes: usize,
}

impl Pipeline {
    pub fn new(connection: Connection, bulk_writes: BulkWrites) -> Self {
        let prepared = FxHashMap::default();
        Self {
            connection,
            bulk_writes,
            prepared,
            used_once: FxHashSet::default(),
            next_name: 0,
            copy: None,
            expected: Vec::new(),
            open_commits: 0,
            commits: 0,
            kept: Vec::new(),
            unconfirmed: Vec::new(),
            unsent_bytes: 0,
            stored: None,
            feed: None,
        }
    }

    pub fn capabilities(&self) -> Capabilities {
        self.connection.capabilities()
    }

    pub fn distance(&self) -> Duration {
        if is_forced("near") { Duration::ZERO } else { self.connection.distance() }
    }

    pub fn set_feed(&mut self, feed: Feed) {
        self.feed = Some(feed);
    }

    /// `None` unless prefetch serves this connection.
    pub fn feed(&mut self) -> Option<&mut Feed> {
        self.feed.as_mut()
    }

    fn clear_feed(&mut self) {
        self.feed.iter_mut().for_each(Feed::clear);
    }

    /// Sends COMMIT, and does not wait for its answer.
    pub fn send_commit(&mut self) -> Result<()> {
        self.run_stored()?;
        if self.expected.iter().any(|expect| *expect != Expect::Anything) {
            self.finish()?;
        } else if self.open_commits > 0 {
            log::debug!(
                "sending a commit before {} earlier one(s) are answered",
                self.open_commits
            );
        }
        self.queue_fixed("COMMIT", &[], Expect::Anything)?;
        self.expected.clear();
        self.open_commits += 1;
        self.connection.send_sync().map(drop)
    }

    /// Reads the answers to commits that have arrived, and waits until no more than `most_open` lack one.
    pub fn read_commits(&mut self, most_open: usize) -> Result<()> {
        while self.open_commits > 0 {
            match self.connection.pass_sync(self.open_commits > most_open) {
                Ok(true) => self.open_commits -= 1,
                Ok(false) => break,
                Err(error) => {
                    self.open_commits = 0;
                    return Err(explained(error));
                }
            }
            self.commits += 1;
            if self.open_commits == 0 && self.expected.is_empty() {
                self.clear_feed();
            }
        }
        Ok(())
    }

    /// For a commit that was made on the connection itself.
    pub fn count_commit(&mut self) {
        self.commits += 1;
    }

    /// How many commits are known to have succeeded since the last call. It is right after an error too.
    pub fn take_commits(&mut self) -> usize {
        std::mem::take(&mut self.commits)
    }

    fn max_queued(&self) -> usize {
        if self.distance().is_zero() { MAX_QUEUED } else { MAX_QUEUED_AT_A_DISTANCE }
    }

    /// The connection, once all that was queued has run.
    pub fn connection(&mut self) -> Result<&mut Connection> {
        self.finish().map(|_| &mut self.connection)
    }

    /// Waits for all that was sent, and returns the last reply.
    pub fn finish(&mut self) -> Result<Reply> {
        self.end_copy()?;
        self.run_stored()?;
        if self.open_commits > 0 {
            self.connection.send_sync()?;
            self.read_commits(0)?;
        }
        let expected = std::mem::take(&mut self.expected);
        let replies = self.connection.sync().map_err(explained)?;
        self.clear_feed();
        self.unconfirmed.clear();
        let mut last = Reply::default();
        for (reply, expect) in replies.into_iter().zip(expected) {
            match expect {
                Expect::Rows(rows) if rows != reply.rows => {
                    return Err(Error::unexpected_rows());
                }
                Expect::Flags { set, clear }
                    if !reply.flags().eq(repeat_n(true, set).chain(repeat_n(false, clear))) =>
                {
                    return Err(Error::unexpected_rows());
                }
                Expect::Kept => self.kept.push(reply),
                Expect::Restricted => {
                    last = Reply::default();
                    last.rows = reply.get(0).map_err(|_| Error::unexpected_rows())?;
                }
                _ => last = reply,
            }
        }
        Ok(last)
    }

    /// Waits for all that was sent, and returns the replies that were to be kept.
    pub fn take_kept(&mut self) -> Result<Vec<Reply>> {
        self.finish().map(|_| std::mem::take(&mut self.kept))
    }

    /// Ends what is in flight, whatever its outcome, so that it can be rolled back.
    pub fn abandon(&mut self) -> Result<()> {
        self.expected.clear();
        self.stored = None;
        self.open_commits = 0;
        self.kept.clear();
        self.clear_feed();
        self.unconfirmed.drain(..).for_each(|key| drop(self.prepared.remove(&key)));
        let outcome = match self.copy.take() {
            Some(_) => self.connection.end_copy(true),
            None => self.connection.sync(),
        };
        match outcome {
            Err(error) if error.server().is_some_and(|error| !error.ends_session) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The statement must be sent before another is prepared.
    pub fn prepare(
        &mut self,
        key: StatementKey,
        build: impl FnOnce() -> (Sql, Vec<Parameter>),
    ) -> Result<Arc<Prepared>> {
        self.run_stored()?;
        if let Some(prepared) = self.prepared.get(&key) {
            return Ok(prepared.clone());
        }
        if self.used_once.len() >= MAX_USED_ONCE {
            self.used_once.clear();
        }
        if !self.used_once.remove(&key) {
            self.used_once.insert(key);
            return self.prepare_if_known_by(None, build);
        }
        // Dropping the oldest would miss every time that more tables than fit take turns.
        if self.prepared.len() >= MAX_PREPARED {
            let any =
                self.prepared.extract_if(|key, _| !matches!(key, StatementKey::Fixed(_))).next();
            if let Some((_, dropped)) = any {
                self.prepare_once((
                    format!("DEALLOCATE {}", dropped.name.to_string_lossy()),
                    Vec::new(),
                ))?;
                self.send(c"", &[], false, Expect::Anything)?;
            }
        }
        let (sql, parameters) = build();
        self.next_name += 1;
        let name = CString::new(format!("s{}", self.next_name)).unwrap_or_default();
        self.queue_prepare(&name, &sql)?;
        self.unconfirmed.push(key.clone());
        Ok(self.prepared.entry(key).or_insert(Arc::new(Prepared { name, parameters })).clone())
    }

    /// As `prepare`. With no `key`, the statement is not kept.
    pub fn prepare_if_known_by(
        &mut self,
        key: Option<StatementKey>,
        build: impl FnOnce() -> (Sql, Vec<Parameter>),
    ) -> Result<Arc<Prepared>> {
        if let Some(key) = key {
            return self.prepare(key, build);
        }
        let (sql, parameters) = build();
        Ok(Arc::new(Prepared { parameters, ..self.prepare_once(sql)? }))
    }

    /// Prepares the unnamed statement, for the next `send`.
    pub fn prepare_once(&mut self, sql: Sql) -> Result<Prepared> {
        self.run_stored()?;
        self.queue_prepare(c"", &sql)?;
        Ok(Prepared { name: CString::default(), parameters: Vec::new() })
    }

    /// Queues a statement that runs as another role. `send` queues one that `Statement::stored_for_later` has made, and
    /// gets the values of its two last parameters. Statements in a row share one restricted operation.
    pub fn store(
        &mut self,
        restriction: &Restriction,
        expect: Expect,
        send: impl FnOnce(&mut Self, [Option<&[u8]>; 2]) -> Result<usize>,
    ) -> Result<()> {
        if !self.can_join_stored(restriction) {
            self.run_stored()?;
            // The calls last only as long as their transaction, which may end with the next wait for replies.
            if self.expected.len() + 3 * MAX_STORED >= self.max_queued() {
                self.finish()?;
            }
        }
        let mut stored = self.stored.take().unwrap_or(Stored {
            restriction: restriction.clone(),
            calls: 0,
            bytes: 0,
        });
        if let Some(before) = restriction.before().filter(|_| stored.calls == 0) {
            self.store_text(&mut stored, &before)?;
        }
        stored.calls += 1;
        let rows =
            if let Expect::Rows(rows) = expect { format!("{rows}:") } else { ":".to_owned() };
        stored.bytes += send(
            self,
            [Some(restricted::setting(stored.calls).as_bytes()), Some(rows.as_bytes())],
        )?;
        self.stored = Some(stored);
        Ok(())
    }

    fn can_join_stored(&self, restriction: &Restriction) -> bool {
        self.stored.as_ref().is_some_and(|stored| {
            stored.restriction == *restriction
                && stored.calls < MAX_STORED
                && stored.bytes < MAX_UNSENT_BYTES
        })
    }

    /// Sees to it that the next statement which is stored runs in a restricted operation that cannot write.
    pub fn store_read_only(&mut self, restriction: &Restriction) -> Result<()> {
        if self.can_join_stored(restriction) {
            return Ok(());
        }
        self.store_plain(restriction, "SET LOCAL transaction_read_only = on")
    }

    /// As `store`, for a statement that has no parameters.
    pub fn store_plain(&mut self, restriction: &Restriction, statement: &str) -> Result<()> {
        let sql =
            format!("SELECT FROM pg_catalog.set_config($1, $2 || {}, true)", literal(statement));
        self.store(restriction, Expect::Anything, |own, place| {
            own.prepare_once((sql, vec![TEXT_OID; 2]))?;
            own.send(c"", &place, false, Expect::Anything).map(|()| statement.len())
        })
    }

    /// A call that starts with a dash does not count as the last one.
    fn store_text(&mut self, stored: &mut Stored, statement: &str) -> Result<()> {
        stored.calls += 1;
        let setting = literal(restricted::setting(stored.calls));
        let call = literal(format!("-:{statement}"));
        self.send_once(
            format!("SELECT FROM pg_catalog.set_config({setting}, {call}, true)"),
            Expect::Anything,
        )
    }

    fn run_stored(&mut self) -> Result<()> {
        let Some(mut stored) = self.stored.take() else { return Ok(()) };
        if let Some(after) = stored.restriction.after() {
            self.store_text(&mut stored, &after)?;
        }
        self.send_once(restricted::SET_UP.clone(), Expect::Anything)?;
        self.send_once(restricted::entry(stored.restriction.role, stored.calls), Expect::Restricted)
    }

    fn send_once(&mut self, statement: String, expect: Expect) -> Result<()> {
        self.queue_prepare(c"", &(statement, Vec::new()))?;
        self.send(c"", &[], false, expect)
    }

    fn queue_prepare(&mut self, name: &CStr, (text, types): &Sql) -> Result<()> {
        self.end_copy()?;
        self.expected.push(Expect::Anything);
        self.connection.queue_prepare(name, text, types)
    }

    pub fn forget_prepared(&mut self) -> Result<()> {
        self.finish()?;
        let names = self
            .prepared
            .drain()
            .map(|(_, own)| format!("DEALLOCATE {};", own.name.to_string_lossy()));
        let statements: String = names.collect();
        if !statements.is_empty() {
            self.connection.execute(&statements)?;
        }
        Ok(())
    }

    /// Queues a prepared statement.
    pub fn send(
        &mut self,
        name: &CStr,
        values: &[Option<&[u8]>],
        binary: bool,
        expect: Expect,
    ) -> Result<()> {
        if self.copy.is_some() || self.expected.len() >= self.max_queued() {
            self.finish()?;
        }
        self.expected.push(expect);
        self.connection.queue(name, values, binary)?;
        let bytes = values.iter().flatten().map(|value| value.len()).sum::<usize>();
        self.unsent_bytes += bytes;
        if bytes > PROMPT_BYTES {
            self.bulk_writes.report(bytes);
        }
        if bytes > PROMPT_BYTES || self.unsent_bytes > MAX_UNSENT_BYTES {
            self.unsent_bytes = 0;
            self.connection.flush()?;
        }
        Ok(())
    }

    pub fn open_copy(&self) -> Option<&OpenCopy> {
        self.copy.as_ref()
    }

    pub fn start_copy(&mut self, statement: &str, mapping: u64, is_binary: bool) -> Result<()> {
        self.connection()?.execute(statement)?;
        self.copy = Some(OpenCopy { mapping, is_binary, bytes: 0 });
        if is_binary { self.connection.write_copy(BINARY_HEADER) } else { Ok(()) }
    }

    pub fn write_copy(&mut self, data: &[u8]) -> Result<()> {
        self.copy.iter_mut().for_each(|copy| copy.bytes += data.len());
        self.bulk_writes.report(data.len());
        self.connection.write_copy(data)
    }

    fn end_copy(&mut self) -> Result<()> {
        let Some(copy) = self.copy.take() else { return Ok(()) };
        if copy.is_binary {
            self.connection.write_copy(BINARY_TRAILER)?;
        }
        self.connection.end_copy(false)?;
        self.clear_feed();
        Ok(())
    }

    /// Queues a statement whose parameters must be ASCII.
    pub fn queue_query(&mut self, query: Query, expect: Expect) -> Result<()> {
        let prepared = self.prepare_once((query.text.into(), Vec::new()))?;
        self.send(&prepared.name, &as_bytes(&query.parameters), false, expect)
    }

    /// Queues a statement that is run often, with parameters in binary form.
    pub fn queue_binary(&mut self, sql: &'static str, parameters: &[Vec<u8>]) -> Result<()> {
        let values: Vec<Option<&[u8]>> = parameters.iter().map(|value| Some(&value[..])).collect();
        let prepared = self.prepare_fixed(sql)?;
        self.send(&prepared.name, &values, true, Expect::Anything)
    }

    /// Queues a statement that is run often.
    pub fn queue_fixed(
        &mut self,
        sql: &'static str,
        parameters: &[Option<String>],
        expect: Expect,
    ) -> Result<()> {
        let prepared = self.prepare_fixed(sql)?;
        self.send(&prepared.name, &as_bytes(parameters), false, expect)
    }

    fn prepare_fixed(&mut self, sql: &'static str) -> Result<Arc<Prepared>> {
        self.prepare(StatementKey::Fixed(sql), || ((sql.into(), Vec::new()), Vec::new()))
    }
}

/// Gives the failure of a check that ran on the target its meaning.
fn explained(error: Error) -> Error {
    let says = |words: &str| error.server().is_some_and(|own| own.message.contains(words));
    if says(NEW_CODE) {
        Error::concurrent_ddl(
            "a table on the target has got a new constraint, index, default or trigger".into(),
        )
    } else if says(WRONG_COUNT) {
        Error::unexpected_rows()
    } else if says(Advance::COMPLAINT) {
        Advance::conflict()
    } else {
        error
    }
}

fn as_bytes(parameters: &[Option<String>]) -> Vec<Option<&[u8]>> {
    parameters.iter().map(|value| value.as_ref().map(String::as_bytes)).collect()
}

/// What a prepared statement for a set is known by, beside its mapping and its unchanged cells.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum SetKind {
    Write(SetWrite),
    Upsert,
    FindKeys,
    FindHolders(usize, Holders),
}
