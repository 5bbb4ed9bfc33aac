//! Passes a request from a gpulb process that has handed over to the process that serves now.
//!
//! The request has passed admission and has reached no worker. One header carries what its connection knew.

use std::net::IpAddr;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::body::ProxyBody;
use super::exchange::{Exchange, Queued};
use super::sender::Sender;
use super::{Client, headers, tunnel};
use crate::config::Protocol;
use crate::fleet::Routing;
use crate::fleet::handover::{Relay, Stage};
use crate::net::client::{Outgoing, SendError, UnsentReason};
use crate::protocol::failure::{Code, Failure};

const RELAYED: HeaderName = HeaderName::from_static("x-gpulb-relayed");
const MOST_TRIES: usize = 8;

/// Processes of different versions exchange this.
#[derive(Serialize, Deserialize)]
struct Origin {
    secret: String,
    client: IpAddr,
    is_https: bool,
    /// The API key's name. A try on a worker may have replaced the key itself with `worker_headers`.
    key: Option<String>,
    waited_ms: u32,
    queue: Option<Box<Queued>>,
}

/// Returns `None` if this process serves, as it does again after an upgrade has failed.
pub(super) async fn if_handed_over(
    client: &Client,
    exchange: &mut Exchange,
) -> Option<Result<Response<ProxyBody>, Failure>> {
    let mut tries_left = MOST_TRIES;
    loop {
        let relay = match client.proxy.fleet.handover.outcome().await {
            Stage::Serving => return None,
            Stage::Relaying(relay) if tries_left > 0 => relay,
            _ => return Some(Err(Code::GpuUnavailable.because("gpulb has stopped, and the request has not run"))),
        };
        return Some(match send(&relay, client.peer.thread, exchange).await {
            Ok(mut response) => {
                // The other process counts the request, and adds its own headers.
                exchange.record.forget();
                (exchange.placement, exchange.set_cookie) = (None, None);
                headers::prepare_relayed_response(&mut response);
                Ok(match exchange.upgrade.take().filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
                    Some(upgrade) => tunnel::open(upgrade, response, async move { relay.endpoint.until_cut().await }),
                    // The body keeps the endpoint, and so its connection.
                    None => response.map(|body| ProxyBody::own(body.map_frame(move |frame| (frame, &relay).0))),
                })
            }
            // That process may have handed over in its turn.
            Err(SendError::Unsent(reason)) => {
                tries_left -= usize::from(!matches!(reason, UnsentReason::Busy(_)));
                tokio::time::sleep(Duration::from_millis(5)).await;
                continue;
            }
            Err(SendError::Upload(failure)) => Err(failure),
            Err(SendError::Failed(cause)) => Err(Code::WorkerFailed.because(format!(
                "the upgraded gpulb failed a request: {cause}; a worker may have seen it, so send it again only if that is safe"
            ))),
        });
    }
}

async fn send(
    relay: &Relay,
    thread: usize,
    Exchange { head, body, host, kind, sender, caller, record, queue, .. }: &mut Exchange,
) -> Result<Response<crate::net::client::ResponseBody>, SendError> {
    let origin = Origin {
        secret: relay.secret.clone(),
        client: sender.address,
        is_https: sender.is_https,
        key: caller.key().map(|key| key.name.to_string()),
        waited_ms: record.arrived.elapsed().as_millis().try_into().unwrap_or(u32::MAX),
        queue: queue.clone(),
    };
    if let Some(origin) = serde_json::to_vec(&origin).ok().and_then(|text| HeaderValue::from_bytes(&text).ok()) {
        head.headers.insert(RELAYED, origin);
    }
    relay.endpoint.send(thread, *kind, Protocol::Http1, Outgoing { head, body, host: host.as_ref() }).await
}

/// Any local user can reach the relay port, so a request there must have the secret.
pub(super) fn receive(secret: &str, routing: &Routing, exchange: &mut Exchange) -> Result<(), Failure> {
    let origin = exchange.head.headers.remove(RELAYED).and_then(|it| serde_json::from_slice(it.as_bytes()).ok());
    let Origin { client, is_https, key, waited_ms, queue, .. } = origin
        .filter(|origin: &Origin| origin.secret.as_bytes().ct_eq(secret.as_bytes()).into())
        .ok_or_else(|| Code::Forbidden.because("this port is for gpulb's own use during an upgrade"))?;
    let (arrived, keys) = (&mut exchange.record.arrived, &routing.settings.api_keys);
    *arrived = arrived.checked_sub(Duration::from_millis(waited_ms.into())).unwrap_or(*arrived);
    exchange.caller = key.and_then(|name| keys.named(&name)).unwrap_or_else(|| keys.caller(&exchange.head.headers));
    (exchange.sender, exchange.is_relayed) = (Sender { address: client, is_https }, true);
    exchange.queue = queue.filter(|queue| routing.upstream_named(&queue.upstream).is_some());
    Ok(())
}
