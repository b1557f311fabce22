//! A count and a sum of row hashes, which ignore the order of the rows and count duplicates.

use std::thread;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;
use serde::Deserialize;

use super::pair::{self, ComparedPair, READING, Rows};
use crate::pg::{Connection, joined};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct Digest {
    pub rows: u64,
    pub sum: String,
}

/// The source and the target, at one point.
pub struct Servers<'a> {
    pub source: &'a mut Connection,
    pub target: &'a mut Connection,
}

impl Servers<'_> {
    /// Does the same work on both at once. It is given a way to pick that server's side of a pair.
    pub fn on_both<T: Send>(
        &mut self,
        work: impl Fn(&mut Connection, fn(&ComparedPair) -> &Rows) -> Result<T> + Sync,
    ) -> Result<[T; 2]> {
        let (source, target) = thread::scope(|scope| {
            let target = scope.spawn(|| work(self.target, |pair| &pair.target));
            (work(self.source, |pair| &pair.source), joined(target.join()))
        });
        Ok([source?, target?])
    }
}

/// A select list for a `Digest`.
pub fn columns(rows: &Rows) -> String {
    format!("pg_catalog.count(*) AS rows, pg_catalog.sum({}) AS sum", rows.row_hash())
}

/// The digest of each table, in one round trip. An inner error concerns only its table.
pub fn of_each(server: &mut Connection, tables: &[&Rows]) -> Result<Vec<Result<Digest>>> {
    let reading =
        |rows: &&Rows| rows.reading(&format!("SELECT {} FROM {}", columns(rows), rows.from()));
    let mut digests = Vec::new();
    let mut rest = tables;
    while !rest.is_empty() {
        let error = match server.run(&sql::join(rest.iter().map(reading), "; ")) {
            Ok(mut replies) => {
                digests.extend(replies.chunks_mut(READING).map(|replies| {
                    pair::reply_of(replies)?
                        .records()?
                        .pop()
                        .ok_or_else(|| Error::unexpected("no row"))
                }));
                break;
            }
            Err(error) => error,
        };
        let failed =
            error.server().map_or(0, |error| error.statement / READING).min(rest.len() - 1);
        let error = pair::recover(error, server)?;
        digests.extend(of_each(server, &rest[..failed])?);
        digests.push(Err(error));
        rest = &rest[failed + 1..];
    }
    Ok(digests)
}
