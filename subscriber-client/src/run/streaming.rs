//! A session's last step: start the stream, and apply it.

use std::time::Duration;

use super::Runner;
use super::session::Session;
use crate::apply::{Applier, Routes, Setup};
use crate::copy::route_for_copy;
use crate::error::{Error, Result};
use crate::load::warnings;
use crate::source::{Receiver, StreamOptions, watch_source};
use crate::state::Subscription;
use crate::state::deferred::{self, Stage};

const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const USUAL_PATIENCE: Duration = Duration::from_secs(60);

impl Runner {
    pub(super) fn stream(&mut self, mut session: Session) -> Result<()> {
        if let Err(error) =
            warnings::check_apply_jobs(self.settings.apply_jobs, &session.listing, &session.catalog)
        {
            log::warn!("going on with one job: {error}");
            self.settings.apply_jobs = 1;
        }
        let slot = &self.pair.slot;
        // Until the stream passes this, the tables show different moments of the source.
        let consistent =
            session.tables.iter().filter_map(|table| table.copy_lsn).max().unwrap_or_default();
        let mut keys_wait =
            !deferred::pending(&mut session.control, slot, Stage::CaughtUp)?.is_empty();
        if keys_wait {
            keys_wait = session.start < consistent;
            let stage = if keys_wait { Stage::AllCopied } else { Stage::CaughtUp };
            deferred::run(&mut session.fence.connect()?, slot, stage)?;
            Subscription::make_durable(&mut session.control, slot, session.start)?;
            session.load_catalog()?;
        }
        for table in &session.listing.tables {
            if let Some(target) = session.catalog.get(&table.name)
                && let Ok(route) = route_for_copy(table, &session.listing.types, target)
            {
                self.lessons.ordered |= route.table.observes_order();
                self.lessons.text_relations.extend(route.relation.text.then(|| table.name.clone()));
            }
        }
        let goal =
            if keys_wait { Some(consistent) } else { self.goal.map(|goal| goal.max(consistent)) };
        self.metrics.goal.set(goal.map_or(0, |goal| goal.0));

        let timeout = Duration::from_millis(session.survey.sender_timeout_ms);
        let patience = if timeout.is_zero() { USUAL_PATIENCE } else { timeout.max(LEAST_PATIENCE) };
        let options = StreamOptions {
            slot,
            start: session.start,
            publications: &session.listing.publications,
            compression: self.settings.compression,
            ordered: self.lessons.ordered,
            read_ahead: !self.settings.remembered.no_read_ahead,
            text_relations: self.lessons.text_relations.iter().collect(),
            // A walsender that is only slow must not be cut off at the same place every time.
            patience: patience * (1 + self.failures.min(16) / 2),
        };
        let (lookout, _watcher) =
            watch_source(session.source, &session.listing, &self.metrics, self.pair.interrupt());
        self.walsender = Some(session.replication.backend_pid());
        let receiver = Receiver::start(session.replication, &options, &lookout, &self.metrics)?;
        log::info!("streaming from {} with slot {slot}", session.start);
        let setup = Setup {
            settings: &self.settings,
            fence: &session.fence,
            encoding: &session.encoding,
            spool_dir: &self.spool_dir,
            lookout: &lookout,
            metrics: &self.metrics,
            start: session.start,
            goal,
        };
        let routes = Routes::new(
            &mut session.control,
            &mut self.lessons,
            session.catalog,
            &self.pair.source,
            session.tables,
            self.settings.remembered.no_copy,
        );
        Applier::new(&setup, receiver, routes, session.writer)?.run()?;
        if keys_wait {
            Err(Error::Restart("the tables are consistent, so foreign keys can follow".into()))
        } else {
            Ok(())
        }
    }
}
