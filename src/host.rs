//! Access to this machine: its GPUs through NVML and CUDA, its processes, and gpulb's own threads.

pub mod gpu;
pub mod processes;
pub mod remembered_sizes;
pub mod runtime;
pub mod state_folder;

/// A number that other users cannot guess.
pub fn random_number() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(())
}

/// A reader sees the old bytes or the new ones, and never a part.
fn replace_file(path: &std::path::Path, bytes: &[u8]) -> std::io::Result<()> {
    use std::io::Write;
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    draft.write_all(bytes)?;
    Ok(draft.persist(path).map(drop)?)
}
