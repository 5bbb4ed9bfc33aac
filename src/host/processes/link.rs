//! Sends and receives messages on the socket between gpulb and its own child. Each message is one line of JSON.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};

pub fn send(mut link: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    link.write_all(&line_of(message)?)
}

fn line_of(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

pub struct Receiver(Lines<BufReader<tokio::net::UnixStream>>);

impl Receiver {
    /// Makes the link non-blocking, for [`send`] too.
    pub fn new(link: &UnixStream) -> io::Result<Self> {
        link.set_nonblocking(true)?;
        Ok(Self(BufReader::new(tokio::net::UnixStream::from_std(link.try_clone()?)?).lines()))
    }

    /// Like [`send`], but waits while the socket's buffer is full. Not safe to cancel.
    pub async fn reply(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.get_mut().write_all(&line_of(message)?).await
    }

    /// `None` once the other side has closed the link. Safe to cancel.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Option<M> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }

    /// Like [`Self::next`], but skips the messages that only a later release understands.
    pub async fn next_known<M: DeserializeOwned>(&mut self) -> Option<M> {
        loop {
            if let Ok(message) = serde_json::from_str(&self.0.next_line().await.ok()??) {
                return Some(message);
            }
        }
    }
}
