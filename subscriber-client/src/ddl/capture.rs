//! The event triggers that record the source's DDL: installing, testing and removing them.
//!
//! Each subscription that uses them has a publication of the log table, so the last one is known.

use pgmi_core::bind;
use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::captured::{
    CAPTURE_SCHEMA, GUARDED_KINDS, IS_PUBLICATION, OLD_ROWS_VALUE, SETTINGS, TRIGGER_PREFIX,
};
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::{self, ident, literal};
use serde::Deserialize;

use crate::pg::{Begin, Connection, Transaction, default_privileges};
use crate::schema::facts;
use crate::source::{object_name, other_subscribers};

const TRIGGERS: usize = 5;
/// The comment on the function that the triggers call. Version 1 had none.
const VERSION: &str = "Version 2";
/// Only the role that owns the triggers can have made this table.
const LOG: &str = "(SELECT c.oid FROM pg_class c JOIN pg_proc p ON pronamespace = relnamespace AND proowner = relowner \
    JOIN pg_event_trigger ON evtfoid = p.oid WHERE relname = 'log' AND evtname = '!pgmi_ddl_2_end')";

#[derive(Deserialize)]
struct CaptureState {
    log: Option<SourceOid>,
    enabled_triggers: usize,
    has_publication: bool,
    /// Its functions are those of an earlier release, and the role may replace them.
    can_be_upgraded: bool,
}

pub fn publication(slot: &str) -> String {
    object_name(CAPTURE_SCHEMA, slot)
}

fn state(source: &mut Connection, slot: &str) -> Result<CaptureState> {
    let query = format!(
        "SELECT {LOG}::int8 AS log, EXISTS (SELECT FROM pg_publication WHERE pubname = $1 AND {IS_PUBLICATION}) AS has_publication, \
         (SELECT count(*) FROM pg_event_trigger WHERE strpos(evtname, $2) = 1 AND evtenabled = 'A') AS enabled_triggers, \
             EXISTS (SELECT FROM pg_proc p JOIN pg_event_trigger ON evtfoid = p.oid WHERE evtname = '!pgmi_ddl_2_end' \
                 AND obj_description(p.oid, 'pg_proc') IS NULL AND pg_has_role(proowner, 'USAGE')) AS can_be_upgraded"
    );
    source
        .select_one(bind!(query, publication(slot), TRIGGER_PREFIX))?
        .ok_or_else(|| Error::unexpected("no row"))
}

fn functions(source: Capabilities) -> String {
    let settings =
        SETTINGS.map(|name| format!("'{name}', pg_catalog.current_setting('{name}', true)"));
    let text = include_str!("capture.sql")
        .replace("FINDING_STATEMENTS", include_str!("capture_statement.sql"))
        .replace("HOLDING_EVENTS", include_str!("capture_holding.sql"))
        .replace("DESCRIBING_OUTCOMES", include_str!("capture_outcome.sql"))
        .replace("ALL_OBJECTS", facts::OBJECTS)
        .replace("IS_RECENT", &facts::is_recent("xmin"))
        .replace("DEFAULT_PRIVILEGES", &default_privileges::query("role"))
        .replace("OTHER_READERS", &other_subscribers::readers_of("publication"))
        .replace("OLD_ROWS_VALUE", OLD_ROWS_VALUE)
        .replace("GUARDED_KINDS", &sql::list(GUARDED_KINDS.map(literal)))
        .replace("VERSION", &literal(VERSION))
        .replace("SETTINGS", &sql::list(settings))
        .replace("READING_FACTS", &facts::as_statements());
    source.spell(&text)
}

/// All that `install` would run, for a superuser to run instead. It also upgrades a capture that is there.
pub fn script(slot: &str, source: Capabilities) -> Result<String> {
    check_version(source)?;
    let name = publication(slot);
    let functions = functions(source);
    Ok(format!(
        "SET LOCAL search_path = ''; SET LOCAL standard_conforming_strings = on;\n\
         DO $install$ DECLARE is_new bool := {LOG} IS NULL; BEGIN\n\
         IF is_new THEN EXECUTE $capture$\n{}$capture$; END IF;\n\
         EXECUTE $capture$\n{functions}$capture$;\n\
         IF is_new THEN EXECUTE $capture$\n{}$capture$; END IF;\n\
         IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = {}) THEN\n    \
             CREATE PUBLICATION {} FOR TABLE pgmi_ddl.log WITH (publish = 'insert');\n\
         END IF;\nEND $install$;",
        include_str!("capture_log.sql"),
        include_str!("capture_triggers.sql"),
        literal(&name),
        ident(&name)
    ))
}

fn check_version(source: Capabilities) -> Result<()> {
    if source.captures_ddl {
        return Ok(());
    }
    Err(Error::stop(
        format!("the source runs PostgreSQL {}, and --ddl needs 11 or later", source.major()),
        "leave out --ddl, and let all DDL wait until after the cutover",
    ))
}

/// Installs what is missing. Returns the log table, and whether this subscription's capture is new. `was_in_use`
/// says that the subscription relies on one that was there.
pub fn install(
    source: &mut Transaction,
    slot: &str,
    was_in_use: bool,
) -> Result<(SourceOid, bool)> {
    let capabilities = source.capabilities();
    check_version(capabilities)?;
    lock(source)?;
    let found = state(source, slot)?;
    let is_new = found.log.is_none() || !found.has_publication;
    if is_new && was_in_use {
        return Err(gone());
    }
    if found.can_be_upgraded && !is_new {
        // On a standby, the functions stay as they are, and pgmi stops where it would need the newer ones.
        if source.holds("NOT pg_is_in_recovery()")? {
            source.execute(&functions(capabilities))?;
        }
    }
    if found.log.is_none() {
        let log = "CREATE SCHEMA pgmi_ddl; CREATE TABLE pgmi_ddl.log (xid int8, depth int, event bytea, PRIMARY KEY (xid, depth));";
        other_subscribers::check(source, slot, log)?;
    }
    if is_new {
        let statements = format!(
            "DROP PUBLICATION IF EXISTS {}; {}",
            ident(&publication(slot)),
            script(slot, capabilities)?
        );
        source.execute(&statements).map_err(|error| {
            let version = match capabilities.can_be_target {
                true => String::new(),
                false => format!(" --source-version {}", capabilities.major()),
            };
            let by_hand = format!(
                "run pgmi capture-sql --slot {slot}{version} | psql as a superuser on the {}",
                source.side()
            );
            let fix = match error.sqlstate() {
                Some(SqlState::READ_ONLY) => format!("{by_hand}'s primary"),
                Some(state) if state.means_duplicate() => {
                    "pgmi needs that name. Either the schema is not pgmi's, or its event triggers were dropped. \
                    To set it aside, on the source, run: ALTER SCHEMA pgmi_ddl RENAME TO pgmi_ddl_former;"
                        .to_owned()
                }
                _ => by_hand,
            };
            error.context("cannot install the capture of DDL").with_hint(fix)
        })?;
    }
    let log = if is_new { state(source, slot)? } else { found }.log_if_on()?;
    Ok((log, is_new))
}

fn gone() -> Error {
    Error::stop(
        "the capture of DDL is gone from the source, so DDL may have been missed",
        "run once with --no-ddl --until now, mend what pgmi verify then shows, and run with --ddl again",
    )
}

impl CaptureState {
    fn log_if_on(self) -> Result<SourceOid> {
        match self {
            Self { has_publication: false, .. } => Err(gone()),
            Self { log: Some(log), enabled_triggers: TRIGGERS, .. } => Ok(log),
            _ => Err(Error::stop(
                format!(
                    "an event trigger named {TRIGGER_PREFIX}... is disabled or dropped on the source, so DDL may have been missed"
                ),
                "on the source, run ALTER EVENT TRIGGER ... ENABLE ALWAYS for each. Then pgmi verify shows what was missed",
            )),
        }
    }
}

/// For a running client.
pub fn check_is_on(source: &mut Connection, slot: &str) -> Result<()> {
    state(source, slot)?.log_if_on().map(drop)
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
    let name = publication(slot);
    let mut statements = Vec::new();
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
