//! Takes a table's rows out of the way of a foreign key that cannot be added NOT VALID, and puts them back.
//!
//! The table that the key refers to may be filtered, unpublished or being copied. Both steps are in one transaction,
//! and a replica's session checks no foreign key, so a reader never finds the rows missing.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::query::Query;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql;

use crate::pg::Transaction;
use crate::target::code;

/// Each table that stores rows, with the numbers of its stored columns.
#[derive(Default)]
pub struct SetAside(Vec<(TargetOid, Vec<i16>)>);

fn run_as_user(statements: Vec<String>, target: &mut Transaction) -> Result<()> {
    let user_path = bind!(format!("SELECT {}", settings::user_search_path(Scope::Transaction)));
    let all = [user_path].into_iter().chain(statements.iter().map(Query::from));
    target.run_all(all.chain(["SET LOCAL search_path = ''".into()])).map(drop)
}

impl SetAside {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// It leaves out a table whose replica triggers or rules would see its rows come and go.
    pub fn take(tables: &[TargetOid], target: &mut Transaction) -> Result<Self> {
        let found: Vec<(TargetOid, String, String, Vec<i16>)> = target.column(bind!(
            "SELECT json_build_array(c.oid::int8, c.oid::regclass, string_agg(format('%I AS c%s', attname, attnum), ', '), array_agg(attnum)) \
             FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' \
             WHERE c.oid = ANY ($1) AND relkind = 'r' \
                 AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgenabled IN ('R', 'A')) \
                 AND NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('R', 'A')) GROUP BY c.oid",
            tables
        ))?;
        let statements = found.iter().flat_map(|(oid, name, columns, _)| {
            [
                format!("LOCK ONLY {name} IN SHARE ROW EXCLUSIVE MODE"),
                format!("CREATE TEMPORARY TABLE pgmi_aside_{oid} ON COMMIT DROP AS SELECT {columns} FROM ONLY {name}"),
                format!("DELETE FROM ONLY {name}"),
            ]
        });
        run_as_user(statements.collect(), target)?;
        Ok(Self(found.into_iter().map(|(oid, _, _, numbers)| (oid, numbers)).collect()))
    }

    pub fn put_back(self, target: &mut Transaction) -> Result<()> {
        for (oid, numbers) in self.0 {
            let columns: Vec<(String, String, i16)> = target.column(bind!(
                "SELECT json_build_array(attrelid::regclass, quote_ident(attname), attnum) FROM pg_attribute \
                 WHERE attrelid = $1 AND attnum = ANY ($2::int2[]) AND NOT attisdropped",
                oid,
                numbers.into_iter().map(i32::from).collect::<Vec<i32>>()
            ))?;
            let insert = columns.first().map(|(table, ..)| {
                format!(
                    "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM pg_temp.pgmi_aside_{oid}",
                    sql::list(columns.iter().map(|(_, name, _)| name)),
                    sql::list(columns.iter().map(|(.., number)| format!("c{number}")))
                )
            });
            // Only this session can see a temporary table, and it is gone before any other table's code runs.
            target.execute(&format!("GRANT SELECT ON pg_temp.pgmi_aside_{oid} TO PUBLIC"))?;
            code::execute_on(oid, insert.into_iter().collect(), target)?;
            target.execute(&format!("DROP TABLE pg_temp.pgmi_aside_{oid}"))?;
        }
        Ok(())
    }
}
