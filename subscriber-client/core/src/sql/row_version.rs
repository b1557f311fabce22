//! Naming one version of one row on the target.

use crate::model::query::ToSql;
use crate::model::sql;

/// Where a version of a row is: its table's OID, its `ctid` and its `xmin`, with spaces between. The
/// last one tells it from another row that has since taken its place.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RowVersionId(pub String);

impl RowVersionId {
    /// The expression for the version id of the row `t`.
    pub const OF_ROW: &str = "pg_catalog.concat(t.tableoid, ' ', t.ctid, ' ', t.xmin)";

    /// A condition for the rows whose `expression` is one of these version ids.
    pub fn is_any<'a>(
        expression: &str,
        version_ids: impl Iterator<Item = &'a str> + Clone,
    ) -> String {
        let tids = version_ids.clone().filter_map(|version_id| version_id.split(' ').nth(1));
        let [tids, version_ids] = [tids.collect::<Vec<_>>(), version_ids.collect()]
            .map(|all| sql::nullable(all.to_sql()));
        format!("t.ctid = ANY ({tids}::tid[]) AND {expression} = ANY ({version_ids}::text[])")
    }
}
