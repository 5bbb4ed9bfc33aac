//! Checks the resource limits that this process has inherited, and that its workers would inherit.

use std::path::Path;

use bytesize::ByteSize;

use super::Subject;
use super::findings::{Check, Finding};
use crate::host::gpu::cores;
use crate::net::server::ListenerSettings;

const CPU: Check = Check::new("cpu");
const CGROUP: Check = Check::new("cgroup");
const DESCRIPTORS: Check = Check::new("descriptors");
pub(super) const SHARED_MEMORY: Check = Check::new("shm");
/// Docker's default is 64 MiB, which one batch of a PyTorch server can fill.
const LEAST_SHARED_MEMORY: ByteSize = ByteSize::gib(1);
const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub(super) fn check(subject: &Subject) -> Vec<Finding> {
    vec![check_cpu(subject), check_cgroup(), check_descriptors(subject), check_shared_memory()]
}

fn check_cpu(subject: &Subject) -> Finding {
    // This counts the cgroup's quota too.
    let available = std::thread::available_parallelism().map_or(1, usize::from);
    let text = format!("{available} cores' worth of CPU, on cores {}", cores::describe(&cores::allowed()));
    match subject.host.inventory.usable().filter(|device| !device.simulated).count() {
        gpus if gpus > available => CPU.warn(
            format!("{text}; that is under one for each of {gpus} GPUs"),
            "give this job or container a core for each GPU, or more",
        ),
        _ => CPU.ok(text),
    }
}

fn check_cgroup() -> Finding {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let groups = read(Path::new("/proc/self/cgroup"));
    let Some(own) = groups.strip_prefix("0::/").map(|path| Path::new(CGROUP_ROOT).join(path.trim_end())) else {
        return CGROUP.skip("gpulb reads only the limits of cgroup v2");
    };
    // The limits of ancestor cgroups apply too.
    let numbers = |file: &str| -> Vec<u64> {
        let folders = own.ancestors().take_while(|folder| folder.starts_with(CGROUP_ROOT));
        folders.filter_map(|folder| read(&folder.join(file)).trim().parse().ok()).collect()
    };
    let memory = numbers("memory.max").into_iter().min().map(|bytes| ByteSize(bytes).to_string());
    let tasks = numbers("pids.max").into_iter().min().map(|count| count.to_string());
    let [memory, tasks] = [memory, tasks].map(|limit| limit.unwrap_or_else(|| "none".to_owned()));
    let text = format!("memory limit: {memory}, task limit: {tasks}");
    if numbers("memory.oom.group").contains(&1) {
        let fix = "under Kubernetes, set the kubelet's singleProcessOOMKill; under systemd, OOMPolicy=continue";
        return CGROUP.warn(format!("{text}; one worker that runs out of memory ends gpulb and all the others"), fix);
    }
    CGROUP.ok(text)
}

fn check_descriptors(subject: &Subject) -> Finding {
    let wanted = subject.config.limits.connections;
    match ListenerSettings::capacity(wanted) {
        (descriptors, room) if room < wanted => DESCRIPTORS.warn(
            format!("the limit of {descriptors} cuts limits.connections from {wanted} to {room}"),
            "raise `ulimit -Hn`, the unit's LimitNOFILE or Docker's --ulimit nofile; or lower limits.connections",
        ),
        (descriptors, _) => DESCRIPTORS.ok(format!("{descriptors}, enough for {wanted} connections")),
    }
}

fn check_shared_memory() -> Finding {
    const FIX: &str = "use Docker's --shm-size or --ipc=host, or in Kubernetes an emptyDir with `medium: Memory`";
    match rustix::fs::statvfs("/dev/shm").map(|it| [it.f_bavail, it.f_blocks].map(|n| ByteSize(n * it.f_frsize))) {
        // A tmpfs with no limit reports no blocks.
        Ok([_, ByteSize(0)]) => SHARED_MEMORY.ok("/dev/shm has no limit"),
        Ok([free, total]) if free >= LEAST_SHARED_MEMORY => {
            SHARED_MEMORY.ok(format!("/dev/shm has {free} of {total} free"))
        }
        Ok([free, total]) => SHARED_MEMORY
            .warn(format!("/dev/shm has only {free} of {total} free; PyTorch, NCCL and Triton need it"), FIX),
        Err(error) => SHARED_MEMORY.warn(format!("cannot read /dev/shm: {error}"), FIX),
    }
}
