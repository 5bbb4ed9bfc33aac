//! Checks each card: its readings, its events, its modes, and the foreign jobs on it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use bytesize::ByteSize;
use futures_util::future::join_all;
use rustix::process::Pid;
use tokio::time::{Instant, timeout_at};

use super::Subject;
use super::driver::{GPU, reset_advice};
use super::findings::{Check, Finding};
use crate::config::{CpuAffinity, UpstreamPlan};
use crate::device::Device;
use crate::host::gpu::{ComputeMode, Examination, OPENED_ALL, Readings, Recovery, cores};
use crate::host::processes;
use crate::supervisor::keeper;

const READINGS: Check = Check::new("readings");
const EVENTS: Check = Check::new("events");
const RESET: Check = Check::new("reset");
const MIG: Check = Check::new("mig");
const MPS: Check = Check::new("mps");
const MODE: Check = Check::new("mode");
const PERSISTENCE: Check = Check::new("persistence");
const JOBS: Check = Check::new("jobs");
const CORES: Check = Check::new("cores");
/// An idle card shows some memory in use, such as the driver's own.
const IDLE_MEMORY_SHARE: f64 = 0.1;
const MOST_JOBS_SHOWN: usize = 8;

pub(super) async fn check(subject: &Subject, deadline: Instant) -> Vec<Finding> {
    let real = || subject.host.inventory.usable().filter(|device| !device.simulated && device.is_identified());
    let cards: BTreeSet<_> = real().map(|device| device.id.card).collect();
    if cards.is_empty() {
        return vec![READINGS.skip("there is no real GPU to read")];
    }
    let mps = mps_folder();
    let workers = processes::trees(|entry| entry.name.as_bytes() == keeper::NAME.to_bytes());
    let workers: Vec<_> = workers.iter().map(|entry| entry.pid).collect();
    let examine = async |card: &u32| match timeout_at(deadline, subject.host.examine(*card)).await {
        Ok(Ok(seen)) => {
            let devices: Vec<_> = subject.host.inventory.of_card(*card).cloned().collect();
            let readings = devices.iter().zip(&seen.devices).filter(|(device, _)| real().any(|it| it == *device));
            let readings = readings.map(|(device, readings)| check_readings(device, readings, seen.has_unknown_error));
            let of_card = [
                check_events(&seen),
                check_reset(&seen, *card),
                check_mig(&devices),
                check_mode(subject, &seen, *card, mps.is_some()),
                check_persistence(&seen),
                check_jobs(&seen, &workers),
            ];
            readings.chain(of_card.map(|finding| finding.on_card(*card))).collect()
        }
        Ok(Err(fault)) => vec![READINGS.fail(fault.to_string(), reset_advice(*card)).on_card(*card)],
        Err(_) => {
            let fix = format!("if `nvidia-smi` is only slow, start nvidia-persistenced; else {}", reset_advice(*card));
            vec![READINGS.fail("NVML hangs, or is very slow", fix).on_card(*card)]
        }
    };
    let examined = join_all(cards.iter().map(examine)).await.into_iter().flatten();
    real().map(describe).chain(examined).chain([check_mps(mps.as_ref())]).chain(check_cores(subject)).collect()
}

fn describe(device: &Device) -> Finding {
    let identity = device.identity();
    let pci = identity.pci.map(|address| format!(", at {address}")).unwrap_or_default();
    GPU.ok(format!("{}, {}{pci}", identity.name, identity.uuid)).on(std::slice::from_ref(device))
}

fn check_readings(device: &Device, readings: &Readings, has_unknown_error: bool) -> Finding {
    let memory = readings.memory_free_bytes.zip(readings.memory_total_bytes);
    let values = [
        readings.utilization.map(|percent| format!("{percent}% busy")),
        memory.map(|(free, total)| format!("{} of {} free", ByteSize(free), ByteSize(total))),
        readings.temperature_celsius.map(|degrees| format!("{degrees} °C")),
        readings.power_watts.map(|watts| format!("{watts:.0} W")),
    ];
    let missing = readings.missing().map(|name| format!("no {name} reading"));
    let text = values.into_iter().flatten().chain(missing).collect::<Vec<_>>().join(", ");
    let finding = if has_unknown_error {
        READINGS.warn(format!("{text}; NVML gives an unknown error"), "see `dmesg`; the card may have left the bus")
    } else if readings.utilization.is_none() && device.id.slice.is_none() {
        READINGS.warn(format!("{text}; gpulb cannot see other jobs' load here"), "keep other jobs off this GPU")
    } else {
        READINGS.ok(text)
    };
    finding.on(std::slice::from_ref(device))
}

fn check_events(seen: &Examination) -> Finding {
    match &seen.xids {
        Ok(true) => EVENTS.ok("Xid errors are reported"),
        Ok(false) => EVENTS.warn("NVML reports no Xid errors here", "watch `dmesg` for them, and use `gpulb drain`"),
        Err(cause) => {
            EVENTS.warn(format!("cannot register for Xid errors: {cause}"), "see `dmesg`; gpulb keeps trying")
        }
    }
}

fn check_reset(seen: &Examination, card: u32) -> Finding {
    match seen.recovery {
        Some(Recovery::Reset) => RESET.fail(
            "the driver asks for a reset, so no worker starts",
            format!("`nvidia-smi -r -i {card}`, then `gpulb undrain {card}`"),
        ),
        Some(Recovery::Reboot) => RESET.warn("the driver asks for a reboot of the host", "see `dmesg`, and reboot"),
        None if seen.opened_all => RESET.warn(OPENED_ALL, "drain all GPUs before a reset"),
        None => RESET.ok("the driver asks for none"),
    }
}

fn check_mig(devices: &[Device]) -> Finding {
    match devices.iter().filter(|device| device.id.slice.is_some()).count() {
        0 => MIG.ok("off"),
        slices => MIG.ok(format!("on; slices: {slices}, pinned by UUID; NVML has no utilization for a slice")),
    }
}

/// The MPS daemon's folder, if the daemon's control socket is there.
fn mps_folder() -> Option<PathBuf> {
    let folder = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").map_or("/tmp/nvidia-mps".into(), PathBuf::from);
    folder.join("control").exists().then_some(folder)
}

fn check_mps(folder: Option<&PathBuf>) -> Finding {
    let Some(folder) = folder else { return MPS.ok("off") };
    MPS.warn(
        format!(
            "on, at {}; the daemon may renumber the GPUs, and one worker's fault can end the others",
            folder.display()
        ),
        "set `pin_by: uuid`, and start the daemon with every GPU that gpulb uses",
    )
}

fn check_mode(subject: &Subject, seen: &Examination, card: u32, has_mps: bool) -> Finding {
    let fix = format!("`nvidia-smi -c DEFAULT -i {card}`");
    let workers = subject.plans.iter().flat_map(|plan| &plan.workers);
    let workers =
        workers.filter(|worker| worker.devices.iter().any(|it| it.id.card == card && it.id.slice.is_none())).count();
    match seen.compute_mode {
        ComputeMode::Shared => MODE.ok("several processes may share it"),
        ComputeMode::Prohibited if workers == 0 && !subject.plans.is_empty() => {
            MODE.skip("prohibited, and not in the config")
        }
        ComputeMode::Prohibited => MODE.fail("its compute mode prohibits every process", fix),
        ComputeMode::Exclusive if has_mps => MODE.ok("exclusive, as MPS wants it"),
        ComputeMode::Exclusive if workers > 1 => {
            MODE.fail(format!("exclusive mode allows one process, and the config has {workers} workers on it"), fix)
        }
        ComputeMode::Exclusive => {
            MODE.warn("exclusive mode allows one process, so no client can share CUDA memory", fix)
        }
    }
}

fn check_persistence(seen: &Examination) -> Finding {
    match seen.is_persistent {
        Some(true) => PERSISTENCE.ok("on"),
        Some(false) => {
            PERSISTENCE.warn("off, so the first use of an idle card can take seconds", "start nvidia-persistenced")
        }
        None => PERSISTENCE.skip("NVML does not say"),
    }
}

/// Reports foreign jobs. Shows only each job's program name, since a command line may contain a secret.
fn check_jobs(seen: &Examination, workers: &[Pid]) -> Finding {
    const FIX: &str =
        "leave this GPU out of `gpus`, or leave room for them. In a container, these may be gpulb's own workers";
    let pid_of = |number: u32| Pid::from_raw(number.try_into().ok()?);
    let (ours, others): (Vec<_>, Vec<_>) =
        seen.processes.iter().flatten().partition(|(pid, _)| pid_of(*pid).is_some_and(|pid| workers.contains(&pid)));
    let describe = |(pid, bytes): &(u32, Option<u64>)| {
        let name = pid_of(*pid).and_then(processes::entry).map(|entry| format!(" ({})", entry.name));
        let memory = bytes.map(|bytes| format!(" with {}", ByteSize(bytes)));
        format!("pid {pid}{}{}", name.unwrap_or_default(), memory.unwrap_or_default())
    };
    let sum = |of: fn(&Readings) -> Option<u64>| seen.devices.iter().filter_map(of).sum::<u64>();
    let (used, total) = (sum(|it| it.memory_used_bytes), sum(|it| it.memory_total_bytes));
    if !others.is_empty() {
        let shown: Vec<_> = others.iter().copied().take(MOST_JOBS_SHOWN).map(describe).collect();
        let more = if others.len() > shown.len() { ", and more" } else { "" };
        JOBS.warn(format!("other jobs run here: {}{more}", shown.join(", ")), FIX)
    } else if !ours.is_empty() {
        JOBS.ok("only a running gpulb's workers")
    } else if used as f64 > total as f64 * IDLE_MEMORY_SHARE {
        JOBS.warn(format!("jobs that NVML does not name hold {}", ByteSize(used)), FIX)
    } else if seen.processes.is_none() {
        JOBS.skip("NVML does not list processes")
    } else {
        JOBS.ok("none")
    }
}

fn check_cores(subject: &Subject) -> impl Iterator<Item = Finding> {
    let binds = |plan: &&UpstreamPlan| {
        plan.config.workers.supervised().is_some_and(|config| config.cpu_affinity == CpuAffinity::Gpu)
    };
    subject.plans.iter().filter(binds).flat_map(|plan| &plan.workers).map(|worker| {
        let finding = match cores::near(&worker.devices) {
            Ok(near) => CORES.ok(format!("cpu_affinity binds to cores {}", cores::describe(&near))),
            Err(cause) => CORES.warn(
                format!("cpu_affinity has no effect: {cause}"),
                "compare `nvidia-smi topo -m` with the cpuset, or remove the key",
            ),
        };
        finding.on(&worker.devices)
    })
}
