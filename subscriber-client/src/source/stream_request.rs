//! What a stream is asked to send, and the command that asks each plugin for it.

use std::collections::BTreeSet;

use pgmi_core::model::capabilities::Capabilities;
use pgmi_core::model::options::{Plugin, StreamOptions};
use pgmi_core::model::sql::{self, TableName, ident, literal};
use pgmi_wire::internal::{Compression, Form, PROTOCOL_VERSION};
use pgmi_wire::{FORMAT_VERSION, Lsn};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct StreamRequest {
    pub slot: String,
    pub plugin: Plugin,
    pub start: Lsn,
    pub publications: Vec<String>,
    pub compression: Compression,
    pub options: StreamOptions,
    pub read_ahead: bool,
    pub enum_hash_via_root: bool,
    /// From here on, the stream has to name other publications.
    pub next_publication: Option<Lsn>,
}

impl StreamRequest {
    /// pgoutput has one form for all tables.
    pub(super) fn form(&self, source: Capabilities) -> Form {
        if !source.has_pgoutput_options
            || self.options.is_all_text
            || !self.options.text_relations.is_empty()
        {
            Form::Text
        } else {
            Form::Binary
        }
    }

    /// Where the stream has to end, for one with other options to begin.
    pub(super) fn limit(&self) -> Option<Lsn> {
        self.whole_until().into_iter().chain(self.next_publication).min()
    }

    pub(super) fn pgoutput_command(&self, source: Capabilities) -> String {
        // It refuses an option that it does not know, even one that is off.
        if !source.has_pgoutput_options {
            return self.start_with("proto_version '1'");
        }
        self.start_with(&format!(
            "proto_version '{PROTOCOL_VERSION}', streaming '{}', messages 'true', binary '{}'",
            self.is_streaming(),
            self.form(source) == Form::Binary
        ))
    }

    /// Whether transactions are sent before their commit.
    pub fn is_streaming(&self) -> bool {
        self.whole_until().is_none()
    }

    fn whole_until(&self) -> Option<Lsn> {
        self.options.whole_until.filter(|&lsn| lsn > self.start)
    }

    fn start_with(&self, options: &str) -> String {
        format!(
            "START_REPLICATION SLOT {} LOGICAL {} (publication_names {}, {options})",
            ident(&self.slot),
            self.start,
            literal(sql::list(self.publications.iter().map(|name| ident(name)))),
        )
    }

    pub(super) fn pgmi_output_command(&self) -> String {
        let names =
            |tables: &BTreeSet<TableName>| literal(sql::list(tables.iter().map(TableName::quoted)));
        self.start_with(&format!(
            "format_version '{FORMAT_VERSION}', compression '{}', streaming '{}', ordered_relations {}, \
             enum_hash_via_root '{}', text_relations {}, read_ahead '{}'",
            self.compression.name(),
            self.is_streaming(),
            names(&self.options.ordered_relations),
            self.enum_hash_via_root,
            names(&self.options.text_relations),
            self.read_ahead,
        ))
    }
}
