//! Keeping the target's roles as the source has them.

use std::collections::{BTreeMap, BTreeSet};

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::role::{self, Password, Role};
use pgmi_core::model::role_changes::{RoleAction, RoleChange, RolePlan, RoleStates};
use pgmi_core::model::server_difference::{ServerDifference, ServerPart};
use pgmi_core::model::server_move::MoveRow;
use pgmi_core::model::sql::{self, ident, pretty};

use crate::pg::{Begin, Connection, Transaction};
use crate::schema::server::roles::{self, RoleChoice};
use crate::store::moves;

#[derive(Default)]
pub(super) struct RoleReport {
    /// What was done, with no password in it.
    pub done: Vec<RoleChange>,
    /// What could not be done is among its differences.
    pub left: RolePlan,
    /// The roles that pgmi has created, and that the source no longer has.
    pub dropped: Vec<String>,
    pub of_source: BTreeSet<String>,
}

pub(super) struct RoleSync {
    /// Whether the source and the target show their passwords.
    shows_passwords: [bool; 2],
    /// What this process has sent to a target that does not.
    sent_passwords: BTreeMap<String, Password>,
}

impl RoleSync {
    pub fn new(source: &mut Connection, target: &mut Connection) -> Result<Self> {
        let shows_passwords = [roles::shows_passwords(source)?, roles::shows_passwords(target)?];
        Ok(Self { shows_passwords, sent_passwords: BTreeMap::new() })
    }

    /// Does its work in a transaction of its own, unless a cutover has decided the move.
    pub fn run(
        &mut self,
        slot: &str,
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<RoleReport> {
        let mut target = target.begin()?;
        let mut row = moves::load_for_update(&mut target, slot)?;
        if row.outcome.is_some() {
            return Ok(RoleReport::default());
        }
        let report = self.apply(&mut row, source, &mut target)?;
        if !report.done.is_empty() {
            moves::save(&mut target, &row)?;
        }
        target.commit()?;
        report.done.iter().for_each(|change| log::info!("{}", describe(change)));
        Ok(report)
    }

    fn read_source(&self, row: &MoveRow, source: &mut Connection) -> Result<Vec<Role>> {
        let made: Vec<String> = row.roles.keys().cloned().collect();
        let all = row.options.all_databases;
        let choice = RoleChoice { used_under: Some(row.options.schema), names: &made, all };
        let mut wanted = roles::read_with(&choice, self.shows_passwords[0], source)?;
        wanted.retain(|role| !row.foreign_roles.contains(&role.name));
        wanted.iter_mut().for_each(|role| role.is_named |= all);
        Ok(wanted)
    }

    /// Records in `row` the roles that it creates. The caller holds the lock of that row, and stores it.
    pub fn apply(
        &mut self,
        row: &mut MoveRow,
        source: &mut Connection,
        target: &mut Transaction,
    ) -> Result<RoleReport> {
        let wanted = self.read_source(row, source)?;
        let of_source = wanted.iter().map(|role| role.name.clone()).collect();
        let mut report = RoleReport { of_source, ..RoleReport::default() };
        let mut tried: BTreeSet<RoleChange> = BTreeSet::new();
        let mut failures: BTreeMap<RoleChange, Error> = BTreeMap::new();
        loop {
            let names = wanted.iter().map(|role| &role.name).chain(row.roles.keys());
            let names: Vec<String> = names.cloned().collect();
            let choice = RoleChoice { names: &names, ..RoleChoice::default() };
            let present = roles::read_with(&choice, self.shows_passwords[1], target)?;
            let has_options = target.capabilities().has_set_role_option;
            let states =
                RoleStates { source: &wanted, target: &present, made: &row.roles, has_options };
            let mut changes = states.arrivals();
            changes.retain(|change| !tried.contains(change));
            if changes.is_empty() {
                report.left = states.plan();
                report.dropped = states.dropped().into_iter().map(str::to_owned).collect();
                report.left.changes.retain(|change| !self.has_sent(change, &wanted));
                changes.extend(
                    report.left.changes.iter().filter(|change| !tried.contains(change)).cloned(),
                );
            }
            if changes.is_empty() {
                break;
            }
            for change in changes {
                match target.attempt(|target| self.make(&change, (&wanted, row), source, target))? {
                    Ok(()) => report.done.push(change.clone()),
                    Err(error) => drop(failures.insert(change.clone(), error)),
                }
                tried.insert(change);
            }
        }
        let failed: BTreeSet<&String> = failures.keys().map(|change| &change.role).collect();
        report
            .left
            .differences
            .retain(|own| !matches!(&own.part, ServerPart::Role(name) if failed.contains(name)));
        let without_effect =
            report.left.changes.iter().filter(|change| !failures.contains_key(change));
        let without_effect: Vec<ServerDifference> =
            without_effect.map(|change| failure(change, "it has no effect")).collect();
        let refused = failures.iter().map(|(change, error)| failure(change, &error.to_string()));
        report.left.differences.extend(refused.chain(without_effect));
        Ok(report)
    }

    fn has_sent(&self, change: &RoleChange, wanted: &[Role]) -> bool {
        let password =
            || wanted.iter().find(|role| role.name == change.role).map(|role| &role.password);
        change.action == RoleAction::CopyPassword
            && !self.shows_passwords[1]
            && self.sent_passwords.get(&change.role) == password()
    }

    fn make(
        &mut self,
        RoleChange { role, action }: &RoleChange,
        (wanted, row): (&[Role], &mut MoveRow),
        source: &mut Connection,
        target: &mut Connection,
    ) -> Result<()> {
        match action {
            RoleAction::Create { oid, statements } => {
                target.execute(&with_membership(role, statements))?;
                row.roles.insert(role.clone(), *oid);
            }
            RoleAction::Rename { from } => {
                target.execute(&format!("ALTER ROLE {} RENAME TO {}", ident(from), ident(role)))?;
                let oid = row.roles.remove(from).unwrap_or_default();
                row.roles.insert(role.clone(), oid);
            }
            RoleAction::CopyPassword => {
                let hash: Vec<Option<String>> = source
                    .column(bind!("SELECT rolpassword FROM pg_authid WHERE rolname = $1", role))?;
                // The server's warning about MD5 is for whoever chose it.
                target.execute(&format!(
                    "SET LOCAL client_min_messages = error; ALTER ROLE {} PASSWORD {}",
                    ident(role),
                    sql::nullable(hash.into_iter().flatten().next())
                ))?;
                let sent = wanted
                    .iter()
                    .filter(|own| own.name == *role)
                    .map(|own| (role.clone(), own.password.clone()));
                self.sent_passwords.extend(sent);
            }
            RoleAction::Run(statements) => drop(target.execute(statements)?),
        }
        Ok(())
    }
}

/// A role that is no superuser can give an object away only to a role of which it is a member.
pub(super) fn with_membership(role: &str, creation: &str) -> String {
    let grant = format!(
        "BEGIN IF NOT current_setting('is_superuser')::bool THEN GRANT {} TO CURRENT_USER; END IF; END",
        ident(role)
    );
    format!("{creation} DO {};", sql::literal(grant))
}

pub(super) fn describe(RoleChange { role, action }: &RoleChange) -> String {
    let role = pretty(role);
    match action {
        RoleAction::Create { .. } => format!("role {role}: created"),
        RoleAction::Rename { from } => format!("role {role}: renamed from {}", pretty(from)),
        RoleAction::CopyPassword => format!("role {role}: given the source's password"),
        // A setting's value may be a secret.
        RoleAction::Run(statement) => format!(
            "role {role}: {}",
            statement.split(" = ").next().unwrap_or_default().trim_end_matches(';')
        ),
    }
}

fn failure(change: &RoleChange, why: &str) -> ServerDifference {
    let what =
        format!("role {} cannot be made as it is on the source: {why}", pretty(&change.role));
    let part = ServerPart::Role(change.role.clone());
    let fix = match &change.action {
        RoleAction::Create { statements, .. } | RoleAction::Run(statements) => {
            format!("as a role that may, on the target, run: {}", sql::on_one_line(statements))
        }
        _ => "name a role in --target that may alter it".to_owned(),
    };
    ServerDifference::new(part, what, fix)
}

/// For DDL that names a role which the source has dropped since. Returns false if the role is not to be made.
pub(super) fn create_stand_in(
    name: &str,
    slot: &str,
    source: &mut Connection,
    target: &mut Connection,
) -> Result<bool> {
    const EXISTS: &str = "$1 IN (SELECT rolname FROM pg_roles)";
    if target.holds(bind!(EXISTS, name))? {
        return Ok(true);
    }
    if role::is_of_service(name) || role::is_predefined(name) {
        return Ok(false);
    }
    let oid: Vec<u32> =
        source.column(bind!("SELECT oid::int8 FROM pg_roles WHERE rolname = $1", name))?;
    let mut target = target.begin()?;
    let mut row = moves::load_for_update(&mut target, slot)?;
    if target
        .attempt(|target| {
            target.execute(&with_membership(name, &format!("CREATE ROLE {};", ident(name))))
        })?
        .is_err()
    {
        return Ok(false);
    }
    row.roles.insert(name.to_owned(), oid.first().copied().unwrap_or_default());
    moves::save(&mut target, &row)?;
    target.commit().map(|()| true)
}

/// After a cutover, for the roles that the source dropped during the move.
pub(super) fn drop_roles(names: &[String], target: &mut Transaction) -> Result<()> {
    target.execute("SET LOCAL client_min_messages = error")?;
    for name in names {
        if let Err(error) = target
            .attempt(|target| target.execute(&format!("DROP ROLE IF EXISTS {}", ident(name))))?
        {
            log::warn!(
                "{}",
                error.context(format!("role {} stays, with no login and no members", pretty(name)))
            );
        }
    }
    Ok(())
}

/// Takes back what `with_membership` has granted.
pub(super) fn leave_roles(row: &MoveRow, target: &mut Connection) -> Result<()> {
    let made: Vec<&String> = row.roles.keys().collect();
    let joined: Vec<String> = target.column(bind!(
        "SELECT DISTINCT roleid::regrole FROM pg_auth_members JOIN pg_roles r ON r.oid = member \
         WHERE rolname = current_user AND NOT rolsuper AND grantor = member AND pg_get_userbyid(roleid) = ANY ($1)",
        made
    ))?;
    if !joined.is_empty() {
        target.execute(&format!("REVOKE {} FROM CURRENT_USER", sql::list(joined)))?;
    }
    Ok(())
}
