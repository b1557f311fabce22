//! The checks of `--ddl`. They install the capture on the source, and roll that back.

use super::Report;
use crate::model::error::Result;
use crate::model::sql;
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
    drop(trial);
    let (publications, slots) = capture::other_readers(source, slot)?;
    if !publications.is_empty() && !slots.is_empty() {
        report.warn(
            &format!(
                "publication(s) {} take in the table pgmi_ddl.log, and a subscriber of theirs that lacks it stops at the next DDL. \
                 The source's other slots are {}",
                sql::list(publications),
                sql::list(slots)
            ),
            "upgrade any other pgmi, and on each other such subscriber, run: \
             CREATE SCHEMA pgmi_ddl; CREATE TABLE pgmi_ddl.log (xid int8, depth int, event bytea, PRIMARY KEY (xid, depth));",
        );
    }
    if target.holds("current_setting('is_superuser')::bool")? {
        report.warn(
            &format!("with --ddl, whoever may create a table on the source can run code on the target as role {}, a superuser", target.user()),
            "unless you trust all of them that far, name a role in --target that is no superuser",
        );
    }
    Ok(())
}
