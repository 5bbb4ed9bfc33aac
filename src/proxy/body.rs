//! Relays response bodies. A worker's body owns the lease, so a stream counts as load until it ends.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use h2::Reason;
use http::{Method, Response};
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};

use crate::fleet::dispatch::{Alarm, Lease};
use crate::fleet::sticky_key::key_of;
use crate::health::{Outcome, Route, Symptom};
use crate::net::client::{ClientWait, Kind, ResponseBody};
use crate::protocol::events::{self, Ending, EventWatcher};
use crate::protocol::failure::{BoxError, Code, Failure, describe};
use crate::protocol::grpc;
use crate::protocol::response_id::IdFinder;
use crate::schedule::Owner;

pub enum ProxyBody {
    /// An empty body. A worker's body becomes this at its end, to release the lease before the last bytes are sent.
    Ended,
    Own(UnsyncBoxBody<Bytes, BoxError>),
    Worker(Box<Relay>),
}

pub struct Relay {
    body: ResponseBody,
    lease: Lease,
    /// Whether trailers carry a gRPC status.
    ends_with_status: bool,
    /// The outcome to record if the rest of the response does not change it.
    outcome: Outcome,
    /// Whether a late failure counts against the worker. False if the response began before the upload ended: the
    /// client then knows its worker, and could make the request fail on purpose.
    counts_late_failure: bool,
    client_wait: ClientWait,
    /// `Some` for a stream of events, until its last event. The flag tells the scheduler that the stream moves.
    events: Option<(EventWatcher, Arc<AtomicBool>)>,
    /// The head of a stream shows no progress: vLLM sends it before its engine has seen the request.
    awaits_first_data: bool,
    /// The route on which the response's data shows that the engine works. An error shows that on no route.
    route: Route,
    /// How long to read on if the client leaves. `None` cancels the request instead.
    time_to_finish: Option<Duration>,
    /// `Some` for a response that the worker may store, until its id has passed.
    id_finder: Option<Box<(IdFinder, Owner)>>,
}

fn outcome_of(ending: Ending) -> Outcome {
    match ending {
        Ending::Error(code) => Outcome::of_error_event(code),
        Ending::Done => Outcome::Served,
    }
}

impl ProxyBody {
    pub(super) fn own(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        Self::Own(body.map_err(Into::into).boxed_unsync())
    }

    pub(super) fn text(text: impl Into<Bytes>) -> Self {
        Self::own(Full::new(text.into()))
    }

    pub(super) fn relay(
        response: Response<ResponseBody>,
        mut lease: Lease,
        kind: Kind,
        method: &Method,
        time_to_finish: Option<Duration>,
    ) -> Response<Self> {
        let is_grpc = kind == Kind::Grpc;
        let ends_with_status = is_grpc && grpc::has_content_type(response.headers());
        let outcome = match Outcome::of_http(response.status().as_u16()) {
            // A gRPC call has succeeded only if its `grpc-status` says so.
            Outcome::Served if is_grpc => Outcome::of_grpc(grpc::status_of(response.headers())),
            outcome => outcome,
        };
        let is_accepted = response.status().is_success() && !outcome.is_adverse();
        if !lease.has_a_slot() && events::are_server_sent(response.headers()) {
            lease.note_open_end();
        }
        let events =
            (is_accepted && lease.has_a_slot()).then(|| EventWatcher::for_response(response.headers())).flatten();
        let events = events.map(|events| (events, lease.generation().event_streams.clone()));
        let counts_late_failure = !response.body().came_before_the_uploads_end();
        let awaits_first_data = is_accepted && (is_grpc || events.is_some());
        if outcome.is_adverse() {
            lease.set_outcome(outcome);
        } else if awaits_first_data && counts_late_failure {
            lease.set_outcome(Outcome::Abandoned);
        }
        let route = if is_accepted { lease.route() } else { Route::default() };
        lease.generation().note_activity(if awaits_first_data { Route::default() } else { route });
        response.map(|body| {
            let client_wait = lease.generation().client_waits.join();
            let mut relay = Box::write(
                Box::new_uninit(),
                Relay {
                    body,
                    lease,
                    ends_with_status,
                    outcome,
                    counts_late_failure,
                    client_wait,
                    events,
                    awaits_first_data,
                    route,
                    time_to_finish,
                    id_finder: None,
                },
            );
            // Nothing polls the body of a response to HEAD, so end that body now.
            let has_ended = relay.body.is_end_stream() || method == Method::HEAD;
            if has_ended { relay.end() } else { Self::Worker(relay) }
        })
    }

    /// Ends the body, as if it were complete, once `end` resolves.
    pub(super) fn until(self, end: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::own(StreamBody::new(BodyStream::new(self).take_until(end)))
    }

    /// Tells the scheduler which worker has the response, before the client can learn the response's id.
    pub(super) fn note_its_id(&mut self, owner: Owner) {
        if let Self::Worker(relay) = self {
            relay.id_finder = Some(Box::new((IdFinder::default(), owner)));
        }
    }

    /// Reads the body to its end, or for `time_limit`, for a client that has left.
    pub(super) async fn discard(mut self, time_limit: Duration) {
        let _ = tokio::time::timeout(time_limit, async { while let Some(Ok(_)) = self.frame().await {} }).await;
        if let Self::Worker(relay) = &mut self
            && relay.awaits_first_data
        {
            relay.settle(Outcome::NeverFinished);
        }
    }
}

impl Drop for ProxyBody {
    /// With `abandoned: finish`, reads the rest of the response in the background, so that the slot stays taken.
    fn drop(&mut self) {
        let Self::Worker(relay) = self else { return };
        if let Some(time_limit) = relay.time_to_finish.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(std::mem::replace(self, Self::Ended).discard(time_limit));
        }
    }
}

impl Relay {
    fn end(&mut self) -> ProxyBody {
        let last_line = self.events.take().and_then(|(mut events, _)| events.finish());
        self.settle(last_line.map_or(self.outcome, outcome_of));
        self.time_to_finish = None;
        ProxyBody::Ended
    }

    fn settle(&mut self, outcome: Outcome) {
        self.outcome = outcome;
        if !outcome.is_adverse() || self.counts_late_failure {
            self.lease.set_outcome(outcome);
        }
    }

    fn note_frame(&mut self, frame: &Frame<Bytes>) {
        let Some(data) = frame.data_ref() else { return self.lease.generation().note_activity(Route::default()) };
        self.lease.generation().note_activity(self.route);
        if let Some(mut finder) = self.id_finder.take() {
            match finder.0.feed(data) {
                Some(id) => self.lease.note_response(key_of(&[id.as_ref()]), finder.1),
                None => self.id_finder = Some(finder).filter(|finder| !finder.0.has_given_up()),
            }
        }
        if std::mem::take(&mut self.awaits_first_data) {
            self.lease.set_outcome(Outcome::Other);
        }
        let Some((events, has_moved)) = &mut self.events else { return };
        if !has_moved.load(Ordering::Relaxed) {
            has_moved.store(true, Ordering::Relaxed);
        }
        // Settle at once on the last event, because many clients disconnect as soon as they have read it.
        if let Some(ending) = events.feed(data) {
            self.events = None;
            self.settle(outcome_of(ending));
        }
    }

    /// Ends a broken response so that the client never sees it as complete or as safe to retry.
    fn cut_short(&mut self, error: BoxError) -> Result<Frame<Bytes>, BoxError> {
        (self.outcome, self.events) = (Outcome::Other, None);
        let reset = error.downcast_ref::<h2::Error>().filter(|error| error.is_reset() && error.is_remote());
        let failure = match (reset.and_then(h2::Error::reason), error.downcast_ref::<Failure>()) {
            // Reset the client's stream with the same reason as the worker's reset.
            (Some(reason), _) if reason != Reason::NO_ERROR && reason != Reason::REFUSED_STREAM => return Err(error),
            (_, Some(upload)) => upload.clone(),
            _ if let Some(cause) = self.lease.generation().endpoint.why_cut() => {
                Code::WorkerFailed.because(format!("the reply was cut: {cause}"))
            }
            _ => {
                self.outcome = Outcome::Failed(Symptom::BrokenConnection);
                self.lease.raise(Alarm::ConnectionBroken);
                Code::WorkerFailed.because(format!("the worker failed during its reply: {}", describe(&*error)))
            }
        };
        if self.ends_with_status {
            return Ok(Frame::trailers(grpc::failure_headers(&failure)));
        }
        Err(failure.into())
    }
}

impl Body for ProxyBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let relay = match &mut *self {
            Self::Ended => return Poll::Ready(None),
            Self::Own(body) => return Pin::new(body).poll_frame(cx),
            Self::Worker(relay) => relay,
        };
        let polled = Pin::new(&mut relay.body).poll_frame(cx);
        relay.client_wait.set(polled.is_ready() && !relay.body.is_end_stream());
        let last = match ready!(polled) {
            Some(Ok(frame)) => {
                relay.note_frame(&frame);
                match frame.trailers_ref() {
                    None if !relay.body.is_end_stream() => return Poll::Ready(Some(Ok(frame))),
                    Some(trailers) if relay.ends_with_status => {
                        relay.outcome = Outcome::of_grpc(grpc::status_of(trailers))
                    }
                    _ => {}
                }
                Some(Ok(frame))
            }
            Some(Err(error)) => Some(relay.cut_short(error)),
            None => None,
        };
        *self = relay.end();
        Poll::Ready(last)
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Ended => true,
            Self::Own(body) => body.is_end_stream(),
            Self::Worker(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            // An exact 0 would become a Content-Length, which is wrong in the answer to a HEAD.
            Self::Ended => SizeHint::default(),
            Self::Own(body) => body.size_hint(),
            Self::Worker(relay) => relay.body.size_hint(),
        }
    }
}
