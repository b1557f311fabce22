//! `pgmi cutover`: the last step of a migration, once writes to the source have stopped.

use serde::Deserialize;

use super::{leftovers, say, schema_differences, verify};
use crate::model::ddl::Stage;
use crate::model::error::{Result, SqlState};
use crate::model::sql::{self, literal};
use crate::pg::settings::{self, Scope};
use crate::pg::{Connection, Json, bind};
use crate::schema::execute;
use crate::supervisor::stand_in::Client;

const SEQUENCES_PER_QUERY: usize = 200;

pub fn cutover(client: &mut Client) -> Result<bool> {
    let mut source = client.endpoints.source.connect()?;
    let drained = client.drain(&mut source)?;
    say(format!("drained: the target has all that the source committed before {drained}"));
    // It connects only now, to get the settings that the schema copy has given the database.
    let mut target = client.endpoints.target.connect()?;
    target.silence_event_triggers()?;
    let slot = client.endpoints.slot.clone();
    let has_keys = execute::run(&mut target, &slot, Stage::CaughtUp)?;
    let mut behind = copy_sequences(&mut source, &mut target)?;
    behind.extend(refresh_views(&mut source, &mut target)?);
    let is_equal = verify::compare_rows(client)?;
    let published = client.published(&mut source)?;
    behind.extend(
        leftovers::find(&mut source, &published)?.into_iter().map(|leftover| leftover.what),
    );
    behind.iter().for_each(|what| say(format!("stayed behind: {what}")));

    client.drain(&mut source)?;
    let last_change = client.state()?.last_change_lsn;
    let failure = if let Some(last_change) = last_change.filter(|&lsn| lsn > drained) {
        format!(
            "a published table changed on the source at {last_change}, after the drain point; \
             stop all writes there, then run pgmi cutover again"
        )
    } else if !is_equal {
        "the tables differ".to_owned()
    } else if !has_keys {
        "a foreign key could not be created; correct the rows, or delete its row in pgmi.deferred_ddl"
            .to_owned()
    } else if !execute::run(&mut target, &slot, Stage::Cutover)? {
        "a trigger or a constraint could not be put in place; correct the cause, and run pgmi cutover again".to_owned()
    } else {
        schema_differences::warn(client)?;
        say(
            "cutover complete: point the application at the target, then free the source's slot with pgmi drop",
        );
        return Ok(true);
    };
    schema_differences::warn(client)?;
    log::error!("cutover is not complete: {failure}");
    Ok(false)
}

/// Returns those that the target lacks.
fn copy_sequences(source: &mut Connection, target: &mut Connection) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Sequence {
        name: String,
        owner_table: Option<String>,
        owner_column: Option<String>,
    }
    let sequences: Vec<Sequence> = source.select(
        "SELECT c.oid::regclass AS name, attrelid::regclass AS owner_table, attname AS owner_column \
         FROM pg_class c LEFT JOIN (pg_depend d JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid) \
         ON classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = classid AND deptype IN ('a', 'i') \
         WHERE relkind = 'S' AND relpersistence <> 't' AND relnamespace::regnamespace::text <> 'pgmi_ddl' ORDER BY 1",
    )?;
    let fix = |connection: &Connection, privilege: &str| {
        format!(
            "on the {}, run: GRANT {privilege} ON ALL SEQUENCES IN SCHEMA public TO {};\n  and so for each schema",
            connection.side(),
            connection.user()
        )
    };
    let mut missing: Vec<String> = Vec::new();
    for chunk in sequences.chunks(SEQUENCES_PER_QUERY) {
        let reads = chunk.iter().map(|Sequence { name, owner_table, owner_column }| {
            let (table, column) = (sql::nullable(owner_table.as_ref()), sql::nullable(owner_column.as_ref()));
            format!(
                "SELECT {}::text AS name, {table}::text AS owner_table, {column}::text AS owner_column, \
                 last_value, is_called FROM {name}",
                literal(name)
            )
        });
        let values: Vec<serde_json::Value> = (source.select(&sql::join(reads, " UNION ALL ")))
            .map_err(|error| {
                error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix(source, "SELECT"))
            })?;
        // A column's own sequence may have another name on the target.
        let unset = target.column::<String>(bind!(
            "SELECT name FROM jsonb_to_recordset($1) \
             AS t (name text, owner_table text, owner_column text, last_value int8, is_called bool) \
             WHERE setval(coalesce((SELECT to_regclass(pg_get_serial_sequence(owner_table, owner_column)) \
                 FROM pg_attribute WHERE attrelid = to_regclass(owner_table) AND attname = owner_column), \
                 to_regclass(name)), last_value, is_called) IS NULL",
            Json(&values)
        ));
        missing.extend(unset.map_err(|error| {
            error.hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix(target, "UPDATE"))
        })?);
    }
    say(format!("copied {} sequence(s)", sequences.len() - missing.len()));
    Ok(missing.iter().map(|name| format!("sequence {name}, which the target lacks")).collect())
}

/// Refreshes each after those that it reads. Returns those that the target lacks.
fn refresh_views(source: &mut Connection, target: &mut Connection) -> Result<Vec<String>> {
    let views: Vec<String> = source.column(
        "WITH RECURSIVE reads (view, relation) AS ( \
            SELECT oid, oid FROM pg_class WHERE relkind = 'm' AND relispopulated \
            UNION SELECT view, refobjid FROM reads JOIN pg_rewrite r ON ev_class = relation \
            JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass) \
         SELECT view::regclass FROM reads GROUP BY view ORDER BY count(*), view",
    )?;
    let mut missing = Vec::new();
    for view in views {
        if target.holds(bind!("to_regclass($1) IS NULL", view))? {
            missing.push(format!("materialized view {view}, which the target lacks"));
            continue;
        }
        // The view's query may depend on the settings that its users have.
        let mut target = target.begin()?;
        let refreshed = target.execute_without_event_triggers(&format!(
            "{}; SET LOCAL row_security TO DEFAULT; REFRESH MATERIALIZED VIEW {view}",
            settings::user_settings(Scope::Transaction)
        ));
        let refreshed = refreshed.and_then(|()| target.commit());
        refreshed.map_err(|error| error.context(format!("cannot refresh {view}")))?;
        say(format!("refreshed materialized view {view}"));
    }
    Ok(missing)
}
