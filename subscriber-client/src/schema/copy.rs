//! `--copy-schema`: plans what the target lacks, stores the plan there, and runs what comes before the rows.
//!
//! Each step is removed from the state in the transaction that runs it, so a copy can stop anywhere. A
//! later plan takes over the steps that still wait.

use std::collections::BTreeSet;

use pgmi_core::model::ddl::{SchemaObject, Script, Stage};
use pgmi_core::model::error::{Error, Result, Warning};
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::sql::{self, pretty};
use pgmi_core::tables::TableRecord;
use pgmi_wire::Lsn;
use rustc_hash::FxHashMap;

use super::compare::{self, CopyStage, Subject};
use super::plan::{PlanFacts, Planned, plan};
use super::steps::{SchemaStep, StepMaker};
use super::{catalog, code, dump, execute, left_out};
use crate::pg::default_privileges::Exchange;
use crate::pg::{Begin, Connection, Server};
use crate::source::{self, DdlCounter, Snapshot};
use crate::store::deferred::{self, Deferred};
use crate::store::{SubscriptionRow, TargetSession};

pub struct SchemaCopy<'a> {
    pub source: &'a Server,
    pub slot: &'a str,
    pub options: SchemaOptions,
    pub exclusions: &'a Exclusions,
    pub records: &'a [TableRecord],
    /// The slot's own, if it has just been made.
    pub snapshot: Option<&'a Snapshot>,
    /// Under `--ddl`, the dump must show exactly the DDL before the position that `run` returns. So it
    /// fails if there has been any since this.
    pub ddl_counter: Option<DdlCounter>,
}

pub struct SchemaPlan {
    pub(super) steps: Vec<Planned>,
    /// The ids of the waiting scripts that it takes over.
    replaced: Vec<i64>,
    pub warnings: Vec<Warning>,
}

impl SchemaCopy<'_> {
    /// Returns a position by which the source had every row that the new constraints allow.
    pub fn run(&self, session: &TargetSession) -> Result<Lsn> {
        let mut catalog = self.source.connect()?;
        let mut target = session.connect()?;
        let plan = self.plan(&mut catalog, &mut target)?;
        let lsn = self
            .snapshot
            .map_or_else(|| source::mark(&mut catalog), |snapshot| Ok(snapshot.lsn))?;
        if self.ddl_counter.is_some() && DdlCounter::read(&mut catalog)? != self.ddl_counter {
            return Err(Error::concurrent_ddl(
                "DDL ran on the source while its schema was read".into(),
            ));
        }
        plan.warnings
            .iter()
            .for_each(|warning| log::warn!("{}\n  fix: {}", warning.what, warning.fix));
        let count = plan
            .steps
            .iter()
            .filter(|step| step.script.object.as_ref().is_some_and(|o| o.address.is_some()))
            .count();
        if count > 0 {
            log::info!("creating the {count} schema objects that the target lacks");
        }
        let scripts: Vec<(Stage, &Script)> =
            plan.steps.iter().map(|step| (step.stage, &step.script)).collect();
        let mut transaction = target.begin()?;
        deferred::remove(&mut transaction, self.slot, &plan.replaced)?;
        deferred::add(&mut transaction, self.slot, &scripts)?;
        SubscriptionRow::set_schema_lsn(&mut transaction, self.slot, lsn)?;
        transaction.commit()?;
        // Each table's scripts are looked up on their own, which a scan would make quadratic.
        target.execute("ANALYZE (SKIP_LOCKED) pgmi.deferred_ddl (slot, id, source_oid)")?;
        execute::run(&mut target, self.slot, Stage::BeforeRows).map(|_| lsn)
    }

    /// It changes nothing. With a snapshot, `catalog` is left inside it.
    pub fn plan(&self, catalog: &mut Connection, target: &mut Connection) -> Result<SchemaPlan> {
        code::check_tables(self.records, self.options, catalog, target)?;
        let unreadable = left_out::arguments(self.exclusions, catalog)?;
        let mut entries = dump::dump(self.source, catalog, self.snapshot, &unreadable)?;
        left_out::remove(&mut entries, self.exclusions, catalog)?;
        code::check_constants(&entries, catalog, target)?;
        let catalogs: BTreeSet<u32> =
            entries.iter().filter_map(|entry| Some(entry.address?.0)).collect();
        self.snapshot.iter().try_for_each(|snapshot| snapshot.import(catalog))?;
        let saved = SubscriptionRow::load(target, self.slot)?;
        // A script that a copy runs meanwhile is then seen here, or its object is.
        let waiting =
            if saved.is_some() { deferred::of_schema(target, self.slot)? } else { Vec::new() };
        let present = catalog::objects(target, &catalogs)?.into_values();
        let published = || self.records.iter().filter(|record| record.is_published);
        let mut facts = PlanFacts {
            source: catalog::objects(catalog, &catalogs)?,
            present: present
                .filter_map(|object| Some((object.catalog, object.identity?)))
                .collect(),
            pending: FxHashMap::default(),
            published_with: published()
                .flat_map(|record| record.source.oids().map(|oid| (oid, record.oid())))
                .collect(),
            being_copied: published()
                .filter(|record| record.is_syncing())
                .map(TableRecord::oid)
                .collect(),
            is_first: saved.is_none_or(|saved| saved.schema_lsn.is_none()),
        };
        let maker = StepMaker {
            options: self.options,
            user: &target.query("SELECT current_user")?.get::<String>(0)?,
            tablespaces: &catalog::usable_tablespaces(target)?,
            objects: &facts.source,
            checks: &catalog::reading_checks(catalog)?,
            default_privileges: &if self.options.no_acl {
                Exchange::default()
            } else {
                Exchange::read(None, &[], target)?
            },
        };
        let (steps, tablespaces) = maker.make(&entries);
        drop(entries);
        let left_to_copy =
            |row: &Deferred| row.table.filter(|table| facts.being_copied.contains(table));
        let replaced =
            waiting.iter().filter(|row| left_to_copy(row).is_none()).map(|row| row.id).collect();
        facts.pending = pending_objects(&waiting, &steps, left_to_copy);
        let (mut planned, mut warnings) =
            if facts.is_first { self.database_steps(catalog, target)? } else { Default::default() };
        planned.extend(plan(&steps, &facts));
        // Creating an object may need what is taken from everyone here.
        planned.sort_by_key(|step| {
            step.script.sql.starts_with("REVOKE") && step.is_any_of(&[SchemaObject::DATABASE])
        });
        planned.sort_by_key(|step| step.stage);
        warnings.extend((!planned.is_empty() && !tablespaces.is_empty()).then(|| Warning {
            what: format!(
                "the target has no tablespace {} that this role may use, so objects go to the database's default",
                sql::list(tablespaces.iter().map(|name| pretty(name)))
            ),
            fix: "unless that is meant, create it on the target, and grant CREATE on it".into(),
        }));
        if facts.is_first
            && !catalog.capabilities().restricts_path_in_maintenance
            && target.capabilities().restricts_path_in_maintenance
        {
            let functions: Vec<String> =
                catalog.column(catalog.spell(include_str!("path_dependent_functions.sql")))?;
            warnings.extend((!functions.is_empty()).then(|| Warning {
                what: format!(
                    "from PostgreSQL 17 on, indexes and materialized views are built with no user's schema on the \
                     search_path, and these functions of theirs seem to need one: {}",
                    sql::list(&functions)
                ),
                fix: "on the source, give each a path of its own: ALTER FUNCTION ... SET search_path = ...".into(),
            }));
        }
        Ok(SchemaPlan { steps: planned, replaced, warnings })
    }

    /// The settings, grants and comment of the database, and the owner and grants of schema public. They take nothing
    /// from the target but what it gives to everyone. They give everyone more only if nobody has chosen the target's grants.
    fn database_steps(
        &self,
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<(Vec<Planned>, Vec<Warning>)> {
        let mut steps = Vec::new();
        let mut warnings = Vec::new();
        let untouched: Vec<String> = target.column(
            "SELECT 'the grants on the database to PUBLIC' FROM pg_database WHERE datname = current_database() AND datacl IS NULL \
             UNION ALL SELECT 'the grants on schema public to PUBLIC' FROM pg_namespace n JOIN pg_init_privs \
             ON (classoid, objoid) = (n.tableoid, n.oid) WHERE nspname = 'public' AND nspacl = initprivs",
        )?;
        for difference in compare::differences(Subject::Database, self.options, source, target)? {
            let carry = match difference.carry {
                CopyStage::ToAll { whole, .. } if untouched.contains(&difference.object) => {
                    CopyStage::First(whole)
                }
                CopyStage::ToAll { narrowing, is_wider, .. } => {
                    steps.extend(
                        narrowing
                            .map(|sql| database_step(&difference.object, Stage::BeforeRows, sql)),
                    );
                    if is_wider { CopyStage::LeftToUser } else { CopyStage::Nothing }
                }
                carry => carry,
            };
            let (stage, sql) = match carry {
                CopyStage::First(sql) => (Stage::BeforeRows, sql),
                CopyStage::Last(sql) => (Stage::CaughtUp, sql),
                CopyStage::Nothing | CopyStage::ToAll { .. } | CopyStage::AtCutover => continue,
                CopyStage::LeftToUser => {
                    warnings.push(Warning {
                        what: format!("{} stays behind", difference.object),
                        fix: format!(
                            "if it should move, after the cutover run on the target: {}",
                            difference.statements
                        ),
                    });
                    continue;
                }
            };
            steps.push(database_step(&difference.object, stage, sql));
        }
        Ok((steps, warnings))
    }
}

fn database_step(name: &str, stage: Stage, sql: String) -> Planned {
    let object = SchemaObject {
        kind: SchemaObject::DATABASE.into(),
        name: name.to_owned(),
        ..SchemaObject::default()
    };
    let script = Script { sql, object: Some(object), is_optional: true };
    Planned { id: 0, dependencies: Vec::new(), stage, script, existing_table: None }
}

/// The steps that wait, each with its table if that table's copy may be running it now. A waiting script need not have
/// recorded more of its object than the name.
fn pending_objects(
    waiting: &[Deferred],
    steps: &[SchemaStep],
    left_to_copy: impl Fn(&Deferred) -> Option<SourceOid>,
) -> FxHashMap<SchemaObject, Option<SourceOid>> {
    let mut pending: FxHashMap<SchemaObject, Option<SourceOid>> = waiting
        .iter()
        .filter_map(|row| Some((row.script.object.clone()?, left_to_copy(row))))
        .collect();
    for SchemaStep { object, .. } in steps {
        let name_alone = SchemaObject {
            kind: object.kind.clone(),
            schema: object.schema.clone(),
            name: object.name.clone(),
            ..SchemaObject::default()
        };
        if let Some(&table) = pending.get(&name_alone) {
            pending.insert(object.clone(), table);
        }
    }
    pending
}
