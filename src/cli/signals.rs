//! Receives the signals that an instance acts on: from the system, or through gpulb's first process.

use std::future::pending;
use std::io;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::signal::unix::{self, SignalKind};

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
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        let [terminate, interrupt, hangup] =
            [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(unix::signal);
        Ok(Self { terminate: terminate?, interrupt: interrupt?, hangup: hangup?, forwarded: None })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::Terminate,
            _ = self.interrupt.recv() => Signal::Interrupt,
            _ = self.hangup.recv() => Signal::Hangup,
            signal = read(self.forwarded.as_mut()) => signal,
        }
    }
}

async fn read(link: Option<&mut UnixStream>) -> Signal {
    let Some(link) = link else { return pending().await };
    let number = link.read_u8().await.ok();
    let mut known = [Signal::Hangup, Signal::Interrupt, Signal::Terminate].into_iter();
    known.find(|signal| Some(*signal as u8) == number).unwrap_or(Signal::Kill)
}
