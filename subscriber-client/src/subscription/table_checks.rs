//! Making checks of the preflight for a run, at its start or when new tables come.

use pgmi_core::model::error::Result;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::tables::TableEvent;

use super::carryover::Carryover;
use crate::pg::{Begin, Endpoints};
use crate::preflight::Findings;
use crate::store::{SubscriptionRow, schema, tables};

/// It logs each warning once. A refused table may already have lost rows, which the fix does not bring back, so it is
/// recorded as one to compare.
pub(super) fn run<T>(
    endpoints: &Endpoints,
    carryover: &mut Carryover,
    checks: impl FnOnce(&mut Findings) -> Result<T>,
) -> Result<T> {
    let mut findings = Findings::for_run();
    let outcome = checks(&mut findings);
    if !findings.unfit_tables().is_empty() {
        record_unfit(endpoints, findings.unfit_tables())?;
    }
    let value = outcome?;
    for warning in findings.take_warnings() {
        carryover.warn_once(warning);
    }
    Ok(value)
}

fn record_unfit(endpoints: &Endpoints, unfit: &[SourceOid]) -> Result<()> {
    let mut target = endpoints.target.connect()?;
    if SubscriptionRow::load(&mut target, &endpoints.slot)?.is_none() {
        return Ok(());
    }
    target.silence_event_triggers()?;
    schema::migrate(&mut target)?;
    let mut target = target.begin()?;
    tables::handle_locked(&mut target, &endpoints.slot, unfit, TableEvent::TargetsUnfit(unfit))?;
    target.commit()
}
