//! Arguments and exit codes.

mod check;
mod client;
mod echo_worker;
mod gpus;
mod host;
mod operate;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use crate::config::MAX_SIMULATED_GPUS;
use crate::supervisor::keeper;

/// One endpoint in front of one supervised model server per GPU.
#[derive(Parser)]
#[command(name = "gpulb", version, after_help = "Example:\n  gpulb run -- python server.py --port {port}")]
enum Command {
    /// Start one worker per GPU and serve HTTP/1.1, HTTP/2 and gRPC in front of them
    Run(run::Arguments),
    /// Validate a config file and print the workers that it would start
    Check(check::Arguments),
    /// List the GPUs, with every name that a config or a header may use
    Gpus(Simulate),
    /// Have a running instance read its config file again, and wait until it is in effect
    Reload(client::Admin),
    /// Restart a running instance's workers, one at a time
    Restart(operate::Restart),
    /// Let a GPU's requests finish, then stop its workers and free its memory
    Drain(operate::OnGpus),
    /// Put a drained or faulted GPU back to work
    Undrain(operate::OnGpus),
    /// A small HTTP and gRPC server that answers with the GPU it is pinned to
    EchoWorker(echo_worker::Arguments),
    #[command(name = keeper::SUBCOMMAND, hide = true)]
    Keep,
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
        Command::Run(arguments) => run::run(arguments),
        Command::Check(arguments) => check::check(arguments),
        Command::Gpus(simulate) => gpus::list(&simulate),
        Command::Reload(admin) => operate::reload(&admin),
        Command::Restart(arguments) => operate::restart(&arguments),
        Command::Drain(arguments) => operate::on_gpus("drain", &arguments),
        Command::Undrain(arguments) => operate::on_gpus("undrain", &arguments),
        Command::EchoWorker(arguments) => block_on(echo_worker::serve(arguments)),
        Command::Keep => block_on(keeper::keep()),
    };
    let (code, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Error::Failed(error)) => (1, format!("{error:#}")),
        Err(Error::Usage(message)) => (2, message),
    };
    tell("error", &message);
    ExitCode::from(code)
}

fn block_on<E: Into<Error>>(work: impl Future<Output = Result<(), E>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup in progress must not hold up the exit.
    runtime.shutdown_background();
    outcome.map_err(Into::into)
}

/// `println!` would panic under `| head`.
fn print(text: &str) -> Result<(), Error> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn tell(kind: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{kind}: {message}");
}

fn own_path() -> Result<String, Error> {
    Ok(std::env::current_exe()?.to_string_lossy().into_owned())
}
