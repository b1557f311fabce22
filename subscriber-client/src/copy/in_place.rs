//! Copies a table again while its readers go on seeing the old rows.
//!
//! The source's rows are read chunk by chunk, as for any copy, so that no lock there lasts long. They gather in a
//! temporary table, and one transaction then replaces the rows that differ. A copy that is stopped starts again.

use std::time::{Duration, Instant};

use pgmi_core::model::blocks::BlockRange;
use pgmi_core::model::error::Result;
use pgmi_core::model::tally::Growth;
use pgmi_core::tables::{Permission, RowFacts, may_replace};

use super::chunk::{self, Selection};
use super::job::CopyJob;
use super::reader::{MIN_REQUEST_BYTES, next_request_bytes};
use super::row_source::{Producer, RowSource};
use crate::pg::Connection;
use crate::store::queue;
use crate::store::table_sync::{self, TableSync};
use crate::target::replacement::{self, Replacement, RowComparison};
use crate::target::{Expect, Writer};
use crate::telemetry::crash_point;

/// After an error, roll the writer back.
pub fn copy(
    job: &CopyJob,
    producer: Producer,
    control: &mut Connection,
    writer: &mut Writer,
) -> Result<()> {
    let key = job.plan.table.unique_key(&mut job.setup.source.connect()?)?;
    let (mut source, round_trip) = RowSource::connect(&job.setup, producer, "")?;
    job.in_transaction(writer, |writer| {
        let mut replacement = Replacement::begin(&job.mapping, key, writer)?;
        let mut read =
            |writer: &mut Writer| read_all(job, &replacement, (&mut source, round_trip), writer);
        // Dropping a constraint shuts readers out, so it lasts through the reading only if a domain needs that.
        let has_inner_domain =
            job.mapping.table.columns.iter().any(|column| {
                column.type_info.parts.len() > 1 && !column.type_info.domains.is_empty()
            });
        let rows = if has_inner_domain { job.past_not_valid(writer, read) } else { read(writer) }?;

        replacement.lock(writer)?;
        let compared = replacement.compare("true", writer)?;
        let deletes_extra_rows = may_delete_extra_rows(job, &compared, control)?;
        job.attempt.check()?;
        let difference = compared.difference;
        if difference.missing + difference.different > 0 || deletes_extra_rows {
            job.past_not_valid(writer, |writer| replacement.write(deletes_extra_rows, writer))?;
        }

        let slot = job.setup.slot();
        let sync = TableSync { blocks: Vec::new(), ..job.new_sync() };
        job.count_rows(Growth::to(rows), writer)?;
        writer.queue_query(table_sync::update(slot, &sync), Expect::Anything)?;
        writer.queue_query(
            queue::removal_before(slot, &[job.attempt.oid()], sync.snapshot_lsn),
            Expect::Anything,
        )?;
        crash_point("before-commit-in-place");
        Ok(())
    })
}

fn may_delete_extra_rows(
    job: &CopyJob,
    compared: &RowComparison,
    control: &mut Connection,
) -> Result<bool> {
    let record = &job.attempt.record;
    let mapping = &job.mapping;
    let known = RowFacts {
        held_rows: compared.held_rows,
        difference: compared.difference,
        ..RowFacts::of(record, job.setup.options.subscription.no_copy)
    };
    let is_sent = |name: &str| mapping.cell_of(name).is_some();
    let facts = replacement::read_facts(known, &mapping.table, is_sent, job.setup.slot(), control)?;
    let method = job.attempt.method();
    let permission =
        may_replace(method, &facts).map_err(|refusal| refusal.stop(method, &[&record.name]))?;
    Ok(permission == Permission::InPlace { deletes_extra_rows: true })
}

/// Returns how many rows the source has.
fn read_all(
    job: &CopyJob,
    replacement: &Replacement,
    (source, round_trip): (&mut RowSource, Duration),
    writer: &mut Writer,
) -> Result<u64> {
    let meter = &job.attempt.meter;
    let mut request_bytes = 2 * MIN_REQUEST_BYTES;
    let mut total = 0;
    for mut rest in job.plan.blocks() {
        let bytes_per_block = job.plan.bytes_in(BlockRange { first: 0, end: 1, ..rest }).max(1);
        while rest.count() > 0 {
            job.attempt.check()?;
            let wanted = if job.plan.reads_ranges() {
                let most = job.setup.source.throttle().piece_bytes().unwrap_or(u64::MAX);
                request_bytes.min(most).div_ceil(bytes_per_block)
            } else {
                u64::MAX
            };
            let blocks =
                BlockRange { end: rest.first + wanted.min(rest.count().into()) as u32, ..rest };
            rest.first = blocks.end;

            chunk::wait_for_turn(job, blocks)?;
            let began = Instant::now();
            let mut count = 0;
            meter.request_rows();
            source.start(vec![Selection::of_blocks(job, blocks).row_query()])?;
            chunk::receive(job, source, |rows| {
                count += rows.len() as u64;
                meter.load_rows(rows.len() as u64);
                job.count_copied(&rows);
                replacement.stage(&rows, writer)
            })?;
            source.finish()?;
            let bytes = job.plan.bytes_in(blocks);
            meter.end_chunk(count, Some(bytes));
            request_bytes = next_request_bytes(request_bytes, bytes, began.elapsed(), round_trip);
            total += count;
        }
    }
    Ok(total)
}
