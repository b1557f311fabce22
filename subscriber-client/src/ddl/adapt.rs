//! What the target runs for a statement of the source. This does no I/O.

use pgmi_core::model::captured::CapturedTable;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::lexer::Lexed;
use pgmi_core::model::options::SchemaOptions;
use pgmi_core::model::sql::{self, ident, literal};

use super::command::Command;
use super::stand_ins;
use crate::source::PLUGIN;

/// The bits of a rewrite's reason.
const PERSISTENCE: u32 = 1;
const COLUMN_TYPE: u32 = 4;

impl Command {
    pub fn is_about_publications(&self) -> bool {
        self.tag.ends_with(" PUBLICATION")
    }

    /// The materialized view that it fills or empties, as SQL writes its name.
    pub fn refreshed_view(&self) -> Option<&str> {
        let is_refresh =
            matches!(self.tag.as_str(), "REFRESH MATERIALIZED VIEW" | "CREATE MATERIALIZED VIEW");
        self.facts.outcome.objects.first().filter(|_| is_refresh).map(|view| view.identity.as_str())
    }

    /// Whether its rows come before it in the stream.
    pub fn fills_new_table(&self) -> bool {
        matches!(self.tag.as_str(), "CREATE TABLE AS" | "SELECT INTO")
    }

    pub fn is_grant(&self) -> bool {
        matches!(self.tag.as_str(), "GRANT" | "REVOKE")
    }

    /// Whether it may drop a table, a column, a view or a function.
    pub fn may_drop(&self) -> bool {
        let drops_a_property = |statement: &Lexed, at: usize| {
            ["default", "not", "constraint", "identity", "expression"]
                .iter()
                .any(|word| statement.has_at(at + 1, word))
        };
        self.tag.starts_with("DROP ")
            || self.tag.starts_with("ALTER ")
                && self.statement.as_ref().is_some_and(|statement| {
                    statement
                        .find_all("drop")
                        .any(|at| !drops_a_property(statement, at) || self.kind.cascades)
                })
    }

    /// Everybody may call a new function, so even with no grants this must follow.
    fn closes_routine(&self) -> bool {
        self.kind.is_about_routines
            && self.grant().is_some_and(|grant| grant.is_only_revoke_from_all())
    }

    /// The name of the partition that it attaches or detaches, as it was typed.
    pub fn partition(&self) -> Option<&str> {
        let statement = self.statement.as_ref().filter(|_| self.tag == "ALTER TABLE")?;
        let at = statement.find("attach partition").or(statement.find("detach partition"))? + 2;
        Some(statement.span(at..statement.end_of_name(at)))
    }

    /// Whether its rewrite may give rows other values on the target than it did on the source.
    pub fn computes_values(&self, adds_column: bool) -> bool {
        let reasons = self.rewrites.iter().fold(0, |reasons, rewrite| reasons | rewrite.reason);
        let has_expression = self
            .statement
            .as_ref()
            .is_none_or(|s| s.find_all("using").any(|at| !is_bare_cast(s, at + 1)));
        reasons & PERSISTENCE != 0
            || reasons != 0 && adds_column
            || reasons & COLUMN_TYPE != 0 && has_expression
    }

    /// `None` if nothing is to run. `former_schema` is where the object of a SET SCHEMA was, if that is known.
    pub fn sql(
        &self,
        options: SchemaOptions,
        former_schema: Option<&str>,
    ) -> Result<Option<String>> {
        // The server also counts a column as named, if that has the row type of another table in the same DROP.
        let named = || {
            self.drops
                .objects
                .iter()
                .filter(|object| object.is_named && !object.kind.ends_with(" column"))
        };
        let is_left_out = self.is_about_publications()
            || self.tag.ends_with(" SUBSCRIPTION")
            // One that fills its view runs beside the stream.
            || self.tag == "REFRESH MATERIALIZED VIEW" && !self.kind.has_no_data
            || !self.has_objects && self.drops.objects.is_empty() && self.tag != "DROP OWNED"
            || self.facts.extension.as_deref() == Some(PLUGIN)
            || self.tag == "DROP EXTENSION" && named().all(|object| object.identity == PLUGIN)
            || self.tag == "COMMENT" && self.kind.is_on_unreplicated_object
            || self.tag == "ALTER LARGE OBJECT"
            || self.tag == "ALTER TABLE" && self.kind.enables_repack_trigger
            || options.no_acl
                && (self.is_grant() && !self.closes_routine()
                    || self.tag == "ALTER DEFAULT PRIVILEGES");
        if is_left_out {
            return Ok(None);
        }
        if let Some(failure) = &self.facts.failure {
            return Err(Error::fatal(format!(
                "the source could not describe its objects: {failure}"
            )));
        }
        if let Some(grant) = self.grant() {
            return Ok((!grant.objects.is_empty()).then(|| grant.on(&grant.objects)));
        }
        if self.fills_new_table() {
            return Ok(self.facts.tables.iter().find(|table| table.is_created).map(create_table));
        }
        let is_drop = self.drops_by_name() && self.statement.is_some();
        if is_drop || self.tag == "DROP INDEX" || self.drops.has_others {
            let cascade = if self.kind.cascades { " CASCADE" } else { "" };
            // An aggregate that has no arguments is written with a star.
            let objects =
                sql::list(named().map(|object| match object.identity.strip_suffix("()") {
                    Some(name) if object.kind == "aggregate" => format!("{name}(*)"),
                    _ => object.identity.clone(),
                }));
            // The target never got an index whose concurrent build failed, nor an object that needed a temporary one.
            return Ok(
                (!objects.is_empty()).then(|| format!("{} IF EXISTS {objects}{cascade}", self.tag))
            );
        }
        let schema =
            if self.kind.sets_schema { former_schema } else { self.facts.schema.as_deref() };
        let qualified = schema.and_then(|schema| self.qualified(schema));
        let statement = qualified.as_ref().or(self.statement.as_ref()).ok_or_else(|| {
            Error::fatal("pgmi cannot tell which statement of the source this was")
        })?;
        Ok(match self.tag.as_str() {
            "CREATE INDEX" => Some(create_index(statement, self.facts.index.as_deref())),
            "CREATE MATERIALIZED VIEW" => Some(with_no_data(statement)),
            "CREATE EXTENSION" | "ALTER EXTENSION" => {
                Some(with_version(statement, self.facts.version.as_deref()))
            }
            "ALTER TABLE" if self.kind.detaches_partition => {
                let end =
                    statement.find("detach partition").map(|at| statement.end_of_name(at + 2));
                end.map(|end| statement.span(0..end).to_owned())
            }
            // The typed bound may depend on the clock.
            "ALTER TABLE"
                if let Some(at) = statement.find("attach partition")
                    && let Some(bound) = self
                        .facts
                        .last_attached
                        .as_ref()
                        .and_then(|table| table.bound.as_ref())
                    && self.session.has_standard_strings() =>
            {
                Some(statement.with(statement.end_of_name(at + 2)..statement.tokens.len(), bound))
            }
            "ALTER TABLE" if !self.facts.outcome.temporary.is_empty() => {
                Some(stand_ins::redirected(statement))
            }
            _ if options.no_owner => without_owner(statement),
            _ => Some(statement.text.clone()),
        })
    }
}

/// Whether the expression at this token is a column, perhaps cast to a type.
fn is_bare_cast(statement: &Lexed, at: usize) -> bool {
    let tokens = (at..statement.tokens.len())
        .take_while(|&at| statement.tokens[at].depth > 0 || statement.token(at) != ",");
    let tokens: Vec<&str> = tokens.map(|at| statement.token(at)).collect();
    let is_of_type =
        |token: &&str| token.starts_with(|c: char| c.is_alphanumeric() || "\"_.,()[]".contains(c));
    let is_column = |token: &str| {
        (0..at).any(|before| {
            statement.token(before).trim_matches('"') == token.trim_matches('"')
                && statement.has_at(before + 1, "type")
        })
    };
    match tokens.as_slice() {
        [column] => is_column(column),
        [column, ":", ":", kind @ ..] => {
            is_column(column)
                && kind.iter().all(is_of_type)
                && !kind
                    .iter()
                    .any(|word| ["at", "and", "or"].contains(&word.to_lowercase().as_str()))
        }
        _ => false,
    }
}

fn create_table(table: &CapturedTable) -> String {
    let columns = table.columns.iter().map(|column| {
        let collation =
            column.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
        format!("{} {}{collation}", ident(&column.name), column.r#type)
    });
    let unlogged = if table.is_logged { "" } else { "UNLOGGED " };
    let options = table.options.as_deref().unwrap_or_default();
    format!("CREATE {unlogged}TABLE {} ({}){options}", table.name.quoted(), sql::list(columns))
}

/// It cannot be concurrent inside a transaction, and the source's choice of a name may not be the target's.
fn create_index(statement: &Lexed, name: Option<&str>) -> String {
    let first = statement.find("index").map_or(0, |at| at + 1);
    let next = first + usize::from(statement.has_at(first, "concurrently"));
    statement.with(
        first..next,
        &name.filter(|_| statement.has_at(next, "on")).map(ident).unwrap_or_default(),
    )
}

/// It is filled beside the stream.
pub(super) fn with_no_data(statement: &Lexed) -> String {
    let end = statement.tokens.len();
    let clause = [("with data", 2), ("with no data", 3)]
        .into_iter()
        .find(|(words, count)| statement.has_at(end.saturating_sub(*count), words));
    statement.with(end - clause.map_or(0, |(_, count)| count)..end, "WITH NO DATA")
}

fn with_version(statement: &Lexed, version: Option<&str>) -> String {
    let keyword = match () {
        () if statement.starts_with("create extension") && statement.find("version").is_none() => {
            "VERSION"
        }
        () if statement.has_at(statement.tokens.len().saturating_sub(1), "update") => "TO",
        () => return statement.text.clone(),
    };
    version.map_or(statement.text.clone(), |version| {
        format!("{} {keyword} {}", statement.text, literal(version))
    })
}

fn without_owner(statement: &Lexed) -> Option<String> {
    if let Some(at) =
        statement.find("authorization").filter(|_| statement.starts_with("create schema"))
    {
        // With no name of its own, the schema is called after its owner.
        let is_unnamed = statement.has_at(at - 1, "schema") || statement.has_at(at - 1, "exists");
        return Some(
            statement.with(at..at + 2, if is_unnamed { statement.token(at + 1) } else { "" }),
        );
    }
    let is_clause = |&at: &usize| {
        !statement.has_at(at.saturating_sub(1), "rename") && statement.find("rename").is_none()
    };
    match statement.find_all("owner to").find(is_clause).filter(|_| statement.starts_with("alter"))
    {
        None => Some(statement.text.clone()),
        Some(at) if statement.token(at + 3) == "," => Some(statement.with(at..at + 4, "")),
        Some(at) if statement.token(at - 1) == "," => Some(statement.with(at - 1..at + 3, "")),
        Some(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use pgmi_core::model::captured::{Rewrite, StatementFacts};
    use pgmi_core::model::lexer::split;
    use pgmi_core::model::oid::SourceOid;
    use pgmi_core::model::sql::TableName;

    use super::*;
    use crate::ddl::kind::DdlKind;

    fn command(tag: &str, text: &str) -> Command {
        let facts = StatementFacts {
            index: Some("t_a_idx1".into()),
            version: Some("1.4".into()),
            ..StatementFacts::default()
        };
        Command {
            tag: tag.into(),
            statement: split(text, true).unwrap().pop(),
            kind: DdlKind::of(&split(text, true).unwrap()[0]),
            has_objects: true,
            facts,
            ..Command::default()
        }
    }

    #[test]
    fn a_statement_is_changed_only_where_the_target_needs_it() {
        for (tag, text, expected) in [
            (
                "CREATE INDEX",
                "CREATE UNIQUE INDEX CONCURRENTLY ON t (a)",
                Some("CREATE UNIQUE INDEX \"t_a_idx1\" ON t (a)"),
            ),
            (
                "CREATE INDEX",
                "create index concurrently if not exists i on t (a)",
                Some("create index if not exists i on t (a)"),
            ),
            (
                "ALTER TABLE",
                "ALTER TABLE p DETACH PARTITION s.c CONCURRENTLY",
                Some("ALTER TABLE p DETACH PARTITION s.c"),
            ),
            (
                "CREATE MATERIALIZED VIEW",
                "CREATE MATERIALIZED VIEW m AS TABLE t WITH DATA",
                Some("CREATE MATERIALIZED VIEW m AS TABLE t WITH NO DATA"),
            ),
            (
                "CREATE EXTENSION",
                "CREATE EXTENSION e CASCADE -- note",
                Some("CREATE EXTENSION e CASCADE VERSION '1.4'"),
            ),
            (
                "ALTER EXTENSION",
                "ALTER EXTENSION e UPDATE",
                Some("ALTER EXTENSION e UPDATE TO '1.4'"),
            ),
            ("ALTER TABLE", "ALTER TABLE t OWNER TO a", None),
            ("ALTER TABLE", "ALTER TABLE t OWNER TO a, ADD b int", Some("ALTER TABLE t ADD b int")),
            ("ALTER TABLE", "ALTER TABLE t ADD b int, OWNER TO a", Some("ALTER TABLE t ADD b int")),
            (
                "ALTER TABLE",
                "ALTER TABLE t RENAME COLUMN owner TO a",
                Some("ALTER TABLE t RENAME COLUMN owner TO a"),
            ),
            ("CREATE SCHEMA", "CREATE SCHEMA AUTHORIZATION a", Some("CREATE SCHEMA a")),
            ("CREATE SCHEMA", "CREATE SCHEMA s AUTHORIZATION a", Some("CREATE SCHEMA s")),
            ("GRANT", "GRANT ALL ON t TO a", None),
            ("ALTER PUBLICATION", "ALTER PUBLICATION p ADD TABLE t", None),
        ] {
            let sql = command(tag, text)
                .sql(SchemaOptions { no_owner: true, no_acl: true, is_way_back: false }, None)
                .unwrap();
            assert_eq!(sql.as_deref(), expected);
        }
    }

    #[test]
    fn a_rewrite_computes_values_unless_it_only_casts_columns() {
        for (clauses, reason, adds_column, expected) in [
            ("ALTER a TYPE int8", 4, false, false),
            (
                "ALTER \"a\" TYPE numeric(9, 2) USING a::numeric(9, 2), ALTER b TYPE text USING b",
                4,
                false,
                false,
            ),
            ("ALTER a TYPE int8 USING a::int8 + random()", 4, false, true),
            ("ALTER a TYPE date USING current_date", 4, false, true),
            ("ALTER a TYPE uuid USING gen_random_uuid()", 4, false, true),
            ("ALTER a TYPE int8, ADD b date DEFAULT now()", 4, true, true),
            ("ADD b int GENERATED ALWAYS AS (a) STORED", 2, false, false),
            ("SET LOGGED", 1, false, true),
            ("ADD b date DEFAULT now()", 0, true, false),
        ] {
            let mut command = command("ALTER TABLE", &format!("ALTER TABLE t {clauses}"));
            let name = TableName { schema: String::new(), name: String::new() };
            command.rewrites.push(Rewrite {
                level: 0,
                oid: SourceOid(1),
                name,
                reason,
                is_empty: false,
            });
            assert_eq!(command.computes_values(adds_column), expected, "{clauses}");
        }
    }
}
