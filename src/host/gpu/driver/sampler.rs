//! Runs a monitor process's two loops: one takes readings, and one watches for Xid errors.

use std::sync::mpsc::Receiver;
use std::thread::sleep;
use std::time::Duration;

use super::nvml::OpenCard;
use super::xids::Xids;
use crate::host::gpu::messages::{Event, Fault, Order, Sample, monotonic_time};

/// Memory, temperature and power need not follow `nvml.poll`: the pool asks for the memory when it needs it.
/// Reading them also detects a lost GPU, so a long `nvml.poll` does not delay that detection.
const SLOW_READINGS_EVERY: Duration = Duration::from_secs(1);
const PROCESSES_EVERY: Duration = Duration::from_secs(4);
const XIDS_EVERY: Duration = Duration::from_millis(500);

type Report<'a> = &'a (dyn Fn(Event) + Sync);

/// Monitors the card until it fails, then calls `end`, which ends the process.
pub(super) fn monitor(card: &OpenCard, poll: Duration, orders: &Receiver<Order>, report: Report, end: fn()) {
    if card.opened_all {
        report(Event::OpenedAll);
    }
    std::thread::scope(|threads| {
        // Watch Xids on a separate thread, since the most serious faults make a reading hang.
        threads.spawn(|| watch_xids(card, report));
        report(Event::Failed(sample_until_fault(card, poll, orders, report)));
        // The Xid that explains the fault may not have been read yet.
        sleep(XIDS_EVERY.mul_f32(1.2));
        end();
    });
}

/// The next multiple of `period`. All monitors then wake together, so a core leaves its idle state only once.
fn next_tick(now: Duration, period: Duration) -> Duration {
    now + period - Duration::from_nanos_u128(now.as_nanos() % period.as_nanos())
}

fn sleep_until(time: Duration) {
    sleep(time.saturating_sub(monotonic_time()));
}

fn sample_until_fault(card: &OpenCard, mut poll: Duration, orders: &Receiver<Order>, report: Report) -> Fault {
    let (mut sample, mut next_poll, mut next_slow) = (Sample::default(), Duration::ZERO, Duration::ZERO);
    let (mut usage, mut next_listing) = (Vec::new(), Duration::ZERO);
    let mut list = |was_asked_for: bool| {
        let asked = monotonic_time();
        if std::mem::replace(&mut usage, card.usage()) != usage || was_asked_for {
            report(Event::Usage { asked, devices: usage.clone() });
        }
    };
    loop {
        sample.asked = monotonic_time();
        // A config edit may have shortened `poll`.
        next_poll = next_poll.min(next_tick(sample.asked, poll));
        sample.is_poll = sample.asked >= next_poll;
        let mut read = || {
            let is_slow_turn = sample.asked >= next_slow;
            sample.has_unknown_error &= !is_slow_turn;
            if sample.is_poll {
                next_poll = next_tick(sample.asked, poll);
                card.read_utilization(&mut sample)?;
            }
            if is_slow_turn {
                next_slow = next_tick(sample.asked, SLOW_READINGS_EVERY);
                card.read_the_rest(&mut sample)?;
            }
            Ok(())
        };
        if let Err(fault) = read() {
            return fault;
        }
        report(Event::Sample(sample.clone()));
        if sample.asked >= next_listing {
            next_listing = next_tick(sample.asked, PROCESSES_EVERY);
            list(false);
        }
        let left = || next_poll.min(next_slow).saturating_sub(monotonic_time());
        while let Ok(order) = orders.recv_timeout(left()) {
            match order {
                Order::Poll(new) => poll = new,
                Order::ReadMemory => list(true),
            }
            if left().is_zero() {
                break;
            }
        }
    }
}

fn watch_xids(card: &OpenCard, report: Report) {
    let pause = || sleep_until(next_tick(monotonic_time(), XIDS_EVERY));
    let mut has_failed = false;
    loop {
        let error = match Xids::register(card) {
            Ok(None) => return,
            Ok(Some(xids)) => loop {
                match xids.next() {
                    Ok(Some(event)) => report(event),
                    Ok(None) => pause(),
                    Err(error) => break error,
                }
                has_failed = false;
            },
            Err(error) => error,
        };
        if !std::mem::replace(&mut has_failed, true) {
            report(Event::XidsFailed(error.to_string()));
        }
        pause();
    }
}
