//! Decides what a request's caller may do on an upstream, and whose share of the workers the request uses.

use http::{HeaderMap, HeaderName, request};

use super::inspection::{Inspection, Intent};
use crate::config::Priority;
use crate::fleet::sticky_key::key_of;
use crate::fleet::{Caller, Upstream};
use crate::protocol::failure::{Code, Failure};
use crate::protocol::routes;
use crate::schedule::Flow;

const PRIORITY: HeaderName = HeaderName::from_static("x-priority");

pub(super) fn check(
    caller: &Caller,
    upstream: &Upstream,
    inspection: &Inspection,
    head: &request::Parts,
) -> Result<(), Failure> {
    let (config, method, path, intent) = (&upstream.config, &head.method, head.uri.path(), &inspection.intent);
    if !caller.may_reach(config) {
        return Err(out_of_reach(caller));
    }
    if routes::is_blocked(config, path) {
        return Err(Code::Forbidden
            .because("no client may use this path: it is in blocked_paths, or it is the sleep_path or the wake_path"));
    }
    if caller.lacks_a_key() && (intent.is_a_change() || routes::changes_the_server(config.api, method, path)) {
        return Err(Code::Forbidden.because("this may change the server or its models, so it needs an API key"));
    }
    if let Some(key) = caller.key().filter(|key| !key.config.manages_models) {
        let is_about_memory = matches!(intent, Intent::Change(change, _) if change.is_about_memory());
        if !is_about_memory && (intent.is_a_change() || routes::manages_models(config.api, method, path)) {
            return Err(Code::Forbidden.because(format!(
                "this changes the server or its models, and key `{}` does not have `manage_models: true`",
                key.name
            )));
        }
    }
    let may_use_the_store = matches!(intent, Intent::Store { is_a_change: true }) && !caller.lacks_a_key();
    if caller.is_restricted() && !may_use_the_store && !inspection.is_surely_for(config, method) {
        return Err(out_of_reach(caller));
    }
    // gpulb may have forgotten whose a response is, so a named key reaches only those that are known to be its own.
    let owner_of = |response| upstream.dispatcher.owner_of_response(response).unwrap_or_default();
    if intent.stored_response().is_some_and(|response| owner_of(response) != caller.owner()) {
        return Err(Code::Forbidden.because(
            "gpulb knows of no such stored response of this API key; use the key that made it, or send the whole \
             conversation again",
        ));
    }
    Ok(())
}

/// The error for a request whose upstream is closed to its caller. It does not name that upstream.
pub(super) fn out_of_reach(caller: &Caller) -> Failure {
    let Some(key) = caller.key() else { return unauthorized() };
    let listed: Vec<_> = key.config.upstreams.iter().flatten().map(|name| name.value.as_str()).collect();
    Code::Forbidden.because(format!("key `{}` may use only these upstreams: {}", key.name, listed.join(", ")))
}

pub(super) fn unauthorized() -> Failure {
    Code::Unauthorized.because("the API key is missing or wrong; send `authorization: Bearer KEY` or `x-api-key: KEY`")
}

/// An unknown `x-priority` is ignored, since it may be meant for the worker.
pub(super) fn flow(caller: &Caller, headers: &HeaderMap, has_a_priority: bool) -> Flow {
    let asked = has_a_priority.then(|| Priority::named(headers.get(PRIORITY)?.as_bytes())).flatten();
    let at_most = |allowed: Priority| asked.map_or(allowed, |asked| asked.max(allowed));
    match caller {
        Caller::Anyone => Flow { priority: asked.unwrap_or_default(), ..Flow::default() },
        Caller::Keyless => Flow { priority: at_most(Priority::Normal), ..Flow::default() },
        Caller::Key(key) => {
            let user = key.config.user_header.as_ref().and_then(|name| headers.get(name));
            let user = user.map_or(0, |user| key_of(&[user.as_bytes()]));
            Flow { priority: at_most(key.config.priority), key: key.id, user, weight: key.config.weight }
        }
    }
}
