//! The statements that write or find one row.

use pgmi_wire::Cell;

use super::access::Access;
use super::builder::Builder;
use super::count_check::{WRONG_COUNT, check_count, counted};
use super::mapping::RelationMapping;
use super::row_lookup::{self, Precision};
use super::statements::Statement;
use crate::model::sql::{self, ident};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RowStatement {
    Insert,
    /// Changes no row if a unique index is in the way.
    InsertIfNew,
    Update,
    /// An update as a delete and an insert, which Citus needs to move a row to another shard.
    Replace,
    Delete,
    /// These two fail unless they find just one row.
    UpdateOne,
    DeleteOne,
    /// Returns the row's key as text.
    ShowKey,
    /// Selects the rows that have the key.
    Find,
    /// Selects the rows that have the key as an INSERT would round it.
    FindRounded,
    /// Fails if the row, as the target has it now, breaks a constraint of the table or of a domain.
    Recheck,
    /// Locks the table, and returns the OIDs of its columns' types.
    Guard,
}

impl RowStatement {
    /// The pages that are worth prefetching for it.
    pub fn access(self) -> Option<Access> {
        match self {
            Self::Insert | Self::InsertIfNew => Some(Access::NewEntries),
            Self::Update | Self::UpdateOne => Some(Access::Update),
            Self::Delete | Self::DeleteOne => Some(Access::OldRow),
            _ => None,
        }
    }
    /// The statement that does the same, and fails unless it finds just one row.
    pub fn of_one_row(self) -> Option<Self> {
        match self {
            Self::Update => Some(Self::UpdateOne),
            Self::Delete => Some(Self::DeleteOne),
            _ => None,
        }
    }
}

pub fn row_statement(mapping: &RelationMapping, kind: RowStatement, row: &[Cell]) -> Statement {
    let mut builder = Builder::for_row(mapping, row);
    let table = mapping.table.own_rows();
    let sql = match kind {
        RowStatement::Insert => insert(&mut builder),
        RowStatement::InsertIfNew => insert(&mut builder) + " ON CONFLICT DO NOTHING",
        RowStatement::Update | RowStatement::UpdateOne => update(&mut builder, kind),
        RowStatement::Replace => replace(&mut builder),
        RowStatement::Delete => delete(&mut builder),
        RowStatement::DeleteOne => of_one_row(&delete(&mut builder)),
        RowStatement::ShowKey => {
            let cells = mapping.width()..mapping.width() + mapping.keys.len();
            let values = sql::list(cells.map(|cell| builder.value(cell)));
            format!("SELECT pg_catalog.left(ROW({values})::text, 200)")
        }
        RowStatement::Find => {
            format!(
                "SELECT FROM {table} t WHERE {}",
                row_lookup::find_row(&mut builder, Precision::AsSent)
            )
        }
        RowStatement::FindRounded => {
            format!(
                "SELECT FROM {table} t WHERE {}",
                row_lookup::find_row(&mut builder, Precision::AsStored)
            )
        }
        RowStatement::Recheck => recheck(&mut builder),
        // The query below would run on a shard, whose types have other OIDs. The writer has locked the table.
        RowStatement::Guard if !mapping.table.dialect.stores_rows_in_relation() => format!(
            "SELECT pg_catalog.array_to_string(ARRAY[{}]::oid[], ' ')",
            sql::list(mapping.assigned().map(|at| format!(
                "pg_catalog.pg_typeof((NULL::{}).{})",
                mapping.table.name.quoted(),
                builder.name(at)
            )))
        ),
        RowStatement::Guard => {
            let types = mapping
                .assigned()
                .map(|at| format!("pg_catalog.pg_typeof(t.{})", builder.name(at)));
            format!(
                "SELECT pg_catalog.array_to_string(ARRAY[{}]::oid[], ' ') \
                 FROM (SELECT) AS one LEFT JOIN ONLY {} t ON false",
                sql::list(types),
                mapping.table.name.quoted()
            )
        }
    };
    builder.finish(sql)
}

fn insert(builder: &mut Builder) -> String {
    let mapping = builder.mapping();
    let table = builder.mapping().table.name.quoted();
    if mapping.assigned().next().is_none() {
        return format!("INSERT INTO {table} DEFAULT VALUES");
    }
    let names = sql::list(mapping.assigned().map(|index| builder.name(index)));
    let values = sql::list(mapping.assigned().map(|index| builder.value(index)));
    format!("INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({values})")
}

/// Reading a value from its text checks every domain in it, however deep.
fn recheck(builder: &mut Builder) -> String {
    let mapping = builder.mapping();
    let columns =
        mapping.table.columns.iter().filter(|c| !c.is_generated && !mapping.table.is_fixed(c));
    let assignments = columns
        .map(|column| format!("{0} = t.{0}::text::{1}", ident(&column.name), column.type_name));
    let found = row_lookup::find_row(builder, Precision::AsSent);
    format!("UPDATE {} t SET {} WHERE {found}", mapping.table.own_rows(), sql::list(assignments))
}

fn of_one_row(statement: &str) -> String {
    format!("WITH {}", counted(statement, "1", WRONG_COUNT))
}

fn delete(builder: &mut Builder) -> String {
    let table = builder.mapping().table.own_rows();
    format!("DELETE FROM {table} t WHERE {}", row_lookup::find_row(builder, Precision::AsSent))
}

fn update(builder: &mut Builder, kind: RowStatement) -> String {
    let is_checked = kind == RowStatement::UpdateOne;
    let mapping = builder.mapping();
    let table = builder.mapping().table.own_rows();
    let found = row_lookup::find_row(builder, Precision::AsSent);
    let is_sent = |&at: &usize| builder.row()[at] != Cell::Unchanged;
    let (fixed, free): (Vec<usize>, Vec<usize>) = mapping
        .assigned()
        .filter(is_sent)
        .partition(|&at| mapping.table.is_fixed(mapping.column(at)));
    let assignments =
        sql::list(free.iter().map(|&at| format!("{} = {}", builder.name(at), builder.value(at))));
    let update = |condition: &str, returning: &str| match assignments.as_str() {
        "" => format!("SELECT FROM {table} t WHERE {condition}"),
        _ => format!("UPDATE {table} t SET {assignments} WHERE {condition} {returning}"),
    };
    // Under Citus, the writer has chosen `RowStatement::Replace` if one of them may have changed.
    if fixed.is_empty() || !mapping.table.dialect.replaces_rows_in_one_statement() {
        let plain = update(&found, "");
        return if is_checked { of_one_row(&plain) } else { plain };
    }
    // SQL cannot assign to such an identity column, so a row whose value changed is replaced.
    let same = sql::join(
        fixed.iter().map(|&at| format!("t.{} = {}", builder.name(at), builder.value(at))),
        " AND ",
    );
    const WRITTEN: &str = "SELECT FROM kept UNION ALL SELECT FROM added";
    let outcome = if is_checked {
        check_count(&format!("({WRITTEN}) AS written"), "1", WRONG_COUNT)
    } else {
        WRITTEN.to_owned()
    };
    format!(
        "WITH kept AS ({}), gone AS (DELETE FROM {table} t WHERE {found} AND NOT ({same}) RETURNING *), \
         added AS ({} RETURNING 1) {outcome}",
        update(&format!("{found} AND {same}"), "RETURNING 1"),
        insert_again(builder),
    )
}

/// Without RETURNING, Citus would insert by a COPY, whose errors lose their SQLSTATE.
fn replace(builder: &mut Builder) -> String {
    let table = builder.mapping().table.own_rows();
    let found = row_lookup::find_row(builder, Precision::AsSent);
    format!(
        "WITH gone AS (DELETE FROM {table} t WHERE {found} RETURNING *) {} RETURNING 1",
        insert_again(builder)
    )
}

/// Inserts the rows of `gone` with the values that were sent.
fn insert_again(builder: &mut Builder) -> String {
    let mapping = builder.mapping();
    let stored = || mapping.table.columns.iter().filter(|column| !column.is_generated);
    let values = sql::list(stored().map(|column| {
        let sent = mapping.cell_of(&column.name).filter(|&at| builder.row()[at] != Cell::Unchanged);
        sent.map_or_else(|| ident(&column.name), |at| builder.value(at))
    }));
    let names = sql::list(stored().map(|column| ident(&column.name)));
    format!(
        "INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM gone",
        mapping.table.name.quoted()
    )
}
