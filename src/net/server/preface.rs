//! Detects HTTP/2 or HTTP/1 from a connection's first bytes, and then replays those bytes.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(super) struct Rewound<T> {
    start: [u8; PREFACE.len()],
    unread: Range<usize>,
    io: T,
}

impl<T: AsyncRead + Unpin> Rewound<T> {
    /// Returns `None` if the client disconnects before the protocol is known.
    pub async fn read(mut io: T) -> Option<Self> {
        let (mut start, mut length) = ([0; PREFACE.len()], 0);
        while length < PREFACE.len() && PREFACE.starts_with(&start[..length]) {
            length += io.read(&mut start[length..]).await.ok().filter(|read| *read > 0)?;
        }
        Some(Self { start, unread: 0..length, io })
    }

    pub fn is_http2(&self) -> bool {
        self.start == *PREFACE
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Rewound<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, buffer);
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.start[self.unread.start..][..count]);
        self.unread.start += count;
        // Read more in the same call, or hyper would double its buffer. If this fails, the next read finds the end.
        let may_be_a_whole_head = self.start[..self.unread.end].ends_with(b"\n");
        if buffer.remaining() > 0 && !may_be_a_whole_head {
            let _ = Pin::new(&mut self.io).poll_read(cx, buffer);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Rewound<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_protocol_and_the_bytes_do_not_depend_on_where_the_start_was_cut() {
        for (text, is_http2) in
            [(&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nrest"[..], true), (b"PRINT / HTTP/1.1\r\n\r\n", false)]
        {
            for cut in 0..text.len() {
                let (mut rewound, mut read) =
                    (Rewound::read(text[..cut].chain(&text[cut..])).await.unwrap(), Vec::new());
                rewound.read_to_end(&mut read).await.unwrap();
                assert_eq!((rewound.is_http2(), &read[..]), (is_http2, text));
            }
        }
    }
}
