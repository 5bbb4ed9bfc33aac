//! Parses the command line, runs the command, and chooses the exit code.

mod app;
mod check;
mod client;
mod doctor;
mod echo_worker;
mod ending;
mod gpus;
mod host;
mod inspect;
mod listeners;
mod operate;
mod overview;
mod reload;
mod run;
mod signals;
mod source;
mod startup;
mod systemd;
mod table;
mod top;
mod upgrade;
mod usage;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};

use crate::config::{self, MAX_SIMULATED_GPUS};
use crate::host::gpu;
use crate::supervisor::keeper;
use crate::telemetry::{self, printable};

/// One endpoint in front of one supervised model server per GPU.
#[derive(Parser)]
#[command(name = "gpulb", version, after_help = "Example:\n  gpulb run -- python server.py --port {port}")]
enum Command {
    /// Start one worker per GPU and serve HTTP/1.1, HTTP/2 and gRPC in front of them
    Run(run::Arguments),
    /// Validate a config file and print the workers that it would start
    Check(check::Arguments),
    /// Check this host, and the config if there is one, and say how to fix what is wrong
    Doctor(doctor::Arguments),
    /// List the GPUs, with every name that a config or a header may use
    Gpus(Simulate),
    /// Show what each GPU and worker of a running instance is doing
    Status(inspect::Status),
    /// The same, live
    Top(client::Admin),
    /// Show requests, seconds on workers and tokens, by API key and upstream
    Usage(usage::Arguments),
    /// Print what a running instance's workers have printed
    Logs(inspect::Logs),
    /// Exit 0 if a running instance is ready, and 1 if not
    Health(client::Admin),
    /// Have a running instance read its config file again, and wait until it is in effect
    Reload(client::Admin),
    /// Restart a running instance's workers, one at a time
    Restart(operate::Restart),
    /// Hand a running instance over to the binary that is now at its path, with no worker restarted
    Upgrade(client::Admin),
    /// Start a copy of a pooled upstream, and wait until it is ready
    Load(operate::Load),
    /// Drain and stop the pool's copies above their minimum
    Unload(operate::Unload),
    /// Let a GPU's requests finish, then stop its workers and free its memory
    Drain(operate::OnGpus),
    /// Put a drained or faulted GPU back to work
    Undrain(operate::OnGpus),
    /// A small HTTP and gRPC server that answers with the GPU it is pinned to
    EchoWorker(echo_worker::Arguments),
    /// Print the config file's JSON Schema
    Schema,
    /// Print a script that gives a shell completions for gpulb
    Completions { shell: clap_complete::Shell },
    #[command(name = keeper::SUBCOMMAND, hide = true)]
    Keep,
    #[command(name = gpu::SUBCOMMAND, hide = true)]
    AskDriver,
    #[command(name = upgrade::SUBCOMMAND, hide = true)]
    TakeOver(run::Arguments),
}

#[derive(clap::Args)]
struct Simulate {
    /// Pretend to have N GPUs if there is no NVML library
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(0..=i64::from(MAX_SIMULATED_GPUS)))]
    simulate: Option<u32>,
}

enum Error {
    /// Bad arguments or config: trying again will not help.
    Usage(String),
    Failed(anyhow::Error),
}

impl Error {
    fn into_message(self) -> String {
        match self {
            Self::Usage(message) => message,
            Self::Failed(error) => format!("{error:#}"),
        }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub fn main() -> ExitCode {
    let command = Command::try_parse().unwrap_or_else(|mut error| {
        if error.kind() == ErrorKind::UnknownArgument {
            let tip =
                "a file goes after -c, and a worker's command after `--`: gpulb run -- python server.py --port {port}";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error.exit()
    });
    let outcome = match command {
        Command::Run(arguments) => return exit(run::run(arguments, None)),
        Command::TakeOver(arguments) => return exit(run::take_over(arguments)),
        Command::Check(arguments) => check::check(arguments),
        Command::Doctor(arguments) => block_on(doctor::doctor(arguments)),
        Command::Gpus(simulate) => gpus::list(&simulate),
        Command::Status(arguments) => block_on(inspect::status(&arguments)),
        Command::Top(admin) => top::run(admin),
        Command::Usage(arguments) => block_on(usage::show(&arguments)),
        Command::Logs(arguments) => block_on(inspect::logs(&arguments)),
        Command::Health(admin) => block_on(inspect::health(&admin)),
        Command::Schema => print(&format!("{:#}\n", config::schema())),
        Command::Completions { shell } => print(&completions(shell)),
        Command::Reload(admin) => block_on(operate::reload(&admin)),
        Command::Restart(arguments) => block_on(operate::restart(&arguments)),
        Command::Upgrade(admin) => block_on(operate::upgrade(&admin)),
        Command::Load(arguments) => block_on(operate::load(&arguments)),
        Command::Unload(arguments) => block_on(operate::unload(&arguments)),
        Command::Drain(arguments) => block_on(operate::on_gpus("drain", &arguments)),
        Command::Undrain(arguments) => block_on(operate::on_gpus("undrain", &arguments)),
        Command::EchoWorker(arguments) => block_on(echo_worker::serve(arguments)),
        Command::Keep => block_on(keeper::keep()),
        Command::AskDriver => gpu::driver::serve().map_err(Error::from),
    };
    exit(outcome.map(|()| 0))
}

fn exit(outcome: Result<u8, Error>) -> ExitCode {
    let error = match outcome {
        Ok(code) => return ExitCode::from(code),
        Err(error) => error,
    };
    let (code, message) = (if matches!(error, Error::Usage(_)) { 2 } else { 1 }, error.into_message());
    if telemetry::is_json() {
        tracing::error!("{message}");
        telemetry::flush();
    } else {
        tell("error", &message);
    }
    ExitCode::from(code)
}

fn completions(shell: clap_complete::Shell) -> String {
    // The generators list hidden commands too.
    let (all, mut script) = (Command::command(), Vec::new());
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("gpulb").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    // List the presets only for completions, since the config reader has a better error for a misspelt preset.
    command = command
        .mut_subcommand("run", |run| run.mut_arg("preset", |preset| preset.value_parser(config::preset_names())));
    clap_complete::generate(shell, &mut command, "gpulb", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

fn block_on<T, E: Into<Error>>(work: impl Future<Output = Result<T, E>>) -> Result<T, Error> {
    let runtime = crate::host::runtime::new()?;
    let outcome = runtime.block_on(work);
    // A name lookup in progress must not hold up the exit.
    runtime.shutdown_background();
    outcome.map_err(Into::into)
}

/// `println!` would panic under `| head`.
fn print(text: &str) -> Result<(), Error> {
    print_if_read(text).map(drop)
}

/// Prints `text`. Returns false if the reader has closed the pipe.
fn print_if_read(text: &str) -> Result<bool, Error> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}

fn tell(kind: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{kind}: {}", printable(message));
}

fn own_path() -> Result<String, Error> {
    Ok(std::env::current_exe()?.to_string_lossy().into_owned())
}
