//! The code that writing to a table can run, and the role that it has to run as.
//!
//! Code of an ordinary role must not get the rights of pgmi's role. So a table that has any is written as its owner, in
//! a restricted operation, as native replication writes every table. That is slower, and other tables are spared it.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::bind;
use crate::model::error::{Error, Result};
use crate::model::oid::{RoleOid, TargetOid};

pub const CODE_OF_TABLE: &str = include_str!("code_of_table.sql");

/// The error of `Code::check` has these words.
pub const NEW_CODE: &str = "pgmi has not seen this code of the table";

/// What is known of a table that an untrusted role may have code on.
#[derive(Debug, Deserialize)]
pub struct Code {
    pub table: TargetOid,
    owner: RoleOid,
    owner_name: String,
    is_owner_untrusted: bool,
    may_act_as_owner: bool,
    forces_row_security: bool,
    /// Those that must not run as pgmi's role.
    pieces: Vec<Piece>,
    /// The hashes of all its expressions and triggers, and the tables and the types that can have them.
    known: Vec<i32>,
    members: Vec<u32>,
    domains: Vec<u32>,
}

#[derive(Debug, Default, Deserialize)]
struct Piece {
    kind: String,
    /// It runs only if this column gets no value.
    default_of: Option<i16>,
    /// It runs when a value of this column is read, since it belongs to a domain inside the column's type.
    nested_in: Option<i16>,
    /// A role that lacks the rights of the table's owner, and what it has written.
    stranger: Option<(String, String)>,
}

/// How the statements on a table run, if not as pgmi's role.
#[derive(Debug, Clone, PartialEq)]
pub struct Restriction {
    pub role: RoleOid,
    /// The table, if its row security applies to its owner too. That is switched off around the statements.
    pub forced_table: Option<String>,
}

impl Restriction {
    pub fn before(&self) -> Option<String> {
        self.forced_table
            .as_ref()
            .map(|table| format!("ALTER TABLE {table} NO FORCE ROW LEVEL SECURITY"))
    }

    pub fn after(&self) -> Option<String> {
        self.forced_table
            .as_ref()
            .map(|table| format!("ALTER TABLE {table} FORCE ROW LEVEL SECURITY"))
    }
}

impl Code {
    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn is_nested_in(&self, column: i16) -> bool {
        self.pieces.iter().any(|piece| piece.nested_in == Some(column))
    }

    /// Whether a write that gives every column a value can run any.
    pub fn always_runs(&self) -> bool {
        self.pieces.iter().any(|piece| piece.default_of.is_none())
    }

    /// Fails if the table's owner has rights that the author of some of its code lacks.
    pub fn check_authors(&self, table: &str, is_sent: impl Fn(i16) -> bool) -> Result<()> {
        let mut running =
            self.pieces.iter().filter(|piece| !piece.default_of.is_some_and(&is_sent));
        let Some((role, what)) = running.find_map(|piece| piece.stranger.as_ref()) else {
            return Ok(());
        };
        Err(refusal_of_author(&format!("writing to {table}"), what, role, &self.owner_name))
    }

    /// For writes that give a value to the columns that meet `is_sent`. It fails if no role is safe to write as.
    pub fn restriction(
        &self,
        table: &str,
        is_sent: impl Fn(i16) -> bool,
    ) -> Result<Option<Restriction>> {
        let running: Vec<&Piece> =
            self.pieces.iter().filter(|piece| !piece.default_of.is_some_and(&is_sent)).collect();
        if running.is_empty() {
            return Ok(None);
        }
        self.check_authors(table, is_sent)?;
        let owner = &self.owner_name;
        let connect = format!("connect to the target as role {owner}");
        if running.iter().any(|piece| piece.kind == "rule") {
            let cause = format!(
                "{table} has a rule of role {owner} that fires on a replica, which pgmi cannot run as that role"
            );
            return Err(Error::stop(cause, connect));
        }
        if !self.may_act_as_owner {
            let cause = format!(
                "writing to {table} runs code of role {owner}, and pgmi's role may not act as that one"
            );
            return Err(Error::stop(
                cause,
                format!("make pgmi's role a member of {owner} on the target, or {connect}"),
            ));
        }
        Ok(Some(Restriction {
            role: self.owner,
            forced_table: self.forces_row_security.then(|| table.to_owned()),
        }))
    }

    /// A statement that fails if an untrusted role has given the table code since this was read. `None` if none can.
    /// It is safe under any `search_path`.
    pub fn check(&self) -> Option<(&'static str, Vec<Option<String>>)> {
        static CHECK: LazyLock<String> = LazyLock::new(|| {
            format!(
                "SELECT pg_catalog.concat('{NEW_CODE}: ', kind)::int4 FROM ( \
                     SELECT own.* FROM pg_catalog.unnest($1::oid[]) AS member (oid), LATERAL ({CODE_OF_TABLE}) AS own (kind, tree, function, default_of) \
                     WHERE default_of IS NULL OR member.oid = $4::oid \
                     UNION ALL SELECT 'domain', conbin::text, 0, NULL FROM pg_catalog.pg_constraint \
                     WHERE contypid = ANY ($2::oid[]) AND conbin IS NOT NULL OFFSET 0) AS piece \
                 WHERE pg_catalog.hashtext(pg_catalog.concat(tree, function)) <> ALL ($3::int4[])"
            )
        });
        let can_change =
            self.is_owner_untrusted && !self.members.is_empty() || !self.domains.is_empty();
        can_change.then(|| {
            (
                CHECK.as_str(),
                bind!("", self.members, self.domains, self.known, self.table).parameters,
            )
        })
    }

    pub fn owner_name(&self) -> &str {
        &self.owner_name
    }
}

pub fn refusal_of_author(action: &str, what: &str, author: &str, owner: &str) -> Error {
    Error::stop(
        format!(
            "{action} runs {what} of role {author}, which must not get the rights of its owner {owner}"
        ),
        format!(
            "give both one owner, with ALTER ... OWNER TO on both servers, or connect to the target as role {author}"
        ),
    )
}

/// Under `--no-owner`, all that pgmi creates is its own role's, and runs with that role's rights.
pub fn refusal_of_no_owner(what: &str, user: &str) -> Error {
    Error::stop(
        format!(
            "--no-owner would give {what}, which is an ordinary role's on the source, the rights of superuser {user}"
        ),
        "connect to the target as the ordinary role that is to own everything, or keep the owners with --owner",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_written_as_its_owner_only_if_untrusted_code_runs() {
        let piece = |kind: &str, default_of: Option<i16>, is_strange: bool| Piece {
            kind: kind.into(),
            default_of,
            stranger: is_strange.then(|| ("lib".into(), "function f()".into())),
            ..Piece::default()
        };
        // Column 1 is sent, and column 2 is not.
        for (pieces, may_act_as_owner, expected) in [
            (vec![], false, Ok(false)),
            (vec![piece("default", Some(1), true)], false, Ok(false)),
            (vec![piece("default", Some(2), false)], true, Ok(true)),
            (vec![piece("CHECK", None, false), piece("default", Some(1), true)], true, Ok(true)),
            (vec![piece("CHECK", None, false)], false, Err("a member of app")),
            (vec![piece("index", None, true)], true, Err("as role lib")),
            (vec![piece("rule", None, false)], true, Err("as role app")),
        ] {
            let code = Code {
                table: TargetOid(1),
                owner: RoleOid(2),
                owner_name: "app".into(),
                is_owner_untrusted: true,
                may_act_as_owner,
                forces_row_security: false,
                pieces,
                known: Vec::new(),
                members: Vec::new(),
                domains: Vec::new(),
            };
            match (code.restriction("t", |column| column == 1), expected) {
                (Ok(found), Ok(is_restricted)) => {
                    assert_eq!(found.is_some(), is_restricted, "{code:?}")
                }
                (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
                (found, _) => panic!("{found:?} for {code:?}"),
            }
        }
    }
}
