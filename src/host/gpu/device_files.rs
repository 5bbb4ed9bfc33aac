//! Checks access to the driver's files in `/dev`. A container can lose that access while it runs.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

pub const REVOKED_ADVICE: &str =
    "restart the container, and give it its GPUs through CDI, which `systemctl daemon-reload` does not undo";

/// `/dev/nvidiactl`, and the `/dev/nvidiaN` of each card.
pub fn list() -> Vec<PathBuf> {
    let is_ours = |name: &str| name.strip_prefix("nvidia").is_some_and(|it| it == "ctl" || it.parse::<u32>().is_ok());
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let mut files: Vec<_> =
        entries.filter(|entry| entry.file_name().to_str().is_some_and(is_ours)).map(|entry| entry.path()).collect();
    files.sort();
    files
}

/// Checks permissions and the device cgroup. Does not open the file, which would start the card or block its reset.
pub fn may_open(file: &Path) -> io::Result<()> {
    Ok(access(file, Access::READ_OK | Access::WRITE_OK)?)
}
