//! The indexes that a load may drop, to build them after its rows.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::sql::TargetTable;
use serde::Deserialize;

use crate::pg::Connection;

#[derive(Deserialize)]
pub struct RebuildableIndex {
    drop: String,
    /// It must run under the `search_path` of the connection that read it.
    pub build: String,
}

impl RebuildableIndex {
    /// For a session with pgmi's own settings.
    pub fn of(table: &TargetTable, target: &mut Connection) -> Result<Vec<Self>> {
        target.select(bind!(include_str!("rebuildable_indexes.sql"), table.oid))
    }

    /// For a writer's session, inside a transaction.
    pub fn of_locked(table: &TargetTable, writer: &mut Connection) -> Result<Vec<Self>> {
        writer.select_deparsed(bind!(include_str!("rebuildable_indexes.sql"), table.oid))
    }

    /// Building it once now, while the table is small, proves that it can be built later.
    pub fn drop(&self, target: &mut Connection) -> Result<()> {
        let Self { drop: statement, build } = self;
        target.execute(&format!("{statement}; {build}; {statement}")).map(drop)
    }

    pub fn restore(&self, target: &mut Connection) -> Result<()> {
        target.execute(&self.build).map(drop)
    }
}
