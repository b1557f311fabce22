//! The thread of one copy job that loads chunks, each in a transaction that also records its blocks.

use crossbeam_channel::Receiver;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::tally::Growth;

use super::attempt::SyncSetup;
use super::reader::{Delivery, Part};
use crate::pg::settle_workers;
use crate::store::table_sync;
use crate::target::{Expect, Writer, converted_values, inserts};
use crate::telemetry::crash_point;

/// It fails only if its connection does. Any other error is the table's own.
pub fn run(setup: &SyncSetup, deliveries: Receiver<Delivery>) -> Result<()> {
    let mut writer = Writer::connect(&setup.target_session, &setup.encoding)?;
    for delivery in deliveries {
        let job = &delivery.job;
        let mut rows = 0;
        let loaded = job.write(&mut writer, |writer| load(&delivery, &mut rows, writer));
        job.attempt
            .meter
            .end_chunk(rows, loaded.is_ok().then(|| job.plan.bytes_in(delivery.blocks)));
        match loaded {
            Ok(()) => {
                crash_point("after-copy-chunk");
                job.note_committed_blocks(delivery.blocks.count().into());
            }
            // Without a connection, the chunk may have committed or not.
            Err(error) if writer.roll_back().is_err() => return Err(error),
            // The reader says what becomes of a chunk that it has given up.
            Err(error) if error.is_interrupted() => {}
            // The error of a COPY does not tell a bad row from a Citus worker that is shutting down.
            Err(error) => job.fail(settle_workers(writer.connection()?).err().unwrap_or(error)),
        }
    }
    Ok(())
}

fn load(
    Delivery { job, blocks, parts }: &Delivery,
    count: &mut u64,
    writer: &mut Writer,
) -> Result<()> {
    loop {
        match parts.recv() {
            Ok(_) if job.is_over() => return Err(Error::interrupted()),
            Ok(Part::Rows(rows)) => {
                converted_values::check_values(
                    writer,
                    &job.mapping,
                    rows.iter().map(|row| row.cells()),
                )?;
                inserts::load(writer, &job.mapping, &rows)?;
                job.count_copied(&rows);
                job.attempt.meter.load_rows(rows.len() as u64);
                *count += rows.len() as u64;
            }
            Ok(Part::End) => break,
            Err(_) => return Err(Error::interrupted()),
        }
    }
    let record = table_sync::range_record(job.setup.slot(), job.attempt.oid(), *blocks);
    writer.queue_query(record, Expect::Anything)?;
    job.count_rows(Growth::by(*count as i64), writer)?;
    crash_point("before-commit-chunk");
    Ok(())
}
