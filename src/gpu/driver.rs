//! The inside of a helper process. Only the code below this module calls NVML or CUDA.

mod cuda;
mod nvml;
mod sampler;
mod xids;

use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};
use serde::Serialize;

use self::nvml::OpenCard;
use super::helper::HELPER_NAME;
use super::messages::{Event, Examination, Fault, Job, Listing, Sample, Target};
use crate::processes::link;

/// A helper's whole life. Its standard input is the link to gpulb.
pub fn serve() -> io::Result<()> {
    // With a name of its own it outlives `pkill gpulb`, and gives readings until the drain ends.
    rustix::thread::set_name(HELPER_NAME)?;
    let job: Job = serde_json::from_str(&io::stdin().lock().lines().next().transpose()?.unwrap_or_default())?;
    let reporter = Reporter(Mutex::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
    std::thread::Builder::new().spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        end();
    })?;
    match job {
        Job::List { only } => list(only, &reporter),
        Job::Monitor { card, poll } => match OpenCard::open(&card) {
            Ok(card) => sampler::monitor(&card, poll, &|event| reporter.send(&event), end),
            Err(fault) => reporter.send(&Event::Failed(fault)),
        },
        Job::Examine { card } => reporter.send(&examine(&card)),
        Job::AskCuda => reporter.send(&cuda::visible_devices()),
    }
    end();
    Ok(())
}

/// Not `exit`, which runs the libraries' own cleanup, and would wait for a call that hangs.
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
fn list(only: Option<u32>, reporter: &Reporter) {
    let (driver, cards) = match nvml::Driver::load() {
        Ok(Some(loaded)) => loaded,
        Ok(None) => return reporter.send(&Listing::NoLibrary),
        Err(cause) => return reporter.send(&Listing::Broken(cause)),
    };
    reporter.send(&Listing::Driver { versions: driver.versions(), cards });
    std::thread::scope(|threads| {
        for index in (0..cards).filter(|index| only.is_none_or(|only| only == *index)) {
            threads.spawn(move || reporter.send(&Listing::Card(index, driver.describe(index))));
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
