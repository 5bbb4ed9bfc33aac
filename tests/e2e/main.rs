//! Runs the real binary against real peers, on a stand-in NVML library.

mod commands;
mod devices;
mod grpc;
mod health;
mod http;
mod routing;
mod scheduling;
mod shutdown;
mod support;
mod workers;
