//! The published tables whose changes pgoutput cannot send in a way that names their rows.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::sql::{self, pretty};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::description::SourceTable;
use super::old_tables;
use super::published_tables::PublishedTables;
use super::replica_identity::IS_IDENTITY_INDEX;
use crate::pg::Connection;

#[derive(Deserialize)]
struct ReplicaIdentity {
    oid: SourceOid,
    name: String,
    is_leaf: bool,
    is_full: bool,
    key: Option<Vec<String>>,
}

/// An error for each such table.
pub fn find(published: &PublishedTables, source: &mut Connection) -> Result<Vec<Error>> {
    let changing = || {
        let tables = published.tables.iter().map(AsRef::as_ref);
        tables.filter(|table: &&SourceTable| table.fingerprint.actions.contains(['u', 'd']))
    };
    let mut errors: Vec<Error> = changing().filter_map(generated_key).collect();
    let roots = || changing().filter(|table| table.is_partitioned);
    let oids: Vec<SourceOid> = roots().flat_map(|table| table.fingerprint.oids()).collect();
    if !oids.is_empty() {
        let identities = source.query(bind!(
            format!("SELECT c.* FROM unnest($1::oid[]) AS id, LATERAL (SELECT oid, oid::regclass AS name, relkind = 'r' AS is_leaf, \
             relreplident = 'f' AS is_full, to_json(ARRAY(SELECT (SELECT array_agg(attname) FROM pg_attribute \
                 WHERE attrelid = id AND attnum = ANY (indkey[:indnkeyatts - 1])) FROM pg_index \
             WHERE indrelid = id AND {IS_IDENTITY_INDEX}))->0 AS key \
             FROM pg_class WHERE oid = id OFFSET 0) AS c"),
            oids
        ))?;
        let identities = identities.records::<ReplicaIdentity>()?;
        let identities = identities.iter().map(|identity| (identity.oid, identity)).collect();
        errors.extend(roots().filter_map(|root| other_identity(root, &identities)));
    }
    errors.extend(published.check_need_no_routing().err());
    errors.extend(old_tables::find(&published.oids(), source)?);
    Ok(errors)
}

fn generated_key(table: &SourceTable) -> Option<Error> {
    let name = &table.name;
    let column = pretty(table.unpublished_key.as_ref()?);
    Some(Error::stop(
        format!(
            "the key of {name} has the generated column {column}, which pgoutput leaves out, so an UPDATE or DELETE would not name its row"
        ),
        format!("on the source, run: ALTER TABLE {name} REPLICA IDENTITY FULL;"),
    ))
}

/// pgoutput labels an old row by the root's identity, and the partition logs it by its own.
fn other_identity(
    table: &SourceTable,
    identities: &FxHashMap<SourceOid, &ReplicaIdentity>,
) -> Option<Error> {
    let root = identities.get(&table.oid())?;
    let leaves = table
        .fingerprint
        .oids()
        .filter_map(|oid| identities.get(&oid))
        .filter(|member| member.is_leaf);
    let other = leaves.clone().find(|leaf| !root.is_served_by(leaf))?;
    let not_full = leaves.chain([root]).filter(|member| !member.is_full);
    let alters =
        not_full.map(|member| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", member.name));
    Some(Error::stop(
        format!(
            "{} is published through its root, and has another replica identity than its partition {}, so pgoutput would not name the rows of an UPDATE or DELETE",
            table.name, other.name
        ),
        format!("on the source, run: {}", sql::join(alters, " ")),
    ))
}

impl ReplicaIdentity {
    fn is_served_by(&self, leaf: &Self) -> bool {
        let key = |identity: &Self| identity.key.clone().unwrap_or_default();
        match (self.is_full, key(self).as_slice()) {
            (true, _) => leaf.is_full,
            // The source itself refuses to change the rows of a partition that has no identity.
            (false, []) => !leaf.is_full && key(leaf).is_empty(),
            (false, wanted) => leaf.is_full || wanted.iter().all(|name| key(leaf).contains(name)),
        }
    }
}
