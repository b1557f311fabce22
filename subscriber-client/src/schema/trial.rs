//! Runs the plan of a schema copy in transactions that are rolled back, for `pgmi check`.

use std::collections::BTreeSet;

use pgmi_core::bind;
use pgmi_core::model::ddl::{SchemaObject, Stage};
use pgmi_core::model::error::{Error, Result, SqlState};
use rustc_hash::{FxHashMap, FxHashSet};

use super::copy::SchemaPlan;
use super::execute::{attempt, begin, run_script};
use super::explain::{Fix, explain, is_in_function};
use super::plan::Planned;
use crate::pg::{Connection, Transaction};

/// One transaction cannot lock thousands of objects. So a large plan is tried in slices, each with the
/// steps that it needs. A step and those take about eight locks, and other sessions need room too.
const STEPS_PER_SLICE: &str = "SELECT greatest(current_setting('max_locks_per_transaction')::int * current_setting('max_connections')::int / 24, 1)";
const NAMED_IN_BODIES: [&str; 8] = [
    "FUNCTION",
    "AGGREGATE",
    "OPERATOR",
    "TYPE",
    "DOMAIN",
    "EXTENSION",
    "COLLATION",
    "TEXT SEARCH CONFIGURATION",
];

/// A failure, and whether `run` would go on without that object.
pub struct TrialFailure {
    pub error: Error,
    pub is_optional: bool,
}

struct Trial {
    findings: Vec<TrialFailure>,
    /// One fix is given once, however many objects need it.
    fixes: FxHashSet<(Fix, bool)>,
    is_whole: bool,
    /// Whether a function or the like has failed, so that others which name it fail for no fault of theirs.
    lacks_code: bool,
    /// Steps that a slice may have failed by lacking what the body of a function names.
    doubtful: Option<Vec<usize>>,
}

/// Each transaction begins with the statements of `prelude` that can run.
/// `check_tables` is called inside each transaction, once its objects exist.
pub fn try_plan(
    plan: &SchemaPlan,
    prelude: &[String],
    target: &mut Connection,
    mut check_tables: impl FnMut(&mut Connection) -> Result<()>,
) -> Result<Vec<TrialFailure>> {
    let (steps, per_slice): (_, usize) = (&plan.steps, target.query(STEPS_PER_SLICE)?.get(0)?);
    let is_whole = steps.len() <= per_slice;
    let mut trial = Trial {
        findings: Vec::new(),
        fixes: FxHashSet::default(),
        is_whole,
        lacks_code: false,
        doubtful: (!is_whole).then(Vec::new),
    };
    let needs = needs(steps);
    let mut try_slice = |trial: &mut Trial, mut unseen: Vec<usize>| {
        unseen.extend((0..steps.len()).filter(|&at| {
            steps[at].stage == Stage::BeforeRows && steps[at].is_any_of(&[SchemaObject::DATABASE])
        }));
        let mut slice = BTreeSet::new();
        while let Some(at) = unseen.pop() {
            if slice.insert(at) {
                unseen.extend(&needs[at]);
            }
        }
        let mut target = begin(target)?;
        target.execute("SET LOCAL lock_timeout = '1s'; SET LOCAL client_min_messages = error")?;
        for statements in prelude {
            drop(attempt(&mut target, statements)?);
        }
        let mut lacking: FxHashSet<u32> = FxHashSet::default();
        for (at, step) in slice.into_iter().map(|at| (at, &steps[at])) {
            if step.dependencies.iter().any(|id| lacking.contains(id))
                || !trial.try_step(at, step, &mut target)?
            {
                lacking.insert(step.id);
                trial.lacks_code |= step.is_any_of(&NAMED_IN_BODIES);
            }
        }
        check_tables(&mut target)
    };
    for first in (0..steps.len()).step_by(per_slice) {
        try_slice(&mut trial, (first..steps.len().min(first + per_slice)).collect())?;
    }
    // No dump knows what a function's body names. These get all that it can name, which takes few locks.
    let named_in_bodies: Vec<usize> =
        (0..steps.len()).filter(|&at| steps[at].is_any_of(&NAMED_IN_BODIES)).collect();
    for doubtful in trial.doubtful.take().unwrap_or_default().chunks(per_slice) {
        try_slice(&mut trial, [doubtful, &named_in_bodies].concat())?;
    }
    Ok(trial.findings)
}

/// The indexes of the steps that each step needs: its dependencies, and its own owner and attachment.
fn needs(steps: &[Planned]) -> Vec<Vec<usize>> {
    let indexes: FxHashMap<u32, usize> =
        steps.iter().enumerate().map(|(at, step)| (step.id, at)).collect();
    let mut needs: Vec<Vec<usize>> = steps
        .iter()
        .map(|step| step.dependencies.iter().filter_map(|id| indexes.get(id).copied()).collect())
        .collect();
    for (at, step) in steps.iter().enumerate() {
        let Some(part) = step.script.object.as_ref().filter(|object| object.address.is_none())
        else {
            continue;
        };
        let is_its_object = |&other: &usize| {
            steps[other]
                .script
                .object
                .as_ref()
                .is_some_and(|object| part.name.ends_with(&object.name))
        };
        needs[at]
            .clone()
            .into_iter()
            .filter(is_its_object)
            .for_each(|object| needs[object].push(at));
    }
    needs
}

impl Trial {
    /// Returns whether its object now exists. Where the role may, it tries each fix too, so that one
    /// check finds the obstacles behind it.
    fn try_step(&mut self, at: usize, step: &Planned, target: &mut Transaction) -> Result<bool> {
        if let Some(table) = &step.existing_table {
            return self.check_owns(table, target).map(|()| false);
        }
        let mut tried = Vec::new();
        loop {
            let error = match run_script(target, &step.script) {
                Ok(Ok(())) => return Ok(true),
                Ok(Err(error)) => error,
                Err(error) if error.sqlstate() == Some(SqlState::LOCK_NOT_AVAILABLE) => {
                    return target.execute("ROLLBACK TO script").map(|_| false);
                }
                Err(error) => return Err(error),
            };
            // A slice may have only some of the partitions that make a referenced key valid.
            if !self.is_whole && error.sqlstate() == Some(SqlState::INVALID_FOREIGN_KEY) {
                return Ok(false);
            }
            if self.lacks_code && is_in_function(&error) {
                return Ok(false);
            }
            if let Some(doubtful) = self.doubtful.as_mut().filter(|_| is_in_function(&error)) {
                doubtful.push(at);
                return Ok(false);
            }
            let explained = explain(error, &step.script, target)?;
            let fix = explained.fix.clone();
            let is_optional = step.script.is_optional;
            if self.fixes.insert((fix.clone(), is_optional)) {
                self.findings.push(TrialFailure { error: explained.into_error(), is_optional });
            }
            match fix {
                // The user may pass over a warning, so what follows must not rest on its fix.
                _ if is_optional => return Ok(false),
                Fix::Run { statements, .. }
                    if !tried.contains(&statements) && attempt(target, &statements)?.is_ok() =>
                {
                    tried.push(statements);
                }
                _ => return Ok(false),
            }
        }
    }

    /// Building an index on a table that has rows would take long, and block its writers.
    fn check_owns(&mut self, table: &str, target: &mut Connection) -> Result<()> {
        let grants: Vec<String> = target.column(bind!(
            "SELECT format('GRANT %s TO %I;', relowner::regrole, current_user) FROM pg_class \
             WHERE oid = to_regclass($1) AND NOT pg_has_role(relowner, 'USAGE')",
            table
        ))?;
        for statements in grants {
            let error = Error::stop(
                format!(
                    "the target's {table} lacks an index, a constraint or the like, and role {} does not own it",
                    target.user()
                ),
                format!("on the target, run: {statements}"),
            );
            if self.fixes.insert((Fix::Run { statements, or_flag: None }, false)) {
                self.findings.push(TrialFailure { error, is_optional: false });
            }
        }
        Ok(())
    }
}
