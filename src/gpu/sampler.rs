//! The threads that ask NVML for readings and faults.

use std::sync::{Arc, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tracing::{debug, error, info, warn};

use super::nvml::{Lost, Probe};
use super::{Gpus, Readings};

/// Memory, temperature and power only go on display, so they need not follow `nvml.poll`. Since
/// asking for them also finds a lost GPU, a long poll does not delay that.
const SLOW_READINGS_EVERY: Duration = Duration::from_secs(1);
/// A GPU that comes and goes must not have a model loaded onto it each time.
const BACK_AFTER: Duration = Duration::from_secs(2);
const RETRY_WHEN_LOST: Duration = Duration::from_millis(500);
const XIDS_EVERY: Duration = Duration::from_millis(500);

/// All threads keep one beat. Waking a core from idle costs more than a reading, and so they share that.
fn next_beat(now: Instant, period: Duration) -> Instant {
    static FIRST_BEAT: OnceLock<Instant> = OnceLock::new();
    let since_first = now.saturating_duration_since(*FIRST_BEAT.get_or_init(|| now));
    now + period - Duration::from_nanos_u128(since_first.as_nanos() % period.as_nanos())
}

pub(super) fn poll(gpus: &Gpus, slot: usize, probe: &Probe) {
    let (live, id) = (&gpus.live[slot], gpus.inventory.devices()[slot].id);
    let (mut readings, mut last_lost) = (Readings::default(), None);
    let (mut next_poll, mut next_slow) = (Instant::now(), Instant::now());
    loop {
        // Dated from before the calls, so that an answer that was long in coming is stale on arrival.
        let asked = Instant::now();
        let mut ask = || {
            if asked >= next_poll {
                next_poll = next_beat(asked, gpus.settings.load().poll);
                readings.utilization = probe.utilization()?;
                let foreign = readings.utilization.map(|percent| live.load.lock().observe(Instant::now(), percent));
                readings.foreign_utilization = foreign.map(|share| (share * 100.0).round() as u32);
            }
            if asked >= next_slow {
                next_slow = next_beat(asked, SLOW_READINGS_EVERY);
                probe.take_slow_readings(&mut readings)?;
            }
            Ok(())
        };
        match ask() {
            Err(Lost) => {
                readings = Readings::default();
                // Everything is asked again, and soon, since any one call may be the only one that fails.
                (next_poll, next_slow) = (asked + RETRY_WHEN_LOST, asked + RETRY_WHEN_LOST);
                if last_lost.replace(Instant::now()).is_none() {
                    error!("GPU {id} is lost: NVML cannot reach it. Its workers stop until it is back; see `dmesg`");
                    gpus.conditions.send_modify(|conditions| conditions[slot].is_lost = true);
                }
            }
            Ok(()) if last_lost.take_if(|lost| asked >= *lost + BACK_AFTER).is_some() => {
                info!("GPU {id} is back");
                gpus.conditions.send_modify(|conditions| conditions[slot].is_lost = false);
            }
            Ok(()) => {}
        }
        live.sample.store(Arc::new((asked, readings)));
        sleep(next_poll.min(next_slow).saturating_duration_since(Instant::now()));
    }
}

/// Apart from the readings, since the faults that matter most are those that make a reading hang.
pub(super) fn watch_xids(gpus: &Gpus, card: u32, probe: &Probe) {
    loop {
        match probe.xids() {
            Ok(Some(events)) => {
                while let Ok(xid) = events.next() {
                    match xid {
                        Some(xid) => judge(gpus, card, xid),
                        None => sleep(next_beat(Instant::now(), XIDS_EVERY).saturating_duration_since(Instant::now())),
                    }
                }
            }
            Ok(None) => return debug!("GPU {card} does not report Xid errors"),
            Err(Lost) => {}
        }
        sleep(XIDS_EVERY);
    }
}

/// NVML's wrapper does not tell which MIG slice an Xid is about, so it counts for the whole card.
fn judge(gpus: &Gpus, card: u32, xid: u64) {
    if !gpus.settings.load().fatal_xids.contains(&xid) {
        return warn!("GPU {card} reported Xid {xid}; it stays in use, as that is not in nvml.fatal_xids");
    }
    error!("GPU {card} is faulted by Xid {xid}, so its workers stop. Reset it, then run `gpulb undrain {card}`");
    gpus.conditions.send_modify(|conditions| {
        for device in gpus.inventory.devices().iter().filter(|device| device.id.card == card) {
            conditions[device.slot].fatal_xid.get_or_insert(xid);
        }
    });
}
