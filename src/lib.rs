//! gpulb: one endpoint in front of one supervised model server per GPU.
//!
//! This library exists for the binary and its tests. It is no public API, and any release may
//! change it. `docs/architecture.md` is the map.

#[cfg(not(target_os = "linux"))]
compile_error!("gpulb runs on Linux (WSL 2 included): it needs Linux's process supervision and NVML");

mod admin;
mod app;
mod budget;
pub mod cli;
pub mod config;
mod credentials;
pub mod device;
mod dispatch;
mod failure;
mod fleet;
mod gpu;
mod http2;
mod lifecycle;
mod listen;
mod processes;
mod protocol;
mod proxy;
mod reload;
mod replicas;
mod runtime;
pub mod schedule;
pub mod simulation;
mod source;
mod stall;
mod supervisor;
mod systemd;
mod telemetry;
mod upstream;
