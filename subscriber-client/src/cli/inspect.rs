//! `pgmi inspect`.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::sql::{self, TableName, pretty};
use pgmi_wire::{Change, ColumnReport, Decoder, Message, Operation, Relation};

const READ_BYTES: usize = 64 << 10;

pub fn inspect(file: Option<&Path>) -> Result<bool> {
    let file = file.filter(|path| *path != Path::new("-"));
    let unreadable = |error: io::Error| {
        Error::fatal(format!(
            "cannot read {}: {error}",
            file.unwrap_or(Path::new("standard input")).display()
        ))
    };
    let mut input: Box<dyn Read> = match file {
        Some(path) => Box::new(File::open(path).map_err(unreadable)?),
        None => Box::new(io::stdin().lock()),
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let mut decoder = Decoder::with_mixed_batches();
    let mut buffer = vec![0; READ_BYTES];
    let mut bytes = 0;
    let mut messages = 0;
    let mut rows = 0;
    while let length @ 1.. = input.read(&mut buffer).map_err(unreadable)? {
        if bytes == 0 && buffer.trim_ascii_start().starts_with(b"\\x") {
            return Err(Error::stop(
                "this is bytea as psql prints it, not the stream's own bytes",
                "capture with pg_recvlogical -f FILE, or decode it first: cut -c3- FILE | xxd -r -p | pgmi inspect",
            ));
        }
        bytes += length;
        decoder.push(&buffer[..length]);
        while let Some(message) = decoder.next_message()? {
            messages += 1;
            if let Message::Change(change) = &message {
                rows += change.rows();
            }
            if writeln!(out, "{}", describe(&message)?).is_err() {
                return Ok(true);
            }
        }
        let _ = out.flush();
    }
    decoder.finish()?;
    let _ = writeln!(out, "{messages} messages, {rows} rows, {bytes} bytes");
    Ok(true)
}

fn describe(message: &Message) -> Result<String> {
    Ok(match message {
        Message::Header(header) => {
            format!("HEADER version={} encoding={}", header.version, header.encoding)
        }
        Message::Relation(relation) => {
            let columns = relation.columns.iter().map(|column| {
                format!(
                    "{} {}{}",
                    pretty(&column.name),
                    column.type_name,
                    if column.key { " KEY" } else { "" }
                )
            });
            let form = if relation.text { "text" } else { "binary" };
            format!("RELATION {} ({}) form={form}", TableName::of(relation), sql::list(columns))
        }
        Message::Change(change @ Change::Batch(batch)) => {
            let kind = match batch.operation() {
                Operation::Insert => "MULTI_INSERT",
                Operation::Update => "MULTI_UPDATE",
                Operation::Delete => "MULTI_DELETE",
            };
            let old_from = batch.relation().columns.len();
            describe_batch(kind, change, batch.relation(), &batch.report()?, old_from)
        }
        Message::Change(change @ Change::Mixed(batch)) => {
            describe_batch("MULTI_CHANGE", change, batch.relation(), &batch.report()?, usize::MAX)
        }
        Message::Change(Change::Truncate(truncate)) => format!(
            "TRUNCATE {}{}",
            sql::list(truncate.relations.iter().map(|relation| TableName::of(relation))),
            if truncate.restart_identity { " RESTART IDENTITY" } else { "" }
        ),
        Message::StreamStart { xid } => format!("STREAM_START xid={xid}"),
        Message::StreamStop => "STREAM_STOP".to_owned(),
        Message::StreamAbort { xid, subxid } => format!("STREAM_ABORT xid={xid} subxid={subxid}"),
        Message::Commit(commit) => {
            let kind = commit
                .streamed_xid
                .map_or("COMMIT".to_owned(), |xid| format!("STREAM_COMMIT xid={xid}"));
            format!("{kind} lsn={} end_lsn={}", commit.lsn, commit.end_lsn)
        }
        other => format!("{other:?}"),
    })
}

/// The columns from `old_from` on hold old values.
fn describe_batch(
    kind: &str,
    change: &Change,
    relation: &Relation,
    columns: &[ColumnReport],
    old_from: usize,
) -> String {
    let table = TableName::of(relation);
    let rows = change.rows();
    let bytes = change.encoded().len();
    let mut text = format!("{kind} {table} rows={rows} bytes={bytes}");
    for (at, column) in columns.iter().enumerate() {
        let name = format!("{}{}", if at >= old_from { "old " } else { "" }, pretty(&column.name));
        text += &format!("\n  {name:<24} {:>9} bytes  {}", column.bytes, column.codec);
    }
    text
}
