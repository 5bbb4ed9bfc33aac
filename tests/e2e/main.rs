//! Runs the real binary against real peers, on a stand-in NVML library.

mod access;
mod commands;
mod devices;
mod edits;
mod faults;
mod grpc;
mod health;
mod http;
mod kserve;
mod limits;
mod logs;
mod metrics;
mod models;
mod operations;
mod presets;
mod routing;
mod scheduling;
mod shutdown;
mod sockets;
mod support;
mod traces;
mod views;
mod wire;
mod workers;
