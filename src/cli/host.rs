//! Finds the config file and the GPUs for a command, and distinguishes config errors from hardware errors.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::anyhow;
use humantime::format_duration;
use tokio::time::timeout;

use super::{Error, Simulate, block_on, tell};
use crate::cli::source::{PlanError, Source};
use crate::config::Config;
use crate::device::GpuName;
use crate::fleet::LoadedConfig;
use crate::host::gpu::{Host, LONGEST_DISCOVERY, NO_LIBRARY};

pub(super) const DEFAULT_CONFIG: &str = "config.yaml";
const SILENT_WAIT: Duration = Duration::from_secs(5);

pub(super) fn config_path(given: Option<PathBuf>) -> PathBuf {
    named_config(given).unwrap_or_else(|| DEFAULT_CONFIG.into())
}

pub(super) fn named_config(given: Option<PathBuf>) -> Option<PathBuf> {
    given.or_else(|| std::env::var_os("GPULB_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from))
}

pub(super) fn discover(simulate_if_missing: u32) -> Result<Option<Host>, Error> {
    block_on(async {
        let mut discovery = pin!(Host::discover(simulate_if_missing, LONGEST_DISCOVERY));
        if let Ok(found) = timeout(SILENT_WAIT, &mut discovery).await {
            return found;
        }
        tell(
            "warning",
            &format!("NVML is slow to list the GPUs; waiting up to {}", format_duration(LONGEST_DISCOVERY)),
        );
        discovery.await
    })
}

/// `None` if the config names a GPU and there is no NVML library to find it with.
pub(super) fn host_for(config: &Config, flag: &Simulate) -> Result<Option<Host>, Error> {
    let host = discover(flag.simulate.unwrap_or(config.nvml.simulate_if_missing))?;
    if !config.names_a_gpu() {
        return Ok(Some(host.and_then(|host| visible(host, &[]).ok()).unwrap_or_default()));
    }
    let Some(host) = host else { return Ok(None) };
    let no_gpu = |host: &Host| hardware_trouble(host, "there is no GPU that works");
    if !host.has_a_working_gpu() {
        return Err(no_gpu(&host));
    }
    let host = visible(host, &config.named_gpus())?;
    if host.has_a_working_gpu() { Ok(Some(host)) } else { Err(no_gpu(&host)) }
}

/// Restricts the host to the GPUs that an inherited `CUDA_VISIBLE_DEVICES` allows.
pub(super) fn visible(mut host: Host, named: &[GpuName]) -> Result<Host, Error> {
    host.keep_to_visible_devices(named).map_err(|cause| missing_gpu(&host, cause))?;
    Ok(host)
}

pub(super) fn plan(source: Source, host: &Host) -> Result<LoadedConfig, Error> {
    source.plan(&host.inventory).map_err(|error| match error {
        PlanError::Gpus(cause) => missing_gpu(host, cause),
        PlanError::Config(cause) => Error::Usage(cause),
    })
}

/// If a card is unavailable, this is not a usage error: the card may come back, so a service manager should retry.
fn missing_gpu(host: &Host, cause: String) -> Error {
    if host.faults.is_empty() && host.uncounted.is_empty() {
        Error::Usage(cause)
    } else {
        hardware_trouble(host, &cause)
    }
}

fn hardware_trouble(host: &Host, cause: &str) -> Error {
    let faults: String =
        host.describe_faults().chain(host.describe_uncounted()).map(|fault| format!("\n{fault}")).collect();
    Error::Failed(anyhow!("{cause}{faults}\n`gpulb doctor` checks this host"))
}

pub(super) fn no_library() -> Error {
    Error::Failed(anyhow!(
        "{NO_LIBRARY}. Install the NVIDIA driver, or start the container with --gpus; \
         to try gpulb without a GPU, add --simulate 4"
    ))
}
