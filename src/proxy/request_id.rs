//! Gives every request an `x-request-id`, and its response the same one.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::{HeaderValue, Request, Response};
use tower::Service;

use super::headers::REQUEST_ID;

const ADDED_HEADERS: usize = 4;

#[derive(Clone)]
pub(super) struct RequestId<S>(pub S);

impl<S: Service<Request<In>, Response = Response<Out>>, In, Out> Service<Request<In>> for RequestId<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let headers = request.headers_mut();
        // Grow the map only once, for this header and those that the proxy adds later.
        let _ = headers.try_reserve(ADDED_HEADERS);
        let id = headers.try_entry(REQUEST_ID).ok().and_then(|entry| {
            let id = entry.or_try_insert_with(|| HeaderValue::from_static("")).ok()?;
            if id.is_empty() {
                *id = random_id()?;
            }
            // Keeps the id out of the HPACK table, where each new id would evict a header that does repeat.
            id.set_sensitive(true);
            Some(id.clone())
        });
        ResponseFuture { inner: self.0.call(request), id }
    }
}

pub(super) fn random_id() -> Option<HeaderValue> {
    let random = fastrand::u128(..).to_le_bytes();
    let digit = |at: usize| b"0123456789abcdef"[usize::from(random[at / 2] >> (at % 2 * 4) & 15)];
    HeaderValue::from_bytes(&std::array::from_fn::<_, 32, _>(digit)).ok()
}

pin_project_lite::pin_project! {
    pub(super) struct ResponseFuture<F> {
        #[pin]
        inner: F,
        id: Option<HeaderValue>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.inner.poll(cx).map_ok(|mut response| {
            if let Some(id) = this.id.take() {
                response.headers_mut().insert(REQUEST_ID, id);
            }
            response
        })
    }
}
