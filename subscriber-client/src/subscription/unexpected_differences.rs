//! The differences between the two schemas that a subscription does not explain, and correcting one.

use pgmi_core::bind;
use pgmi_core::model::ddl::Stage;
use pgmi_core::model::error::Result;
use pgmi_core::model::exclusions::Exclusions;
use pgmi_core::model::lexer;
use pgmi_core::model::name_map::NameMap;
use pgmi_core::model::options::{SchemaOptions, SubscriptionOptions};
use pgmi_core::model::server_settings::find;
use pgmi_core::model::sql::TableName;

use crate::pg::{Begin, Connection};
use crate::schema::compare::{self, CopyStage, Difference, Subject};
use crate::schema::server::settings;
use crate::store::deferred;

/// `tables` are the published ones, which matter only under a map.
pub(super) fn between(
    (source, target): (&mut Connection, &mut Connection),
    options: SchemaOptions,
    (map, exclusions): (&NameMap, &Exclusions),
    tables: &[TableName],
) -> Result<Vec<Difference>> {
    if !map.is_empty() {
        return compare::differences_of_mapped(&Vec::from_iter(tables), map, source, target);
    }
    let mut differences = unlike_in_database(options, source, target)?;
    differences.extend(compare::differences(
        Subject::Objects(exclusions),
        options,
        source,
        target,
    )?);
    Ok(differences)
}

fn unlike_in_database(
    options: SchemaOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<Difference>> {
    let mut differences = compare::differences(Subject::Database, options, source, target)?;
    // The target's database may have a setting in order to match the source's server.
    if differences.iter().any(|difference| difference.extra_setting().is_some()) {
        let [wanted, present] = settings::read_both(source, target)?;
        differences.retain(|difference| {
            let both = difference
                .extra_setting()
                .and_then(|name| find(&wanted, name).zip(find(&present, name)));
            !both.is_some_and(|(setting, twin)| setting.is_like(twin))
        });
    }
    Ok(differences)
}

/// Whether the last transaction of a cutover mends this difference. No event trigger sees a change to a database's
/// properties. So one that pgmi has created gets them all again then, but keeps a setting that only it has.
fn waits_for_cutover(difference: &Difference, options: &SubscriptionOptions) -> bool {
    let is_made = options.part_of.as_ref().is_some_and(|part| part.is_made);
    options.keeps_schema() && matches!(difference.carry, CopyStage::AtCutover)
        || is_made && difference.is_of_database && difference.extra_setting().is_none()
}

/// The statements that give the target's database those of the source's properties which wait for the cutover.
pub fn of_database(
    options: &SubscriptionOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<Vec<String>> {
    if !options.keeps_schema() && options.part_of.is_none() {
        return Ok(Vec::new());
    }
    let differences = unlike_in_database(options.schema, source, target)?.into_iter();
    Ok(differences
        .filter(|own| waits_for_cutover(own, options))
        .map(|own| own.statements)
        .collect())
}

/// The differences, but for those that the subscription has made or accepted. `tables` are as for `between`.
pub(super) fn unexpected(
    (source, target): (&mut Connection, &mut Connection),
    slot: &str,
    options @ SubscriptionOptions { schema, map, way_back, exclusions, .. }: &SubscriptionOptions,
    tables: &[TableName],
) -> Result<Vec<Difference>> {
    target.silence_event_triggers()?;
    // What waits for the cutover is as it should be, and mending it now would do harm.
    let bare = |sql: &str| {
        sql.to_lowercase()
            .replace(" only ", " ")
            .replace(|c: char| c.is_whitespace() || "'()".contains(c), "")
    };
    let waiting = deferred::of_schema(target, slot)?;
    let waiting: Vec<String> = waiting
        .iter()
        .filter(|row| row.is_of(Stage::Cutover))
        .map(|row| bare(&row.script.sql))
        .collect();
    let mut differences = between((source, target), *schema, (map, exclusions), tables)?;
    differences.retain(|difference| {
        let statements = bare(&difference.statements);
        let waits = waiting.iter().any(|script| script.contains(&statements))
            || waits_for_cutover(difference, options);
        !waits
            && way_back
                .as_ref()
                .is_none_or(|way_back| !way_back.differences.contains(&difference.what))
    });
    Ok(differences)
}

/// Runs its statements with the rights of the table's owner. Returns false if they fail.
pub(super) fn correct(difference: &Difference, target: &mut Connection) -> Result<bool> {
    let Some(table) = difference.table() else { return Ok(false) };
    let statements = lexer::split(&difference.statements, true).unwrap_or_default();
    let statements: Vec<String> = statements.into_iter().map(|statement| statement.text).collect();
    target.silence_event_triggers()?;
    let mut target = target.begin()?;
    let outcome = target.attempt(|target| {
        let owner = "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = $1::regclass";
        let owner: String = target.query(bind!(owner, table))?.get(0)?;
        match target.find_untrusted(&owner)? {
            Some(owner) => target.execute_restricted(owner, &statements).map(drop),
            None => target.run_all(statements.iter().map(Into::into)).map(drop),
        }
    })?;
    match &outcome {
        Ok(()) => log::info!(
            "{}, which no event trigger reports, so pgmi has corrected that",
            difference.what
        ),
        Err(error) => log::warn!("{}, and correcting that failed: {error}", difference.what),
    }
    target.commit().map(|()| outcome.is_ok())
}
