//! The steps of one attempt on one subscription, in their order: `begin`, the checks, `prepare`, and `hand_over` or `abandon`.
//!
//! Only `hand_over` runs while nobody can write, and it scans no table that the stream carries.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use humantime::format_duration;
use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::SubscriptionOptions;
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::{Contents, TableRecord, TableState, may_hide_rows};
use pgmi_wire::Lsn;
use rustc_hash::{FxHashMap, FxHashSet};

use super::afterwards::end_read_only_sessions;
use super::fencing::Fencing;
use super::last_transaction::{open_target, tables_changed};
use super::lock::{check_is_whole, claim, connect_to_source, lock};
use super::reverse_setup;
use super::scope::{CutoverOptions, CutoverScope, Rival, WholeMove};
use super::undo::Abandoned;
use crate::pg::{Begin, Connection, Endpoints, Interrupt};
use crate::preflight::reverse_checks;
use crate::schema::sequences;
use crate::source::fence::{Claim, Fence, OtherSessions, Writers};
use crate::source::leftovers::{Leftover, Leftovers, unstreamed_tables};
use crate::source::{self, Identity, PublishedTables, SourceInfo, SourceTable};
use crate::store::cutover::{self, Phase};
use crate::store::pause::{self, Pause};
use crate::store::{Origin, SubscriptionRow, notes, prepared, reverse, schema};
use crate::subscription::{SubscriptionHandle, of_database, publish_new_tables};
use crate::telemetry::crash_point;
use crate::unstreamed::{self, Occasion};
use crate::verify::Waiter;

/// Before writes are blocked: how long it waits for an open transaction, or for a target that makes no progress.
const MAX_WAIT: Duration = Duration::from_secs(30);
/// The fence goes up once a drain takes no longer than this, or after that many drains.
const SHORT_DRAIN: Duration = Duration::from_millis(200);
const MAX_DRAINS: usize = 10;
const POLL: Duration = Duration::from_millis(2);
/// Many databases that all looked that often would keep the servers from the work that they wait for.
const DATABASES_PER_POLL: usize = 3;

/// One attempt.
pub struct Cutover {
    endpoints: Endpoints,
    options: CutoverOptions,
    subscription: SubscriptionOptions,
    source: Connection,
    /// It holds the cutover's lock.
    target: Connection,
    fence: Fence,
    /// From just before the fence goes up.
    claim: Option<Claim>,
    /// With no fence, the point after which the user has promised that nothing changes.
    quiet_since: Option<Lsn>,
    /// Tables that are not published. They are moved in the pause, or must stay empty.
    other_tables: Vec<SourceOid>,
    sequences: sequences::Copier,
    /// What the last transaction does to the target's database itself.
    for_database: Vec<String>,
    published: Arc<PublishedTables>,
    /// The tables on which a statement can change published rows.
    reach: Vec<SourceOid>,
    /// A cutover that was killed has done the slow work, and left writes blocked.
    is_resumed: bool,
    /// An earlier attempt has come as far as the pause.
    was_announced: bool,
    /// What it is waiting for in the pause, until it has only to commit.
    step: Option<String>,
    /// Once this is set, only the target knows whether the fence may be lifted.
    may_have_finished: bool,
    /// The time between two looks in the pause.
    poll: Duration,
}

impl Cutover {
    /// Takes the cutover's lock. It changes nothing.
    pub fn begin(
        client: &mut SubscriptionHandle,
        options: CutoverOptions,
        scope: &CutoverScope,
    ) -> Result<Self> {
        let endpoints = client.endpoints().clone();
        client.limit_waits(MAX_WAIT);
        let mut target = lock(&endpoints, Rival::Stays)?;
        let mut source = connect_to_source(&endpoints)?;
        let mut saved = SubscriptionRow::require(&mut target, &endpoints.slot)?;
        saved.check_may_run()?;
        check_is_whole(&saved, scope.whole)?;
        saved
            .options
            .part_of
            .iter_mut()
            .for_each(|part| part.leave_behind.extend(&options.leave_behind));
        check_is_followed(&saved, &mut source)?;
        schema::check_may_write(&mut target)?;
        cutover::take_over_source(&mut source, &endpoints.slot)?;
        if options.is_dry_run || !options.is_fenced {
            saved.check_not_in_cutover()?;
        }
        let fence = Fence::of(&endpoints.slot);
        let is_resumed = options.is_fenced && fence.is_up(&mut source)? == Some(true);
        if is_resumed && !saved.is_in_cutover() {
            return Err(Error::stop(
                "the source is still behind the fence of an earlier cutover",
                "nobody can write there, so use --no-fence",
            ));
        }
        publish_new_tables(&endpoints, &saved.options, &mut source, &mut target)?;
        let published = Arc::new(client.published(&mut source)?);
        Ok(Self {
            sequences: sequences::Copier::new(&saved.options, options.is_dry_run),
            was_announced: saved.cutover == Some(Phase::Fenced),
            step: None,
            subscription: saved.options,
            endpoints,
            options,
            source,
            target,
            fence,
            claim: None,
            quiet_since: None,
            other_tables: Vec::new(),
            for_database: Vec::new(),
            published,
            reach: Vec::new(),
            is_resumed,
            may_have_finished: false,
            poll: POLL * scope.parts.len().div_ceil(DATABASES_PER_POLL) as u32,
        })
    }

    pub fn published(&self) -> &PublishedTables {
        &self.published
    }

    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    pub fn was_announced(&self) -> bool {
        self.was_announced
    }

    pub fn step(&self) -> Option<&str> {
        self.step.as_deref()
    }

    /// Copies the large objects and the tables that the stream does not carry. Nobody else does that from then on.
    pub fn move_unstreamed(&mut self, occasion: Occasion) -> Result<unstreamed::Written> {
        let slot = &self.endpoints.slot;
        if self.subscription.part_of.is_some() && occasion != Occasion::Pause {
            unstreamed::wait_for_lock(&mut self.target, slot)?;
        }
        unstreamed::bring_in_step(
            (slot, &self.subscription),
            occasion,
            &mut self.source,
            &mut self.target,
        )
    }

    pub fn expect_quiet_since(&mut self, lsn: Lsn) {
        self.quiet_since = Some(lsn);
    }

    fn fencing(&mut self) -> (Fencing<'_>, &mut Connection) {
        (
            Fencing {
                fence: &self.fence,
                reach: &self.reach,
                poll: self.poll,
                interrupt: self.endpoints.interrupt(),
            },
            &mut self.source,
        )
    }

    /// Fails if data would stay behind that the user has not named. Returns what stays.
    pub fn check_leftovers(&mut self) -> Result<Vec<Leftover>> {
        let found = Leftovers::find(&mut self.source, &self.published, &self.subscription)?;
        let unaccepted =
            found.empty_tables.iter().filter(|(_, kind)| !self.options.leave_behind.contains(kind));
        let moved = unstreamed_tables(&mut self.source, &self.subscription)?;
        self.other_tables =
            unaccepted.map(|&(oid, _)| oid).chain(moved.iter().map(|table| table.oid)).collect();
        found.check_accepted(&self.options.leave_behind).map(|()| found.data)
    }

    pub fn check_fence(&mut self) -> Result<()> {
        if self.options.is_fenced {
            self.fence.try_raising(&mut self.source)?;
        }
        self.check_fence_holds()
    }

    pub fn check_reverse(&mut self) -> Result<()> {
        if !self.options.reverse {
            return Ok(());
        }
        let servers = (&mut self.source, &mut self.target);
        reverse_checks::check(&self.endpoints, (&self.published, &self.subscription), servers)
    }

    /// A table with no trigger relies on the read-only default, which only new sessions get.
    fn check_fence_holds(&mut self) -> Result<()> {
        let oids: Vec<SourceOid> = self
            .published
            .tables
            .iter()
            .flat_map(|table| table.fingerprint.oids())
            .chain(self.other_tables.iter().copied())
            .collect();
        self.reach = Fence::reach(&mut self.source, &oids)?;
        if !self.options.is_fenced {
            return Ok(());
        }
        let others = OtherSessions::read(&mut self.source)?;
        let (fencing, source) = self.fencing();
        fencing.check_may_last(source, &others)
    }

    /// Reads the published tables again. Returns those whose rows the stream may have missed: since the last
    /// reading, or at any time if they were not compared after it.
    pub fn relist(
        &mut self,
        client: &mut SubscriptionHandle,
        were_compared: bool,
    ) -> Result<FxHashSet<TableName>> {
        let now = Arc::new(client.published(&mut self.source)?);
        let before = std::mem::replace(&mut self.published, now);
        self.check_fence_holds()?;
        client.drain(&mut self.source)?;
        let records = client.tables()?;
        let before = before.by_oid();
        let recorded: FxHashMap<SourceOid, &TableRecord> =
            records.iter().map(|record| (record.oid(), record)).collect();
        let notes = notes::load(&mut self.target, &self.endpoints.slot)?;
        let is_doubtful = |table: &&Arc<SourceTable>| match were_compared {
            true => before
                .get(&table.oid())
                .is_some_and(|before| may_hide_rows(&table.fingerprint, &before.fingerprint)),
            false => recorded.get(&table.oid()).is_some_and(|record| {
                !matches!(record.state(), TableState::Streaming { contents: Contents::InSync, .. })
                    || notes.contains_key(&table.oid())
                    || may_hide_rows(&table.fingerprint, &record.source)
            }),
        };
        Ok(self
            .published
            .tables
            .iter()
            .filter(is_doubtful)
            .map(|table| table.name.clone())
            .collect())
    }

    /// Sets up all that the pause needs. `differences` are those between the schemas, as the way back will see them.
    pub fn prepare(
        &mut self,
        differences: BTreeSet<String>,
        whole: Option<&dyn WholeMove>,
    ) -> Result<()> {
        self.for_database = of_database(&self.subscription, &mut self.source, &mut self.target)?;
        self.try_finishing()?;
        let CutoverOptions { is_fenced, max_pause, .. } = self.options;
        let (fencing, source) = self.fencing();
        if is_fenced {
            fencing.check_other_writers(source)?;
        }
        fencing.wait_for_prepared(source, max_pause)?;
        if self.options.is_fenced && !self.options.is_dry_run {
            self.set_up(differences, whole)?;
        }
        self.move_unstreamed(Occasion::Ahead)?;
        self.sequences.copy(&mut self.source, &mut self.target)?;
        crash_point("cutover-prepared");
        Ok(())
    }

    fn set_up(
        &mut self,
        differences: BTreeSet<String>,
        whole: Option<&dyn WholeMove>,
    ) -> Result<()> {
        let slot = &self.endpoints.slot;
        if !self.is_resumed {
            cutover::set(&mut self.target, slot, Some(Phase::Preparing))?;
        }
        crash_point("cutover-preparing");
        self.claim = Some(claim(slot, whole, &mut self.source, &mut self.target)?);
        reverse_setup::remove(&self.endpoints, &mut self.source, &mut self.target)?;
        if self.options.reverse {
            let forward = (&*self.published, &self.subscription);
            let servers = (&mut self.source, &mut self.target);
            reverse_setup::prepare(
                &self.endpoints,
                forward,
                servers,
                (differences, whole.map(WholeMove::source_home)),
                MAX_WAIT,
            )?;
        }
        // A table that is busy now gets its trigger once its writers have been ended.
        self.fence.guard(&mut self.source, &self.reach).map(drop)
    }

    /// Tries the statements of the last transaction, and rolls them back.
    fn try_finishing(&mut self) -> Result<()> {
        let mut target = self.target.begin()?;
        target.execute(bind!(
            "SELECT set_config('lock_timeout', $1, true)",
            self.options.max_pause.as_millis().to_string()
        ))?;
        open_target(&mut target, &self.endpoints.slot, &self.for_database).map(drop)
    }

    /// Waits until the target is close behind the source. From here on the client stores every position at once, which
    /// costs both servers much, so the pause has to follow soon.
    pub fn catch_up(&mut self, client: &mut SubscriptionHandle) -> Result<()> {
        // The fence's triggers have changed the catalog, and the pause is shorter if it need not read that.
        if let Some(now) =
            self.published.updated(&mut self.source, &[])?.filter(|now| self.has_same_tables(now))
        {
            self.published = Arc::new(now);
        }
        let slot = &self.endpoints.slot;
        let target = &mut self.target;
        pause::request(target, slot, Pause::NEVER)?;
        let mut took = Duration::ZERO;
        for _ in 0..MAX_DRAINS {
            let began = Instant::now();
            let mark = source::mark(&mut self.source)?;
            client.wait_until("catch up", &mut || {
                Ok(SubscriptionRow::has_reached(target, slot, mark)?
                    && pause::is_seen(target, slot)?)
            })?;
            took = began.elapsed();
            if took <= SHORT_DRAIN {
                break;
            }
        }
        if took < self.options.max_pause {
            return Ok(());
        }
        Err(Error::stop(
            format!(
                "the target stays {:.1} s behind, and writes may be paused for only {}",
                took.as_secs_f64(),
                format_duration(self.options.max_pause)
            ),
            "choose a quieter time, or raise --max-pause",
        ))
    }

    pub fn announce_pause(&mut self) -> Result<()> {
        if self.options.is_fenced {
            cutover::set(&mut self.target, &self.endpoints.slot, Some(Phase::Fenced))?;
        }
        Ok(())
    }

    /// `limit` ends the pause. `decide` is called just before the last commit. After an error, call `abandon`.
    pub fn hand_over(
        &mut self,
        limit: &Interrupt,
        decide: &dyn Fn() -> Result<()>,
    ) -> Result<Drained> {
        self.source.interrupt_by(limit);
        self.target.interrupt_by(limit);
        let mut step = String::new();
        let outcome = self.stop_and_drain(&mut step);
        self.step = Some(step);
        let drained = outcome?;

        crash_point("cutover-finishing");
        self.step = Some("the last transaction on the target".into());
        let slot = &self.endpoints.slot;
        let mut target = self.target.begin()?;
        let has_fences = open_target(&mut target, slot, &self.for_database)?;
        pause::release(&mut target, slot)?;
        let quiet_at = (!self.options.is_fenced).then_some(drained.lsn);
        cutover::finish(&mut target, slot, quiet_at, &self.options.leave_behind)?;
        crash_point("cutover-committing");
        self.step = None;
        decide()?;
        if self.subscription.part_of.is_some() {
            // The move is decided, so neither the limit nor another database's failure may stop this commit.
            target.interrupt_by(self.endpoints.interrupt());
        }
        self.may_have_finished = true;
        target.commit()?;
        crash_point("cutover-finished");
        if has_fences {
            end_read_only_sessions(&mut self.target)?;
        }
        Ok(drained)
    }

    /// How long the pause would take now. It times the same steps, but for those that others would notice.
    pub fn forecast(&mut self) -> Result<Duration> {
        // The first reading of the sequences comes before the pause.
        self.sequences.copy(&mut self.source, &mut self.target)?;
        let began = Instant::now();
        if self.options.is_fenced {
            self.fence.try_raising(&mut self.source)?;
            Writers::read(&mut self.source, &self.reach)?;
            OtherSessions::read_with_starting(&mut self.source)?;
            self.fence.unguarded(&mut self.source, &self.reach)?;
        }
        self.drain()?;
        self.check_same_tables()?;
        self.move_unstreamed(Occasion::Pause)?;
        self.sequences.copy(&mut self.source, &mut self.target)?;
        self.drain()?;
        self.try_finishing()?;
        let took = began.elapsed();
        pause::release(&mut self.target, &self.endpoints.slot).map(|()| took)
    }

    /// `step` says what it is waiting for.
    fn stop_and_drain(&mut self, step: &mut String) -> Result<Drained> {
        let slot = self.endpoints.slot.clone();
        crash_point("cutover-paused");
        let claim = self.claim.clone();
        let (fencing, source) = self.fencing();
        match claim {
            Some(claim) => fencing.stop_writers(source, &claim, step)?,
            None => {
                let writers = Writers::read(source, fencing.reach)?;
                fencing.wait_for(source, writers, step)?;
            }
        }
        *step = "the target to catch up".into();
        let (drained, _) = self.drain()?;
        *step = "the source's catalog".into();
        self.check_same_tables()?;
        crash_point("cutover-drained");
        *step = "the large objects and the unlogged tables".into();
        let written = self.move_unstreamed(Occasion::Pause)?;
        *step = "the sequences".into();
        let sequences = self.sequences.copy(&mut self.source, &mut self.target)?;
        *step = "the target to catch up".into();
        let last_change = self.drain()?.1;
        self.check_quiet(last_change, drained)?;
        if self.options.reverse {
            *step = "the reverse subscription".into();
            let start = source::mark(&mut self.target)?;
            cutover::set_reverse_ready(&mut self.source, &reverse::name(&slot), start)?;
        }
        Ok(Drained { lsn: drained, sequences: sequences.count, written })
    }

    fn check_quiet(&self, last_change: Option<Lsn>, drained: Lsn) -> Result<()> {
        match last_change.filter(|&lsn| lsn > self.quiet_since.unwrap_or(drained)) {
            None => Ok(()),
            Some(_) if self.options.is_fenced => Err(Error::stop(
                "a published table changed on the source although the fence was up",
                "stop whatever writes there with session_replication_role = replica, such as another pgmi, or by BEGIN READ WRITE",
            )),
            Some(lsn) => Err(Error::stop(
                format!("a published table changed on the source at {lsn}, after the drain point"),
                "stop all writes there and run the command again, or let --fence stop them",
            )),
        }
    }

    /// Returns the point, and the end of the last commit that had changes.
    fn drain(&mut self) -> Result<(Lsn, Option<Lsn>)> {
        let mark = source::mark(&mut self.source)?;
        let mut last_change_lsn = None;
        self.target.interrupt().clone().wait_until(self.poll, || {
            if !SubscriptionRow::has_reached(&mut self.target, &self.endpoints.slot, mark)? {
                return Ok(false);
            }
            let state = SubscriptionRow::require(&mut self.target, &self.endpoints.slot)?;
            last_change_lsn = state.last_change_lsn;
            Ok(state.applied_lsn >= mark
                && prepared::are_settled(&mut self.target, &state.prepared)?)
        })?;
        Ok((mark, last_change_lsn))
    }

    fn has_same_tables(&self, now: &PublishedTables) -> bool {
        let before = self.published.by_oid();
        now.tables.len() == before.len()
            && now.tables.iter().all(|table| {
                before.get(&table.oid()).is_some_and(|before| {
                    table.fingerprint.partitions.len() == before.fingerprint.partitions.len()
                        && !may_hide_rows(&table.fingerprint, &before.fingerprint)
                })
            })
    }

    /// The triggers, the reverse publication and the comparison were for the tables as they were listed.
    fn check_same_tables(&mut self) -> Result<()> {
        if self
            .published
            .updated(&mut self.source, &[])?
            .is_some_and(|now| !self.has_same_tables(&now))
        {
            return Err(tables_changed());
        }
        let leftovers = Leftovers::find(&mut self.source, &self.published, &self.subscription)?;
        leftovers.check_accepted(&self.options.leave_behind)
    }

    /// After an error or a signal. It closes the connections.
    pub fn abandon(self) -> Abandoned {
        let Self { source, target, claim, is_resumed, may_have_finished, .. } = self;
        Abandoned {
            source_pid: source.backend_pid(),
            target_pid: target.backend_pid(),
            claim,
            is_resumed,
            may_have_finished,
        }
    }
}

/// A fence on the wrong database would stop another application.
fn check_is_followed(saved: &SubscriptionRow, source: &mut Connection) -> Result<()> {
    let system_id = Identity::system_id_of(source)?;
    let has_slot =
        SourceInfo::read(source, &saved.slot)?.slot.is_some_and(|slot| slot.is_in_this_database);
    match &saved.origin {
        Origin::Follows(followed) if has_slot && followed.system_id == system_id => Ok(()),
        _ => Err(Error::stop(
            format!("the target does not follow this source by slot {}", saved.slot),
            "run pgmi status, which says whether the slot is gone or the source is another server",
        )),
    }
}

/// What the pause has moved.
pub struct Drained {
    /// The target has all that the source committed before this.
    pub lsn: Lsn,
    pub sequences: usize,
    pub written: unstreamed::Written,
}
