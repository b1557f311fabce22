//! What the source's event triggers record of a DDL statement. `ddl/capture.sql` writes it.

use std::collections::BTreeMap;

use pgmi_wire::Relation;
use serde::{Deserialize, Serialize};

use super::fact::{Fact, ObjectName};
use super::oid::SourceOid;
use super::sql::TableName;

pub const CAPTURE_SCHEMA: &str = "pgmi_ddl";
pub const LOG_TABLE: &str = "log";

/// The settings that can change what a statement does. The target runs it with the source's.
pub const SETTINGS: [&str; 12] = [
    "TimeZone",
    "DateStyle",
    "IntervalStyle",
    "extra_float_digits",
    "bytea_output",
    "array_nulls",
    "xmloption",
    "standard_conforming_strings",
    "transform_null_equals",
    "default_table_access_method",
    "default_tablespace",
    "default_toast_compression",
];

/// The kinds of object that replayed DDL drops on the target only if the source has dropped them too. Any other
/// kind, such as an index or a trigger, cannot outlast the table or the column that it is on.
pub const GUARDED_KINDS: [&str; 10] = [
    "table",
    "table column",
    "view",
    "materialized view",
    "foreign table",
    "sequence",
    "function",
    "procedure",
    "aggregate",
    "type",
];

/// A query for the value that older rows have in the column `a` of `pg_attribute`, if it was added with a
/// default and no rewrite. A partitioned table keeps that on its leaves.
pub const OLD_ROWS_VALUE: &str = "WITH RECURSIVE tree (oid) AS ( \
        SELECT a.attrelid UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid) \
    SELECT (attmissingval::text::text[])[1] FROM tree, \
        LATERAL (SELECT * FROM pg_attribute WHERE attrelid = tree.oid AND attname = a.attname OFFSET 0) AS leaf \
    WHERE leaf.atthasmissing LIMIT 1";

/// By its name alone, which is enough to leave its rows out.
pub fn is_log(relation: &Relation) -> bool {
    relation.schema == CAPTURE_SCHEMA && relation.name == LOG_TABLE
}

/// A row of the log. Drops and rewrites come before their statement.
#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum LogEvent {
    /// The rows from here to the next statement are written by the extension's own script.
    ExtensionStart,
    Drop(Drops),
    Rewrite(Rewrite),
    Statement(Box<CapturedStatement>),
}

#[derive(Debug, Default, Deserialize)]
pub struct Drops {
    /// As in `CapturedStatement`.
    #[serde(default)]
    pub level: u32,
    pub objects: Vec<Dropped>,
    /// Whether the statement also names temporary objects.
    pub has_others: bool,
    /// Whether it has all objects of the `GUARDED_KINDS`. Version 1 of the capture lists only tables and their
    /// columns, beside the objects that the statement names.
    #[serde(default)]
    pub is_complete: bool,
}

#[derive(Debug, Deserialize)]
pub struct Dropped {
    pub kind: String,
    pub oid: SourceOid,
    pub identity: String,
    pub is_named: bool,
    #[serde(default)]
    pub schema: Option<String>,
    /// For a table or a column.
    pub table: Option<TableName>,
}

#[derive(Debug, Deserialize)]
pub struct Rewrite {
    /// As in `CapturedStatement`.
    #[serde(default)]
    pub level: u32,
    pub oid: SourceOid,
    pub name: TableName,
    /// The bits of `pg_event_trigger_table_rewrite_reason`.
    pub reason: u32,
    pub is_empty: bool,
}

#[derive(Debug, Default, Deserialize)]
pub struct CapturedStatement {
    /// It is the same in all events of one statement, and another in those of a statement that runs inside it.
    #[serde(default)]
    pub level: u32,
    pub xid: u64,
    pub tag: String,
    /// `None` if it reports no object.
    pub facts: Option<StatementFacts>,
    pub session: CapturedSession,
    /// Whether the text is a call stack, and not a query string.
    pub is_nested: bool,
    /// Among the text's statements that fire event triggers, from 1.
    #[serde(rename = "place")]
    pub number_in_text: usize,
    pub text_id: String,
    /// Version 2 of the capture gives only the one statement. Version 1 gave the whole text, or `None` if the
    /// transaction's last statement had the same. It may hold secrets, so never print it.
    pub text: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct CapturedSession {
    pub role: String,
    /// What SESSION_USER stood for. Version 1 of the capture did not say.
    #[serde(default)]
    pub login: Option<String>,
    /// Version 1 of the capture did not say.
    #[serde(default)]
    pub is_superuser: bool,
    pub path: Vec<String>,
    pub settings: BTreeMap<String, String>,
}

impl CapturedSession {
    pub fn has_standard_strings(&self) -> bool {
        self.settings.get("standard_conforming_strings").is_none_or(|value| value == "on")
    }
}

/// The source's catalog right after a statement.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct StatementFacts {
    /// Why the rest could not be read.
    pub failure: Option<String>,
    pub tables: Vec<CapturedTable>,
    /// The schema of its first object. This and the next are given only for a path of several schemas.
    pub schema: Option<String>,
    /// The relations that the words of its text name, if they are not in the path's first schema.
    pub found_later: Vec<TableName>,
    pub index: Option<String>,
    pub extension: Option<String>,
    pub version: Option<String>,
    /// A view that its transaction has created, as SQL writes its name.
    pub new_view: Option<String>,
    pub last_attached: Option<CapturedTable>,
    pub is_attached_empty: bool,
    /// The table, name and definition of each CHECK on a partition that was detached concurrently.
    pub checks: Vec<(String, String, String)>,
    /// Those of the statement's role, if it can create anything.
    pub default_privileges: Option<Vec<DefaultPrivilege>>,
    pub granted: Option<Granted>,
    pub outcome: CapturedOutcome,
}

/// What the target has to have after a statement, and what it may need to get there.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CapturedOutcome {
    /// Those that it has touched, or whose parts it has.
    pub objects: Vec<ObjectName>,
    /// Whether it has created them all.
    pub are_new: bool,
    /// The one topic of facts that it can concern, if there is only one.
    pub topic: Option<String>,
    /// `None` from version 1 of the capture, and where reading them would have waited for a lock.
    pub facts: Option<Vec<Fact>>,
    /// Each sequence that it has altered, as SQL writes its name, with its last value.
    pub positions: Vec<(String, i64)>,
    /// The settings with a dot in their name that it may have read.
    pub settings: BTreeMap<String, String>,
    /// Its session's temporary objects, if it names any.
    pub temporary: Vec<Fact>,
}

/// One way in which a role's default privileges differ from the built-in ones.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DefaultPrivilege {
    pub schema: Option<String>,
    pub kind: String,
    /// `None` is PUBLIC.
    pub grantee: Option<String>,
    pub privilege: String,
    pub is_grantable: bool,
    pub is_added: bool,
}

/// What the names in a GRANT or a REVOKE stood for. Its event names no object.
#[derive(Debug, Default, Deserialize)]
pub struct Granted {
    /// For each word that names a relation on the path, the schema in which it is found.
    pub schemas: BTreeMap<String, String>,
    /// For ALL ... IN SCHEMA: the schema and the name, as SQL writes it, of each such object in a schema that a word names.
    pub members: Vec<(String, String)>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct CapturedTable {
    pub oid: SourceOid,
    pub name: TableName,
    pub is_created: bool,
    pub is_altered: bool,
    pub is_logged: bool,
    pub bound: Option<String>,
    /// What follows the columns in CREATE TABLE.
    pub options: Option<String>,
    /// Only those that the transaction has added or changed.
    pub columns: Vec<CapturedColumn>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct CapturedColumn {
    pub name: String,
    pub r#type: String,
    pub collation: Option<String>,
    pub is_generated: bool,
    pub old_rows_value: Option<String>,
}

/// The names of the event triggers start with this.
pub const TRIGGER_PREFIX: &str = "!pgmi_ddl_";

/// A condition on a row of `pg_publication`, that it is one of these.
pub const IS_PUBLICATION: &str = "EXISTS (SELECT FROM pg_publication_rel \
    WHERE prpubid = pg_publication.oid AND prrelid::regclass::text = 'pgmi_ddl.log' AND pubname LIKE 'pgmi\\_ddl\\_%')";
