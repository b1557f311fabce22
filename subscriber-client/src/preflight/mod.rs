//! Finding what prevents a run. Nothing here changes either server.
//!
//! `Facts::read` reads both servers, and `evaluate` goes through the one list of checks. `check` and `run` both call
//! it, so they cannot disagree. They differ only in their `Findings`: `check` is shown every one, and `run` stops at
//! the first failure. What `evaluate` returns is the `StartPlan`, which a run carries out.
//!
//! A run finds some things out by doing them, such as whether the plugin loads. `check` probes those in transactions that
//! it rolls back. It also asks what would stop a later cutover, and times some `trials` for its `CopyPlan`.
//!
//! The coordinator uses `listing`, `ListedTables` and `Inspection` again, for the tables that come while it runs.

mod continuity;
mod copy_plan;
mod dialect;
mod evaluation;
mod facts;
mod findings;
mod gaps;
mod inspection;
mod listed_tables;
pub mod listing;
mod loops;
mod map;
pub mod pairs;
mod plugin;
mod publication_switch;
pub mod reverse_checks;
mod schema_trial;
mod source_probes;
mod target_probes;
mod trials;

pub use self::continuity::{Continuity, check_slot_owner, lost_slot};
pub use self::copy_plan::{CopyPlan, Timing};
pub use self::evaluation::{StartPlan, evaluate};
pub use self::facts::{
    CheckedSource, ConnectedSource, Facts, SourceConnections, StartRequest, TargetFacts,
    TargetState,
};
pub use self::findings::{Finding, Findings};
pub use self::gaps::{check_may_replace, refusal_to_replace};
pub use self::inspection::Inspection;
pub use self::listed_tables::ListedTables;
pub use self::loops::check_no_loop;
pub use self::trials::LinkSpeed;
