//! What the decisions about tables are told of the source, and of the subscription.

use super::record::{Contents, TableState};
use crate::model::fingerprint::{ColumnFacts, Fingerprint};
use crate::model::options::SubscriptionOptions;
use crate::model::sql::TableName;

/// A table that the publications send now.
#[derive(Clone, Copy)]
pub struct Published<'a> {
    pub name: &'a TableName,
    pub source: &'a Fingerprint,
    pub columns: &'a ColumnFacts,
    /// One of its partitions is half detached, so nothing about it can be decided yet.
    pub is_detaching: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Rules {
    pub no_copy: bool,
    pub copy_schema: bool,
    pub ddl: bool,
}

impl Rules {
    pub fn of(options: &SubscriptionOptions) -> Self {
        Self { no_copy: options.no_copy, copy_schema: options.copy_schema, ddl: options.ddl }
    }

    pub(super) fn first_state(self) -> TableState {
        if self.no_copy {
            TableState::Streaming { copy_lsn: None, contents: Contents::InSync }
        } else {
            TableState::New
        }
    }
}
