//! The pause of the writes: every subscription takes its steps at the same time, and none commits before all are ready.

use std::sync::{Condvar, Mutex, PoisonError};

use std::time::{Duration, Instant};

use humantime::format_duration;
use pgmi_core::model::error::{Error, Result};

use super::hooks::Hooks;
use super::scope::{CutoverOptions, CutoverScope};
use super::steps::{Cutover, Drained};
use crate::pg::{Interrupt, TICK, Task, lock};
use crate::telemetry::crash_point;

/// Where the subscriptions wait for each other. The last one to come decides.
struct Gate {
    /// How many have yet to come, and whether it is decided.
    state: Mutex<(usize, bool)>,
    opened: Condvar,
}

impl Gate {
    fn pass(&self, limit: &Interrupt, decide: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        state.0 = state.0.saturating_sub(1);
        if state.0 == 0 {
            limit.check()?;
            decide()?;
            crash_point("cutover-decided");
            state.1 = true;
            self.opened.notify_all();
        }
        while !state.1 {
            limit.check()?;
            state = self.opened.wait_timeout(state, TICK).unwrap_or_else(PoisonError::into_inner).0;
        }
        Ok(())
    }
}

/// Returns when the pause began. After an error, the attempt has to be undone.
pub(super) fn hand_over(
    scope: &CutoverScope,
    cutovers: &mut [Cutover],
    options: &CutoverOptions,
    hooks: &mut Hooks,
) -> Result<(Instant, Vec<Drained>)> {
    cutovers.iter_mut().try_for_each(Cutover::announce_pause)?;
    let interrupt = scope.servers.interrupt();
    let max_pause = options.max_pause;
    let limit = interrupt.child();
    let paused_at = Instant::now();
    let expiry = limit.clone();
    let _timer = Task::spawn(interrupt, move |own| own.sleep(max_pause).map(|()| expiry.raise()));
    let too_long = |step: &str| {
        Error::stop(
            format!(
                "writes were paused for {}, and it was still waiting for {step}",
                format_duration(max_pause)
            ),
            "remove the cause, or raise --max-pause, and run the command again",
        )
    };
    let is_overdue = |error: &Error| error.is_interrupted() && interrupt.check().is_ok();
    hooks.pause(&limit).map_err(|error| {
        if is_overdue(&error) { too_long("the command of --on-pause") } else { error }
    })?;

    let gate = Gate { state: Mutex::new((cutovers.len(), false)), opened: Condvar::new() };
    let pass =
        || scope.whole.map_or(Ok(()), |whole| gate.pass(&limit, || whole.decide(options, &limit)));
    let outcomes = scope.side_by_side(cutovers.iter_mut(), |cutover| {
        cutover.hand_over(&limit, &pass).inspect_err(|_| limit.raise())
    });
    let (mut drained, mut errors) = (Vec::new(), Vec::new());
    outcomes.into_iter().for_each(|outcome| {
        outcome.map_or_else(|error| errors.push(error), |own| drained.push(own))
    });
    // One failure interrupts all the others.
    match errors.into_iter().min_by_key(Error::is_interrupted) {
        None => Ok((paused_at, drained)),
        Some(error) if is_overdue(&error) => {
            let mut slowest = scope
                .parts
                .iter()
                .zip(cutovers.iter())
                .filter_map(|(part, own)| Some((part, own.step()?)));
            match slowest.next() {
                Some((part, step)) => part.run(|_| Err(too_long(step))),
                None => Err(too_long("the last transaction on the target")),
            }
        }
        Some(error) => Err(error),
    }
}

/// How long the pause would take now.
pub(super) fn forecast(scope: &CutoverScope, cutovers: &mut [Cutover]) -> Result<Duration> {
    let each: Vec<Duration> =
        scope.side_by_side(cutovers, Cutover::forecast).into_iter().collect::<Result<_>>()?;
    Ok(each.into_iter().max().unwrap_or_default())
}
