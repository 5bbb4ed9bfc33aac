//! The private folder in which an instance keeps its state for `shutdown.keep_workers`.
//!
//! The instance locks its folder, so that a second instance with the same config gets another.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::process::geteuid;

const MOST_TWINS: usize = 64;

pub struct StateFolder {
    pub path: PathBuf,
    lock: File,
}

fn parent() -> PathBuf {
    let named = ["RUNTIME_DIRECTORY", "XDG_RUNTIME_DIR"].into_iter().filter_map(std::env::var_os);
    let runtime = named.map(PathBuf::from).find(|folder| folder.is_absolute());
    runtime.unwrap_or_else(std::env::temp_dir).join(format!("gpulb-state-{}", geteuid().as_raw()))
}

/// The folders that an instance with this identity may use.
fn candidates(identity: u64) -> impl Iterator<Item = PathBuf> {
    let parent = parent();
    (0..MOST_TWINS).map(move |twin| parent.join(format!("{identity:016x}-{twin}")))
}

fn make(path: &Path) -> anyhow::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let found = path.symlink_metadata()?;
    ensure!(
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0,
        "it is a link or another user's, or other users may enter it"
    );
    Ok(())
}

impl StateFolder {
    pub fn exists(identity: u64) -> bool {
        parent().exists() && candidates(identity).any(|path| path.exists())
    }

    /// Prefers a folder that a dead instance has left.
    pub fn lock(identity: u64) -> anyhow::Result<Self> {
        let lock_one = || {
            make(&parent())?;
            let (left, new): (Vec<_>, Vec<_>) = candidates(identity).partition(|path| path.exists());
            for path in left.into_iter().chain(new) {
                make(&path)?;
                let lock = File::open(&path)?;
                if lock.try_lock().is_ok() {
                    return Ok(Self { path, lock });
                }
            }
            anyhow::bail!("{MOST_TWINS} instances with this config run already")
        };
        lock_one().with_context(|| {
            format!(
                "shutdown.keep_workers needs a private folder; set XDG_RUNTIME_DIR to one, since gpulb cannot use {}",
                parent().display()
            )
        })
    }

    /// Takes the folder of the process before an upgrade. The lock lasts while either process has it open.
    pub fn inherit(path: PathBuf, lock: OwnedFd) -> Self {
        Self { path, lock: lock.into() }
    }

    pub fn is_for(&self, identity: u64) -> bool {
        candidates(identity).any(|path| path == self.path)
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.path.join(name))
    }

    /// Replaces the file at once. It need not reach the disk, since no worker outlives the host.
    pub fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        super::replace_file(&self.path.join(name), bytes)
    }

    pub fn remove(&self) {
        // Rename it first, so that a write on another thread cannot add a file meanwhile.
        let old = self.path.with_extension(std::process::id().to_string());
        // Ignore an error: a state whose workers are gone is never used.
        let _ = fs::rename(&self.path, &old).and_then(|()| fs::remove_dir_all(old));
    }
}

impl AsFd for StateFolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }
}
