//! Spawns gpulb's own binary as a child, and distinguishes such children from the orphans that gpulb adopts.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use parking_lot::Mutex;
use rustix::process::Pid;

static OWN: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// The process counts as gpulb's own until this is dropped. Dropping it does not end the process.
pub struct OwnChild(pub Pid);

impl OwnChild {
    pub fn spawn(subcommand: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<Self> {
        // If an upgrade has replaced the binary, only `/proc/self/exe` still refers to the running version.
        let binary = std::env::current_exe().ok().filter(|path| path.exists());
        Self::spawn_from(&binary.unwrap_or_else(|| "/proc/self/exe".into()), subcommand, configure)
    }

    pub fn spawn_from(
        binary: &Path,
        subcommand: &str,
        configure: impl FnOnce(&mut Command) -> &mut Command,
    ) -> io::Result<Self> {
        let mut command = Command::new(binary);
        // Use a new process group: Ctrl-C goes to the terminal's group, and must reach only gpulb.
        configure(command.arg(subcommand).process_group(0));
        // Lock before the spawn, so that no other thread mistakes the new process for an orphan.
        let mut own = OWN.lock();
        let pid = Pid::from_child(&command.spawn()?);
        own.insert(pid.as_raw_pid());
        Ok(Self(pid))
    }
}

impl Drop for OwnChild {
    fn drop(&mut self) {
        OWN.lock().remove(&self.0.as_raw_pid());
    }
}

pub fn is_own_child(pid: Pid) -> bool {
    OWN.lock().contains(&pid.as_raw_pid())
}
