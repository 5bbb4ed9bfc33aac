//! Gives request bodies from HTTP/1 and HTTP/2 clients one type.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::net::http2::Inflow;
use crate::protocol::failure::BoxError;

pub enum Incoming {
    Http1 {
        body: hyper::body::Incoming,
        /// `Some` if the connection will close when the response starts before this body has ended.
        has_ended: Option<Arc<AtomicBool>>,
    },
    Http2(Inflow),
}

impl Incoming {
    /// Returns true if dropping the body now would reset the stream or close the connection without warning the client.
    pub fn should_be_read_on(&self) -> bool {
        !self.is_end_stream() && !matches!(self, Self::Http1 { has_ended: Some(_), .. })
    }
}

impl Body for Incoming {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.get_mut() {
            Self::Http1 { body, has_ended } => {
                let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()?;
                if let Some(has_ended) = has_ended {
                    has_ended
                        .store(body.is_end_stream() || !frame.as_ref().is_some_and(Frame::is_data), Ordering::Relaxed);
                }
                Poll::Ready(frame.map(Ok))
            }
            Self::Http2(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1 { body, .. } => body.is_end_stream(),
            Self::Http2(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1 { body, .. } => body.size_hint(),
            Self::Http2(body) => body.size_hint(),
        }
    }
}
