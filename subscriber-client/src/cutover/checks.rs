//! The slow work of a cutover, while the application still writes: its checks, and making the target ready to serve.

use std::collections::BTreeSet;

use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::sql::TableName;
use rustc_hash::FxHashSet;

use super::scope::{CutoverOptions, WholeMove};
use super::steps::Cutover;
use crate::pg::{Connection, Endpoints};
use crate::schema::server::ServerComparison;
use crate::schema::{execute, materialized_views, refusals, sequences, statistics};
use crate::source::leftovers;
use crate::subscription::{SubscriptionHandle, VerifyRequest, schema_differences, verdict};
use crate::telemetry::say;
use crate::unstreamed::Occasion;

pub struct Checks<'a> {
    client: &'a mut SubscriptionHandle,
    options: &'a CutoverOptions,
    failures: usize,
    /// What the user has accepted to leave behind.
    staying: Vec<String>,
    skips_comparison: bool,
}

impl<'a> Checks<'a> {
    pub fn new(client: &'a mut SubscriptionHandle, options: &'a CutoverOptions) -> Self {
        Self { client, options, failures: 0, staying: Vec::new(), skips_comparison: false }
    }

    /// A real cutover ends at its first failure. A dry run reports it and goes on.
    fn require<T: Default>(&mut self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if self.options.is_dry_run && error.is_fatal() => {
                log::error!("{error}");
                self.failures += 1;
                Ok(T::default())
            }
            outcome => outcome,
        }
    }

    /// The work that takes long. `is_quiet` says that the user has stopped the writes by now, and `is_resumed` that an
    /// earlier attempt has left them blocked.
    pub fn run_slow(
        &mut self,
        cutover: &mut Cutover,
        is_quiet: bool,
        is_resumed: bool,
    ) -> Result<()> {
        let staying = self.require(cutover.check_leftovers())?;
        self.staying = staying.into_iter().map(|leftover| leftover.what).collect();
        self.require(cutover.check_fence())?;
        self.require(cutover.check_reverse())?;
        self.skips_comparison = is_resumed;
        if is_resumed {
            log::info!("an earlier attempt has left the fence up, so this one goes on from there");
            return Ok(());
        }
        self.compare_and_complete(cutover, is_quiet)
    }

    /// The work that comes right before the pause. Returns how many checks of a dry run have failed in all.
    pub fn run_last(
        mut self,
        cutover: &mut Cutover,
        whole: Option<&dyn WholeMove>,
    ) -> Result<usize> {
        if !self.skips_comparison {
            self.compare_what_has_changed(cutover)?;
        }
        let others = leftovers::replication_objects(
            &mut self.client.endpoints().source.connect()?,
            &cutover.published().publications,
        )?;
        let staying = std::mem::take(&mut self.staying).into_iter();
        staying
            .chain(others.into_iter().map(|other| other.what))
            .for_each(|what| self.say_stays(what));
        let differences = match self.options.reverse {
            true => schema_differences::for_way_back(self.client, cutover.published())?,
            false => BTreeSet::new(),
        };
        let prepared = cutover.prepare(differences, whole);
        self.require(prepared).map(|()| self.failures)
    }

    fn compare_and_complete(&mut self, cutover: &mut Cutover, is_quiet: bool) -> Result<()> {
        let mut source = self.client.endpoints().source.connect()?;
        let drained = self.client.drain(&mut source)?;
        if is_quiet {
            cutover.expect_quiet_since(drained);
        }
        // Only now has the database got the settings of the schema copy.
        let mut target = self.client.endpoints().target.connect()?;
        target.silence_event_triggers()?;
        if !execute::run(&mut target, &self.client.endpoints().slot, Stage::CaughtUp)? {
            let fix =
                "correct the rows that break it, or do without the key as the message above says";
            self.require::<()>(Err(Error::stop("a foreign key could not be created", fix)))?;
        }
        if target.holds(refusals::HOLDS_CRON_JOBS)? {
            say("pg_cron starts no job on the target; switch it on there after the cutover");
        }
        // The schemas are compared on both sides of the slow work: to fail early, and since DDL may run meanwhile.
        if !self.options.is_dry_run {
            self.compare_servers(false)?;
            self.compare_schemas(false)?;
        }
        self.check_sequences(&mut source, &mut target)?;
        if !self.options.no_verify {
            self.compare_rows(cutover, None)?;
        }
        // The views may read these.
        let occasion =
            if self.options.no_verify { Occasion::Ahead } else { Occasion::Verification };
        cutover.move_unstreamed(occasion)?;
        let views = self.refresh_views(&mut source, &mut target)?;
        if !self.options.is_dry_run {
            let records = self.client.tables()?;
            let tables: Vec<TargetOid> = records
                .iter()
                .filter(|record| record.is_published)
                .filter_map(|record| record.target)
                .collect();
            say(format!(
                "analyzed {} table(s) and materialized view(s)",
                statistics::analyze(&tables, &views, target)?
            ));
        }
        Ok(())
    }

    fn compare_what_has_changed(&mut self, cutover: &mut Cutover) -> Result<()> {
        let doubtful = cutover.relist(self.client, !self.options.no_verify);
        let doubtful = self.require(doubtful)?;
        if !doubtful.is_empty() {
            log::info!(
                "the stream may not have carried all rows of {} table(s), so those are compared",
                doubtful.len()
            );
            self.compare_rows(cutover, Some(doubtful))?;
        }
        self.compare_servers(true)?;
        self.compare_schemas(true)
    }

    /// A rollback passes over the differences that were there at the cutover.
    fn compare_servers(&mut self, is_last: bool) -> Result<()> {
        let Endpoints { source, target, .. } = self.client.endpoints();
        let options = &self.client.saved().options;
        let mut found =
            ServerComparison::of(options, &mut source.connect()?, &mut target.connect()?)?;
        found.differences.retain(|difference| {
            !self.options.accepted.covers(&difference.part)
                && options
                    .way_back
                    .as_ref()
                    .is_none_or(|back| !back.differences.contains(&difference.what))
        });
        for difference in &found.differences {
            log::warn!("{}", difference.as_error("the cutover"));
        }
        if is_last {
            found
                .warnings
                .iter()
                .for_each(|own| log::warn!("{}", Error::stop(&own.what, &own.fix)));
            found.tuning.iter().for_each(|tuning| log::info!("{tuning}"));
        }
        self.require(match found.differences.len() {
            0 => Ok(()),
            count => Err(Error::stop(
                format!("the servers' roles and settings differ in {count} place(s)"),
                "apply the fix of each difference above",
            )),
        })
    }

    fn say_stays(&self, what: String) {
        say(format!(
            "{} behind: {what}",
            if self.options.is_dry_run { "would stay" } else { "stayed" }
        ));
    }

    /// A table that does not get every kind of change differs on purpose. Whether that is accepted is another check.
    fn compare_rows(
        &mut self,
        cutover: &Cutover,
        mut tables: Option<FxHashSet<TableName>>,
    ) -> Result<()> {
        let whole = cutover
            .published()
            .tables
            .iter()
            .filter(|table| table.fingerprint.publishes_all_actions());
        if whole.clone().count() < cutover.published().tables.len() {
            let names = whole.map(|table| table.name.clone());
            tables = Some(
                names
                    .filter(|name| tables.as_ref().is_none_or(|wanted| wanted.contains(name)))
                    .collect(),
            );
        }
        let request = VerifyRequest { tables, repairs: false, jobs: self.options.jobs };
        let are_equal = verdict::compare_aloud(self.client, &request)?.equal;
        self.require(if are_equal { Ok(()) } else { Err(Error::fatal("the tables differ")) })
    }

    fn compare_schemas(&mut self, is_last: bool) -> Result<()> {
        if self.options.ignore_schema {
            return Ok(());
        }
        let outcome = match schema_differences::count_for_cutover(
            self.client,
            is_last,
            self.options.is_dry_run,
        )? {
            0 => Ok(()),
            count => Err(Error::stop(
                format!("the schemas differ in {count} place(s)"),
                "run the statements above, or accept the differences with --ignore-schema",
            )),
        };
        self.require(outcome)
    }

    /// It sets none yet.
    fn check_sequences(&mut self, source: &mut Connection, target: &mut Connection) -> Result<()> {
        let copied =
            sequences::Copier::new(&self.client.saved().options, true).copy(source, target);
        let copied = self.require(copied)?;
        copied
            .missing
            .iter()
            .for_each(|name| self.say_stays(format!("sequence {name}, which the target lacks")));
        Ok(())
    }

    /// Returns those that it has refreshed.
    fn refresh_views(
        &mut self,
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<Vec<String>> {
        if self.options.no_refresh {
            say(
                "the materialized views are not refreshed, so they may have other rows than on the source",
            );
            return Ok(Vec::new());
        }
        let on_refresh = |view: &str| say(format!("refreshed materialized view {view}"));

        let refreshed = materialized_views::refresh_all(
            &self.client.saved().options,
            self.options.is_dry_run,
            source,
            target,
            on_refresh,
        );
        let refreshed = self.require(refreshed.map_err(|error| {
            error.with_hint("correct the cause, or leave the views out with --no-refresh")
        }))?;
        refreshed.missing.iter().for_each(|view| {
            self.say_stays(format!("materialized view {view}, which the target lacks"))
        });
        Ok(refreshed.views)
    }
}
