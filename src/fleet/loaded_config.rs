//! A config that was read and checked, and is ready for the supervisor.

use tokio_rustls::TlsAcceptor;

use crate::config::{Config, UpstreamPlan};

/// A config that has passed every check that needs no running worker.
pub struct LoadedConfig {
    pub config: Config,
    pub plans: Vec<UpstreamPlan>,
    pub tls: Option<TlsAcceptor>,
    pub warnings: Vec<String>,
}
