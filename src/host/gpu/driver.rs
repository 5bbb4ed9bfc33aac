//! The code that runs inside a helper process. Only this module's submodules call NVML or CUDA.

mod cuda;
mod nvml;
mod sampler;
mod xids;

use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};
use serde::Serialize;

use self::nvml::OpenCard;
use super::helper::HELPER_NAME;
use super::messages::{Event, Examination, Fault, Job, Listing, Order, Sample, Target};
use crate::host::processes::link;

/// A helper's main function. Its standard input is the socket to gpulb.
pub fn serve() -> io::Result<()> {
    // With a different process name, the helper survives `pkill gpulb` and gives readings until the drain ends.
    rustix::thread::set_name(HELPER_NAME)?;
    let job: Job = serde_json::from_str(&io::stdin().lock().lines().next().transpose()?.unwrap_or_default())?;
    let reporter = Reporter(Mutex::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
    let (sender, orders) = mpsc::sync_channel::<Order>(64);
    std::thread::Builder::new().spawn(move || {
        // This thread must never block, since it ends a helper whose other threads hang in the driver.
        let lines = io::stdin().lines().map_while(Result::ok);
        lines.filter_map(|line| serde_json::from_str(&line).ok()).for_each(|order| drop(sender.try_send(order)));
        end();
    })?;
    match job {
        Job::List => list(&reporter),
        Job::Identify { card } => reporter.send(&nvml::identify(&card).map_or_else(Event::Failed, Event::Identified)),
        Job::Monitor { card, poll } => match OpenCard::open(&card) {
            Ok(card) => sampler::monitor(&card, poll, &orders, &|event| reporter.send(&event), end),
            Err(fault) => reporter.send(&Event::Failed(fault)),
        },
        Job::Examine { card } => reporter.send(&examine(&card)),
        Job::AskCuda { workdir } => {
            // Change folder here, because at the spawn a hung mount would block gpulb.
            // Ignore an error: the worker's start will report it.
            let _ = std::env::set_current_dir(workdir);
            reporter.send(&cuda::visible_devices());
        }
    }
    end();
    Ok(())
}

/// Kills this process. `exit` would run the libraries' cleanup, which would wait for any call that hangs.
fn end() {
    let _ = kill_process(getpid(), Signal::KILL);
}

struct Reporter(Mutex<UnixStream>);

impl Reporter {
    fn send(&self, message: &impl Serialize) {
        if link::send(&self.0.lock(), message).is_err() {
            end();
        }
    }
}

/// Each card has a thread, so that a card that hangs does not hide the cards after it.
fn list(reporter: &Reporter) {
    let (driver, cards) = match nvml::Driver::load() {
        Ok(Some(loaded)) => loaded,
        Ok(None) => return reporter.send(&Listing::NoLibrary),
        Err(cause) => return reporter.send(&Listing::Broken(cause)),
    };
    reporter.send(&Listing::Driver { versions: driver.versions(), cards });
    std::thread::scope(|threads| {
        for index in 0..cards {
            threads.spawn(move || {
                reporter.send(&Listing::Card(index, driver.describe(index).map_err(nvml::lookup_fault)))
            });
        }
    });
}

fn examine(target: &Target) -> Result<Examination, Fault> {
    let (card, mut sample) = (OpenCard::open(target)?, Sample::default());
    card.read_utilization(&mut sample)?;
    card.read_the_rest(&mut sample)?;
    Ok(Examination {
        devices: sample.devices,
        recovery: sample.recovery,
        has_unknown_error: sample.has_unknown_error,
        opened_all: card.opened_all,
        xids: xids::Xids::register(&card).map(|xids| xids.is_some()).map_err(|error| error.to_string()),
        compute_mode: card.compute_mode(),
        is_persistent: card.card.is_in_persistent_mode().ok(),
        processes: card.processes(),
    })
}
