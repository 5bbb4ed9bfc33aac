//! Sends and receives messages on the socket between gpulb and its own child. Each message is one line of JSON.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};

pub fn send(mut link: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    link.write_all(&line)
}

pub struct Receiver(Lines<BufReader<tokio::net::UnixStream>>);

impl Receiver {
    /// Makes the link non-blocking, for [`send`] too.
    pub fn new(link: &UnixStream) -> io::Result<Self> {
        link.set_nonblocking(true)?;
        Ok(Self(BufReader::new(tokio::net::UnixStream::from_std(link.try_clone()?)?).lines()))
    }

    /// `None` once the other side has closed the link. Safe to cancel.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Option<M> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}
