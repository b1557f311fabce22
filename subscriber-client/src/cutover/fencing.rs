//! Stopping the writes to the published tables on the source, and finding beforehand what would keep that from working.

use std::time::Duration;

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql;

use crate::pg::{Connection, Interrupt, TICK};
use crate::source::fence::{Claim, Fence, OtherSessions, Writers};
use crate::source::subscriptions_writing_to;
use crate::telemetry::crash_point;

/// How long a transaction that has written gets to commit, before its session is ended.
const GRACE: Duration = Duration::from_millis(200);

const MAX_NAMED: usize = 10;

pub(super) struct Fencing<'a> {
    pub fence: &'a Fence,
    /// The tables on which a statement can change published rows.
    pub reach: &'a [SourceOid],
    pub interrupt: &'a Interrupt,
    pub poll: Duration,
}

impl Fencing<'_> {
    /// The names of the tables that the role may not give a trigger, and the fix.
    fn unguarded(&self, source: &mut Connection) -> Result<Option<(String, String)>> {
        let unguarded = self.fence.unguarded(source, self.reach)?;
        let names: Vec<&String> =
            unguarded.iter().filter(|table| !table.may_guard).map(|table| &table.name).collect();
        let fix = format!(
            "on the source, run: GRANT TRIGGER ON {} TO {};",
            sql::list(&names),
            source.user()
        );
        let more = if names.len() > MAX_NAMED { " and others" } else { "" };
        Ok((!names.is_empty()).then(|| (sql::list(names.iter().take(MAX_NAMED)) + more, fix)))
    }

    /// Fails if a session that cannot be ended could go on writing.
    pub fn check_may_last(&self, source: &mut Connection, others: &OtherSessions) -> Result<()> {
        let roles = sql::list(others.lasting_roles());
        let user = source.user();
        if roles.is_empty() {
            return Ok(());
        }
        let Some((tables, fix)) = self.unguarded(source)? else { return Ok(()) };
        Err(Error::stop(
            format!(
                "role {user} may neither end the sessions of {roles} on the source, nor put a trigger on {tables}, so the fence would not stop them"
            ),
            format!(
                "{fix}\n  or close those sessions; or, unless they are a superuser's: GRANT pg_signal_backend TO {user};"
            ),
        ))
    }

    pub fn check_other_writers(&self, source: &mut Connection) -> Result<()> {
        if let Some((tables, fix)) = self.unguarded(source)? {
            let what = format!(
                "the fence has no trigger on {tables}, so a new session can write there by BEGIN READ WRITE"
            );
            log::warn!("{}", Error::stop(what, fix));
        }
        let subscriptions: Vec<String> = source.column(bind!(
            format!(
                "SELECT format('ALTER SUBSCRIPTION %I DISABLE;', subname) FROM {}",
                subscriptions_writing_to("$1")
            ),
            self.reach
        ))?;
        if subscriptions.is_empty() {
            return Ok(());
        }
        Err(Error::stop(
            "a subscription writes to the published tables on the source, and the fence does not stop one",
            format!("on the source, run: {}", subscriptions.join(" ")),
        ))
    }

    /// One that has been forgotten would keep writes blocked for as long as is allowed.
    pub fn wait_for_prepared(&self, source: &mut Connection, max_pause: Duration) -> Result<()> {
        let mut prepared = Writers::read(source, self.reach)?.only_prepared();
        let mut left = None;
        self.interrupt.wait_for(TICK, max_pause, || {
            left = prepared.any_left(source)?;
            Ok(left.is_none())
        })?;
        let Some(left) = left else { return Ok(()) };
        Err(Error::stop(
            format!("{left} has written to a published table, and could commit after the cutover"),
            "end it on the source with COMMIT PREPARED or ROLLBACK PREPARED",
        ))
    }

    /// Returns when no transaction can commit a write to a published table.
    pub fn stop_writers(
        &self,
        source: &mut Connection,
        claim: &Claim,
        step: &mut String,
    ) -> Result<()> {
        *step = "the fence".into();
        claim.raise(source)?;
        crash_point("cutover-fenced");
        let mut writers = Writers::read(source, self.reach)?;
        let others = OtherSessions::read_with_starting(source)?;
        self.check_may_last(source, &others)?;
        self.interrupt.wait_for(self.poll, GRACE, || Ok(writers.any_left(source)?.is_none()))?;
        others.end(source)?;
        *step = "the source's sessions to end".into();
        self.interrupt.wait_until(self.poll, || others.have_ended(source))?;
        self.wait_for(source, writers, step)?;
        *step = "the lock of a table on the source".into();
        self.interrupt.wait_until(self.poll, || self.fence.guard(source, self.reach))?;
        // Only now can no further transaction be prepared.
        let prepared = Writers::read(source, self.reach)?.only_prepared();
        self.wait_for(source, prepared, step)
    }

    pub fn wait_for(
        &self,
        source: &mut Connection,
        mut writers: Writers,
        step: &mut String,
    ) -> Result<()> {
        self.interrupt.wait_until(self.poll, || {
            Ok(writers
                .any_left(source)?
                .map(|left| *step = format!("{left} on the source"))
                .is_none())
        })
    }
}
