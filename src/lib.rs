//! gpulb: one endpoint in front of one supervised model server per GPU.
//!
//! This library exists for the binary and its tests. It is no public API, and any release may
//! change it. `docs/architecture.md` is the map.

#[cfg(not(target_os = "linux"))]
compile_error!("gpulb runs on Linux (WSL 2 included): it needs Linux's process supervision and NVML");

mod admin;
pub mod cli;
pub mod config;
pub mod device;
mod fleet;
pub mod health;
mod host;
mod lifecycle;
mod net;
mod protocol;
mod proxy;
pub mod schedule;
pub mod simulation;
mod supervisor;
mod telemetry;
