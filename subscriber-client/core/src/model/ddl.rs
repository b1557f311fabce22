//! A statement that waits in the target's state, and when it may run.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::oid::SourceOid;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Tables, and all that they need.
    BeforeRows,
    /// Indexes that were dropped for the load of this table.
    DroppedIndex(SourceOid),
    /// Indexes and keys, once the table has rows that are as new as they are.
    TableCopied(SourceOid),
    /// Triggers, policies and the like, after all copies.
    AllCopied,
    /// Foreign keys, once the stream has passed every table's snapshot.
    CaughtUp,
    /// What would act on replicated rows, once no more of them come.
    Cutover,
}

/// The catalog that holds an object on the source, and its OID there.
pub type Address = (u32, u32);

/// What a statement creates, in pg_dump's words.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct SchemaObject {
    pub kind: String,
    pub schema: Option<String>,
    pub name: String,
    pub owner: Option<String>,
    /// `None` for a part of another object, such as its grants.
    pub address: Option<Address>,
}

impl SchemaObject {
    /// pgmi's own kinds: the owner of an object, and a property of the database or of schema public.
    pub const OWNER: &str = "OWNER";
    pub const DATABASE: &str = "DATABASE";
    /// Enabling a trigger or a rule as on the source, and the validation of a foreign key that `--ddl` has added.
    pub const STATE: &str = "STATE OF";
    pub const VALIDATION: &str = "VALIDATION OF FOREIGN KEY";

    /// Whether it must commit with the script before it. Until then, a new object is that of pgmi's role, and anybody
    /// may call a new function.
    pub fn completes_previous(&self) -> bool {
        let is_on_routine = ["FUNCTION ", "PROCEDURE ", "AGGREGATE "]
            .iter()
            .any(|kind| self.name.starts_with(kind));
        self.is(Self::OWNER) || self.is("ACL") && is_on_routine
    }

    pub fn is(&self, kind: &str) -> bool {
        self.kind == kind
    }
}

impl fmt::Display for SchemaObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind.as_str() {
            Self::DATABASE => return f.write_str(&self.name),
            Self::OWNER => "the ownership of",
            "ACL" => "the grants on",
            "DEFAULT ACL" => "the",
            "COMMENT" => "the comment on",
            "FK CONSTRAINT" => "foreign key",
            kind => &kind.to_lowercase(),
        };
        write!(f, "{kind} {}", self.name)?;
        self.schema.iter().try_for_each(|schema| write!(f, " in schema {schema}"))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Script {
    pub sql: String,
    /// `None` for an index that was dropped for a load.
    pub object: Option<SchemaObject>,
    /// If it fails, that is a warning, because neither the rows nor another object need it.
    pub is_optional: bool,
}
