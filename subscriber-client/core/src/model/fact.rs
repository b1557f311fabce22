//! One thing that is true of a schema. The queries in `schema/facts` give these.

use serde::{Deserialize, Serialize};

use super::older_definitions::as_newer_versions_print;
use super::options::SchemaOptions;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Fact {
    pub kind: String,
    pub name: String,
    /// The `key` of the object that it is part of.
    pub parent: Option<String>,
    pub definition: String,
    /// Where it differs, the object has to be dropped and created again.
    pub shape: Option<String>,
    /// `None` if no statement of pgmi's can make it.
    pub create: Option<String>,
    /// `None` if it does no harm that only the target has it.
    pub drop: Option<String>,
    /// For a definition that differs: the target's `undo`, then the source's `redo`. They stand in for `drop` and `create`.
    pub undo: Option<String>,
    pub redo: Option<String>,
    /// It comes from how the server or pgmi's role was set up, or from a failed statement, and not from the application.
    pub is_default: bool,
    /// It has a catalog row of its own, which the transaction that read it has written.
    pub is_recent: bool,
}

/// An object that stands for itself, named in a way that holds on both servers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ObjectName {
    pub catalog: String,
    pub name: String,
    pub identity: String,
    /// That of a schema is the schema itself.
    pub schema: Option<String>,
}

impl Fact {
    pub fn key(&self) -> String {
        format!("{} {}", self.kind, self.name)
    }

    pub fn counts_under(&self, options: SchemaOptions) -> bool {
        match self.kind.as_str() {
            "owner" => !options.no_owner,
            "grants" => !options.no_acl,
            "default privileges" => !options.no_owner && !options.no_acl,
            _ => true,
        }
    }

    /// Whether it counts only where both servers have it, since only some versions do.
    pub fn is_optional(&self) -> bool {
        self.create.is_none() && self.drop.is_none()
    }

    pub fn is_partition(&self) -> bool {
        self.shape.as_deref() == Some("partition")
    }

    /// How a message names it.
    pub fn shown(&self) -> String {
        match self.kind.as_str() {
            _ if self.is_partition() => format!("partition {}", self.name),
            "NOT NULL" | "row security" => self.key(),
            _ if ["of ", "on "].iter().any(|word| self.name.starts_with(word)) => {
                format!("the {}", self.key())
            }
            "setting" => format!("the {}", self.key()),
            _ => self.key(),
        }
    }

    /// Whether `twin` can get this definition without being dropped.
    pub fn can_alter(&self, twin: &Self) -> bool {
        twin.undo.is_some()
            && (self.shape == twin.shape || self.is_partition() || twin.is_partition())
    }

    /// The statements that give `twin` this definition.
    pub fn in_place_of(&self, twin: &Self) -> Option<String> {
        let (undo, redo) = if self.can_alter(twin) {
            (twin.undo.as_ref(), self.redo.as_ref().or(self.create.as_ref()))
        } else {
            (twin.drop.as_ref(), self.create.as_ref())
        };
        Some(format!("{} {}", undo.map_or("", String::as_str), redo?).trim().to_owned())
    }

    /// One definition may print in two ways, after a dump and a restore or on another version.
    pub fn reads_like(&self, twin: &Self) -> bool {
        self.definition == twin.definition
            || has_same_words(&self.kind, &self.definition, &twin.definition)
    }
}

pub fn has_same_words(kind: &str, one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|text| as_newer_versions_print(kind, text));
    if one == other {
        return true;
    }
    // A restore moves the cast of `varchar IN (...)` from the array to its elements.
    let [one, other] = [one, other].map(|text| text.replace("::text[]", "").replace("::text", ""));
    let has_sql_body = one.contains("\nBEGIN ATOMIC\n") || one.contains("\nRETURN ");
    match kind {
        "constraint" | "index" | "trigger" => one == other,
        // From 16 on, a query of one table prints its columns without the table's name.
        "rule" | "policy" => unqualified(&one).eq(unqualified(&other)),
        // The server prints such a body only with all its parentheses.
        "function" if has_sql_body => {
            let [one, other] = [one, other]
                .map(|text| unqualified(&text).collect::<String>().replace(['(', ')'], ""));
            one == other
        }
        _ => false,
    }
}

/// The words of a definition, each without what stands before its last dot.
fn unqualified(definition: &str) -> impl Iterator<Item = &str> {
    let words = definition.split_inclusive(|c: char| !(c.is_alphanumeric() || "_.\"".contains(c)));
    words.filter_map(|word| word.rsplit('.').next()).map(str::trim).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {

    #[test]
    fn only_what_a_restore_or_a_version_changes_is_no_difference() {
        for (kind, one, other, is_same) in [
            (
                "constraint",
                "v::text = ANY (ARRAY['a'::character varying]::text[])",
                "v::text = ANY (ARRAY['a'::character varying::text])",
                true,
            ),
            ("constraint", "(a OR b) AND c", "a OR b AND c", false),
            ("index", "ON a.t (x)", "ON b.t (x)", false),
            (
                "policy",
                "USING (id IN (SELECT u.id FROM u))",
                "USING (id IN (SELECT id FROM u))",
                true,
            ),
            ("function", "AS $$ SELECT a.x $$", "AS $$ SELECT b.x $$", false),
            ("column", "text", "text[]", false),
        ] {
            assert_eq!(super::has_same_words(kind, one, other), is_same, "{one}");
        }
    }
}
