//! Follows what can change about a server elsewhere: the addresses of its name, and the protocol that it prefers.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Endpoint, dial};
use crate::config::Protocol;

const EVERY: Duration = Duration::from_secs(10);
/// The probe's verdict waits for the review.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Review {
    prefers_http2: AtomicBool,
    last: Mutex<Option<Instant>>,
    addresses: Mutex<BTreeSet<SocketAddr>>,
}

impl Review {
    pub fn prefers_http2(&self) -> bool {
        self.prefers_http2.load(Ordering::Relaxed)
    }
}

impl Endpoint {
    /// Call after each probe that passes. `is_back` is true if the server may be another process than before.
    pub async fn review(&self, protocol: Protocol, is_back: bool) {
        if is_back || self.review.last.lock().is_none_or(|time| time.elapsed() >= EVERY) {
            *self.review.last.lock() = Some(Instant::now());
            let _ = tokio::time::timeout(TIMEOUT, self.negotiate_and_resolve(protocol)).await;
        }
    }

    async fn negotiate_and_resolve(&self, protocol: Protocol) {
        if protocol == Protocol::Negotiated
            && let Ok(answer) = dial::prefers_http2(&self.http).await
        {
            self.review.prefers_http2.store(answer, Ordering::Relaxed);
        }
        let both = [self.http.host_and_port(), self.grpc.host_and_port()];
        let mut addresses = BTreeSet::new();
        for name in BTreeSet::from_iter(both.into_iter().flatten().filter(|(host, _)| host.parse::<IpAddr>().is_err()))
        {
            let Ok(found) = tokio::net::lookup_host(name).await else { return };
            addresses.extend(found);
        }
        self.note_addresses(addresses);
    }

    /// Each new connection resolves the name. But one that is never idle would stay with an old address for ever.
    fn note_addresses(&self, addresses: BTreeSet<SocketAddr>) {
        let before = std::mem::replace(&mut *self.review.addresses.lock(), addresses.clone());
        if !before.is_subset(&addresses) {
            self.dialer.retire_sockets();
            self.pools.iter().flat_map(|pools| [&pools.http2, &pools.grpc]).for_each(|pool| pool.retire());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;

    use http::{Request, Response};
    use http_body_util::BodyExt;
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use hyper_util::server::conn::auto::Builder;

    use super::*;
    use crate::config::Address;
    use crate::net::client::{Kind, Outgoing, RequestBody};

    #[tokio::test]
    async fn a_busy_connection_ends_its_request_and_gets_no_other_once_its_name_has_lost_an_address() {
        for protocol in [Protocol::Http1, Protocol::Http2] {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = Address::Tcp(listener.local_addr().unwrap().to_string().parse().unwrap());
            let (endpoint, accepted) = (Endpoint::new(address.clone(), address, 1), Arc::new(AtomicUsize::new(0)));
            let count = accepted.clone();
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    count.fetch_add(1, Ordering::SeqCst);
                    let hello =
                        hyper::service::service_fn(async |_| Ok::<_, Infallible>(Response::new("hi".to_owned())));
                    let builder = Builder::new(TokioExecutor::new());
                    tokio::spawn(async move { builder.serve_connection(TokioIo::new(stream), hello).await });
                }
            });
            for (ports, connections) in [(&[1][..], 1), (&[1, 2], 1), (&[2], 1), (&[2], 2)] {
                let (head, body) = &mut Request::new(RequestBody::default()).into_parts();
                let sent = endpoint.send(0, Kind::Http, protocol, Outgoing { head, body, host: None }).await;
                endpoint.note_addresses(ports.iter().map(|port| ([10, 0, 0, 1], *port).into()).collect());
                assert_eq!(sent.ok().unwrap().into_body().collect().await.unwrap().to_bytes(), "hi");
                assert_eq!(accepted.load(Ordering::SeqCst), connections);
            }
        }
    }
}
