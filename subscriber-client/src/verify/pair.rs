//! The SQL by which each server hashes a table's rows, so that equal values give equal hashes.
//!
//! It runs under the user's `search_path`, since planning it can inline an index's function.

use std::sync::Arc;

use pgmi_core::model::blocks;
use pgmi_core::model::dialect::Dialect;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql::{self, TableName, ident, literal};
use pgmi_core::model::types::{FIRST_UNFIXED_OID, Type, Types};
use pgmi_core::sql::{Conversion, RowVersionId, TargetTable, with_floats_as_bits};
use pgmi_wire::Relation;
use serde::de::DeserializeOwned;

use super::point::ConsistentPoint;
use crate::pg::{Connection, Reply};
use crate::source::{RowFilters, SourceTable};

pub(super) const ROLL_BACK: &str = "ROLLBACK TO comparison";
/// How many statements `Rows::reading` has.
pub(super) const READING: usize = 5;

/// A published table and its target table.
pub struct ComparedPair {
    pub table: Arc<SourceTable>,
    pub copy: Arc<TargetTable>,
    pub(super) source: Rows,
    pub(super) target: Rows,
    /// The encoding in which keys pass from one server to the other.
    pub(super) encoding: &'static str,
    /// The table as a repair reads its rows, which is in text form.
    pub(super) relation: Arc<Relation>,
}

/// One server's rows, under the alias `t`.
pub(super) struct Rows {
    name: TableName,
    oid: u32,
    is_partitioned: bool,
    condition: String,
    /// The expression that names one version of one row.
    pub version_id: String,
    dialect: Dialect,
    /// An expression for each published column.
    values: Vec<String>,
    /// For each such column, a type that takes any key which the other server may have.
    pub key_types: Vec<String>,
    converts: bool,
}

pub(super) fn column(name: &str) -> String {
    format!("t.{}", ident(name))
}

impl ComparedPair {
    /// The inner error says how the tables differ, if the target lacks a column.
    pub fn new(
        (table, copy): (&Arc<SourceTable>, &Arc<TargetTable>),
        (types, filters): (&Types, &RowFilters),
        point: &ConsistentPoint,
    ) -> Result<std::result::Result<Self, String>> {
        let encodings = point.encodings();
        let is_unlabelled = encodings.iter().any(|name| name == "SQL_ASCII");
        let converts = encodings[0] != encodings[1] && !is_unlabelled;
        let prints_floats_otherwise = !point.source.capabilities().prints_shortest_floats;
        // That condition rules out a parallel scan, so only a table that can hold a name gets it.
        let is_portable = |oid: u32| types.get(&oid).is_some_and(|kind| kind.is_portable);
        let may_print_names = !table.columns.iter().all(|column| is_portable(column.type_oid))
            || copy.columns.iter().any(|column| !column.type_info.is_portable);
        let names = if may_print_names { settings::PRINTS_QUALIFIED_NAMES } else { "true" };
        let rows = |name: &TableName, oid: u32, is_partitioned: bool, filter: &str| Rows {
            name: name.clone(),
            oid,
            is_partitioned,
            condition: format!("{filter} AND {names}"),
            version_id: RowVersionId::OF_ROW.to_owned(),
            dialect: Dialect::Postgres,
            values: Vec::new(),
            key_types: Vec::new(),
            converts,
        };
        let mut source =
            rows(&table.name, table.oid().0, table.is_partitioned, &filters.condition(table)?);
        let mut target = rows(&copy.name, copy.oid.0, copy.is_partitioned, "true");
        target.version_id = copy.version_id();
        target.dialect = copy.dialect.clone();
        if !copy.dialect.can_set_path_in_query() {
            target.condition = "true".to_owned();
        }
        for sent in &table.columns {
            let Some(twin) = copy.column(&sent.name) else {
                return Ok(Err(format!("the target has no column {}", sql::pretty(&sent.name))));
            };
            let name = column(&sent.name);
            let kind = types.get(&sent.type_oid);
            source.key_types.push(kind.map_or(sent.type_name.clone(), widest));
            target.key_types.push(widest(&twin.type_info));
            let shape = kind.map(Type::binary_signature).unwrap_or_default();
            if let Some(conversion) = Conversion::of(&sent.type_name, &shape, twin) {
                source.values.push(conversion.of_sent(&sql::printed(&name), &point.time_zone));
                target.values.push(conversion.of_stored(&name));
                continue;
            }
            // Any other type holds the source's value whole, so that is compared as the target's type prints it.
            let is_cast = twin.type_name != sent.type_name && twin.type_oid < FIRST_UNFIXED_OID;
            let value = match is_cast {
                true => format!("({}::{})", sql::printed(&name), twin.type_name),
                false => name.clone(),
            };
            let is_alike = is_cast || kind.is_some_and(|kind| kind.parts == twin.type_info.parts);
            for (side, value) in [(&mut source, value), (&mut target, name)] {
                side.values.push(match is_alike {
                    true if prints_floats_otherwise
                        && let Some(bits) = with_floats_as_bits(&value, &twin.type_info.parts) =>
                    {
                        bits
                    }
                    true => comparable(value, &twin.type_info, converts),
                    false => value,
                });
            }
        }
        let encoding = if is_unlabelled { "SQL_ASCII" } else { "UTF8" };
        let relation = Arc::new({
            let mut relation = table.relation(types);
            relation.text = true;
            relation
        });
        Ok(Ok(Self {
            table: table.clone(),
            copy: copy.clone(),
            source,
            target,
            encoding,
            relation,
        }))
    }
}

fn widest(kind: &Type) -> String {
    if kind.is_any_of(&["int2", "int4"]) { "int8".to_owned() } else { kind.base.name.clone() }
}

/// An expression whose text is the same for equal values, whatever the version and the encoding.
fn comparable(value: String, kind: &Type, converts: bool) -> String {
    // The order of keys and lexemes depends on their bytes, which only ASCII has in common.
    let unless_ascii = |in_any_order: String| {
        format!(
            "CASE WHEN pg_catalog.octet_length(pg_catalog.convert_to({value}::text, 'UTF8')) = pg_catalog.length({value}::text) \
             THEN {value}::text ELSE pg_catalog.length({value}::text)::text || ({in_any_order})::text END"
        )
    };
    match kind.parts.iter().map(String::as_str).collect::<Vec<&str>>()[..] {
        // The text of a large one would pass the server's limit on one value.
        ["bytea"] => format!("pg_catalog.md5({value})"),
        // Before 15, a byte past 127 printed as itself.
        ["char"] => format!("{value}::int4"),
        ["array", "char"] => format!("{value}::int4[]"),
        ["tsvector"] if converts => unless_ascii(format!(
            "SELECT pg_catalog.sum({}) FROM pg_catalog.unnest({value}) AS lexemes",
            hash("ROW(lexemes.*)::text", true)
        )),
        _ if converts && kind.contains_any_of(&["jsonb", "extension/hstore"]) => {
            unless_ascii(format!(
                include_str!("json_nodes.sql"),
                value = value,
                hash = hash(
                    "ROW(path, CASE WHEN kind IN ('object', 'array') THEN kind ELSE node::text END)::text",
                    true
                )
            ))
        }
        _ => value,
    }
}

fn hash(text: &str, converts: bool) -> String {
    let bytes = if converts { &format!("pg_catalog.convert_to({text}, 'UTF8')") } else { text };
    format!("('x'::text || pg_catalog.left(pg_catalog.md5({bytes}), 16))::bit(64)::int8")
}

impl Rows {
    /// The FROM and WHERE of a query.
    pub fn from(&self) -> String {
        format!("{} AS t WHERE {}", self.name.own_rows(self.is_partitioned), self.condition)
    }

    /// A condition for the rows at these version ids, which needs no scan.
    pub fn is_at<'a>(&self, version_ids: impl Iterator<Item = &'a str> + Clone) -> String {
        RowVersionId::is_any(&self.version_id, version_ids)
    }

    pub fn row_hash(&self) -> String {
        hash(&format!("ROW({})::text", sql::list(&self.values)), self.converts)
    }

    /// `key` has indexes among the published columns.
    pub fn key_hash(&self, key: &[usize]) -> String {
        let values = key.iter().filter_map(|&at| self.values.get(at));
        hash(&format!("ROW({})::text", sql::list(values)), self.converts)
    }

    /// A query for whether the table has the name, the partitions and the files that the snapshot knows. To an
    /// older snapshot, a table that has been truncated or rewritten looks empty.
    pub fn is_unchanged(&self) -> String {
        let oid = format!("{}::oid", self.oid);
        let has_same_files = match self.is_partitioned {
            true => format!(
                "ARRAY(WITH RECURSIVE family (id) AS (SELECT {oid} UNION ALL SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = id) \
                     SELECT (id, (SELECT relfilenode FROM pg_class WHERE oid = id))::text FROM family ORDER BY id) \
                 = ARRAY(SELECT (relid::oid, coalesce(pg_relation_filenode(relid), 0))::text FROM pg_partition_tree({oid}) ORDER BY relid)"
            ),
            false => format!(
                "(SELECT relfilenode FROM pg_class WHERE oid = {oid}) = pg_relation_filenode({oid})"
            ),
        };
        let has_same_shards = self.dialect.has_same_shards(self.oid);
        format!(
            "SELECT WHERE to_regclass({})::oid = {oid} AND {has_same_files} AND {has_same_shards}",
            literal(self.name.quoted())
        )
    }

    /// Statements that run `query`, and hold no lock once the client has its reply.
    pub fn reading(&self, query: &str) -> String {
        format!(
            "SELECT {}; {query}; SET LOCAL search_path = ''; {}; {ROLL_BACK}",
            settings::user_search_path(Scope::Transaction),
            self.is_unchanged()
        )
    }

    /// As `read`, for a query that scans the table and takes a further condition. Under `--max-rate` it runs once for each
    /// range of blocks, and the caller has to combine the records.
    pub fn scan<T: DeserializeOwned>(
        &self,
        server: &mut Connection,
        query: impl Fn(&str) -> String,
    ) -> Result<Vec<T>> {
        let throttle = server.throttle().clone();
        let Some(piece_bytes) = throttle.piece_bytes() else {
            return self.read(server, &query("true"))?.records();
        };
        let capabilities = server.capabilities();
        let sizes = format!(
            include_str!("relation_sizes.sql"),
            oid = self.oid,
            has_range_scans = capabilities.has_tid_range_scans
        );
        let sizes = self.read(server, &capabilities.spell(&sizes))?.json()?;
        let mut pieces = blocks::pieces(&sizes, piece_bytes).into_iter();
        let mut records = Vec::new();
        let mut piece = pieces.next().or(Some((0, 0)));
        while let Some((first, bytes)) = piece {
            piece = pieces.next();
            let end =
                piece.map(|(end, _)| format!(" AND t.ctid < '({end},0)'")).unwrap_or_default();
            throttle.take(bytes, server.interrupt())?;
            records.extend(
                self.read(server, &query(&format!("t.ctid >= '({first},0)'{end}")))?.records()?,
            );
        }
        Ok(records)
    }

    /// Runs one query. It fails with `ConcurrentDdl` if the snapshot can no longer read the table.
    pub fn read(&self, server: &mut Connection, query: &str) -> Result<Reply> {
        match server.run(&self.reading(query)) {
            Ok(mut replies) => reply_of(&mut replies),
            Err(error) => Err(recover(error, server)?),
        }
    }
}

/// The query's reply, from those to one `Rows::reading`.
pub(super) fn reply_of(replies: &mut [Reply]) -> Result<Reply> {
    match replies {
        [_, reply, _, is_unchanged, _] if is_unchanged.rows == 1 => Ok(std::mem::take(reply)),
        [_, _, _, _, _] => Err(changed()),
        _ => Err(Error::unexpected("too few results")),
    }
}

fn changed() -> Error {
    Error::concurrent_ddl("it was truncated, altered or locked meanwhile".into())
}

/// Makes the transaction usable again. The inner error concerns only the table that was being read.
pub(super) fn recover(error: Error, server: &mut Connection) -> Result<Error> {
    const OF_DDL: [SqlState; 5] = [
        SqlState::UNDEFINED_TABLE,
        SqlState::UNDEFINED_COLUMN,
        SqlState::INVALID_SCHEMA_NAME,
        SqlState::QUERY_CANCELED,
        SqlState::DEADLOCK_DETECTED,
    ];
    let error = if error.is_any_of(&OF_DDL) { changed() } else { error };
    if !error.is_of_this_transaction() {
        return Err(error);
    }
    server.execute(ROLL_BACK).map(|_| error)
}
