//! Parses requests in TensorFlow Serving's REST and gRPC APIs.

use super::decoded;
use super::protobuf::{Visitor, Walker, Want};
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

/// The names in a reload's `config.model_config_list`.
pub fn models_in_reload(message: &[u8]) -> Vec<String> {
    struct Names(Vec<String>);
    impl Visitor for Names {
        fn want(&mut self, path: &[u32], _: u64) -> Want {
            match path {
                [1] | [1, 1] | [1, 1, 1] => Want::Enter,
                [1, 1, 1, 1] => Want::Keep,
                _ => Want::Skip,
            }
        }

        fn kept(&mut self, _: &[u32], name: &[u8]) {
            self.0.push(String::from_utf8_lossy(name).into_owned());
        }
    }
    let mut names = Names(Vec::new());
    // Ignore a malformed message here; the worker reports the error.
    let _ = Walker::default().feed(message, &mut names);
    names.0
}

/// Returns the error of a failed reload. The server sends gRPC status OK, and puts the error in the reply message.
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
