//! What the fuzzers run. Each function gives any bytes to one parser, and checks what must hold of its result.

use pgmi_core::model::captured::{CapturedStatement, LogEvent, StatementFacts};
use pgmi_core::model::lexer;
use pgmi_core::model::options::SchemaOptions;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ddl::Gatherer;
use crate::relay::{Packet, Request, Response};
use crate::schema::archive_entries;

/// The first line is a command tag, and the rest its query string.
pub fn statements(bytes: &[u8]) {
    lexer::with_escape_strings(bytes);
    let Some((tag, text)) = str::from_utf8(bytes).ok().and_then(|all| all.split_once('\n')) else {
        return;
    };
    for is_standard in [true, false] {
        for statement in lexer::split(text, is_standard).unwrap_or_default() {
            let again = lexer::split(&statement.text, is_standard).unwrap_or_default();
            assert!(
                matches!(&again[..], [one] if one.tokens == statement.tokens),
                "alone, it reads differently"
            );
        }
    }
    let mut captured = CapturedStatement {
        tag: tag.into(),
        is_nested: text.starts_with("SQL "),
        number_in_text: 1,
        text: Some(text.into()),
        facts: Some(StatementFacts {
            schema: Some("public".into()),
            version: Some("1".into()),
            ..StatementFacts::default()
        }),
        ..CapturedStatement::default()
    };
    captured.session.login = Some("login".into());
    let Some(command) = Gatherer::default().push(LogEvent::Statement(Box::new(captured))) else {
        return;
    };
    std::hint::black_box((
        command.may_drop(),
        command.partition(),
        command.computes_values(true),
        command.altered_type(),
    ));
    for no_owner in [false, true] {
        drop(
            command.sql(
                SchemaOptions { no_owner, no_acl: no_owner, is_way_back: false },
                Some("former"),
            ),
        );
    }
}

pub fn archive(bytes: &[u8]) {
    let entries = archive_entries(bytes).unwrap_or_default();
    assert!(
        entries.iter().map(|entry| entry.create.len() + entry.drop.len()).sum::<usize>()
            <= bytes.len()
    );
}

pub fn packets(bytes: &[u8]) {
    drop(read_all::<Request>(bytes));
    for packet in read_all::<Response>(bytes) {
        if let Packet::Message(Response::Failed(failure)) = packet {
            assert!(
                failure
                    .into_result::<()>()
                    .is_err_and(|error| error.to_string().contains("in the relay"))
            );
        }
    }
}

/// Each packet that is read must read the same once it has been written again.
fn read_all<T: Serialize + DeserializeOwned>(mut bytes: &[u8]) -> Vec<Packet<T>> {
    let packets: Vec<Packet<T>> = std::iter::from_fn(|| Packet::read(&mut bytes).ok()).collect();
    for written in packets.iter().filter_map(|packet| packet.encode().ok()) {
        assert_eq!(
            Packet::<T>::read(&mut &written[..]).and_then(|again| again.encode()).ok(),
            Some(written)
        );
    }
    packets
}
