//! A scratch folder and a set of stand-in GPUs.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_gpulb");

/// NVML's error codes, as facts.
pub const NOT_SUPPORTED: i64 = -3;
pub const NO_PERMISSION: i64 = -4;
pub const DRIVER_NOT_LOADED: i64 = -9;
pub const GPU_IS_LOST: i64 = -15;
pub const UNKNOWN_ERROR: i64 = -999;

pub static LIBRARY_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-ins");
    std::fs::create_dir_all(&folder).unwrap();
    let built = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_ins/build")).arg(&folder).status();
    assert!(built.unwrap().success(), "the tests need a C compiler named cc");
    folder
});

pub struct Host {
    folder: TempDir,
    env: Vec<(String, String)>,
}

pub struct Finished {
    pub code: i32,
    /// Standard output, then standard error.
    pub text: String,
}

impl Host {
    pub fn with_gpus(count: i64) -> Self {
        let host = Self::bare().env("LD_LIBRARY_PATH", LIBRARY_FOLDER.to_str().unwrap());
        host.set("count", count);
        host
    }

    /// `None` on a machine with a real driver, where its absence cannot be staged.
    pub fn without_nvml() -> Option<Self> {
        let is_absent =
            nvml_wrapper::Nvml::init().is_err_and(|e| matches!(e, nvml_wrapper::error::NvmlError::LibloadingError(_)));
        can_run("a host with no NVML library", is_absent).then(Self::bare)
    }

    /// A file that cannot be loaded also hides a real library.
    pub fn without_cuda(self) -> Self {
        self.write("libcuda.so.1", "");
        let path = format!("{}:{}", self.path("").display(), LIBRARY_FOLDER.display());
        self.env("LD_LIBRARY_PATH", &path)
    }

    /// Runs a shell script as root of new namespaces. `None` where the machine does not allow those.
    pub fn isolated(&self, namespaces: &[&str], script: &str) -> Option<Command> {
        let unshare = || {
            let mut command = Command::new("unshare");
            command.args(["--user", "--map-root-user"]).args(namespaces);
            command
        };
        let is_allowed = unshare().arg("true").status().is_ok_and(|status| status.success());
        let (plain, mut command) = (self.command(&[]), unshare());
        command.args(["sh", "-ec", script, BINARY]).current_dir(self.path(""));
        command.env_clear().envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        can_run("user namespaces", is_allowed).then_some(command)
    }

    /// Whether no process has the card open through NVML, as a reset needs.
    pub fn can_be_reset(&self, card: u32) -> bool {
        std::fs::File::open(self.path(&format!("{card}.open"))).unwrap().try_lock().is_ok()
    }

    fn bare() -> Self {
        Self { folder: TempDir::new().unwrap(), env: Vec::new() }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.set_env(name, value);
        self
    }

    pub fn set_env(&mut self, name: &str, value: &str) {
        self.env.push((name.to_owned(), value.to_owned()));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Sets one of the facts that `tests/stand_ins` reads.
    pub fn set(&self, fact: &str, value: i64) {
        self.write(fact, &value.to_string());
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path("draft"), text).unwrap();
        std::fs::rename(self.path("draft"), self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_of(Path::new(BINARY), arguments)
    }

    pub fn command_of(&self, binary: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary);
        command.args(arguments).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("FAKE_GPUS", self.folder.path());
        command.envs(self.env.iter().cloned());
        command
    }

    /// The live processes that gpulb has started on this host, directly or not, and gpulb's own.
    pub fn processes(&self) -> Vec<u64> {
        let is_here =
            |pid: &u64| std::fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|it| it == self.folder.path());
        all_pids().filter(is_here).collect()
    }

    pub fn finish(&self, arguments: &[&str]) -> Finished {
        Finished::of(self.command(arguments))
    }
}

impl Finished {
    pub fn of(mut command: Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        }
    }

    #[track_caller]
    pub fn expect(self, code: i32, phrases: &[&str]) -> String {
        assert!(
            self.code == code && phrases.iter().all(|p| self.text.contains(p)),
            "exit {}: {}",
            self.code,
            self.text
        );
        self.text
    }
}

/// Says so if not. It writes past the test runner, which hides what a passing test prints.
fn can_run(need: &str, is_met: bool) -> bool {
    if !is_met {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "SKIPPED, all or in part: {test} needs {need}");
    }
    is_met
}

pub fn uuid(card: u32) -> String {
    format!("GPU-c0ffee{card}0-1111-2222-3333-444444444444")
}

fn all_pids() -> impl Iterator<Item = u64> {
    std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// Zombies too.
pub fn children(parent: u64) -> Vec<u64> {
    let status = |pid: &u64| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    all_pids().filter(|pid| status(pid).contains(&format!("PPid:\t{parent}\n"))).collect()
}

pub fn is_alive(pid: u64) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn signal(pid: u64, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
    // The threads stop one by one, and a thread that still runs could answer the test's next request.
    let runs = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| !stat.contains(") T "))
    };
    while signal == rustix::process::Signal::STOP
        && std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().any(runs)
    {
        std::thread::yield_now();
    }
}
