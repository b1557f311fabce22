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
        CASE WHEN rolpassword ~ '^md5' THEN 'md5' ELSE 'scram' END, \
        md5(rolpassword)) END \
    FROM pg_authid WHERE oid = r.oid)";

/// A query for the `parameters` of the role `r`.
const PARAMETERS: &str = "SELECT json_object_agg(format('%s ON PARAMETER %I', privilege_type, parname), is_grantable) \
    FROM pg_parameter_acl, aclexplode(paracl) WHERE grantee = r.oid";

/// Which roles to read. Their members are read too.
#[derive(Default)]
pub struct RoleChoice<'a> {
    /// Those that the database uses under these options.
    pub used_under: Option<SchemaOptions>,
    pub names: &'a [String],
    pub all: bool,
}

/// The roles that the source's database uses, and then the target's of those names.
pub fn read_both(
    options: SchemaOptions,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<[Vec<Role>; 2]> {
    let wanted = read(&RoleChoice { used_under: Some(options), ..RoleChoice::default() }, source)?;
    let names: Vec<String> = wanted.iter().map(|role| role.name.clone()).collect();
    Ok([wanted, read(&RoleChoice { names: &names, ..RoleChoice::default() }, target)?])
}

/// A managed service may hide the passwords whatever the privileges say, so only trying tells. Call it outside a transaction.
pub fn shows_passwords(server: &mut Connection) -> Result<bool> {
    match server.execute("SELECT rolpassword IS NULL FROM pg_authid LIMIT 1") {
        Err(error) if error.sqlstate() == Some(SqlState::INSUFFICIENT_PRIVILEGE) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

fn read(choice: &RoleChoice, server: &mut Connection) -> Result<Vec<Role>> {
    let with_passwords = shows_passwords(server)?;
    read_with(choice, with_passwords, server)
}

pub fn read_with(
    choice: &RoleChoice,
    with_passwords: bool,
    server: &mut Connection,
) -> Result<Vec<Role>> {
    // These are pg_shdepend's letters for a policy, an owner and a grant.
    let kinds = choice
        .used_under
        .iter()
        .flat_map(|own| [("r", true), ("o", !own.no_owner), ("a", !own.no_acl)]);
    let kinds: Vec<&str> = kinds.filter(|kind| kind.1).map(|kind| kind.0).collect();
    let query = format!(
        include_str!("roles.sql"),
        value_in_sql = SETTING_VALUE,
        password = if with_passwords { PASSWORD } else { "'hidden'::text" },
        parameters =
            if server.capabilities().has_parameter_grants { PARAMETERS } else { "NULL::json" }
    );
    server.select(bind!(query, kinds, choice.names, choice.all))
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
    let names = [name.to_owned()];
    let choice = RoleChoice { names: &names, ..RoleChoice::default() };
    let roles = source.connect().and_then(|mut source| read(&choice, &mut source));
    match roles.unwrap_or_default().iter().find(|role| role.name == name) {
        Some(role) => error.replace_in_hint(&bare, &sql::on_one_line(&role.creation())),
        None => error,
    }
}
