//! `gpulb upgrade`.

mod failures;
mod processes;
mod requests;
mod state;

use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::host::{BINARY, Host};
use crate::support::instance::{ANY_PORTS, Gpulb};

/// Points the link `gpulb` in the host's folder at a binary, as a package manager does.
fn install(host: &Host, binary: &Path) {
    symlink(binary, host.path("next-gpulb")).unwrap();
    std::fs::rename(host.path("next-gpulb"), host.path("gpulb")).unwrap();
}

/// Starts gpulb from that link.
async fn installed(host: Host, config: &str) -> Gpulb {
    install(&host, Path::new(BINARY));
    host.write("config.yaml", &format!("{ANY_PORTS}{config}"));
    let gpulb = Gpulb::run_command(host.command_of(&host.path("gpulb"), &["run"]), host).await;
    gpulb.until_all_ready().await;
    gpulb
}
