//! The event triggers that record the source's DDL: installing, testing and removing them.
//!
//! Each subscription that uses them has a publication of the log table, so the last one is known.

use std::time::Duration;

use serde::Deserialize;

use crate::model::captured::{CAPTURE_SCHEMA, OLD_ROWS_VALUE, SETTINGS};
use crate::model::error::{Error, Result, SqlState};
use crate::model::interrupt::{Every, Interrupt, TICK};
use crate::model::oid::SourceOid;
use crate::model::sql::{self, ident, literal};
use crate::pg::{Connection, Transaction, bind};

/// The names of the event triggers start with this.
pub const TRIGGER_PREFIX: &str = "!pgmi_ddl_";
const TRIGGERS: usize = 5;
/// Only the role that owns the triggers can have made this table.
const LOG: &str = "(SELECT c.oid FROM pg_class c JOIN pg_proc p ON pronamespace = relnamespace AND proowner = relowner \
    JOIN pg_event_trigger ON evtfoid = p.oid WHERE relname = 'log' AND evtname = '!pgmi_ddl_2_end')";
const BETWEEN_NOTES: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct State {
    log: Option<SourceOid>,
    enabled_triggers: usize,
    has_publication: bool,
}

pub fn publication(slot: &str) -> String {
    const MAX_NAME_BYTES: usize = 63;
    let name = format!("{CAPTURE_SCHEMA}_{slot}");
    if name.len() <= MAX_NAME_BYTES {
        return name;
    }
    let digest =
        slot.bytes().fold(0u32, |digest, byte| digest.wrapping_mul(31).wrapping_add(byte.into()));
    format!("{name:.54}_{digest:08x}")
}

/// A condition on a row of `pg_publication`, that it is one of these.
pub const IS_PUBLICATION: &str = "EXISTS (SELECT FROM pg_publication_rel \
    WHERE prpubid = pg_publication.oid AND prrelid::regclass::text = 'pgmi_ddl.log' AND pubname LIKE 'pgmi\\_ddl\\_%')";

fn state(source: &mut Connection, slot: &str) -> Result<State> {
    let query = format!(
        "SELECT {LOG}::int8 AS log, EXISTS (SELECT FROM pg_publication WHERE pubname = $1 AND {IS_PUBLICATION}) AS has_publication, \
         (SELECT count(*) FROM pg_event_trigger WHERE starts_with(evtname, $2) AND evtenabled = 'A') AS enabled_triggers"
    );
    source
        .select_one(bind!(query, publication(slot), TRIGGER_PREFIX))?
        .ok_or_else(|| Error::unexpected("no row"))
}

/// All that `install` would run on a source which has none of it, for a superuser to run instead.
pub fn script(slot: &str) -> String {
    let settings = SETTINGS.map(|name| format!("'{name}', pg_catalog.current_setting('{name}')"));
    let capture = include_str!("capture.sql")
        .replace("OLD_ROWS_VALUE", OLD_ROWS_VALUE)
        .replace("SETTINGS", &sql::list(settings));
    format!(
        "SET LOCAL search_path = ''; SET LOCAL standard_conforming_strings = on;\n\
         DO $install$ BEGIN IF {LOG} IS NULL THEN EXECUTE $capture$\n{capture}$capture$; END IF; END $install$;\n\
         CREATE PUBLICATION {} FOR TABLE pgmi_ddl.log WITH (publish = 'insert');",
        ident(&publication(slot))
    )
}

/// Installs what is missing. Returns the log table, and whether this subscription's capture is new.
pub fn install(source: &mut Transaction, slot: &str) -> Result<(SourceOid, bool)> {
    lock(source)?;
    let found = state(source, slot)?;
    let is_new = found.log.is_none() || !found.has_publication;
    if is_new {
        let statements =
            format!("DROP PUBLICATION IF EXISTS {}; {}", ident(&publication(slot)), script(slot));
        source.execute(&statements).map_err(|error| {
            let by_hand =
                format!("run pgmi capture-sql --slot {slot} | psql as a superuser on the source");
            let fix = match error.sqlstate() {
                Some(SqlState::READ_ONLY) => format!("{by_hand}'s primary"),
                Some(state) if state.means_duplicate() => {
                    "pgmi did not make that schema, or its event triggers were dropped; \
                    on the source, run: DROP SCHEMA pgmi_ddl CASCADE;"
                        .to_owned()
                }
                _ => by_hand,
            };
            error.context("cannot install the capture of DDL").with_hint(fix)
        })?;
    }
    match if is_new { state(source, slot)? } else { found } {
        State { log: Some(log), enabled_triggers: TRIGGERS, .. } => Ok((log, is_new)),
        _ => Err(Error::stop(
            format!(
                "an event trigger named {TRIGGER_PREFIX}... is disabled or dropped on the source, so DDL may have been missed"
            ),
            "give each ENABLE ALWAYS again, or drop schema pgmi_ddl with CASCADE; then see with pgmi verify what was missed",
        )),
    }
}

/// Fails unless a statement inside a function can be found in its frame of the call stack.
pub fn check_language(source: &mut Connection) -> Result<()> {
    let is_english = "current_setting('lc_messages') ~ '^(C|POSIX|en|$)' OR EXISTS (SELECT FROM pg_proc \
        WHERE pronamespace::regnamespace::text = 'pgmi_ddl' AND 'lc_messages=C' = ANY (proconfig))";
    if source.holds(is_english)? {
        return Ok(());
    }
    Err(Error::stop(
        "the source's messages are not in English, which capturing DDL inside functions needs",
        "set lc_messages to 'C' there",
    ))
}

/// Returns whether the subscription had a capture. The triggers go with the last one.
pub fn remove(source: &mut Connection, slot: &str) -> Result<bool> {
    if !state(source, slot)?.has_publication {
        return Ok(false);
    }
    let mut source = source.begin()?;
    lock(&mut source)?;
    let (name, mut statements) = (publication(slot), Vec::new());
    let is_shared = source.holds(bind!(
        format!("EXISTS (SELECT FROM pg_publication WHERE pubname <> $1 AND {IS_PUBLICATION})"),
        name
    ))?;
    if !is_shared {
        let triggers = "SELECT format('DROP EVENT TRIGGER %I;', evtname) FROM pg_event_trigger WHERE starts_with(evtname, $1)";
        statements = source.column(bind!(triggers, TRIGGER_PREFIX))?;
        statements.push("DROP SCHEMA pgmi_ddl CASCADE;".into());
    }
    statements.push(format!("DROP PUBLICATION {};", ident(&name)));
    let statements = statements.join(" ");
    source.execute(&statements).map_err(|error| {
        error
            .context("cannot remove the capture of DDL")
            .with_hint(format!("on the source, run: {statements} -- as a superuser"))
    })?;
    source.commit().map(|()| true)
}

fn lock(source: &mut Transaction) -> Result<()> {
    source
        .execute(&format!("SELECT pg_advisory_xact_lock(hashtext({}))", literal(CAPTURE_SCHEMA)))
        .map(drop)
}

/// If two of these are equal, no DDL has committed between them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Lull(i64);

impl Lull {
    /// `None` while a transaction that has run DDL is open. Such a one has locked the log before it
    /// changed the sequence, and keeps the lock until its commit can be seen.
    pub fn read(source: &mut Connection) -> Result<Option<Self>> {
        let last_change = source.query("SELECT last_value FROM pgmi_ddl.last_change")?.get(0)?;
        let is_open = source.holds(
            "EXISTS (SELECT FROM pg_locks WHERE relation = 'pgmi_ddl.log'::regclass AND mode = 'RowExclusiveLock' \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))",
        )?;
        Ok((!is_open).then_some(Self(last_change)))
    }

    pub fn wait(source: &mut Connection, interrupt: &Interrupt) -> Result<Self> {
        let mut note = Every::new(BETWEEN_NOTES);
        loop {
            if let Some(lull) = Self::read(source)? {
                return Ok(lull);
            }
            if note.is_due() {
                log::info!(
                    "waiting for a transaction on the source that has run DDL, before the schema is read"
                );
            }
            interrupt.sleep(TICK)?;
        }
    }
}

/// The publications that take the log table in with all others, and the slots that may read them.
pub fn other_readers(source: &mut Connection, slot: &str) -> Result<(Vec<String>, Vec<String>)> {
    let publications = source
        .column("SELECT quote_ident(pubname) FROM pg_publication WHERE puballtables ORDER BY 1")?;
    let slots = source.column(bind!(
        "SELECT slot_name FROM pg_replication_slots WHERE database = current_database() AND slot_name <> $1 AND NOT temporary ORDER BY 1",
        slot
    ))?;
    Ok((publications, slots))
}
