//! What a client does for the schema beside the stream: it watches the capture, refreshes views and looks for drift.

use std::time::Duration;

use pgmi_core::model::error::Result;
use pgmi_core::model::options::{RunOptions, SubscriptionOptions, Until};

use super::drift::{self, DriftWatch, Found};
use super::refreshes::Refreshes;
use super::schema_freeze::{self, SchemaFreeze};
use super::setup::{Role, Setup};
use super::tracking::SchemaTracking;
use crate::apply::Applier;
use crate::ddl::capture;
use crate::pg::{Connection, Every};
use crate::source::PublicationMonitor;
use crate::store::TargetSession;
use pgmi_core::model::capabilities::Capabilities;

const BETWEEN_CHECKS_OF_CAPTURE: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS_AT_REFRESHES: Duration = Duration::from_millis(10);

/// What the coordinator lends for one turn.
pub(super) struct Turn<'a> {
    pub setup: &'a Setup,
    pub options: &'a SubscriptionOptions,
    pub tracking: &'a SchemaTracking,
    pub monitor: &'a PublicationMonitor,
    pub session: &'a TargetSession,
    pub control: &'a mut Connection,
    pub applier: &'a mut Applier,
    /// Whether every table has its rows, and the target all of the schema that does not wait for the cutover.
    pub is_copied: bool,
}

#[derive(PartialEq)]
pub(super) enum Need {
    Nothing,
    /// The schemas can be compared only at a new listing of the tables.
    NewListing,
}

pub(super) struct Upkeep {
    check_of_capture: Every,
    refreshes: Refreshes,
    drift: DriftWatch,
    /// Only a move whose source cannot capture DDL has this.
    freeze: Option<SchemaFreeze>,
    /// A run that is about to end asks for a new listing only once.
    has_asked_at_end: bool,
}

impl Turn<'_> {
    /// A stand-in leaves views and drift to the command that it serves.
    fn is_due(&self) -> bool {
        self.is_copied && self.setup.role == Role::Client
    }

    fn settle(self, found: Option<Found>) -> Result<Need> {
        let Self { setup, session, control, applier, .. } = self;
        match found {
            Some(Found::Drift(drift)) => {
                drift.settle(session, control, &setup.metrics, || applier.prepare_for_ddl())?
            }
            Some(Found::ListingOutdated) => return Ok(Need::NewListing),
            None => {}
        }
        Ok(Need::Nothing)
    }
}

impl Upkeep {
    pub fn new(options: &RunOptions, source: Capabilities) -> Self {
        Self {
            check_of_capture: Every::new(BETWEEN_CHECKS_OF_CAPTURE * options.budget.rest_factor),
            refreshes: Refreshes::new(options.subscription.keeps_schema()),
            drift: DriftWatch::new(),
            freeze: (options.subscription.part_of.is_some() && !source.captures_ddl)
                .then(SchemaFreeze::new),
            has_asked_at_end: false,
        }
    }

    pub fn note_ddl(&mut self) {
        self.drift.note_ddl();
        self.refreshes.note_request();
    }

    pub fn note_schema_copy(&mut self) {
        self.refreshes.note_schema_copy();
    }

    pub fn take_turn(&mut self, turn: Turn) -> Result<Need> {
        let endpoints = &turn.setup.endpoints;
        if turn.tracking.is_captured() && self.check_of_capture.is_due() {
            turn.monitor.with_source(|source| capture::check_is_on(source, &endpoints.slot))?;
        }
        if !turn.is_due() {
            return Ok(Need::Nothing);
        }
        self.refreshes.poll(&endpoints.source, turn.session, turn.control)?;
        self.freeze.iter_mut().try_for_each(|freeze| freeze.poll(endpoints, turn.options))?;
        if !turn.tracking.is_captured() || !turn.setup.keeps_running() {
            return Ok(Need::Nothing);
        }
        let found = self.drift.poll(turn.tracking.counter(), endpoints, turn.options)?;
        turn.settle(found)
    }

    /// For a run that has reached its end. It may exit once this needs nothing.
    pub fn finish(&mut self, turn: Turn) -> Result<Need> {
        if !turn.is_due() {
            return Ok(Need::Nothing);
        }
        let endpoints = &turn.setup.endpoints;
        endpoints.interrupt().wait_until(BETWEEN_LOOKS_AT_REFRESHES, || {
            Ok(!self.refreshes.poll(&endpoints.source, turn.session, turn.control)?)
        })?;
        if self.freeze.is_some() {
            schema_freeze::check(endpoints, turn.options)?;
        }
        // A listing may lie past `--until LSN`.
        if !turn.tracking.is_captured() || !matches!(turn.setup.until, Some(Until::Now)) {
            return Ok(Need::Nothing);
        }
        let found = drift::compare_now(turn.tracking.counter(), endpoints, turn.options)?;
        let is_outdated = turn.settle(found)? == Need::NewListing;
        Ok(if is_outdated && !std::mem::replace(&mut self.has_asked_at_end, true) {
            Need::NewListing
        } else {
            Need::Nothing
        })
    }
}
