//! Finds the config file and the GPUs for a command.

use std::path::PathBuf;

use super::{Error, Simulate};
use crate::config::Config;
use crate::gpu::{Host, NO_LIBRARY};

pub(super) fn config_path(given: Option<PathBuf>) -> PathBuf {
    let inherited = || std::env::var_os("GPULB_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
    given.or_else(inherited).unwrap_or_else(|| "config.yaml".into())
}

/// `None` if the config names a GPU and there is no NVML library to find it with.
pub(super) fn host_for(config: &Config, flag: &Simulate) -> Result<Option<Host>, Error> {
    let host = Host::discover(flag.simulate.unwrap_or(config.nvml.simulate_if_missing))?.map(visible);
    if config.names_a_gpu() { host.transpose() } else { Ok(Some(host.and_then(Result::ok).unwrap_or_default())) }
}

/// The host as far as an inherited `CUDA_VISIBLE_DEVICES` allows.
pub(super) fn visible(mut host: Host) -> Result<Host, Error> {
    host.keep_to_visible_devices().map_err(Error::Usage)?;
    Ok(host)
}

pub(super) fn no_library() -> Error {
    Error::Failed(anyhow::anyhow!(
        "{NO_LIBRARY}. Install the NVIDIA driver, or start the container with --gpus; \
         to try gpulb without a GPU, add --simulate 4"
    ))
}
