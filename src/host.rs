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
