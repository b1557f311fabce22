//! Writing to a table whose code must not run as pgmi's role.

use pgmi_wire::{Cell, Rows};

use super::Writer;
use crate::model::error::Result;
use crate::model::sql::{self, ident};
use crate::pg::bind;
use crate::target::code::Restriction;
use crate::target::copy_format::copy_data;
use crate::target::pipeline::{Expect, Key};
use crate::target::statements::{Statement, values};
use crate::target::{RelationMapping, TargetTable};

const LOADED: &str = "pg_temp.pgmi_loaded";
/// No mapping has this id.
const COPY_ID: u64 = u64::MAX - 3;

impl Writer {
    /// The table's owner could give it code at any time, which would then run as pgmi's role. So the first write of each
    /// transaction takes the lock that keeps such DDL out, and looks.
    pub(super) fn check_for_new_code(&mut self, table: &TargetTable) -> Result<()> {
        let Some(code) = table.code.as_ref().filter(|_| self.checked.insert(table.oid)) else {
            return Ok(());
        };
        let Some((check, parameters)) = code.check() else { return Ok(()) };
        if !table.is_of_citus() {
            let lock = format!(
                "LOCK {} IN ROW EXCLUSIVE MODE",
                if code.has_members() {
                    table.own_rows()
                } else {
                    format!("ONLY {}", table.name.quoted())
                }
            );
            self.queue_query(bind!(lock), Expect::Anything)?;
        }
        self.queue_fixed(check, &parameters, Expect::Anything)
    }

    /// With no `key`, the statement is not kept.
    pub(super) fn queue_restricted(
        &mut self,
        (mapping, restriction): (&RelationMapping, &Restriction),
        key: Option<Key>,
        build: impl FnOnce() -> Statement,
        cells: &[Cell],
        expect: Expect,
    ) -> Result<()> {
        let build = || {
            let statement = build();
            (statement.stored_for_later(mapping), statement.parameters)
        };
        self.pipeline.store(restriction, expect, |pipeline, place| {
            let prepared = match key {
                Some(key) => pipeline.prepare(key, build)?,
                None => {
                    let (sql, parameters) = build();
                    let mut prepared = pipeline.prepare_once(sql)?;
                    prepared.parameters = parameters;
                    prepared.into()
                }
            };
            let values: Vec<Option<&[u8]>> =
                values(&prepared.parameters, cells).chain(place).collect();
            pipeline.send(&prepared.name, &values, !mapping.relation.text, Expect::Anything)?;
            Ok(values.iter().flatten().map(|value| value.len()).sum())
        })
    }

    /// Runs statements that write to the mapping's table, and that read these temporary tables.
    pub fn execute_on(
        &mut self,
        mapping: &RelationMapping,
        statements: &[String],
        read: &[&str],
    ) -> Result<()> {
        self.turn_to(mapping)?;
        let Some(restriction) = mapping.restriction()? else {
            return self.execute(&statements.join("; ")).map(drop);
        };
        self.queue_query(
            bind!(format!("GRANT SELECT ON {} TO PUBLIC", sql::list(read))),
            Expect::Anything,
        )?;
        statements
            .iter()
            .try_for_each(|statement| self.pipeline.store_plain(&restriction, statement))?;
        // The code of a later table may be another role's.
        self.queue_query(
            bind!(format!("REVOKE SELECT ON {} FROM PUBLIC", sql::list(read))),
            Expect::Anything,
        )?;
        self.finish().map(drop)
    }

    /// COPY cannot run inside a function, so the rows wait in a temporary table.
    pub(super) fn load_restricted(&mut self, mapping: &RelationMapping, rows: &Rows) -> Result<()> {
        self.turn_to(mapping)?;
        let columns =
            sql::list(mapping.assigned().map(|at| format!("c{at} {}", mapping.staged_type(at))));
        self.queue_query(
            bind!(format!("CREATE TEMPORARY TABLE {LOADED} ({columns})")),
            Expect::Anything,
        )?;
        let format = if mapping.relation.text { "text" } else { "binary" };
        self.pipeline.start_copy(
            &format!("COPY {LOADED} FROM STDIN (FORMAT {format})"),
            COPY_ID,
            !mapping.relation.text,
        )?;
        self.pipeline.write_copy(&copy_data(mapping, rows))?;
        let insert = format!(
            "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {LOADED}",
            mapping.table.name.quoted(),
            sql::list(mapping.assigned().map(|at| ident(&mapping.column(at).name))),
            sql::list(mapping.assigned().map(|at| mapping.unstaged(at, format!("c{at}"))))
        );
        self.execute_on(mapping, &[insert], &[LOADED])?;
        self.queue_query(bind!(format!("DROP TABLE {LOADED}")), Expect::Anything)
    }
}
