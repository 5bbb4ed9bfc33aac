//! The terms on which a port takes connections.

use std::sync::Once;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_rustls::TlsAcceptor;

use crate::config::Limits;

const MOST_SURPLUS: u64 = 256;
/// Only a running request needs a connection to its worker, and no host's GPUs run this many.
const MOST_SET_ASIDE: u64 = 8192;

#[derive(Clone, Default)]
pub struct ListenerSettings {
    /// `connections` is cut to what the limit on descriptors allows.
    pub limits: Limits,
    pub tls: Option<TlsAcceptor>,
    /// How many connections beyond the limit are told so. Any more are just closed.
    pub(super) surplus: usize,
}

impl ListenerSettings {
    /// Raises the limit on descriptors, and leaves a good part of them for connections to workers.
    pub fn new(mut limits: Limits, tls: Option<TlsAcceptor>) -> Self {
        let (wanted, _) = Self::capacity(limits.connections);
        // If this is refused, the cap below follows the old limit.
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

    /// The limit on descriptors that gpulb would set for this many connections, and how many that allows.
    pub fn capacity(connections: usize) -> (u64, usize) {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        // No further than needed: workers inherit it, and some close every possible descriptor one by one.
        let descriptors = maximum.unwrap_or(u64::MAX).min(connections as u64 * 3).max(current.unwrap_or(u64::MAX));
        (descriptors, room_within(descriptors))
    }
}

fn room_within(descriptors: u64) -> usize {
    let set_aside = (descriptors - descriptors / 5 * 2).min(MOST_SET_ASIDE);
    usize::try_from(descriptors - set_aside).unwrap_or(usize::MAX).max(1)
}
