//! Wire formats that gpulb reads or writes itself.

pub mod grpc;
pub mod health;
