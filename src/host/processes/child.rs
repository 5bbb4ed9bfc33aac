//! Starts this binary again, and tells such children from the orphans that gpulb adopts.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use parking_lot::Mutex;
use rustix::process::Pid;

static OWN: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// The process counts as gpulb's own until this is dropped. Dropping it does not end the process.
pub struct OwnChild(pub Pid);

impl OwnChild {
    pub fn spawn(subcommand: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<Self> {
        // After an upgrade has replaced the file, only the link still leads to this version.
        let binary = std::env::current_exe().ok().filter(|path| path.exists());
        let mut command = Command::new(binary.unwrap_or_else(|| "/proc/self/exe".into()));
        // Ctrl-C goes to the terminal's process group, and must reach gpulb alone.
        configure(command.arg(subcommand).process_group(0));
        // Locked before the spawn, so that no other thread takes the new process for an orphan.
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
