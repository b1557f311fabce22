//! One run of a cutover or a rollback: the slow checks first, then a short pause of the writes, and the verdict.

use indicatif::MultiProgress;
use pgmi_core::model::error::{Error, Result};

use super::afterwards;
use super::checks::Checks;
use super::hooks::Hooks;
use super::steps::{Cutover, CutoverOptions};
use super::undo::Undone;
use crate::pg::{Endpoints, Interrupt};
use crate::source::fence::Fence;
use crate::store::cutover::Phase;
use crate::store::{SubscriptionRow, reverse};
use crate::subscription::{Role, SubscriptionHandle};
use crate::telemetry::{say, say_servers};

pub struct CutoverRun {
    /// The command, for messages.
    name: &'static str,
    client: SubscriptionHandle,
    options: CutoverOptions,
    hooks: Hooks,
}

impl CutoverRun {
    pub fn new(
        name: &'static str,
        endpoints: Endpoints,
        options: CutoverOptions,
        hooks: Hooks,
        terminal: &MultiProgress,
    ) -> Result<Self> {
        let client = SubscriptionHandle::new(Role::StandIn, endpoints, terminal)?;
        Ok(Self { name, client, options, hooks })
    }

    pub fn run(mut self) -> Result<bool> {
        let options = self.options.clone();
        let CutoverOptions { is_fenced, reverse: wants_reverse, .. } = options;
        if self.client.saved().is_finished() && !options.is_dry_run {
            say_servers(self.client.endpoints());
            return self.repeat(is_fenced, wants_reverse);
        }
        let begun = Cutover::begin(&mut self.client, options);
        say_servers(self.client.endpoints());
        let mut cutover = begun?;
        let checks = Checks::new(&mut self.client, &self.options);
        let checked = checks.run(&mut cutover, !is_fenced && self.hooks.has_no_pause());
        if self.options.is_dry_run {
            return self.forecast(cutover, checked?);
        }
        match checked.and_then(|_| cutover.hand_over(&mut self.hooks)) {
            Ok(handover) => {
                self.switch();
                let pause = handover.paused_at.elapsed();
                say(format!(
                    "drained: the target has all that the source committed before {}",
                    handover.drained
                ));
                say(format!("copied {} sequence(s)", handover.sequences.count));
                say(format!("writes were paused for {:.3} s", pause.as_secs_f64()));
                self.conclude(is_fenced, wants_reverse)
            }
            Err(error) => {
                let outcome = self.undo(cutover, error, (is_fenced, wants_reverse));
                self.hooks.resume();
                outcome
            }
        }
    }

    fn forecast(&self, mut cutover: Cutover, failures: usize) -> Result<bool> {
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
            cutover.forecast()?.as_secs_f64()
        ));
        say(format!(
            "dry run: every check has passed; {} is still the primary",
            self.client.endpoints().source
        ));
        Ok(true)
    }

    fn switch(&mut self) {
        self.hooks.switch();
        self.hooks.resume();
    }

    fn undo(
        &mut self,
        cutover: Cutover,
        error: Error,
        (is_fenced, wants_reverse): (bool, bool),
    ) -> Result<bool> {
        let source = self.client.endpoints().source.to_string();
        let outcome = match cutover.undo(&mut self.hooks) {
            Ok(Undone::Fence) => format!("the fence is lifted, and {source} takes writes again"),
            Ok(Undone::Nothing | Undone::Preparations) => {
                format!("writes on {source} were not blocked")
            }
            // Only the answer to its last transaction was lost, or another attempt has finished it.
            Ok(Undone::TooLate) => return self.repeat(is_fenced, wants_reverse),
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

    /// For a subscription that has already finished. The command that finished it may have been killed before its hooks.
    fn repeat(&mut self, is_fenced: bool, wants_reverse: bool) -> Result<bool> {
        let endpoints = self.client.endpoints().interrupted_by(&Interrupt::default());
        let (Endpoints { source, target: target_name, slot, .. }, mut target) =
            (&endpoints, endpoints.target.connect()?);
        if Fence::is_any_up(&mut target)? {
            return Err(Error::stop(
                format!("a rollback or a later cutover has put a fence on {target_name}"),
                "see with pgmi status which server is the primary",
            ));
        }
        let has_reverse = reverse::publication(slot).exists(&mut target)?;
        if wants_reverse && !has_reverse {
            return Err(Error::stop(
                "the cutover has already finished, and the target's writes since then were not kept for a way back",
                "to go back, replicate from the target into a new, empty database",
            ));
        }
        let saved = SubscriptionRow::require(&mut target, slot)?;
        let was_fenced = saved.cutover == Some(Phase::Finished);
        if is_fenced && !was_fenced {
            return Err(Error::stop(
                format!(
                    "a cutover with no fence has already finished, and {source} still takes writes"
                ),
                "keep the application off it, and run pgmi drop, which refuses if it has changed since",
            ));
        }
        if !was_fenced {
            afterwards::check_unchanged(&endpoints, &saved, &mut target)?;
        }
        afterwards::end_read_only_sessions(&mut target)?;
        if !self.hooks.is_paused() {
            self.hooks
                .pause(self.client.endpoints().interrupt())
                .inspect_err(|_| self.hooks.resume())?;
        }
        self.switch();
        self.conclude(was_fenced, has_reverse)
    }

    fn conclude(&self, is_fenced: bool, has_reverse: bool) -> Result<bool> {
        let endpoints = self.client.endpoints();
        let Endpoints { source, target, slot, .. } = endpoints;
        let old = match is_fenced {
            true => format!("{source} stays read-only"),
            false => format!("nothing that is written to {source} from now on will reach it"),
        };
        say(format!("{} complete: point the application at {target}; {old}", self.name));
        if has_reverse {
            let name = reverse::name(slot);
            say(format!("slot {name} keeps WAL on {target} until it is read or dropped"));
            say("  to keep the old server in step, swap --source and --target:");
            say(format!("      pgmi run --slot {name} --publication {name}"));
            say("  to go back, with the same --source, --target and --slot as now: pgmi rollback");
            say("  once you need no way back: pgmi drop --with-reverse");
        } else if !is_fenced {
            say(format!(
                "slot {slot} keeps WAL on {source} until pgmi drop, which refuses if it has changed since"
            ));
        }
        if let Err(error) = afterwards::clean_up(endpoints, is_fenced) {
            log::warn!(
                "{}",
                error
                    .context("could not clean up")
                    .with_hint("free the source's slot with pgmi drop")
            );
        }
        Ok(!self.hooks.has_failed())
    }
}
