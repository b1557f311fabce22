//! A table's record as a row of `pgmi.table_state`.

use pgmi_wire::Lsn;
use serde::{Deserialize, Serialize};

use super::record::{Contents, CopyMethod, History, RecordFields, TableRecord, TableState};
use crate::model::fingerprint::Fingerprint;
use crate::model::gap::Gap;
use crate::model::oid::TargetOid;
use crate::model::sql::TableName;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredState {
    New,
    Copying,
    Stale,
    Ready,
}

#[derive(Serialize, Deserialize)]
pub struct StoredRecord {
    name: TableName,
    state: StoredState,
    copy_lsn: Option<Lsn>,
    source: Fingerprint,

    is_published: bool,
    target: Option<TargetOid>,
    common_name: Option<TableName>,
    to_compare: Option<Gap>,
    history: Option<History>,
}

impl From<StoredRecord> for TableRecord {
    fn from(row: StoredRecord) -> Self {
        let contents = row.to_compare.map_or(Contents::InSync, Contents::ToCompare);
        let method = method_of(row.to_compare);
        let state = match row.state {
            StoredState::New => TableState::New,
            StoredState::Copying => TableState::Copying { previous_copy: row.copy_lsn, method },
            StoredState::Stale => TableState::Stale { previous_copy: row.copy_lsn, method },
            StoredState::Ready => TableState::Streaming { copy_lsn: row.copy_lsn, contents },
        };
        Self::from(RecordFields {
            common_name: row.common_name.unwrap_or_else(|| row.name.clone()),
            name: row.name,
            source: row.source,
            is_published: row.is_published,
            target: row.target,
            history: row.history.unwrap_or_default(),
            state,
        })
    }
}

impl From<&TableRecord> for StoredRecord {
    fn from(record: &TableRecord) -> Self {
        let state = match &record.state {
            TableState::New => StoredState::New,
            TableState::Copying { .. } => StoredState::Copying,
            TableState::Stale { .. } => StoredState::Stale,
            TableState::Streaming { .. } => StoredState::Ready,
        };
        Self {
            name: record.name.clone(),
            state,
            copy_lsn: record.state.copy_lsn(),
            source: record.source.clone(),
            is_published: record.is_published,
            target: record.target,
            common_name: Some(record.common_name.clone()).filter(|name| *name != record.name),
            to_compare: record.state.gap(),
            history: Some(record.history.clone()).filter(|history| *history != History::default()),
        }
    }
}

fn method_of(gap: Option<Gap>) -> CopyMethod {
    gap.map_or(CopyMethod::Reload, CopyMethod::InPlace)
}
