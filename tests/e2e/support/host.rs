//! A scratch folder and a set of stand-in GPUs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_gpulb");

static LIBRARY_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("nvml");
    std::fs::create_dir_all(&folder).unwrap();
    // Built under another name and moved, since some runners give each test a process.
    let draft = folder.join(std::process::id().to_string());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/support/nvml.c");
    let built = Command::new("cc").args(["-shared", "-fPIC", "-Wall", source, "-o"]).arg(&draft).status();
    assert!(built.expect("the tests need a C compiler named cc").success());
    std::fs::rename(draft, folder.join("libnvidia-ml.so.1")).unwrap();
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
        nvml_wrapper::Nvml::init()
            .is_err_and(|e| matches!(e, nvml_wrapper::error::NvmlError::LibloadingError(_)))
            .then(Self::bare)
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

    /// Sets one of the facts that `nvml.c` reads.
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
        let mut command = Command::new(BINARY);
        command.args(arguments).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("FAKE_GPUS", self.folder.path());
        command.envs(self.env.iter().cloned());
        command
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

pub fn uuid(card: u32) -> String {
    format!("GPU-c0ffee{card}0-1111-2222-3333-444444444444")
}

pub fn is_alive(pid: u64) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn signal(pid: u64, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}
