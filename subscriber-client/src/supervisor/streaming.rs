//! A session's last step: start the stream, and apply it.

use std::time::Duration;

use super::Supervisor;
use super::session::Session;
use crate::apply::{ApplyWorker, RelationMap, Setup};
use crate::model::error::{Error, Result};
use crate::schema::warnings;
use crate::source::{PluginStream, StreamRequest, watch_source};
use crate::store::Subscription;
use crate::store::deferred::{self, Stage};
use crate::tablesync::mapping_for_copy;

const MIN_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

impl Supervisor {
    pub(super) fn stream(&mut self, mut session: Session) -> Result<()> {
        if let Err(error) = warnings::check_apply_jobs(
            self.settings.apply_jobs,
            &session.published,
            &session.catalog,
        ) {
            log::warn!("going on with one job: {error}");
            self.settings.apply_jobs = 1;
        }
        let slot = &self.endpoints.slot;
        // Until the stream passes this, the tables show different moments of the source.
        let consistent =
            session.tables.iter().filter_map(|table| table.copy_lsn).max().unwrap_or_default();
        let mut keys_wait =
            !deferred::pending(&mut session.control, slot, Stage::CaughtUp)?.is_empty();
        if keys_wait {
            keys_wait = session.start < consistent;
            let stage = if keys_wait { Stage::AllCopied } else { Stage::CaughtUp };
            deferred::run(&mut session.target_session.connect()?, slot, stage)?;
            Subscription::make_durable(&mut session.control, slot, session.start)?;
            session.load_catalog()?;
        }
        for table in &session.published.tables {
            if let Some(target) = session.catalog.get(&table.name)
                && let Ok(mapping) = mapping_for_copy(table, &session.published.types, target)
            {
                self.options.ordered |= mapping.table.observes_order();
                self.options
                    .text_relations
                    .extend(mapping.relation.text.then(|| table.name.clone()));
            }
        }
        let end_lsn = if keys_wait {
            Some(consistent)
        } else {
            self.end_lsn.map(|end_lsn| end_lsn.max(consistent))
        };
        self.metrics.end_lsn.set(end_lsn.map_or(0, |end_lsn| end_lsn.0));

        let timeout = Duration::from_millis(session.info.sender_timeout_ms);
        let timeout = if timeout.is_zero() { DEFAULT_TIMEOUT } else { timeout.max(MIN_TIMEOUT) };
        let options = StreamRequest {
            slot,
            start: session.start,
            publications: &session.published.publications,
            compression: self.settings.compression,
            ordered: self.options.ordered,
            read_ahead: !self.settings.subscription.no_read_ahead,
            text_relations: self.options.text_relations.iter().collect(),
            // A walsender that is only slow must not be cut off at the same place every time.
            timeout: timeout * (1 + self.failures.min(16) / 2),
        };
        let (monitor, _watcher) = watch_source(
            session.source,
            &session.published,
            &self.metrics,
            self.endpoints.interrupt(),
        );
        self.walsender = Some(session.replication.backend_pid());
        let stream = PluginStream::start(session.replication, &options, &monitor, &self.metrics)?;
        log::info!("streaming from {} with slot {slot}", session.start);
        let setup = Setup {
            settings: &self.settings,
            target_session: &session.target_session,
            encoding: &session.encoding,
            spool_dir: &self.spool_dir,
            monitor: &monitor,
            metrics: &self.metrics,
            start: session.start,
            end_lsn,
        };
        let relations = RelationMap::new(
            &mut session.control,
            &mut self.options,
            session.catalog,
            &self.endpoints.source,
            session.tables,
            self.settings.subscription.no_copy,
        );
        ApplyWorker::new(&setup, stream, relations, session.writer)?.run()?;
        if keys_wait {
            Err(Error::Restart("the tables are consistent, so foreign keys can follow".into()))
        } else {
            Ok(())
        }
    }
}
