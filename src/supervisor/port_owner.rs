//! Finds out whether a worker's own processes listen on its port.

use rustix::process::Pid;

use crate::host::processes;

/// These programs ask a daemon to run the server, so no descendant of the command owns the server's socket.
const LAUNCHERS: [&str; 10] =
    ["docker", "docker-compose", "podman", "podman-remote", "nerdctl", "ctr", "systemd-run", "srun", "ssh", "kubectl"];

pub(super) fn is_a_launcher(process: &processes::Entry) -> bool {
    LAUNCHERS.contains(&process.name.as_str())
}

/// Returns true only if it is certain that a process outside `keeper`'s descendants listens on `port`. Blocking.
pub(super) fn has_a_foreign_listener(port: u16, keeper: Pid) -> bool {
    let (mut listeners, descendants) = (processes::listeners(port), processes::descendants(keeper));
    for member in &descendants {
        match processes::open_files(member.pid) {
            Ok(files) => listeners.retain(|listener| files.iter().all(|(_, target)| target != listener)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            // This descendant runs as another user, so we cannot see its sockets. It may be the listener.
            Err(_) => return false,
        }
    }
    let may_have_delegated = descendants.iter().any(is_a_launcher);
    !listeners.is_empty() && !descendants.is_empty() && !may_have_delegated
}
