//! What can happen to the tables of a subscription.

use pgmi_wire::Lsn;

use super::comparison::Compared;
use super::published::Published;
use super::record::{CopyMethod, TableRecord, TargetNames};
use crate::model::fingerprint::Fingerprint;
use crate::model::gap::Gap;
use crate::model::oid::{SourceOid, TargetOid};
use crate::model::sql::TableName;

/// A table that has its rows and indexes, and little left in the queue.
pub struct CaughtUp {
    pub snapshot_lsn: Lsn,
    /// As it was at the snapshot, so that what has happened to it since can be found.
    pub source: Fingerprint,
    pub rows: u64,
}

/// Only these change a table's record. Each names what has happened, and the registry decides what follows from it.
pub enum TableEvent<'a> {
    /// Both catalogs were read at one place in the stream.
    Listed {
        published: &'a [Published<'a>],
        names: TargetNames,
    },
    /// Only the target's catalog was read, because the source's is ahead of the stream.
    TargetNamesRead(TargetNames),
    /// The stream has passed the place of the last listing, or that listing has turned out to lack something.
    ListingOutdated,
    /// The target has been given the partitions that it lacked.
    PartitionsCreated,
    /// After `pgmi resync --all`, the source may be another server with these tables.
    StartedOver(&'a [Published<'a>]),
    /// Other publications take over with no gap. Both readings are of one moment.
    PublicationsSwitched {
        former: &'a [Published<'a>],
        new: &'a [Published<'a>],
    },
    /// The slot is new, so the position of an earlier copy means nothing.
    PositionLost,
    /// A cutover has proved the two servers equal here, which is as good as a copy.
    ProvedEqual(Lsn),
    /// A command asks for new copies.
    CopiesRequested {
        tables: &'a [SourceOid],
        method: CopyMethod,
    },
    /// The client has read these records of the tables for which a copy was asked.
    RequestsFound(&'a [TableRecord]),
    /// The client is about to send the changes of each table that awaits a copy to the queue.
    CopiesBegin,
    CopiesCaughtUp(&'a [CaughtUp]),
    /// A copy in place was stopped, and the queue is applied to the old rows, which are those of `copy_lsn`.
    CopyGivenUp {
        table: SourceOid,
        copy_lsn: Lsn,
    },
    /// A change did not fit the table's rows.
    RowMissing(SourceOid),
    /// These tables were refused, and may already have lost changes.
    TargetsUnfit(&'a [SourceOid]),
    Compared(&'a [Compared]),
    /// With `pgmi skip --table`, the user keeps the rows that the table has.
    GapAccepted(SourceOid),
    Ddl(DdlEvent<'a>),
}

/// What a replayed statement has done. The source's catalog is ahead of the stream, so the statements themselves keep the
/// records until the stream reaches a reading of that catalog.
pub enum DdlEvent<'a> {
    /// `created_at` is `None` for a table that the target had before.
    TableSeen {
        table: SourceOid,
        name: &'a TableName,
        target: TargetOid,
        created_at: Option<Lsn>,
    },
    Dropped(&'a [SourceOid]),
    SetUnlogged(&'a [SourceOid]),
    /// These are the names that some of the target's tables have now.
    Renamed(TargetNames),
    ColumnsChanged {
        table: SourceOid,
        gone: &'a [String],
        present: &'a [String],
    },
    /// A table with rows was attached or detached. `family` is that table with all below and above it.
    PartitionMoved {
        family: &'a [TargetOid],
        parents: &'a [SourceOid],
    },
    /// A table that is new may have been published only now.
    PublicationsChanged,
    /// The statement may have given these tables' rows other values than the source's.
    MayDiffer(&'a [TargetOid], Gap),
    /// Changes did not fit these tables. Those that have a gap are copied again, and their later changes are passed over.
    DidNotFit(&'a [SourceOid]),
    CopyRestarted {
        table: SourceOid,
        method: CopyMethod,
    },
}
