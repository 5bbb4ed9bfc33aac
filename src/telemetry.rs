//! Sets up what gpulb reports: the log, the counters for its metrics, traces, and its workers' output.

mod format;
mod meter;
mod output_buffer;
mod queue;
pub mod tally;
pub mod traces;
pub mod usage;

use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use parking_lot::{Mutex, RwLock};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

pub use meter::{Meter, Meters, Shard};
pub use output_buffer::{OutputBuffer, Printed};
pub use queue::dropped_lines;

use self::format::Style;
use crate::config::{Config, LogFormat, SecretHistory, Secrets};

/// The `tracing` target of the lines that workers print.
pub const WORKER_OUTPUT: &str = "gpulb::worker_output";
/// The `tracing` target of the access log, which has one line per request.
pub const REQUESTS: &str = "gpulb::requests";

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
static STYLE: RwLock<Style> = RwLock::new(Style::Plain);
static SECRET_HISTORY: Mutex<SecretHistory> = Mutex::new(SecretHistory::EMPTY);
static SECRETS: RwLock<Secrets> = RwLock::new(Secrets::NONE);

pub fn start(config: &Config) -> io::Result<()> {
    queue::start()?;
    let (filter, handle) = reload::Layer::new(Targets::new());
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(format::Lines))
        .map_err(io::Error::other)?;
    FILTER.get_or_init(|| handle);
    configure(config);
    traces::start();
    Ok(())
}

pub fn configure(config: &Config) {
    // Log only gpulb's own targets: the h2 crate logs whole frames, credentials included.
    let targets = Targets::new().with_target("gpulb", config.log.level).with_target(REQUESTS, Level::INFO);
    let _ = FILTER.get().map(|filter| filter.reload(targets));
    *STYLE.write() = match config.log.format {
        LogFormat::Json => Style::Json,
        LogFormat::Text if takes_colour(&io::stderr()) => Style::Coloured,
        LogFormat::Text => Style::Plain,
    };
    hide(&config.secrets);
}

/// Adds to what [`without_secrets`] hides.
pub fn hide(secrets: &Secrets) {
    *SECRETS.write() = SECRET_HISTORY.lock().add(secrets);
}

/// Waits a short time for the last spans and log lines to be written before the process ends.
pub fn flush() {
    traces::flush();
    queue::flush();
}

pub fn is_json() -> bool {
    *STYLE.read() == Style::Json
}

pub fn takes_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Escapes control characters and bidirectional overrides, which a terminal would act on. Keeps line breaks and tabs.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' => printable.push(character),
            '\0'..' ' | '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                printable.extend(character.escape_default())
            }
            _ => printable.push(character),
        }
    }
    printable
}

/// Hides the config's secrets. Use it on any text that may quote a config, a worker or a client.
pub fn without_secrets(text: &str) -> String {
    SECRETS.read().hide(text).into_owned()
}
