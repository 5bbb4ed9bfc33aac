//! Reads and writes the file in which the pool remembers the models' sizes.

use std::io;
use std::path::{Path, PathBuf};

use crate::lifecycle::pool::Sizes;

/// `None` for a user with no home folder.
pub fn path() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("gpulb/sizes.json"))
}

/// A file that does not exist has no sizes. The error says why a file cannot be used.
pub fn read() -> Result<Sizes, String> {
    let Some(path) = path() else { return Ok(Sizes::default()) };
    match std::fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Sizes::default()),
        bytes => bytes.map_err(|error| error.to_string()).and_then(|bytes| Sizes::decode(&bytes)),
    }
    .map_err(|cause| format!("cannot use {}, so the pool measures its models again: {cause}", path.display()))
}

/// Keeps the entries that another gpulb of the same user has written.
pub fn add(news: &Sizes) -> Result<(), String> {
    let advice = "so sizes are measured again after a restart; set XDG_STATE_HOME to a folder that gpulb may write";
    let path = path().ok_or_else(|| format!("this user has no home folder, {advice}"))?;
    merge_into(&path, news).map_err(|error| format!("cannot write {} ({error}), {advice}", path.display()))
}

/// Replaces a damaged file, but not one that cannot be read, or that a later release has written.
fn merge_into(path: &Path, news: &Sizes) -> io::Result<()> {
    let mut sizes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Sizes::default(),
        Ok(bytes) if Sizes::is_of_a_later_release(&bytes) => return Err(io::Error::other("a later gpulb owns it")),
        bytes => Sizes::decode(&bytes?).unwrap_or_default(),
    };
    sizes.merge(news);
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    super::replace_file(path, sizes.encode().as_bytes())
}
