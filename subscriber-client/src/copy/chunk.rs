//! Reads some of a table's rows from the source, at the snapshot, ready to load.

use pgmi_core::model::blocks::BlockRange;
use pgmi_core::model::error::{Error, Result, SqlState};
use pgmi_core::model::oid::SourceOid;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql::{self, TableName, ident, literal};
use pgmi_wire::Rows;

use super::job::CopyJob;
use super::row_source::RowSource;
use crate::source::{RowQuery, Snapshot};

/// A scan that can begin again where it stopped shares the advisory lock with this first key.
const SCAN_LOCK: i32 = 0x7067_6d73;

/// A query for the process ids of those scans.
pub fn scans() -> String {
    format!(
        "SELECT pid FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND classid = {SCAN_LOCK} AND usename = session_user"
    )
}

pub struct Selection<'a> {
    pub job: &'a CopyJob,
    /// The job's table, or one of its partitions.
    pub relation: SourceOid,
    pub condition: String,
}

impl<'a> Selection<'a> {
    pub fn of_blocks(job: &'a CopyJob, blocks: BlockRange) -> Self {
        let condition = if job.plan.can_be_split { blocks.condition() } else { "true".to_owned() };
        Self { job, relation: blocks.relation, condition }
    }
    /// The relation's name, and its OID with those of its partitions.
    fn members(&self) -> (&TableName, Vec<SourceOid>) {
        let table = &self.job.plan.table;
        match self.job.plan.relation(self.relation) {
            Some(leaf) if leaf.oid != table.oid() => (&leaf.name, vec![leaf.oid]),
            _ => (&table.name, table.fingerprint.oids().collect()),
        }
    }

    /// The FROM and WHERE of a query. It must run under the user's `search_path`, since planning it can
    /// inline an index's function.
    pub fn rows(&self) -> String {
        let plan = &self.job.plan;
        let is_partitioned = plan.table.is_partitioned && self.relation == plan.table.oid();
        let from = self.members().0.own_rows(is_partitioned);
        format!("{from} WHERE ({}) AND ({})", plan.filter, self.condition)
    }

    /// For `receive`. Its boolean says whether the relation still has the name and the storage that the
    /// snapshot knows.
    pub fn row_query(&self) -> RowQuery {
        let relation = &self.job.mapping.relation;
        let shapes = relation.columns.iter().map(|column| column.type_shape.clone()).collect();
        RowQuery {
            statements: self.statements("", &self.query(None)),
            shapes,
            is_text: relation.text,
        }
    }

    /// As `row_query`, with the rows in the order of their blocks, and each with its `ctid` after its values.
    pub fn scan_query(&self) -> RowQuery {
        let mut query = self.row_query();
        query.shapes.push("tid".to_owned());
        let setup = format!(
            ", pg_catalog.set_config('max_parallel_workers_per_gather', '0', true), pg_catalog.pg_advisory_xact_lock_shared({SCAN_LOCK}, 0)"
        );
        // Its rows commit before its boolean arrives, so they must not be those of another table with this name.
        let select = format!("{} AND tableoid = {}::oid", self.query(Some("ctid")), self.relation);
        RowQuery { statements: self.statements(&setup, &select), ..query }
    }

    /// `setup` continues the select list of a statement before the COPY.
    fn statements(&self, setup: &str, query: &str) -> String {
        let (name, oids) = self.members();
        // To an older snapshot, a table that has been rewritten looks empty.
        format!(
            "{}; SET LOCAL synchronize_seqscans = off; SELECT {}{setup}; COPY ({query}) TO STDOUT (FORMAT binary); \
             SET LOCAL search_path = ''; \
             SELECT (to_regclass({})::oid IS NOT DISTINCT FROM {}::oid AND NOT EXISTS (SELECT FROM pg_class \
                 WHERE oid = ANY (ARRAY[{}]::oid[]) AND relfilenode <> coalesce(pg_relation_filenode(oid), 0)))::text; \
             COMMIT",
            self.job.snapshot().begin_statements().join("; "),
            settings::user_search_path(Scope::Transaction),
            literal(name.quoted()),
            self.relation,
            sql::list(oids),
        )
    }

    fn query(&self, last_column: Option<&str>) -> String {
        let job = self.job;
        let is_text = self.job.mapping.relation.text;
        let columns = job.plan.table.columns.iter().map(|column| ident(&column.name));
        let prints_here = is_text && job.export_schema.is_none();
        let columns = columns.map(|name| if prints_here { sql::printed(&name) } else { name });
        let columns = columns.chain(last_column.map(str::to_owned));
        let names = if is_text { settings::PRINTS_QUALIFIED_NAMES } else { "true" };
        let select = format!("SELECT {} FROM {} AND {names}", sql::list(columns), self.rows());
        let Some(schema) = &job.export_schema else { return select };
        let select = literal(select);
        let compression = job.setup.options.compression.name();
        format!(
            "SELECT {}.pgmi_export({select}::text, '{compression}'::text, {is_text})",
            ident(schema)
        )
    }
}

/// Keeps to `--max-rate`. Call it before these blocks are asked for. A table that comes in one scan is paced by `receive`.
pub fn wait_for_turn(job: &CopyJob, blocks: BlockRange) -> Result<()> {
    let bytes = if job.plan.reads_ranges() { job.plan.bytes_in(blocks) } else { 0 };
    job.setup.source.throttle().take(bytes, job.setup.interrupt())
}

/// Reads the rows of one selection's query. After an error, close the connection.
pub fn receive(
    job: &CopyJob,
    source: &mut RowSource,
    mut take: impl FnMut(Rows) -> Result<()>,
) -> Result<()> {
    /// About what a row takes in its table beyond its size as binary COPY.
    const ROW_HEADER_BYTES: usize = 16;
    let take = |rows: Rows| {
        if !job.plan.reads_ranges() {
            let bytes = rows.copy_tuples().len() + ROW_HEADER_BYTES * rows.len();
            job.setup.source.throttle().take(bytes as u64, job.setup.interrupt())?;
        }
        take(rows)
    };
    let changed =
        || Error::concurrent_ddl("it was rewritten or renamed after the copy's snapshot".into());
    match source.receive(job, take) {
        Ok(true) => Ok(()),
        Ok(false) => Err(changed()),
        Err(error) if error.is_any_of(&[SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_COLUMN]) => {
            Err(changed())
        }
        Err(error) => {
            let name = &job.plan.table.name;
            let user = source.user();
            let fix = format!(
                "on the source, run: GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {name} TO {user};\n  \
                 and, if the table has row security: ALTER ROLE {user} BYPASSRLS;",
                sql::pretty(&name.schema)
            );
            Err(Snapshot::explain(error).hint_for(SqlState::INSUFFICIENT_PRIVILEGE, fix))
        }
    }
}
