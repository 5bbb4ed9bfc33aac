//! The state that requests share about one run of one worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::health::outlier::{Finding, Standing};
use crate::health::{Route, Verdict};
use crate::net::client::{ClientWaits, Endpoint};

/// The least time between two pauses of a worker for broken connections.
/// Without it, a client whose requests break their connections could keep the worker paused.
const BETWEEN_PAUSES: Duration = Duration::from_secs(10);

/// A problem that requests have found with a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Unreachable,
    /// A connection broke during a request, as all connections do when the worker dies.
    ConnectionBroken,
    /// The outlier detector has changed its finding.
    Finding(Option<Finding>),
    /// The worker may have missed a change that its peers received.
    Behind,
    /// Somebody waits in [`Generation::answers_a_probe`], or the worker has loaded a model and may have evicted one.
    ProbeWanted,
}

/// The supervisor's end of a generation.
pub struct Alarms {
    raised: mpsc::Receiver<Alarm>,
    findings: watch::Receiver<Option<Finding>>,
    wanted_probes: watch::Receiver<()>,
}

impl Alarms {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<Alarm> {
        tokio::select! {
            alarm = self.raised.recv() => alarm,
            Ok(()) = self.findings.changed() => Some(Alarm::Finding(*self.findings.borrow_and_update())),
            Ok(()) = self.wanted_probes.changed() => Some(Alarm::ProbeWanted),
        }
    }
}

/// Each lease holds its generation, so a late event from an old run cannot affect the worker's next run.
pub struct Generation {
    /// Names the run across gpulb's processes.
    pub id: u64,
    pub endpoint: Arc<Endpoint>,
    alarms: mpsc::Sender<Alarm>,
    /// Apart from `alarms`, because a finding must never be lost, and only the newest matters.
    finding: watch::Sender<Option<Finding>>,
    /// Apart from `alarms` too, because many requests may want a probe, and must not crowd out another alarm.
    wanted_probe: watch::Sender<()>,
    /// Set by the supervisor.
    pub verdict: watch::Sender<Verdict>,
    /// The supervisor notifies this when a probe gets any answer.
    pub probe_answered: Notify,
    sent_data: AtomicBool,
    watched_route: AtomicU64,
    sent_data_on_watched_route: AtomicBool,
    /// Each open event stream holds a clone, and sets the flag when it gets data. Cleared at each tick.
    pub event_streams: Arc<AtomicBool>,
    /// Whether a request waits that this worker could take. Set at each tick.
    pub is_waited_for: Arc<AtomicBool>,
    pub client_waits: ClientWaits,
    /// Each unqueued request that will end by itself holds a clone.
    pub(in crate::fleet) unqueued: Arc<()>,
    /// Cancelled when the process and its state are gone, or are about to be.
    pub ended: CancellationToken,
    /// Whether the worker has answered 401 to gpulb's own key.
    pub has_refused_its_key: AtomicBool,
    last_pause: Mutex<Option<Instant>>,
}

impl Generation {
    pub fn new(id: u64, endpoint: Arc<Endpoint>) -> (Arc<Self>, Alarms) {
        // A small buffer is enough: an alarm stops routing to the worker, so a second one rarely follows at once.
        let (alarms, raised) = mpsc::channel(4);
        let (finding, findings) = watch::channel(None);
        let (wanted_probe, wanted_probes) = watch::channel(());
        let generation = Self {
            id,
            endpoint,
            alarms,
            finding,
            wanted_probe,
            verdict: watch::Sender::new(Verdict::Unproved),
            probe_answered: Notify::new(),
            sent_data: AtomicBool::new(false),
            watched_route: AtomicU64::new(0),
            sent_data_on_watched_route: AtomicBool::new(false),
            event_streams: Arc::default(),
            is_waited_for: Arc::default(),
            client_waits: ClientWaits::default(),
            unqueued: Arc::default(),
            ended: CancellationToken::new(),
            has_refused_its_key: false.into(),
            last_pause: Mutex::new(None),
        };
        (Arc::new(generation), Alarms { raised, findings, wanted_probes })
    }

    /// Records a pause. Returns false instead if the worker was paused within the last `BETWEEN_PAUSES`.
    pub(super) fn claim_a_pause(&self, now: Instant) -> bool {
        let mut last = self.last_pause.lock();
        let is_due = last.is_none_or(|last| now >= last + BETWEEN_PAUSES);
        if is_due {
            *last = Some(now);
        }
        is_due
    }

    pub fn has_unqueued_requests(&self) -> bool {
        Arc::strong_count(&self.unqueued) > 1
    }

    pub fn raise(&self, alarm: Alarm) {
        match alarm {
            Alarm::ProbeWanted => self.wanted_probe.send_replace(()),
            _ => _ = self.alarms.try_send(alarm),
        }
    }

    /// Has the supervisor probe the worker now. Returns true if the worker answers in time, even with an error.
    pub async fn answers_a_probe(&self, within: Duration) -> bool {
        let answered = self.probe_answered.notified();
        self.raise(Alarm::ProbeWanted);
        tokio::time::timeout(within, answered).await.is_ok()
    }

    /// Tells the supervisor if the finding has changed. An ejection is never overwritten.
    pub(super) fn report(&self, finding: Option<Finding>) {
        self.finding.send_if_modified(|told| {
            let is_final = told.is_some_and(|told| told.standing == Standing::Outlier);
            !is_final && std::mem::replace(told, finding) != finding
        });
    }

    /// Records that response data arrived. Runs for every chunk, so it avoids needless writes to the shared flags.
    pub fn note_activity(&self, route: Route) {
        let set = |flag: &AtomicBool| {
            if !flag.load(Ordering::Relaxed) {
                flag.store(true, Ordering::Relaxed);
            }
        };
        set(&self.sent_data);
        if self.watched_route.load(Ordering::Relaxed) == route.0 {
            set(&self.sent_data_on_watched_route);
        }
    }

    pub fn watch(&self, route: Route) {
        self.watched_route.store(route.0, Ordering::Relaxed);
        self.take_activity_of_watched_route();
    }

    /// Like [`Self::take_activity`], for the route given to [`Self::watch`].
    pub fn take_activity_of_watched_route(&self) -> bool {
        self.sent_data_on_watched_route.swap(false, Ordering::Relaxed)
    }

    /// Returns whether any response data has arrived since the last call.
    pub fn take_activity(&self) -> bool {
        self.sent_data.swap(false, Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::config::Address;

    #[test]
    fn wishes_for_a_probe_crowd_out_no_other_alarm() {
        let address = Address::Tcp(http::uri::Authority::from_static("localhost:1"));
        let (generation, mut alarms) = Generation::new(1, Endpoint::new(address.clone(), address, 1).into());
        (0..100).for_each(|_| generation.raise(Alarm::ProbeWanted));
        generation.raise(Alarm::ConnectionBroken);
        let raised: Vec<_> = std::iter::from_fn(|| alarms.next().now_or_never()?).collect();
        assert!(raised.len() == 2 && raised.contains(&Alarm::ConnectionBroken), "{raised:?}");
    }
}
