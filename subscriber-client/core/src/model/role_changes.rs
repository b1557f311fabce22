//! What a move does to the target's roles. It alters only those that it has created, and reports how the others differ.

use std::collections::{BTreeMap, BTreeSet};

use super::role::{self, Password, Role};
use super::server_difference::{ServerDifference, ServerPart};
use super::sql::{self, pretty};

/// The roles that pgmi has created on the target, each with the OID that it has on the source.
pub type MadeRoles = BTreeMap<String, u32>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoleChange {
    pub role: String,
    pub action: RoleAction,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoleAction {
    Create {
        oid: u32,
        statements: String,
    },
    Rename {
        from: String,
    },
    /// The statement is not kept here, so that no message can show the hash.
    CopyPassword,
    Run(String),
}

#[derive(Default)]
pub struct RolePlan {
    pub changes: Vec<RoleChange>,
    /// How the roles differ that pgmi does not alter.
    pub differences: Vec<ServerDifference>,
    /// The roles that cannot log in to the target, or not for certain, since the source hides their passwords.
    pub need_passwords: Vec<ServerDifference>,
    pub unknown_passwords: Vec<String>,
}

pub struct RoleStates<'a> {
    pub source: &'a [Role],
    pub target: &'a [Role],
    pub made: &'a MadeRoles,
    /// Whether the target knows the INHERIT and SET options of a membership.
    pub has_options: bool,
}

impl RoleStates<'_> {
    /// The roles to create or to rename. The rest can be planned once they are there.
    pub fn arrivals(&self) -> Vec<RoleChange> {
        let used = role::used(self.source);
        let present: BTreeSet<&str> = self.target.iter().map(|role| role.name.as_str()).collect();
        let former_name = |role: &Role| {
            let mut made = self
                .made
                .iter()
                .filter(|(name, oid)| **oid == role.oid && present.contains(name.as_str()));
            made.next().map(|(name, _)| name.clone())
        };
        let missing = self.source.iter().filter(|role| {
            !present.contains(role.name.as_str()) && !role::is_predefined(&role.name)
        });
        let mut changes: Vec<RoleChange> = missing
            .filter_map(|role| {
                let action = match former_name(role) {
                    Some(from) => RoleAction::Rename { from },
                    None if !used.contains(role.name.as_str()) => return None,
                    None => RoleAction::Create { oid: role.oid, statements: role.creation() },
                };
                Some(RoleChange { role: role.name.clone(), action })
            })
            .collect();
        changes.sort_by_key(|change| matches!(change.action, RoleAction::Create { .. }));
        changes
    }

    /// The roles that pgmi has created, and that the source no longer has.
    pub fn dropped(&self) -> Vec<&str> {
        let on_source: BTreeSet<&str> = self.source.iter().map(|role| role.name.as_str()).collect();
        let names = self.target.iter().map(|role| role.name.as_str());
        names.filter(|name| self.made.contains_key(*name) && !on_source.contains(name)).collect()
    }

    /// A role that the source has dropped loses all its rights. It stays until the cutover, since DDL on its way may name it.
    pub fn plan(&self) -> RolePlan {
        let is_made = |name: &str| self.made.contains_key(name);
        let stripped = |name: &str| Role {
            name: name.to_owned(),
            attributes: ["INHERIT".to_owned()].into(),
            password: Password::Absent,
            ..Role::default()
        };
        let all = self.source.iter().cloned().chain(self.dropped().into_iter().map(stripped));
        let wanted: Vec<Role> = all
            .map(|role| match is_made(&role.name) {
                true => Role { is_named: true, is_own: false, is_bootstrap: false, ..role },
                false => role,
            })
            .collect();
        let compared = role::compare(&wanted, self.target, self.has_options);
        let mut plan = RolePlan::default();
        for difference in compared.differences {
            let ServerPart::Role(name) = &difference.part else { continue };
            // A membership in a role that pgmi has created is that role's, unless only the target has the member.
            let is_own = is_made(name)
                || difference.group.as_deref().is_some_and(is_made)
                    && wanted.iter().any(|role| role.name == *name);
            match &difference.statements {
                _ if !is_own => plan.differences.push(difference),
                Some(statements) => plan.changes.push(run(name, statements.clone())),
                None => {}
            }
        }
        plan.unknown_passwords = compared.unknown_passwords;
        let present: BTreeMap<&str, &Role> =
            self.target.iter().map(|role| (role.name.as_str(), role)).collect();
        for (role, twin) in
            wanted.iter().filter_map(|role| Some((role, *present.get(role.name.as_str())?)))
        {
            let shown = pretty(&role.name);
            let is_compared = is_made(&role.name) || plan.unknown_passwords.contains(&shown);
            let may_lack_password = twin.password == Password::Absent
                || twin.password == Password::Hidden && is_made(&role.name);
            let needs_password =
                role.password == Password::Hidden && role.has("LOGIN") && may_lack_password;
            if is_compared && needs_password {
                let what = format!(
                    "the source hides its passwords, so role {shown} needs one on the target"
                );
                plan.need_passwords.push(role.lacking_password(what));
            }
            if is_made(&role.name) || needs_password {
                plan.unknown_passwords.retain(|name| *name != shown);
            }
            if is_made(&role.name) {
                plan.changes.extend(of_made_role(role, twin));
            }
        }
        plan
    }
}

fn run(role: &str, statements: String) -> RoleChange {
    RoleChange { role: role.to_owned(), action: RoleAction::Run(statements) }
}

/// What the comparison of roles leaves out.
fn of_made_role(role: &Role, twin: &Role) -> Vec<RoleChange> {
    let name = pretty(&role.name);
    let mut changes = Vec::new();
    let has_other_password = match (&role.password, &twin.password) {
        (Password::Hidden, _) | (Password::Absent, Password::Hidden) => false,
        (own, other) => own != other,
    };
    if has_other_password {
        changes.push(RoleChange { role: role.name.clone(), action: RoleAction::CopyPassword });
    }
    if role.comment != twin.comment {
        changes.push(run(
            &role.name,
            format!("COMMENT ON ROLE {name} IS {};", sql::nullable(role.comment.as_ref())),
        ));
    }
    let is_unlike =
        |privilege: &&String| role.parameters.get(*privilege) != twin.parameters.get(*privilege);
    for privilege in twin.parameters.keys().filter(is_unlike) {
        changes.push(run(&role.name, format!("REVOKE {privilege} FROM {name} CASCADE;")));
    }
    for (privilege, may_grant) in
        role.parameters.iter().filter(|(privilege, _)| is_unlike(privilege))
    {
        let option = if *may_grant { " WITH GRANT OPTION" } else { "" };
        changes.push(run(&role.name, format!("GRANT {privilege} TO {name}{option};")));
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::role::tests::roles;

    /// The changes, and then the differences and the roles that need a password.
    fn outcome(source: &str, target: &str, made: &[(&str, u32)]) -> Vec<String> {
        let made = made.iter().map(|&(name, oid)| (name.to_owned(), oid)).collect();
        let (source, target) = (roles(source), roles(target));
        let states =
            RoleStates { source: &source, target: &target, made: &made, has_options: false };
        let arrivals = states.arrivals();
        let plan = if arrivals.is_empty() { states.plan() } else { RolePlan::default() };
        let changes = arrivals.into_iter().chain(plan.changes).map(|change| match change.action {
            RoleAction::Create { statements, .. } | RoleAction::Run(statements) => statements,
            RoleAction::Rename { from } => format!("{from} becomes {}", change.role),
            RoleAction::CopyPassword => format!("password of {}", change.role),
        });
        changes
            .chain(plan.differences.into_iter().chain(plan.need_passwords).map(|own| own.what))
            .collect()
    }

    #[test]
    fn only_the_roles_that_pgmi_has_made_are_altered() {
        type Case =
            (&'static str, &'static str, &'static [(&'static str, u32)], &'static [&'static str]);
        let cases: [Case; 10] = [
            (
                "a named oid:1 LOGIN; rds_iam named oid:2; unused oid:3",
                "",
                &[],
                &["CREATE ROLE a LOGIN;"],
            ),
            ("b named oid:1; a named oid:2", "a", &[("a", 1)], &["a becomes b"]),
            ("a named", "a LOGIN", &[("a", 1)], &["ALTER ROLE a NOLOGIN;"]),
            (
                "a named",
                "a LOGIN",
                &[],
                &["role a has other attributes on the target, where it lacks NOLOGIN"],
            ),
            ("a named LOGIN scram:x", "a LOGIN scram:y", &[("a", 1)], &["password of a"]),
            ("a named LOGIN scram:x", "a LOGIN scram:y", &[], &[]),
            ("g named; m named in:g", "g; m", &[("g", 1)], &["GRANT g TO m;"]),
            (
                "g named",
                "g; theirs in:g",
                &[("g", 1)],
                &["role theirs is a member of g only on the target"],
            ),
            (
                "m named",
                "g SUPERUSER; m in:g",
                &[("g", 1), ("m", 2)],
                &["ALTER ROLE g NOSUPERUSER;", "REVOKE g FROM m;"],
            ),
            (
                "a named LOGIN hidden; b named LOGIN hidden",
                "a LOGIN; b LOGIN scram:x",
                &[("a", 1), ("b", 2)],
                &["the source hides its passwords, so role a needs one on the target"],
            ),
        ];
        for (source, target, made, expected) in cases {
            assert_eq!(outcome(source, target, made), expected, "{source} against {target}");
        }
    }
}
