//! Creates the temporary folder for `{socket}` and `{scratch}`.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::TempDir;

use crate::config::LONGEST_SOCKET_PATH;

/// Each run gets a new folder, so there are no stale files. Other users have no access.
/// Dropping this removes it, until the keeper takes that over.
pub(super) struct RunFolder(TempDir);

impl RunFolder {
    pub fn new() -> anyhow::Result<Self> {
        let make = |parent: &Path| {
            let made =
                tempfile::Builder::new().prefix("gpulb-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
            made.map(Self).with_context(|| {
                format!(
                    "cannot make a folder for {{socket}} or {{scratch}} in {}; set TMPDIR to a folder that gpulb may \
                     write to",
                    parent.display()
                )
            })
        };
        let folder = make(&std::env::temp_dir())?;
        if folder.socket().as_os_str().len() <= LONGEST_SOCKET_PATH { Ok(folder) } else { make(Path::new("/tmp")) }
    }

    pub fn leave_to_the_keeper(self) {
        let _ = self.0.keep();
    }

    pub fn socket(&self) -> PathBuf {
        self.0.path().join("worker.sock")
    }

    pub fn scratch(&self) -> PathBuf {
        self.0.path().to_owned()
    }
}
