//! Giving the planner the statistics that a copy's own ANALYZE leaves out.

use pgmi_core::bind;
use pgmi_core::model::error::{Error, Result};
use pgmi_core::model::oid::TargetOid;
use pgmi_core::model::settings::{self, Scope};
use pgmi_core::model::sql;
use serde::Deserialize;

use crate::pg::Connection;

#[derive(Deserialize)]
struct AnalyzedRelation {
    name: String,
    may_analyze: bool,
}

/// Analyzes these materialized views, and whatever needs it among these tables, their parents and their partitions.
/// Returns how many that were. The connection keeps the user's settings, since ANALYZE computes expressions.
pub fn analyze(tables: &[TargetOid], views: &[String], mut target: Connection) -> Result<usize> {
    let relations: Vec<AnalyzedRelation> = target.select(bind!(
        include_str!("to_analyze.sql"),
        tables,
        views,
        target.capabilities().has_maintain_privilege
    ))?;
    let (allowed, denied): (Vec<AnalyzedRelation>, Vec<AnalyzedRelation>) =
        relations.into_iter().partition(|relation| relation.may_analyze);
    target.execute(&settings::user_settings(Scope::Session))?;
    for AnalyzedRelation { name, .. } in &allowed {
        target
            .execute(&format!("ANALYZE {name}"))
            .map_err(|error| error.context(format!("cannot analyze {name}")))?;
    }
    if !denied.is_empty() {
        let names = sql::list(denied.iter().map(|relation| &relation.name));
        let what = format!(
            "role {} may not analyze {names}, so queries on them may be slow",
            target.user()
        );
        log::warn!(
            "{}",
            Error::stop(what, format!("as their owner on the target, run: ANALYZE {names};"))
        );
    }
    Ok(allowed.len())
}
