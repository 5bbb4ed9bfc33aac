//! Reloads the config on request, or when the config file or a certificate has changed and is no longer changing.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use crate::cli::source::{Files, Source};
use crate::config::{Config, Reload};
use crate::fleet::operation::{self, Operation, Reporter, Request};
use crate::fleet::{LoadedConfig, Reloader};
use crate::host::gpu::Gpus;
use crate::host::processes;

const CHECK_EVERY: Duration = Duration::from_millis(250);
/// How long the files must stay unchanged. A half-written config can be valid, and would stop the workers it lacks.
const DEBOUNCE: Duration = Duration::from_secs(1);
/// Shorter, since an operator who asks for a reload has finished writing the file, or nearly.
const DEBOUNCE_WHEN_ASKED: Duration = Duration::from_millis(100);
/// The longest wait for a writer to close a file. Some programs keep a file open long after their last write.
const LONGEST_PAUSE_OF_A_WRITER: Duration = Duration::from_secs(30);

/// The file that an instance was started from.
pub struct ConfigFile {
    pub path: PathBuf,
    pub files: Files,
}

struct Watcher {
    config_file: ConfigFile,
    /// The config at startup, to detect changes to the keys that need an upgrade.
    first: Config,
    mode: Reload,
    gpus: Arc<Gpus>,
    supervisor: mpsc::Sender<Request>,
}

/// Starts the watcher on a separate thread, since a file system can hang.
pub fn start(
    config_file: Option<ConfigFile>,
    config: &Config,
    gpus: Arc<Gpus>,
    supervisor: mpsc::Sender<Request>,
) -> std::io::Result<Reloader> {
    // A pipe, as in `-c <(…)`, can be read only once.
    let Some(config_file) = config_file.filter(|config_file| config_file.path.is_file()) else {
        return Ok(Reloader::WITHOUT_A_FILE);
    };
    let (reloader, asked) = Reloader::new();
    let watcher = Watcher { config_file, first: config.clone(), mode: config.reload, gpus, supervisor };
    std::thread::Builder::new().name("reload".to_owned()).spawn(move || watcher.watch(&asked))?;
    Ok(reloader)
}

impl Watcher {
    fn watch(mut self, requests: &Receiver<Reporter>) {
        let (mut seen, mut seen_since) = (self.config_file.files.stamps.clone(), Instant::now());
        let mut asker: Option<Reporter> = None;
        loop {
            if asker.is_some() {
                std::thread::sleep(DEBOUNCE_WHEN_ASKED);
            } else {
                asker = match requests.recv_timeout(CHECK_EVERY) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    asked => asked.ok(),
                };
            }
            if self.gpus.handed_over.is_cancelled() {
                return;
            }
            let now = self.config_file.files.stamps_now();
            if now != seen {
                (seen, seen_since) = (now, Instant::now());
            }
            let (unchanged_for, has_changed) = (seen_since.elapsed(), seen != self.config_file.files.stamps);
            let is_due = match asker {
                Some(_) => unchanged_for >= DEBOUNCE_WHEN_ASKED,
                None => self.mode == Reload::Watch && has_changed && unchanged_for >= DEBOUNCE,
            };
            let may_be_unfinished = has_changed && unchanged_for < LONGEST_PAUSE_OF_A_WRITER;
            if !is_due || (may_be_unfinished && processes::any_is_being_written(&self.config_file.files.paths)) {
                continue;
            }
            let mut files = Files::default();
            let edit = self.read(&mut files);
            if files.stamps.first() != seen.first() || files.stamps_now() != files.stamps {
                continue;
            }
            self.mode = edit.as_ref().map_or(self.mode, |edit| edit.config.reload);
            (seen, self.config_file.files) = (files.stamps.clone(), files);
            let operation = Operation::Reload { edit, was_asked_for: asker.is_some() };
            let reporter = asker.take().unwrap_or_else(|| operation::reporter().0);
            if self.supervisor.blocking_send(Request { operation, reporter }).is_err() {
                return;
            }
        }
    }

    fn read(&self, files: &mut Files) -> Result<Box<LoadedConfig>, String> {
        let name = self.config_file.path.display();
        let source = Source::from_file(&self.config_file.path, files)?;
        // Refuse the whole edit: an edit that removes `api_keys` may be safe only with its new `listen`.
        let keys = source.config.keys_that_need_an_upgrade(&self.first);
        if !keys.is_empty() {
            return Err(format!(
                "{name}: a change to `{}` needs `gpulb upgrade`, which restarts no worker; run that, or undo the change to \
                 apply the rest",
                keys.join("`, `")
            ));
        }
        if source.config.names_a_gpu() && self.gpus.inventory.usable().next().is_none() {
            return Err(format!("{name}: this needs `gpulb upgrade`, since gpulb found no usable GPU when it started"));
        }
        source.plan(&self.gpus.inventory).map(Box::new).map_err(|error| error.to_string())
    }
}
