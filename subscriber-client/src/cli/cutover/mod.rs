//! `pgmi cutover`: the last step of a migration.

mod fenced;
mod plain;

use indicatif::MultiProgress;

use super::arguments::Cutover;
use super::{leftovers, say};
use crate::model::ddl::Stage;
use crate::model::error::Result;
use crate::model::name_map::NameMap;
use crate::pg::{Connection, Endpoints};
use crate::schema::{execute, materialized_views, sequences};
use crate::source::PublishedTables;
use crate::store::cutover::Phase;
use crate::supervisor::Role;
use crate::supervisor::cutover::{self, Undone};
use crate::supervisor::stand_in::Client;

pub fn cutover(
    mut endpoints: Endpoints,
    arguments: &Cutover,
    terminal: &MultiProgress,
) -> Result<bool> {
    endpoints.source.conninfo.accept_fence();
    endpoints.target.conninfo.accept_fence();
    if arguments.abort {
        return abort(&endpoints);
    }
    let client = &mut Client::new(Role::StandIn, endpoints, terminal)?;
    match client.subscription.cutover {
        Some(Phase::Finished) => fenced::repeat(client, arguments),
        _ if arguments.fence => fenced::cutover(client, arguments),
        _ => plain::cutover(client, arguments),
    }
}

fn abort(endpoints: &Endpoints) -> Result<bool> {
    say(match cutover::abort(endpoints)? {
        Undone::Nothing => "there is no cutover to undo",
        Undone::Preparations => "the cutover is undone; writes on the source were not blocked",
        Undone::Fence => {
            "the cutover is undone; the fence is lifted, and the source takes writes again"
        }
    });
    Ok(true)
}

/// What both kinds of cutover do on the target once it has caught up.
struct Completion {
    target: Connection,
    map: NameMap,
    has_keys: bool,
    behind: Vec<String>,
}

impl Completion {
    const LACKS_KEY: &str = "a foreign key could not be created; correct the rows, or delete its row in pgmi.deferred_ddl";

    /// Call it after a drain, to get the settings that the schema copy has given the database.
    fn begin(client: &Client) -> Result<Self> {
        let (endpoints, map) = (&client.endpoints, client.subscription.options.map.clone());
        let mut target = endpoints.target.connect()?;
        target.silence_event_triggers()?;
        let has_keys = execute::run(&mut target, &endpoints.slot, Stage::CaughtUp)?;
        Ok(Self { target, map, has_keys, behind: Vec::new() })
    }

    fn copy_sequences(&mut self, source: &mut Connection) -> Result<usize> {
        let copied = sequences::Copier::new(&self.map).copy(source, &mut self.target)?;
        self.behind.extend(
            copied.missing.iter().map(|name| format!("sequence {name}, which the target lacks")),
        );
        Ok(copied.count)
    }

    fn refresh_views(&mut self, source: &mut Connection) -> Result<()> {
        let on_refresh = |view: &str| say(format!("refreshed materialized view {view}"));
        let missing =
            materialized_views::refresh_all(&self.map, source, &mut self.target, on_refresh)?;
        self.behind.extend(
            missing.iter().map(|view| format!("materialized view {view}, which the target lacks")),
        );
        Ok(())
    }

    fn list_leftovers(&self, source: &mut Connection, published: &PublishedTables) -> Result<()> {
        let leftovers = leftovers::find(source, published)?;
        let all = self.behind.iter().chain(leftovers.iter().map(|leftover| &leftover.what));
        all.for_each(|what| say(format!("stayed behind: {what}")));
        Ok(())
    }
}
