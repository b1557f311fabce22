//! What one database holds, and what would keep it from moving. Every trial is rolled back.

use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, Warning};
use pgmi_core::model::options::{LeftBehind, SubscriptionOptions};
use pgmi_core::model::role::RoleComparison;
use pgmi_core::model::sql::{self, TableName};

use crate::ddl::capture;
use crate::pg::{Begin, Connection, Endpoints};
use crate::schema::server::{ServerComparison, roles, settings};
use crate::schema::{SchemaCopy, locale, try_plan};
use crate::source::fence::Fence;
use crate::source::leftovers::{self, OtherTable};
use crate::source::own_publication::{Publication, UnpublishedTable};
use crate::source::{SourceInfo, exclusions, grant_to_read, old_tables};
use crate::store::schema;
use crate::unstreamed;

const MAX_NAMED: usize = 10;
/// Replacing a row costs about this many times as much as comparing it.
const COST_OF_REPLACING: u32 = 12;
/// One scan finds the buckets that differ, a second deletes their rows, and a third reads them from the source.
const SCANS_FOR_A_CHANGE: u32 = 3;

#[derive(Default)]
pub struct Survey {
    /// What will happen, a sentence each.
    pub notes: Vec<String>,
    pub warnings: Vec<Error>,
    pub obstacles: Vec<Error>,
}

impl Survey {
    /// An error that time may cure ends the survey, and any other is an obstacle.
    pub fn require<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.is_fatal() => {
                self.obstacles.push(error);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub fn warn(&mut self, Warning { what, fix }: Warning) {
        self.warnings.push(Error::stop(what, fix));
    }
}

pub(super) fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
    let more = names.len().checked_sub(MAX_NAMED + 1).map(|more| format!("and {} more", more + 1));
    sql::list(names.into_iter().take(MAX_NAMED).chain(more))
}

/// The source's half. Returns the names of the tables that will move.
pub(super) fn of_source(
    slot: &str,
    options: &SubscriptionOptions,
    source: &mut Connection,
    survey: &mut Survey,
) -> Result<Vec<TableName>> {
    source.silence_event_triggers()?;
    let publication = Publication { name: slot.to_owned() };
    let is_taken = SourceInfo::read(source, slot)?.slot.is_some()
        || source.holds(bind!("$1 IN (SELECT pubname FROM pg_publication)", slot))?;
    if is_taken {
        survey.obstacles.push(Error::stop(
            format!("the source already has a slot or a publication named {slot}, which may be another target's"),
            "choose another name with --slot; or, if that target is gone for good, run pgmi drop --source-only",
        ));
    }
    let mut streamed = publication.unlisted(options, source)?;
    streamed.retain(|table| table.is_wanted);
    let others = leftovers::unstreamed_tables(source, options)?;
    let oids = streamed.iter().map(|table| table.oid).chain(others.iter().map(|table| table.oid));
    survey.obstacles.extend(old_tables::find(&Vec::from_iter(oids), source)?);
    note_tables(&streamed, survey);
    note_unstreamed(&others, source, survey)?;
    check_privileges(&streamed, options, source, survey)?;
    check_large_objects(options, source, survey)?;
    if !options.exclusions.is_empty() {
        let left_out = exclusions::describe(&options.exclusions, source)?;
        survey
            .notes
            .extend((!left_out.is_empty()).then(|| format!("left out: {}", sql::list(left_out))));
    }
    for Warning { what, fix } in leftovers::replication_objects(source, &[])? {
        survey.warn(Warning { what: format!("{what} will stay behind"), fix });
    }
    survey.require(
        Fence::of(slot).try_raising(source).map_err(|error| error.context("for the cutover")),
    )?;
    if options.ddl {
        let mut trial = source.begin()?;
        let tried = capture::install(&mut trial, slot, false)
            .and_then(|_| capture::check_language(&mut trial));
        survey.require(tried.map_err(|error| {
            error.extend_hint("or give --no-ddl, and run no DDL during the move")
        }))?;
    }
    Ok(streamed
        .into_iter()
        .map(|table| table.name)
        .chain(others.into_iter().filter(|own| own.condition.is_empty()).map(|own| own.name))
        .collect())
}

fn note_tables(streamed: &[UnpublishedTable], survey: &mut Survey) {
    survey.notes.push(format!("{} table(s) are copied, and then streamed", streamed.len()));
    let keyless: Vec<&TableName> =
        streamed.iter().filter(|table| table.needs_identity).map(|table| &table.name).collect();
    if !keyless.is_empty() {
        survey.notes.push(format!(
            "for lack of a key, these get REPLICA IDENTITY FULL on the source until the move ends: {}",
            some_of(keyless)
        ));
    }
}

fn note_unstreamed(
    tables: &[OtherTable],
    source: &mut Connection,
    survey: &mut Survey,
) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let (mut bytes, mut time) = (0, Duration::ZERO);
    for table in tables.iter().filter(|table| table.may_read) {
        let (own_bytes, own_time) = unstreamed::time_to_compare(table, source)?;
        bytes += own_bytes;
        time += own_time;
    }
    survey.notes.push(format!(
        "these are unlogged or cannot be published, so they are copied ahead and again in the pause: {}",
        some_of(tables.iter().map(|table| &table.name))
    ));
    survey.notes.push(format!(
        "their {} add about {:.2} s to the pause, and up to {:.2} s if all their rows change",
        HumanBytes(bytes),
        (time * SCANS_FOR_A_CHANGE).as_secs_f64(),
        (time * COST_OF_REPLACING).as_secs_f64()
    ));
    Ok(())
}

fn check_privileges(
    streamed: &[UnpublishedTable],
    options: &SubscriptionOptions,
    source: &mut Connection,
    survey: &mut Survey,
) -> Result<()> {
    let query = format!(
        "SELECT json_build_array(fix, array_agg(c.oid::regclass::text ORDER BY c.oid)) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL ( \
             SELECT format('GRANT %s TO %I;', relowner::regrole, current_user) WHERE c.oid = ANY ($1) \
             UNION ALL SELECT {} \
             WHERE c.oid <> ALL ($1) AND NOT (has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')) \
             UNION ALL SELECT format('ALTER ROLE %I BYPASSRLS;', current_user) WHERE c.oid <> ALL ($1) AND row_security_active(c.oid)) AS own (fix) \
         WHERE c.oid >= 16384 AND relkind IN ('r', 'p', 'S') AND relpersistence <> 't' AND nspname NOT IN ('pgmi', 'pgmi_ddl') AND NOT {} GROUP BY fix",
        grant_to_read(source.capabilities()),
        options.exclusions.has_relation("c.oid")
    );
    let foreign: Vec<_> =
        streamed.iter().filter(|table| !table.is_owned).map(|table| table.oid).collect();
    for (fix, names) in source.column::<(String, Vec<String>)>(bind!(query, foreign))? {
        survey.obstacles.push(Error::stop(
            format!(
                "role {} may not publish or read all of {} on the source",
                source.user(),
                some_of(names)
            ),
            format!("on the source, run: {fix}\n  or give --exclude-table"),
        ));
    }
    Ok(())
}

fn check_large_objects(
    options: &SubscriptionOptions,
    source: &mut Connection,
    survey: &mut Survey,
) -> Result<()> {
    let reply = source.query(
        "SELECT count(*), has_table_privilege('pg_largeobject', 'SELECT')::text, coalesce(string_agg(DISTINCT lomowner::regrole::text, ', ') FILTER ( \
             WHERE CASE WHEN lomacl IS NULL THEN NOT pg_has_role(lomowner, 'USAGE') ELSE NOT current_setting('is_superuser')::bool AND NOT EXISTS ( \
                 SELECT FROM aclexplode(nullif(lomacl, '{}')) WHERE privilege_type = 'SELECT' AND (grantee = 0 OR pg_has_role(grantee, 'USAGE'))) END), '') \
         FROM pg_largeobject_metadata",
    )?;
    let (count, sees_pages, owners): (u64, bool, String) =
        (reply.get(0)?, reply.get(1)?, reply.get(2)?);
    if count == 0 || !options.moves(LeftBehind::LargeObjects) {
        return Ok(());
    }
    let user = source.user();
    survey.notes.push(format!(
        "{} large object(s) are copied ahead, and their changes in the pause",
        HumanCount(count)
    ));
    if !owners.is_empty() {
        survey.obstacles.push(Error::stop(
            format!("role {user} may not read all large objects on the source"),
            format!("on the source, run: GRANT {owners} TO {user};\n  or give --leave-behind large-objects"),
        ));
    }
    if !sees_pages {
        survey.warn(Warning {
            what: "finding the large objects that have changed takes reading them all, also in the pause".into(),
            fix: format!("if a superuser is at hand, on the source, run: GRANT SELECT ON pg_largeobject TO {user};"),
        });
    }
    Ok(())
}

/// The target's half. `endpoints` has the target's database if that exists, and otherwise an empty one like it.
/// `role_creations` makes the roles that the move will. Returns how the servers' settings differ.
pub(super) fn of_target(
    endpoints: &Endpoints,
    options: &SubscriptionOptions,
    (tables, role_creations): (&[TableName], &[String]),
    source: &mut Connection,
    survey: &mut Survey,
) -> Result<ServerComparison> {
    let mut target = endpoints.target.connect()?;
    target.silence_event_triggers()?;
    survey.require(SourceInfo::read(source, &endpoints.slot)?.check_is_not(&mut target))?;
    survey.require(schema::check_may_write(&mut target))?;
    check_holds_nothing(tables, options, source, &mut target, survey)?;
    if options.moves(LeftBehind::LargeObjects) && unstreamed::may_reuse_oids(source, &mut target)? {
        survey.warn(Warning {
            what: "only a superuser can move the target's counter of OIDs, so a new large object there may get the OID of one that the source has deleted".into(),
            fix: "connect to the target as a superuser, or see to it that no row refers to a deleted large object".into(),
        });
    }
    locale::differences(source, &mut target)?.into_iter().for_each(|warning| survey.warn(warning));
    let copy = SchemaCopy {
        source: &endpoints.source,
        slot: &endpoints.slot,
        options: options.schema,
        exclusions: &options.exclusions,
        records: &[],
        snapshot: None,
        ddl_counter: None,
    };
    if let Some(plan) = survey.require(copy.plan(source, &mut target))? {
        for failure in try_plan(&plan, role_creations, &mut target, |_| Ok(()))? {
            let error = roles::with_attributes(failure.error, &endpoints.source);
            let error = error.replace_in_hint(
                "on the target, run: CREATE EXTENSION",
                "create this database on the target, and there run: CREATE EXTENSION",
            );
            if failure.is_optional {
                survey.warnings.push(error)
            } else {
                survey.obstacles.push(error)
            }
        }
        plan.warnings.into_iter().for_each(|warning| survey.warn(warning));
    }
    Ok(ServerComparison::new(
        RoleComparison::default(),
        settings::compare(None, source, &mut target)?,
    ))
}

fn check_holds_nothing(
    tables: &[TableName],
    options: &SubscriptionOptions,
    source: &mut Connection,
    target: &mut Connection,
    survey: &mut Survey,
) -> Result<()> {
    let names: Vec<String> = tables.iter().map(TableName::quoted).collect();
    let present: Vec<String> = target.column(bind!(
        "SELECT c.oid::regclass FROM unnest($1::text[]) AS name JOIN pg_class c ON c.oid = to_regclass(name) WHERE relkind = 'r'",
        names
    ))?;
    let mut filled = Vec::new();
    for name in present {
        let has_rows =
            survey.require(target.holds(&format!("EXISTS (SELECT FROM ONLY {name})")))?;
        filled.extend(has_rows.unwrap_or(false).then_some(name));
    }
    if !filled.is_empty() {
        survey.obstacles.push(Error::stop(
            format!("the target already has rows in {}", some_of(filled)),
            "give the target's database another name, or leave these out with --exclude-table or --exclude-database",
        ));
    }
    let objects: Vec<u32> = target.column("SELECT oid::int8 FROM pg_largeobject_metadata")?;
    let is_shared = "EXISTS (SELECT FROM pg_largeobject_metadata WHERE oid = ANY ($1))";
    if options.moves(LeftBehind::LargeObjects) && source.holds(bind!(is_shared, objects))? {
        survey.obstacles.push(Error::stop(
            "the target has large objects of its own with OIDs that the source's have",
            "give the target's database another name, or give --leave-behind large-objects",
        ));
    }
    Ok(())
}
