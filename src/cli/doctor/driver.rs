//! Checks the driver, and which of its GPUs this process may use.

use rustix::system::uname;

use super::findings::{Check, Finding, Report};
use crate::config::Config;
use crate::device::join_ids;
use crate::host::gpu::{Fault, Host, NO_LIBRARY, device_files};

const GPULB: Check = Check::new("gpulb");
const DRIVER: Check = Check::new("driver");
const DEVICES: Check = Check::new("devices");
const MASKS: Check = Check::new("masks");
pub(super) const GPU: Check = Check::new("gpu");
const MASK_VARIABLES: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"];

pub(super) fn reset_advice(card: u32) -> String {
    format!("see `dmesg`; then `gpulb drain {card}` if gpulb runs, and `nvidia-smi -r -i {card}` or a reboot")
}

/// Reports on the driver, and returns the host that `gpulb run` would use, if there is one.
pub(super) fn check(
    discovered: anyhow::Result<Option<Host>>,
    config: Option<&Config>,
    report: &mut Report,
) -> Option<Host> {
    let (system, version) = (uname(), env!("CARGO_PKG_VERSION"));
    let [release, machine] = [system.release(), system.machine()].map(|text| text.to_string_lossy());
    report.extend([GPULB.ok(format!("version {version}, on Linux {release} ({machine})"))]);

    let (finding, mut host) = judge_driver(discovered, config);
    report.extend([finding, check_device_files(), check_masks(host.as_mut(), config)]);
    report.extend(host.iter().flat_map(|host| &host.faults).map(|(card, fault)| match fault {
        Fault::Lost(cause) => GPU.fail(format!("lost: {cause}"), reset_advice(*card)).on_card(*card),
        Fault::NoAccess(cause) => {
            let fix = "if gpulb should use it, give it to this job or container; in MIG mode, create a slice";
            GPU.warn(format!("left out: {cause}"), fix).on_card(*card)
        }
    }));
    let fix = "if gpulb should use it, see `dmesg`; this is normal in a job or a container that has only some GPUs";
    report.extend(host.iter().flat_map(Host::describe_uncounted).map(|card| GPU.warn(card, fix)));
    host.filter(|host| host.has_a_working_gpu() || needs_no_gpu(config))
}

fn needs_no_gpu(config: Option<&Config>) -> bool {
    config.is_some_and(|config| !config.names_a_gpu())
}

fn judge_driver(discovered: anyhow::Result<Option<Host>>, config: Option<&Config>) -> (Finding, Option<Host>) {
    const INSTALL: &str = "install the NVIDIA driver, or start the container with --gpus";
    let simulated = config.map_or(0, |config| config.nvml.simulate_if_missing);
    match discovered {
        Err(error) => {
            let message = format!("{error:#}");
            let fixes = [
                ("permission", "join the group that owns /dev/nvidia*, or give the container its GPUs"),
                ("not loaded", "`modprobe nvidia`, and see `dmesg` if that fails"),
                ("very slow", "if `nvidia-smi` is only slow, start nvidia-persistenced; if it hangs, reboot"),
            ];
            let fix = fixes.iter().find(|(sign, _)| message.contains(sign)).map(|(_, fix)| *fix);
            (DRIVER.fail(message, fix.unwrap_or("after a driver upgrade, reboot; else install the driver again")), None)
        }
        Ok(None) if simulated > 0 => {
            (DRIVER.warn(format!("{NO_LIBRARY}, and simulates {simulated}"), INSTALL), Some(Host::simulated(simulated)))
        }
        Ok(None) if needs_no_gpu(config) => {
            (DRIVER.skip(format!("{NO_LIBRARY}; the config names none")), Some(Host::default()))
        }
        Ok(None) => (DRIVER.fail(NO_LIBRARY, INSTALL), None),
        Ok(Some(host)) => {
            let folder = host.libraries.0.map(|folder| format!(", from {folder}")).unwrap_or_default();
            let versions = format!("{}{folder}", host.versions.as_deref().unwrap_or_default());
            let finding = if host.has_a_working_gpu() || needs_no_gpu(config) {
                DRIVER.ok(versions)
            } else {
                DRIVER
                    .fail(format!("{versions}; there is no GPU that works"), "compare `nvidia-smi -L`, and see `dmesg`")
            };
            (finding, Some(host))
        }
    }
}

fn check_device_files() -> Finding {
    let files = device_files::list();
    let closed: Vec<_> = files.iter().filter(|file| device_files::may_open(file).is_err()).collect();
    let names = closed.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(", ");
    if files.is_empty() {
        DEVICES.skip("there is no /dev/nvidia* file")
    } else if closed.is_empty() {
        DEVICES.ok(format!("this process may open all {} of the driver's files in /dev", files.len()))
    } else if closed.iter().any(|file| file.ends_with("nvidiactl")) {
        let fix = format!("join the group that owns them; in a container, {}", device_files::REVOKED_ADVICE);
        DEVICES.fail(format!("this process may not open {names}"), fix)
    } else {
        DEVICES.ok(format!("a device cgroup or the file's mode keeps this process from {names}"))
    }
}

/// Narrows the host to the inherited `CUDA_VISIBLE_DEVICES`.
fn check_masks(host: Option<&mut Host>, config: Option<&Config>) -> Finding {
    let value = |name| Some(format!("{name}={}", std::env::var_os(name)?.display()));
    let inherited: Vec<_> = MASK_VARIABLES.into_iter().filter_map(value).collect();
    let inherited = if inherited.is_empty() { "none is inherited".to_owned() } else { inherited.join(" ") };
    let Some(host) = host.filter(|host| host.has_a_working_gpu()) else { return MASKS.skip(inherited) };
    let (earlier, named) = (host.warnings.len(), config.map(Config::named_gpus).unwrap_or_default());
    match (host.keep_to_visible_devices(&named), host.warnings.get(earlier)) {
        (Err(_), _) if needs_no_gpu(config) => MASKS.skip(inherited),
        (Err(cause), _) => MASKS.fail(cause, "correct or unset CUDA_VISIBLE_DEVICES"),
        (Ok(()), Some(warning)) => MASKS.warn(warning, "export CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (Ok(()), None) => MASKS.ok(format!("{inherited}; usable GPUs: {}", join_ids(host.inventory.usable()))),
    }
}
