//! Answers health checks, scrapes and model lists for a pooled upstream that has no copy running.

use http::{HeaderValue, Response, StatusCode};
use serde_json::{Value, json};

use super::body::ProxyBody;
use super::exchange::Exchange;
use super::reply;
use crate::config::Api;
use crate::fleet::Upstream;
use crate::net::client::Kind;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::monitoring::{self, Check};
use crate::protocol::{grpc, openai};

pub(super) fn answer(
    check: Check,
    upstream: &Upstream,
    exchange: &mut Exchange,
) -> Result<Response<ProxyBody>, Failure> {
    let (config, path) = (&upstream.config, exchange.head.uri.path());
    exchange.gets_own_reply = true;
    let typed =
        |kind, text: String| reply::typed(StatusCode::OK, HeaderValue::from_static(kind), ProxyBody::text(text));
    let json = |value: Value| typed("application/json", value.to_string());
    let names = monitoring::model_names(config);
    let no_copy =
        |advice| Code::GpuUnavailable.because(format!("upstream {} has no copy running; {advice}", config.name));
    match check {
        Check::Health if !upstream.starts_on_demand() => Err(no_copy("it is starting, or `gpulb status` says why not")),
        Check::Health | Check::Models if exchange.kind == Kind::Grpc => {
            Ok(reply::grpc_message(grpc::frame(&monitoring::grpc_answer(check, names))))
        }
        Check::Health => Ok(json(json!({ "status": "ok" }))),
        Check::Metrics => Ok(typed("text/plain; version=0.0.4", String::new())),
        Check::Models if config.api == Api::Kserve => Ok(json(monitoring::repository_index(names))),
        Check::Models => {
            let mut list = openai::merge_models([(config.api, names, None)]);
            let Some(name) = openai::model_in_path(path) else { return Ok(json(list)) };
            let entry = names.iter().position(|it| *it == name).map(|position| list["data"][position].take());
            entry.map(json).ok_or_else(|| no_copy("its models are known once a request has started it"))
        }
        Check::Other => Err(no_copy("a request that runs a model starts one, and so does `gpulb load`")),
    }
}
