//! Verifying the published tables: which are compared at which point, and what is repaired in between.

use std::sync::Arc;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use pgmi_core::model::error::{Error, ErrorKind, Result, SqlState};
use pgmi_core::model::gap::Gap;
use pgmi_core::model::oid::{SourceOid, TargetOid};
use pgmi_core::model::sql::TableName;
use pgmi_core::tables::{CopyMethod, RowFacts, may_replace};
use pgmi_wire::Lsn;
use rustc_hash::{FxHashMap, FxHashSet};

use super::handle::{SubscriptionHandle, covers};
use crate::pg::{Begin, Every};
use crate::source::{PublishedTables, RowFilters, SourceTable};
use crate::store::{notes, tables};
use crate::target::Catalog;
use crate::verify::{
    self, ComparedPair, ComparisonPlan, ComparisonStep, ConsistentPoint, Counts, Depth, Repair,
    TableResult, Unequal, WrongKind, WrongRows, is_repaired_in_parts,
};

/// Of each kind, in each table.
pub const MAX_KEYS_SHOWN: usize = 20;
/// For making a point, and for a table that keeps changing.
const ATTEMPTS: u32 = 5;
/// A comparison names only so many rows, so a table may need several repairs.
const MAX_REPAIRS: u32 = 12;
/// Below this, a copy in place takes less time than those.
const MIN_SHARE: f64 = 0.1;
/// The repairs of several tables share their pauses, until this many rows wait.
const ROWS_PER_REPAIR: usize = 10_000;
const BETWEEN_LINES: Duration = Duration::from_secs(5);

pub struct VerifyRequest {
    /// `None` is all.
    pub tables: Option<FxHashSet<TableName>>,
    pub repairs: bool,
    pub jobs: usize,
}

pub enum TableOutcome {
    Equal {
        rows: u64,
    },
    /// It is equal now.
    Repaired {
        rows: u64,
        was: Named,
    },
    Unequal {
        source_rows: u64,
        target_rows: u64,
        named: Option<Named>,
    },
    /// In a way that no comparison of rows is needed for.
    Different(String),
    /// Its rows are in this table of the target.
    Renamed(TableName),
    /// It was truncated, altered or locked at each attempt.
    KeptChanging,
    NotComparable(String),
}

/// The wrong rows of a table, for people.
#[derive(Clone)]
pub struct Named {
    pub counts: Counts,
    /// Whether there are more than were counted.
    pub is_partial: bool,
    pub columns: Vec<String>,
    pub keys: Vec<(WrongKind, Vec<Option<String>>)>,
}

impl Named {
    fn of(wrong: &WrongRows, table: &SourceTable) -> Result<Self> {
        let mut keys = Vec::new();
        for rows in wrong.rows.chunk_by(|a, b| a.kind == b.kind).rev() {
            let first = keys.len();
            for row in rows.iter().take(MAX_KEYS_SHOWN) {
                keys.push((row.kind, row.key_values()?));
            }
            // By length first, which puts numbers in their order.
            keys[first..].sort_by_key(|(_, values)| {
                values
                    .iter()
                    .flatten()
                    .map(|value| (value.len(), value.clone()))
                    .collect::<Vec<_>>()
            });
        }
        let columns = wrong.key.iter().map(|&at| table.columns[at].name.clone()).collect();
        Ok(Self { counts: wrong.counts, is_partial: wrong.share < 1.0, columns, keys })
    }
}

/// What has happened to a table that has to be compared again.
#[derive(Default)]
struct RepairHistory {
    changes: u32,
    repairs: u32,
    /// Repairs after which no fewer rows were wrong.
    setbacks: u32,
    first: Option<Named>,
    last_estimate: Option<f64>,
    failure: Option<Error>,
    /// The rows of the last repair needed several transactions, or were not all the wrong ones.
    was_in_parts: bool,
    was_copied: bool,
}

/// How a table's wrong rows are put right.
enum RepairMethod {
    Rows,
    /// One transaction replaces all of them, however many there are and whatever unique values they hold.
    CopyInPlace,
}

struct Verification<'a> {
    client: &'a mut SubscriptionHandle,
    request: &'a VerifyRequest,
    report: &'a mut dyn FnMut(&TableName, TableOutcome),
    again: FxHashMap<TableName, RepairHistory>,
}

/// Reports each table once. Returns the last point at which any was compared.
pub fn verify(
    client: &mut SubscriptionHandle,
    request: &VerifyRequest,
    report: &mut dyn FnMut(&TableName, TableOutcome),
) -> Result<Lsn> {
    let mut verification = Verification { client, request, report, again: FxHashMap::default() };
    let mut wanted = request.tables.clone();
    loop {
        let lsn = verification
            .compare(&|name| wanted.as_ref().is_none_or(|wanted| wanted.contains(name)))?;
        if verification.again.is_empty() {
            return Ok(lsn);
        }
        wanted = Some(verification.again.keys().cloned().collect());
    }
}

impl Verification<'_> {
    /// Compares the wanted tables at a new point.
    fn compare(&mut self, is_wanted: &dyn Fn(&TableName) -> bool) -> Result<Lsn> {
        let (mut point, published) = self.make_point(is_wanted)?;
        let lsn = point.lsn;
        let mut histories = std::mem::take(&mut self.again);
        let pairs = self.pairs(&mut point, &published)?;
        let targets: Vec<TargetOid> = pairs.iter().map(|pair| pair.copy.oid).collect();
        let shared = tables::shared(&mut point.target, &self.client.endpoints().slot, &targets)?;
        let counts = point.row_counts(&targets, &self.client.endpoints().slot)?;
        let notes = notes::load(&mut point.target, &self.client.endpoints().slot)?;
        let mut settled = Vec::new();
        let max_keys = if self.request.repairs { usize::MAX } else { MAX_KEYS_SHOWN };
        let plan = ComparisonPlan {
            pairs: &pairs,
            jobs: self.request.jobs,
            depth: Depth::Rows { max_keys },
        };
        let mut progress = Progress::new(self.client, pairs.len());
        let mut repairs = Vec::new();
        verify::compare_all(point, &self.client.endpoints().clone(), &plan, |step| {
            progress.show(&step);
            let Some((at, finding)) = step.finding else { return Ok(()) };
            let pair = &pairs[at];
            let history = histories.remove(&pairs[at].table.name).unwrap_or_default();
            if let TableResult::Equal { rows } = finding {
                let slot = &self.client.endpoints().slot;
                let oid = pair.table.oid();
                settled.extend(counts.settle(pair.copy.oid, rows));
                settled.extend(notes.get(&oid).map(|note| notes::removal(slot, oid, note)));
            }
            let wrong = self.take(pair, finding, history, shared.contains(&pair.copy.oid))?;
            repairs.extend(wrong.map(|wrong| Repair { pair, wrong, failure: None }));
            if repairs.iter().map(|repair| repair.wrong.rows.len()).sum::<usize>()
                >= ROWS_PER_REPAIR
            {
                self.repair(std::mem::take(&mut repairs))?;
            }
            Ok(())
        })?;
        // Each commits on its own, so that none holds a row that apply needs while it waits for another.
        let alone =
            settled.into_iter().flat_map(|statement| ["BEGIN".into(), statement, "COMMIT".into()]);
        self.client.target().run_all(alone)?;
        self.repair(repairs).map(|()| lsn)
    }

    /// A point at which none of the tables waits for a copy, and those that are published at it.
    fn make_point(
        &mut self,
        is_wanted: &dyn Fn(&TableName) -> bool,
    ) -> Result<(ConsistentPoint, PublishedTables)> {
        let endpoints = self.client.endpoints().clone();
        for attempt in 1..=ATTEMPTS {
            self.client.drain_tables(&mut endpoints.source.connect()?, is_wanted)?;
            let mut point = match ConsistentPoint::make(&endpoints, self.client) {
                Ok(Some(point)) => point,
                Ok(None) => continue,
                // The target ends the pause of a process that was suspended.
                Err(error) if error.kind() == ErrorKind::Transient && attempt < ATTEMPTS => {
                    log::info!("{error}; trying again");
                    continue;
                }
                Err(error) => return Err(error),
            };
            let mut published = self.client.published(&mut point.source)?;
            published.tables.retain(|table| is_wanted(&table.name));
            if covers(&point.records, &published, point.lsn) {
                return Ok((point, published));
            }
        }
        Err(Error::stop(
            "the published tables kept changing",
            "run the command again once DDL has stopped",
        ))
    }

    /// Reports the tables whose rows cannot be compared, and returns the others.
    fn pairs(
        &mut self,
        point: &mut ConsistentPoint,
        published: &PublishedTables,
    ) -> Result<Vec<ComparedPair>> {
        let mut catalog = Catalog::new(point.source.capabilities());
        let map = &self.client.saved().options.map;
        // The application will look for a table by its name, so that is the one to compare.
        let named = catalog.find_named(
            &mut point.target,
            published.tables.iter().map(|table| &table.name),
            map,
        )?;
        let recorded: FxHashMap<SourceOid, TargetOid> = point
            .records
            .iter()
            .filter_map(|record| Some((record.oid(), record.target?)))
            .collect();
        let own_of = |table: &SourceTable| recorded.get(&table.oid()).copied();
        let tables: Vec<&SourceTable> = published.tables.iter().map(Arc::as_ref).collect();
        catalog.load(&mut point.target, tables.iter().filter_map(|table| own_of(table)))?;
        let filters = RowFilters::read(&tables, &mut point.source)?;
        let mut pairs = Vec::new();
        for table in &published.tables {
            let outcome =
                match (own_of(table).and_then(|oid| catalog.get(oid)), named.get(&table.name)) {
                    (Some(own), _) if own.name != *map.apply(&table.name) => {
                        TableOutcome::Renamed(own.name.clone())
                    }
                    _ if !table.fingerprint.publishes_all_actions() => TableOutcome::NotComparable(
                        "its publications leave out some kinds of change".into(),
                    ),
                    (_, None) => TableOutcome::Different("the target has no such table".into()),
                    (_, Some(copy)) => {
                        match ComparedPair::new((table, copy), (&published.types, &filters), point)?
                        {
                            Ok(pair) => {
                                pairs.push(pair);
                                continue;
                            }
                            Err(how) => TableOutcome::Different(how),
                        }
                    }
                };
            (self.report)(&table.name, outcome);
        }
        Ok(pairs)
    }

    /// Reports the table, or keeps it for the next point. Returns the rows to repair before that.
    fn take(
        &mut self,
        pair: &ComparedPair,
        finding: TableResult,
        mut history: RepairHistory,
        is_shared: bool,
    ) -> Result<Option<WrongRows>> {
        let name = &pair.table.name;
        let outcome = match finding {
            TableResult::Failed(error) => {
                return Err(error.context(format!("cannot compare {name}")));
            }
            TableResult::Equal { rows } => match history.first {
                Some(was) => TableOutcome::Repaired { rows, was },
                None => TableOutcome::Equal { rows },
            },
            TableResult::Changed if history.changes + 1 == ATTEMPTS => TableOutcome::KeptChanging,
            TableResult::Changed => {
                log::info!(
                    "{name} was truncated, altered or locked meanwhile, so it is compared again"
                );
                history.changes += 1;
                self.again.insert(name.clone(), history);
                return Ok(None);
            }
            TableResult::Unequal(Unequal { source_rows, target_rows, wrong }) => {
                let wrong = wrong.and_then(|wrong| {
                    wrong
                        .inspect_err(|error| {
                            log::warn!("cannot find the rows of {name} that differ: {error}")
                        })
                        .ok()
                });
                let named =
                    wrong.as_ref().map(|wrong| Named::of(wrong, &pair.table)).transpose()?;
                if let Some(wrong) = wrong.filter(|_| self.request.repairs) {
                    match history.note_repair(&wrong, is_shared) {
                        Ok(remedy) => {
                            history.first = history.first.or(named);
                            self.again.insert(name.clone(), history);
                            if let RepairMethod::Rows = remedy {
                                return Ok(Some(wrong));
                            }
                            log::info!("repairing {name} by a copy in place");
                            let slot = self.client.endpoints().slot.clone();
                            let mut target = self.client.target().begin()?;
                            tables::request_copies(
                                &mut target,
                                &slot,
                                &[pair.table.oid()],
                                CopyMethod::InPlace(Gap::RepairRequested),
                            )?;
                            target.commit()?;
                            return Ok(None);
                        }
                        Err(why) => log::warn!("cannot repair {name}: {why}"),
                    }
                }
                TableOutcome::Unequal { source_rows, target_rows, named }
            }
        };
        (self.report)(name, outcome);
        Ok(None)
    }

    fn repair(&mut self, mut repairs: Vec<Repair>) -> Result<()> {
        for Repair { pair, wrong, .. } in &repairs {
            log::info!("repairing {} row(s) of {}", wrong.rows.len(), pair.table.name);
        }
        verify::repair(&self.client.endpoints().clone(), self.client, &mut repairs)?;
        for Repair { pair, failure, .. } in repairs {
            self.again
                .entry(pair.table.name.clone())
                .and_modify(|history| history.failure = failure);
        }
        Ok(())
    }
}

impl RepairHistory {
    /// Fails with the reason if there is to be no further repair.
    fn note_repair(
        &mut self,
        wrong: &WrongRows,
        is_shared: bool,
    ) -> std::result::Result<RepairMethod, String> {
        let estimate = wrong.counts.total() as f64 / wrong.share;
        if self.last_estimate.replace(estimate).is_some_and(|last| estimate >= last) {
            self.setbacks += 1;
        }
        self.repairs += 1;
        may_replace(
            CopyMethod::InPlace(Gap::RepairRequested),
            &RowFacts { is_shared, ..RowFacts::default() },
        )
        .map_err(|refusal| refusal.to_string())?;
        let was_in_parts = std::mem::replace(&mut self.was_in_parts, is_repaired_in_parts(wrong));
        let needs_one_transaction = self.failure.as_ref().is_some_and(|error| {
            !error.is_fatal()
                || was_in_parts
                    && error.is_any_of(&[SqlState::UNIQUE_VIOLATION, SqlState::EXCLUSION_VIOLATION])
        });
        if (wrong.share < MIN_SHARE || needs_one_transaction)
            && !std::mem::replace(&mut self.was_copied, true)
        {
            self.failure = None;
            return Ok(RepairMethod::CopyInPlace);
        }
        match self.failure.take() {
_ if self.setbacks < 2 && self.repairs <= MAX_REPAIRS => Ok(RepairMethod::Rows),
            Some(error) => Err(error.to_string()),
            None => Err("it still differs after several repairs, so a trigger or another writer may be changing it".into()),
        }
    }
}

/// A bar on a terminal, and a log line now and then elsewhere.
struct Progress {
    bar: ProgressBar,
    lines: Every,
    done: usize,
    tables: usize,
}

impl Progress {
    fn new(client: &SubscriptionHandle, tables: usize) -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {elapsed}  {wide_msg}");
        let style = style.unwrap_or(ProgressStyle::default_bar()).progress_chars("=> ");
        let bar = ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar: client.terminal().add(bar), lines: Every::new(BETWEEN_LINES), done: 0, tables }
    }

    fn show(&mut self, step: &ComparisonStep) {
        self.done += usize::from(step.finding.is_some());
        let bytes = HumanBytes(step.bytes);
        let total = HumanBytes(step.total_bytes);
        let text =
            format!("compared {} of {} table(s), {bytes} of {total}", self.done, self.tables);
        if self.bar.is_hidden() && self.lines.is_due() {
            log::info!("{text}");
        }
        self.bar.set_length(step.total_bytes);
        self.bar.set_position(step.bytes);
        self.bar.set_message(text);
    }
}
