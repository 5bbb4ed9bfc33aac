//! Gives every request an `x-request-id`, and its response the same one.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::{HeaderValue, Request, Response};
use tower::Service;

use super::headers::REQUEST_ID;

#[derive(Clone)]
pub(super) struct RequestId<S>(pub S);

impl<S: Service<Request<In>, Response = Response<Out>>, In, Out> Service<Request<In>> for RequestId<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = Stamp<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let id = request.headers().get(REQUEST_ID).filter(|given| !given.is_empty()).cloned().or_else(|| {
            let made = HeaderValue::try_from(format!("{:032x}", fastrand::u128(..))).ok()?;
            request.headers_mut().insert(REQUEST_ID, made.clone());
            Some(made)
        });
        Stamp { inner: self.0.call(request), id }
    }
}

pin_project_lite::pin_project! {
    pub(super) struct Stamp<F> {
        #[pin]
        inner: F,
        id: Option<HeaderValue>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for Stamp<F> {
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
