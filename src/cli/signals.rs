//! Receives the signals that an instance acts on: from the system, or through gpulb's first process.

use std::future::pending;
use std::io;
use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::signal::unix::{self, SignalKind};

/// `pkill -INT gpulb` reaches the server twice within this time: directly, and through the first process.
const SAME_INTERRUPT: Duration = Duration::from_millis(500);

/// The first process sends these numbers, each as one byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Hangup = 1,
    Interrupt = 2,
    /// The first process is gone.
    Kill = 9,
    Terminate = 15,
}

pub struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hangup: unix::Signal,
    /// `Some` after an upgrade.
    pub forwarded: Option<UnixStream>,
    /// When the last SIGINT came, and whether it was forwarded.
    last_interrupt: Option<(Instant, bool)>,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        let [terminate, interrupt, hangup] =
            [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(unix::signal);
        Ok(Self {
            terminate: terminate?,
            interrupt: interrupt?,
            hangup: hangup?,
            forwarded: None,
            last_interrupt: None,
        })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Signal {
        loop {
            let (signal, is_forwarded) = tokio::select! {
                _ = self.terminate.recv() => (Signal::Terminate, false),
                _ = self.interrupt.recv() => (Signal::Interrupt, false),
                _ = self.hangup.recv() => (Signal::Hangup, false),
                signal = read(self.forwarded.as_mut()) => (signal, true),
            };
            let is_its_twin = |(time, was_forwarded): (Instant, bool)| {
                was_forwarded != is_forwarded && time.elapsed() < SAME_INTERRUPT
            };
            if signal != Signal::Interrupt
                || !self.last_interrupt.replace((Instant::now(), is_forwarded)).is_some_and(is_its_twin)
            {
                return signal;
            }
        }
    }
}

async fn read(link: Option<&mut UnixStream>) -> Signal {
    let Some(link) = link else { return pending().await };
    let number = link.read_u8().await.ok();
    let mut known = [Signal::Hangup, Signal::Interrupt, Signal::Terminate].into_iter();
    known.find(|signal| Some(*signal as u8) == number).unwrap_or(Signal::Kill)
}
