//! Migrating the state tables, and the JSON in them.

use pgmi_core::bind;
use pgmi_core::model::ddl::SchemaObject;
use pgmi_core::model::error::Result;
use pgmi_core::model::query::Json;
use pgmi_core::model::sql;
use pgmi_wire::internal::STATE_TABLES;

use crate::pg::Transaction;
use crate::pg::default_privileges::Exchange;

pub const NEWEST_VERSION: usize = 3;
/// For each earlier version: how many of `STATE_TABLES` it has, and the script that leads to the next.
const SCRIPTS: [(usize, &str); NEWEST_VERSION - 1] = [
    (5, concat!(include_str!("from_version_1.sql"), include_str!("../create_syncs.sql"))),
    (
        8,
        concat!(
            include_str!("from_version_2.sql"),
            include_str!("../create_row_counts.sql"),
            include_str!("../create_activity.sql"),
            include_str!("../create_moves.sql")
        ),
    ),
];

pub fn migrate(target: &mut Transaction, version: usize) -> Result<()> {
    let scripts = SCRIPTS.get(version.saturating_sub(1)..).unwrap_or_default();
    let Some(&(earlier_tables, _)) = scripts.first() else { return Ok(()) };
    close(target)?;
    let no_defaults = Exchange::read(None, &[], target)?;
    for (_, script) in scripts {
        target.execute(&no_defaults.around(script))?;
    }
    split_deferred_scripts(target)?;
    // The roles of other subscriptions need the new tables as they do the old ones.
    let grants: Vec<String> = target.column(bind!(
        "SELECT format('GRANT %s ON %s TO %s', privilege_type, $1::text, \
         CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) \
         FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = 'pgmi.table_state'::regclass",
        sql::list(STATE_TABLES[earlier_tables..].iter().map(|table| format!("pgmi.{table}")))
    ))?;
    target.execute(&grants.join("; ")).map(drop)
}

/// A script of version 1 makes several objects, which only pg_restore's comments name.
fn split_deferred_scripts(target: &mut Transaction) -> Result<()> {
    let found: Vec<(String, i64, String)> = target.column(
        "SELECT json_build_array(slot, id, script) FROM pgmi.deferred_ddl WHERE object IS NULL AND stage <> 'index' ORDER BY id",
    )?;
    for (slot, id, script) in found {
        let parts = split(&script);
        if parts.is_empty() {
            continue;
        }
        target.execute(bind!(
            "WITH whole AS (DELETE FROM pgmi.deferred_ddl WHERE slot = $1 AND id = $2 RETURNING *) \
             INSERT INTO pgmi.deferred_ddl (slot, id, stage, source_oid, script, object) \
             SELECT slot, (SELECT max(id) FROM pgmi.deferred_ddl WHERE slot = $1) + number, stage, source_oid, part->>1, part->0 \
             FROM whole, jsonb_array_elements($3) WITH ORDINALITY AS parts (part, number)",
            slot,
            id,
            Json(parts)
        ))?;
    }
    Ok(())
}

/// Each part gets the settings that stood before it, since it may run in a transaction of its own.
fn split(script: &str) -> Vec<(SchemaObject, String)> {
    let mut settings = String::new();
    let mut parts: Vec<(SchemaObject, String)> = Vec::new();
    for line in script.split_inclusive('\n') {
        parts.extend(object_of(line).map(|object| (object, settings.clone())));
        match parts.last_mut() {
            Some((_, part)) => *part += line,
            None => settings += line,
        }
        if !parts.is_empty() && line.starts_with("SET default_") {
            settings += line;
        }
    }
    parts
}

fn object_of(comment: &str) -> Option<SchemaObject> {
    let (name, rest) = comment.strip_prefix("-- Name: ")?.split_once("; Type: ")?;
    let (kind, rest) = rest.split_once("; Schema: ")?;
    let (schema, _) = rest.split_once("; Owner: ")?;
    let schema = (schema != "-").then(|| schema.to_owned());
    Some(SchemaObject { kind: kind.into(), name: name.into(), schema, ..SchemaObject::default() })
}

/// For the tables of an earlier release, which took the default privileges of their owner.
fn close(target: &mut Transaction) -> Result<()> {
    let statements: Vec<String> = target.column(
        "SELECT DISTINCT format('REVOKE ALL ON %s FROM %s;', c.oid::regclass, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) \
         FROM pg_class c JOIN pg_default_acl ON defaclrole = relowner AND defaclobjtype = 'r' AND defaclnamespace IN (0, relnamespace), \
             aclexplode(nullif(defaclacl, '{}')) \
         WHERE relnamespace = 'pgmi'::regnamespace AND relkind = 'r' AND grantee <> relowner AND (grantee = 0 OR NOT pg_has_role(grantee, 'USAGE') \
             OR current_setting('is_superuser')::bool)",
    )?;
    target.execute(&statements.concat()).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_split_at_each_object_with_the_settings_before_it() {
        let first = "-- Name: a; Type: INDEX; Schema: s; Owner: -\nCREATE INDEX a;\nSET default_tablespace = x;\n";
        let second = "-- Name: b c; Type: EVENT TRIGGER; Schema: -; Owner: o\nCREATE b;\n";
        let parts = split(&format!("SET a = 1;\n{first}{second}"));
        let objects: Vec<_> = parts
            .iter()
            .map(|(object, _)| (&*object.kind, object.schema.as_deref(), &*object.name))
            .collect();
        assert_eq!(objects, [("INDEX", Some("s"), "a"), ("EVENT TRIGGER", None, "b c")]);
        assert_eq!(parts[0].1, format!("SET a = 1;\n{first}"));
        assert_eq!(parts[1].1, format!("SET a = 1;\nSET default_tablespace = x;\n{second}"));
    }
}
