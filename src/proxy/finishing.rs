//! Implements `abandoned: finish`: a request that nobody waits for keeps its slot until the worker has finished it.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response, request};

use super::body::ProxyBody;
use super::exchange::Exchange;
use crate::fleet::dispatch::Lease;
use crate::health::Outcome;
use crate::net::client::{Kind, Outgoing, RequestBody, ResponseBody, SendError};

type Sent = Result<Response<ResponseBody>, SendError>;

/// A try that owns its request, so that it can go on without the client.
struct Sending<'a> {
    /// `None` once the try has ended.
    future: Option<BoxFuture<'static, (request::Parts, RequestBody, Sent)>>,
    lease: &'a mut Lease,
    kind: Kind,
    time_limit: Duration,
}

/// Sends the request. If this future is dropped, the try goes on in the background for `time_limit`, with the slot.
pub(super) async fn send(lease: &mut Lease, exchange: &mut Exchange, thread: usize, time_limit: Duration) -> Sent {
    let mut head = std::mem::replace(&mut exchange.head, Request::new(()).into_parts().0);
    let (mut body, host, kind) = (std::mem::take(&mut exchange.body), exchange.host.clone(), exchange.kind);
    let backend = lease.backend().clone();
    let future = async move {
        let sent = backend.send(thread, kind, Outgoing { head: &mut head, body: &mut body, host: host.as_ref() }).await;
        (head, body, sent)
    };
    let mut sending = Sending { future: None, lease, kind, time_limit };
    let sent;
    (exchange.head, exchange.body, sent) = sending.future.insert(future.boxed()).await;
    sending.future = None;
    sent
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        let (Some(future), Ok(runtime)) = (self.future.take(), tokio::runtime::Handle::try_current()) else { return };
        let (mut lease, kind, time_limit) = (self.lease.take(), self.kind, self.time_limit);
        runtime.spawn(async move {
            match tokio::time::timeout(time_limit, future).await {
                Ok((head, _, Ok(response))) if kind != Kind::WebSocket => {
                    ProxyBody::relay(response, lease, kind, &head.method, None).into_body().discard(time_limit).await;
                }
                Ok(_) => lease.set_outcome(Outcome::Other),
                Err(_) => lease.set_outcome(Outcome::NeverFinished),
            }
        });
    }
}
