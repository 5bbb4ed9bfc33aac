//! Defines the messages of `grpc.health.v1`.

pub const CHECK_PATH: &str = "/grpc.health.v1.Health/Check";
pub const WATCH_PATH: &str = "/grpc.health.v1.Health/Watch";

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;

#[derive(prost::Message)]
pub struct HealthRequest {
    /// Empty for the whole server.
    #[prost(string, tag = "1")]
    pub service: String,
}

#[derive(prost::Message)]
pub struct HealthResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

impl HealthResponse {
    pub fn new(serving: bool) -> Self {
        Self { status: if serving { SERVING } else { NOT_SERVING } }
    }

    pub fn is_serving(&self) -> bool {
        self.status == SERVING
    }
}
