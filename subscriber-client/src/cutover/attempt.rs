//! One run of a cutover or a rollback: the slow checks first, then a short pause of the writes, and the verdict.

use indicatif::MultiProgress;
use pgmi_core::model::error::{Error, Result};

use super::checks::Checks;
use super::hooks::Hooks;
use super::last_transaction::finish_decided;
use super::lock::check_is_whole;
use super::scope::{CutoverOptions, CutoverScope, Rival};
use super::steps::{Cutover, Drained};
use super::undo::{Abandoned, Undone, undo_own};
use super::{afterwards, pause};
use crate::pg::Endpoints;
use crate::source::fence::Fence;
use crate::store::cutover::Phase;
use crate::store::{SubscriptionRow, reverse};
use crate::subscription::{Role, SubscriptionHandle};
use crate::telemetry::say;

pub struct CutoverRun<'a> {
    /// The command, for messages.
    name: &'static str,
    scope: CutoverScope<'a>,
    /// One for each part.
    clients: Vec<SubscriptionHandle>,
    options: CutoverOptions,
    hooks: Hooks,
}

impl<'a> CutoverRun<'a> {
    pub fn new(
        name: &'static str,
        scope: CutoverScope<'a>,
        options: CutoverOptions,
        hooks: Hooks,
        terminal: &MultiProgress,
    ) -> Result<Self> {
        let open = |endpoints: &Endpoints| {
            SubscriptionHandle::new(Role::StandIn, endpoints.clone(), terminal)
        };
        let clients = scope.parts.iter().map(|part| part.run(open)).collect::<Result<_>>()?;
        Ok(Self { name, scope, clients, options, hooks })
    }

    pub fn run(mut self) -> Result<bool> {
        let options = self.options.clone();
        if self.has_finished()? && !options.is_dry_run {
            self.scope.say_servers();
            return self.repeat();
        }

        let begun: Result<Vec<Cutover>> = (self.scope.parts.iter().zip(&mut self.clients))
            .map(|(part, client)| {
                part.run(|_| Cutover::begin(client, options.clone(), &self.scope))
            })
            .collect();
        self.scope.say_servers();
        let mut cutovers = begun?;
        let checked = self.check(&mut cutovers);
        if options.is_dry_run {
            return self.forecast(cutovers, checked?);
        }
        match checked
            .and_then(|_| pause::hand_over(&self.scope, &mut cutovers, &options, &mut self.hooks))
        {
            Ok((paused_at, drained)) => {
                self.switch();
                let pause = paused_at.elapsed();
                say_drained(&drained);
                say(format!("writes were paused for {:.3} s", pause.as_secs_f64()));
                self.conclude(options.is_fenced, options.reverse)
            }
            Err(error) => {
                let outcome = self.undo(cutovers, error);
                self.hooks.resume();
                outcome
            }
        }
    }

    fn has_finished(&self) -> Result<bool> {
        let Some(whole) = self.scope.whole else {
            return Ok(self.clients.iter().all(|client| client.saved().is_finished()));
        };
        whole.lock(Rival::Stays)?;
        Ok(whole.decision()?.is_some())
    }

    /// Returns how many checks of a dry run have failed. All the slow work comes first, so that little can change after the rest.
    fn check(&mut self, cutovers: &mut [Cutover]) -> Result<usize> {
        let Self { scope, clients, options, hooks, .. } = self;
        let count_failure = |outcome: Result<()>| match outcome {
            Err(error) if options.is_dry_run && error.is_fatal() => {
                log::error!("{error}");
                Ok(1)
            }
            outcome => outcome.map(|()| 0),
        };
        let mut failures = count_failure(scope.whole.map_or(Ok(()), |whole| whole.check(options)))?;
        let is_quiet = !options.is_fenced && hooks.has_no_pause();
        let is_blocked = cutovers.iter().any(Cutover::is_resumed);
        let mut all: Vec<Checks> =
            clients.iter_mut().map(|client| Checks::new(client, options)).collect();
        for ((part, checks), cutover) in scope.parts.iter().zip(&mut all).zip(cutovers.iter_mut()) {
            let is_resumed = cutover.is_resumed() || is_blocked && cutover.was_announced();
            part.run(|_| checks.run_slow(cutover, is_quiet, is_resumed))?;
        }
        for ((part, checks), cutover) in scope.parts.iter().zip(all).zip(cutovers.iter_mut()) {
            failures += part.run(|_| checks.run_last(cutover, scope.whole))?;
        }
        if failures == 0 {
            for outcome in scope.side_by_side(cutovers.iter_mut().zip(clients), |(own, client)| {
                own.catch_up(client)
            }) {
                failures += count_failure(outcome)?;
            }
        }
        Ok(failures)
    }

    fn forecast(&self, mut cutovers: Vec<Cutover>, failures: usize) -> Result<bool> {
        if failures > 0 {
            log::error!(
                "dry run: {failures} check(s) failed, so the {} would be refused",
                self.name
            );
            return Ok(false);
        }
        let hooks =
            if !self.hooks.has_no_pause() { ", and for as long as the hooks take" } else { "" };
        say(format!(
            "writes would be paused for about {:.3} s{hooks}",
            pause::forecast(&self.scope, &mut cutovers)?.as_secs_f64()
        ));
        let [source, _] = self.scope.names();
        say(format!("dry run: every check has passed; {source} is still the primary"));
        Ok(true)
    }

    fn switch(&mut self) {
        self.hooks.switch();
        self.hooks.resume();
    }

    fn undo(&mut self, cutovers: Vec<Cutover>, error: Error) -> Result<bool> {
        let [source, _] = self.scope.names();
        let attempts: Vec<Abandoned> = cutovers.into_iter().map(Cutover::abandon).collect();
        let outcome = match undo_own(
            &self.scope,
            &attempts,
            self.options.is_fenced,
            &mut self.hooks,
        ) {
            Ok(Undone::Fence) => format!("the fence is lifted, and {source} takes writes again"),
            Ok(Undone::Nothing | Undone::Preparations) => {
                format!("writes on {source} were not blocked")
            }
            // Only the answer to its last transaction was lost, or another attempt has finished it.
            Ok(Undone::TooLate) => return self.repeat(),
            Err(failure) => {
                log::error!("{failure}");
                let name = self.name;
                format!(
                    "a fence on {source} may still be up; run the command again, or pgmi {name} --abort"
                )
            }
        };

        log::error!("{error}");
        log::error!("{} is not complete: {outcome}", self.name);
        Ok(false)
    }

    /// For a cutover that is already decided. The command that decided it may have been killed before its hooks.
    fn repeat(&mut self) -> Result<bool> {
        let scope = self.scope.uninterrupted();
        finish_decided(&scope)?;
        let mut found = (true, false);
        for part in &scope.parts {
            found = part.run(|endpoints| self.check_repeatable(endpoints))?;
        }
        if !self.hooks.is_paused() {
            self.hooks
                .pause(self.scope.servers.interrupt())
                .inspect_err(|_| self.hooks.resume())?;
        }
        self.switch();
        let (was_fenced, has_reverse) = found;
        self.conclude(was_fenced, has_reverse)
    }

    /// Fails unless the subscription has finished as this command would have it. Returns whether it has a fence and a way back.
    fn check_repeatable(&self, endpoints: &Endpoints) -> Result<(bool, bool)> {
        let Endpoints { source, target: target_name, slot, .. } = endpoints;
        let mut target = endpoints.target.connect()?;
        if Fence::is_any_up(&mut target)? {
            return Err(Error::stop(
                format!("a rollback or a later cutover has put a fence on {target_name}"),
                "see with pgmi status which server is the primary",
            ));
        }
        let has_reverse = reverse::publication(slot).exists(&mut target)?;
        if self.options.reverse && !has_reverse {
            return Err(Error::stop(
                "the cutover has already finished, and the target's writes since then were not kept for a way back",
                "to go back, replicate from the target into a new, empty database",
            ));
        }
        let saved = SubscriptionRow::require(&mut target, slot)?;
        check_is_whole(&saved, self.scope.whole)?;
        let was_fenced = saved.cutover == Some(Phase::Finished);
        if self.options.is_fenced && !was_fenced {
            return Err(Error::stop(
                format!(
                    "a cutover with no fence has already finished, and {source} still takes writes"
                ),
                "keep the application off it, and run pgmi drop, which refuses if it has changed since",
            ));
        }
        if !was_fenced {
            afterwards::check_unchanged(endpoints, &saved, &mut target)?;
        }
        afterwards::end_read_only_sessions(&mut target).map(|()| (was_fenced, has_reverse))
    }

    fn conclude(&self, is_fenced: bool, has_reverse: bool) -> Result<bool> {
        let [source, target] = self.scope.names();
        let slot = &self.scope.servers.slot;
        let old = match is_fenced {
            true => format!("{source} stays read-only"),
            false => format!("nothing that is written to {source} from now on will reach it"),
        };
        say(format!("{} complete: point the application at {target}; {old}", self.name));
        let is_move = self.scope.whole.is_some();
        if has_reverse {
            let name = reverse::name(slot);
            if is_move {
                say(format!("the way back keeps WAL on {target} until it is read or dropped"));
                say(
                    "  pgmi migrate now keeps the old server in step; if it does not run, start it as before",
                );
            } else {
                say(format!("slot {name} keeps WAL on {target} until it is read or dropped"));
                say("  to keep the old server in step, swap --source and --target:");
                say(format!("      pgmi run --slot {name} --publication {name}"));
            }
            say("  to go back, with the same --source, --target and --slot as now: pgmi rollback");
            say("  once you need no way back: pgmi drop --with-reverse");
        } else if !is_fenced {
            let slots =
                if is_move { "each database's slot".to_owned() } else { format!("slot {slot}") };
            say(format!(
                "{slots} keeps WAL on {source} until pgmi drop, which refuses if it has changed since"
            ));
        }
        afterwards::clean_up(&self.scope, is_fenced);
        Ok(!self.hooks.has_failed())
    }
}

fn say_drained(all: &[Drained]) {
    let first = all.iter().map(|own| own.lsn).min().unwrap_or_default();
    say(format!("drained: the target has all that the source committed before {first}"));
    say(format!("copied {} sequence(s)", all.iter().map(|own| own.sequences).sum::<usize>()));
    let objects: usize = all.iter().map(|own| own.written.large_objects).sum();
    let rows: u64 = all.iter().map(|own| own.written.rows).sum();
    if objects > 0 || rows > 0 {
        say(format!(
            "in the pause, {objects} large object(s) and {rows} unlogged row(s) were brought in step"
        ));
    }
}
