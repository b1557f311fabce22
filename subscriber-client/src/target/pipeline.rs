//! What is in flight on a writer's connection: queued statements, or one open COPY. Replies are
//! read as late as they can be, so that the target works while the next rows are prepared.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::copy_format::{BINARY_HEADER, BINARY_TRAILER};
use super::statements::{Kind, Parameter, Statement};
use crate::model::error::{Error, Result};
use crate::pg::{Connection, Reply};
use crate::store::Activity;

const MAX_QUEUED: usize = 1000;
/// libpq buffers whatever the socket does not take, so sending waits for the target after this much.
const MAX_UNSENT_BYTES: usize = 1 << 20;
const MAX_PREPARED: usize = 2000;

/// What a prepared statement is known by.
#[derive(PartialEq, Eq, Hash)]
pub enum Key {
    /// A mapping, a kind, and the cells that are unchanged.
    Row(u64, Kind, Vec<usize>),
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
    activity: Activity,
    prepared: FxHashMap<Key, Arc<Prepared>>,
    next_name: u64,
    copy: Option<OpenCopy>,
    /// For each queued statement, the number of rows that it must change.
    expected: Vec<Option<u64>>,
    unsent_bytes: usize,
}

impl Pipeline {
    pub fn new(connection: Connection, activity: Activity) -> Self {
        let prepared = FxHashMap::default();
        Self {
            connection,
            activity,
            prepared,
            next_name: 0,
            copy: None,
            expected: Vec::new(),
            unsent_bytes: 0,
        }
    }

    /// The connection, once all that was queued has run.
    pub fn connection(&mut self) -> Result<&mut Connection> {
        self.finish().map(|_| &mut self.connection)
    }

    /// Waits for all that was sent, and returns the last reply.
    pub fn finish(&mut self) -> Result<Reply> {
        self.end_copy()?;
        let expected = std::mem::take(&mut self.expected);
        let mut replies = self.connection.sync()?;
        let is_off = |(reply, rows): (&Reply, Option<u64>)| rows.is_some_and(|n| n != reply.rows);
        if replies.iter().zip(expected).any(is_off) {
            return Err(Error::fatal("a statement changed an unexpected number of rows"));
        }
        Ok(replies.pop().unwrap_or_default())
    }

    /// Ends what is in flight, whatever its outcome, so that it can be rolled back.
    pub fn abandon(&mut self) -> Result<()> {
        self.expected.clear();
        let outcome = match self.copy.take() {
            Some(_) => self.connection.end_copy(true),
            None => self.connection.sync(),
        };
        match outcome {
            Err(error) if error.server().is_some_and(|error| !error.ends_session) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub fn prepare(
        &mut self,
        key: Key,
        build: impl FnOnce() -> Statement,
    ) -> Result<Arc<Prepared>> {
        if let Some(prepared) = self.prepared.get(&key) {
            return Ok(prepared.clone());
        }
        if self.prepared.len() >= MAX_PREPARED {
            self.forget_prepared()?;
        }
        let statement = build();
        self.next_name += 1;
        let name = CString::new(format!("s{}", self.next_name)).unwrap_or_default();
        self.end_copy()?;
        self.connection.queue_prepare(&name, &statement.sql, &statement.declared_types())?;
        self.expected.push(None);
        // It is remembered only once it exists.
        self.finish()?;
        Ok(self
            .prepared
            .entry(key)
            .or_insert(Arc::new(Prepared { name, parameters: statement.parameters }))
            .clone())
    }

    pub fn forget_prepared(&mut self) -> Result<()> {
        self.prepared.clear();
        self.connection()?.execute("DEALLOCATE ALL").map(drop)
    }

    /// Queues a prepared statement, with the number of rows that it must change.
    pub fn send(
        &mut self,
        name: &CStr,
        values: &[Option<&[u8]>],
        binary: bool,
        rows: Option<u64>,
    ) -> Result<()> {
        if self.copy.is_some() || self.expected.len() >= MAX_QUEUED {
            self.finish()?;
        }
        self.expected.push(rows);
        self.connection.queue(name, values, binary)?;
        self.unsent_bytes += values.iter().flatten().map(|value| value.len()).sum::<usize>();
        if self.unsent_bytes > MAX_UNSENT_BYTES {
            self.unsent_bytes = 0;
            self.connection.flush()?;
        }
        Ok(())
    }

    /// As `send`, for a statement that is planned afresh, for the table's present size.
    pub fn send_once(
        &mut self,
        statement: &Statement,
        values: &[Option<&[u8]>],
        binary: bool,
        rows: Option<u64>,
    ) -> Result<()> {
        self.connection()?.queue_prepare(c"", &statement.sql, &statement.declared_types())?;
        self.expected.push(None);
        self.activity.report(values.iter().flatten().map(|value| value.len()).sum());
        self.send(c"", values, binary, rows)?;
        self.connection.flush()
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
        self.activity.report(data.len());
        self.connection.write_copy(data)
    }

    fn end_copy(&mut self) -> Result<()> {
        let Some(copy) = self.copy.take() else { return Ok(()) };
        if copy.is_binary {
            self.connection.write_copy(BINARY_TRAILER)?;
        }
        self.connection.end_copy(false).map(drop)
    }
}
