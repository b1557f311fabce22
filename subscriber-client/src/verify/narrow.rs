//! Finding the rows behind a difference, while few bytes cross the link.
//!
//! The two servers may sort keys differently, so a range is one of the keys' hashes: those that start with
//! the same bits. Ranges that differ are split until their rows can be listed. In a table without a key,
//! the whole row stands for it.

use std::collections::BTreeMap;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::{self, literal};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::digest::{self, Digest, Servers};
use super::pair::{self, ComparedPair, Rows};
use crate::pg::Connection;

/// A split makes about this many ranges, or else 2 to the power of `MIN_BITS` of each.
const RANGES_PER_SPLIT: usize = 4096;
const MIN_BITS: u32 = 4;
/// Further ranges that differ are left out.
const MAX_RANGES: usize = 10_000;
/// Rows are listed once there are no more than this, in all or for each range.
const ROWS_TO_LIST: u64 = 4000;
const ROWS_PER_RANGE: u64 = 8;
const MAX_DUPLICATES: usize = 1000;
const KEYS_PER_QUERY: usize = 5000;
const ADDITIONS_IN_A_CHAIN: usize = 40;
/// For a table without a key, this many characters of each value are shown.
const MAX_SHOWN: usize = 100;

/// In the order of their repair, in which no wrong row holds a unique value that a right one needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WrongKind {
    Extra,
    Different,
    Missing,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Counts {
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
}

impl Counts {
    pub fn total(self) -> u64 {
        self.missing + self.extra + self.different
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct WrongRow {
    pub kind: WrongKind,
    pub(super) key_hash: i64,
    /// On the target for an extra row, and otherwise on the source.
    pub(super) version_id: String,
    /// A JSON array of the key's values in text form, as hexadecimal bytes.
    pub(super) key: String,
    pub(super) bytes: usize,
}

impl WrongRow {
    pub fn key_values(&self) -> Result<Vec<Option<String>>> {
        let mut bytes = vec![0; self.key.len() / 2];
        faster_hex::hex_decode(self.key.as_bytes(), &mut bytes).map_err(Error::unexpected)?;
        serde_json::from_str(&String::from_utf8_lossy(&bytes)).map_err(Error::unexpected)
    }
}

pub struct WrongRows {
    pub counts: Counts,
    /// About how much of the difference was looked at, from 0 to 1.
    pub share: f64,
    pub rows: Vec<WrongRow>,
    /// These are indexes among the published columns: the key's, or all.
    pub key: Vec<usize>,
    pub(super) has_key: bool,
}

/// The hashes that start with one of these prefixes.
struct Ranges {
    bits: u32,
    prefixes: Vec<i64>,
    /// On the server that has more.
    rows: u64,
    share: f64,
    /// The last split found hardly more keys than ranges, so their many rows are duplicates.
    has_few_keys: bool,
}

impl Ranges {
    fn condition(&self, key_hash: &str) -> String {
        if self.bits == 0 {
            return "true".to_owned();
        }
        format!(
            "({key_hash} >> {}) = ANY ('{{{}}}'::int8[])",
            64 - self.bits,
            sql::list(&self.prefixes)
        )
    }

    /// How many bits the next split takes, or `None` if it is time to list the rows.
    fn next_bits(&self) -> Option<u32> {
        let is_small = self.rows <= ROWS_TO_LIST.max(ROWS_PER_RANGE * self.prefixes.len() as u64);
        if is_small || self.has_few_keys || self.bits == 64 {
            return None;
        }
        let more = (RANGES_PER_SPLIT / self.prefixes.len().max(1)).checked_ilog2().unwrap_or(0);
        Some((self.bits + more.max(MIN_BITS)).min(64))
    }

    /// Keeps those of the smaller ranges that differ.
    fn split(&self, bits: u32, sides: [Vec<(i64, Digest)>; 2]) -> Self {
        let mut all: BTreeMap<i64, [Digest; 2]> = BTreeMap::new();
        for (side, ranges) in sides.into_iter().enumerate() {
            for (prefix, digest) in ranges {
                let known = &mut all.entry(prefix).or_default()[side];
                *known = known.add(digest);
            }
        }
        let has_few_keys = all.len() <= 2 * self.prefixes.len();
        all.retain(|_, [source, target]| source != target);
        let kept = || all.iter().take(MAX_RANGES);
        Self {
            bits,
            prefixes: kept().map(|(prefix, _)| *prefix).collect(),
            rows: kept().map(|(_, [source, target])| source.rows.max(target.rows)).sum(),
            share: self.share * (MAX_RANGES as f64 / all.len() as f64).min(1.0),
            has_few_keys,
        }
    }
}

/// The identical rows of one server.
#[derive(Deserialize)]
struct Listed {
    key_hash: i64,
    row_hash: i64,
    copies: u64,
    /// Of some of them.
    version_ids: Vec<String>,
}

impl Listed {
    /// Identical rows may have been found in several ranges of blocks.
    fn joined(mut listed: Vec<Self>) -> Vec<Self> {
        listed.sort_by_key(|rows| (rows.key_hash, rows.row_hash));
        listed.dedup_by(|next, kept| {
            let is_same = (next.key_hash, next.row_hash) == (kept.key_hash, kept.row_hash);
            if is_same {
                kept.copies += next.copies;
                kept.version_ids.append(&mut next.version_ids);
                kept.version_ids.truncate(MAX_DUPLICATES);
            }
            is_same
        });
        listed
    }
}

/// `rows` is the count of the server that has more. It reads the keys of up to `max_keys` wrong rows.
pub fn find(
    servers: &mut Servers,
    pair: &ComparedPair,
    rows: u64,
    max_keys: usize,
) -> Result<WrongRows> {
    let unique_key = pair.table.unique_key(servers.source)?;
    let has_key = unique_key.is_some();
    let key = unique_key.unwrap_or_else(|| (0..pair.table.columns.len()).collect());
    let mut ranges = Ranges { bits: 0, prefixes: vec![0], rows, share: 1.0, has_few_keys: false };
    while let Some(bits) = ranges.next_bits() {
        let digests = servers
            .on_both(|server, side| digest_ranges(server, side(pair), &key, &ranges, bits))?;
        ranges = ranges.split(bits, digests);
    }
    let listed = servers.on_both(|server, side| {
        let rows = side(pair);
        let key_hash = side(pair).key_hash(&key);
        let version_id = &side(pair).version_id;
        let query = |piece: &str| format!(
            "SELECT {key_hash} AS key_hash, {} AS row_hash, pg_catalog.count(*) AS copies, \
             pg_catalog.to_json((pg_catalog.array_agg({version_id}))[:{MAX_DUPLICATES}]) AS version_ids \
             FROM {} AND {piece} AND {} GROUP BY 1, 2",
            rows.row_hash(),
            rows.from(),
            ranges.condition(&key_hash)
        );
        rows.scan(server, query).map(Listed::joined)
    })?;
    let (counts, mut rows) = wrong_rows(listed);
    keep_some_of_each(&mut rows, max_keys);
    let mut wrong = WrongRows { counts, share: ranges.share, rows, key, has_key };
    wrong.read_keys(servers, pair)?;
    Ok(wrong)
}

fn digest_ranges(
    server: &mut Connection,
    rows: &Rows,
    key: &[usize],
    within: &Ranges,
    bits: u32,
) -> Result<Vec<(i64, Digest)>> {
    #[derive(Deserialize)]
    struct Range {
        prefix: i64,
        rows: u64,
        sum: u64,
    }
    let key_hash = rows.key_hash(key);
    let query = |piece: &str| {
        format!(
            "SELECT {key_hash} >> {} AS prefix, {} FROM {} AND {piece} AND {} GROUP BY 1",
            64 - bits,
            digest::columns(rows),
            rows.from(),
            within.condition(&key_hash)
        )
    };
    let ranges: Vec<Range> = rows.scan(server, query)?;
    Ok(ranges
        .into_iter()
        .map(|Range { prefix, rows, sum }| (prefix, Digest { rows, sum }))
        .collect())
}

/// From the source's and the target's rows. A key of which both have a row that the other lacks is different.
fn wrong_rows(sides: [Vec<Listed>; 2]) -> (Counts, Vec<WrongRow>) {
    let copies = sides.each_ref().map(|listed| {
        let entries = listed.iter().map(|rows| ((rows.key_hash, rows.row_hash), rows.copies));
        entries.collect::<FxHashMap<(i64, i64), u64>>()
    });
    // For each key and server, how many rows the other server lacks, and where some of them are.
    let mut surplus: BTreeMap<i64, [(u64, Vec<String>); 2]> = BTreeMap::new();
    for (side, listed) in sides.into_iter().enumerate() {
        for rows in listed {
            let there = copies[1 - side].get(&(rows.key_hash, rows.row_hash)).copied().unwrap_or(0);
            if rows.copies > there {
                let (count, version_ids) = &mut surplus.entry(rows.key_hash).or_default()[side];
                *count += rows.copies - there;
                version_ids
                    .extend(rows.version_ids.into_iter().take((rows.copies - there) as usize));
            }
        }
    }
    let mut counts = Counts::default();
    let mut rows = Vec::new();
    for (key_hash, [(on_source, source_ids), (on_target, target_ids)]) in surplus {
        let different = on_source.min(on_target);
        counts.different += different;
        counts.missing += on_source - different;
        counts.extra += on_target - different;
        let row = |kind: WrongKind, version_id: String| WrongRow {
            kind,
            key_hash,
            version_id,
            key: String::new(),
            bytes: 0,
        };
        let kind = |at: u64| if at < different { WrongKind::Different } else { WrongKind::Missing };
        rows.extend((0..).zip(source_ids).map(|(at, version_id)| row(kind(at), version_id)));
        rows.extend(
            target_ids
                .into_iter()
                .skip(different as usize)
                .map(|version_id| row(WrongKind::Extra, version_id)),
        );
    }
    rows.sort_by_key(|row| row.kind);
    (counts, rows)
}

/// Keeps the first `count` of each kind.
fn keep_some_of_each(rows: &mut Vec<WrongRow>, count: usize) {
    let mut seen = [0; 3];
    rows.retain(|row| {
        seen[row.kind as usize] += 1;
        seen[row.kind as usize] <= count
    });
}

impl WrongRows {
    fn read_keys(&mut self, servers: &mut Servers, pair: &ComparedPair) -> Result<()> {
        #[derive(Deserialize)]
        struct Key {
            version_id: String,
            key: String,
            bytes: usize,
        }
        let values = self.key.iter().filter_map(|&at| pair.table.columns.get(at)).map(|column| {
            let value = sql::printed(&pair::column(&column.name));
            let value =
                if self.has_key { value } else { format!("pg_catalog.left({value}, {MAX_SHOWN})") };
            format!("{value} COLLATE \"C\"")
        });
        let key = format!(
            "pg_catalog.encode(pg_catalog.convert_to(pg_catalog.to_json(ARRAY[{}]::text[])::text, {}), 'hex')",
            sql::list(values),
            literal(pair.encoding)
        );
        let extra = self.rows.partition_point(|row| row.kind == WrongKind::Extra);
        let (on_target, on_source) = self.rows.split_at_mut(extra);
        for (wrong, server, rows) in [
            (on_source, &mut *servers.source, &pair.source),
            (on_target, &mut *servers.target, &pair.target),
        ] {
            let sizes = pair.table.columns.iter().map(|column| {
                format!(
                    "coalesce(pg_catalog.octet_length({}), 0)::int8",
                    sql::printed(&pair::column(&column.name))
                )
            });
            // One chain of additions would be too deep for the server's stack in a wide table, and Citus refuses a subquery here.
            let sizes: Vec<String> = sizes.chain(["0::int8".to_owned()]).collect();
            let sums =
                sizes.chunks(ADDITIONS_IN_A_CHAIN).map(|chain| format!("({})", chain.join(" + ")));
            let bytes = sql::join(sums, " + ");
            for wrong in wrong.chunks_mut(KEYS_PER_QUERY) {
                let version_ids = rows.is_at(wrong.iter().map(|row| row.version_id.as_str()));
                let query = format!(
                    "SELECT {} AS version_id, {key} AS key, {bytes} AS bytes FROM {} AND {version_ids}",
                    rows.version_id,
                    rows.from()
                );
                let keys: Vec<Key> = rows.read(server, &query)?.records()?;
                let mut keys: FxHashMap<String, (String, usize)> = keys
                    .into_iter()
                    .map(|found| (found.version_id, (found.key, found.bytes)))
                    .collect();
                for row in wrong {
                    (row.key, row.bytes) = keys
                        .remove(&row.version_id)
                        .ok_or_else(|| Error::unexpected("a row has moved"))?;
                }
            }
        }
        Ok(())
    }

    /// The rows to repair. One repair of a key sees to all its rows.
    pub(super) fn to_repair(&self) -> Vec<&WrongRow> {
        let mut keys = FxHashSet::default();
        self.rows.iter().filter(|row| !self.has_key || keys.insert(row.key_hash)).collect()
    }
}

#[cfg(test)]
mod tests {
    use WrongKind::*;

    use super::*;

    #[test]
    fn rows_are_paired_by_key_and_duplicates_are_counted() {
        // Each entry is a key, a row and its copies.
        type Side = &'static [(i64, i64, u64)];
        let cases: [(Side, Side, &[WrongKind]); 7] = [
            (&[(1, 1, 1)], &[(1, 1, 1)], &[]),
            (&[(1, 1, 1)], &[(1, 2, 1)], &[Different]),
            (&[(1, 1, 1)], &[(2, 2, 1)], &[Extra, Missing]),
            (&[(1, 1, 1)], &[(1, 1, 1), (1, 2, 1)], &[Extra]),
            (&[(1, 1, 1)], &[(1, 2, 1), (1, 3, 1)], &[Extra, Different]),
            (&[(1, 1, 5)], &[(1, 1, 3)], &[Missing, Missing]),
            (&[], &[(1, 1, 2)], &[Extra, Extra]),
        ];
        for (source, target, expected) in cases {
            let listed = |&(key_hash, row_hash, copies): &(i64, i64, u64)| Listed {
                key_hash,
                row_hash,
                copies,
                version_ids: vec![String::new(); copies as usize],
            };
            let (counts, rows) =
                wrong_rows([source, target].map(|side| side.iter().map(listed).collect()));
            assert_eq!(
                rows.iter().map(|row| row.kind).collect::<Vec<_>>(),
                expected,
                "{source:?} {target:?}"
            );
            assert_eq!(counts.total(), expected.len() as u64);
        }
    }

    #[test]
    fn ranges_are_split_until_their_rows_are_few() {
        for (bits, count, rows, has_few_keys, expected) in [
            (0, 1, 4000, false, None),
            (0, 1, 2_000_000, false, Some(12)),
            (12, 3, 1500, false, None),
            (12, 3, 750_000, false, Some(22)),
            (12, 3, 750_000, true, None),
            (12, 4096, 2_000_000, false, Some(16)),
            (20, 10_000, 30_000, false, None),
            (60, 1, 9000, false, Some(64)),
            (64, 1, 9000, false, None),
        ] {
            let ranges = Ranges { bits, prefixes: vec![0; count], rows, share: 1.0, has_few_keys };
            assert_eq!(ranges.next_bits(), expected, "{bits} {count} {rows}");
        }
    }
}
