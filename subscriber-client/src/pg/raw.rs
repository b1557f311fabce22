//! The libpq calls that pgmi uses, made safe. Once connected, none of them blocks.

use std::borrow::Cow;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null, null_mut};

use pq_sys::*;

use super::warnings;

pub use pq_sys::ExecStatusType as Status;

/// Copies a string that libpq owns.
unsafe fn owned(text: *const c_char) -> Option<String> {
    // SAFETY: the caller passes null or a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// libpq makes these a session's defaults, so that views, triggers and conversions would run under the time zone of whoever has
/// started pgmi. It has no option against that. Call this before any thread starts.
pub fn ignore_display_variables() {
    for name in ["PGTZ", "PGDATESTYLE"] {
        // SAFETY: there is no other thread yet that could read the environment.
        unsafe { std::env::remove_var(name) };
    }
}

/// The keywords that this libpq takes in a connection string.
pub fn known_keywords() -> Vec<String> {
    // SAFETY: the result is null or a new array that ends in a null keyword.
    let options = unsafe { take_options(PQconninfoParse(c"".as_ptr(), null_mut())) };
    options.into_iter().map(|(keyword, _)| keyword).collect()
}

/// The keywords that a connection string sets, or libpq's complaint.
pub fn parse_conninfo(text: &CStr) -> Result<Vec<(String, String)>, String> {
    // SAFETY: the result is an array that ends in a null keyword, and each allocation is freed once.
    unsafe {
        let mut complaint = null_mut();
        let options = PQconninfoParse(text.as_ptr(), &mut complaint);
        if options.is_null() {
            let message = owned(complaint).unwrap_or_default();
            PQfreemem(complaint.cast());
            return Err(message);
        }
        Ok(only_set(take_options(options)))
    }
}

fn only_set(options: Vec<(String, Option<String>)>) -> Vec<(String, String)> {
    options.into_iter().filter_map(|(keyword, value)| Some((keyword, value?))).collect()
}

/// Frees an array of options, and returns them.
unsafe fn take_options(options: *mut PQconninfoOption) -> Vec<(String, Option<String>)> {
    if options.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller passes an array that ends in a null keyword, and does not use it again.
    unsafe {
        let pairs = (0..)
            .map_while(|at| {
                Some((owned((*options.add(at)).keyword)?, owned((*options.add(at)).val)))
            })
            .collect();
        PQconninfoFree(options);
        pairs
    }
}

pub struct Raw(NonNull<PGconn>);

// SAFETY: libpq lets any thread use a connection, one at a time.
unsafe impl Send for Raw {}

impl Raw {
    /// Blocks. A later keyword overrides an earlier one. `None` if there is no memory. Otherwise
    /// `make_ready` tells whether it connected.
    pub fn connect(options: &[(CString, CString)]) -> Option<Self> {
        let (mut keywords, mut values): (Vec<_>, Vec<_>) =
            options.iter().map(|(keyword, value)| (keyword.as_ptr(), value.as_ptr())).unzip();
        keywords.push(null());
        values.push(null());
        // SAFETY: both arrays end in null and outlive the call. `Raw` frees the connection.
        NonNull::new(unsafe { PQconnectdbParams(keywords.as_ptr(), values.as_ptr(), 0) }).map(Self)
    }

    /// Returns false if the connection failed.
    pub fn make_ready(&mut self) -> bool {
        // SAFETY: the connection is live, and the receiver is a static function.
        unsafe {
            PQsetNoticeReceiver(self.0.as_ptr(), Some(log_warning), null_mut());
            PQstatus(self.0.as_ptr()) == ConnStatusType::CONNECTION_OK
                && PQsetnonblocking(self.0.as_ptr(), 1) == 0
        }
    }

    /// Blocks. Tries to connect again, and fails with a report in which each of the server's errors
    /// is its SQLSTATE alone. libpq gives that code for a failed connection in no other way.
    pub fn reconnect_for_sqlstates(&mut self) -> Result<(), String> {
        // SAFETY: the connection is live, and the message is a C string.
        let report = unsafe {
            let usual = PQsetErrorVerbosity(self.0.as_ptr(), PGVerbosity::PQERRORS_SQLSTATE);
            PQreset(self.0.as_ptr());
            PQsetErrorVerbosity(self.0.as_ptr(), usual);
            owned(PQerrorMessage(self.0.as_ptr())).unwrap_or_default()
        };
        if self.make_ready() { Ok(()) } else { Err(report) }
    }

    pub fn needs_password(&self) -> bool {
        // SAFETY: the connection is live.
        unsafe { PQconnectionNeedsPassword(self.0.as_ptr()) == 1 }
    }

    /// The value that the connection has for a keyword, from whichever source.
    pub fn option(&self, keyword: &str) -> String {
        self.options().into_iter().find(|(name, _)| name == keyword).unwrap_or_default().1
    }

    /// All keywords that have a value, from whichever source.
    pub fn options(&self) -> Vec<(String, String)> {
        // SAFETY: the connection is live, and the result is null or a new array.
        only_set(unsafe { take_options(PQconninfo(self.0.as_ptr())) })
    }

    fn text(&self, get: unsafe extern "C" fn(*const PGconn) -> *mut c_char) -> String {
        // SAFETY: each getter takes a live connection and returns null or a C string.
        unsafe { owned(get(self.0.as_ptr())) }.unwrap_or_default()
    }

    pub fn error_message(&self) -> String {
        self.text(PQerrorMessage).split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub fn user(&self) -> String {
        self.text(PQuser)
    }

    /// From whichever source, a password file included.
    pub fn password(&self) -> String {
        self.text(PQpass)
    }

    /// The keywords that reach this very server, of the several that may have been listed.
    pub fn address(&self) -> [(&'static str, String); 3] {
        [("host", self.host()), ("hostaddr", self.text(PQhostaddr)), ("port", self.text(PQport))]
    }

    pub fn host(&self) -> String {
        self.text(PQhost)
    }

    pub fn parameter(&self, name: &CStr) -> String {
        // SAFETY: the connection is live, and the result is null or a C string.
        unsafe { owned(PQparameterStatus(self.0.as_ptr(), name.as_ptr())) }.unwrap_or_default()
    }

    /// The major version and the minor one.
    pub fn version(&self) -> (i32, i32) {
        // SAFETY: the connection is live.
        let number = unsafe { PQserverVersion(self.0.as_ptr()) };
        (number / 10_000, number % 10_000)
    }

    pub fn backend_pid(&self) -> i32 {
        // SAFETY: the connection is live.
        unsafe { PQbackendPID(self.0.as_ptr()) }
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: libpq closes the socket only in calls that borrow `self` mutably.
        unsafe {
            let socket = PQsocket(self.0.as_ptr());
            (socket >= 0).then(|| BorrowedFd::borrow_raw(socket))
        }
    }

    fn call(&mut self, function: unsafe extern "C" fn(*mut PGconn) -> c_int) -> c_int {
        // SAFETY: each such function takes only a live connection.
        unsafe { function(self.0.as_ptr()) }
    }

    /// Takes what has arrived, and does not wait for more.
    pub fn consume_input(&mut self) -> bool {
        self.call(PQconsumeInput) == 1
    }

    pub fn is_encrypted(&mut self) -> bool {
        self.call(PQsslInUse) == 1 || self.call(PQgssEncInUse) == 1
    }

    pub fn is_busy(&mut self) -> bool {
        self.call(PQisBusy) == 1
    }

    /// Whether all output was sent, or `None` on failure.
    pub fn flush(&mut self) -> Option<bool> {
        Some(self.call(PQflush)).filter(|&left| left >= 0).map(|left| left == 0)
    }

    pub fn enter_pipeline(&mut self) -> bool {
        self.call(PQenterPipelineMode) == 1
    }

    pub fn sync_pipeline(&mut self) -> bool {
        self.call(PQpipelineSync) == 1
    }

    pub fn exit_pipeline(&mut self) -> bool {
        self.call(PQexitPipelineMode) == 1
    }

    pub fn send_query(&mut self, sql: &CStr) -> bool {
        // SAFETY: libpq copies the string.
        unsafe { PQsendQuery(self.0.as_ptr(), sql.as_ptr()) == 1 }
    }

    /// Sends one statement with its parameters in text form.
    pub fn send_query_with(&mut self, sql: &CStr, values: &[Option<CString>]) -> bool {
        let pointers: Vec<*const c_char> =
            values.iter().map(|value| value.as_deref().map_or(null(), CStr::as_ptr)).collect();
        let connection = self.0.as_ptr();
        let count = values.len() as c_int;
        // SAFETY: `pointers` has `count` entries, each null or a C string, and libpq copies them.
        unsafe {
            PQsendQueryParams(
                connection,
                sql.as_ptr(),
                count,
                null(),
                pointers.as_ptr(),
                null(),
                null(),
                0,
            ) == 1
        }
    }

    pub fn send_prepare(&mut self, name: &CStr, sql: &CStr, types: &[u32]) -> bool {
        let count = types.len() as c_int;
        // SAFETY: `types` has `count` entries, and libpq copies all arguments.
        unsafe {
            PQsendPrepare(self.0.as_ptr(), name.as_ptr(), sql.as_ptr(), count, types.as_ptr()) == 1
        }
    }

    pub fn send_prepared(&mut self, name: &CStr, values: &[Option<&[u8]>], binary: bool) -> bool {
        // libpq ignores the length of a text parameter, and looks for a NUL.
        let terminated: Vec<Option<Vec<u8>>> = (values.iter().filter(|_| !binary))
            .map(|value| value.map(|bytes| [bytes, &[0]].concat()))
            .collect();
        let pointer = |value: Option<&[u8]>| value.map_or(null(), |bytes| bytes.as_ptr().cast());
        let pointers: Vec<*const c_char> = if binary {
            values.iter().copied().map(pointer).collect()
        } else {
            terminated.iter().map(|value| pointer(value.as_deref())).collect()
        };
        let lengths: Vec<c_int> =
            values.iter().map(|v| v.map_or(0, <[u8]>::len) as c_int).collect();
        let formats = vec![c_int::from(binary); values.len()];
        // SAFETY: the three arrays have one entry per value, no value is over 1 GiB, and libpq
        // copies them.
        unsafe {
            PQsendQueryPrepared(
                self.0.as_ptr(),
                name.as_ptr(),
                values.len() as c_int,
                pointers.as_ptr(),
                lengths.as_ptr(),
                formats.as_ptr(),
                0,
            ) == 1
        }
    }

    /// Call it only when `is_busy` is false.
    pub fn next_result(&mut self) -> Option<RawResult> {
        // SAFETY: the connection is live, and `RawResult` frees the result.
        NonNull::new(unsafe { PQgetResult(self.0.as_ptr()) }).map(RawResult)
    }

    pub fn put_copy_data(&mut self, data: &[u8]) -> bool {
        let Ok(length) = c_int::try_from(data.len()) else { return false };
        // SAFETY: libpq copies `length` bytes.
        unsafe { PQputCopyData(self.0.as_ptr(), data.as_ptr().cast(), length) == 1 }
    }

    /// With a reason, the server fails the COPY.
    pub fn put_copy_end(&mut self, failure: Option<&CStr>) -> bool {
        // SAFETY: the reason is null or a C string.
        unsafe { PQputCopyEnd(self.0.as_ptr(), failure.map_or(null(), CStr::as_ptr)) == 1 }
    }

    /// Hands one buffered message to `take`. Returns libpq's code: positive for a message, 0 for
    /// none yet, -1 at the end of the COPY and -2 on failure.
    pub fn get_copy_data(&mut self, take: impl FnOnce(&[u8])) -> c_int {
        let mut buffer = null_mut();
        // SAFETY: a positive result is the length of a new buffer, which is freed once.
        unsafe {
            let length = PQgetCopyData(self.0.as_ptr(), &mut buffer, 1);
            if length > 0 {
                take(std::slice::from_raw_parts(buffer.cast(), length as usize));
                PQfreemem(buffer.cast());
            }
            length
        }
    }

    /// A function that asks the server to cancel the running command. It blocks.
    pub fn canceller(&self) -> impl FnOnce() + Send + use<> {
        struct Cancel(*mut PGcancel);
        // SAFETY: the object is a copy of the address and key, made for use on another thread.
        unsafe impl Send for Cancel {}
        // SAFETY: the connection is live.
        let cancel = Cancel(unsafe { PQgetCancel(self.0.as_ptr()) });
        move || {
            let cancel = cancel;
            let mut complaint = [0; 256];
            // SAFETY: both calls accept null, and the buffer has the stated size.
            unsafe {
                PQcancel(cancel.0, complaint.as_mut_ptr(), complaint.len() as c_int);
                PQfreeCancel(cancel.0);
            }
        }
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: the connection is freed once.
        unsafe { PQfinish(self.0.as_ptr()) }
    }
}

/// The codes of a report's fields, from the protocol.
pub mod field {
    pub const SEVERITY: u8 = b'V';
    pub const SQLSTATE: u8 = b'C';
    pub const MESSAGE: u8 = b'M';
    pub const DETAIL: u8 = b'D';
    pub const HINT: u8 = b'H';
    pub const CONTEXT: u8 = b'W';
    pub const FILE: u8 = b'F';
    pub const COLUMN: u8 = b'c';
    pub const CONSTRAINT: u8 = b'n';
}

unsafe extern "C" fn log_warning(_: *mut c_void, notice: *const PGresult) {
    // SAFETY: libpq passes a live result.
    let read = |code: u8| unsafe { owned(PQresultErrorField(notice, code.into())) };
    if read(field::SEVERITY).is_some_and(|severity| severity == "WARNING") {
        warnings::receive(
            read(field::MESSAGE).unwrap_or_default(),
            &read(field::FILE).unwrap_or_default(),
        );
    }
}

pub struct RawResult(NonNull<PGresult>);

impl RawResult {
    pub fn status(&self) -> Status {
        // SAFETY: the result is live.
        unsafe { PQresultStatus(self.0.as_ptr()) }
    }

    pub fn field(&self, code: u8) -> Option<String> {
        // SAFETY: the result is live, and a field is null or a C string.
        unsafe { owned(PQresultErrorField(self.0.as_ptr(), code.into())) }
    }

    pub fn affected_rows(&self) -> u64 {
        // SAFETY: the result is live, and the count is a C string.
        let count = unsafe { CStr::from_ptr(PQcmdTuples(self.0.as_ptr())) };
        count.to_str().ok().and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// The names of its columns.
    pub fn columns(&self) -> Vec<String> {
        let result = self.0.as_ptr();
        // SAFETY: the result is live, and the columns are in range.
        unsafe {
            (0..PQnfields(result))
                .map(|at| owned(PQfname(result, at)).unwrap_or_default())
                .collect()
        }
    }

    /// Row after row, as text.
    pub fn values(&self) -> impl Iterator<Item = Option<Cow<'_, str>>> {
        let result = self.0.as_ptr();
        // SAFETY: the result is live for as long as the iterator, the rows and columns are in range,
        // and each value is a C string.
        unsafe {
            let value = move |row, at| {
                (PQgetisnull(result, row, at) == 0)
                    .then(|| CStr::from_ptr(PQgetvalue(result, row, at)).to_string_lossy())
            };
            let row = move |row| (0..PQnfields(result)).map(move |at| value(row, at));
            (0..PQntuples(result)).flat_map(row)
        }
    }
}

impl Drop for RawResult {
    fn drop(&mut self) {
        // SAFETY: the result is freed once.
        unsafe { PQclear(self.0.as_ptr()) }
    }
}
