//! Reading a server's roles.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::role::Role;
use pgmi_core::model::sql::{self, pretty};

use crate::pg::{Connection, Server};
use crate::schema::facts::SETTING_VALUE;

/// An expression for the `Password` of the role `r`.
const PASSWORD: &str = "( \
    SELECT CASE WHEN rolpassword IS NULL THEN '\"absent\"' ELSE json_build_object( \
        CASE WHEN starts_with(rolpassword, 'md5') THEN 'md5' ELSE 'scram' END, \
        encode(sha256(convert_to(rolpassword, 'UTF8')), 'hex')) END \
    FROM pg_authid WHERE oid = r.oid)";

pub fn read(options: SchemaOptions, server: &mut Connection) -> Result<Vec<Role>> {
    // These are pg_shdepend's letters for a policy, an owner and a grant.
    let kinds = [("r", true), ("o", !options.no_owner), ("a", !options.no_acl)];
    let kinds: Vec<String> =
        kinds.into_iter().filter(|kind| kind.1).map(|kind| kind.0.to_owned()).collect();
    let shows_passwords = server.holds("has_table_privilege('pg_authid', 'SELECT')")?;
    let query = format!(
        include_str!("roles.sql"),
        value_in_sql = SETTING_VALUE,
        password = if shows_passwords { PASSWORD } else { "'hidden'::text" }
    );
    server.select(bind!(query, kinds))
}

/// The role that the error says is missing.
pub fn missing(error: &Error) -> Option<&str> {
    error.server()?.message.strip_prefix("role \"")?.strip_suffix("\" does not exist")
}

/// The statement that creates that role. It has no attributes until `with_attributes` adds them.
pub fn create_missing(error: &Error) -> Option<String> {
    Some(format!("CREATE ROLE {};", pretty(missing(error)?)))
}

/// Makes the fix for a missing role create it as the source has it.
pub fn with_attributes(error: Error, source: &Server) -> Error {
    let Some(bare) = create_missing(&error) else { return error };
    // The source may have dropped the role since, or be out of reach. The cutover compares the roles in any case.
    let roles = source.connect().and_then(|mut source| read(SchemaOptions::default(), &mut source));
    let roles = roles.unwrap_or_default();
    match roles.iter().find(|role| Some(role.name.as_str()) == missing(&error)) {
        Some(role) => error.replace_in_hint(&bare, &sql::on_one_line(&role.creation())),
        None => error,
    }
}
