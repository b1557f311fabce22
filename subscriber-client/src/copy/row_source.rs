//! A connection on which a copy's rows arrive: from the source itself, or through a relay.

use std::time::{Duration, Instant};

use pgmi_core::model::error::{Error, Result};
use pgmi_wire::{Change, Decoder, Message, Rows};

use super::attempt::SyncSetup;
use super::job::CopyJob;
use crate::pg::{Connection, Interrupt};
use crate::relay::RelayedRows;
use crate::source::RowQuery;

/// The field count and the length before the one value of an exported row.
const FRAME_OFFSET: usize = 6;
const PLAIN_BATCH_BYTES: usize = 1 << 20;

/// What makes the rows that cross the link.
#[derive(Clone, Copy, PartialEq)]
pub enum Producer {
    /// `pgmi_export`.
    Extension,
    /// A relay compresses them, and with none they cross as they are.
    PlainCopy,
}

pub enum RowSource {
    Direct(Connection),
    Relayed(RelayedRows),
}

impl RowSource {
    /// It first runs `settings`. Also returns the time of a round trip.
    pub fn connect(
        setup: &SyncSetup,
        producer: Producer,
        settings: &str,
    ) -> Result<(Self, Duration)> {
        let SyncSetup { source, encoding, .. } = setup;
        if let Some(command) = &setup.relay {
            let job = (&encoding[..], setup.options.compression, settings);
            let mut relay = RelayedRows::open(command, None, job, setup.interrupt())?;
            let began = Instant::now();
            relay.start(Vec::new());
            return relay.finish().map(|()| (Self::Relayed(relay), began.elapsed()));
        }
        // The text in plain COPY is not converted on the target.
        let mut connection = match producer {
            Producer::Extension => source.connect()?,
            Producer::PlainCopy => source.connect_for_rows(encoding)?,
        };
        let began = Instant::now();
        connection.execute(settings).map(|_| (Self::Direct(connection), began.elapsed()))
    }

    pub fn interrupt_by(&mut self, interrupt: &Interrupt) {
        match self {
            Self::Direct(connection) => connection.interrupt_by(interrupt),
            Self::Relayed(relay) => relay.interrupt_by(interrupt),
        }
    }

    pub fn user(&self) -> String {
        match self {
            Self::Direct(connection) => connection.user(),
            Self::Relayed(relay) => relay.user.clone(),
        }
    }

    /// Call `receive` for each, and then `finish`.
    pub fn start(&mut self, queries: Vec<RowQuery>) -> Result<()> {
        match self {
            Self::Direct(connection) => RowQuery::start(&queries, connection)?,
            Self::Relayed(relay) => relay.start(queries),
        }
        Ok(())
    }

    /// As `RowQuery::receive`, with the rows in batches.
    pub fn receive(
        &mut self,
        job: &CopyJob,
        mut take: impl FnMut(Rows) -> Result<()>,
    ) -> Result<bool> {
        let mut decoder = Decoder::new();
        let mut plain = Rows::default();
        let holds = match self {
            Self::Relayed(relay) => {
                relay.receive(|frames| decode(frames, &mut decoder, job, &mut take))?
            }
            Self::Direct(connection) => RowQuery::receive(connection, |row| {
                job.setup.metrics.count_message(row);
                if job.export_schema.is_some() {
                    return decode(
                        row.get(FRAME_OFFSET..).unwrap_or_default(),
                        &mut decoder,
                        job,
                        &mut take,
                    );
                }
                plain.push_copy_tuple(row);
                let is_full = plain.copy_tuples().len() >= PLAIN_BATCH_BYTES;
                if is_full { take(std::mem::take(&mut plain)) } else { Ok(()) }
            })?,
        };
        decoder.finish()?;
        if !plain.is_empty() {
            take(plain)?;
        }
        Ok(holds)
    }

    pub fn finish(&mut self) -> Result<()> {
        match self {
            Self::Direct(connection) => connection.replies().map(drop),
            Self::Relayed(relay) => relay.finish(),
        }
    }
}

fn decode(
    frames: &[u8],
    decoder: &mut Decoder,
    job: &CopyJob,
    take: &mut impl FnMut(Rows) -> Result<()>,
) -> Result<()> {
    decoder.push(frames);
    while let Some(message) = decoder.next_message()? {
        let Message::Change(Change::Batch(batch)) = message else { continue };
        let sent = batch.relation();
        let expected = &job.mapping.relation;
        // A relay takes the columns from the query that it was given.
        let is_exported = job.export_schema.is_some();
        if is_exported
            && (sent.text != expected.text || sent.columns.len() != expected.columns.len())
        {
            return Err(Error::concurrent_ddl("its columns changed during its copy".into()));
        }
        take(batch.decode()?)?;
    }
    Ok(())
}
