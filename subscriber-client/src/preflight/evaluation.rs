//! The one list of checks for `check` and `run`.

use pgmi_core::model::error::{Error, ErrorKind, Result, Side};
use pgmi_core::model::options::PublicationLimit;
use pgmi_core::tables::{Notice, Rules, TableEvent, TableRegistry, Transition};

use super::continuity::{
    Continuity, check_continuity, check_slot_owner, check_system_id, lost_slot,
};
use super::facts::{CheckedSource, Facts, SourceFacts, StartRequest, TargetFacts};
use super::findings::Findings;
use super::inspection::Inspection;
use super::listed_tables::ListedTables;
use super::loops::check_no_loop;
use super::map::check_map;
use super::pairs::{self, PairScope};
use super::publication_switch::{self, PublicationSwitch};
use super::{listing, schema_trial, source_probes, target_probes};
use crate::schema::find_pg_dump;
use crate::source::standby_refusal;
use crate::store::{SubscriptionRow, check_is_primary, prepared, schema};

/// All that a run needs to begin. Nothing of it has been stored yet.
pub struct StartPlan {
    pub source: CheckedSource,
    pub target: TargetFacts,
    pub continuity: Continuity,
    /// It has the stored records, and `transition` leads from those to the ones to start with.
    pub registry: TableRegistry,
    pub transition: Transition,
    /// The publications that the stream has to go on naming for a while.
    pub former_publications: Vec<PublicationLimit>,
    pub inspection: Inspection,
    /// Whether the stream goes on from a slot that is there.
    pub has_backlog: bool,
}

/// Returns `None` only to `check`, if a server could not be read.
pub fn evaluate(
    facts: Facts,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<Option<StartPlan>> {
    let source = findings.require_as("the source takes a direct connection", facts.source)?;
    let saved = facts.target.as_ref().ok().map(|target| target.saved.as_ref());
    let source =
        source.map(|source| check_source(source, saved, request, findings)).transpose()?.flatten();
    let Some(mut target) =
        findings.require_as("the target takes a direct connection", facts.target)?
    else {
        return Ok(None);
    };
    check_target(&mut target, request, findings)?;
    let Some(mut source) = source else { return Ok(None) };

    findings.require(source.info.check_is_not(&mut target.connection))?;
    if findings.is_check() {
        target_probes::probe_both(&mut source, &mut target, request, findings)?;
    }
    target.saved.iter().try_for_each(SubscriptionRow::check_may_run)?;
    let continuity = check_position(&mut source, &target, request, findings)?;
    let mut plan = plan_tables(source, target, continuity, request, findings)?;
    check_tables(&mut plan, request, findings)?;
    Ok(Some(plan))
}

/// `saved` is `None` if the target could not be read, and otherwise has its subscription, if it has one.
fn check_source(
    facts: SourceFacts,
    saved: Option<Option<&SubscriptionRow>>,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<Option<CheckedSource>> {
    let SourceFacts { mut connection, info, published, replication, .. } = facts;
    let StartRequest { endpoints, options, is_restart, .. } = *request;
    let slot = &endpoints.slot;
    if info.takes_any_standby {
        // Patroni sets this for as long as it has no standby, so a running client waits.
        let kind = if is_restart { ErrorKind::Transient } else { ErrorKind::Fatal };
        findings.require::<()>(Err(standby_refusal(Side::Source).into_kind(kind)))?;
    }
    findings.require_as("wal_level is logical", info.check_wal_level())?;
    findings.require(info.check_can_decode(connection.capabilities(), slot))?;
    findings.require(info.check_slot_is_ours(slot, options.plugin))?;
    findings.require(info.check_not_two_phase(slot, saved.flatten().is_some()))?;
    if let Some(saved) = saved.filter(|_| !options.adopts_slot || is_restart) {
        findings.require(check_slot_owner(
            &info,
            slot,
            saved.map(|saved| saved.identity.as_str()),
        ))?;
    }
    // A check may be made while the client runs.
    if let Some(pid) = info.slot_reader().filter(|_| !findings.is_check()) {
        return Err(Error::transient(format!(
            "slot {slot} is active for process {pid} on the source"
        )));
    }
    let mut plugin = info.plugin();
    let replication = replication.and_then(|own| own.0.check_same_server(&info).map(|()| own));
    let replication = if findings.is_check() {
        let probed =
            source_probes::probe_server(&mut connection, &info, replication, request, findings)?;
        plugin = probed.plugin;
        probed.replication
    } else {
        Some(replication?)
    };
    let published = match (published, saved) {
        // A wrong source explains a missing publication better.
        (Err(error), Some(Some(saved))) => replication
            .iter()
            .try_for_each(|(_, identity)| check_system_id(saved, identity))
            .and(Err(error)),
        (published, _) => published,
    };
    let Some(published) = findings.require(published)? else { return Ok(None) };
    findings.pass(&format!("the publications exist, with {} table(s)", published.tables.len()));
    let mut source = CheckedSource { connection, info, published, replication, plugin };
    if findings.is_check() {
        source_probes::probe_tables(&mut source, options, findings);
    }
    Ok(Some(source))
}

fn check_target(
    target: &mut TargetFacts,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<()> {
    let connection = &mut target.connection;
    findings.require(check_is_primary(connection))?;
    if findings.is_check() {
        target_probes::probe_server(connection, request.endpoints, findings)?;
    }
    let may_write = findings.require(schema::check_may_write(connection))?.is_some();
    if may_write && findings.is_check() && schema::version(connection)?.is_none() {
        findings.pass("the role may create pgmi's state");
    }
    if let Some(warning) = prepared::shortage(connection, request.apply_jobs)? {
        findings.warn(&warning.what, &warning.fix);
    }
    if request.options.ddl {
        findings
            .require(SubscriptionRow::check_alone_with_ddl(connection, &request.endpoints.slot))?;
    }
    Ok(())
}

fn check_position(
    source: &mut CheckedSource,
    target: &TargetFacts,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<Continuity> {
    let slot = &request.endpoints.slot;
    let Some(saved) = &target.saved else {
        let taken_as_found = source.info.slot.as_ref().filter(|_| request.options.no_copy);
        if let Some(used) = taken_as_found.and_then(|found| found.warning_of_use(slot)) {
            findings.warn(&used.what, &used.fix);
        }
        return Ok(Continuity::Anew);
    };
    let unchecked = Continuity::Resume(saved.applied_lsn);
    let Some((replication, identity)) = &mut source.replication else { return Ok(unchecked) };
    let continuity = check_continuity(saved, &target.records, identity, &source.info, replication);
    match findings.require_as("the source can continue where the target stopped", continuity)? {
        Some(Continuity::Anew) if request.is_restart && !saved.starts_over() => {
            Err(lost_slot(slot))
        }
        continuity => Ok(continuity.unwrap_or(unchecked)),
    }
}

/// Tells the registry what has happened since the records were stored.
fn plan_tables(
    mut source: CheckedSource,
    mut target: TargetFacts,
    continuity: Continuity,
    request: &StartRequest,
    findings: &Findings,
) -> Result<StartPlan> {
    let options = request.options;
    let saved = target.saved.as_ref();
    let registry = TableRegistry::restore(target.records.clone(), options);
    let mut transition = registry.begin();
    let mut former_publications = Vec::new();
    match (saved, continuity) {
        (Some(saved), _) if saved.starts_over() => {
            transition.then(TableEvent::StartedOver(&listing::as_events(&source.published)))
        }
        (Some(saved), Continuity::Resume(start)) => {
            let switch = PublicationSwitch { saved: &saved.options, start, new: &source.published };
            let find_point = || match findings.is_check() {
                true => Ok(source.info.wal_end),
                false => publication_switch::wait_for_point(
                    &request.endpoints.source,
                    source.info.plugin(),
                ),
            };
            former_publications =
                switch.apply_to(&mut transition, &mut source.connection, find_point)?;
        }
        _ => {}
    }
    check_map(&options.map, saved, &target.records, &source.published, &mut target.connection)?;

    // Under --ddl, the source's catalog says nothing of the place at which a slot's stream goes on.
    let has_backlog = source.info.slot.is_some() && saved.is_none()
        || matches!(continuity, Continuity::Resume(_));
    let is_ahead = options.ddl && has_backlog;
    let had_ddl = saved.map(|saved| saved.options.ddl);
    if !is_ahead || had_ddl == Some(false) || had_ddl.is_none() && findings.is_check() {
        // What DDL has done before any was captured is found as it is without --ddl.
        transition.set_rules(Rules {
            ddl: options.ddl && !(is_ahead && had_ddl.is_some()),
            ..Rules::of(options)
        });
        listing::read(
            &mut transition,
            &source.published,
            &mut target.catalog,
            &mut target.connection,
        )?;
        transition.set_rules(Rules::of(options));
    }
    if is_ahead && !(findings.is_check() && transition.tables().is_listed()) {
        listing::read_target_only(&mut transition, &mut target.connection)?;
    }
    Ok(StartPlan {
        source,
        target,
        continuity,
        registry,
        transition,
        former_publications,
        inspection: Inspection::new(request.apply_jobs),
        has_backlog,
    })
}

fn check_tables(
    plan: &mut StartPlan,
    request: &StartRequest,
    findings: &mut Findings,
) -> Result<()> {
    let StartPlan { source, target, transition, inspection, .. } = plan;
    let TargetFacts { connection, catalog, saved, .. } = target;
    let StartRequest { endpoints, options, .. } = *request;
    let published = source.published.clone();
    let listed = ListedTables::of(&published, transition.tables());
    let failures = findings.failures();
    if findings.is_check() {
        transition.notices().iter().for_each(Notice::log);
    }
    if let Some(listed) = listed {
        if findings
            .require(listed.check_names(request.promises_schema, &endpoints.source))?
            .is_some()
            && let Some(renamed) = listed.rename_warning()
        {
            findings.warn(&renamed.what, &renamed.fix);
        }
        findings.require(listed.check_detached(connection))?;
    }
    findings.require(check_no_loop(
        transition.tables().records(),
        &mut source.connection,
        connection,
    ))?;
    if options.copy_schema && saved.is_none() && !findings.is_check() {
        find_pg_dump(source.connection.capabilities())?;
    }
    if let Some(listed) = listed {
        let scope = PairScope {
            needs_all_targets: saved.is_none() || findings.is_check(),
            maps_all: source.info.slot.is_none() || findings.is_check(),
        };
        let mappings =
            pairs::check(listed, scope, &endpoints.source, catalog, connection, findings)?;
        if findings.is_check() {
            target_probes::probe_pairs(&mappings, source, connection, options, findings)?;
        }
    }
    inspection.check(
        &published,
        transition.tables(),
        catalog,
        &mut source.connection,
        connection,
        findings,
    )?;
    let Some(listed) = listed.filter(|_| findings.is_check()) else { return Ok(()) };

    target_probes::probe_tables(listed, source, catalog, connection, request, findings)?;
    // A run goes on with one job instead.
    findings.record(inspection.take_objection_to_jobs().map_or(Ok(()), Err));
    if findings.failures() == failures {
        let or_will = if options.copy_schema { ", or will be created" } else { "" };
        findings.pass(&format!("the target's tables match the source's{or_will}"));
    }
    let mut missing_roles = Vec::new();
    if options.copy_schema && listed.check_names_match().is_ok() {
        missing_roles = schema_trial::check(endpoints, options, listed, findings)?;
    }
    target_probes::probe_roles_and_settings(
        &missing_roles,
        &mut source.connection,
        connection,
        options,
        findings,
    )
}
