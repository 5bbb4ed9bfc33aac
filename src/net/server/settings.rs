//! Holds a listener's limits and TLS settings, and fits them to the file descriptor limit.

use std::sync::Once;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_rustls::TlsAcceptor;

use crate::config::Limits;

const MOST_SURPLUS: u64 = 256;
/// The most descriptors to reserve for workers. Only running requests need them, and no host runs this many at once.
const MOST_RESERVED_DESCRIPTORS: u64 = 8192;

#[derive(Clone, Default)]
pub struct ListenerSettings {
    /// `connections` is reduced to what the file descriptor limit allows.
    pub limits: Limits,
    pub tls: Option<TlsAcceptor>,
    /// How many connections over the limit get an error response. Further connections are closed at once.
    pub(super) surplus: usize,
}

impl ListenerSettings {
    /// Raises the file descriptor limit, and reserves part of it for connections to workers.
    pub fn new(mut limits: Limits, tls: Option<TlsAcceptor>) -> Self {
        let (wanted, _) = Self::capacity(limits.connections);
        // If this fails, the cap below uses the old limit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..getrlimit(Resource::Nofile) });
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = room_within(descriptors);
        if room < limits.connections {
            static WARNED: Once = Once::new();
            WARNED
                .call_once(|| tracing::warn!("limits.connections is cut to {room}, as `ulimit -Hn` is {descriptors}"));
            limits.connections = room;
        }
        Self { limits, tls, surplus: (descriptors / 20).clamp(1, MOST_SURPLUS) as usize }
    }

    pub fn without_tls(self) -> Self {
        Self { tls: None, ..self }
    }

    /// Returns the descriptor limit that gpulb would set for `connections`, and how many connections that limit allows.
    pub fn capacity(connections: usize) -> (u64, usize) {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        // Raise it no more than needed: workers inherit the limit, and some close every possible descriptor one by one.
        let descriptors = maximum.unwrap_or(u64::MAX).min(connections as u64 * 3).max(current.unwrap_or(u64::MAX));
        (descriptors, room_within(descriptors))
    }
}

fn room_within(descriptors: u64) -> usize {
    let reserved = (descriptors - descriptors / 5 * 2).min(MOST_RESERVED_DESCRIPTORS);
    usize::try_from(descriptors - reserved).unwrap_or(usize::MAX).max(1)
}
