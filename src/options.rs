//! The plugin's options.

use std::ffi::CString;

use pgmi_wire::FORMAT_VERSION;
use pgmi_wire::internal::{Compression, parse_names, parse_qualified_names};
use pgrx::{PgSqlErrorCode, ereport};

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error(
        "pgmi_output has no option \"{0}\"; its options are publication_names, format_version, \
         compression, streaming, ordered, read_ahead and text_relations"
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
    pub compression: Compression,
    pub streaming: bool,
    pub ordered: bool,
    pub read_ahead: bool,
    text_relations: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Options {
    pub fn parse(given: &[(&[u8], Option<&[u8]>)]) -> Result<Self, OptionError> {
        let mut options = Self {
            publications: Vec::new(),
            compression: Compression::default(),
            streaming: true,
            ordered: false,
            read_ahead: true,
            text_relations: Vec::new(),
        };
        for (index, &(name, value)) in given.iter().enumerate() {
            if given[..index].iter().any(|(earlier, _)| *earlier == name) {
                return Err(OptionError::Repeated(printable(name)));
            }
            let text = value.map(widen);
            let applied = match name {
                b"publication_names" => options.set_publications(&text.unwrap_or_default()),
                b"text_relations" => options.set_text_relations(&text.unwrap_or_default()),
                b"format_version" => check_version(&text.unwrap_or_default()),
                b"compression" => (text.unwrap_or_default().parse().map_err(str::to_owned))
                    .map(|compression| options.compression = compression),
                b"streaming" => parse_switch(text).map(|on| options.streaming = on),
                b"ordered" => parse_switch(text).map(|on| options.ordered = on),
                b"read_ahead" => parse_switch(text).map(|on| options.read_ahead = on),
                _ => return Err(OptionError::Unknown(printable(name))),
            };
            applied.map_err(|advice| {
                OptionError::invalid(&printable(name), value.unwrap_or_default(), advice)
            })?;
        }
        if options.publications.is_empty() { Err(OptionError::NoPublications) } else { Ok(options) }
    }

    pub fn wants_text(&self, schema: &[u8], table: &[u8]) -> bool {
        self.text_relations.iter().any(|listed| listed.0 == schema && listed.1 == table)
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

    fn set_text_relations(&mut self, list: &str) -> Result<(), String> {
        if list.is_empty() {
            return Ok(());
        }
        for (schema, table) in parse_qualified_names(list).map_err(|error| error.to_string())? {
            let schema = schema.ok_or("name each table with its schema")?;
            self.text_relations.push((narrow(&schema), narrow(&table)));
        }
        Ok(())
    }
}

fn check_version(text: &str) -> Result<(), String> {
    match text.parse::<u32>() {
        Ok(1..=FORMAT_VERSION) => Ok(()),
        _ => Err(format!(
            "this plugin writes format version {FORMAT_VERSION}; for a newer one, upgrade it"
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
