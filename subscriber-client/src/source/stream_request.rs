//! What a stream is asked to send, and the command that asks each plugin for it.

use std::collections::BTreeSet;

use pgmi_wire::internal::{Compression, Form, PROTOCOL_VERSION};
use pgmi_wire::{FORMAT_VERSION, Lsn};
use serde::{Deserialize, Serialize};

use super::ReplicationConnection;
use crate::model::error::{Result, SqlState};
use crate::model::options::{Plugin, StreamOptions};
use crate::model::sql::{self, TableName, ident, literal};
use crate::pg::Connection;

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
    /// Starts a stream of `pgmi_output` before anyone reads it. A refusal is left for `send` to meet.
    pub fn send_ahead(&self, replication: &mut ReplicationConnection) -> Result<()> {
        let command = self.command(FORMAT_VERSION);
        match replication.connection.execute(&command) {
            Ok(_) => replication.stream = Some(command),
            Err(error) if error.server().is_some_and(|error| !error.ends_session) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn was_sent_ahead(&self, replication: &ReplicationConnection) -> bool {
        replication.stream == Some(self.command(FORMAT_VERSION))
    }

    /// Asks `pgmi_output` for the newest format version, and then for the one that every release has.
    /// Returns the one that it got.
    pub(super) fn send(&self, connection: &mut Connection) -> Result<u32> {
        match connection.execute(&self.command(FORMAT_VERSION)) {
            Err(error) if error.sqlstate() == Some(SqlState::INVALID_PARAMETER_VALUE) => {
                connection.execute(&self.command(1))?;
                log::info!(
                    "the source's pgmi_output writes only format version 1; a newer one is faster and sends less"
                );
                Ok(1)
            }
            outcome => outcome.map(|_| FORMAT_VERSION),
        }
    }

    /// pgoutput has one form for all tables.
    pub(super) fn form(&self) -> Form {
        if self.options.is_all_text || !self.options.text_relations.is_empty() {
            Form::Text
        } else {
            Form::Binary
        }
    }

    /// Where the stream has to end, for one with other options to begin.
    pub(super) fn limit(&self) -> Option<Lsn> {
        self.whole_until().into_iter().chain(self.next_publication).min()
    }

    pub(super) fn pgoutput_command(&self) -> String {
        self.start_with(&format!(
            "proto_version '{PROTOCOL_VERSION}', streaming '{}', messages 'true', binary '{}'",
            self.is_streaming(),
            self.form() == Form::Binary
        ))
    }

    /// Whether transactions are sent before their commit.
    pub fn is_streaming(&self) -> bool {
        self.whole_until().is_none()
    }

    fn whole_until(&self) -> Option<Lsn> {
        self.options.whole_until.filter(|&lsn| lsn > self.start)
    }

    fn command(&self, version: u32) -> String {
        let names =
            |tables: &BTreeSet<TableName>| literal(sql::list(tables.iter().map(TableName::quoted)));
        let ordered = &self.options.ordered_relations;
        // A plugin that has only version 1 can keep the order of all tables, or of none.
        let order = match version {
            1 => format!("ordered '{}'", !ordered.is_empty()),
            _ => format!(
                "ordered_relations {}, enum_hash_via_root '{}'",
                names(ordered),
                self.enum_hash_via_root
            ),
        };
        self.start_with(&format!(
            "format_version '{version}', compression '{}', streaming '{}', {order}, text_relations {}{}",
            self.compression.name(),
            if self.is_streaming() { "on" } else { "off" },
            names(&self.options.text_relations),
            // An older plugin refuses the option, even at its default.
            if self.read_ahead { "" } else { ", read_ahead 'off'" },
        ))
    }

    fn start_with(&self, options: &str) -> String {
        format!(
            "START_REPLICATION SLOT {} LOGICAL {} (publication_names {}, {options})",
            ident(&self.slot),
            self.start,
            literal(sql::list(self.publications.iter().map(|name| ident(name)))),
        )
    }
}
