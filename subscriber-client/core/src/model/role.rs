//! A server's roles, and how those that a database uses differ between two servers.
//!
//! A database uses the roles that own something in it or were granted something there, and all their members.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::server_difference::{ServerDifference, ServerPart};
use super::sql::{self, literal, pretty};

/// The beginnings of the names of the roles that managed services make for themselves. No other server can have them.
const OF_SERVICES: [&str; 12] = [
    "rds_",
    "rdsadmin",
    "rdsrepladmin",
    "rdstopmgr",
    "cloudsql",
    "alloydb",
    "azure_",
    "azuresu",
    "neon_superuser",
    "cloud_admin",
    "supabase_",
    "_aiven",
];

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Role {
    pub oid: u32,
    pub name: String,
    /// The database's catalog names it.
    pub is_named: bool,
    /// It is the role that made the server.
    pub is_bootstrap: bool,
    /// pgmi connects as it.
    pub is_own: bool,
    /// The keywords of CREATE ROLE that are true of it, such as LOGIN and INHERIT.
    pub attributes: BTreeSet<String>,
    pub connection_limit: Option<u32>,
    pub valid_until: Option<String>,
    /// Those for all databases, each with its value as SET takes it.
    pub settings: BTreeMap<String, String>,
    pub member_of: BTreeMap<String, Membership>,
    pub password: Password,
    pub comment: Option<String>,
    /// Its privileges on settings, such as `SET ON PARAMETER jit`, and whether it may pass each on.
    pub parameters: BTreeMap<String, bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub struct Membership {
    pub admin: bool,
    pub inherit: bool,
    pub set: bool,
}

/// pgmi reads only a digest of the stored hash, which could itself be used to log in or to guess the password.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Password {
    /// Only a superuser may read passwords.
    #[default]
    Hidden,
    Absent,
    Md5(String),
    /// One password has another hash each time that it is set.
    Scram(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct RoleComparison {
    /// In an order in which their statements can be run.
    pub differences: Vec<ServerDifference>,
    /// The roles that can log in, and whose passwords may or may not be the same.
    pub unknown_passwords: Vec<String>,
}

impl Role {
    pub fn has(&self, attribute: &str) -> bool {
        self.attributes.contains(attribute)
    }

    fn shown(&self) -> String {
        pretty(&self.name)
    }

    fn difference(&self, what: String, statements: &str) -> ServerDifference {
        ServerDifference::mended_by(ServerPart::Role(self.name.clone()), what, statements)
    }

    /// The statements that make it with all but its password and its memberships.
    pub fn creation(&self) -> String {
        let fresh = Self { attributes: ["INHERIT".to_owned()].into(), ..Self::default() };
        let words = ["CREATE ROLE".to_owned(), self.shown()].into_iter();
        let create = format!("{};", sql::join(words.chain(self.clauses_for(&fresh)), " "));
        let settings = self.settings_for(&fresh).into_iter().map(|(_, statement)| statement);
        sql::join([create].into_iter().chain(settings), " ")
    }

    /// The clauses that give `twin` its attributes. One that is right is left out, since naming it can take a superuser.
    fn clauses_for(&self, twin: &Self) -> Vec<String> {
        let mut clauses: Vec<String> =
            self.attributes.difference(&twin.attributes).cloned().collect();
        clauses
            .extend(twin.attributes.difference(&self.attributes).map(|word| format!("NO{word}")));
        if self.connection_limit != twin.connection_limit {
            clauses
                .push(format!("CONNECTION LIMIT {}", self.connection_limit.map_or(-1, i64::from)));
        }
        if self.valid_until != twin.valid_until {
            let time = self.valid_until.as_deref().unwrap_or("infinity");
            clauses.push(format!("VALID UNTIL {}", literal(time)));
        }
        clauses
    }

    /// Each setting that `twin` has otherwise, with the statement that mends that.
    fn settings_for<'a>(&'a self, twin: &'a Self) -> Vec<(&'a String, String)> {
        let keys: BTreeSet<&String> = self.settings.keys().chain(twin.settings.keys()).collect();
        let differing =
            keys.into_iter().filter(|key| self.settings.get(*key) != twin.settings.get(*key));
        let statement = |key: &String| match self.settings.get(key) {
            Some(value) => format!("ALTER ROLE {} SET {} = {value};", self.shown(), pretty(key)),
            None => format!("ALTER ROLE {} RESET {};", self.shown(), pretty(key)),
        };
        differing.map(|key| (key, statement(key))).collect()
    }

    pub fn lacking_password(&self, what: String) -> ServerDifference {
        let fix = format!(
            "in psql on the target, set it with \\password {}, or run that role's ALTER ROLE from pg_dumpall --roles-only",
            self.shown()
        );
        ServerDifference::new(ServerPart::Role(self.name.clone()), what, fix)
    }

    fn compare_passwords(&self, twin: &Self, found: &mut RoleComparison) {
        use Password::{Absent, Hidden, Md5, Scram};
        let name = self.shown();
        let set_it = |what: String| self.lacking_password(what);
        match (&self.password, &twin.password) {
            (own, other) if own == other && *own != Hidden => {}
            (Md5(_) | Scram(_), Absent) => found
                .differences
                .push(set_it(format!("role {name} has a password only on the source"))),
            (Md5(_), Md5(_)) => found
                .differences
                .push(set_it(format!("role {name} has another password on the target"))),
            (Absent, Md5(_) | Scram(_)) => found.differences.push(self.difference(
                format!("role {name} has a password only on the target"),
                &format!("ALTER ROLE {name} PASSWORD NULL;"),
            )),
            _ => found.unknown_passwords.push(name),
        }
    }
}

pub fn is_predefined(name: &str) -> bool {
    name.starts_with("pg_")
}

pub fn is_of_service(name: &str) -> bool {
    OF_SERVICES.iter().any(|start| name.starts_with(start))
}

/// The roles that the catalog names, and their members at any depth.
pub fn used(roles: &[Role]) -> BTreeSet<&str> {
    let named = roles.iter().filter(|role| role.is_named && !is_of_service(&role.name));
    let mut used: BTreeSet<&str> = named.map(|role| role.name.as_str()).collect();
    loop {
        let members: Vec<&str> = roles
            .iter()
            .filter(|role| !used.contains(role.name.as_str()) && !is_of_service(&role.name))
            .filter(|role| role.member_of.keys().any(|group| used.contains(group.as_str())))
            .map(|role| role.name.as_str())
            .collect();
        if members.is_empty() {
            return used;
        }
        used.extend(members);
    }
}

/// `has_options` says that the target knows the INHERIT and SET options of a membership.
pub fn compare(source: &[Role], target: &[Role], has_options: bool) -> RoleComparison {
    let used = used(source);
    let by_name = |roles| -> BTreeMap<&str, &Role> {
        <[Role]>::iter(roles).map(|role| (role.name.as_str(), role)).collect()
    };
    let (wanted, present) = (by_name(source), by_name(target));
    // These were given their rights for the move, or by whoever set the server up.
    let is_set_up = |name: &str| {
        is_predefined(name)
            || is_of_service(name)
            || wanted
                .get(name)
                .into_iter()
                .chain(present.get(name))
                .any(|role| role.is_own || role.is_bootstrap)
    };
    let mut found = RoleComparison::default();
    for role in wanted.values().filter(|role| used.contains(role.name.as_str())) {
        let name = role.shown();
        let is_compared = !is_set_up(&role.name);
        let Some(twin) = present.get(role.name.as_str()) else {
            let what = format!("the target lacks role {name}");
            found.differences.extend(is_compared.then(|| role.difference(what, &role.creation())));
            if is_compared && role.has("LOGIN") {
                role.compare_passwords(
                    &Role { password: Password::Absent, ..Role::default() },
                    &mut found,
                );
            }
            continue;
        };
        let clauses = role.clauses_for(twin).join(" ");
        if is_compared && !clauses.is_empty() {
            let what =
                format!("role {name} has other attributes on the target, where it lacks {clauses}");
            found.differences.push(role.difference(what, &format!("ALTER ROLE {name} {clauses};")));
        }
        // The application may connect as pgmi's role too, and then needs the settings that it had.
        let counts = |key: &String| is_compared || role.is_named && role.settings.contains_key(key);
        for (key, statement) in role.settings_for(twin).into_iter().filter(|(key, _)| counts(key)) {
            let what = format!("role {name} has another {key} on the target");
            found.differences.push(role.difference(what, &statement));
        }
        if is_compared && role.has("LOGIN") {
            role.compare_passwords(twin, &mut found);
        }
    }
    let names: BTreeSet<&str> = wanted.keys().chain(present.keys()).copied().collect();
    for member in names.into_iter().filter(|name| !is_set_up(name)) {
        let (own, twin) = (wanted.get(member), present.get(member));
        let counts = |group: &&String| match is_predefined(group) {
            true => used.contains(member),
            false => used.contains(group.as_str()),
        };
        let groups = own.into_iter().chain(twin).flat_map(|role| role.member_of.keys());
        for group in groups.filter(counts).collect::<BTreeSet<&String>>() {
            let [wanted, present] = [own, twin].map(|role| role?.member_of.get(group).copied());
            found.differences.extend(compare_membership(
                (member, group),
                wanted,
                present,
                has_options,
            ));
        }
    }
    found
}

fn compare_membership(
    (member, group): (&str, &str),
    wanted: Option<Membership>,
    present: Option<Membership>,
    has_options: bool,
) -> Option<ServerDifference> {
    let part = ServerPart::Role(member.to_owned());
    let granted = Some(group.to_owned());
    let (member, group) = (pretty(member), pretty(group));
    let grant = |Membership { admin, inherit, set }: Membership| match (has_options, admin) {
        (true, _) if admin || !inherit || !set || present.is_some() => {
            format!("GRANT {group} TO {member} WITH ADMIN {admin}, INHERIT {inherit}, SET {set};")
        }
        (_, true) => format!("GRANT {group} TO {member} WITH ADMIN OPTION;"),
        _ if present.is_some() => format!("REVOKE ADMIN OPTION FOR {group} FROM {member};"),
        _ => format!("GRANT {group} TO {member};"),
    };
    let (how, statement) = match (wanted, present) {
        (Some(wanted), None) => ("only on the source", grant(wanted)),
        (None, Some(_)) => ("only on the target", format!("REVOKE {group} FROM {member};")),
        (Some(wanted), Some(present))
            if wanted.admin != present.admin || has_options && wanted != present =>
        {
            ("with other options on the target", grant(wanted))
        }
        _ => return None,
    };
    let what = format!("role {member} is a member of {group} {how}");
    Some(ServerDifference { group: granted, ..ServerDifference::mended_by(part, what, &statement) })
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Each role is its name and then words: `named`, `own`, an attribute, `in:GROUP`, `admin:GROUP`, `md5:X`, `scram:X`,
    /// `hidden`, `oid:N` or `KEY=VALUE`.
    pub fn roles(list: &str) -> Vec<Role> {
        let role = |text: &str| {
            let mut words = text.split_whitespace();
            let mut role = Role {
                name: words.next().unwrap().into(),
                attributes: ["INHERIT".to_owned()].into(),
                password: Password::Absent,
                ..Role::default()
            };
            for word in words {
                match word.split_once([':', '=']) {
                    Some((how @ ("in" | "admin"), group)) => {
                        let membership =
                            Membership { admin: how == "admin", inherit: true, set: true };
                        role.member_of.insert(group.into(), membership);
                    }
                    Some(("oid", oid)) => role.oid = oid.parse().unwrap(),
                    Some(("md5", hash)) => role.password = Password::Md5(hash.into()),
                    Some(("scram", hash)) => role.password = Password::Scram(hash.into()),
                    Some((key, value)) => drop(role.settings.insert(key.into(), value.into())),
                    None if word == "named" => role.is_named = true,
                    None if word == "own" => role.is_own = true,
                    None if word == "hidden" => role.password = Password::Hidden,
                    None => drop(role.attributes.insert(word.into())),
                }
            }
            role
        };
        list.split_terminator(';').map(role).collect()
    }

    #[test]
    fn each_difference_in_a_used_role_gets_its_statement() {
        let cases: [(&str, &str, &[&str]); 13] = [
            (
                "a named LOGIN work_mem='1MB'",
                "",
                &["CREATE ROLE a LOGIN; ALTER ROLE a SET work_mem = '1MB';"],
            ),
            ("unused LOGIN", "other SUPERUSER", &[]),
            ("a named", "a LOGIN", &["ALTER ROLE a NOLOGIN;"]),
            ("a named", "a work_mem='1MB'", &["ALTER ROLE a RESET work_mem;"]),
            (
                "g named; m in:g; n in:m",
                "g",
                &["CREATE ROLE m;", "CREATE ROLE n;", "GRANT g TO m;", "GRANT m TO n;"],
            ),
            (
                "g named; gone",
                "g; gone in:g; new in:g",
                &["REVOKE g FROM gone;", "REVOKE g FROM new;"],
            ),
            ("g named; m in:g", "g; m admin:g", &["REVOKE ADMIN OPTION FOR g FROM m;"]),
            ("a named in:elsewhere in:pg_monitor; elsewhere", "a", &["GRANT pg_monitor TO a;"]),
            ("a named in:rds_iam; rds_iam; rdsadmin named", "a", &[]),
            ("g named; mover own REPLICATION in:g", "g; loader own in:g", &[]),
            (
                "a named own REPLICATION search_path='a'",
                "a timezone='UTC'",
                &["ALTER ROLE a SET search_path = 'a';"],
            ),
            ("a named LOGIN", "a LOGIN scram:x", &["ALTER ROLE a PASSWORD NULL;"]),
            ("a named scram:x", "a", &[]),
        ];
        for (source, target, expected) in cases {
            let found = compare(&roles(source), &roles(target), false).differences;
            let fixes: Vec<&str> = found
                .iter()
                .map(|own| own.fix.trim_start_matches("on the target, run: "))
                .collect();
            assert_eq!(fixes, expected, "{source} against {target}");
        }
    }

    #[test]
    fn passwords_differ_only_where_that_can_be_known() {
        for (source, target, differences, unknown) in [
            ("scram:x", "scram:x", 0, 0),
            ("scram:x", "scram:y", 0, 1),
            ("md5:x", "scram:y", 0, 1),
            ("md5:x", "md5:y", 1, 0),
            ("scram:x", "", 1, 0),
            ("hidden", "", 0, 1),
            ("hidden", "hidden", 0, 1),
            ("", "", 0, 0),
        ] {
            let [source, target] =
                [source, target].map(|own| roles(&format!("a named LOGIN {own}")));
            let found = compare(&source, &target, true);
            let counts = (found.differences.len(), found.unknown_passwords.len());
            assert_eq!(counts, (differences, unknown), "{source:?} against {target:?}");
        }
    }
}
