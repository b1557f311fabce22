//! Which failures pgmi waits out, and which end a run. This table is the whole policy.
//!
//! It goes by a failure's SQLSTATE, and by the server's source file where one code has several meanings. It never goes by
//! a message's words, which hold users' names and may be translated.

use self::Pattern::{Refusal, RefusalWith, SessionEnd, Statement, StatementIn, StatementOn};
use self::Verdict::{Retry, RetryOnceAdmitted, Stop};

/// Why a connection could not be made, where no server has given a SQLSTATE.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unreachable {
    /// No server answered, or it went away.
    NoAnswer,
    /// The host's name does not resolve.
    UnknownHost,
    /// The server wants a password, and there is none.
    NoPassword,
    /// libpq gave up on its own, as it does over a certificate or a bad option.
    ClientSide,
}

#[derive(Debug, Clone, Copy)]
pub enum Failure<'a> {
    Unreachable(Unreachable),
    /// A server has refused a connection with this SQLSTATE.
    Refused(&'a str),
    /// An open connection has got an error.
    Statement {
        sqlstate: &'a str,
        is_of_source: bool,
        file: &'a str,
        ends_session: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Stop,
    /// It is a mistake in a connection string that has never worked, and passes by itself otherwise.
    RetryOnceAdmitted,
    Retry,
}

/// A SQLSTATE here also stands for all that begin with it.
enum Pattern {
    Refusal(Unreachable),
    RefusalWith(&'static str),
    Statement(&'static str),
    /// The same, but only on the source.
    StatementOn(&'static str),
    /// The same, but only from this file of the server.
    StatementIn(&'static str, &'static str),
    SessionEnd,
}

/// The first entry that matches decides.
const POLICY: &[(Pattern, Verdict)] = &[
    // The server is restarting, or the network is down.
    (Refusal(Unreachable::NoAnswer), Retry),
    // A failover may remove the name for a moment.
    (Refusal(Unreachable::UnknownHost), RetryOnceAdmitted),
    // A certificate is being replaced, or a proxy has closed the connection in the handshake.
    (Refusal(Unreachable::ClientSide), RetryOnceAdmitted),
    // The password file is being written anew.
    (Refusal(Unreachable::NoPassword), RetryOnceAdmitted),
    // Other sessions will give their connections back.
    (RefusalWith("53"), Retry),
    // The server is starting, recovering or shutting down.
    (RefusalWith("57"), Retry),
    // ALLOW_CONNECTIONS is off for maintenance.
    (RefusalWith("55000"), Retry),
    // Maintenance also shuts clients out by NOLOGIN, REVOKE CONNECT, pg_hba.conf or another name for the database.
    (RefusalWith(""), RetryOnceAdmitted),
    // Each attempt would fill the disk again, and the server's other users need what is left.
    (Statement("53100"), Stop),
    // The server has ended the session, and a new one may be let in.
    (SessionEnd, Retry),
    // A conflict with recovery, or with another transaction, does not repeat.
    (Statement("40001"), Retry),
    // The other side of a deadlock has now gone on.
    (Statement("40P01"), Retry),
    // The lock will be released.
    (Statement("55P03"), Retry),
    // Someone has cancelled the statement, or the server is shutting down.
    (Statement("57"), Retry),
    // The walsender of a lost connection still holds the slot.
    (StatementOn("55006"), Retry),
    // A walsender fails so if its server shuts down while a failover standby is away, or names one that has no slot. The
    // next attempt finds out whether pgmi's own slot is still good.
    (StatementIn("55000", "slot.c"), Retry),
    (StatementIn("22023", "slot.c"), Retry),
    // A value does not have the binary form of its type, and would not the next time.
    (Statement("08P01"), Stop),
    // The server has lost a connection of its own, such as one to a worker of Citus.
    (Statement("08"), Retry),
    // Citus gives these errors about its workers no SQLSTATE of their own.
    (StatementIn("XX000", "remote_commands.c"), Retry),
    (StatementIn("XX000", "remote_transaction.c"), Retry),
    (StatementIn("XX000", "placement_connection.c"), Retry),
    (StatementIn("58030", "multi_copy.c"), Retry),
    // The functions that print names and definitions fail so if the object is dropped while a query reads the catalog.
    (StatementIn("XX000", "ruleutils.c"), Retry),
    (StatementIn("XX000", "namespace.c"), Retry),
    (StatementIn("XX000", "objectaddress.c"), Retry),
    // The same statement would meet the same rows, schema and limits again.
    (Statement(""), Stop),
];

impl Pattern {
    fn matches(&self, failure: Failure) -> bool {
        match (self, failure) {
            (Refusal(wanted), Failure::Unreachable(cause)) => *wanted == cause,
            (RefusalWith(code), Failure::Refused(sqlstate)) => sqlstate.starts_with(code),
            (_, Failure::Statement { sqlstate, is_of_source, file, ends_session }) => match *self {
                Statement(code) => sqlstate.starts_with(code),
                StatementOn(code) => sqlstate.starts_with(code) && is_of_source,
                StatementIn(code, wanted) => sqlstate.starts_with(code) && file == wanted,
                SessionEnd => ends_session,
                Refusal(_) | RefusalWith(_) => false,
            },
            _ => false,
        }
    }
}

impl Failure<'_> {
    pub fn verdict(self) -> Verdict {
        let entry = POLICY.iter().find(|(pattern, _)| pattern.matches(self));
        entry.map_or(Stop, |&(_, verdict)| verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_waited_out_unless_it_may_be_a_mistake() {
        for (failure, expected) in [
            (Failure::Unreachable(Unreachable::NoAnswer), Retry),
            (Failure::Unreachable(Unreachable::UnknownHost), RetryOnceAdmitted),
            (Failure::Unreachable(Unreachable::NoPassword), RetryOnceAdmitted),
            (Failure::Refused("53300"), Retry),
            (Failure::Refused("57P03"), Retry),
            (Failure::Refused("55000"), Retry),
            (Failure::Refused("28P01"), RetryOnceAdmitted),
            (Failure::Refused("3D000"), RetryOnceAdmitted),
        ] {
            assert_eq!(failure.verdict(), expected, "{failure:?}");
        }
    }

    #[test]
    fn an_error_is_waited_out_only_if_it_would_not_repeat() {
        for (sqlstate, is_of_source, file, ends_session, expected) in [
            ("23505", false, "nbtinsert.c", false, Stop),
            ("40P01", false, "deadlock.c", false, Retry),
            ("57P01", false, "postgres.c", true, Retry),
            ("53100", false, "xlog.c", true, Stop),
            ("53200", false, "lock.c", false, Stop),
            ("55006", true, "slot.c", false, Retry),
            ("55006", false, "tablecmds.c", false, Stop),
            ("55000", true, "slot.c", false, Retry),
            ("55000", true, "sequence.c", false, Stop),
            ("08006", false, "adaptive_executor.c", false, Retry),
            ("08P01", false, "pqformat.c", false, Stop),
            ("XX000", false, "remote_commands.c", false, Retry),
            ("XX000", true, "ruleutils.c", false, Retry),
            ("XX000", true, "reorderbuffer.c", false, Stop),
        ] {
            let failure = Failure::Statement { sqlstate, is_of_source, file, ends_session };
            assert_eq!(failure.verdict(), expected, "{failure:?}");
        }
    }
}
