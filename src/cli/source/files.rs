//! Reads files and records their metadata, so that a later change can be detected.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::config::MAX_FILE_BYTES;

/// Metadata of the file that a path resolves to now. It detects a swapped symlink, which a file watch would miss.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    identity: (u64, u64),
    length: u64,
    changed: (i64, i64),
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    Some(Stamp { identity: (file.dev(), file.ino()), length: file.len(), changed: (file.ctime(), file.ctime_nsec()) })
}

#[derive(Default)]
pub struct Files {
    pub paths: Vec<PathBuf>,
    /// Each file's stamp from just before it was read.
    pub stamps: Vec<Option<Stamp>>,
}

impl Files {
    /// Reads at most one byte more than the limit, which is enough to show that a file is too big.
    pub(super) fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        self.paths.push(path.to_owned());
        self.stamps.push(stamp(path));
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn stamps_now(&self) -> Vec<Option<Stamp>> {
        self.paths.iter().map(|path| stamp(path)).collect()
    }
}
