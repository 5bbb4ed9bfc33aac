//! Gets a config from a file or from flags, and lays it over this host.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::{Error, Simulate};
use crate::config::{Config, ConfigError, Document, Flags, MAX_FILE_BYTES, UpstreamPlan, Workers};
use crate::gpu::{Host, NO_LIBRARY};

pub(super) struct Source {
    pub config: Config,
    /// `None` for the one-line form.
    document: Option<Document>,
}

fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

impl Source {
    pub fn from_file(given: Option<PathBuf>) -> Result<Self, Error> {
        let inherited = || std::env::var_os("GPULB_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = given.or_else(inherited).unwrap_or_else(|| "config.yaml".into());
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        // One byte more than the limit shows that the file is too big, without reading it all.
        File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(
            |error| {
                let hint = match error.kind() {
                    ErrorKind::NotFound => {
                        "; name a file with -c, or do without one: gpulb run -- COMMAND --port {port}"
                    }
                    _ => "",
                };
                Error::Usage(format!("cannot read {name}: {error}{hint}"))
            },
        )?;
        let document = Document::decode(&name, &bytes).map_err(Error::Usage)?;
        // Not canonical: a ConfigMap's file is a link into a folder that each update deletes.
        let path = std::path::absolute(&path)?;
        let config = Config::from_document(&document, path.parent().unwrap_or(Path::new("/")), &environment);
        let config = config.map_err(|error| Error::Usage(document.explain(&error)))?;
        Ok(Self { config, document: Some(document) })
    }

    pub fn from_flags(flags: &Flags) -> Result<Self, Error> {
        let config = flags.to_config(&std::env::current_dir()?, &environment);
        Ok(Self { config: config.map_err(|error| Error::Usage(Flags::explain(&error)))?, document: None })
    }

    /// `None` if the config names a GPU and there is no NVML library to find it with.
    pub fn host(&self, flag: &Simulate) -> Result<Option<Host>, Error> {
        let host = Host::discover(flag.simulate.unwrap_or(self.config.nvml.simulate_if_missing))?;
        if self.config.names_a_gpu() { host.map(visible).transpose() } else { Ok(Some(host.unwrap_or_default())) }
    }

    pub fn plan(&self, host: &Host) -> Result<Vec<UpstreamPlan>, Error> {
        for upstream in &self.config.upstreams {
            if let Workers::Supervised(workers) = &upstream.workers
                && !workers.workdir.value.is_dir()
            {
                let folder = workers.workdir.value.display();
                let message =
                    format!("there is no folder {folder}; a relative path starts at the config file's folder");
                return Err(self.explain(&workers.workdir.place.error(message)));
            }
        }
        self.config.plan(&host.inventory).map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &ConfigError) -> Error {
        Error::Usage(self.document.as_ref().map_or_else(|| Flags::explain(error), |document| document.explain(error)))
    }
}

/// The host as far as an inherited `CUDA_VISIBLE_DEVICES` allows.
pub(super) fn visible(mut host: Host) -> Result<Host, Error> {
    host.keep_to_visible_devices().map_err(|error| Error::Usage(error.to_string()))?;
    Ok(host)
}

pub(super) fn no_library() -> Error {
    Error::Failed(anyhow::anyhow!(
        "{NO_LIBRARY}. Install the NVIDIA driver, or start the container with --gpus; \
         to try gpulb without a GPU, add --simulate 4"
    ))
}
