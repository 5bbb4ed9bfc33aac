//! Pools HTTP/1.1 connections to a worker. Each request drives its connection from its own task.
//!
//! hyper's client gives each connection a task, and passes the request, the response and every chunk
//! through channels. That was a quarter of gpulb's own work. Both parse with httparse.

mod decode;
mod download;
mod fields;
mod head;
mod upload;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Instant;

use http::Response;
use parking_lot::Mutex;

pub use download::Download;

use self::download::Reader;
use self::upload::Upload;
use super::dial::connect_and_watch;
use super::socket::Socket;
use super::{Endpoint, IDLE_LIMIT, Offer, Outgoing, SendError, UnsentReason};

const MAX_IDLE_CONNECTIONS: usize = 1024;

#[derive(Clone, Default)]
pub(super) struct Pool(Arc<Mutex<Vec<Idle>>>);

struct Idle {
    since: Instant,
    socket: Arc<Socket>,
}

impl Pool {
    pub async fn send<B: From<Download>>(
        &self,
        endpoint: &Endpoint,
        request: Outgoing<'_>,
    ) -> Result<Response<B>, SendError> {
        let socket = match self.take() {
            Some(socket) => socket,
            None => Box::pin(open(endpoint)).await.map_err(SendError::Unsent)?,
        };
        let Outgoing { head, body, host } = request;
        body.record_if_it_may_be_resent();
        let (mut upload, mut reader) =
            (Upload::new(head, host.unwrap_or(endpoint.http.host()), body), Reader::new(socket));
        // A worker may answer before it has the whole body.
        let (response, framing) = poll_fn(|cx| {
            if let Poll::Ready(Err(failure)) = upload.poll(cx, &reader.socket, body) {
                return Poll::Ready(Err(SendError::Upload(failure)));
            }
            Poll::Ready(ready!(reader.poll_head(cx, head)).map_err(SendError::Failed))
        })
        .await?;
        let upload = upload.continue_in_background(&reader.socket, body);
        Ok(response.map(|()| Download::new(reader, framing, upload, self.clone()).into()))
    }

    pub fn retain(&self, keep: impl Fn(Instant) -> bool) {
        let unwanted: Vec<_> =
            self.0.lock().extract_if(.., |idle| !keep(idle.since) || !idle.socket.is_quiet()).collect();
        // Close them after the lock is released, so that no request has to wait.
        drop(unwanted);
    }

    /// Takes the most recently used connection that is still usable.
    fn take(&self) -> Option<Arc<Socket>> {
        let mut idle = self.0.lock();
        std::iter::from_fn(|| idle.pop())
            .find(|idle| idle.since.elapsed() < IDLE_LIMIT && idle.socket.is_quiet())
            .map(|idle| idle.socket)
    }

    fn put_back(&self, socket: Arc<Socket>) {
        let mut idle = self.0.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(Idle { since: Instant::now(), socket });
        }
    }
}

/// Takes over another traffic thread's idle connection, or else opens a new one. A single-threaded worker serves no new
/// connection while an idle connection occupies its thread.
async fn open(endpoint: &Endpoint) -> Result<Arc<Socket>, UnsentReason> {
    let socket =
        Arc::new(match endpoint.pools.iter().find_map(|pools| Socket::move_to_this_thread(pools.http1.take()?)) {
            Some(socket) => socket,
            None => {
                let has_broken = Arc::default();
                Socket::new(connect_and_watch(&endpoint.http, Offer::Http1, &has_broken).await?, has_broken)
            }
        });
    endpoint.dialer.watch(&socket);
    endpoint.why_cut().map_or(Ok(socket), |cause| Err(UnsentReason::Declined(cause.to_owned())))
}
