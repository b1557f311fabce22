//! Reading a server's roles.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result, SqlState};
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

/// The roles that the source's database uses, and then the target's of those names. Each list has their members too.
pub fn read_both(
    options: SchemaOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<[Vec<Role>; 2]> {
    // These are pg_shdepend's letters for a policy, an owner and a grant.
    let kinds = [("r", true), ("o", !options.no_owner), ("a", !options.no_acl)];
    let kinds: Vec<String> =
        kinds.into_iter().filter(|kind| kind.1).map(|kind| kind.0.to_owned()).collect();
    let wanted = read(&kinds, &[], source)?;
    let names: Vec<String> = wanted.iter().map(|role| role.name.clone()).collect();
    Ok([wanted, read(&[], &names, target)?])
}

fn read(kinds: &[String], names: &[String], server: &mut Connection) -> Result<Vec<Role>> {
    let mut read_with = |password: &str| {
        let query =
            format!(include_str!("roles.sql"), value_in_sql = SETTING_VALUE, password = password);
        server.select(bind!(query, kinds, names))
    };
    // A managed service may hide the passwords whatever the privileges say, so only trying tells.
    match read_with(PASSWORD) {
        Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => {
            read_with("'hidden'::text")
        }
        outcome => outcome,
    }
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
    let (Some(name), Some(bare)) = (missing(&error), create_missing(&error)) else { return error };
    // The source may have dropped the role since, or be out of reach. The cutover compares the roles in any case.
    let roles = source.connect().and_then(|mut source| read(&[], &[name.to_owned()], &mut source));
    match roles.unwrap_or_default().iter().find(|role| role.name == name) {
        Some(role) => error.replace_in_hint(&bare, &sql::on_one_line(&role.creation())),
        None => error,
    }
}
