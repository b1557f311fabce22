//! A count and a sum of row hashes, which ignore the order of the rows and count duplicates.

use std::thread;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql;
use serde::Deserialize;

use super::pair::{self, ComparedPair, READING, Rows};
use crate::pg::{Connection, joined};

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub struct Digest {
    pub rows: u64,
    /// Modulo 2 to the power of 64.
    pub sum: u64,
}

impl Digest {
    pub fn add(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, sum: self.sum.wrapping_add(other.sum) }
    }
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
    const MODULUS: &str = "18446744073709551616";
    format!(
        "pg_catalog.count(*) AS rows, (coalesce(pg_catalog.sum({}), 0) % {MODULUS} + {MODULUS}) % {MODULUS} AS sum",
        rows.row_hash()
    )
}

/// The digest of each table, in one round trip unless `--max-rate` holds it back. An inner error concerns only its table.
pub fn of_each(server: &mut Connection, tables: &[&Rows]) -> Result<Vec<Result<Digest>>> {
    if server.throttle().piece_bytes().is_some() {
        let of_one = |rows: &&Rows| match rows.scan(server, |piece| {
            format!("SELECT {} FROM {} AND {piece}", columns(rows), rows.from())
        }) {
            Err(error) if !error.is_of_this_transaction() => Err(error),
            pieces => {
                Ok(pieces.map(|pieces| pieces.into_iter().fold(Digest::default(), Digest::add)))
            }
        };
        return tables.iter().map(of_one).collect();
    }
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
