//! The plugin's options.

use std::ffi::CString;

use pgmi_wire::FORMAT_VERSION;
use pgmi_wire::internal::{Compression, parse_names, parse_qualified_names};
use pgrx::{PgSqlErrorCode, ereport};
use rustc_hash::FxHashSet;

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error(
        "pgmi_output has no option \"{0}\"; its options are publication_names, format_version, \
         compression, streaming, ordered, ordered_relations, read_ahead, text_relations and \
         enum_hash_via_root"
    )]
    Unknown(String),
    #[error("pgmi_output option \"{0}\" is given more than once")]
    Repeated(String),
    #[error("pgmi_output option \"{name}\" cannot be \"{value}\": {advice}")]
    Invalid { name: String, value: String, advice: String },
    #[error("pgmi_output needs the option \"publication_names\"")]
    NoPublications,
}

impl OptionError {
    pub fn raise(self) -> ! {
        ereport!(ERROR, PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, self.to_string());
    }

    pub fn invalid(name: &str, value: &[u8], advice: String) -> Self {
        Self::Invalid { name: name.to_owned(), value: printable(value), advice }
    }
}

/// Names are bytes in the database's encoding.
pub struct Options {
    pub publications: Vec<CString>,
    pub version: u32,
    pub compression: Compression,
    pub streaming: bool,
    pub read_ahead: bool,
    pub enum_hash_via_root: bool,
    ordered: bool,
    ordered_relations: TableNames,
    text_relations: TableNames,
}

/// Schemas and names.
type TableNames = FxHashSet<(Vec<u8>, Vec<u8>)>;

impl Options {
    pub fn parse(given: &[(&[u8], Option<&[u8]>)]) -> Result<Self, OptionError> {
        let mut options = Self {
            publications: Vec::new(),
            version: 1,
            compression: Compression::default(),
            streaming: true,
            ordered: false,
            read_ahead: true,
            enum_hash_via_root: false,
            ordered_relations: TableNames::default(),
            text_relations: TableNames::default(),
        };
        for (index, &(name, value)) in given.iter().enumerate() {
            if given[..index].iter().any(|(earlier, _)| *earlier == name) {
                return Err(OptionError::Repeated(printable(name)));
            }
            let text = value.map(widen);
            let applied = match name {
                b"publication_names" => options.set_publications(&text.unwrap_or_default()),
                b"text_relations" => {
                    parse_tables(text).map(|tables| options.text_relations = tables)
                }
                b"ordered_relations" => {
                    parse_tables(text).map(|tables| options.ordered_relations = tables)
                }
                b"format_version" => parse_version(text).map(|version| options.version = version),
                b"compression" => (text.unwrap_or_default().parse().map_err(str::to_owned))
                    .map(|compression| options.compression = compression),
                b"streaming" => parse_switch(text).map(|on| options.streaming = on),
                b"ordered" => parse_switch(text).map(|on| options.ordered = on),
                b"read_ahead" => parse_switch(text).map(|on| options.read_ahead = on),
                b"enum_hash_via_root" => {
                    parse_switch(text).map(|on| options.enum_hash_via_root = on)
                }
                _ => return Err(OptionError::Unknown(printable(name))),
            };
            applied.map_err(|advice| {
                OptionError::invalid(&printable(name), value.unwrap_or_default(), advice)
            })?;
        }
        if options.publications.is_empty() { Err(OptionError::NoPublications) } else { Ok(options) }
    }

    pub fn wants_text(&self, schema: &[u8], table: &[u8]) -> bool {
        self.text_relations.contains(&(schema.to_vec(), table.to_vec()))
    }

    /// Whether the table's changes keep their order among those of all other tables.
    pub fn wants_order(&self, schema: &[u8], table: &[u8]) -> bool {
        self.ordered || self.ordered_relations.contains(&(schema.to_vec(), table.to_vec()))
    }

    fn set_publications(&mut self, list: &str) -> Result<(), String> {
        const MAX_NAME_BYTES: usize = pgrx::pg_sys::NAMEDATALEN as usize - 1;
        for name in parse_names(list).map_err(|error| error.to_string())? {
            let name =
                CString::new(narrow(&name)).ok().filter(|n| n.count_bytes() <= MAX_NAME_BYTES);
            self.publications
                .push(name.ok_or(format!("a name has at most {MAX_NAME_BYTES} bytes"))?);
        }
        Ok(())
    }
}

fn parse_tables(list: Option<String>) -> Result<TableNames, String> {
    let Some(list) = list.filter(|list| !list.is_empty()) else { return Ok(TableNames::default()) };
    let qualified = |(schema, table): (Option<String>, String)| {
        Ok((narrow(&schema.ok_or("name each table with its schema")?), narrow(&table)))
    };
    parse_qualified_names(&list).map_err(|e| e.to_string())?.into_iter().map(qualified).collect()
}

fn parse_version(text: Option<String>) -> Result<u32, String> {
    match text.unwrap_or_default().parse() {
        Ok(version @ 1..=FORMAT_VERSION) => Ok(version),
        _ => Err(format!(
            "this plugin writes format versions 1 to {FORMAT_VERSION}; for a newer one, upgrade it"
        )),
    }
}

fn parse_switch(text: Option<String>) -> Result<bool, String> {
    match text.map(|text| text.to_ascii_lowercase()).as_deref() {
        None | Some("on" | "true" | "yes" | "1") => Ok(true),
        Some("off" | "false" | "no" | "0") => Ok(false),
        Some(_) => Err("use on or off".to_owned()),
    }
}

/// One character per byte. Every server encoding leaves ASCII alone, so names parse in any.
fn widen(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| char::from(byte)).collect()
}

fn narrow(text: &str) -> Vec<u8> {
    text.chars().map(|character| character as u8).collect()
}

/// Short, and ASCII, which is valid in a message whatever the database's encoding is.
pub fn printable(bytes: &[u8]) -> String {
    const MAX_BYTES: usize = 200;
    let escape = |&byte: &u8| match byte {
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    bytes.iter().take(MAX_BYTES).map(escape).collect()
}
