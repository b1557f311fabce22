//! `pgmi drop` for a move.

use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::server_move::{DatabaseEntry, MoveOutcome, MoveRow, MovedDatabase, slot_of};

use super::databases;
use super::decision::MoveDecision;
use super::found::Move;
use super::roles;
use crate::cutover::{Removal, Rival, afterwards, lock_of_move};
use crate::pg::{Begin, Connection, Endpoints, Server, TICK, label};
use crate::store::cutover::Phase;
use crate::store::moves::{self, MoveLock};
use crate::store::{SubscriptionRow, reverse, schema};
use crate::telemetry::say;

/// How long a running `migrate` gets to notice that its move has ended.
const ENDING: Duration = Duration::from_secs(30);
/// How long the connection of one that was killed gets to go.
const RELEASE: Duration = Duration::from_secs(3);

/// `removal` names the move. Returns false if there is no such move.
pub fn remove_move(removal: &Removal) -> Result<bool> {
    let Some(target) = &removal.target else { return remove_from_source(removal) };
    let row = match Move::row_on(target, &removal.slot) {
        Ok(Some(row)) => row,
        Err(error) if error.is_interrupted() => return Err(error),
        // The removal of a single subscription explains a target that cannot be reached.
        Ok(None) | Err(_) => return Ok(false),
    };
    let Some(source) = &removal.source else {
        let mut home = claim(&target.in_database(&row.target_home), &row, RELEASE)?;
        remove_all(&row, removal)?;
        return remove_row(&row, &mut home).map(|()| true);
    };
    let servers = Endpoints {
        source: source.clone(),
        target: target.clone(),
        slot: row.slot.clone(),
        relay: None,
    };
    let moved = Move::of(&servers, row);
    let back = moved.way_back()?;
    let is_live = back.as_ref().is_some_and(|back| back.row.outcome.is_none());
    if is_live && removal.with_reverse.is_none() {
        return Err(Error::stop(
            format!("there is a way back, whose slots keep WAL on {}", target.host_and_port()),
            "remove it too with --with-reverse, or keep it with --keep-reverse",
        ));
    }
    let keeps_way_back = is_live && removal.with_reverse == Some(false);
    for own in back.iter().filter(|_| !keeps_way_back).chain([&moved]) {
        check_may_remove(own)?;
    }
    if let Some(back) = back.filter(|_| !keeps_way_back) {
        let mut home = end(&back, ENDING)?;
        let swapped = Removal {
            source: Some(back.homes.source.clone()),
            target: Some(back.homes.target.clone()),
            slot: back.row.slot.clone(),
            named: back.row.slot.clone(),
            with_reverse: None,
        };
        remove_all(&back.row, &swapped)?;
        remove_row(&back.row, &mut home)?;
    }
    // A `migrate` that has not finished its move is stopped by its user, and not by this command.
    let mut home = end(&moved, if moved.row.outcome.is_some() { ENDING } else { RELEASE })?;
    remove_all(&moved.row, &Removal { with_reverse: Some(!keeps_way_back), ..removal.clone() })?;
    if !keeps_way_back {
        remove_row(&moved.row, &mut home)?;
    }
    Ok(true)
}

/// All that can refuse comes before anything is removed. A cutover that was cut short after its decision is finished.
fn check_may_remove(moved: &Move) -> Result<()> {
    match moved.row.outcome {
        Some(MoveOutcome::Dropped) => return Ok(()),
        Some(_) => MoveDecision::new(moved.clone()).finish_alone()?,
        None => {}
    }
    moved.parts()?.0.iter().try_for_each(|part| {
        part.run(|endpoints| {
            let mut target = endpoints.target.connect()?;
            let saved = SubscriptionRow::require(&mut target, &endpoints.slot)?;
            saved.check_not_in_cutover()?;
            match saved.cutover {
                Some(Phase::Complete) => {
                    afterwards::check_unchanged(endpoints, &saved, &mut target)
                }
                _ => Ok(()),
            }
        })
    })
}

/// Returns a connection to the move's row that keeps `migrate` and cutovers away.
fn end(moved: &Move, wait: Duration) -> Result<Connection> {
    let Move { homes, row } = moved;
    // After a cutover, `migrate` ends or turns round only while nobody holds the lock that is taken next.
    if row.outcome.is_some() {
        claim(&homes.target, row, wait)?;
    }
    let mut home = lock_of_move(homes, Rival::Stays)?;
    // The `migrate` of a way back has nothing else to wait for, so it ends when it sees this.
    if !moved.is_way_back() {
        wait_for_client(&mut home, row, wait)?;
    }
    let mut transaction = home.begin()?;
    let mut stored = moves::load_for_update(&mut transaction, &row.slot)?;
    if stored.outcome != row.outcome {
        return Err(Error::stop("a cutover has finished meanwhile", "run this command again"));
    }
    stored.outcome.get_or_insert(MoveOutcome::Dropped);
    moves::save(&mut transaction, &stored)?;
    transaction.commit()?;
    wait_for_client(&mut home, row, wait).map(|()| home)
}

fn claim(home: &Server, row: &MoveRow, wait: Duration) -> Result<Connection> {
    let mut home = home.connect()?;
    home.silence_event_triggers()?;
    wait_for_client(&mut home, row, wait).map(|()| home)
}

fn wait_for_client(home: &mut Connection, row: &MoveRow, wait: Duration) -> Result<()> {
    if home
        .interrupt()
        .clone()
        .wait_for(TICK, wait, || MoveLock::Client.try_lock(home, &row.slot))?
    {
        return Ok(());
    }
    Err(Error::stop(
        format!("pgmi migrate is still running for slot {}", row.slot),
        "stop it first",
    ))
}

/// Each server has only those of the databases that it was given, and may have renamed them.
fn remove_all(row: &MoveRow, servers: &Removal) -> Result<()> {
    let list = |server: &Option<Server>| {
        server.iter().try_fold(Vec::new(), |_, own| databases::list(&mut own.connect()?))
    };
    let on_source = list(&servers.source)?;
    let on_target = list(&servers.target)?;
    for database in &row.databases {
        let source = on_source.iter().find(|own| own.oid == database.oid);
        let target = on_target.iter().find(|own| own.name == database.target_name);
        let in_database = |server: &Option<Server>, entry: Option<&DatabaseEntry>| {
            Some(server.as_ref()?.in_database(&entry?.name))
        };
        let removal = Removal {
            source: in_database(&servers.source, source),
            target: in_database(&servers.target, target),
            slot: database.slot.clone(),
            named: row.slot.clone(),
            with_reverse: servers.with_reverse,
        };
        remove_in(row.options.all_databases.then_some(database.name.as_str()), &removal)?;
    }
    Ok(())
}

fn remove_in(database: Option<&str>, removal: &Removal) -> Result<bool> {
    label::in_database(database, || removal.remove())
}

fn remove_row(row: &MoveRow, home: &mut Connection) -> Result<()> {
    databases::drop_trial(&row.slot, home)?;
    roles::leave_roles(row, home)?;
    // The one subscription of a single database has the move's name, and has taken the row with it.
    if moves::load(home, &row.slot)?.is_some() {
        schema::remove(home, &row.slot)?;
    }
    say(format!("removed the move {}; the databases and roles that it has created stay", row.slot));
    Ok(())
}

/// For a database that leaves a move which goes on. `source_name` is the name that it has now, unless it is gone.
pub(super) fn remove_database(
    moved: &Move,
    database: &MovedDatabase,
    source_name: Option<&str>,
) -> Result<()> {
    let Endpoints { source, target, .. } = &moved.homes;
    let is_there =
        databases::list(&mut target.connect()?)?.iter().any(|own| own.name == database.target_name);
    let removal = Removal {
        source: source_name.map(|name| source.in_database(name)),
        target: is_there.then(|| target.in_database(&database.target_name)),
        slot: database.slot.clone(),
        // The move's name would stand for the databases that stay in it.
        named: database.slot.clone(),
        with_reverse: Some(true),
    };
    remove_in(Some(&database.name), &removal).map(drop)
}

/// With the target gone, the source's own objects say which databases a whole server's move had.
fn remove_from_source(removal: &Removal) -> Result<bool> {
    let Some(server) = &removal.source else { return Ok(false) };
    let Ok(mut source) = server.connect() else { return Ok(false) };
    let mut has_found = false;
    let reachable: Vec<(u32, String)> = source.column(
        "SELECT json_build_array(oid::int8, datname) FROM pg_database \
         WHERE datallowconn AND NOT datistemplate AND datconnlimit <> -2 AND has_database_privilege(oid, 'CONNECT') ORDER BY datname",
    )?;
    for (oid, name) in reachable {
        let slot = slot_of(&removal.slot, oid);
        let database = server.in_database(&name);
        let names = vec![slot.clone(), crate::ddl::capture::publication(&slot)];
        let is_part = database.connect().and_then(|mut own| {
            own.holds(bind!("EXISTS (SELECT FROM pg_publication WHERE pubname = ANY ($1))", names))
        });
        // A database that pg_hba.conf keeps pgmi out of was no part of it.
        if is_part.or_else(|error| if error.is_fatal() { Ok(false) } else { Err(error) })? {
            has_found |= remove_in(
                Some(&name),
                &Removal { source: Some(database), slot, ..removal.clone() },
            )?;
        }
    }
    let back = reverse::name(&removal.slot);
    if has_found && removal.with_reverse == Some(true) && moves::load(&mut source, &back)?.is_some()
    {
        schema::remove(&mut source, &back)?;
    }
    Ok(has_found)
}
