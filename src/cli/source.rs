//! Loads a config from a file or from flags, reads the files that it names, and plans its workers on this host.

mod files;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tokio_rustls::TlsAcceptor;

pub use files::Files;

use crate::config::{Config, ConfigError, Document, Flags, Placed, check_minimums, warnings_about_room};
use crate::device::Inventory;
use crate::fleet::LoadedConfig;
use crate::net::client;
use crate::net::server::tls::{self, Pem};

/// Finding the line of a warning means reading the file again.
const MOST_WARNINGS: usize = 32;

pub struct Source {
    pub config: Config,
    tls: Option<TlsAcceptor>,
    /// `None` if the config came from flags.
    document: Option<Document>,
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// The host lacks the GPUs that the config asks for. The fault may be in the host or in the config.
    #[error("{0}")]
    Gpus(String),
    #[error("{0}")]
    Config(String),
}

pub fn environment(name: &str) -> Option<String> {
    // A service often has no HOME, but its user has a home folder.
    let value = if name == "HOME" { std::env::home_dir().map(Into::into) } else { std::env::var_os(name) };
    value.map(|value| value.to_string_lossy().into_owned())
}

impl Source {
    /// Records in `files` every file that it tries to read, even if loading fails.
    pub fn from_file(path: &Path, files: &mut Files) -> Result<Self, String> {
        let name = path.display().to_string();
        let bytes = files.read(path).map_err(|error| {
            let hint = match error.kind() {
                ErrorKind::NotFound => "; name a file with -c, or do without one: gpulb run -- COMMAND --port {port}",
                _ => "",
            };
            format!("cannot read {name}: {error}{hint}")
        })?;
        let document = Document::decode(&name, &bytes)?;
        // Do not resolve symlinks: a ConfigMap's file is a link into a folder that each update deletes.
        let path = std::path::absolute(path).map_err(|error| format!("cannot find the folder of {name}: {error}"))?;
        let config = Config::from_document(&document, path.parent().unwrap_or(Path::new("/")), &environment);
        let config = config.map_err(|error| document.explain(&error))?;
        let mut source = Self { config, tls: None, document: Some(document) };
        source.tls = source.read_tls(files).map_err(|error| source.explain(&error))?;
        source.read_authorities(files).map_err(|error| source.explain(&error))?;
        Ok(source)
    }

    pub fn from_flags(flags: &Flags, folder: &Path) -> Result<Self, String> {
        let config = flags.to_config(folder, &environment).map_err(|error| Flags::explain(&error))?;
        Ok(Self { config, tls: None, document: None })
    }

    pub fn plan(self, inventory: &Inventory) -> Result<LoadedConfig, PlanError> {
        for upstream in &self.config.upstreams {
            if let Some(workers) = upstream.workers.supervised()
                && !workers.workdir.value.is_dir()
            {
                let folder = workers.workdir.value.display();
                let message =
                    format!("there is no folder {folder}; a relative path starts at the config file's folder");
                return Err(PlanError::Config(self.explain(&workers.workdir.place.error(message))));
            }
        }
        let plans = self.config.plan(inventory).map_err(|error| PlanError::Gpus(self.explain(&error)))?;
        check_minimums(&plans, inventory).map_err(|error| PlanError::Gpus(self.explain(&error)))?;
        self.config.check_worker_ports(&plans).map_err(|error| PlanError::Config(self.explain(&error)))?;
        let mut warnings = self.warnings();
        warnings.extend(warnings_about_room(&plans).take(MOST_WARNINGS).map(|warning| self.explain(&warning)));
        Ok(LoadedConfig { warnings, config: self.config, plans, tls: self.tls })
    }

    /// What is valid, but probably not what the operator means.
    pub fn warnings(&self) -> Vec<String> {
        let unused_sizes = self.config.warnings_about_sizes();
        let all = self.config.upstreams.iter().flat_map(|upstream| &upstream.warnings);
        let all = self.config.api_keys.iter().filter_map(|key| key.warning.as_ref()).chain(all);
        all.chain(&unused_sizes).take(MOST_WARNINGS).map(|warning| self.explain(warning)).collect()
    }

    fn read_tls<'a>(&'a self, files: &mut Files) -> Result<Option<TlsAcceptor>, ConfigError> {
        let Some(config) = &self.config.tls else { return Ok(None) };
        let mut read = |Placed { value: path, place }: &'a Placed<PathBuf>| match files.read(path) {
            Ok(bytes) => Ok(Pem { bytes, place }),
            Err(error) => Err(place.error(format!("cannot read {}: {error}", path.display()))),
        };
        let (cert, key, client_ca) = (read(&config.cert), read(&config.key), config.client_ca.as_ref().map(read));
        tls::acceptor(&cert?, &key?, client_ca.transpose()?.as_ref()).map(Some)
    }

    fn read_authorities(&self, files: &mut Files) -> Result<(), ConfigError> {
        let servers = self.config.upstreams.iter().flat_map(|upstream| upstream.workers.servers());
        servers.filter_map(|server| server.ca.as_ref()).try_for_each(|Placed { value: path, place }| {
            client::trust(path.as_deref(), |path| files.read(path)).map(drop).map_err(|cause| place.error(cause))
        })
    }

    fn explain(&self, error: &ConfigError) -> String {
        let text = self.document.as_ref().map_or_else(|| Flags::explain(error), |document| document.explain(error));
        self.config.secrets.hide(&text).into_owned()
    }
}
