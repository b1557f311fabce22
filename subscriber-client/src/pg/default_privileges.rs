//! Setting a role's default privileges aside while it creates objects, so that those get no grant which nobody meant.
//! The statements before and after the creation must be in its transaction. No other session then sees them.

use pgmi_core::bind;
use pgmi_core::model::captured::DefaultPrivilege;
use pgmi_core::model::error::Result;
use pgmi_core::model::query::Json;
use pgmi_core::model::sql::{self, ident};

use super::connection::Connection;

/// A query for how the default privileges of the role with this name differ from the built-in ones.
pub fn query(role: &str) -> String {
    include_str!("default_privileges.sql").replace("CREATING_ROLE", role)
}

#[derive(Default)]
pub struct Exchange {
    pub before: String,
    pub after: String,
}

impl Exchange {
    /// For objects that are to get what `wanted` gives them. With no `role`, pgmi's own creates them.
    pub fn read(
        role: Option<&str>,
        wanted: &[DefaultPrivilege],
        server: &mut Connection,
    ) -> Result<Self> {
        let present: Vec<DefaultPrivilege> =
            server.column(bind!(query("coalesce($1::name, current_user)"), role))?;
        let mut missing: Vec<DefaultPrivilege> =
            wanted.iter().filter(|own| !present.contains(own)).cloned().collect();
        if !missing.is_empty() {
            missing = server.column(bind!(
                "SELECT own FROM json_array_elements($1) AS own \
                 WHERE coalesce(own->>'schema' IN (SELECT nspname FROM pg_namespace), true) \
                 AND coalesce(own->>'grantee' IN (SELECT rolname FROM pg_roles), true) \
                 AND (own->>'privilege' <> 'MAINTAIN' OR $2)",
                Json(missing),
                server.capabilities().has_maintain_privilege
            ))?;
        }
        let extra: Vec<DefaultPrivilege> =
            present.into_iter().filter(|own| !wanted.contains(own)).collect();
        let swap = |undone: &[DefaultPrivilege], done: &[DefaultPrivilege]| {
            let undo = undone.iter().map(|own| statement(own, role, !own.is_added));
            sql::join(undo.chain(done.iter().map(|own| statement(own, role, own.is_added))), "")
        };
        Ok(Self { before: swap(&extra, &missing), after: swap(&missing, &extra) })
    }

    pub fn around(&self, statements: &str) -> String {
        match self.before.as_str() {
            "" => statements.to_owned(),
            before => format!("{before}\n{statements}\n;{}", self.after),
        }
    }
}

fn statement(own: &DefaultPrivilege, role: Option<&str>, grants: bool) -> String {
    let DefaultPrivilege { kind, privilege, .. } = own;
    let role = role.map(|role| format!(" FOR ROLE {}", ident(role))).unwrap_or_default();
    let schema = own
        .schema
        .as_ref()
        .map(|schema| format!(" IN SCHEMA {}", ident(schema)))
        .unwrap_or_default();
    let grantee = own.grantee.as_deref().map_or("PUBLIC".to_owned(), ident);
    let option = if own.is_grantable { " WITH GRANT OPTION" } else { "" };
    match grants {
        true => format!(
            "ALTER DEFAULT PRIVILEGES{role}{schema} GRANT {privilege} ON {kind} TO {grantee}{option};"
        ),
        false => format!(
            "ALTER DEFAULT PRIVILEGES{role}{schema} REVOKE {privilege} ON {kind} FROM {grantee};"
        ),
    }
}
