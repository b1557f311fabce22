//! Why a connection failed, and whether trying again can help.
//!
//! libpq reports a failed connection as text alone, which holds the user's names and may be
//! translated. So the cause is taken from the server's SQLSTATE, and from how far a socket gets.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::time::Duration;

use dns_lookup::LookupErrorKind;
use pgmi_core::model::error::SqlState;
use pgmi_core::model::retry_policy::{Failure, Unreachable, Verdict};

use super::raw::Raw;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// The protocol's SSLRequest, to which a server replies with one byte before any login.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

#[derive(Debug, Clone, PartialEq)]
pub enum RefusalCause {
    Unreachable(Unreachable),
    /// A server refused with this SQLSTATE.
    Refused(SqlState),
}

impl RefusalCause {
    pub fn verdict(&self) -> Verdict {
        match *self {
            Self::Unreachable(cause) => Failure::Unreachable(cause).verdict(),
            Self::Refused(sqlstate) => Failure::Refused(&sqlstate.to_string()).verdict(),
        }
    }
}

pub struct ConnectionRefusal {
    /// libpq's own words, for people.
    pub message: String,
    pub user: String,
    pub cause: RefusalCause,
    /// If the cause may be that the database is read-only by default: the `options` that libpq has resolved.
    pub options_if_read_only: Option<String>,
}

/// Finds out why `failed` did not connect. That takes a second attempt, which may succeed.
pub fn diagnose(mut failed: Raw) -> Result<Raw, ConnectionRefusal> {
    let message = failed.error_message();
    let user = failed.user();
    let refusal = |cause: RefusalCause| ConnectionRefusal {
        message,
        user,
        cause,
        options_if_read_only: None,
    };
    let names_several = ["host", "hostaddr"].iter().any(|key| failed.option(key).contains(','));
    let [(_, host), _, (_, port)] = failed.address();
    let host =
        Some(failed.option("hostaddr")).filter(|address| !address.is_empty()).unwrap_or(host);
    if !names_several && let Err(cause) = probe(&host, &port) {
        return Err(refusal(RefusalCause::Unreachable(cause)));
    }
    let Err(report) = failed.reconnect_for_sqlstates() else { return Ok(failed) };
    // A server that is of the wrong kind now may be promoted.
    let wanted = failed.option("target_session_attrs");
    let wants_a_kind = !matches!(wanted.as_str(), "" | "any");
    let cause = match refused_with(&report) {
        Some(sqlstate) => RefusalCause::Refused(sqlstate),
        None => RefusalCause::Unreachable(if failed.needs_password() {
            Unreachable::NoPassword
        } else if names_several || wants_a_kind {
            Unreachable::NoAnswer
        } else {
            probe(&host, &port).err().unwrap_or(Unreachable::ClientSide)
        }),
    };
    // A login trigger that writes gets this SQLSTATE.
    let may_be_read_only = report.contains(&format!(":  {}", SqlState::READ_ONLY))
        || cause == RefusalCause::Unreachable(Unreachable::NoAnswer) && wanted == "read-write";
    let options_if_read_only = may_be_read_only.then(|| failed.option("options"));
    Err(ConnectionRefusal { options_if_read_only, ..refusal(cause) })
}

/// The SQLSTATE that decides, if every attempt in libpq's report ended with one. The report has a
/// line for each attempt, and indents the lines that continue one.
fn refused_with(report: &str) -> Option<SqlState> {
    let attempts = report.lines().filter(|line| !line.starts_with(char::is_whitespace));
    let codes: Option<Vec<SqlState>> =
        attempts.map(|line| SqlState::parse(line.rsplit_once(":  ")?.1)).collect();
    codes?.into_iter().max_by_key(|&code| RefusalCause::Refused(code).verdict())
}

/// Succeeds if a PostgreSQL server answers there. It sends no name and no password.
fn probe(host: &str, port: &str) -> Result<(), Unreachable> {
    let port: u16 = port.trim().parse().map_err(|_| Unreachable::ClientSide)?;
    let file = format!("{host}/.s.PGSQL.{port}");
    let answered = if let Some(name) = file.strip_prefix('@') {
        net::SocketAddr::from_abstract_name(name).and_then(|address| ask_locally(&address))
    } else if host.starts_with('/') {
        net::SocketAddr::from_pathname(file).and_then(|address| ask_locally(&address))
    } else {
        let found = dns_lookup::getaddrinfo(Some(host), None, None).map_err(|error| {
            let is_temporary = matches!(error.kind(), LookupErrorKind::Again);
            if is_temporary { Unreachable::NoAnswer } else { Unreachable::UnknownHost }
        })?;
        let mut addresses: Vec<SocketAddr> =
            found.flatten().map(|found| SocketAddr::new(found.sockaddr.ip(), port)).collect();
        addresses.dedup();
        let answer = addresses.iter().map(ask_over_tcp).find(Result::is_ok);
        answer.unwrap_or(Err(ErrorKind::NotConnected.into()))
    };
    answered.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::InvalidInput => Unreachable::ClientSide,
        _ => Unreachable::NoAnswer,
    })
}

fn ask_locally(address: &net::SocketAddr) -> io::Result<()> {
    let socket = UnixStream::connect_addr(address)?;
    socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
    ask(socket)
}

fn ask_over_tcp(address: &SocketAddr) -> io::Result<()> {
    let socket = TcpStream::connect_timeout(address, PROBE_TIMEOUT)?;
    socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
    ask(socket)
}

fn ask(mut socket: impl Read + Write) -> io::Result<()> {
    socket.write_all(&SSL_REQUEST)?;
    socket.read_exact(&mut [0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_read_by_its_sqlstates_alone() {
        let at = "connection to server at \"too many\", port 5432 failed:";
        let down = format!("{at} Connection refused\n\tIs the server running?\n");
        for (report, expected) in [
            (format!("{at} FATAL:  3D000\n"), Some("3D000")),
            (format!("{at} FATAL:  28P01\n{at} FATAL:  28000\n"), Some("28000")),
            (format!("{at} FATAL:  57P03\n{at} FATAL:  28000\n"), Some("57P03")),
            (format!("{down}{at} FATAL:  28000\n"), None),
            (down.clone(), None),
            (format!("{at} FATAL:  words\n"), None),
            (String::new(), None),
        ] {
            assert_eq!(refused_with(&report), expected.and_then(SqlState::parse), "{report}");
        }
    }
}
