//! TensorFlow Serving's REST and gRPC APIs.

use super::decoded;
use super::scan::Schema;

pub const RELOAD_PATH: &str = "/tensorflow.serving.ModelService/HandleReloadConfigRequest";

/// `/v1/models/NAME`, then perhaps a version, a label, `/metadata` or `:predict`.
pub fn model_in_path(path: &str) -> Option<String> {
    path.strip_prefix("/v1/models/")?.split(['/', ':']).next().filter(|name| !name.is_empty()).map(decoded)
}

/// Where a method's request has its `model_spec.name`.
pub fn schema_of(path: &str) -> Option<Schema> {
    match path.strip_prefix("/tensorflow.serving.")?.split_once('/')? {
        ("PredictionService", "MultiInference") => Some(Schema::NameAt(&[1, 1, 1])),
        ("PredictionService", "Predict" | "Classify" | "Regress" | "GetModelMetadata")
        | ("ModelService", "GetModelStatus") => Some(Schema::NameAt(&[1, 1])),
        _ => None,
    }
}

/// A reload that fails is answered with gRPC's OK, and the error in its message.
pub fn reload_error(reply: &[u8]) -> Option<String> {
    #[derive(prost::Message)]
    struct Reply {
        #[prost(message, optional, tag = "1")]
        status: Option<Status>,
    }
    #[derive(prost::Message)]
    struct Status {
        #[prost(int32, tag = "1")]
        error_code: i32,
        #[prost(string, tag = "2")]
        error_message: String,
    }
    let status = <Reply as prost::Message>::decode(reply).ok()?.status?;
    (status.error_code != 0).then_some(status.error_message)
}
