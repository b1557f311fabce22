//! What apply and the source's monitor tell of themselves, and the `Activity` that follows from it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pgmi_core::model::activity::{
    Activity, ApplyPhase, Backend, OtherSession, Pace, Positions, Retention, Wait,
};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::pg::{Waits, lock};

/// The rates are those of this many readings of the source, which are a second apart.
const READINGS: usize = 30;
/// What apply waits for is judged by this many samples.
const SAMPLES: usize = 20;
/// A target that keeps up can seem to be nearly this far behind, since its position is stored only once a second.
const MIN_LAG_SECONDS: f64 = 3.0;
/// A thread that has not heard from its server for this long is held up by the link.
const MAX_SILENCE: Duration = Duration::from_secs(5);

pub struct SourceReading {
    pub positions: Positions,
    pub stream_lag_seconds: f64,
    pub sender_event: Option<String>,
    pub retention: Retention,
}

#[derive(Default)]
struct Observed {
    phase: ApplyPhase,
    readings: VecDeque<(Instant, SourceReading)>,
    samples: Vec<Wait>,
    concluded: Option<(Instant, Activity)>,
}

impl Observed {
    fn current_reading(&self) -> Option<&SourceReading> {
        self.readings
            .back()
            .filter(|(at, _)| at.elapsed() < MAX_SILENCE)
            .map(|(_, reading)| reading)
    }

    fn is_source_silent(&self) -> bool {
        !self.readings.is_empty() && self.current_reading().is_none()
    }

    fn is_lagging(&self) -> bool {
        self.is_source_silent()
            || self
                .current_reading()
                .is_some_and(|reading| reading.stream_lag_seconds >= MIN_LAG_SECONDS)
    }

    fn pace(&self) -> Option<Pace> {
        let (began, first) = self.readings.front()?;
        let (ended, last) =
            self.readings.back().filter(|(at, _)| at > began && !self.is_source_silent())?;
        Some(Pace::between(first.positions, last.positions, *ended - *began, self.is_lagging()))
    }
}

/// Clones share their values.
#[derive(Clone, Default)]
pub struct Observations {
    observed: Arc<Mutex<Observed>>,
    /// The target's backends that apply waits for.
    pub waits: Waits,
}

impl Observations {
    pub fn set_phase(&self, phase: ApplyPhase) {
        let mut observed = lock(&self.observed);
        if phase == ApplyPhase::Connecting {
            observed.readings.clear();
        }
        observed.phase = phase;
    }

    pub fn add_reading(&self, reading: SourceReading) {
        let readings = &mut lock(&self.observed).readings;
        readings.push_back((Instant::now(), reading));
        readings.drain(..readings.len().saturating_sub(READINGS));
    }

    pub fn phase(&self) -> ApplyPhase {
        lock(&self.observed).phase.clone()
    }

    pub fn is_lagging(&self) -> bool {
        lock(&self.observed).is_lagging()
    }

    /// Takes a sample of the backends in `waits`, with the phase that apply was in when it was begun.
    pub fn conclude(&self, phase: &ApplyPhase, backends: &[Backend]) -> Activity {
        let observed = &mut *lock(&self.observed);
        let sender_event =
            observed.current_reading().and_then(|reading| reading.sender_event.as_deref());
        let sample = match Wait::of(phase, sender_event, backends) {
            Wait::SourceDecoding | Wait::ClientCpu if observed.is_source_silent() => {
                Wait::SourceLink
            }
            sample => sample,
        };
        let is_lagging = observed.is_lagging();
        // Samples from before the lag began are of an idle stream.
        let kept = if is_lagging { SAMPLES } else { 1 };
        observed.samples.push(sample);
        observed.samples.drain(..observed.samples.len().saturating_sub(kept));
        let activity = Activity {
            waiting_for: Wait::prevailing(&observed.samples, is_lagging).cloned(),
            pace: observed.pace().unwrap_or_default(),
        };
        observed.concluded.insert((Instant::now(), activity)).1.clone()
    }

    fn latest(&self) -> (Activity, Retention) {
        let observed = lock(&self.observed);
        let activity = match &observed.concluded {
            _ if observed.phase == ApplyPhase::Connecting => {
                Activity { waiting_for: Some(Wait::Connection), ..Activity::default() }
            }
            Some((at, _)) if at.elapsed() > MAX_SILENCE => Activity::of_silent_client(),
            Some((_, activity)) => activity.clone(),
            None => Activity::default(),
        };
        (
            activity,
            observed.current_reading().map(|reading| reading.retention.clone()).unwrap_or_default(),
        )
    }
}

impl fmt::Debug for Observations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.latest().fmt(f)
    }
}

type Labels = Vec<(&'static str, String)>;

fn labels_of(session: &OtherSession) -> Labels {
    let OtherSession { pid, gid, role, database, .. } = session.clone();
    let labels = [
        ("pid", pid.map(|pid| pid.to_string())),
        ("gid", gid),
        ("role", role),
        ("database", database),
    ];
    labels.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

impl Collector for Observations {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (Activity { waiting_for, pace }, retention) = self.latest();
        for (name, help, value) in [
            (
                "written_bytes_per_second",
                "Rate at which the source writes WAL",
                pace.written_bytes_per_second,
            ),
            (
                "applied_bytes_per_second",
                "Rate at which that WAL is applied",
                pace.applied_bytes_per_second,
            ),
            (
                "seconds_to_catch_up",
                "Time until the lag ends, at those rates",
                pace.seconds_to_catch_up,
            ),
            ("falling_behind", "1 if the lag does not shrink", Some(pace.falling_behind.into())),
            (
                "retained_wal_bytes",
                "WAL that the slot keeps on the source",
                retention.retained_wal_bytes,
            ),
            (
                "safe_wal_bytes",
                "WAL that may be written before the slot is lost",
                retention.safe_wal_bytes,
            ),
        ] {
            if let Some(value) = value {
                ConstGauge::new(value).encode(encoder.encode_descriptor(
                    name,
                    help,
                    None,
                    MetricType::Gauge,
                )?)?;
            }
        }
        let kind = waiting_for.as_ref().map(Wait::kind);
        let kinds =
            Wait::KINDS.map(|own| (vec![("kind", own.to_owned())], kind.as_deref() == Some(own)));
        let blocker = match waiting_for {
            Some(Wait::Lock { holder, table }) => Some(
                [labels_of(&holder), table.map(|table| ("table", table)).into_iter().collect()]
                    .concat(),
            ),
            _ => None,
        };
        let one = |labels: Option<Labels>| Vec::from_iter(labels.map(|labels| (labels, true)));
        let families = [
            ("waiting_for", "1 for what apply waits for", Vec::from(kinds)),
            ("blocked_by", "1 for the session whose lock apply waits for", one(blocker)),
            (
                "slot_held_by",
                "1 for the transaction that holds the slot back",
                one(retention.slot_held_by.as_ref().map(labels_of)),
            ),
        ];
        for (name, help, members) in families {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, is_set) in members {
                ConstGauge::new(u64::from(is_set)).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
