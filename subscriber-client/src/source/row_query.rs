//! One transaction that reads some of a table's rows by COPY, on a connection of this process or of a relay.

use pgmi_core::model::error::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::pg::Connection;

#[derive(Serialize, Deserialize)]
pub struct RowQuery {
    /// They end with the COPY, one more statement, a query for one boolean, and COMMIT.
    pub statements: String,
    /// The binary signature of each column, from which a relay picks its codec.
    pub shapes: Vec<String>,
    pub is_text: bool,
}

impl RowQuery {
    /// Sends them all at once. Call `receive` for each, and then `Connection::replies`.
    pub fn start(queries: &[Self], source: &mut Connection) -> Result<()> {
        source.start(
            &queries.iter().map(|query| &query.statements[..]).collect::<Vec<_>>().join("; "),
        )
    }

    /// Hands each row of the next query to `take`, and returns that query's boolean. After an error, close
    /// the connection.
    pub fn receive(source: &mut Connection, take: impl FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        const REPLIES_FROM_COPY_ON: usize = 4;
        source.replies()?;
        source.read_copy_rows(take)?;
        let replies = source.replies_up_to(REPLIES_FROM_COPY_ON)?;
        replies.get(2).ok_or_else(|| Error::unexpected("too few results"))?.get(0)
    }
}
