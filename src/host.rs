//! Access to this machine: its GPUs through NVML and CUDA, its processes, and gpulb's own threads.

pub mod gpu;
pub mod processes;
pub mod remembered_sizes;
pub mod runtime;
