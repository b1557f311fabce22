//! The ways to write source transactions, and the one order in which they are tried.

use crate::model::error::{Error, Remedy, SqlState};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Method {
    /// Changes are gathered by table, and written with few statements and no savepoints.
    Sets,
    /// The target's rows are looked up first, so that conflicts and missing rows can be resolved in sets too.
    SetsAfterLookup,
    /// Changes are written in their order, under savepoints. This resolves what is left, or names the row at fault.
    Serial,
}

impl Method {
    /// The method to try once this one has failed and was rolled back. `None` if no other can help.
    pub fn after(self, error: &Error) -> Option<Self> {
        // The lock may be that of an early load, which is rolled back before the next try.
        let may_be_own_lock = error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE);
        match self {
            Self::Sets if may_need_lookup(error) => Some(Self::SetsAfterLookup),
            Self::Sets | Self::SetsAfterLookup
                if error.is_of_this_transaction() || may_be_own_lock =>
            {
                Some(Self::Serial)
            }
            _ => None,
        }
    }
}

/// Whether looking rows up first may avoid the error. Citus reports any error of a COPY as an internal one.
/// An update by ON CONFLICT fails a check if the row is missing together with its partition.
pub fn may_need_lookup(error: &Error) -> bool {
    error.remedy() == Some(Remedy::LookUpRows)
        || error.is_any_of(&[
            SqlState::UNIQUE_VIOLATION,
            SqlState::CHECK_VIOLATION,
            SqlState::INTERNAL_ERROR,
        ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::error::{ServerError, Side};

    fn refusal(sqlstate: SqlState) -> Error {
        Error::from(ServerError {
            side: Side::Target,
            ends_session: false,
            sqlstate,
            statement: 0,
            constraint: None,
            column: None,
            file: String::new(),
            is_of_restricted_statement: false,
            message: String::new(),
            notes: Vec::new(),
        })
    }

    #[test]
    fn each_failure_leads_to_the_next_method_that_can_help() {
        let all = [Method::Sets, Method::SetsAfterLookup, Method::Serial];
        let by_lookup = [Some(Method::SetsAfterLookup), Some(Method::Serial), None];
        let serially = [Some(Method::Serial), Some(Method::Serial), None];
        for (error, expected) in [
            (Error::unexpected_rows(), by_lookup),
            (refusal(SqlState::UNIQUE_VIOLATION), by_lookup),
            (refusal(SqlState::NOT_NULL_VIOLATION), serially),
            (refusal(SqlState::LOCK_NOT_AVAILABLE), serially),
            (Error::concurrent_ddl("changed".into()), serially),
            (refusal(SqlState::DEADLOCK_DETECTED), [None; 3]),
            (Error::transient("lost"), [None; 3]),
            (Error::interrupted(), [None; 3]),
        ] {
            assert_eq!(all.map(|method| method.after(&error)), expected, "{error}");
        }
    }
}
