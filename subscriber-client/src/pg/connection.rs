//! Queries, pipelines and COPY on one connection. Every wait can be interrupted.

use std::ffi::{CStr, CString};
use std::hash::Hasher;
use std::time::{Duration, Instant};

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::dialect::ServerDialect;
use pgmi_core::model::error::{Error, Result, ServerError, Side, SqlState};
use pgmi_core::model::oid::RoleOid;
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::{self, Scope, ValueSetting};
use pgmi_core::model::sql;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::set_socket_recv_buffer_size;
use serde::de::DeserializeOwned;

use super::conninfo::{Conninfo, ForChild};
use super::dialer::Dialer;
use super::interrupt::{Interrupt, TICK};
use super::raw::{Raw, RawResult, Status, field};
use super::reply::Reply;
use super::restricted;
use super::stall::Stall;
use super::throttle::Throttle;
use super::waits::Waits;
use super::waker::Waker;

/// libpq moves its whole buffer after each partial write, so it gets COPY data in small pieces.
const COPY_PIECE: usize = 128 << 10;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);
/// Saving a shorter round trip than this costs the server more than it gains.
const NEAR: Duration = Duration::from_millis(1);
/// A round trip that took longer was not just held up by a busy machine.
const LONGEST_HOLD_UP: Duration = Duration::from_millis(20);

#[derive(PartialEq)]
pub enum CopyRead {
    Message,
    Nothing,
    End,
}

pub struct Connection {
    raw: Raw,
    server: Dialer,
    backend_pid: i32,
    needs_ascii: bool,
    dialect: ServerDialect,
    capabilities: Capabilities,
    began_on_standby: bool,
    in_pipeline: bool,
    /// Whether something has been queued since the pipeline's last sync point.
    needs_sync: bool,
    /// The sync points that the server has not answered yet.
    open_syncs: usize,
    shortest_round_trip: Duration,
    deadline: Option<Instant>,
    /// What has been sent since the server last had nothing left to answer.
    sent_bytes: usize,
    waits: Option<Waits>,
    /// Whether libpq has been asked for input since the socket was last ready.
    has_read_again: bool,
    /// The names that `prepare_unless_done` has used.
    prepared: Vec<String>,
}

impl Connection {
    pub(super) fn new(raw: Raw, server: Dialer) -> Self {
        let backend_pid = raw.backend_pid();
        let (major, minor) = raw.version();
        let capabilities = Capabilities::of_release(major, minor);
        Self {
            raw,
            server,
            backend_pid,
            needs_ascii: false,
            dialect: ServerDialect::Postgres,
            capabilities,
            began_on_standby: false,
            in_pipeline: false,
            needs_sync: false,
            open_syncs: 0,
            has_read_again: false,
            shortest_round_trip: Duration::MAX,
            deadline: None,
            sent_bytes: 0,
            waits: None,
            prepared: Vec::new(),
        }
    }

    /// Takes what the server has said of itself. A proxy may have told libpq another process id.
    pub(super) fn identify(&mut self, pid: i32, dialect: ServerDialect, is_standby: bool) {
        self.began_on_standby = is_standby;
        self.dialect = dialect;
        self.backend_pid = pid;
    }

    pub(super) fn set_encoding(&mut self, encoding: &str) {
        self.needs_ascii = !matches!(encoding, "UTF8" | "SQL_ASCII");
    }

    /// Says whether statements must be escaped to ASCII, and returns whether they had to be.
    pub(super) fn replace_needs_ascii(&mut self, needs_ascii: bool) -> bool {
        std::mem::replace(&mut self.needs_ascii, needs_ascii)
    }

    /// From now on, waits fail once this much time has passed.
    pub(super) fn give_up_after(&mut self, timeout: Duration) {
        self.deadline = Some(Instant::now() + timeout);
    }

    /// For cleaning up after an error or a signal: from now on, only this timeout ends a wait.
    pub fn limit_to(&mut self, timeout: Duration) -> &mut Self {
        self.interrupt_by(&Interrupt::default());
        self.give_up_after(timeout);
        self
    }

    pub fn interrupt_by(&mut self, interrupt: &Interrupt) {
        self.server.interrupt = interrupt.clone();
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.server.interrupt
    }

    /// From now on, `waits` has this connection's backend whenever the client waits for it.
    pub fn report_waits_to(&mut self, waits: &Waits) {
        self.waits = Some(waits.clone());
    }

    pub fn throttle(&self) -> &Throttle {
        &self.server.throttle
    }

    /// Whether the server was in recovery when it last answered. One before 14 says that only when the session begins.
    pub fn is_standby(&self) -> bool {
        self.began_on_standby && self.raw.parameter(c"in_hot_standby") != "off"
    }

    /// How long it takes to send this many bytes and to hear that they have arrived.
    pub fn time_upload(&mut self, bytes: usize) -> Result<Duration> {
        // A tunnel may compress what it carries.
        let mut noise = std::hash::DefaultHasher::new();
        let mut payload = Vec::with_capacity(bytes + 8);
        while payload.len() < bytes {
            noise.write_usize(payload.len());
            payload.extend(noise.finish().to_le_bytes());
        }
        const BYTEA: u32 = 17;
        let began = Instant::now();
        self.queue_prepare(c"", "SELECT $1 IS NULL", &[BYTEA])?;
        self.queue(c"", &[Some(&payload)], true)?;
        self.sync().map(|_| began.elapsed())
    }

    pub fn side(&self) -> Side {
        self.server.side
    }

    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// As `Capabilities::spell`.
    pub fn spell<'a>(&self, query: impl Into<Query<'a>>) -> Query<'static> {
        let Query { text, parameters } = query.into();
        Query { text: self.capabilities.spell(&text).into(), parameters }
    }

    pub fn dialect(&self) -> ServerDialect {
        self.dialect
    }

    pub fn backend_pid(&self) -> i32 {
        self.backend_pid
    }

    /// The time of a round trip, or zero if the server is near.
    pub fn distance(&self) -> Duration {
        if (NEAR..Duration::MAX).contains(&self.shortest_round_trip) {
            self.shortest_round_trip
        } else {
            Duration::ZERO
        }
    }

    /// As `distance`, but it first times a few more round trips if a busy machine may have made the earlier ones look long.
    pub fn measure_distance(&mut self) -> Result<Duration> {
        let began = Instant::now();
        while (self.shortest_round_trip == Duration::MAX
            || (NEAR..LONGEST_HOLD_UP).contains(&self.shortest_round_trip))
            && began.elapsed() < 2 * LONGEST_HOLD_UP
        {
            self.execute(if self.capabilities.has_walsender_for_any_sql { "" } else { "SELECT" })?;
        }
        Ok(self.distance())
    }

    pub fn user(&self) -> String {
        sql::pretty(&self.raw.user())
    }

    /// As the server has reported it to libpq.
    pub fn server_version(&self) -> String {
        self.raw.parameter(c"server_version")
    }

    pub fn database_encoding(&self) -> String {
        self.raw.parameter(c"server_encoding")
    }

    /// The encoding in which pgmi reads this database's text. SQL_ASCII cannot be converted.
    pub fn default_client_encoding(&self) -> &'static str {
        if self.database_encoding() == "SQL_ASCII" { "SQL_ASCII" } else { "UTF8" }
    }

    /// Whether the user has said that the server's other subscribers have pgmi's tables.
    pub fn are_subscribers_ready(&self) -> bool {
        self.server.are_subscribers_ready
    }

    /// The text of a service file whose service `pgmi` makes this connection, and what does not fit in there.
    pub fn conninfo_for_child(&self) -> ForChild {
        self.server.conninfo.for_child(&self.raw)
    }

    pub fn conninfo_for_another_host(&self) -> Conninfo {
        self.server.conninfo.for_another_host(&self.raw)
    }

    /// It only affects speed, so a socket that refuses is left as it is.
    pub fn limit_receive_buffer(&self, bytes: usize) {
        let _ = self.raw.socket().map(|socket| set_socket_recv_buffer_size(socket, bytes));
    }

    /// The server converts the text, in a round trip unless it is ASCII.
    pub fn in_database_encoding(&mut self, text: &str) -> Result<Vec<u8>> {
        if text.is_ascii() {
            return Ok(text.into());
        }
        let convert =
            "SELECT encode(convert(decode($1, 'hex'), 'UTF8', getdatabaseencoding()), 'hex')";
        let hex: String =
            self.query(bind!(convert, faster_hex::hex_string(text.as_bytes())))?.get(0)?;
        let mut bytes = vec![0; hex.len() / 2];
        faster_hex::hex_decode(hex.as_bytes(), &mut bytes).map_err(Error::unexpected)?;
        Ok(bytes)
    }

    /// Runs a command that is already in the connection's encoding.
    pub fn execute_encoded(&mut self, command: Vec<u8>) -> Result<()> {
        let command =
            CString::new(command).map_err(|_| Error::fatal("a name holds a NUL character"))?;
        self.attempt(|raw| raw.send_query(&command))?;
        self.replies().map(drop)
    }

    /// Returns a reply for each statement. It stops early at one that starts a COPY.
    pub fn run<'a>(&mut self, query: impl Into<Query<'a>>) -> Result<Vec<Reply>> {
        let query = query.into();
        let began = Instant::now();
        if query.parameters.is_empty() {
            self.start(&query.text)?;
        } else {
            self.send(&query)?;
        }
        self.timed_replies(began)
    }

    /// `began` is from before their request was sent.
    fn timed_replies(&mut self, began: Instant) -> Result<Vec<Reply>> {
        let replies = self.replies()?;
        self.shortest_round_trip = self.shortest_round_trip.min(began.elapsed());
        Ok(replies)
    }

    /// Sends statements, and leaves their replies to be read later.
    pub fn start(&mut self, statements: &str) -> Result<()> {
        let statements = match self.needs_ascii
            && !self.capabilities.has_escapes_in_any_encoding
            && !statements.is_ascii()
        {
            true => CString::new(self.in_database_encoding(statements)?).map_err(Error::fatal)?,
            false => self.encode(statements)?,
        };
        self.sent_bytes += statements.count_bytes();
        self.attempt(|raw| raw.send_query(&statements))?;
        self.flush()
    }

    /// Runs single statements in one round trip and, unless they say otherwise, one transaction.
    pub fn run_all<'a>(
        &mut self,
        queries: impl IntoIterator<Item = Query<'a>>,
    ) -> Result<Vec<Reply>> {
        self.enter_pipeline()?;
        queries.into_iter().try_for_each(|query| self.send(&query))?;
        self.sync()
    }

    /// Prepares a statement for EXECUTE. `rest` gives what follows its name in PREPARE.
    pub fn prepare_unless_done(&mut self, name: &str, rest: impl FnOnce() -> String) -> Result<()> {
        if !self.prepared.iter().any(|known| known == name) {
            self.execute(&format!("PREPARE {name} {}", rest()))?;
            self.prepared.push(name.to_owned());
        }
        Ok(())
    }

    /// Returns the last statement's reply.
    pub fn query<'a>(&mut self, query: impl Into<Query<'a>>) -> Result<Reply> {
        Ok(self.run(query)?.pop().unwrap_or_default())
    }

    /// Returns the last statement's row count.
    pub fn execute<'a>(&mut self, query: impl Into<Query<'a>>) -> Result<u64> {
        Ok(self.query(query)?.rows)
    }

    pub fn select<'a, T: DeserializeOwned>(
        &mut self,
        query: impl Into<Query<'a>>,
    ) -> Result<Vec<T>> {
        self.query(query.into().rows_as_json())?.json()
    }

    pub fn select_one<'a, T: DeserializeOwned>(
        &mut self,
        query: impl Into<Query<'a>>,
    ) -> Result<Option<T>> {
        Ok(self.select(query)?.into_iter().next())
    }

    /// As `select`, for a query that prints expressions or names which will run under the user's
    /// `search_path`. Call it inside a transaction. The session's settings do not matter.
    pub fn select_deparsed<'a, T: DeserializeOwned>(
        &mut self,
        query: impl Into<Query<'a>>,
    ) -> Result<Vec<T>> {
        let encoding = self.default_client_encoding();
        // The query is parsed under the empty path, and the condition runs before its first row.
        let mut query = query.into().rows_as_json();
        let user_path = settings::user_search_path(Scope::Transaction);
        query.text.to_mut().push_str(&format!(" WHERE (SELECT {user_path}) IS NOT NULL"));
        // A savepoint could restore the settings too. But Citus does not roll a failed worker back to
        // the caller's savepoint once there has been another inside it.
        let changed = ValueSetting::ALL.map(|setting| setting.fixed().0);
        let (save, restore) = settings::save_and_restore(
            "pgmi.saved_for_deparse",
            changed.into_iter().chain(["search_path", "client_encoding"]),
        );
        let replies = self.run_all([
            bind!(save),
            "SET LOCAL search_path = ''".into(),
            bind!("SELECT set_config('client_encoding', $1, true)", encoding),
            bind!(settings::value_settings(&ValueSetting::ALL, Scope::Transaction)),
            query,
            bind!(restore),
        ])?;
        let [.., rows, _restored] = replies.as_slice() else {
            return Err(Error::unexpected("too few results"));
        };
        rows.json()
    }

    /// The one column of a query.
    pub fn column<'a, T: DeserializeOwned>(
        &mut self,
        query: impl Into<Query<'a>>,
    ) -> Result<Vec<T>> {
        self.query(query.into().column_as_json())?.json()
    }

    pub fn holds<'a>(&mut self, condition: impl Into<Query<'a>>) -> Result<bool> {
        let Query { text, parameters } = condition.into();
        Ok(self.execute(Query { text: format!("SELECT WHERE {text}").into(), parameters })? == 1)
    }

    /// Ends the backends whose process ids a query selects, and waits this long for each to go.
    /// One of another role cannot be ended, and is left. A NULL, as for a slot that nobody reads, is passed over.
    pub fn end_backends(
        &mut self,
        Query { text, parameters }: Query,
        wait: Duration,
    ) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Backend {
            pid: i32,
        }
        let awaits = self.capabilities.awaits_termination;
        let limit = if awaits { format!(", {}", wait.as_millis()) } else { String::new() };
        // In a WHERE clause, the call could run before the query's own conditions.
        let text = format!(
            "SELECT pid, pg_catalog.pg_terminate_backend(pid{limit}) FROM ({text}) AS q (pid) WHERE pid IS NOT NULL"
        );
        let ended: Vec<Backend> = match self.query(Query { text: text.into(), parameters }) {
            Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => {
                return Ok(());
            }
            ended => ended?.records()?,
        };
        let ended: Vec<i32> = ended.iter().map(|backend| backend.pid).collect();
        if awaits || ended.is_empty() {
            return Ok(());
        }
        // A backend keeps its slot for a moment longer than its locks.
        let have_gone = "NOT EXISTS (SELECT FROM pg_locks WHERE pid = ANY ($1) UNION ALL SELECT FROM pg_replication_slots WHERE active_pid = ANY ($1))";
        self.interrupt()
            .clone()
            .wait_for(TICK / 10, wait, || self.holds(bind!(have_gone, ended)))
            .map(drop)
    }

    fn send(&mut self, query: &Query) -> Result<()> {
        let statement = self.encode(&query.text)?;
        // Unlike a literal, a parameter cannot be escaped into a connection's other encoding.
        if self.needs_ascii && !query.parameters.iter().flatten().all(|value| value.is_ascii()) {
            return Err(Error::fatal(
                "a parameter is not in the connection's encoding; please report this",
            ));
        }
        let values =
            query.parameters.iter().map(|value| value.as_deref().map(CString::new).transpose());
        let values: Vec<Option<CString>> =
            values.collect::<std::result::Result<_, _>>().map_err(Error::fatal)?;
        self.sent_bytes += values
            .iter()
            .flatten()
            .chain([&statement])
            .map(|text| text.count_bytes())
            .sum::<usize>();
        self.attempt(|raw| raw.send_query_with(&statement, &values))
    }

    /// Queues a prepare in the pipeline.
    pub fn queue_prepare(&mut self, name: &CStr, statement: &str, types: &[u32]) -> Result<()> {
        let statement = self.encode(statement)?;
        self.enter_pipeline()?;
        self.sent_bytes += statement.count_bytes();
        self.attempt(|raw| raw.send_prepare(name, &statement, types))
    }

    /// Queues a prepared statement in the pipeline.
    pub fn queue(&mut self, name: &CStr, values: &[Option<&[u8]>], binary: bool) -> Result<()> {
        self.enter_pipeline()?;
        self.sent_bytes += values.iter().flatten().map(|value| value.len()).sum::<usize>();
        self.attempt(|raw| raw.send_prepared(name, values, binary))
    }

    /// Ends the pipeline, if one is open, and returns a reply for each thing that was queued.
    pub fn sync(&mut self) -> Result<Vec<Reply>> {
        if !self.in_pipeline {
            return Ok(Vec::new());
        }
        let began = Instant::now();
        if self.send_sync()? { self.timed_replies(began) } else { self.replies() }
    }

    /// Sends what is queued, with a sync point after it. Returns false if nothing was queued.
    pub fn send_sync(&mut self) -> Result<bool> {
        if !std::mem::take(&mut self.needs_sync) {
            return Ok(false);
        }
        self.open_syncs += 1;
        self.attempt(Raw::sync_pipeline)?;
        self.flush().map(|()| true)
    }

    /// Discards the replies up to the oldest open sync point. Unless it `may_wait`, it returns false where they have not
    /// arrived yet. After an error, `sync` discards the rest.
    pub fn pass_sync(&mut self, may_wait: bool) -> Result<bool> {
        let mut had_result = true;
        loop {
            if !may_wait && self.raw.is_busy() {
                self.has_read_again = false;
                self.attempt(Raw::consume_input)?;
                if self.raw.is_busy() {
                    return Ok(false);
                }
            }
            let Some(result) = self.next_result()? else {
                if std::mem::take(&mut had_result) {
                    continue;
                }
                return Err(self.lost());
            };
            had_result = true;
            match result.status() {
                Status::PGRES_PIPELINE_SYNC => return self.count_sync().map(|()| true),
                Status::PGRES_FATAL_ERROR | Status::PGRES_BAD_RESPONSE => {
                    return Err(self.failure(&result, 0));
                }
                _ => {}
            }
        }
    }

    fn count_sync(&mut self) -> Result<()> {
        self.open_syncs = self.open_syncs.saturating_sub(1);
        if self.open_syncs > 0 || self.needs_sync {
            return Ok(());
        }
        self.sent_bytes = 0;
        self.in_pipeline = false;
        self.attempt(Raw::exit_pipeline)
    }

    pub fn write_copy(&mut self, data: &[u8]) -> Result<()> {
        self.sent_bytes += data.len();
        for piece in data.chunks(COPY_PIECE) {
            self.attempt(|raw| raw.put_copy_data(piece))?;
            self.flush()?;
        }
        Ok(())
    }

    /// Ends our half of a COPY. With `abandon`, the server fails it.
    pub fn end_copy(&mut self, abandon: bool) -> Result<Vec<Reply>> {
        self.attempt(|raw| raw.put_copy_end(abandon.then_some(c"pgmi rolled this load back")))?;
        self.replies()
    }

    /// Hands the next message of a COPY to `take`, if it has already been received.
    pub fn read_copy(&mut self, take: impl FnOnce(&[u8])) -> Result<CopyRead> {
        match self.raw.get_copy_data(take) {
            1.. => Ok(CopyRead::Message),
            0 => Ok(CopyRead::Nothing),
            -1 => Ok(CopyRead::End),
            _ => Err(self.lost()),
        }
    }

    /// Hands each row of a binary COPY TO that has begun to `take`, up to the end of its data.
    pub fn read_copy_rows(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        const HEADER_BYTES: usize = 19;
        let mut skip = HEADER_BYTES;
        loop {
            let mut taken = Ok(());
            let read = self.read_copy(|message| {
                match message.get(std::mem::take(&mut skip)..).unwrap_or_default() {
                    [] | [0xff, 0xff] => {}
                    row => taken = take(row),
                }
            })?;
            taken?;
            match read {
                CopyRead::Message => {}
                CopyRead::Nothing => self.wait(false)?,
                CopyRead::End => return Ok(()),
            }
        }
    }

    /// Waits until bytes arrive, or can be sent if `to_write`, for as long as the server is alive.
    pub fn wait(&mut self, to_write: bool) -> Result<()> {
        let mut stall = Stall::new();
        let _waiting = self.waits.as_ref().map(|waits| waits.begin(self.backend_pid));
        while !self.wait_for(to_write, TICK, None)? {
            // If the probe fails too, TCP keepalives decide.
            if self.deadline.is_none() && stall.is_due() {
                let is_dead = self.probe(&mut stall).unwrap_or(false);
                if is_dead {
                    return Err(Error::transient(format!(
                        "the link to the {} timed out",
                        self.side()
                    )));
                }
                stall.wait_again();
            }
        }
        Ok(())
    }

    /// Asks over a second connection what this one's backend is doing, and returns whether the link is dead.
    fn probe(&self, stall: &mut Stall) -> Result<bool> {
        let address = self.raw.address();
        let raw =
            self.server.open_raw(&address.each_ref().map(|(key, value)| (*key, value.as_str())))?;
        let mut probe = Self::new(raw, self.server.clone());
        probe.give_up_after(Stall::PROBE_TIMEOUT);
        probe.execute("SET search_path = ''")?;
        let has_workers =
            self.dialect != ServerDialect::Postgres && probe.holds(ServerDialect::HAS_EXTENSION)?;
        let query = Stall::probe(&if has_workers {
            ServerDialect::waits_for_worker("$1")
        } else {
            "false".to_owned()
        });
        let query = self.capabilities.spell(&query);
        let is_dead = stall
            .is_cut_off(probe.select_one(bind!(query, self.backend_pid))?, self.side())
            && !stall.may_be_slow(self.sent_bytes, |bytes| {
                probe.time_upload(bytes).unwrap_or(Stall::PROBE_TIMEOUT)
            });
        if is_dead {
            // The backend would keep its locks until its own keepalives notice.
            let end = "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity WHERE pid = $1";
            probe.execute(bind!(end, self.backend_pid))?;
        }
        Ok(is_dead)
    }

    /// As `wait`, but returns false after `timeout`, or when it is woken.
    pub fn wait_for(
        &mut self,
        to_write: bool,
        timeout: Duration,
        waker: Option<&Waker>,
    ) -> Result<bool> {
        self.server.interrupt.check()?;
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(Error::transient(format!("the {} did not answer", self.server.side)));
        }
        // Older releases of libpq read only a part of a full TLS record. The rest waits in OpenSSL, where `poll` cannot see it.
        let may_hold_input = !self.has_read_again && self.raw.is_encrypted();
        let timeout = if may_hold_input { Duration::ZERO } else { timeout };
        let socket = self.raw.socket().ok_or_else(|| self.lost())?;
        let wanted = PollFlags::IN | if to_write { PollFlags::OUT } else { PollFlags::empty() };
        let mut sockets = vec![PollFd::new(&socket, wanted)];
        sockets.extend(waker.map(|waker| PollFd::new(&waker.0, PollFlags::IN)));
        let ready = match poll(&mut sockets, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => sockets[0].revents(),
            Err(error) => {
                return Err(Error::transient(error).context("cannot wait on a socket"));
            }
        };
        if let (Some(waker), Some(polled)) = (waker, sockets.get(1))
            && !polled.revents().is_empty()
        {
            waker.reset();
        }
        self.has_read_again = ready.is_empty();
        if may_hold_input || !(ready - PollFlags::OUT).is_empty() {
            self.attempt(Raw::consume_input)?;
        }
        Ok(may_hold_input || !ready.is_empty())
    }

    /// Reads replies up to the end of the command or pipeline, or the start of a COPY.
    pub fn replies(&mut self) -> Result<Vec<Reply>> {
        self.replies_up_to(usize::MAX)
    }

    /// As `replies`, but it leaves those after the first `count` unread.
    pub fn replies_up_to(&mut self, count: usize) -> Result<Vec<Reply>> {
        let mut replies = Vec::new();
        let mut failure = None;
        let mut had_result = true;
        self.flush()?;
        while replies.len() < count {
            let result = match self.next_result() {
                Ok(Some(result)) => result,
                // In a pipeline this separates two commands, so only two in a row mean the end.
                Ok(None) if self.in_pipeline && std::mem::take(&mut had_result) => continue,
                Ok(None) if self.in_pipeline => return Err(self.lost()),
                Ok(None) => {
                    self.sent_bytes = 0;
                    break;
                }
                // The server's FATAL error says more than the lost connection that follows it.
                Err(error) => {
                    let is_final = |e: &Error| e.server().is_some_and(|e| e.ends_session);
                    return Err(failure.filter(is_final).unwrap_or(error));
                }
            };
            had_result = true;
            match result.status() {
                Status::PGRES_PIPELINE_SYNC => {
                    self.count_sync()?;
                    if self.open_syncs == 0 {
                        break;
                    }
                }
                Status::PGRES_COPY_IN | Status::PGRES_COPY_OUT | Status::PGRES_COPY_BOTH => break,
                Status::PGRES_FATAL_ERROR | Status::PGRES_BAD_RESPONSE => {
                    failure = failure.or_else(|| Some(self.failure(&result, replies.len())));
                }
                _ => replies.push(Reply::new(
                    result.affected_rows(),
                    result.columns(),
                    result.values(),
                )),
            }
        }
        failure.map_or(Ok(replies), Err)
    }

    /// Asks the server to stop the running command, for one that would not notice us leaving.
    pub fn cancel(&self) {
        let (cancel, (sender, done)) = (self.raw.canceller(), crossbeam_channel::bounded(1));
        std::thread::spawn(move || {
            cancel();
            let _ = sender.send(());
        });
        let _ = done.recv_timeout(CANCEL_TIMEOUT);
    }

    fn next_result(&mut self) -> Result<Option<RawResult>> {
        while self.raw.is_busy() {
            self.wait(false)?;
        }
        Ok(self.raw.next_result())
    }

    /// Sends all that is queued.
    pub fn flush(&mut self) -> Result<()> {
        while !self.raw.flush().ok_or_else(|| self.lost())? {
            self.wait(true)?;
        }
        Ok(())
    }

    fn enter_pipeline(&mut self) -> Result<()> {
        self.needs_sync = true;
        if !std::mem::replace(&mut self.in_pipeline, true) {
            self.attempt(Raw::enter_pipeline)?;
        }
        Ok(())
    }

    fn attempt(&mut self, call: impl FnOnce(&mut Raw) -> bool) -> Result<()> {
        if call(&mut self.raw) { Ok(()) } else { Err(self.lost()) }
    }

    fn encode(&self, statement: &str) -> Result<CString> {
        let must_escape = self.needs_ascii && !statement.is_ascii();
        let statement = if must_escape { sql::to_ascii(statement) } else { statement.to_owned() };
        CString::new(statement).map_err(|_| Error::fatal("a name holds a NUL character"))
    }

    fn lost(&self) -> Error {
        let side = self.server.side;
        let why = self.raw.error_message();
        Error::transient(format!("lost the connection to the {side}: {why}"))
    }

    fn failure(&self, result: &RawResult, statement: usize) -> Error {
        let Some(sqlstate) = result.field(field::SQLSTATE).and_then(|code| SqlState::parse(&code))
        else {
            return self.lost();
        };
        let context = result.field(field::CONTEXT);
        let is_of_restricted_statement =
            context.as_deref().is_some_and(restricted::is_raised_by_statement);
        let notes = [
            result.field(field::DETAIL),
            result.field(field::HINT),
            context.and_then(restricted::without_own_frames),
        ];
        Error::from(ServerError {
            file: result.field(field::FILE).unwrap_or_default(),
            side: self.server.side,
            ends_session: result.field(field::SEVERITY).is_some_and(|level| level != "ERROR"),
            sqlstate,
            statement,
            constraint: result.field(field::CONSTRAINT),
            column: result.field(field::COLUMN),
            message: result.field(field::MESSAGE).unwrap_or_default(),
            notes: notes.into_iter().flatten().collect(),
            is_of_restricted_statement,
        })
    }

    /// Silences those in the default state, for the session. Only `pgmi drop` gets this far with a role
    /// that may not do so, and it must work all the same.
    pub fn silence_event_triggers(&mut self) -> Result<()> {
        match self.execute("SET session_replication_role = replica") {
            Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The role of this name, unless it can act as pgmi's role anyway or does not exist.
    pub fn find_untrusted(&mut self, role: &str) -> Result<Option<RoleOid>> {
        let query = "SELECT oid::int8 FROM pg_roles WHERE rolname = $1 AND NOT pg_has_role(oid, current_user, 'MEMBER')";
        Ok(self.column(bind!(query, role))?.pop())
    }

    /// Returns the last statement's count of rows.
    pub fn execute_restricted(&mut self, role: RoleOid, statements: &[String]) -> Result<u64> {
        self.run_all(restricted::queries(role, statements))?.pop().unwrap_or_default().get(0)
    }
}
