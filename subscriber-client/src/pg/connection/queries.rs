//! The shapes in which callers ask for the result of a query.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::{self, Scope, ValueSetting};
use serde::de::DeserializeOwned;

use super::Connection;
use crate::pg::reply::Reply;

impl Connection {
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
}
