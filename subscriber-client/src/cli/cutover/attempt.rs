//! One run of a cutover or a rollback: the slow checks first, then a short pause of the writes, and the verdict.

use indicatif::MultiProgress;

use super::checks::Checks;
use crate::cli::arguments::Handover;
use crate::cli::{remove, say, say_servers};
use crate::model::error::{Error, Result};
use crate::model::interrupt::Interrupt;
use crate::pg::Endpoints;
use crate::source::fence::Fence;
use crate::store::Subscription;
use crate::store::cutover::Phase;
use crate::supervisor::Role;
use crate::supervisor::cutover::{self, Cutover, Hooks, Options, Undone, reverse};
use crate::supervisor::stand_in::Client;

pub struct Attempt<'a> {
    /// The command, for messages.
    name: &'static str,
    client: Client,
    arguments: &'a Handover,
    hooks: Hooks,
}

impl<'a> Attempt<'a> {
    pub fn new(
        name: &'static str,
        endpoints: Endpoints,
        arguments: &'a Handover,
        terminal: &MultiProgress,
    ) -> Result<Self> {
        let client = Client::new(Role::StandIn, endpoints, terminal)?;
        Ok(Self { name, client, arguments, hooks: arguments.hooks.clone() })
    }

    pub fn run(mut self, options: Options) -> Result<bool> {
        let (is_fenced, wants_reverse) = (options.is_fenced, options.reverse);
        if self.client.subscription.is_finished() && !options.is_dry_run {
            say_servers(&self.client.endpoints);
            return self.repeat(is_fenced, wants_reverse);
        }
        let begun = Cutover::begin(&mut self.client, options);
        say_servers(&self.client.endpoints);
        let mut cutover = begun?;
        let checks = Checks::new(&mut self.client, self.arguments, wants_reverse);
        let checked = checks.run(&mut cutover, !is_fenced && self.hooks.on_pause.is_none());
        if self.arguments.dry_run {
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
            if self.hooks.on_pause.is_some() { ", and for as long as the hooks take" } else { "" };
        say(format!(
            "writes would be paused for about {:.3} s{hooks}",
            cutover.forecast()?.as_secs_f64()
        ));
        say(format!(
            "dry run: every check has passed; {} is still the primary",
            self.client.endpoints.source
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
        let source = self.client.endpoints.source.to_string();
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
        let endpoints = self.client.endpoints.interrupted_by(&Interrupt::default());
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
        let saved = Subscription::require(&mut target, slot)?;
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
            remove::check_unchanged(&endpoints, &saved, &mut target)?;
        }
        cutover::end_read_only_sessions(&mut target)?;
        if !self.hooks.is_paused() {
            self.hooks
                .pause(self.client.endpoints.interrupt())
                .inspect_err(|_| self.hooks.resume())?;
        }
        self.switch();
        self.conclude(was_fenced, has_reverse)
    }

    fn conclude(&self, is_fenced: bool, has_reverse: bool) -> Result<bool> {
        let endpoints = &self.client.endpoints;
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
        if let Err(error) = cutover::clean_up(endpoints, is_fenced) {
            log::warn!(
                "{}",
                error
                    .context("could not clean up")
                    .with_hint("free the source's slot with pgmi drop")
            );
        }
        Ok(!self.hooks.has_failed)
    }
}
