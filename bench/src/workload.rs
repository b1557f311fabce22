//! A table and its rows: generated, or the user's own.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use postgres::Client;
use tempfile::NamedTempFile;
use tpchgen::generators::LineItemGenerator;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Your own table")]
#[group(skip)]
pub struct Csv {
    /// A file with one CREATE TABLE, and its indexes
    #[arg(long, value_name = "FILE", requires = "csv")]
    pub table: Option<PathBuf>,
    /// The table's rows
    #[arg(long, value_name = "FILE", requires = "table")]
    pub csv: Option<PathBuf>,
    /// The file is compressed with gzip [default: found from its first bytes]
    #[arg(long)]
    pub gzip: bool,
    /// The first line names the columns
    #[arg(long)]
    pub header: bool,
    /// The character between fields; \t is a tab
    #[arg(long, default_value = ",")]
    pub delimiter: String,
    /// The text that stands for NULL
    #[arg(long, default_value = "", value_name = "TEXT")]
    pub null: String,
}

pub const GENERATED: [(&str, &str); 8] = [
    ("bench_copy", include_str!("../workloads/bench_copy.sql")),
    ("bench_copy_nopk", include_str!("../workloads/bench_copy_nopk.sql")),
    ("narrow", include_str!("../workloads/narrow.sql")),
    ("wide13", include_str!("../workloads/wide13.sql")),
    ("mixed", include_str!("../workloads/mixed.sql")),
    ("payments", include_str!("../workloads/payments.sql")),
    ("lineitem", include_str!("../workloads/lineitem.sql")),
    ("events", include_str!("../workloads/events.sql")),
];

pub const USER_TABLES: &str = "SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'p') AND oid >= 16384 AND NOT relispartition";

const LINEITEMS_AT_SCALE_ONE: f64 = 6e6;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

enum Rows {
    Query(String),
    LineItems(u64),
    Csv(Csv),
}

pub struct Workload {
    pub name: String,
    pub definition: String,
    rows: Rows,
}

/// A workload's rows as one binary COPY, made once so that every run loads the same ones.
pub struct Dump {
    pub table: String,
    pub rows: u64,
    pub file: tempfile::NamedTempFile,
}

pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

impl Workload {
    pub fn generated(name: &str, sql: &str, rows: u64) -> Self {
        let sql = sql.replace(":rows", &rows.to_string());
        let (definition, rows) = match sql.split_once("-- rows") {
            Some((definition, query)) => (definition, Rows::Query(query.to_owned())),
            None => (sql.as_str(), Rows::LineItems(rows)),
        };
        Self { name: name.into(), definition: definition.into(), rows }
    }

    pub fn from_files(table: &Path, csv: &Csv) -> Result<Self> {
        let definition = std::fs::read_to_string(table)
            .with_context(|| format!("cannot read {}", table.display()))?;
        let name = table.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self {
            name,
            definition: definition.trim_start_matches('\u{feff}').into(),
            rows: Rows::Csv(csv.clone()),
        })
    }

    /// Whether its definition gives both servers rows before the load.
    pub fn starts_with_rows(&self) -> bool {
        self.name == "events"
    }

    /// An UPDATE of every row, for the tables that the update scenario takes.
    pub fn update(&self) -> Option<&'static str> {
        match self.name.as_str() {
            "bench_copy" => Some("UPDATE bench_copy SET val = random()"),
            "payments" => Some("UPDATE payments SET amount = amount + 1"),
            _ => None,
        }
    }

    /// `scratch` is an empty database.
    pub fn dump(&self, scratch: &mut Client) -> Result<Dump> {
        scratch.batch_execute(&self.definition).context("cannot create the table")?;
        let tables = scratch.query(USER_TABLES, &[])?;
        ensure!(
            tables.len() == 1,
            "--table must create exactly one table, and it creates {}",
            tables.len()
        );
        let table: String = tables[0].get(0);
        scratch.batch_execute(&format!("CREATE TEMPORARY TABLE pgmi_bench_rows (LIKE {table})"))?;
        let rows = match &self.rows {
            Rows::Query(query) => {
                scratch.execute(&format!("INSERT INTO pgmi_bench_rows {query}"), &[])?
            }
            Rows::LineItems(rows) => load_line_items(*rows, scratch)?,
            Rows::Csv(csv) => load_csv(csv, scratch)?,
        };
        ensure!(rows > 0, "the table has no rows");
        let mut file = readable_file()?;
        let mut out = BufWriter::new(&mut file);
        io::copy(
            &mut scratch.copy_out("COPY pgmi_bench_rows TO STDOUT (FORMAT binary)")?,
            &mut out,
        )?;
        out.into_inner().map_err(|error| error.into_error())?.as_file().sync_all()?;
        Ok(Dump { table, rows, file })
    }
}

fn load_line_items(rows: u64, scratch: &mut Client) -> Result<u64> {
    // The generator divides by its number of suppliers, which a tiny scale rounds to zero.
    let scale = (rows as f64 / LINEITEMS_AT_SCALE_ONE * 1.01).max(0.001);
    let mut copy = scratch.copy_in("COPY pgmi_bench_rows FROM STDIN (DELIMITER '|')")?;
    for item in LineItemGenerator::new(scale, 1, 1).iter().take(rows as usize) {
        let line = item.to_string();
        writeln!(copy, "{}", line.strip_suffix('|').unwrap_or(&line))?;
    }
    Ok(copy.finish()?)
}

fn load_csv(csv: &Csv, scratch: &mut Client) -> Result<u64> {
    let path = csv.csv.as_deref().context("--table needs --csv")?;
    let mut file = BufReader::new(
        File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
    );
    let mut input: Box<dyn BufRead> = if csv.gzip || file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    };
    let mut load = || -> Result<u64> {
        if input.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
            input.consume(BYTE_ORDER_MARK.len());
        }
        let mut copy = scratch.copy_in(&format!(
            "COPY pgmi_bench_rows FROM STDIN (FORMAT csv, HEADER {}, DELIMITER {}, NULL {})",
            csv.header,
            literal(&csv.delimiter.replace("\\t", "\t")),
            literal(&csv.null)
        ))?;
        io::copy(&mut input, &mut copy)?;
        Ok(copy.finish()?)
    };
    load().map_err(|error| {
        let server = error.downcast_ref::<postgres::Error>().and_then(postgres::Error::as_db_error);
        let place = server.and_then(|error| error.where_()).map(|place| format!(" at {place}"));
        error.context(format!(
            "cannot load {}{}; it must be UTF-8 CSV with the table's columns in order, so check --header, \
             --delimiter, --null and --gzip",
            path.display(),
            place.unwrap_or_default().replace("COPY pgmi_bench_rows, ", "")
        ))
    })
}

/// A temporary file that a server running as another user can read.
fn readable_file() -> Result<NamedTempFile> {
    let file = NamedTempFile::new()?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    Ok(file)
}
