//! The checks of `--ddl`. They install the capture on the source, and roll that back.

use super::Report;
use crate::model::error::Result;

use crate::pg::Connection;
use crate::source::capture;
use crate::store::Subscription;

pub(super) fn check(
    slot: &str,
    was_in_use: bool,
    source: &mut Connection,
    target: &mut Connection,
    report: &mut Report,
) -> Result<()> {
    report.require(Subscription::check_alone_with_ddl(target, slot));
    let mut trial = source.begin()?;
    if report
        .check("the source can capture its DDL", capture::install(&mut trial, slot, was_in_use))
        .is_some()
    {
        report.require(capture::check_language(&mut trial));
    }
    Ok(())
}
