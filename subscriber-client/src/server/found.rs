//! Finding a move from the target.

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::server_move::{MoveOutcome, MoveRow, MovedDatabase, slot_of};
use pgmi_core::model::sql::pretty;

use super::databases;
use crate::cutover::Part;
use crate::pg::{Endpoints, Server};
use crate::source::fence::Fence;
use crate::store::{SubscriptionRow, moves, reverse};

#[derive(Clone)]
pub struct Move {
    /// The databases that have its row and that of its way back.
    pub homes: Endpoints,
    pub row: MoveRow,
}

impl Move {
    /// The row is in the database that `--target` named when the move began. Each of its databases says which that is.
    pub fn row_on(target: &Server, slot: &str) -> Result<Option<MoveRow>> {
        let mut connection = target.connect()?;
        if let Some(row) = moves::load(&mut connection, slot)? {
            return Ok(Some(row));
        }
        let Some(home) = moves::home_of(&mut connection, slot)? else { return Ok(None) };
        moves::load(&mut target.in_database(&home).connect()?, slot)
    }

    pub fn find(endpoints: &Endpoints) -> Result<Option<Self>> {
        Ok(Self::row_on(&endpoints.target, &endpoints.slot)?.map(|row| Self::of(endpoints, row)))
    }

    pub fn of(endpoints: &Endpoints, row: MoveRow) -> Self {
        Self { homes: endpoints.in_databases(&row.source_home, &row.target_home, &row.slot), row }
    }

    /// It counts only once this move has finished.
    pub fn way_back(&self) -> Result<Option<Self>> {
        if self.row.outcome != Some(MoveOutcome::Finished) || self.is_way_back() {
            return Ok(None);
        }
        let back = self.homes.swapped(reverse::name(&self.row.slot));
        Ok(moves::load(&mut back.target.connect()?, &back.slot)?.map(|row| Self::of(&back, row)))
    }

    pub fn is_way_back(&self) -> bool {
        self.row.options.schema.is_way_back
    }

    /// The direction in which changes flow now, or last did.
    pub fn current(self) -> Result<Self> {
        Ok(self.way_back()?.unwrap_or(self))
    }

    pub fn part(&self, database: &MovedDatabase) -> Part {
        Part {
            database: self.row.options.all_databases.then(|| database.name.clone()),
            endpoints: self.homes.in_databases(
                &database.name,
                &database.target_name,
                &database.slot,
            ),
        }
    }

    /// The name of the part's database on the source.
    pub fn name_of(&self, part: &Part) -> String {
        part.database.as_ref().unwrap_or(&self.row.source_home).clone()
    }

    /// The databases that have their subscriptions, and those that wait for their turn.
    pub fn parts(&self) -> Result<(Vec<Part>, Vec<Part>)> {
        let on_target = databases::list(&mut self.homes.target.connect()?)?;
        let (mut started, mut waiting) = (Vec::new(), Vec::new());
        for database in &self.row.databases {
            let part = self.part(database);
            let has_started = on_target.iter().any(|own| own.name == database.target_name)
                && part
                    .run(|own| SubscriptionRow::load(&mut own.target.connect()?, &own.slot))?
                    .is_some();
            if has_started { started.push(part) } else { waiting.push(part) }
        }
        Ok((started, waiting))
    }

    /// The names of the source's databases that are to move, and have not joined.
    pub fn newcomers(&self) -> Result<Vec<String>> {
        if self.row.outcome.is_some() {
            return Ok(Vec::new());
        }
        let entries = databases::list(&mut self.homes.source.connect()?)?;
        Ok(self.row.newcomers(&entries).into_iter().map(|own| own.name.clone()).collect())
    }

    /// For a command that acts on one database: the one that `--target` names, in the direction that is current.
    pub fn subscription_named_by(self, target: &Server) -> Result<Endpoints> {
        let name: String = target.connect()?.query("SELECT current_database()")?.get(0)?;
        let current = self.current()?;
        let is_named = |own: &&MovedDatabase| {
            name == *if current.is_way_back() { &own.name } else { &own.target_name }
        };
        let database = current.row.databases.iter().find(is_named);
        database.map(|own| current.part(own).endpoints).ok_or_else(|| {
            Error::stop(
                format!(
                    "database {} is no part of the move, and this command acts on one database",
                    pretty(&name)
                ),
                "name that database in --target",
            )
        })
    }
}

/// The databases that a whole server's move has left behind its fences, once the target knows nothing of it.
pub fn fenced_databases(endpoints: &Endpoints) -> Result<Vec<Part>> {
    let read_only: Vec<(u32, String)> = endpoints.source.connect()?.column(
        "SELECT json_build_array(d.oid::int8, datname) FROM pg_database d JOIN pg_db_role_setting ON setdatabase = d.oid \
         WHERE setrole = 0 AND 'default_transaction_read_only=on' = ANY (setconfig) AND datallowconn \
             AND has_database_privilege(d.oid, 'CONNECT') ORDER BY datname",
    )?;
    let mut parts = Vec::new();
    for (oid, name) in read_only {
        let source = endpoints.source.in_database(&name);
        let fences = Fence::all(&mut source.connect()?)?;
        let is_of_move = |slot: &&str| {
            *slot == slot_of(&endpoints.slot, oid) || reverse::is_part_of(slot, &endpoints.slot)
        };
        if let Some(slot) = fences.iter().map(Fence::slot).find(is_of_move).map(str::to_owned) {
            parts.push(Part {
                database: Some(name),
                endpoints: Endpoints { source, slot, ..endpoints.clone() },
            });
        }
    }
    Ok(parts)
}
