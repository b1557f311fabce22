//! Which target a slot belongs to. Reading a slot uses it up, so a second target would take the first one's changes.
//!
//! A slot has no place for a name. So the owner is the comment on a publication with no tables, which a role needs
//! only CREATE on the database to make. Where there is none, the slot's statistics still show that it was read.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState, Warning};
use pgmi_core::model::sql::{ident, literal};

use super::info::Slot;
use super::object_names::owner_publication;
use crate::pg::{Begin, Connection};

/// A new slot on a quiet server spans one running-transactions record, and perhaps a page header.
const SPAN_OF_NEW_SLOT: u64 = 96;
const COMMENT: &str = "pgmi drop removes this. The slot belongs to subscription ";

const COMMENT_BEFORE_CLAIM: &str =
    "pgmi drop removes this. pgmi has made the slot, and has not read it yet.";

impl Slot {
    /// The statistics do not count `pg_replication_slot_advance`. A slot that was made on a busy server looks the same.
    pub fn may_be_advanced(&self) -> bool {
        self.confirmed.zip(self.restart).is_some_and(|(confirmed, restart)| {
            confirmed.0.saturating_sub(restart.0) > SPAN_OF_NEW_SLOT
        })
    }

    /// The subscription that has recorded this very slot as its own, and the database that it is in.
    fn recorded_owner(&self) -> Option<(&str, &str)> {
        let is_made_again =
            self.is_newer_than_owner && self.was_read != Some(true) && !self.may_be_advanced();
        self.owner.as_ref().filter(|_| !is_made_again)?.strip_prefix(COMMENT)?.split_once(" in ")
    }

    pub fn is_recorded_for(&self, identity: &str) -> bool {
        self.recorded_owner().is_some_and(|(owner, _)| owner == identity)
    }

    /// Fails if the slot is another target's. `saved` has the identity of this target's subscription, if it has one.
    pub fn check_owner(&self, name: &str, saved: Option<&str>) -> Result<()> {
        let cause = match (self.recorded_owner(), saved) {
            _ if self.is_invalid => return Ok(()),
            (Some((owner, _)), Some(own)) if owner == own => return Ok(()),
            (Some((_, database)), _) => format!("belongs to another subscription, in {database}"),
            (None, None) if self.was_read == Some(true) && self.may_be_advanced() => {
                "has already been read from, and this target has no subscription for it".to_owned()
            }
            (None, None) if self.owner.as_deref() == Some(COMMENT_BEFORE_CLAIM) => return Ok(()),
            (None, None) if self.was_read.is_none() && self.may_be_advanced() => {
                "may already have been read from, and this target has no subscription for it"
                    .to_owned()
            }
            (None, _) => return Ok(()),
        };
        Err(Error::fatal(format!("the source's slot {name} {cause}")))
    }

    /// For a new subscription with `--no-copy`, which takes the slot as it finds it.
    pub fn warning_of_use(&self, name: &str) -> Option<Warning> {
        let position = self.confirmed.filter(|_| self.may_be_advanced())?;
        Some(Warning {
            what: format!(
                "slot {name} may already have been read from or advanced. It has only the changes after {position}, \
             and with --no-copy no earlier one reaches the target"
            ),
            fix:
                "check with pgmi verify that the target has them, and if not, run pgmi resync --all"
                    .into(),
        })
    }
}

/// `database` says where the target is, for people. It does nothing if the role may not.
pub fn record(source: &mut Connection, slot: &str, identity: &str, database: &str) -> Result<()> {
    let name = ident(&owner_publication(slot));
    let comment = literal(format!("{COMMENT}{identity} in {database}"));
    as_far_as_allowed(
        source,
        &format!(
            "DROP PUBLICATION IF EXISTS {name}; CREATE PUBLICATION {name}; COMMENT ON PUBLICATION {name} IS {comment}"
        ),
    )
}

/// Call it before making a slot. Without statistics, a slot whose maker has died before `record` would look like one that
/// another subscriber reads. An existing record stays, since another target may just have written it.
pub fn announce(source: &mut Connection, slot: &str) -> Result<()> {
    if source.capabilities().has_slot_statistics {
        return Ok(());
    }
    let name = ident(&owner_publication(slot));
    as_far_as_allowed(
        source,
        &format!(
            "CREATE PUBLICATION {name}; COMMENT ON PUBLICATION {name} IS {}",
            literal(COMMENT_BEFORE_CLAIM)
        ),
    )
}

/// Returns whether there was a record.
pub fn remove(source: &mut Connection, slot: &str) -> Result<bool> {
    let name = owner_publication(slot);
    if !source.holds(bind!("$1 IN (SELECT pubname FROM pg_publication)", name))? {
        return Ok(false);
    }
    as_far_as_allowed(source, &format!("DROP PUBLICATION {}", ident(&name))).map(|()| true)
}

/// The users' event triggers stay silent where the role may ask for that, and the commit waits for no standby.
fn as_far_as_allowed(source: &mut Connection, statements: &str) -> Result<()> {
    let silence = "DO $$ BEGIN SET LOCAL session_replication_role = replica; EXCEPTION WHEN insufficient_privilege THEN END $$";
    let mut source = source.begin()?;
    let outcome = source.execute_without_event_triggers(&format!(
        "SET LOCAL synchronous_commit = local; {silence}; {statements}"
    ));
    match outcome.and_then(|()| source.commit()) {
        Err(error) if error.is_fatal() && error.sqlstate() != Some(SqlState::DISK_FULL) => {
            log::debug!("the slot's owner is not recorded on the source: {error}");
            Ok(())
        }
        outcome => outcome,
    }
}
