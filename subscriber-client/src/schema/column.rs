//! The source's definitions of columns, for the statements that give them to the target.

use pgmi_core::bind;
use pgmi_core::model::error::Result;
use pgmi_core::model::sql::{literal, pretty};
use pgmi_wire::Column;
use serde::Deserialize;

use crate::pg::Server;

/// A query that lacks only its WHERE clause.
pub const COLUMNS: &str = include_str!("columns.sql");

/// A row of `columns.sql`.
#[derive(Debug, Default, Deserialize)]
pub struct Definition {
    name: String,
    type_name: String,
    /// With its collation.
    r#type: String,
    is_required: bool,
    expression: Option<String>,
    identity: Option<String>,
    pub definition: String,
    /// What the rows that were there got, if it was added with a default that is not volatile.
    old_rows_value: Option<String>,
    /// The statement that creates the sequence of its default.
    pub sequence: Option<String>,
}

/// The statements for one new column of the target.
pub struct Addition {
    pub now: String,
    /// What must wait until the stream has brought the old rows' values.
    pub later: Option<String>,
}

impl Definition {
    /// A column that the source has changed since, or that cannot be read now, gets only its type.
    pub fn of(columns: &[&Column], table: u32, source: &Server) -> Vec<Self> {
        let names: Vec<&String> = columns.iter().map(|column| &column.name).collect();
        let mut found = Self::read(source, table, &names).unwrap_or_default().into_iter();
        let define = |column: &&Column| {
            found.next().flatten().filter(|own| own.type_name == column.type_name).unwrap_or_else(
                || {
                    let (name, r#type) = (pretty(&column.name), column.type_name.clone());
                    Self { definition: format!("{name} {type}"), name, r#type, ..Self::default() }
                },
            )
        };
        columns.iter().map(define).collect()
    }

    /// One for each name, or `None` where the table has no such column.
    fn read(source: &Server, table: u32, names: &[&String]) -> Result<Vec<Option<Self>>> {
        let query = format!(
            "SELECT (SELECT to_json(c) FROM (SELECT c.*, ( \
                 SELECT 'CREATE SEQUENCE IF NOT EXISTS ' || refobjid::regclass || '; ' FROM pg_attrdef a JOIN pg_depend ON objid = a.oid \
                 JOIN pg_sequence ON seqrelid = refobjid \
                 WHERE adrelid = $1 AND adnum = attnum AND classid = a.tableoid AND refclassid = 'pg_class'::regclass LIMIT 1) AS sequence \
             FROM ({COLUMNS} WHERE attrelid = $1 AND attname = wanted) AS c) AS c) \
             FROM unnest($2::text[]) WITH ORDINALITY AS w (wanted, place) ORDER BY place"
        );
        let mut source = source.connect()?;
        // Printing a default waits for the table's lock.
        let queries = [
            "SELECT set_config('lock_timeout', '2s', true)".into(),
            source.spell(bind!(query, table, names)).column_as_json(),
        ];
        source.run_all(queries)?.pop().unwrap_or_default().json()
    }

    pub fn add_to(&self, table: &str) -> Addition {
        let Self { name, r#type, is_required, expression, definition, .. } = self;
        let add = format!("ALTER TABLE {table} ADD COLUMN");
        let alter = format!("ALTER TABLE {table} ALTER COLUMN {name}");
        let set_default =
            expression.as_ref().map(|expression| format!(" {alter} SET DEFAULT {expression};"));
        let sequence = self.sequence.as_deref().unwrap_or_default();
        let is_computed = expression.is_some() || self.identity.is_some();
        let (now, later) = match &self.old_rows_value {
            Some(value) => {
                let required = if *is_required { " NOT NULL" } else { "" };
                let then = set_default.unwrap_or(format!(" {alter} DROP DEFAULT;"));
                (format!("{add} {name} {type}{required} DEFAULT {};{then}", literal(value)), None)
            }
            None if is_computed && *is_required => (format!("{add} {definition};"), None),
            // The default may have come after the column, and then the old rows have none.
            None if is_computed => {
                (format!("{add} {name} {type};{}", set_default.unwrap_or_default()), None)
            }
            None => {
                let nullable = definition
                    .strip_suffix(" NOT NULL")
                    .filter(|_| *is_required)
                    .unwrap_or(definition);
                (
                    format!("{add} {nullable};"),
                    is_required.then(|| format!("{alter} SET NOT NULL;")),
                )
            }
        };
        Addition { now: format!("{sequence}{now}"), later }
    }
}
