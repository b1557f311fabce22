//! What a cutover proves and sets up while the application still writes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use humantime::format_duration;
use pgmi_wire::Lsn;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pause::open_target;
use super::{Rival, claim, connect_to_source, lock, reverse};
use crate::model::error::{Error, Result};
use crate::model::fingerprint::{Fingerprint, Partition};
use crate::model::interrupt::TICK;
use crate::model::oid::SourceOid;
use crate::model::options::{LeftBehind, SubscriptionOptions};
use crate::model::sql::{self, TableName};
use crate::model::table::{Contents, TableRecord, TableState};
use crate::pg::{Connection, Endpoints, bind};
use crate::schema::sequences;
use crate::source::fence::{Claim, Fence, Others, Writers};
use crate::source::leftovers::{Leftover, Leftovers};
use crate::source::{self, Identity, PublishedTables, SourceInfo, SourceTable};
use crate::store::cutover::{self, Phase};
use crate::store::pause::{self, Pause};
use crate::store::{Origin, Subscription, notes, schema};
use crate::supervisor::stand_in::Client;
use crate::tablesync::compare::Waiter;
use crate::telemetry::failpoint::crash_point;

/// Before writes are blocked: how long it waits for an open transaction, or for a target that makes no progress.
const MAX_WAIT: Duration = Duration::from_secs(30);
/// The fence goes up once a drain takes no longer than this, or after that many drains.
const SHORT_DRAIN: Duration = Duration::from_millis(200);
const MAX_DRAINS: usize = 10;
const MAX_NAMED: usize = 10;

pub struct Options {
    pub is_fenced: bool,
    pub is_dry_run: bool,
    pub reverse: bool,
    pub max_pause: Duration,
    pub leave_behind: Vec<LeftBehind>,
}

/// One attempt.
pub struct Cutover {
    pub(super) endpoints: Endpoints,
    pub(super) options: Options,
    pub(super) subscription: SubscriptionOptions,
    pub(super) source: Connection,
    /// It holds the cutover's lock.
    pub(super) target: Connection,
    pub(super) fence: Fence,
    /// From just before the fence goes up.
    pub(super) claim: Option<Claim>,
    /// With no fence, the point after which the user has promised that nothing changes.
    pub quiet_since: Option<Lsn>,
    /// Tables that are not published, and must stay empty.
    empty_tables: Vec<SourceOid>,
    pub(super) sequences: sequences::Copier,
    pub published: Arc<PublishedTables>,
    /// The tables on which a statement can change published rows.
    pub(super) reach: Vec<SourceOid>,
    /// A cutover that was killed has done the slow work, and left writes blocked.
    pub is_resumed: bool,
    /// Once this is set, only the target knows whether the fence may be lifted.
    pub(super) may_have_finished: bool,
}

impl Cutover {
    /// Takes the cutover's lock. It changes nothing.
    pub fn begin(client: &mut Client, options: Options) -> Result<Self> {
        let endpoints = client.endpoints.clone();
        client.max_wait = Some(MAX_WAIT);
        let (mut target, mut source) =
            (lock(&endpoints, Rival::Stays)?, connect_to_source(&endpoints)?);
        let saved = Subscription::require(&mut target, &endpoints.slot)?;
        saved.check_may_run()?;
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
        reverse::publish_new_tables(&endpoints, &saved.options, &mut source, &mut target)?;
        let published = Arc::new(client.published(&mut source)?);
        Ok(Self {
            sequences: sequences::Copier::new(&saved.options, options.is_dry_run),
            subscription: saved.options,
            endpoints,
            options,
            source,
            target,
            fence,
            claim: None,
            quiet_since: None,
            empty_tables: Vec::new(),
            published,
            reach: Vec::new(),
            is_resumed,
            may_have_finished: false,
        })
    }

    /// Fails if data would stay behind that the user has not named. Returns what stays.
    pub fn check_leftovers(&mut self) -> Result<Vec<Leftover>> {
        let found = Leftovers::find(&mut self.source, &self.published, &self.subscription)?;
        let unaccepted =
            found.empty_tables.iter().filter(|(_, kind)| !self.options.leave_behind.contains(kind));
        self.empty_tables = unaccepted.map(|&(oid, _)| oid).collect();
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
        reverse::check(&self.endpoints, (&self.published, &self.subscription), servers)
    }

    /// A table with no trigger relies on the read-only default, which only new sessions get.
    fn check_fence_holds(&mut self) -> Result<()> {
        let oids: Vec<SourceOid> = self
            .published
            .tables
            .iter()
            .flat_map(|table| table.fingerprint.oids())
            .chain(self.empty_tables.iter().copied())
            .collect();
        self.reach = Fence::reach(&mut self.source, &oids)?;
        if !self.options.is_fenced {
            return Ok(());
        }
        let others = Others::read(&mut self.source)?;
        self.check_may_last(&others)
    }

    /// The names of the tables that the role may not give a trigger, and the fix.
    fn unguarded(&mut self) -> Result<Option<(String, String)>> {
        let unguarded = self.fence.unguarded(&mut self.source, &self.reach)?;
        let names: Vec<&String> =
            unguarded.iter().filter(|table| !table.may_guard).map(|table| &table.name).collect();
        let fix = format!(
            "on the source, run: GRANT TRIGGER ON {} TO {};",
            sql::list(&names),
            self.source.user()
        );
        let more = if names.len() > MAX_NAMED { " and others" } else { "" };
        Ok((!names.is_empty()).then(|| (sql::list(names.iter().take(MAX_NAMED)) + more, fix)))
    }

    /// Fails if a session that cannot be ended could go on writing.
    pub(super) fn check_may_last(&mut self, others: &Others) -> Result<()> {
        let (roles, user) = (sql::list(others.lasting_roles()), self.source.user());
        if roles.is_empty() {
            return Ok(());
        }
        let Some((tables, fix)) = self.unguarded()? else { return Ok(()) };
        Err(Error::stop(
            format!(
                "role {user} may neither end the sessions of {roles} on the source, nor put a trigger on {tables}, so the fence would not stop them"
            ),
            format!(
                "{fix}\n  or close those sessions; or, unless they are a superuser's: GRANT pg_signal_backend TO {user};"
            ),
        ))
    }

    /// Reads the published tables again. Returns those whose rows the stream may have missed: since the last
    /// reading, or at any time if they were not compared after it.
    pub fn relist(
        &mut self,
        client: &mut Client,
        were_compared: bool,
    ) -> Result<FxHashSet<TableName>> {
        let now = Arc::new(client.published(&mut self.source)?);
        let before = std::mem::replace(&mut self.published, now);
        self.check_fence_holds()?;
        client.drain(&mut self.source)?;
        let (records, before) = (client.tables()?, before.by_oid());
        let recorded: FxHashMap<SourceOid, &TableRecord> =
            records.iter().map(|record| (record.oid(), record)).collect();
        let notes = notes::load(&mut self.target, &self.endpoints.slot)?;
        let is_doubtful = |table: &&Arc<SourceTable>| match were_compared {
            true => before
                .get(&table.oid())
                .is_some_and(|before| may_hide_rows(&table.fingerprint, &before.fingerprint)),
            false => recorded.get(&table.oid()).is_some_and(|record| {
                !matches!(record.state, TableState::Streaming { contents: Contents::InStep, .. })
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

    /// Sets up all that the pause needs, and waits until the target is close behind the source. `differences` are
    /// those between the schemas, as the way back will see them.
    pub fn prepare(&mut self, client: &mut Client, differences: BTreeSet<String>) -> Result<()> {
        self.try_finishing()?;
        if self.options.is_fenced {
            self.check_other_writers()?;
        }
        self.wait_for_prepared()?;
        if self.options.is_fenced && !self.options.is_dry_run {
            self.set_up(differences)?;
        }
        self.sequences.copy(&mut self.source, &mut self.target)?;
        crash_point("cutover-prepared");
        self.catch_up(client)
    }

    fn set_up(&mut self, differences: BTreeSet<String>) -> Result<()> {
        let slot = &self.endpoints.slot;
        if !self.is_resumed {
            cutover::set(&mut self.target, slot, Some(Phase::Preparing))?;
        }
        crash_point("cutover-preparing");
        self.claim = Some(claim(slot, &mut self.source, &mut self.target)?);
        reverse::remove(&self.endpoints, &mut self.source, &mut self.target)?;
        if self.options.reverse {
            let (forward, servers) =
                ((&*self.published, &self.subscription), (&mut self.source, &mut self.target));
            reverse::prepare(&self.endpoints, forward, servers, differences, MAX_WAIT)?;
        }
        // A table that is busy now gets its trigger once its writers have been ended.
        self.fence.guard(&mut self.source, &self.reach).map(drop)
    }

    /// Tries the statements of the last transaction, and rolls them back.
    pub(super) fn try_finishing(&mut self) -> Result<()> {
        let mut target = self.target.begin()?;
        target.execute(bind!(
            "SELECT set_config('lock_timeout', $1, true)",
            self.options.max_pause.as_millis().to_string()
        ))?;
        open_target(&mut target, &self.endpoints.slot).map(drop)
    }

    fn check_other_writers(&mut self) -> Result<()> {
        if let Some((tables, fix)) = self.unguarded()? {
            let what = format!(
                "the fence has no trigger on {tables}, so a new session can write there by BEGIN READ WRITE"
            );
            log::warn!("{}", Error::stop(what, fix));
        }
        let subscriptions: Vec<String> = self.source.column(bind!(
            "SELECT format('ALTER SUBSCRIPTION %I DISABLE;', subname) FROM pg_subscription s WHERE subenabled \
             AND EXISTS (SELECT FROM pg_subscription_rel WHERE srsubid = s.oid AND srrelid IN (SELECT unnest($1::oid[])))",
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
    fn wait_for_prepared(&mut self) -> Result<()> {
        let (mut prepared, began) =
            (Writers::read(&mut self.source, &self.reach)?.only_prepared(), Instant::now());
        while let Some(left) = prepared.any_left(&mut self.source)? {
            if began.elapsed() > self.options.max_pause {
                return Err(Error::stop(
                    format!(
                        "{left} has written to a published table, and could commit after the cutover"
                    ),
                    "end it on the source with COMMIT PREPARED or ROLLBACK PREPARED",
                ));
            }
            self.endpoints.interrupt().sleep(TICK)?;
        }
        Ok(())
    }

    fn catch_up(&mut self, client: &mut Client) -> Result<()> {
        let (slot, target) = (&self.endpoints.slot, &mut self.target);
        pause::request(target, slot, Pause::NEVER)?;
        let mut took = Duration::ZERO;
        for _ in 0..MAX_DRAINS {
            let (began, mark) = (Instant::now(), source::mark(&mut self.source)?);
            client.wait_until("catch up", &mut || {
                Ok(Subscription::require(target, slot)?.applied_lsn >= mark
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
}

/// Whether the table has changed in a way of which the stream may not carry all rows.
pub(super) fn may_hide_rows(now: &Fingerprint, before: &Fingerprint) -> bool {
    let is_as_before = |partition: &Partition| before.partitions.contains(partition);
    let is_new_and_empty = |partition: &Partition| {
        partition.began_empty && !before.oids().any(|oid| oid == partition.oid)
    };
    now.may_be_rewritten_since(before)
        || !now.has_terms_of(before)
        || !now.has_columns_of(before)
        || !now
            .partitions
            .iter()
            .all(|partition| is_as_before(partition) || is_new_and_empty(partition))
        || !before.oids().all(|oid| now.oids().any(|own| own == oid))
}

/// A fence on the wrong database would stop another application.
fn check_is_followed(saved: &Subscription, source: &mut Connection) -> Result<()> {
    let system_id = Identity::system_id_of(source)?;
    let has_slot =
        SourceInfo::read(source, &saved.slot)?.slot.is_some_and(|slot| slot.is_in_this_database);
    match &saved.origin {
        Origin::Follows(followed) if has_slot && followed.system_id == system_id => Ok(()),
        _ => Err(Error::stop(
            format!("the target does not follow this source by slot {}", saved.slot),
            "check --source; pgmi status and pgmi run say more",
        )),
    }
}
